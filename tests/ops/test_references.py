"""What every op must satisfy: its JAX reference agrees with its definition."""

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import oracle
from oracle.cases import points, values
from oracle.cases.plan import Plan
from oracle.cases.scope import Scope
from oracle.dtypes import DType
from oracle.exact.truth import exact_truth
from oracle.expected import exact_result, unit_gain, unit_scale
from oracle.ops import OPS
from oracle.probe import VALUE, probes_of
from oracle.screen import screened_truth
from oracle.solve import essentials
from oracle.units import column

FORMS = [pytest.param(op, form, id=f"{op.name} {form.label}".strip()) for op in OPS.values() for form in op.forms]


def plan_of(form, seed=0):
    free = tuple(name for name in form.optional if name not in form.selectors)
    return Plan(Scope(form, DType.FLOAT32, seed, free))


def everything_on(form):
    tries = {name: form.options[name].tries if name in form.options else (True,) for name in form.optional}
    return {name: values[0] for name, values in tries.items() if values and name != "reduction"}


@np.errstate(all="ignore")
def assert_reference_can_judge(units):
    """It judges float32, so its own error must be far below float32's bounds."""
    probes = probes_of(units.form, units.tensors)
    units = essentials(units, probes)
    exact = exact_truth(units, probes, DType.FLOAT32)
    # One length for every call, so that a form is compiled once.
    screened = screened_truth(units.take(np.arange(max(1024, len(units))) % len(units)), probes, DType.FLOAT32)
    screened.matrix = screened.matrix[..., : len(units)]
    compared = 0
    for probe in probes:
        value, slack, _, reach = exact[probe]
        scale = column(unit_scale(units, probe.kind.order) * unit_gain(units), value)
        bound = 1e-9 * np.abs(value) + 1e-2 * slack + 1e-14 * scale + 1e-40
        smooth = (reach == 0) & (np.abs(value) < 1e38) & ~column(units.masked & (probe != VALUE), value)
        bad = smooth & ~(np.abs(screened[probe].value - value) <= bound)
        row = np.argwhere(bad)[0][0] if bad.any() else 0
        assert not bad.any(), (probe, units.take(row).arrays, value[row], screened[probe].value[row])
        compared += smooth.sum()
    assert compared >= len(units) / 2


@pytest.mark.parametrize(("op", "form"), FORMS)
def test_reference_matches_the_definition_with_its_derivatives(op, form):
    drawer = plan_of(form).drawer("test", everything_on(form))
    assert_reference_can_judge(points.edge_units(drawer, values.moderate))

    @settings(max_examples=5)
    @given(seed=st.integers(0, 2**32), power=st.integers(-30, 9))
    def agrees_at_any_magnitude(seed, power):
        drawer = plan_of(form, seed).drawer("property", everything_on(form))
        main = drawer.ordinary(form.main, 3)
        scaled = np.where(form.main.domain.contains(main * 2.0**power), main * 2.0**power, main)
        assert_reference_can_judge(drawer.units(3, {form.main.name: scaled}))

    agrees_at_any_magnitude()


@pytest.mark.parametrize(("op", "form"), FORMS)
def test_public_reference_takes_the_ops_arguments_and_reduces(op, form):
    plan = plan_of(form)
    case = plan.shaped(plan.drawer("public", {**everything_on(form), **plan.default_reduction()}), form.batch(4))
    with jax.enable_x64(True):
        result = jax.jit(lambda tensors: getattr(oracle.reference, op.name)(**tensors, **case.options))(case.tensors)
    np.testing.assert_allclose(result, exact_result(case, VALUE), rtol=1e-11, atol=1e-14)


def test_reference_is_differentiable_at_logit_zero():
    with jax.enable_x64(True):
        slope = jax.grad(oracle.reference.bce_with_logits)
        assert (slope(0.0, 0.0), jax.grad(slope)(0.0, 0.0)) == (0.5, 0.25)


def test_every_name_finds_its_own_op():
    for op in OPS.values():
        assert op.formula
        for name in (op.name, *op.aliases, f"aten.{op.name}.default", op.name.upper()):
            assert oracle.show(name) is op
