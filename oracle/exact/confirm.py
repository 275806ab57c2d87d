"""Results in mpmath, the authority: every witness and every `eval` comes from here."""

from collections.abc import Sequence

import numpy as np

from oracle.dtypes import Array, DType
from oracle.errors import OracleError
from oracle.exact.arithmetic import Balls, Mpmath
from oracle.exact.evaluate import Evaluation, Points, by_integers, evaluate, points_first, settle
from oracle.exact.truth import exact_truth
from oracle.probe import VALUE, Probe
from oracle.units import Units, per_unit


def mpmath_results(units: Units, probes: Sequence[Probe]) -> dict[Probe, Array]:
    """(units, *core) mpmath numbers, good to float64 at least. At a kink, the middle of the one-sided slopes."""
    results = {probe: np.full((len(units), *units.core(probe)), np.nan, object) for probe in probes}
    has_nan = np.any([per_unit(np.isnan(array), np.logical_or, False) for array in units.reals.values()], axis=0)
    numbers = np.flatnonzero(~has_nan)
    for group in by_integers(units.take(numbers)) if len(numbers) else ():
        part = units.take(numbers[group])
        # The balls find a precision that is enough, and mpmath has to agree with them there.
        bounded = settle(Points.of(part, Balls()), probes, DType.FLOAT64)
        arithmetic, found = Mpmath(bounded.bits + 64), Evaluation(len(part))
        evaluate(Points.of(part, arithmetic), np.arange(len(part)), probes, arithmetic, DType.FLOAT64, found)
        tied = np.flatnonzero(bounded.tied & ~part.non_finite)
        sided = exact_truth(part.take(tied), list(dict.fromkeys([VALUE, *probes])), DType.FLOAT64)
        for probe in probes:
            expected, values = bounded.floats(probe), points_first(found.results[probe])
            agree = np.isclose(found.floats(probe), expected, rtol=1e-15, atol=1e-322, equal_nan=True)
            if not (per_unit(agree, np.logical_and, True) | part.non_finite).all():
                raise OracleError("the op's definition does not settle at this input; check it against `show`")
            values[~np.isfinite(expected)] = expected[~np.isfinite(expected)]
            limits = sided[probe].value
            values[tied] = np.where(limits == expected[tied], values[tied], limits)
            results[probe][numbers[group]] = values
    return results
