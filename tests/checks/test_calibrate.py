from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

import oracle
from oracle.adapters.registry import find_backend
from oracle.ops import OPS
from oracle.report.calibration import Response
from oracle.spec.domains import REAL
from oracle.spec.op import Batching

IN_TORCH = [name for name, op in OPS.items() if find_backend("torch").offers(op)]


def responses(calibration):
    return {call.response for call in calibration.failures}


@pytest.mark.parametrize("op", IN_TORCH)
def test_every_spec_calibrates_against_torch(op):
    calibration = oracle.calibrate(op, backend="torch")
    assert calibration.passed, str(calibration)
    (fit,) = calibration.results
    assert set(fit.counts(valid=True)) == {Response.RAN}
    trusting = OPS[op].overloads[0].trusting
    assert bool(fit.counts(valid=False).total()) != trusting
    lacking = {"entropy": ["temperature"], "token_log_probs": ["temperature"], "rms_norm": ["offset"]}.get(op, [])
    assert [what for what in fit.uncovered if "float16" not in what] == lacking + ["invalid calls"] * trusting


def with_tensor(name, **changes):
    (overload,) = OPS["bce"].overloads
    parameters = tuple(replace(each, **changes) if each.name == name else each for each in overload.parameters)
    return replace(overload, parameters=parameters)


@pytest.mark.parametrize(
    "overload",
    [with_tensor("input", domain=REAL), with_tensor("target", batching=Batching.BROADCAST)],
    ids=["too wide a domain", "a broadcast that torch lacks"],
)
def test_a_spec_that_is_broken_on_purpose_fails(overload, monkeypatch):
    op = replace(OPS["bce"], overloads=(overload,))
    monkeypatch.setitem(OPS, "bce", op)
    calibration = oracle.calibrate(op, backend="torch", dtype="float32")
    assert calibration.exit_code == 1 and responses(calibration) == {Response.REJECTED}
    assert "REJECTED bce on torch" in str(calibration)


@pytest.mark.parametrize(
    ("function", "response"),
    [
        (lambda input: F.relu(input).flatten(), Response.WRONG_SHAPE),
        (lambda input: F.relu(input).float(), Response.WRONG_DTYPE),
        (lambda input: F.relu(input - input.min() * 0), Response.REJECTED),
    ],
)
def test_a_valid_call_must_run_and_give_the_right_shape_and_dtype(function, response):
    assert responses(oracle.calibrate("relu", function, framework="torch")) == {response}


def test_an_error_that_only_sounds_like_a_refusal_still_fails():
    def flat_only(input):
        if input.ndim > 2:
            raise ValueError("only supports two axes")
        return F.relu(input)

    assert responses(oracle.calibrate("relu", flat_only, framework="torch")) == {Response.REJECTED}
    declared = oracle.calibrate("relu", flat_only, framework="torch", limits={"ndim": [0, 1, 2]})
    assert declared.passed and "outside the declared ndim" in str(declared)


def test_scalars_reach_the_function_as_they_are_spelled():
    seen = set()

    def elu(input, alpha=1.0):
        seen.add(repr(alpha))
        return F.elu(input, alpha)

    assert oracle.calibrate("elu", elu, framework="torch", dtype="float32")
    assert {"True", "False", "2", "2.0"} <= seen


def test_optax_accepts_a_label_out_of_range_in_silence():
    # The declared rank saves most of the compilations.
    def loss(input, target):
        import optax

        return optax.losses.softmax_cross_entropy_with_integer_labels(input, target)

    calibration = oracle.calibrate("cross_entropy", loss, framework="jax", dtype="float32", limits={"ndim": 2})
    assert calibration.passed and "target.domain" in calibration.results[0].accepted
    assert "target.domain" not in oracle.calibrate("nll_loss", backend="torch").results[0].accepted


def test_strict_fails_on_what_is_accepted():
    assert responses(oracle.calibrate("softplus", backend="torch", strict=True)) == {Response.ACCEPTED}


def test_a_dtype_that_the_backend_lacks_is_listed_and_alone_is_no_pass():
    assert "bfloat16" in oracle.calibrate("ctc_loss", backend="torch").results[0].uncovered
    calibration = oracle.calibrate("ctc_loss", backend="torch", dtype=torch.bfloat16)
    assert calibration.exit_code == 2 and "no call of ctc_loss was made" in calibration.problem


def test_the_command_prints_a_summary_a_line_per_case_or_json(cli, tmp_path):
    path = tmp_path / "out.json"
    ran = cli("calibrate", "softplus.default", "--backend", "torch", "--verbose", "--json", path)
    (result,) = type(ran)(0, path.read_text(), "").json["results"]
    assert ran.code == 0 and result["passed"] and result["accepted"] == ["beta.domain"]
    assert sum(" softplus torch " in line for line in ran.out.splitlines()) == len(result["cases"])
    assert len(str(oracle.calibrate("hardshrink", backend="torch")).splitlines()) < 10


def test_a_crash_on_an_invalid_call_fails_and_the_run_goes_on(cli, tmp_path):
    (tmp_path / "fragile.py").write_text(
        "import os\nimport numpy as np\n\n"
        "def relu(input):\n    if input.dtype.kind == 'i':\n        os._exit(7)\n    return np.maximum(input, 0)\n"
    )
    impl = f"{tmp_path / 'fragile.py'}:relu"
    ran = cli("calibrate", "relu", "--impl", impl, "--framework", "numpy", "--dtype", "float32", "--json", "-")
    (result,) = ran.json["results"]
    assert ran.code == 1 and set(result["valid"]) == {"ran"} and result["invalid"] == {"crashed": 2}


@pytest.mark.parametrize(
    ("words", "message"),
    [((), "no op to calibrate"), (("bce_logits",), "did you mean"), (("bce", "--backend", "tf"), "no backend")],
)
def test_bad_usage_exits_2(cli, words, message):
    ran = cli("calibrate", *words)
    assert ran.code == 2 and message in ran.err and ran.err.count("\n") == 1
