"""Every check can fail. A sound result of each op is spoilt mechanically, which bounds each tolerance from above.

The sound one returns the exact result, rounded once to the dtype. It runs on a seeded fresh batch, far smaller than a
workload, and a mutant is caught if a point is `wrong` or the whole result is `lossy`.
"""

from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

from oracle.cases.plan import FIRST_ORDER, Plan
from oracle.cases.regimes import training_units
from oracle.cases.scope import Scope
from oracle.exact.number import Real
from oracle.exact.state import current
from oracle.expect.doubles import truth_in_float64
from oracle.expect.expectations import Expectations, divisors_of
from oracle.expect.solution import EXACT_SIZE, essentials
from oracle.expect.verdict import WRONG
from oracle.judge.graded import Numbers
from oracle.ops import OPS
from oracle.spec.case import Regime
from oracle.spec.dtypes import STANDARD, DType
from oracle.spec.quantity import VALUE
from oracle.spec.units import column

UNITS, STEPS = 100, 16
#: These ops and their backward ops only select, or round nothing but a hundredth of their input.
WITHOUT_ROUNDING = ("hardshrink", "hardtanh", "leaky_relu", "relu", "relu6", "softshrink", "threshold")
#: The significant bits of the next narrower type: float32, float16, bfloat16 and float8.
NARROWER = {DType.FLOAT64: 24, DType.FLOAT32: 11, DType.FLOAT16: 8, DType.BFLOAT16: 4}


def upper_binade(result, dtype):
    """Where the result is in the binade of its third quartile. Subnormal numbers may be flushed, so they do
    not count.
    """
    exponents, is_normal = np.frexp(result)[1], np.abs(result) >= min(dtype.tiny, np.abs(result).max())
    return is_normal & (exponents == np.quantile(exponents[is_normal], 0.75, method="lower"))


def narrowed(result, dtype):
    fraction, exponent = np.frexp(result)
    return np.ldexp(np.round(np.ldexp(fraction, NARROWER[dtype])), exponent - NARROWER[dtype])


def without_last(result, share):
    """The last `share` of the elements that are not 0 is never written."""
    written = np.flatnonzero(result)
    spoilt = result.copy()
    spoilt.flat[written[-max(1, round(share * len(written))) :]] = 0
    return spoilt


MUTANTS = {
    "3% too large": lambda result, dtype: result * 1.03,
    "3% too small": lambda result, dtype: result * 0.97,
    "0 on one binade": lambda result, dtype: np.where(upper_binade(result, dtype), 0, result),
    "flipped on one binade": lambda result, dtype: np.where(upper_binade(result, dtype), -result, result),
    "rounded to the next narrower type": narrowed,
    "the last block skipped": lambda result, dtype: without_last(result, 1 / 8),
}


def reduces(overload):
    return "reduction" in overload.options and not overload.backward


