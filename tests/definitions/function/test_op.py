"""Plain functions as definitions, from the example to the verdict."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import torch.nn.functional as F

import oracle
from oracle.definitions.definition import Definition

FIRST_ORDER = {"dtype": "float32", "order": 1}
X = torch.tensor([[0.5, -1.25, 2.0], [-3.0, 1.5, -0.25]])
LABELS = torch.tensor([2, -100])


def failing(report):
    return [finding for finding in report.findings if finding.fails]


def guesses(function, example, **domains):
    return dict(Definition(function, example, domains).op.guesses)


def test_the_example_gives_axes_domains_and_roles():
    def loss(logits, labels, teacher, logp, mask, scores_mask):
        own = F.cross_entropy(logits + scores_mask, labels, reduction="none")
        return ((own - (teacher * logits.softmax(-1)).sum(-1) + logp) * mask).sum()

    example = (X, LABELS, X.softmax(-1), -X[:, 0].abs(), torch.tensor([True, False]), torch.tensor([0, -1e9, 0]))
    assert guesses(loss, example, logp=(-9, 0)) == {
        "logits": "(A, B) real, trained",
        "labels": "(A) integer in [0, B) or -100",
        "teacher": "(A, B) [0, 1], sums to 1 over B",
        "logp": "(A) [-9, 0], trained",
        "mask": "(A) {0, 1}",
        "scores_mask": "(B) {0, -inf}",
    }


def test_an_axis_that_the_function_fixes_keeps_its_size():
    boxes = torch.tensor([[1.0, 2, 4, 6], [0.5, 1, 3, 2], [2, 2, 5, 9]])
    axes = Definition(lambda boxes: (boxes[:, 2:] - boxes[:, :2]).prod(1), (boxes,)).op.overloads[0].whole.axes
    assert (axes.small, axes.free) == ({"A": 2, "B": 4}, ["A"])


def test_a_kink_inside_the_graph_is_hit_exactly_and_its_mended_twin_passes():
    def kinked(a, b):
        gap = a - b - 1.25
        return (gap.clamp(min=0) + torch.log1p(torch.exp(-gap.abs()))).sum()

    example = {"a": X[0], "b": X[1]}
    findings = failing(oracle.compare(kinked, example=example, **FIRST_ORDER))
    assert {finding.sign for finding in findings} == {"false-kink"}
    assert 1.25 in np.subtract(findings[0].args["a"], findings[0].args["b"])
    assert oracle.compare(kinked, lambda a, b: F.softplus(a - b - 1.25).sum(), example=example, **FIRST_ORDER).passed


def test_a_ratio_that_overflows_on_a_masked_token_is_found():
    def policy_loss(logp, old_logp, advantage, mask, clip=0.2):
        ratio = torch.exp(logp - old_logp)
        return -(torch.min(ratio * advantage, ratio.clamp(1 - clip, 1 + clip) * advantage) * mask).sum()

    logp = -X[0].abs()
    example = (logp, logp - 0.125, X[1], torch.tensor([1, 1, 0]))
    (finding, *_) = failing(oracle.compare(policy_loss, example=example, set={"clip": 0.2}, **FIRST_ORDER))
    assert finding.sign == "overflow"
    assert finding.source.endswith("ratio = torch.exp(logp - old_logp)")


def test_a_port_is_held_to_the_definition_and_the_report_says_which_is_right():
    def plain(x, eps=0.5):
        return x / x.square().mean(-1, keepdim=True).add(eps).sqrt()

    def port(h, eps=0.5):
        return h / (jnp.sqrt(jnp.mean(h * h, -1, keepdims=True)) + eps)

    (finding, *_) = failing(oracle.compare(plain, port, example=X, dtype="float32", values_only=True))
    assert finding.cause.endswith("plain is right here")
    assert "jnp.sqrt" in finding.source
    assert "from `jnp.sqrt(jnp.mean(h * h, -1, keepdims=True))` on, its numbers are not" in finding.remedy


def gelu_port(x):
    return 2 * jax.nn.gelu(x)


def variance_port(x):
    return jnp.var(x.ravel())


@pytest.mark.parametrize(
    ("plain", "port", "remedy"),
    [
        (lambda x: 2 * F.gelu(x), gelu_port, "`jax.nn.gelu(x, approximate=False)`"),
        (lambda x: x.flatten().var(), variance_port, "`jnp.var(x.ravel(), ddof=1)`"),
    ],
)
def test_a_port_that_misses_a_different_default_is_told_the_option(plain, port, remedy):
    findings = failing(oracle.compare(plain, port, example=X, dtype="float32", values_only=True))
    assert remedy in findings[0].remedy


def test_a_modules_parameters_are_trained_arguments():
    layer = torch.nn.RMSNorm(3, eps=1e-5)

    def fused(x, weight):
        return F.rms_norm(x, (3,), weight.detach(), 1e-5)

    assert oracle.compare(layer, example=(X,), **FIRST_ORDER).passed
    assert [(x.quantity, x.sign) for x in failing(oracle.compare(layer, fused, example=(X,), **FIRST_ORDER))] == [
        ("grad:weight", "no-gradient")
    ]


def test_each_output_is_checked_and_a_finding_names_its_own():
    def both(x):
        return {"loss": x.square().sum(), "metrics": (None, x.mean(0))}

    def wrong_metric(x):
        return {"loss": x.square().sum(), "metrics": (None, x.sum(0))}

    settings = {"example": (X,), "dtype": "float32", "values_only": True}
    assert all("output=metrics.1" in x.needs for x in failing(oracle.compare(both, wrong_metric, **settings)) or [None])
    assert oracle.compare(both, wrong_metric, set={"output": "loss"}, **settings).passed


def test_a_half_precision_step_is_lossy_and_the_upcast_is_offered():
    def cross_entropy(logits, labels):
        return F.cross_entropy(logits, labels)

    report = oracle.compare(cross_entropy, example=(X, LABELS), dtype="bfloat16", order=1)
    finding = next(each for each in failing(report) if each.verdict == "lossy")
    assert "logits = logits.float()" in finding.remedy


def test_what_the_function_itself_refuses_is_no_valid_input():
    def checked(p):
        if (p > 2).any():
            raise ValueError("too large")
        return p.exp().sum()

    assert oracle.compare(checked, example=(X / 4,), **FIRST_ORDER).passed


def test_eval_gives_exact_results_that_the_function_itself_loses():
    exact = oracle.eval(lambda x, y: torch.log(1 + torch.exp(x)) * y, x=[-40, 0], y=[1.0, 2.0])
    assert exact.reference["value"].tolist() == pytest.approx([math.exp(-40), 2 * math.log(2)], rel=1e-15, abs=0)
    assert exact.reference["hess:x"][1] == 0.5
    assert exact.backends["lambda"]["value"][0] == 0


def test_the_dtype_is_part_of_the_meaning():
    def floored(x):
        return x.clamp(min=torch.finfo(x.dtype).eps)

    assert oracle.eval(floored, x=0.0, dtype="bfloat16").reference["value"] == 2**-7


def test_a_constant_that_jax_rounds_to_the_dtype_keeps_its_meaning():
    def shifted(x):
        return x * 0.1 + jnp.finfo(x.dtype).eps

    exact = oracle.eval(shifted, x=1.0, dtype="bfloat16").reference["value"]
    assert exact == pytest.approx(0.1 + 2**-7, rel=1e-7)


def test_an_activation_needs_no_example_and_can_be_swept():
    def softplus(x):
        return torch.log1p(torch.exp(x))

    assert not oracle.sweep(softplus, dtype="bfloat16", range=(64, 128)).passed
    assert oracle.sweep(softplus, F.softplus, dtype="bfloat16", range=(64, 128)).passed


def test_like_takes_a_function():
    def total_variation(p, q):
        return (p - q).abs().sum() / 2

    def pushing(p, q):
        return torch.where(p > q, p - q, q - p).sum() / 2

    settings = {"example": (X[0], X[1]), **FIRST_ORDER}
    assert oracle.compare(total_variation, pushing, **settings).passed
    assert {x.sign for x in failing(oracle.compare(total_variation, pushing, like=total_variation, **settings))} == {
        "unlike"
    }


@pytest.mark.parametrize(
    ("function", "settings", "message"),
    [
        (lambda x, y: x * y, {}, "pass --example FILE.py:FUNC"),
        (lambda x, y: x * y, {"example": {"x": X}}, "the example lacks y"),
        (lambda x: x, {"example": {"z": X}}, "no parameter 'z'"),
        (lambda x: x, {"example": (1.5,)}, "no tensor of floats"),
        (lambda x: x @ x, {"example": X}, "on the example, lambda raised RuntimeError"),
        (lambda x: x, {"example": X, "domains": {"x": "postive"}}, "did you mean 'positive'"),
        (lambda x: F.dropout(x), {"example": X}, r"test_op.py:\d+ is random"),
        (lambda x: x.view(64, 64).matrix_power(2), {"example": torch.ones(4096)}, "give a smaller example"),
        ("relu", {"example": X}, "pass a batch with --inputs"),
    ],
)
def test_a_function_that_cannot_be_a_definition_is_refused(function, settings, message):
    with pytest.raises(oracle.OracleError, match=message):
        oracle.compare(function, **settings)
