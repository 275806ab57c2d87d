"""Similarities and losses between embedding vectors."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from oracle.exact import Real, anything, either, exp, frozen, fsum, log, maximum, minimum, norm, stored
from oracle.exact.functions import with_epsilon
from oracle.lazy import jnp
from oracle.ops import stable
from oracle.ops.stable import Floats, hinge
from oracle.spec.case import GAP, Regime
from oracle.spec.domains import NON_NEGATIVE, POSITIVE, REAL, SIGN, Integers, Interval
from oracle.spec.dtypes import Array
from oracle.spec.op import REDUCTION, Op, Option, Options, Overload, Role, Tensor, along_dim


def unit(x: Floats, eps: float = 0) -> Floats:
    length = stable.norm(x)[..., None]
    return x / jnp.where(length > eps, length, eps)


def floored_norm(rows: Array, options: Options) -> Array:
    """The length of each of the `rows`, but no less than the eps of the `options`."""
    return np.asarray(np.maximum(np.linalg.norm(rows, axis=-1), np.asarray(options.get("eps", 0))))


def cosine_similarity(x1: Real, x2: Real, eps: Real) -> Real:
    """x1 · x2 / (max(‖x1‖, eps) max(‖x2‖, eps))

    Under the floor, torch's gradient still passes through the norm. That is a convention.
    """

    def floored(length: Real) -> Real:
        return either(eps, length + frozen(eps - length)) if length < eps else length

    return fsum(x1 * x2) / (floored(norm(x1)) * floored(norm(x2)))


COSINE_SIMILARITY = Op(
    "cosine_similarity",
    (
        Overload(
            (
                Tensor("x1", core="D", axes=along_dim, norm=floored_norm),
                Tensor("x2", core="D", axes=along_dim, norm=floored_norm),
                Option("dim", 1, (0, -1, -2)),
                Option("eps", 1e-8, (0.5,), POSITIVE),
            ),
            cosine_similarity,
            lambda x1, x2, eps: (unit(x1, eps) * unit(x2, eps)).sum(axis=-1),
            ranks=range(1, 7),
        ),
    ),
)


def cosine_embedding(input1: Real, input2: Real, target: Real, margin: Real) -> Real:
    """1 - cos(x1, x2) if y = 1; max(cos(x1, x2) - margin, 0) if y = -1

    torch adds 1e-12 to each squared norm. That is a convention.
    """
    first, second = fsum(input1**2), fsum(input2**2)
    if first == 0 or second == 0:
        return anything()
    cosine = fsum(input1 * input2) / (with_epsilon(first, 1e-12) * with_epsilon(second, 1e-12)) ** 0.5
    return 1 - cosine if target == 1 else maximum(cosine - margin, 0)


def stable_cosine_embedding(input1: Floats, input2: Floats, target: Floats, margin: float) -> Floats:
    # 1 - cos is half the squared distance between the unit vectors, which does not cancel.
    a, b = unit(input1), unit(input2)
    return jnp.where(target == 1, ((a - b) ** 2).sum(axis=-1) / 2, hinge((a * b).sum(axis=-1) - margin))


COSINE_EMBEDDING = Op(
    "cosine_embedding_loss",
    (
        Overload(
            (
                Tensor("input1", core="D", norm=floored_norm),
                Tensor("input2", core="D", norm=floored_norm),
                Tensor("target", SIGN, role=Role.LABEL),
                Option("margin", 0.0, (0.5, -0.3), REAL),
                REDUCTION,
            ),
            cosine_embedding,
            stable_cosine_embedding,
            ranks=range(2),
        ),
    ),
)


def triplet(
    anchor: Real, positive: Real, negative: Real, margin: Real, swap: bool, p: Any = 2, eps: Any = 1e-6
) -> Real:
    """max(d(a, p) - d(a, n) + margin, 0), with d(x, y) = ‖x - y + eps‖ₚ; swap uses min(d(a, n), d(p, n))"""

    def distance(x: Real, y: Real) -> Real:
        return stored(fsum(abs(x - y + eps) ** p) ** (1 / p))

    apart = minimum(distance(anchor, negative), distance(positive, negative)) if swap else distance(anchor, negative)
    return maximum(distance(anchor, positive) - apart + margin, 0)


def stable_triplet(
    anchor: Floats, positive: Floats, negative: Floats, margin: float, swap: bool, p: float = 2, eps: float = 1e-6
) -> Floats:
    pairs = ((anchor, positive), (anchor, negative), (positive, negative))
    close, apart, swapped = (stable.norm(x - y + eps, p) for x, y in pairs)
    return hinge(close - (jnp.minimum(apart, swapped) if swap else apart) + margin)


def hard_triplets(sampler: Any, regime: Regime, count: int, drawn: Mapping[str, Array]) -> dict[str, Array]:
    """Negatives that are mined to lie as near as the positives, since any other has no loss and no gradient."""
    anchor = drawn["anchor"]
    positive, negative = anchor + GAP[regime] * sampler.rng.standard_normal((2, *anchor.shape))
    return {"positive": positive, "negative": negative}


TRIPLETS = (
    Tensor("anchor", core="D", relative_to="positive"),
    Tensor("positive", core="D"),
    Tensor("negative", core="D", relative_to="positive"),
    Option("margin", 1.0, (4.0, 0.3), POSITIVE),
)
SWAP = Option("swap", False, (True,))
NORM = (Option("p", 2.0, (1.0, 3.0), Interval(1)), Option("eps", 1e-6, (0.25, 0.0), NON_NEGATIVE))
_TRIPLET = Overload((*TRIPLETS, *NORM, SWAP, REDUCTION), triplet, stable_triplet, workload=hard_triplets)
TRIPLET = Op("triplet_margin_loss", (_TRIPLET,))
#: With torch's default distance. A function is not data, so another distance is an op of your own.
TRIPLET_WITH_DISTANCE = Op(
    "triplet_margin_with_distance_loss", (replace(_TRIPLET, parameters=(*TRIPLETS, SWAP, REDUCTION)),)
)


def ntxent(input: Real, target: list[int], temperature: Real) -> Real:
    """The mean, over ordered pairs i ≠ j of one label, of -log(s[i,j] / (s[i,j] + Σ s[i,k]))

    s = exp(cos(x[i], x[j]) / temperature), and k runs over the rows of other labels than i's.
    """
    rows = range(len(target))
    pairs = [(i, j) for i in rows for j in rows if i != j and target[i] == target[j]]
    if not pairs or any(fsum(row**2) == 0 for row in input):
        return anything()
    units = input / ((input**2).sum(-1) ** 0.5)[:, None]
    s = exp((units[:, None] * units[None]).sum(-1) / temperature)
    losses = (log(1 + fsum(s[i, k] for k in rows if target[k] != target[i]) / s[i, j]) for i, j in pairs)
    return fsum(losses) / len(pairs)


def stable_ntxent(input: Floats, target: Floats, temperature: float) -> Floats:
    logits = jnp.einsum("...id,...jd->...ij", unit(input), unit(input)) / temperature
    same = target[..., :, None] == target[..., None, :]
    pairs = same & ~jnp.eye(target.shape[-1], dtype=bool)
    alone = same.all(axis=-1, keepdims=True)
    top, _, rest = stable.split_logsumexp(jnp.where(same & ~alone, -jnp.inf, logits))
    losses = jnp.where(pairs & ~alone, stable.softplus(top + rest - logits), 0)
    return losses.sum(axis=(-2, -1)) / pairs.sum(axis=(-2, -1))


def draw_groups(count: int, N: int) -> Array:
    """The last are ids, too large for a float32 to tell apart."""
    rows = np.arange(N)
    return np.array([rows % 3, rows // 2, np.minimum(rows, 1), rows % 2 + (1 << 24)])[np.arange(count) % 4]


NTXENT = Op(
    "ntxent",
    (
        Overload(
            (
                Tensor("input", core="ND", norm=floored_norm),
                Tensor(
                    "target",
                    Integers("any labels", draw_groups, lambda target: np.ones(target.shape, bool)),
                    "N",
                    role=Role.LABEL,
                ),
                Option("temperature", 0.07, (0.5, 2.0), POSITIVE),
            ),
            ntxent,
            stable_ntxent,
            # Seven rows make groups of unequal sizes.
            sizes=lambda width: {"N": 7 if width == 2 else 4},
            ranks=range(1),
            widest=17,
        ),
    ),
    ("nt_xent",),
)
