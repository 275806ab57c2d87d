"""Results in mpmath, the authority: every witness and every `eval` comes from here."""

from collections.abc import Sequence

import numpy as np

from oracle.errors import OracleError
from oracle.exact.arithmetic import Balls, Mpmath
from oracle.exact.evaluate import ExactPoints, ExactResults, by_integers, evaluate, points_first, settle
from oracle.expect.exact_truth import exact_truth
from oracle.spec.dtypes import Array, DType
from oracle.spec.quantity import VALUE, Quantity
from oracle.spec.units import Units, per_unit

#: mpmath checks the balls on up to this many numbers, which takes it about a second. On more, their proven bounds do.
_MPMATH_SIZE = 1 << 11
#: The balls take some seconds on this many.
_BALLS_SIZE = 1 << 18
#: A definition over a whole call takes about this many times more steps for each number.
_WHOLE_CALL_STEPS = 32


def is_affordable(units: Units) -> bool:
    """Whether `mpmath_results` can be had for the `units` in some seconds."""
    size = units.unit_size * (_WHOLE_CALL_STEPS if units.overload.whole else 1)
    return (
        units.overload.stable is None
        or len(units) * size <= _BALLS_SIZE
        or len(units.distinct()[0]) * size <= _BALLS_SIZE
    )


def is_smooth(unit: Units) -> bool:
    """Whether one `unit` lies on no tie of its definition, and so on no kink."""
    return not settle(ExactPoints.of(unit, Balls()), [VALUE], DType.FLOAT64).tied.any()


def mpmath_results(units: Units, quantities: Sequence[Quantity]) -> dict[Quantity, Array]:
    """(units, *core) mpmath numbers, good to float64 at least. At a kink, the middle of the one-sided slopes."""
    results = {quantity: np.full((len(units), *units.core(quantity)), np.nan, object) for quantity in quantities}
    has_nan = np.any([per_unit(np.isnan(array), np.logical_or, False) for array in units.reals.values()], axis=0)
    numbers = np.flatnonzero(~has_nan)
    for group in by_integers(units.take(numbers)) if len(numbers) else ():
        part = units.take(numbers[group])
        # The balls find a precision that is enough, and mpmath has to agree with them there.
        bounded = settle(ExactPoints.of(part, Balls()), quantities, DType.FLOAT64)
        if len(part) * part.unit_size > _MPMATH_SIZE and part.unit_size > _MPMATH_SIZE // 8:
            for quantity in quantities:
                results[quantity][numbers[group]] = bounded.floats(quantity)
            continue
        arithmetic, found = Mpmath(bounded.bits + 64), ExactResults(len(part))
        evaluate(ExactPoints.of(part, arithmetic), np.arange(len(part)), quantities, arithmetic, DType.FLOAT64, found)
        tied = np.flatnonzero(bounded.tied & ~part.non_finite)
        sided = exact_truth(part.take(tied), list(dict.fromkeys([VALUE, *quantities])), DType.FLOAT64)
        for quantity in quantities:
            expected, values = bounded.floats(quantity), points_first(found.results[quantity])
            agree = np.isclose(found.floats(quantity), expected, rtol=1e-15, atol=1e-322, equal_nan=True)
            if not (per_unit(agree, np.logical_and, True) | part.non_finite).all():
                raise OracleError("the op's definition does not settle at this input; check it against `show`")
            values[~np.isfinite(expected)] = expected[~np.isfinite(expected)]
            limits = sided[quantity].value
            values[tied] = np.where(limits == expected[tied], values[tied], limits)
            results[quantity][numbers[group]] = values
    return results
