"""The two loops of `linear_cross_entropy`, each of which holds one chunk of the logits at a time.

The forward sweep takes chunks of tokens. A matmul makes their logits, the kernel overwrites those with their
gradient, and a second matmul finishes the gradient of these tokens' features. A third adds to the weight's gradient,
in float32. Where that accumulator does not fit, or the cotangent differs between tokens, the backward sweep takes
chunks of classes instead. It makes the logits again, and finishes the gradient of these classes' weights at once.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from . import mosaic, row_kernels
from .derivatives import vary_together
from .execution import Settings
from .linear_plan import Plan
from .rows import IGNORED, WholeRows
from .shares import Shares, Targets, targets
from .softmax import CrossEntropy, Problem, Summary

Carry = TypeVar("Carry")

# Gradients are scaled to about 2^14 before they are rounded to float16, whose largest number is nearly 2^16.
_FLOAT16_BITS = 14
_FLOAT16_MAX = 65504.0


class Batch(NamedTuple):
    """The arrays of a call. With a sharded vocabulary, the weight and the bias are this device's classes only."""

    input: Array
    linear_weight: Array
    linear_bias: Array | None
    shares: Shares
    z_share: Array | None


class Trained(NamedTuple):
    """Which gradients are wanted."""

    input: bool = False
    linear_weight: bool = False
    linear_bias: bool = False


class Gradients(NamedTuple):
    """None stands for one that is not wanted."""

    input: Array | None = None
    linear_weight: Array | None = None
    linear_bias: Array | None = None


class Saved(NamedTuple):
    """What the forward sweep leaves for the backward pass."""

    summary: Summary
    #: The input's gradient is in its own dtype. The others are float32 sums, if the plan accumulates them.
    gradients: Gradients
    #: The cotangent of each token that the input's gradient is for, and the one that the sums are for.
    input_cotangent: Array
    sum_cotangent: Array


