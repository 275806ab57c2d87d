"""Connectionist temporal classification."""

from typing import Any

import numpy as np

from oracle.exact import Real, exp, fsum, log
from oracle.lazy import jax, jnp
from oracle.ops.stable import Floats, logaddexp
from oracle.spec.domains import LOG_PROBABILITY, Integers
from oracle.spec.dtypes import Array
from oracle.spec.op import REDUCTION, Op, Option, Overload, Role, Tensor


def definition(
    log_probs: Real, targets: list[int], input_lengths: int, target_lengths: int, blank: int, zero_infinity: bool
) -> Real | int:
    """-log Σ Π exp(x[t, π[t]]), over the paths π that give the targets once repeats and blanks are removed"""
    states = [blank, *(state for label in targets[:target_lengths] for state in (label, blank))]
    mass: dict[int, Real | int] = {0: 1}
    for row in exp(log_probs[:input_lengths]):
        # A path stays, moves on, or skips the blank between two different labels.
        sources = {
            at: [s for s in (at, at - 1, at - 2) if s in mass and (s > at - 2 or states[s] != state)]
            for at, state in enumerate(states)
        }
        mass = {at: fsum(mass[s] for s in found) * row[states[at]] for at, found in sources.items() if found}
    loss = -log(fsum(mass[at] for at in (len(states) - 1, len(states) - 2) if at in mass))
    return 0 if zero_infinity and loss * 2 > np.inf else loss


def stable(
    log_probs: Floats, targets: Floats, input_lengths: Floats, target_lengths: Floats, blank: int, zero_infinity: bool
) -> Floats:
    # A finite stand-in for log 0, whose slopes are numbers.
    never = jnp.finfo(log_probs.dtype).min / 4
    states = jnp.full((len(targets), 2 * targets.shape[1] + 1), blank).at[:, 1::2].set(targets)
    places = jnp.arange(states.shape[1])
    emitted = jnp.take_along_axis(jnp.maximum(log_probs, never), states[:, None, :], axis=-1, mode="clip")
    skips = (places >= 2) & (states != jnp.roll(states, 2, axis=1))

    def step(mass: Floats, frame: tuple[Floats, Floats]) -> tuple[Floats, None]:
        time, emission = frame
        moved = logaddexp(mass, jnp.where(places >= 1, jnp.roll(mass, 1, axis=1), never))
        moved = logaddexp(moved, jnp.where(skips, jnp.roll(mass, 2, axis=1), never)) + emission
        return jnp.where((time < input_lengths)[:, None], jnp.maximum(moved, never), mass), None

    start = jnp.broadcast_to(jnp.where(places == 0, 0, never).astype(log_probs.dtype), states.shape)
    mass, _ = jax.lax.scan(step, start, (jnp.arange(log_probs.shape[1]), jnp.moveaxis(emitted, 1, 0)))
    last, before = (
        jnp.where(places == (2 * target_lengths - back)[:, None], mass, never).max(axis=1) for back in (0, 1)
    )
    total = logaddexp(last, before)
    return jnp.where(total > never / 2, -total, 0 if zero_infinity else jnp.inf)


def divisor(reduction: str, count: int, target_lengths: Any, xp: Any) -> Any:
    """The mean first divides each loss by its target's length."""
    return count * xp.maximum(target_lengths, 1) if reduction == "mean" else 1


# Kinds of sequence, taken in turn: different and repeated labels, short inputs and an empty target.
_LABELS = np.array(
    [[int(label) for label in text] for text in ("01002", "00121", "10212", "01201", "11101", "00000", "01010")]
)
_INPUT_SHORTFALL, _TARGET_SHORTFALL = np.array([0, 0, 0, 1, 0, 1, 1]), np.array([0, 0, 1, 1, 2, 1, 0])


def sizes(width: int) -> dict[str, int]:
    """Wider alphabets get longer sequences, in which a label comes back after another."""
    length = 2 if width < 8 else 5
    return {"T": 2 * length - 1, "C": max(width, 3), "S": length}


def _turns(count: int) -> Array:
    return np.arange(count) % len(_LABELS)


def draw_targets(count: int, C: int, S: int, blank: int) -> Array:
    return np.asarray(
        np.delete(np.arange(C), blank)[-_LABELS[_turns(count)][:, np.arange(S) % _LABELS.shape[1]] % (C - 1)]
    )


def valid_targets(targets: Array, target_lengths: Array, C: int, blank: int) -> Array:
    padding = np.arange(targets.shape[1]) >= target_lengths[:, None]
    return np.asarray(padding | ((targets >= 0) & (targets < C) & (targets != blank)))


INPUT_LENGTHS = Integers(
    "integer in [0, T]",
    # A repeated label then lacks the frame for its blank. Without zero_infinity, that would hide a whole sum.
    lambda count, T, zero_infinity: T - _INPUT_SHORTFALL[_turns(count)] - (_turns(count) == 1) * zero_infinity,
    lambda input_lengths, T: (input_lengths >= 0) & (input_lengths <= T),
)
TARGET_LENGTHS = Integers(
    "integer in [0, S]",
    lambda count, S: S - _TARGET_SHORTFALL[_turns(count)],
    lambda target_lengths, S: (target_lengths >= 0) & (target_lengths <= S),
)

CTC = Op(
    "ctc_loss",
    (
        Overload(
            (
                Tensor("log_probs", LOG_PROBABILITY, "TC", axes=lambda: (0, -1), masked=True),
                Tensor(
                    "targets",
                    Integers("integer in [0, C), not blank", draw_targets, valid_targets),
                    "S",
                    role=Role.LABEL,
                ),
                Tensor("input_lengths", INPUT_LENGTHS),
                Tensor("target_lengths", TARGET_LENGTHS),
                Option("blank", 0, (1, 2)),
                REDUCTION,
                Option("zero_infinity", False, (True,)),
            ),
            definition,
            stable,
            divisor=divisor,
            sizes=sizes,
            ranks=range(2),
            widest=17,
            empty=False,
        ),
    ),
    ("_ctc_loss",),
)
