"""ATen's backward op of CTC, which is handed the forward algorithm's table."""

from dataclasses import replace
from typing import Any

import numpy as np

from oracle.exact import Real, anything, exp, gradient, stack
from oracle.exact.number import real
from oracle.lazy import jax, jnp
from oracle.ops import ctc
from oracle.ops.backward import aten
from oracle.ops.stable import Floats
from oracle.spec.domains import COTANGENT, REAL
from oracle.spec.dtypes import Array
from oracle.spec.op import Tensor, invoke, plain_divisor

#: A kernel exponentiates a difference from the loss that it is handed. Beyond this, that is mostly rounding.
_LARGEST_LOSS = 2**16


def definition(grad: Real, log_probs: Real, neg_log_likelihood: Real, input_lengths: int, **given: Any) -> Real:
    """grad · (exp(x) + d/dx of ctc_loss) on each sequence's frames, and 0 after them

    This is the gradient by the logits of a log_softmax before the loss: ATen's contract.
    """
    if neg_log_likelihood > _LARGEST_LOSS:
        return log_probs * (0 if given["zero_infinity"] and neg_log_likelihood >= np.inf else anything())
    loss = invoke(ctc.definition, {**given, "log_probs": log_probs, "input_lengths": input_lengths})
    frames = stack(int(time < input_lengths) for time in range(len(log_probs)))[:, None]
    return grad * (frames * exp(log_probs) + gradient(real(loss), [log_probs])[0])


def stable(grad: Floats, log_probs: Floats, input_lengths: Floats, **given: Any) -> Floats:
    loss, pull = jax.vjp(
        lambda x: invoke(ctc.stable, {**given, "log_probs": x, "input_lengths": input_lengths}), log_probs
    )
    is_possible = given["neg_log_likelihood"] < np.inf
    counted = (jnp.arange(log_probs.shape[1]) < input_lengths[:, None]) & is_possible[:, None]
    return grad[:, None, None] * jnp.where(counted[..., None], jnp.exp(log_probs) + pull(jnp.ones_like(loss))[0], 0)


@np.errstate(all="ignore")
def forward_table(log_probs: Array, targets: Array, blank: int) -> Array:
    """(units, frames, states): the log-probability of being in each state after each frame."""
    states = np.full((len(targets), 2 * targets.shape[1] + 1), blank)
    states[:, 1::2] = targets
    emitted = np.take_along_axis(log_probs, states.clip(0, log_probs.shape[-1] - 1)[:, None], axis=-1)
    mass, rows = np.where(np.arange(states.shape[1]) == 0, 0, -np.inf) + np.zeros(states.shape), []
    for frame in np.moveaxis(emitted, 1, 0):
        before = np.pad(mass, ((0, 0), (2, 0)), constant_values=-np.inf)
        skipped = np.where(states != np.roll(states, 2, axis=1), before[:, :-2], -np.inf)
        rows.append(mass := np.logaddexp(np.logaddexp(mass, before[:, 1:-1]), skipped) + frame)
    return np.stack(rows, axis=1)


@np.errstate(all="ignore")
def forward_loss(log_probs: Array, targets: Array, input_lengths: Array, target_lengths: Array, blank: int) -> Array:
    table = np.pad(forward_table(log_probs, targets, blank), ((0, 0), (1, 0), (1, 0)), constant_values=-np.inf)
    # Before the first frame, every path is in the first state.
    table[:, 0, 1] = 0
    ends = (table[np.arange(len(table)), input_lengths, 2 * target_lengths + last] for last in (0, 1))
    return np.asarray(-np.logaddexp(*ends))


(_FORWARD,) = ctc.CTC.overloads
CTC_BACKWARD = aten(
    "_ctc_loss_backward",
    replace(
        _FORWARD,
        parameters=(
            Tensor("grad", COTANGENT),
            *_FORWARD.tensors.values(),
            Tensor("neg_log_likelihood", REAL, derived=forward_loss),
            Tensor("log_alpha", REAL, "TA", masked=True, derived=forward_table),
            *(replace(_FORWARD.options[name], required=True) for name in ("blank", "zero_infinity")),
        ),
        definition=definition,
        stable=stable,
        divisor=plain_divisor,
        sizes=lambda width: {**ctc.sizes(width), "A": 2 * ctc.sizes(width)["S"] + 1},
        output="TC",
        ranks=range(1, 2),
        order=0,
        backward=True,
        trusting=True,
    ),
)