def batch(overload, dtype, reduction="none"):
    plan = Plan(Scope(overload, dtype))
    sampler = plan.sampler("mutants", width=3)
    options = {"reduction": reduction} if reduces(overload) else {}
    count = min(UNITS, EXACT_SIZE // sampler.units(1).unit_size) if overload.ranks.stop > 1 else 1
    units = training_units(replace(sampler, options={**sampler.options, **options}), Regime.FRESH, count)
    return plan.case(units, overload.batch(count), modes=FIRST_ORDER, regime=Regime.FRESH, frozen=plan.untrained)


def fails(result, expected, dtype):
    numbers = Numbers.graded(dtype.round(result), expected, dtype)
    return (numbers.worst == WRONG).any() or numbers.norms().excess(dtype) > 1


def is_spoilt(result, mutant, dtype):
    """A narrower type holds some results nearly or wholly, such as a slope of 1."""
    return np.linalg.norm(mutant - result) > 2.0 ** -(NARROWER[dtype] + 2) * np.linalg.norm(result)


@pytest.mark.parametrize("op", OPS.values(), ids=list(OPS))
def test_each_mutant_fails_and_the_sound_result_does_not(op):
    missed, tried = [], 0
    for dtype in STANDARD:
        case = batch(op.overloads[0], dtype)
        expectations = Expectations(case)
        for quantity in case.quantities:
            expected = expectations[quantity]
            assert not fails(expected.exact, expected, dtype), (dtype, quantity)
            for name, mutate in MUTANTS.items() if dtype.round(expected.exact).any() else ():
                mutant = mutate(expected.exact, dtype)
                if mutate is not narrowed or is_spoilt(expected.exact, mutant, dtype):
                    tried += 1
                    missed += [] if fails(mutant, expected, dtype) else [f"{dtype} {quantity.name}: {name}"]
    assert tried >= len(STANDARD) * (len(MUTANTS) - 1)
    assert not missed


def with_a_narrow_step(case, place, monkeypatch):
    """The value of the op's formula in float64, with the result of its step number `place` in the next
    narrower type.
    """
    make, steps = Real.__init__, Counter()

    def rounded(self, value, *args, **kwargs):
        make(self, value, *args, **kwargs)
        if self.rounds and self.sources:
            steps[current.get()] += 1
            self.value = narrowed(value, case.dtype) if steps[current.get()] == place else value

    with monkeypatch.context() as patch:
        patch.setattr(Real, "__init__", rounded)
        units = essentials(case.units, [VALUE])
        return truth_in_float64(units, [VALUE], case.dtype, sensitive=False)[VALUE].value


@pytest.mark.parametrize("op", OPS.values(), ids=list(OPS))
def test_an_intermediate_in_the_next_narrower_type_fails(op, monkeypatch):
    """Many steps hardly reach the result, so it is the one of the formula's first steps that moves it most."""
    tried = 0
    for dtype in STANDARD:
        case = batch(op.overloads[0], dtype)
        expected, divisors = Expectations(case)[VALUE], divisors_of(case)
        results = (with_a_narrow_step(case, place, monkeypatch) for place in range(STEPS + 1))
        sound, *mutants = (each / column(divisors, each) for each in results)
        assert not fails(sound, expected, dtype)
        worst = max(mutants, key=lambda each: np.nan_to_num(np.linalg.norm(each - sound), posinf=0))
        if is_spoilt(sound, worst, dtype):
            tried += 1
            assert fails(worst, expected, dtype), dtype
    assert tried or op.name.removesuffix("_backward") in WITHOUT_ROUNDING


REDUCING = {name: op for name, op in OPS.items() if reduces(op.overloads[0])}


@pytest.mark.parametrize("op", REDUCING.values(), ids=list(REDUCING))
def test_a_sum_without_one_percent_of_its_terms_fails(op):
    """One bfloat16 number cannot always show 1%, but the gradient of the dropped terms does."""
    for dtype in STANDARD:
        case = batch(op.overloads[0], dtype, reduction="sum")
        expectations = Expectations(case)
        value, gradient = (expectations[quantity] for quantity in case.quantities[:2])
        assert not fails(value.exact, value, dtype)
        if dtype is not DType.BFLOAT16:
            assert fails(value.exact - 0.01 * value.magnitude, value, dtype), dtype
        sizes = np.abs(gradient.exact).reshape(len(gradient.exact), -1).max(axis=1)
        # A slope of 0 is defensible within a rounding of a kink, and in place of a subnormal one.
        radii = np.broadcast_to(gradient.open_radius, gradient.exact.shape).reshape(len(sizes), -1).max(axis=1)
        (rows,) = np.nonzero(sizes > np.maximum(4 * radii, dtype.tiny))
        dropped = gradient.exact.copy()
        dropped[rows[np.argsort(sizes[rows])[len(rows) * 3 // 4]]] = 0
        assert fails(dropped, gradient, dtype), dtype
