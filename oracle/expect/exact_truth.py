"""Exact results, their sensitivity to the inputs, and what mathematics leaves open at kinks and jumps."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from oracle.exact.arithmetic import Arithmetic, balls, lift
from oracle.exact.evaluate import LADDER, ExactPoints, by_integers, points_first, points_last, settle
from oracle.exact.state import called_in
from oracle.expect.sensitivity import GROUPS, SMALL_CORE, steps
from oracle.expect.truth import ANY_FINITE, ANYTHING, Truth
from oracle.spec.domains import Interval
from oracle.spec.dtypes import Array, DType
from oracle.spec.quantity import VALUE, Mode, Quantity
from oracle.spec.units import Units, column, per_unit

#: The relative step of a sensitivity: below one float64 ULP, so that it crosses no threshold it is not on.
_NUDGE = 2.0**-60
#: The step to one side of a tie, and the difference between sides that is more than that step can explain.
_ASIDE, _APART = 2.0**-256, 2.0**-128


def exact_truth(units: Units, quantities: Sequence[Quantity], dtype: DType, *, sensitive: bool = True) -> Truth:
    """The exact `quantities` of each of the `units`, with what the `dtype` leaves open.

    The quantities include the value, and the gradient of each argument that they hold a second derivative of. The
    sensitivities stay 0 unless `sensitive`.
    """
    with np.errstate(all="ignore"):
        truth = _reading(units, quantities, dtype, sensitive=sensitive)
        for index, other in _other_readings(units, dtype):
            alternative = _reading(other, quantities, dtype, sensitive=False)
            for quantity in quantities:
                value, _, open_offset, open_radius = alternative[quantity]
                truth[quantity].admit(value + open_offset - open_radius, value + open_offset + open_radius, index)
    return truth


def _other_readings(units: Units, dtype: DType) -> Iterator[tuple[Array, Units]]:
    """The other defensible ways to read the arguments: options rounded to the dtype, subnormals flushed."""
    rounded = {
        name: float(dtype.round(value)) if units.overload.options[name].domain and value is not None else value
        for name, value in units.options.items()
    }
    if rounded != units.options:
        yield np.arange(len(units)), replace(units, options=rounded)
    small = {name: (array != 0) & (np.abs(array) < dtype.tiny) for name, array in units.reals.items()}
    index = np.flatnonzero(np.any([per_unit(mask, np.logical_or, False) for mask in small.values()], axis=0))
    if len(index):
        flushed = {name: np.where(mask, 0, units.arrays[name]) for name, mask in small.items()}
        yield index, units.updated(flushed).take(index)


def _reading(units: Units, quantities: Sequence[Quantity], dtype: DType, *, sensitive: bool = True) -> Truth:
    truth = Truth(units, quantities)
    has_nan = np.any([per_unit(np.isnan(array), np.logical_or, False) for array in units.reals.values()], axis=0)
    truth.matrix[0][:, has_nan] = np.nan
    numbers = np.flatnonzero(~has_nan)
    for group in by_integers(units.take(numbers)) if len(numbers) else ():
        truth.matrix[..., numbers[group]] = _group(units.take(numbers[group]), quantities, dtype, sensitive).matrix
    _open_hard_labels(units, truth)
    truth.matrix[1][:, units.non_finite] = 0
    truth.matrix[3][:, units.non_finite] = ANYTHING
    return truth


def _group(units: Units, quantities: Sequence[Quantity], dtype: DType, sensitive: bool) -> Truth:
    count, truth = len(units), Truth(units, quantities)
    wanted = steps(units.overload, units.arrays) if sensitive else []
    with balls(LADDER[3]) as arithmetic:
        centre = ExactPoints.of(units, arithmetic)
        moves = [
            {key: _nudged(centre.reals[key], points_last(step), arithmetic) for key, step in move.items()}
            for move in wanted
            if any(step.any() for step in move.values())
        ]
        points = _copies(centre, [{}, *moves])
    found = settle(points, quantities, dtype)
    tied, flips = found.tied[:count] & ~units.non_finite, found.near[:count] * ~units.non_finite
    for quantity in quantities:
        known, results = truth[quantity], found.results[quantity]
        grid = results.reshape(*results.shape[:-1], -1, count)
        known.value[:] = points_first(grid[..., 0, :].astype(float))
        known.value[found.undefined[:count]] = np.nan
        with balls(LADDER[0]):
            changes = (grid[..., 1:, :] - grid[..., :1, :]).astype(float) * (dtype.eps / _NUDGE)
        changes = np.abs(points_first(points_first(changes)))
        usable = column(~(found.undefined | found.unsettled)[count:].reshape(-1, count), changes)
        # A step across a kink or a jump says nothing about the local slope.
        limit = 2.0**30 * dtype.eps * (1 + np.abs(known.value) + column(np.abs(units.position), known.value))
        usable = usable & np.isfinite(changes) & ~(column(tied | (flips > 0), known.value) & (changes > limit))
        known.sensitivity[:] = np.where(usable, changes, 0).sum(axis=0)
        known.sensitivity[(found.unsettled | found.undefined)[:count]] = np.nan
    if tied.any():
        _look_from_each_side(units.take(tied), centre.take(np.flatnonzero(tied)), np.flatnonzero(tied), truth, dtype)
    for forced_branches in ((-1,), (1,), (-1, 1), (1, -1)):
        if not (near := flips >= len(forced_branches)).any():
            break
        forced = _other_branch(centre.take(np.flatnonzero(near)), quantities, dtype, forced_branches)
        for quantity, other in forced.items():
            other = np.where(np.isnan(other), truth[quantity].value[near], other)
            # The other branch rounds too, and may be far larger than the exact one and its allowance.
            rounding = np.where(other == truth[quantity].value[near], 0, 8 * dtype.eps * np.abs(other))
            truth[quantity].admit(other - rounding, other + rounding, near)
    _open_second_derivatives(truth)
    truth.matrix[..., found.open[:count]] = np.reshape([np.nan, 0, 0, ANYTHING], (4, 1, 1))
    return truth


def _other_branch(
    points: ExactPoints, quantities: Sequence[Quantity], dtype: DType, forced_branches: tuple[int, ...]
) -> dict[Quantity, Array]:
    """The results if the comparisons that a rounding could flip go the way of the `forced_branches`.

    A comparison that keeps a result finite is owed the working precision: a clamp at 1 - 1e-6 must not round to 1.
    """
    forced = settle(points, quantities, dtype, forced_branches)
    found = {quantity: forced.floats(quantity) for quantity in quantities}
    is_infinite = np.any([per_unit(np.isinf(each), np.logical_or, False) for each in found.values()], axis=0)
    if dtype.eps > DType.FLOAT32.eps and is_infinite.any():
        with called_in(dtype):
            wider = settle(points.take(np.flatnonzero(is_infinite)), quantities, DType.FLOAT32, forced_branches)
        for quantity, results in found.items():
            results[is_infinite] = np.where(
                np.isinf(results[is_infinite]), wider.floats(quantity), results[is_infinite]
            )
    return found


def _nudged(numbers: Array, step: Array, arithmetic: Arithmetic) -> Array:
    moved, where = numbers.copy(), step != 0
    moved[where] += lift(arithmetic, step[where]) * _NUDGE
    return moved


def _copies(centre: ExactPoints, moves: Sequence[dict[str, Array]]) -> ExactPoints:
    """One copy of all the points for each move, which replaces some of their arrays."""
    reals = {key: np.concatenate([move.get(key, x) for move in moves], axis=-1) for key, x in centre.reals.items()}
    return replace(centre, reals=reals)


def _look_from_each_side(units: Units, centre: ExactPoints, index: Array, truth: Truth, dtype: DType) -> None:
    """Replace the derivatives at ties by their one-sided limits, which tell a true kink from a false one."""
    names = [name for name in units.overload.differentiable if name in units.arrays]
    rng = np.random.default_rng(0)
    with balls(LADDER[3]) as arithmetic:
        sizes, drift = {}, {}
        for name in names:
            array = points_last(units.arrays[name])
            sizes[name] = lift(arithmetic, np.where(array == 0, 1, np.minimum(np.abs(array), 1))) * _ASIDE
            # A far smaller move of everything else breaks the ties that the step itself leaves standing.
            drift[name] = centre.reals[name] + sizes[name] * (rng.uniform(1, 2, (*array.shape[:-1], 1)) * 2.0**-64)
        moves = [
            (name, {**drift, name: drift[name] + sizes[name] * (sign * pattern[..., None])})
            for name in names
            for pattern in _patterns(sizes[name].shape[:-1])
            for sign in (-1, 1)
        ]
        points = _copies(centre, [move for _, move in moves])
    sides = settle(points, truth.quantities, dtype, start=LADDER[1])
    # An option of 0 collapses a piece of the formula to one point, whose slope is as defensible as its sides'.
    degenerate = any(units.overload.options[name].domain and value == 0 for name, value in units.options.items())
    jumps = np.zeros(len(units), bool)
    outside = (sides.undefined | sides.open).reshape(len(moves), len(units))
    for quantity in truth.quantities:
        known = truth[quantity]
        at = known.value[index]
        seen = sides.floats(quantity).reshape(len(moves), *at.shape)
        low, high = np.fmin.reduce(seen), np.fmax.reduce(seen)
        low, high = (np.where(np.isnan(end) | _together(end, at), at, end) for end in (low, high))
        low, high = (np.where((end != at) & (np.abs(end) < _APART), 0, end) for end in (low, high))
        if quantity == VALUE:
            jumps = per_unit((low != at) | (high != at), np.logical_or, False)
            continue
        if degenerate:
            low, high = np.minimum(low, at), np.maximum(high, at)
        unbounded = column(jumps, at) | ~np.isfinite(at) | ~np.isfinite(high - low)
        known.value[index] = np.where(unbounded, at, low / 2 + high / 2)
        known.open_radius[index] = np.where(unbounded, ANYTHING, np.where(_together(low, high), 0, (high - low) / 2))
        # A pole at the end of an argument's domain, such as log 0 under a clamp: the slope by it there says nothing
        # about the slope one ULP inside, so libraries pick any. NaN and inf are still wrong.
        at_end = outside[[name in (quantity.arg, quantity.along) for name, _ in moves]].any(axis=0)
        known.open_radius[index[at_end]] = np.maximum(known.open_radius[index[at_end]], ANY_FINITE)


def _patterns(core: tuple[int, ...]) -> Array:
    """The ways to leave a tie, as (patterns, *core): each element alone or, in a large core, a few random signs."""
    size = math.prod(core)
    if size <= SMALL_CORE:
        return np.eye(size).reshape(size, *core)
    return np.random.default_rng(0).choice([-1.0, 1.0], (GROUPS, *core))


def _together(a: Array, b: Array) -> Array:
    return np.asarray((a == b) | (np.abs(a - b) <= _APART + 2.0**-50 * np.minimum(np.abs(a), np.abs(b))))


def _open_second_derivatives(truth: Truth) -> None:
    """At a kink they are anything; where only the curvature jumps, anything finite."""
    kinked = np.zeros(truth.matrix.shape[-1], bool)
    for quantity in truth.quantities:
        open_radius = truth[quantity].open_radius
        if quantity.mode is Mode.GRAD:
            kinked |= per_unit((open_radius > 0) & (open_radius != ANY_FINITE), np.logical_or, False)
        elif quantity.mode is Mode.HESS:
            open_radius[(open_radius > 0) & (open_radius < ANY_FINITE)] = ANY_FINITE
            open_radius[kinked] = ANYTHING
    # Each element may take any of its slopes, and a forward derivative adds them up.
    for quantity in truth.quantities:
        if quantity.mode is Mode.JVP and Quantity(Mode.GRAD, quantity.arg) in truth.quantities:
            slopes, open_radius = truth[Quantity(Mode.GRAD, quantity.arg)].open_radius, truth[quantity].open_radius
            if slopes.ndim > 1:
                open_radius[:] = np.maximum(open_radius, column(2 * per_unit(slopes, np.add, 0), open_radius))


def _open_hard_labels(units: Units, truth: Truth) -> None:
    """A hard label is the end of its domain, so the slope by it may stop there, as that of a clamp may."""
    for quantity in truth.quantities:
        domain = units.overload.tensors[quantity.arg].domain if quantity.arg else None
        if isinstance(domain, Interval) and domain.hard:
            known, hard = truth[quantity], np.isin(units.arrays[quantity.arg], domain.hard)
            if quantity.mode is Mode.GRAD:
                end = np.where(hard, 0, known.value)
                known.admit(end, end)
            else:
                rows = per_unit(hard, np.logical_or, False)
                known.open_radius[rows] = np.maximum(known.open_radius[rows], ANY_FINITE)
