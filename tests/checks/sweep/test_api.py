import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import oracle
from oracle import Verdict
from oracle.checks.sweep import grading
from oracle.exact import exp, log

TINY = 2.0**-126
#: Not a round number, and not at the edge of any block.
PLANTED = float(np.float32(1.2345678))


def careful(input, target):
    x, y = input.double(), target.double()
    return (-y * F.logsigmoid(x) - (1 - y) * F.logsigmoid(-x)).to(input.dtype)


def sweep_bce(impl, dtype="bfloat16", **settings):
    return oracle.sweep("bce_with_logits", impl, dtype=dtype, **{"set": {"target": 1}, **settings})


def spans(swept, verdict, quantity="value"):
    return [(each.low, each.high, each.points) for each in swept.profile(quantity).ranges.get(verdict, ())]


@pytest.fixture(scope="module")
def torch_bfloat16():
    return sweep_bce(None, backend="torch", set={"target": 0})


def test_every_pattern_is_counted_once_in_every_view(torch_bfloat16):
    for result, profile in zip(torch_bfloat16.results, torch_bfloat16.profiles, strict=True):
        assert result.points == profile.patterns == 2**16
        assert sum(each.points for each in profile.histogram) == result.points - result.counts["convention"]
        assert {key: sum(x.points for x in each) for key, each in profile.ranges.items()} == {
            key: count for key, count in result.counts.items() if count
        }
        # NaNs have no binade.
        assert sum(each.points for each in profile.binades) == 2**16 - 254
        assert max(each.max_ulp for each in profile.binades) == result.max_ulp == max(x.ulps for x in profile.worst)


def test_the_worst_points_carry_mpmath_s_result(torch_bfloat16):
    worst = torch_bfloat16.profile().worst[0]
    assert worst.exact == pytest.approx(math.log1p(math.exp(worst.args["input"])), rel=1e-14)
    assert worst.verdict is Verdict.IMPRECISE


def test_imprecise_fails_only_when_strict(torch_bfloat16):
    assert (torch_bfloat16.verdict, torch_bfloat16.exit_code) == (Verdict.IMPRECISE, 0)
    assert sweep_bce(None, backend="torch", set={"target": 0}, range=(-6, -4), strict=True).exit_code == 1


def flushing(input, lambd=0.5):
    return F.hardshrink(torch.where(input.abs() < TINY, 0, input), lambd)


@pytest.mark.parametrize(
    ("op", "impl", "settings"),
    [
        ("bce_with_logits", None, {"set": {"target": 0}, "range": (-100, -0.01)}),
        ("bce_with_logits", None, {"set": {"target": 0.3, "pos_weight": 3, "weight": 0.25}, "range": (0.01, 100)}),
        ("bce", None, {"set": {"target": 1}, "range": (0, 1e-30)}),
        ("hardshrink", None, {"set": {"lambd": 0.3}, "range": (0.001, 100)}),
        ("hardshrink", flushing, {"set": {"lambd": 0}, "range": (-1e-36, 1e-36)}),
    ],
)
def test_the_counts_are_those_of_exact_arithmetic_at_every_point(monkeypatch, op, impl, settings):
    settings = {**settings, "dtype": "bfloat16", "backend": None if impl else "torch"}
    screened = oracle.sweep(op, impl, **settings)
    monkeypatch.setattr(grading, "_FEW", 2**16)
    exact = oracle.sweep(op, impl, **settings)
    assert screened.result().points > 256
    for ours, theirs in zip(screened.results, exact.results, strict=True):
        assert ours.counts == theirs.counts
        assert ours.max_ulp == pytest.approx(theirs.max_ulp)


def test_one_wrong_value_among_a_million_is_found_with_a_snippet(run_snippet):
    def planted(input, target):
        return careful(input, target) + 1e-5 * (input == PLANTED)

    swept = sweep_bce(planted, "float32", range=(1.125, 1.25))
    assert (swept.result().points, swept.exit_code) == (2**20 + 1, 1)
    assert spans(swept, "wrong") == [(PLANTED, PLANTED, 1)]
    assert swept.result("grad:input").verdict is Verdict.ACCURATE
    (finding,) = swept.findings
    assert (finding.args["input"], finding.points) == ([PLANTED], 1)
    assert run_snippet(finding.repro) == {"observed": finding.observed, "exact": finding.exact}


def test_one_wrong_gradient_is_found():
    def planted(input, target):
        return careful(input, target) + (input - input.detach()) * (input == PLANTED)

    swept = sweep_bce(planted, "float32", range=(1.1875, 1.25))
    assert (swept.result().verdict, spans(swept, "wrong", "grad:input")) == (Verdict.ACCURATE, [(PLANTED, PLANTED, 1)])


