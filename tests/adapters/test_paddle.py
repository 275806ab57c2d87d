"""With the real Paddle."""

from dataclasses import replace

import numpy as np
import pytest

import oracle
from oracle.adapters.paddle.bindings import BINDINGS
from oracle.adapters.registry import find_backend
from oracle.cases.plan import Plan
from oracle.expect.expectations import exact_result
from oracle.ops import OPS
from oracle.run.job import grader_of
from oracle.run.request import Job
from oracle.spec.arguments import case_from
from oracle.spec.case import Variant
from oracle.spec.dtypes import DType
from oracle.spec.quantity import VALUE, Mode, Quantity

RAW, BOTH, GRAD = "sigmoid_cross_entropy_with_logits", "paddle,paddle-prim", Quantity(Mode.GRAD, "input")


@pytest.fixture(scope="module")
def report():
    return oracle.compare(["bce_with_logits", RAW], backend=BOTH, dtype="float32")


def findings(report, op, backend, quantity):
    return report.result(quantity, op=op, backend=backend).findings


@pytest.mark.parametrize(("backend", "slope"), [("paddle", -0.5), ("paddle-prim", 0)])
def test_the_wrong_gradient_at_logit_zero_is_found_unaided(report, run_snippet, backend, slope):
    finding = findings(report, "bce_with_logits", backend, "grad:input")[0]
    assert finding.fails and finding.args == {"input": [0], "target": [0]}
    assert run_snippet(finding.repro) == {"observed": [slope], "exact": [0.5]}
    assert finding.observed == [slope]


def test_with_all_labels_ignored_the_fused_path_is_nan_and_the_decomposed_one_zero(report):
    (finding,) = [each for each in findings(report, RAW, "paddle", "value") if "normalize" in each.needs]
    assert finding.args["target"] == [-100] and np.isnan(finding.observed).all() and finding.exact == [0]
    assert not any(each.fails for each in findings(report, RAW, "paddle-prim", "value"))
    found = oracle.eval(RAW, input=[1, 2], target=[-100, -100], normalize=True, backend=BOTH).backends
    assert np.isnan(found["paddle"]["value"]).all() and found["paddle-prim"]["value"].tolist() == [0, 0]


def test_what_paddle_lacks_is_uncovered(report):
    assert report.result("hess:input", op=RAW, backend="paddle").verdict == "uncovered"
    assert report.result("grad:target", op="bce_with_logits", backend="paddle").verdict == "uncovered"
    assert "no kernel" in oracle.compare(RAW, backend="paddle", dtype="bfloat16").problem
    assert "no decomposition of hardshrink" in oracle.compare("hardshrink", backend="paddle-prim").problem


def test_the_raw_op_is_the_formula_that_paddle_documents():
    x, y, w = np.array([0.5, -2, 3]), np.array([0.25, 1, 255]), np.array([2, 0.5, 1])
    terms = ((1 - y) * x + w * np.logaddexp(0, -x)) * (y != 255)
    given = {"input": x, "target": y, "pos_weight": w, "ignore_index": 255, "backend": BOTH}
    for options, expected in [({}, terms), ({"normalize": True, "reduction": "mean_all"}, terms.sum() / 2 / 3)]:
        found = oracle.eval(RAW, **given, **options)
        for value in (found["value"], *(each["value"] for each in found.backends.values())):
            np.testing.assert_allclose(value, expected, rtol=1e-6)


def test_mean_all_is_decomposed_once_for_all_lengths_and_again_for_each_static_one():
    import paddle

    from oracle.adapters.paddle.primitives import operators

    adapter = find_backend("paddle-prim").adapter(OPS[RAW], OPS[RAW].overloads[0], None)
    adapter.framework.programs.clear()
    for variant, programs in ((Variant.PLAIN, 2), (Variant.STATIC, 6)):
        for length in (3, 8):
            given = {"input": np.linspace(1, 2, length), "target": np.ones(length), "reduction": "mean_all"}
            case = replace(case_from(OPS[RAW], given, DType.FLOAT64), variant=variant)
            for quantity, result in adapter.observe(case, [VALUE, GRAD]).results.items():
                np.testing.assert_allclose(result.values, exact_result(case, quantity))
        assert len(adapter.framework.programs) == programs
    for program in adapter.framework.programs.values():
        assert "exp" in operators(program) and not {RAW, "mean_all"} & set(operators(program))
    assert not paddle.base.core._is_fwd_prim_enabled() and not paddle.base.core._is_bwd_prim_enabled()
    assert not paddle.get_flags("FLAGS_prim_enable_dynamic")["FLAGS_prim_enable_dynamic"]


@pytest.mark.parametrize("op", dict.fromkeys(key.partition(":")[0] for key in BINDINGS))
def test_each_binding_means_the_same_as_its_op(op):
    for overload in OPS[op].overloads:
        grader = grader_of(Job(op, "paddle", DType.FLOAT64), overload)
        scope = grader.scope
        # Unreduced: with an ignored label, Paddle's nll_loss writes past the end of a reduced result.
        changed = Plan(scope).on(Plan(scope).toggles, 0)
        for setting in ({}, changed | scope.reduced("none")):
            plan = Plan(scope)
            case = scope.fit(plan.packed(plan.sampler("meaning", setting, width=4).units(6)))
            observed = grader.adapter.observe(case, [VALUE]).results[VALUE]
            np.testing.assert_allclose(observed.values, exact_result(case, VALUE), rtol=1e-5, atol=1e-6)


def test_the_op_that_torch_lacks_calibrates_against_paddle():
    calibration = oracle.calibrate(RAW, backend="paddle")
    assert calibration.passed, str(calibration)
