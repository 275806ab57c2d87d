"""What is known of the frameworks' own code: behaviour that is intended, and faults that several ops share."""

from dataclasses import dataclass

import numpy as np

from oracle.report.causes import Cause
from oracle.report.results import Finding
from oracle.spec.literals import expand

_FLOORS = (Cause.SATURATION, Cause.SLIGHT, Cause.MISMATCH, Cause.BAD_SLOPE, Cause.OFFSET)
_NON_FINITE = (Cause.MASKED, Cause.SINGULAR, Cause.NON_FINITE, Cause.OVERFLOW)


@dataclass(frozen=True)
class Note:
    """It covers the findings of one library that have one of its `ops` and one of its `causes`."""

    library: str
    ops: tuple[str, ...]
    causes: tuple[Cause, ...]
    reason: str
    #: It covers only witnesses in which one of these tensors has a row whose norm is at most `norm`, or at most the
    #: witness's own `eps` if it has one.
    small: tuple[str, ...] = ()
    norm: float = 0.0
    #: It covers only this quantity or dtype.
    only: str = ""
    is_intended: bool = True

    def covers(self, backend: str, op: str, dtype: str, finding: Finding) -> bool:
        """Whether it explains the `finding` of that `backend`, `op` and `dtype`."""
        if backend.partition("-")[0] != self.library or op not in self.ops or finding.sign not in self.causes:
            return False
        tensors = (np.atleast_1d(expand(finding.args[name])) for name in self.small if name in finding.args)
        floor = max(self.norm, finding.args.get("eps") or 0)
        with np.errstate(over="ignore"):
            is_small = not self.small or any((np.linalg.norm(each, axis=-1) <= floor).any() for each in tensors)
        return is_small and self.only in ("", dtype, finding.quantity)


NOTES = (
    Note(
        "torch",
        ("bce",),
        (Cause.SATURATION,),
        "ATen's gradient divides by x(1 - x), which it keeps from falling below 1e-12.",
    ),
    Note(
        "torch",
        ("ctc_loss",),
        (Cause.MISMATCH,),
        "The gradient assumes that a `log_softmax` made the input, and is right once it has passed through one.",
        only="grad:log_probs",
    ),
    Note(
        "jax",
        ("cross_entropy",),
        (Cause.MASKED,),
        "optax's documentation points to `safe_softmax_cross_entropy` for logits of -inf.",
    ),
    Note(
        "jax",
        ("kl_div",),
        _NON_FINITE,
        "optax documents the targets of `kl_divergence` as strictly positive.",
        small=("target",),
    ),
    Note(
        "jax",
        ("cosine_similarity",),
        _FLOORS + _NON_FINITE,
        "This package's binding passes eps² as optax's floor on the squared norm. float16 cannot hold 1e-16.",
        small=("x1", "x2"),
        norm=2.0**-12,
        only="float16",
    ),
    Note(
        "jax",
        ("ntxent",),
        _FLOORS,
        "optax keeps each squared norm from falling below the dtype's epsilon.",
        small=("input",),
        norm=2.0**-11.5,
    ),
    Note(
        "torch",
        ("triplet_margin_loss", "triplet_margin_with_distance_loss"),
        (Cause.SINGULAR, Cause.NON_FINITE, Cause.OVERFLOW),
        "Both take their distances from `pairwise_distance`.",
        is_intended=False,
    ),
)
