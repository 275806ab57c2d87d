"""The float64 screen of a definition that has no stable form of its own: the definition, run in float64.

It may cancel or overflow where the implementation does. It then objects, and exact arithmetic decides.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from oracle.exact.arithmetic import Doubles, lift
from oracle.exact.evaluate import ExactPoints, ExactResults, by_integers, evaluate, points_last
from oracle.exact.marks import VAST
from oracle.exact.number import gradient_terms
from oracle.expect.sensitivity import steps
from oracle.expect.tolerance import REFERENCE_EPS
from oracle.expect.truth import Truth
from oracle.spec.dtypes import Array, DType
from oracle.spec.quantity import VALUE, Mode, Quantity
from oracle.spec.units import Units

#: The relative step of a sensitivity: under half a float32 ULP, and far above float64's rounding.
_STEP = 2.0**-26
#: A change of more than this many times the step, relative to the result's size, is a jump and no slope.
_STEEPEST = 2.0**20


def truth_in_float64(
    units: Units, quantities: Sequence[Quantity], dtype: DType, *, sensitive: bool = True, storing: bool = False
) -> Truth:
    """The `quantities` of each of the `units` in a call of the `dtype`.

    The sensitivities stay 0 unless `sensitive`. With `storing`, each matmul's result is rounded to the dtype.
    """
    truth = Truth(units, quantities)
    with np.errstate(all="ignore"):
        for group in by_integers(units):
            truth.matrix[..., group] = _of_group(units.take(group), quantities, dtype, sensitive, storing).matrix
    return truth


def term_sizes(units: Units, quantities: Sequence[Quantity], dtype: DType) -> dict[Quantity, Array]:
    """For each gradient among the `quantities`, the sum of the sizes of its terms in each of the `units`.

    A backward pass adds those terms whoever writes it, so their roundings are owed to it. They grow with the inputs,
    as in attention, which no typical size does.
    """
    gradients = [each for each in quantities if each.mode is Mode.GRAD]
    found = {each: np.zeros((len(units), *units.core(each))) for each in gradients}
    with np.errstate(all="ignore"):
        for group in by_integers(units) if gradients else ():
            points = replace(ExactPoints.of(units.take(group), Doubles()), differentiate=gradient_terms)
            for quantity, sizes in _results(points, gradients, dtype, 1)[0].items():
                found[quantity][group] = np.nan_to_num(sizes)
    return found


def _of_group(units: Units, quantities: Sequence[Quantity], dtype: DType, sensitive: bool, storing: bool) -> Truth:
    truth, centre = Truth(units, quantities), replace(ExactPoints.of(units, Doubles()), storing=storing)
    # At a kink, every maximum and `abs` goes one way and then the other. All between the two slopes is defensible.
    up, is_tied = _results(centre, quantities, dtype, 1)
    down = _results(centre, quantities, dtype, -1)[0] if is_tied and list(quantities) != [VALUE] else up
    for quantity in quantities:
        known, gap = truth[quantity], np.abs(up[quantity] - down[quantity])
        known.value[:] = up[quantity] if down is up else up[quantity] / 2 + down[quantity] / 2
        known.open_radius[:] = np.where(gap > REFERENCE_EPS * np.abs(known.value).max(initial=0), gap / 2, 0)
    moves = [
        move for move in (steps(units.overload, units.arrays) if sensitive else ()) if any(map(np.any, move.values()))
    ]
    if moves:
        moved = [
            {key: lift(Doubles(), points_last(units.arrays[key] + _STEP * x)) for key, x in move.items()}
            for move in moves
        ]
        reals = {key: np.concatenate([move.get(key, x) for move in moved], axis=-1) for key, x in centre.reals.items()}
        beside = _results(replace(centre, reals=reals), quantities, dtype, 1)[0]
        for quantity in quantities:
            slopes = np.abs(beside[quantity].reshape(len(moves), *up[quantity].shape) - up[quantity]) / _STEP
            is_smooth = slopes < _STEEPEST * np.maximum(np.abs(up[quantity]), dtype.eps)
            truth[quantity].sensitivity[:] = max(dtype.eps, REFERENCE_EPS) * np.where(is_smooth, slopes, 0).sum(axis=0)
    return truth


def _results(
    points: ExactPoints, quantities: Sequence[Quantity], dtype: DType, side: int
) -> tuple[dict[Quantity, Array], bool]:
    """Each quantity as (points, *core), with ties decided for the `side`; and whether there were any."""
    found = ExactResults(len(points))
    evaluate(points, np.arange(len(points)), quantities, Doubles(), dtype, found, (side,))
    results = {quantity: found.floats(quantity) for quantity in quantities}
    # What has overflowed float64, or stands in for infinity, is for exact arithmetic to tell.
    return {each: np.where(np.abs(x) < VAST, x, np.nan) for each, x in results.items()}, bool(found.tied.any())