def test_a_correctly_rounded_function_shows_half_an_ulp_between_the_knots():
    swept = sweep_bce(careful, "float32", range=(1.125, 1.25))
    for result, profile in zip(swept.results, swept.profiles, strict=True):
        assert 0.499 < result.max_ulp <= 0.5
        assert profile.histogram[0].points >= result.points - 2


def test_a_value_that_is_wrong_only_without_a_gradient_is_found():
    swept = sweep_bce(lambda input, target: careful(input, target) + (input == 3) * (not input.requires_grad))
    assert spans(swept, "wrong") == [(3, 3, 1)]


def test_a_fault_of_long_tensors_gets_a_long_witness(run_snippet):
    def planted(input, target):
        return careful(input, target) + (input == 5.03125) * (input.numel() > 5000)

    (finding,) = sweep_bce(planted).findings
    assert finding.args["input"]["fill"] == 5.03125
    assert run_snippet(finding.repro)["observed"] == finding.observed


def test_a_fault_that_needs_its_neighbours_still_fails():
    def planted(input, target):
        return careful(input, target) + ((input == 5.03125) & (input.roll(-1) == 5.0625))

    swept = sweep_bce(planted)
    assert (swept.exit_code, spans(swept, "wrong")) == (1, [(5.03125, 5.03125, 1)])
    assert "not when repeated" in swept.findings[0].cause


def test_a_false_kink_is_named():
    def with_abs(input, target):
        return input.clamp(min=0) - input * target + torch.log1p(torch.exp(-input.abs()))

    swept = sweep_bce(with_abs, "float16")
    assert spans(swept, "wrong", "grad:input") == [(0, 0, 2)]
    assert swept.findings[0].sign == "false-kink"


def test_a_threshold_is_exact_in_value_and_open_in_slope():
    swept = oracle.sweep("hardshrink", lambda input: input * (input.abs() >= 0.5), dtype="float16", range=(-9, 9))
    assert spans(swept, "wrong") == [(-0.5, -0.5, 1), (0.5, 0.5, 1)]
    assert swept.result("grad:input").verdict is not Verdict.WRONG


def test_flushed_subnormals_are_a_convention_and_a_fault_among_them_is_not():
    planted = 123457 * 2.0**-149
    settings = {"dtype": "float32", "set": {"lambd": 0}, "range": (2.0**-149, 2.0**-131)}
    swept = oracle.sweep("hardshrink", lambda input, lambd: flushing(input, lambd) + (input == planted), **settings)
    assert spans(swept, "wrong") == [(planted, planted, 1)]
    assert swept.result("grad:input").counts["convention"] == 2**18


def test_signalling_nans_reach_the_implementation():
    seen = set()

    def watching(input):
        seen.update(input.detach().view(torch.int16).tolist())
        return F.hardshrink(input)

    oracle.sweep("hardshrink", watching, dtype="float16", values_only=True)
    assert len(seen) == 2**16


def test_inputs_outside_the_domain_are_shown_as_not_checked():
    result = oracle.sweep("bce", dtype="bfloat16", backend="torch", set={"target": 1}).result()
    # From -0 to 1. torch rejects NaN and the infinities.
    assert result.points == 0x3F80 + 2
    assert result.uncovered["inputs outside the op's domain"] == f"{2**16 - 256 - result.points:,} of 65,536"


def test_one_input_that_raises_masks_no_other():
    def planted(input, target):
        assert not (input == 5.03125).any(), "not that one"
        return careful(input, target)

    swept = sweep_bce(planted)
    assert (swept.result().points, spans(swept, "uncovered")) == (2**16 - 1, [(5.03125, 5.03125, 1)])
    assert [(each.sign, each.args["input"]) for each in swept.findings] == [("exception", [5.03125])]


def test_a_call_that_fails_only_once_is_never_passed():
    calls = []

    def erratic(input, target):
        if input.isnan().any() and len(calls) < 4:
            calls.append(1)
            raise RuntimeError("now and then")
        return careful(input, target)

    swept = sweep_bce(erratic)
    assert (swept.exit_code, swept.result().unsettled) == (2, 254)
    assert "went through when repeated" in swept.problem


def test_a_function_that_modifies_its_input_fails():
    def overwriting(input, target):
        losses = careful(input, target.clone())
        target.zero_()
        return losses

    assert "mutation" in [each.sign for each in sweep_bce(overwriting, range=(1, 2)).findings]


