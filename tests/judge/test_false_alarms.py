"""Sound results that lie close to the rule's lines."""

import dataclasses

import jax
import jax.numpy as jnp
import pytest
import torch

import oracle
from oracle.adapters.adapter import FrameworkAdapter
from oracle.expect.expectations import Expectations
from oracle.spec.arguments import case_from
from oracle.spec.dtypes import DType
from oracle.spec.observation import Reading
from oracle.spec.quantity import VALUE, Mode, Quantity
from tests.zoo.sequences import capped_then_penalised
from tests.zoo.specimen import with_slope

ONE_BELOW = 199.99999999999997


@pytest.mark.parametrize(
    ("op", "dtype", "inputs"),
    [
        # The slope of the gate is x times a difference from 1.
        ("silu", "float64", {"input": [36.7368005696771]}),
        # The hinge and the minimum are each within a rounding of flipping.
        (
            "triplet_margin_loss",
            "bfloat16",
            {
                "anchor": [[-0.2, 0.8, 0.3]],
                "positive": [[-1.1, -2.56, 4]],
                "negative": [[-3.44, 2.77, 4.8]],
                "swap": True,
            },
        ),
        # The logits themselves are past the dtype's range.
        (
            "linear_cross_entropy",
            "float32",
            {"input": [[3e38, 0.0]], "linear_weight": [[5.0, 0], [0, 0]], "target": [0]},
        ),
        # Two long distances are each rounded before one is taken from the other.
        ("triplet_margin_loss", "float32", {"anchor": [[0, 3000]], "positive": [[1, -1]], "negative": [[0, 0]]}),
        # The gradient passes through the floor of a norm.
        ("cosine_similarity", "float32", {"x1": [[0.09, -0.25]], "x2": [[0, 1]], "eps": 0.5}),
        # One element has no direction to turn to, so the slope's terms cancel.
        ("cosine_similarity", "float32", {"x1": [[-2.4], [-3.792712], [0.0013]], "x2": [[0.7], [-0.02], [3.1]]}),
        ("layer_norm", "float32", {"input": [[0.0013, 0.0041], [1.0, 1.003]], "eps": 1e-12}),
        # Thousands of equal terms, added one after another.
        ("multi_margin_loss", "float64", {"input": [[0.1] * 4099], "target": [7]}),
    ],
)
def test_torch_is_not_accused(op, dtype, inputs):
    report = oracle.compare(op, backend="torch", dtype=dtype, inputs=inputs)
    assert report.passed, report


def test_either_side_of_a_cut_off_is_defensible_within_a_rounding_of_it():
    report = oracle.compare("softplus", backend="torch", dtype="float64", set={"beta": 0.1})
    assert report.passed, report
    assert torch.tensor(ONE_BELOW, dtype=torch.float64) * 0.1 == 20


def test_what_only_a_draft_shows_is_no_finding(monkeypatch):
    observe, skips_optimizing = FrameworkAdapter.observe, []

    def spoiled(self, case, quantities):
        seen = observe(self, case, quantities)
        if case.unoptimized and isinstance(value := seen.results.get(VALUE), Reading):
            skips_optimizing.append(case)
            seen.results[VALUE] = dataclasses.replace(value, array=value.array + 1)
        return seen

    monkeypatch.setattr(FrameworkAdapter, "observe", spoiled)
    report = oracle.compare("relu", jax.nn.relu, dtype="float32", values_only=True, limits={"ndim": [2, 3]})
    assert skips_optimizing and report.passed, report


def test_what_a_draft_shows_first_is_found():
    def forgets_three_axes(input):
        return jnp.abs(input) if input.ndim == 3 else jax.nn.relu(input)

    (finding,) = oracle.compare("relu", forgets_three_axes, dtype="float32", values_only=True).findings
    assert finding.fails and finding.args["input"] == [[[-1]]]


def test_terms_that_cancel_anywhere_in_a_row_count_towards_its_rounding():
    arguments = {"input": [[5, -30, -30, -30, -30]], "target": [4], "direction:input": [[0.75, 1, 1, 1, 0.75]]}
    case = case_from(oracle.show("cross_entropy"), arguments, DType.FLOAT32)
    expected = Expectations(case)[Quantity(Mode.JVP, "input")]
    assert abs(expected.exact.item()) < 1e-14 and 2 < expected.accurate_tolerance.item() / DType.FLOAT32.eps < 8


