"""A finding in plain code names its line, and offers only rewrites that were seen to work."""

import ast

import jax.numpy as jnp
import pytest
import torch

import oracle
from oracle.definitions.blame.rules import Matcher


def first_failing(*arguments, **settings):
    report = oracle.compare(*arguments, dtype="float32", order=1, **settings)
    return next(finding for finding in report.findings if finding.fails)


def hidden_nan(x):
    doubled = 2 * x
    root = torch.sqrt(doubled)
    return torch.where(x > 1, root, x).sum()


def test_a_nan_through_where_is_named_and_guarded():
    code = hidden_nan.__code__
    finding = first_failing(hidden_nan, example=torch.tensor([-1.0, 2.0, 3.0]))
    assert finding.source.endswith(f"test_blame.py:{code.co_firstlineno + 2}: root = torch.sqrt(doubled)")
    assert "write `torch.sqrt(torch.where(x > 1, doubled, 1))` for `torch.sqrt(doubled)`" in finding.remedy
    assert hidden_nan.__code__ is code


def test_a_catalogue_ops_plain_implementation_is_blamed_too():
    def log_sigmoid(input):
        def made_in_each_call():
            p = torch.sigmoid(input)
            return torch.log(p)

        return made_in_each_call()

    finding = first_failing("log_sigmoid", log_sigmoid)
    assert finding.source.endswith("return torch.log(p)")
    assert "log gives -inf (exact -100)" in finding.remedy
    assert "torch.nn.functional.logsigmoid(input)" in finding.remedy


def test_a_cancellation_in_jax_gives_its_numbers_and_its_stable_form():
    def log_odds(logp):
        p = jnp.exp(logp)
        return jnp.sum(logp - jnp.log1p(-p))

    finding = first_failing(log_odds, example=jnp.array([-0.5, -2.0]), values_only=True)
    assert finding.source.endswith("return jnp.sum(logp - jnp.log1p(-p))")
    assert "write `jnp.log(-jnp.expm1(logp))` for `jnp.log1p(-p)`" in finding.remedy


def test_an_epsilon_is_named_and_no_rewrite_is_offered_for_it():
    def guarded(p):
        safe = p + 1e-6
        return safe.log().sum()

    finding = first_failing(lambda p: p.log().sum(), guarded, example=torch.tensor([0.5, 0.25]))
    assert finding.source.endswith("safe = p + 1e-6")
    assert "without this epsilon" in finding.remedy
    assert "finding is gone" not in finding.remedy


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return (x**3).sum()

    @staticmethod
    def backward(ctx, grad):
        return 2 * grad * ctx.saved_tensors[0] ** 2


def test_a_custom_backward_is_what_is_under_test():
    finding = first_failing(Cube.apply, example=torch.tensor([-1.0, 2.0]))
    assert finding.source.endswith("return 2 * grad * ctx.saved_tensors[0] ** 2")


@pytest.mark.parametrize(
    ("code", "stable"),
    [
        ("return torch.log(1 + x.exp())", "torch.nn.functional.softplus(x)"),
        ("p = x.softmax(dim=1); return p.log()", "torch.log_softmax(x, dim=1)"),
        ("return (torch.exp(x) + 0).log()", None),
        ("p = x.sigmoid(); p = p / 2; return p.log()", None),
    ],
)
def test_rules_see_through_methods_and_variables_that_are_assigned_once(code, stable):
    matcher = Matcher(ast.parse(f"def f(x): {code}").body[0], {"torch": torch}, "torch")
    assert next((rewrite.new for rewrite in matcher.stable_forms()), None) == stable