def test_a_function_that_only_returns_a_mean_is_judged_point_by_point():
    swept = sweep_bce(lambda input, target: (careful(input, target) + (input == 5.03125)).mean())
    assert (swept.result().points, spans(swept, "wrong")) == (2**16, [(5.03125, 5.03125, 1)])
    assert swept.result("grad:input").counts["wrong"] == 0


def branching(input, target):
    return careful(input, target).mean() + bool((input == 5.03125).any())


def test_a_mean_that_vmap_cannot_run_gets_a_call_for_each_point():
    swept = sweep_bce(branching, range=(1, 6))
    assert (swept.result().runs_on, spans(swept, "wrong")) == ("cpu", [(5.03125, 5.03125, 1)])


def test_billions_of_single_calls_are_refused_at_once():
    with pytest.raises(oracle.OracleError, match="each input takes a call"):
        sweep_bce(branching, "float32")


def test_declared_limits_are_kept():
    @oracle.limits(ndim=2, multiple=96, range=[-30, 30])
    def fussy(input, target):
        assert input.ndim == 2 and input.shape[1] % 96 == 0 and (input.abs() <= 30).all()
        return careful(input, target)

    result = sweep_bce(fussy).result()
    assert (result.verdict, result.points) == (Verdict.ACCURATE, 2 * (0x41F0 + 1))
    assert "inputs outside the declared range" in result.uncovered


def test_pairs_find_one_wrong_pair():
    def planted(input, target):
        return careful(input, target) + ((input == 3) & (target == 0.75))

    swept = sweep_bce(planted, set={}, pairs=True, range=[(-4, 4), (0.7, 0.8)])
    assert [each.quantity for each in swept.results] == ["value", "grad:input", "grad:target"]
    assert swept.result().points == 2 * (0x4080 + 1) * 27
    assert swept.result().counts["wrong"] == 1
    assert swept.profile().worst[0].args == {"input": 3, "target": 0.75}


@pytest.mark.parametrize("dtype", ["float8_e4m3fn", "float8_e5m2"])
def test_float8_is_swept_where_it_is_offered(dtype):
    assert sweep_bce(careful, dtype).result().counts["wrong"] == 0
    assert sweep_bce(careful, dtype).result().points == 256
    assert sweep_bce(None, dtype, backend="torch").exit_code == 2


def test_jax_and_numpy_functions_are_swept():
    assert sweep_bce(None, "float16", backend="jax").result("grad:input").points == 2**16
    swept = oracle.sweep("hardshrink", lambda input: np.where(np.abs(input) <= 0.5, 0, input), dtype="float16")
    assert [each.verdict for each in swept.results] == [Verdict.ACCURATE, Verdict.UNCOVERED]


def test_a_backward_op_is_swept_with_a_cotangent_of_one():
    assert oracle.sweep("hardshrink_backward", dtype="bfloat16", backend="torch").result().points == 2**16


def test_a_user_s_op_is_judged_by_its_definition_and_not_by_a_faulty_reference():
    op = oracle.define(reference=lambda input: input)(lambda input: log(1 + exp(input)))
    assert oracle.sweep(op, lambda input: input * 1, dtype="float32", range=(1, 1.001)).result().counts["accurate"] == 0
    assert (
        oracle.sweep(op, lambda input: F.softplus(input), dtype="float32", range=(1, 1.001)).verdict is Verdict.ACCURATE
    )


@pytest.mark.parametrize(
    ("op", "settings", "message"),
    [
        ("cross_entropy", {}, "only a pointwise op"),
        ("bce_with_logits", {}, "pin it with --set target=1, or sweep it too with --pairs"),
        ("bce_with_logits", {"set": {"target": 2}}, r"target must be in \[0, 1\]"),
        ("bce_with_logits", {"set": {"target": 1, "weight": 1e9}}, "not a finite float16"),
        ("bce_with_logits", {"pairs": True, "dtype": "float32"}, "too many"),
        ("bce", {"set": {"target": 1}, "range": (2, 3)}, "holds no finite float16"),
        ("hardshrink", {"dtype": "float64"}, "too many"),
        ("hardshrink", {"pairs": True}, "no second real tensor"),
        ("hardshrink", {"set": {"input": 1}}, "--range"),
        ("hardshrink", {"range": [(0, 1), (0, 1)]}, "2 ranges"),
        ("hardshrink", {"impl": abs, "resume": True}, "FILE.py:NAME"),
    ],
)
def test_what_cannot_be_swept_is_refused_with_a_remedy(op, settings, message):
    with pytest.raises(oracle.OracleError, match=message):
        oracle.sweep(op, **{"dtype": "float16", **settings})