def test_the_bound_on_a_derivative_by_a_weight_does_not_shrink_with_that_weight():
    def bound(weight):
        case = case_from(oracle.show("gelu_backward"), {"grad_output": [weight], "self": [-6]}, DType.FLOAT32)
        return Expectations(case)[Quantity(Mode.GRAD, "grad_output")].imprecise_tolerance.item()

    assert bound(2.0**-16) == pytest.approx(bound(1), rel=1e-3)


def test_a_missing_second_derivative_is_not_taken_for_zero_where_an_option_rounds():
    def loss(x, y, beta=1.0):
        value = lambda x, y: torch.nn.functional.smooth_l1_loss(x, y, reduction="none", beta=beta)  # noqa: E731
        return with_slope(value, lambda x, y: ((x - y) / beta).clamp(-1, 1))(x, y)

    report = oracle.compare("smooth_l1_loss", loss, dtype="float32", set={"beta": 0.3})
    assert report.passed, report


def test_a_float32_mean_of_a_million_rows_is_not_called_wrong():
    report = oracle.compare("cross_entropy", backend="torch", dtype="float32", values_only=True)
    assert [each.sign for result in report.results for each in result.findings if each.fails] == ["masked"]


def test_a_high_temperature_does_not_tighten_the_bounds():
    def in_float32(input, target, temperature=1.0):
        q, p = ((x / temperature).log_softmax(-1) for x in (input, target))
        m = torch.logaddexp(p, q) - 0.6931471805599453
        return ((p.exp() * (p - m) + q.exp() * (q - m)).sum(-1) / 2).mean()

    settings = {"dtype": "float32", "values_only": True, "limits": {"max_width": 16}}
    report = oracle.compare("jsd_loss", in_float32, set={"temperature": 8.0}, **settings)
    assert report.passed, report


def test_a_cap_below_one_does_not_tighten_the_bounds():
    report = oracle.compare("cross_entropy_z_loss", capped_then_penalised, dtype="float32", set={"softcap": 2.0**-7})
    assert report.passed, report


def cosine_with(epsilon):
    def loss(input1, input2, target):
        lengths = [(each.float().square().sum(-1) + epsilon).sqrt() for each in (input1, input2)]
        cosine = (input1.float() * input2.float()).sum(-1) / lengths[0] / lengths[1]
        return torch.where(target == 1, 1 - cosine, cosine.clamp(min=0))

    return loss


@pytest.mark.parametrize(("floor", "passes"), [(1e-12, True), (1e-9, False)])
def test_the_floor_of_torch_under_a_norm_is_a_convention_and_a_larger_one_is_not(floor, passes):
    report = oracle.compare("cosine_embedding_loss", cosine_with(floor), dtype="bfloat16", values_only=True)
    assert report.passed is passes


@pytest.mark.parametrize(("constant", "passes"), [(6.2831853, True), (6.28, False)])
def test_terms_that_grow_with_two_inputs_may_cancel(constant, passes):
    def poisson(input, target):
        count = target.clamp(min=1)
        stirling = count * (count.log() - 1) + (constant * count).log() / 2
        return input - target * (input + 1e-8).log() + torch.where(target > 1, stirling, 0)

    pins = {"log_input": False, "full": True}
    assert oracle.compare("poisson_nll_loss", poisson, dtype="float32", values_only=True, set=pins).passed is passes


@pytest.mark.parametrize(("working", "passes"), [(torch.float32, True), (torch.bfloat16, False)])
def test_a_clamp_that_keeps_a_result_finite_may_not_round_away(working, passes):
    def logit(input, eps=None):
        return (input if eps is None else input.to(working).clamp(eps, 1 - eps)).float().logit()

    assert oracle.compare("logit", logit, dtype="bfloat16", values_only=True).passed is passes


def test_a_mixing_weight_does_not_tighten_the_bounds():
    def in_float32(input, target, beta):
        q, p = input.log_softmax(-1), target.log_softmax(-1)
        m = torch.logaddexp(p + torch.tensor(beta).log(), q + (1 - torch.tensor(beta)).log())
        return (beta * p.exp() * (p - m) + (1 - beta) * q.exp() * (q - m)).sum(-1)

    batch = {"input": [[0, -0.0047]], "target": [[0.00399, -0.0031]], "beta": 0.9}
    case = case_from(oracle.show("jsd_loss"), {**batch, "reduction": "none"}, DType.FLOAT32)
    expected = Expectations(case)[Quantity(Mode.VALUE)]
    error = abs(in_float32(*(torch.tensor(batch[x]) for x in ("input", "target")), 0.9).item() - expected.exact.item())
    assert 1e-8 < error < expected.imprecise_tolerance.item() < 1e-6
