"""What every op must satisfy: its JAX reference agrees with its definition."""

from dataclasses import replace

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import oracle
from oracle.cases import points, values
from oracle.cases.plan import Plan
from oracle.cases.scope import Scope
from oracle.expect.exact_truth import exact_truth
from oracle.expect.expectations import exact_result
from oracle.expect.scale import scales, unit_gain
from oracle.expect.screen import screened_truth
from oracle.expect.solution import essentials, is_of_shared
from oracle.ops import OPS
from oracle.spec.dtypes import DType
from oracle.spec.quantity import VALUE, quantities_of
from oracle.spec.units import column

FORMS = [
    pytest.param(op, overload, id=f"{op.name} {overload.label}".strip())
    for op in OPS.values()
    for overload in op.overloads
]


def plan_of(overload, seed=0):
    free = tuple(name for name in overload.optional if name not in overload.selectors)
    return Plan(Scope(overload, DType.FLOAT32, seed, free))


def everything_on(overload):
    tries = {name: overload.options[name].tries if name in overload.options else (True,) for name in overload.optional}
    return {name: values[0] for name, values in tries.items() if values and name != "reduction"}


STATED = [
    pytest.param(overload, {name: value}, id=f"{op.name} {name}={value}")
    for op in OPS.values()
    for overload in op.overloads
    for name, option in overload.options.items()
    for value in option.tries
    if option.stated
]


@np.errstate(all="ignore")
def assert_reference_can_judge(units):
    """It judges float32, so its own error must be far below float32's bounds. Returns the results per unit."""
    quantities = quantities_of(units.overload, units.tensors)
    # The reference gives a shared tensor's derivatives only as sums over the units, which the workloads use.
    quantities = tuple(each for each in quantities if not is_of_shared(units, each))
    units = essentials(units, quantities)
    exact = exact_truth(units, quantities, DType.FLOAT32)
    # One length for every call, so that a form is compiled once.
    screened = screened_truth(units.take(np.arange(max(1024, len(units))) % len(units)), quantities, DType.FLOAT32)
    screened.matrix = screened.matrix[..., : len(units)]
    compared = 0
    for quantity in quantities:
        value, sensitivity, _, open_radius = exact[quantity]
        scale = column(scales(units, quantities, DType.FLOAT32)[quantity] * unit_gain(units, quantity), value)
        bound = 1e-9 * np.abs(value) + 1e-2 * sensitivity + 1e-14 * scale + 1e-40
        smooth = (open_radius == 0) & (np.abs(value) < 1e38) & ~column(units.masked & (quantity != VALUE), value)
        bad = smooth & ~(np.abs(screened[quantity].value - value) <= bound)
        row = np.argwhere(bad)[0][0] if bad.any() else 0
        assert not bad.any(), (quantity, units.take([row]).arrays, value[row], screened[quantity].value[row])
        compared += smooth.sum()
    return compared / len(units)


@pytest.mark.parametrize(("op", "overload"), FORMS)
def test_reference_matches_the_definition_with_its_derivatives(op, overload):
    sampler = plan_of(overload).sampler("test", everything_on(overload))
    assert assert_reference_can_judge(points.edge_units(sampler, values.moderate)) >= 1 / 2
    compared = []

    @settings(max_examples=5)
    @given(seed=st.integers(0, 2**32), power=st.integers(-30, 9))
    def agrees_at_any_magnitude(seed, power):
        sampler = plan_of(overload, seed).sampler("property", everything_on(overload))
        main = sampler.ordinary(overload.main, 3)
        scaled = np.where(overload.main.domain.contains(main * 2.0**power), main * 2.0**power, main)
        compared.append(assert_reference_can_judge(sampler.units(3, {overload.main.name: scaled})))

    agrees_at_any_magnitude()
    # Tiny logits leave a router's choice open, so one magnitude may have nothing to compare.
    assert np.median(compared) >= 1 / 2


@pytest.mark.parametrize(("op", "overload"), FORMS)
def test_public_reference_takes_the_ops_arguments_and_reduces(op, overload):
    plan = plan_of(overload)
    case = plan.shaped(
        plan.sampler("public", {**everything_on(overload), **plan.default_reduction()}), overload.batch(4)
    )
    with jax.enable_x64(True):
        result = jax.jit(lambda tensors: getattr(oracle.reference, op.name)(**tensors, **case.options))(case.tensors)
    np.testing.assert_allclose(result, exact_result(case, VALUE), rtol=1e-11, atol=1e-14)


@pytest.mark.parametrize(("overload", "pins"), STATED)
def test_reference_follows_each_librarys_definition(overload, pins):
    plan = Plan(replace(plan_of(overload).scope, pins=pins))
    case = plan.shaped(plan.sampler("stated", everything_on(overload)), overload.batch(4))
    with jax.enable_x64(True):
        result = jax.jit(lambda x: overload.apply(overload.stable, {**case.options, **x}))(case.units.tensors)
    np.testing.assert_allclose(np.ravel(result), np.ravel(exact_result(case, VALUE)), rtol=1e-11, atol=1e-14)


def test_reference_is_differentiable_at_logit_zero():
    with jax.enable_x64(True):
        slope = jax.grad(oracle.reference.bce_with_logits)
        assert (slope(0.0, 0.0), jax.grad(slope)(0.0, 0.0)) == (0.5, 0.25)


def test_every_name_finds_its_own_op():
    for op in OPS.values():
        assert op.formula
        for name in (op.name, *op.aliases, f"aten.{op.name}.default", op.name.upper()):
            assert oracle.show(name) is op