def _over_chunks(total: int, size: int, step: Callable[[Array, Array, Carry], Carry], carry: Carry) -> Carry:
    """Loops over `step(start, first that no earlier chunk held, carry)`. The last chunk is moved back to fit."""
    if size == total:
        return step(jnp.int32(0), jnp.int32(0), carry)

    def body(state: tuple[Array, Carry]) -> tuple[Array, Carry]:
        index, carry = state
        first_new = index * size
        return index + 1, step(jnp.minimum(first_new, total - size) if total % size else first_new, first_new, carry)

    # Not a scan, out of which autodiff hoists constants: each would become an array the size of a chunk's logits.
    return lax.while_loop(lambda state: state[0] < -(-total // size), body, (jnp.int32(0), carry))[1]


def _sliced(tree: Any, start: Array, size: int) -> Any:
    return jax.tree.map(lambda array: lax.dynamic_slice_in_dim(array, start, size, allow_negative_indices=False), tree)


def _updated(tree: Any, chunks: Any, start: Array) -> Any:
    def update(array: Array, chunk: Array) -> Array:
        return lax.dynamic_update_slice_in_dim(array, chunk.astype(array.dtype), start, 0, allow_negative_indices=False)

    return jax.tree.map(update, tree, chunks)


def _zeros(batch: Batch, shape: tuple[int, ...]) -> Array:
    return vary_together(jnp.zeros(shape, jnp.float32), batch.input)[0]


def _unwritten(like: Array) -> Array:
    """Room for a gradient whose every entry a loop will write. Zeros would cost one more pass over it."""
    return vary_together(lax.empty(like.shape, like.dtype), like)[0]


def _power_of_two(exponent: Array) -> Array:
    # Kept well within float32's range, so that it can be multiplied by a cotangent and divided by.
    return jnp.ldexp(jnp.float32(1), jnp.clip(exponent, -64, 64))


def _largest(values: Array) -> Array:
    """The largest size among those that are finite, so that one spoilt token leaves the others' scale alone."""
    return jnp.max(jnp.where(jnp.isfinite(values), jnp.abs(values), 0))


@dataclasses.dataclass(frozen=True)
class Sweeps:
    """The loops, with the options that are compiled into them."""

    settings: Settings
    softcap: float | None
    vocabulary_axis: str | None
    #: The precision of the matmuls.
    precision: lax.Precision | None

    @property
    def _algorithm(self) -> CrossEntropy:
        return CrossEntropy(softcap=self.softcap, returns_summary=True)

    def _product(self, subscripts: str, left: Array, right: Array, dtype: Any = jnp.float32) -> Array:
        return jnp.einsum(subscripts, left, right, precision=self.precision, preferred_element_type=dtype)

    def _logits(self, input: Array, linear_weight: Array, linear_bias: Array | None) -> Array:
        logits = self._product("nd,cd->nc", input, linear_weight, input.dtype)
        # Without the barrier, XLA may skip the rounding for one reader of the logits and not for another.
        rounded: Array = lax.optimization_barrier(logits if linear_bias is None else logits + linear_bias)
        return rounded

    def _own_targets(self, batch: Batch) -> tuple[Targets, Array | None]:
        """The targets and the smoothing, with classes counted from this device's first."""
        classes, smoothing = len(batch.linear_weight), batch.shares.smoothing
        devices = 1 if self.vocabulary_axis is None else lax.axis_size(self.vocabulary_axis)
        whole = targets(batch.shares, classes * devices)._replace(z_share=batch.z_share)
        if self.vocabulary_axis is None:
            return whole, smoothing
        first = lax.axis_index(self.vocabulary_axis) * classes
        pivot = jnp.where((whole.pivot >= first) & (whole.pivot < first + classes), whole.pivot - first, classes)
        own = whole._replace(
            pivot=jnp.where(whole.pivot == IGNORED, IGNORED, pivot),
            label=None if whole.label is None else whole.label - first,
        )
        return own, smoothing if smoothing is None or smoothing.size == 1 else _sliced(smoothing, first, classes)

    def _rounding_scale(self, batch: Batch, targets: Targets, cotangent: Array | float) -> Array:
        """The factor by which the logits' gradient is scaled while it is held in 16 bits.

        Early in training, nearly every label has the same gradient, so the rounding errors would all agree. The
        factor makes that gradient a power of two. In float16 it also does the work of a loss scale.
        """
        dtype = batch.input.dtype
        if dtype == jnp.float32:
            return jnp.ones((), jnp.float32)
        mantissa, _ = jnp.frexp(_largest(cotangent * targets.pivot_share))
        scale: Array = 1 / jnp.maximum(mantissa, 0.5)
        if dtype == jnp.float16:
            bound = jnp.abs(targets.total_share)
            if targets.z_share is not None:
                bound += 2 * jnp.abs(targets.z_share) * self._logsumexp_bound(batch)
            scale *= _power_of_two(_FLOAT16_BITS - jnp.frexp(_largest(cotangent * bound))[1])
        return scale

    def _logsumexp_bound(self, batch: Batch) -> Array:
        """No logsumexp of float16 logits is larger than this, by the Cauchy–Schwarz inequality."""
        input, weight = (_largest(jnp.linalg.norm(side.astype(jnp.float32), axis=1)) for side in batch[:2])
        logit = input * weight + (0 if batch.linear_bias is None else _largest(batch.linear_bias))
        bound: Array = jnp.minimum(logit, self.softcap or _FLOAT16_MAX) + math.log(len(batch.linear_weight))
        if (axis := self.vocabulary_axis) is None:
            return bound
        return jnp.asarray(lax.pmax(bound, axis)) + math.log(lax.axis_size(axis))

    def _slopes(self, problem: Problem, summary: Summary, first: Array | int = 0) -> Array:
        """The gradient for the classes from `first` on, given their whole rows' summary. XLA makes it one pass."""
        assert problem.cotangent is not None
        logits = problem.logits
        rows = WholeRows(logits, problem.smoothing, problem.targets.pivot, first, mosaic.is_coarse(logits))
        rows.write(self._algorithm.gradient(rows, summary, problem.targets, problem.cotangent))
        assert rows.gradient is not None
        return rows.gradient

    def _solve(self, problem: Problem) -> tuple[Summary, Array | None]:
        """The summary of each whole row, and the gradient of these logits if there is a cotangent."""
        if (axis := self.vocabulary_axis) is None:
            wanted = problem.cotangent is not None
            fields, slopes = row_kernels.solve(self._algorithm, problem, self.settings, overwrite=wanted)
            return Summary(*fields), slopes
        fields, _ = row_kernels.solve(self._algorithm, problem._replace(cotangent=None), self.settings)
        own = Summary(*vary_together(*fields, problem.logits)[:-1])
        picked, maximum = lax.pmax((own.picked, own.maximum), axis)
        summary = Summary(picked, maximum, *lax.psum(own.sums_about(maximum), axis))
        return summary, None if problem.cotangent is None else self._slopes(problem, summary)

    def forward(self, batch: Batch, plan: Plan, trained: Trained, likely_cotangent: Array) -> tuple[Array, Saved]:
        """Each token's loss, and what `backward` needs.

        The input's gradient is rounded for `likely_cotangent`. One that differs from it by more than a power of two
        costs a second rounding.
        """
        input, linear_weight, linear_bias = batch[:3]
        tokens, size = len(input), plan.tokens
        own_targets, smoothing = self._own_targets(batch)
        summed = trained if plan.classes is None else Trained()
        scale = self._rounding_scale(batch, own_targets, 1.0)
        cotangent = _zeros(batch, (size,)) + scale if trained.input or any(summed) else None

        def step(start: Array, first_new: Array, saved: Saved) -> Saved:
            features, chunk_targets = _sliced((input, own_targets), start, size)
            logits = self._logits(features, linear_weight, linear_bias)
            summary, slopes = self._solve(Problem(logits, chunk_targets, smoothing, cotangent))
            saved = saved._replace(summary=_updated(saved.summary, summary, start))
            if slopes is None:
                return saved

            of_input, of_weight, of_bias = saved.gradients
            if of_input is not None:
                gradient = self._product("nc,cd->nd", slopes, linear_weight) * (likely_cotangent / scale)
                if input.dtype == jnp.float16:
                    # The loss scale is not known yet, so each token is scaled to fill float16's range.
                    shift = _power_of_two(_FLOAT16_BITS - jnp.frexp(jnp.max(jnp.abs(gradient), axis=1))[1])
                    gradient *= shift[:, None]
                    cotangents = _updated(saved.input_cotangent, likely_cotangent * shift, start)
                    saved = saved._replace(input_cotangent=cotangents)
                of_input = _updated(of_input, gradient, start)
            new = (start + jnp.arange(size) >= first_new)[:, None] if tokens % size else True
            if of_weight is not None:
                of_weight += self._product("nc,nd->cd", slopes, jnp.where(new, features, 0))
            if of_bias is not None:
                of_bias += jnp.sum(jnp.where(new, slopes, 0), axis=0, dtype=jnp.float32)
            return saved._replace(gradients=Gradients(of_input, of_weight, of_bias))

        per_token = _zeros(batch, (tokens,))
        empty = Saved(
            Summary(*[per_token] * self._algorithm.summary_size(smoothing is not None)),
            Gradients(
                _unwritten(input) if trained.input else None,
                _zeros(batch, linear_weight.shape) if summed.linear_weight else None,
                _zeros(batch, linear_weight.shape[:1]) if summed.linear_bias else None,
            ),
            input_cotangent=per_token + likely_cotangent,
            sum_cotangent=scale,
        )
        saved = _over_chunks(tokens, size, step, empty)
        return self._algorithm.losses(saved.summary, own_targets), saved

    def backward(self, batch: Batch, plan: Plan, trained: Trained, saved: Saved, cotangent: Array) -> Gradients:
        """The gradients for a float32 cotangent, which is one for each token or, if the plan accumulates, a scalar."""
        dtype, (of_input, *sums) = batch.input.dtype, saved.gradients
        if of_input is not None:
            of_input = (of_input * (cotangent / saved.input_cotangent)[:, None]).astype(dtype)
        if plan.classes is not None:
            return self._sweep_classes(batch, plan.classes, trained, saved.summary, cotangent)._replace(input=of_input)
        factor = cotangent / saved.sum_cotangent
        return Gradients(of_input, *jax.tree.map(lambda total: (total * factor).astype(dtype), sums))

    def _sweep_classes(
        self, batch: Batch, size: int, trained: Trained, summary: Summary, cotangent: Array
    ) -> Gradients:
        input, linear_weight, linear_bias = batch[:3]
        own_targets, smoothing = self._own_targets(batch)
        scale = self._rounding_scale(batch, own_targets, cotangent)
        scaled_cotangent = jnp.broadcast_to(cotangent * scale, (len(input),))

        def step(start: Array, _first_new: Array, gradients: Gradients) -> Gradients:
            logits = self._logits(input, *_sliced((linear_weight, linear_bias), start, size))
            if self.softcap is None:
                # A matmul of another shape may round a logit to above the first sweep's maximum.
                logits = jnp.minimum(logits, summary.maximum.astype(input.dtype)[:, None])
            shares = smoothing if smoothing is None or smoothing.size == 1 else _sliced(smoothing, start, size)
            slopes = self._slopes(Problem(logits, own_targets, shares, scaled_cotangent), summary, start)
            chunks = Gradients(
                None,
                self._product("nc,nd->cd", slopes, input) / scale if trained.linear_weight else None,
                jnp.sum(slopes, axis=0, dtype=jnp.float32) / scale if trained.linear_bias else None,
            )
            updated: Gradients = _updated(gradients, chunks, start)
            return updated

        empty = Gradients(
            None,
            _unwritten(linear_weight) if trained.linear_weight else None,
            _unwritten(linear_bias) if trained.linear_bias and linear_bias is not None else None,
        )
        return _over_chunks(len(linear_weight), size, step, empty)
