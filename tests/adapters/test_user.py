"""Users' callables as they come."""

import functools
import linecache
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
import torch.nn.functional as F
import torch.utils.checkpoint

import oracle
from oracle.adapters.user import Implementation
from oracle.judge.calls import call
from oracle.ops import find
from oracle.spec.arguments import case_from
from oracle.spec.dtypes import DType
from oracle.spec.quantity import VALUE, Mode, Quantity

GRAD = Quantity(Mode.GRAD, "input")
ARGUMENTS = {"input": [0.5, -2.0], "target": [1.0, 0.25]}
HALF = torch.tensor(0.5)


def measured(function, run_snippet, op="bce_with_logits", arguments=ARGUMENTS, **settings):
    """The adapter, after its value and gradient have been held to exact results and its snippet to that gradient."""
    found = find(op)
    adapter = Implementation(function, **settings).adapter(found, found.overloads[0], None)
    arguments = {**arguments, **adapter.offer.pins}
    case = case_from(found, arguments, DType.FLOAT32)
    results, exact = call(adapter, case, [VALUE, GRAD]).results, oracle.eval(op, **arguments).to_dict()["reference"]
    for quantity in (VALUE, GRAD):
        assert results[quantity].values == pytest.approx(np.asarray(exact[quantity.name]), rel=1e-5)
    snippet = "\n".join([*adapter.snippet(case, GRAD), 'print("observed:", observed.tolist())'])
    assert np.array_equal(run_snippet(snippet)["observed"], results[GRAD].values)
    return adapter


def losses(x, y):
    return F.softplus(x) - x * y


class WithContext(torch.autograd.Function):
    @staticmethod
    def forward(ctx, logits, labels, block=128, scale=2.0):
        ctx.save_for_backward(logits, labels)
        return losses(logits, labels) * scale

    @staticmethod
    def backward(ctx, grad):
        logits, labels = ctx.saved_tensors
        return grad * (logits.sigmoid() - labels), None, None, None


class WithSetup(torch.autograd.Function):
    @staticmethod
    def forward(x, y):
        return losses(x, y)

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(*inputs)

    @staticmethod
    def backward(ctx, grad):
        x, y = ctx.saved_tensors
        return grad * (x.sigmoid() - y), None


class Inheriting(WithSetup):
    pass


class Scaled(torch.nn.Module):
    def __init__(self, factor=1.0, reduction="mean"):
        super().__init__()
        self.reduction = reduction
        self.register_buffer("factor", torch.tensor(factor))

    def forward(self, target, input):
        return F.binary_cross_entropy_with_logits(input, target, reduction=self.reduction) * self.factor


@jax.custom_vjp
def with_vjp(logits, labels):
    return jax.nn.softplus(logits) - logits * labels


with_vjp.defvjp(
    lambda x, y: (with_vjp(x, y), (x, y)), lambda saved, g: (g * (jax.nn.sigmoid(saved[0]) - saved[1]), None)
)


def local_closure():
    factor = 2

    @oracle.limits(contiguous=True)
    def inner(x, y, factor=factor):
        return losses(x, y) * HALF * factor

    return inner


def shared_backward(ctx, cotangent):
    return WithSetup.backward(ctx, cotangent)


class WithSharedBackward(WithSetup):
    backward = staticmethod(torch.autograd.function.once_differentiable(shared_backward))
    scale = property(lambda self: 1)


CALLABLES = {
    "a method that is defined outside its class": WithSharedBackward,
    "function class": WithSetup,
    "apply": WithSetup.apply,
    "inherited function": Inheriting,
    "module class": Scaled,
    "module": Scaled(reduction="none"),
    "torch's module": torch.nn.BCEWithLogitsLoss(reduction="none"),
    "torch's module class": torch.nn.BCEWithLogitsLoss,
    "bound method": Scaled().forward,
    "partial": functools.partial(F.binary_cross_entropy_with_logits, reduction="none"),
    "lambda": lambda a, b: losses(a, b).mean(),
    "any arguments": lambda *args, **kwargs: F.binary_cross_entropy_with_logits(*args, **kwargs),
    "closure": local_closure(),
    "custom_vjp": with_vjp,
    "jit": jax.jit(lambda x, y: optax.sigmoid_binary_cross_entropy(x, y)),
    "optax": optax.sigmoid_binary_cross_entropy,
}


@pytest.mark.parametrize("kind", CALLABLES)
def test_each_kind_of_callable_is_called_rightly_and_quoted(kind, run_snippet):
    measured(CALLABLES[kind], run_snippet)


def test_a_custom_op_keeps_its_registered_backward(run_snippet):
    @torch.library.custom_op("oracle_tests::bce", mutates_args=())
    def fused(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        return losses(x, y)

    fused.register_autograd(WithSetup.backward, setup_context=WithSetup.setup_context)
    measured(fused, run_snippet)
    found = find("bce_with_logits")
    assert Implementation(torch.ops.oracle_tests.bce).adapter(found, found.overloads[0], None).offer.pins == {
        "reduction": "none"
    }


def test_an_own_parameter_is_pinned_past_a_skipped_one(run_snippet):
    measured(WithContext, run_snippet, pins={"scale": 1.0})


def test_a_function_from_a_notebook_cell_is_quoted(run_snippet, monkeypatch):
    cell = "import torch.nn.functional as F\nONE = 1\ndef mine(x, y):\n    return F.softplus(x) - ONE * x * y\n"
    monkeypatch.setitem(linecache.cache, "<cell 1>", (len(cell), None, cell.splitlines(True), "<cell 1>"))
    scope = {"__name__": "__main__"}
    exec(compile(cell, "<cell 1>", "exec"), scope)
    measured(scope["mine"], run_snippet)


def test_a_renamed_option_is_passed(run_snippet):
    def mine(z, y, *, emphasis=None):
        return F.binary_cross_entropy_with_logits(z, y, pos_weight=emphasis)

    measured(mine, run_snippet, arguments=ARGUMENTS | {"pos_weight": 3.0}, rename={"pos_weight": "emphasis"})


def test_optax_gets_the_class_axis(run_snippet):
    arguments = {"input": np.arange(12).reshape(2, 3, 2) / 4, "target": [[0, 2], [1, 1]]}
    measured(optax.softmax_cross_entropy_with_integer_labels, run_snippet, "cross_entropy", arguments)


@pytest.mark.parametrize(
    ("function", "adapter"),
    [
        (lambda x, y: np.logaddexp(0, x) - x * y, "Numpy"),
        (lambda x, y: jnp.logaddexp(0, x) - x * y, "Jax"),
        (losses, "Torch"),
    ],
)
def test_the_framework_is_inferred(function, adapter):
    op = find("bce_with_logits")
    assert Implementation(function).adapter(op, op.overloads[0], None).framework.package == adapter.lower()


def test_a_file_in_a_package_imports_its_neighbours(tmp_path, run_snippet, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    (package := tmp_path / "kernels_of_test_user").mkdir()
    (package / "__init__.py").touch()
    (package / "parts.py").write_text("from torch.nn.functional import softplus\n")
    (package / "mine.py").write_text("from .parts import softplus\n\ndef loss(x, y):\n    return softplus(x) - x * y\n")
    measured(f"{package / 'mine.py'}:loss", run_snippet)


def test_the_import_path_is_left_as_it_was(tmp_path):
    (tmp_path / "mine.py").write_text("def loss(x, y):\n    return x\n")
    before = list(sys.path)
    oracle.eval("bce", impl=f"{tmp_path / 'mine.py'}:loss", input=0.5, target=1)
    assert sys.path == before


@pytest.mark.parametrize(
    ("function", "settings", "message"),
    [
        (lambda x: x, {}, "no parameter for target"),
        (lambda x, y, gamma: x, {}, "--set gamma=VALUE"),
        (losses, {"set": {"reductoin": "sum"}}, "did you mean 'reduction'"),
        (losses, {"rename": {"weight": "w"}}, "has no parameter 'w'"),
        (losses, {"framework": "troch"}, "did you mean 'torch'"),
        ("nowhere.py:loss", {}, "no file 'nowhere.py'"),
        ("math:pi", {}, "is a float, not a function"),
    ],
)
def test_a_function_that_cannot_be_called_gets_the_remedy(function, settings, message):
    with pytest.raises(oracle.OracleError, match=message):
        oracle.compare("bce_with_logits", function, dtype="float32", **settings)


def test_keywords_that_are_never_read_offer_no_option():
    def swallows(input, target, **kwargs):
        return F.l1_loss(input, target)

    def forwards(input, target, **kwargs):
        return (lambda: F.l1_loss(input, target, **kwargs))()

    settings = {"dtype": "float32", "values_only": True}
    for function, left_out in ((swallows, {"reduction", "weight"}), (forwards, set())):
        report = oracle.compare("l1_loss", function, **settings)
        assert report.passed and set(report.result().uncovered) - {"mixed dtypes"} == left_out


def test_a_scripted_function_is_offered_only_its_own_options():
    report = oracle.compare("bce_with_logits", torch.jit.script(losses), dtype="float32", values_only=True)
    assert report.passed, report
    assert report.results[0].uncovered["weight"] == "takes no weight"


def test_a_decorator_offers_only_the_options_of_the_function_behind_it():
    def weighted(x, y, weight=None):
        return losses(x, y) * (1 if weight is None else weight)

    op = find("bce_with_logits")
    adapter = Implementation(lambda *args, **kwargs: weighted(*args, **kwargs)).adapter(op, op.overloads[0], None)
    assert adapter.offer.accepts == {"input", "target", "weight"}


def test_a_reentrant_checkpoint_has_its_gradient_taken_by_backward(run_snippet):
    measured(lambda x, y: torch.utils.checkpoint.checkpoint(losses, x, y, use_reentrant=True), run_snippet)


class SpendsItsBuffer(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, y):
        ctx.slope = x.sigmoid() - y
        return losses(x, y)

    @staticmethod
    def backward(ctx, grad):
        return ctx.slope.mul_(grad).clone(), None


def test_a_second_backward_pass_is_made_around_a_reentrant_checkpoint_too(run_snippet):
    def loss(x, y):
        return torch.utils.checkpoint.checkpoint(torch.clone, SpendsItsBuffer.apply(x, y), use_reentrant=True)

    report = oracle.compare("bce_with_logits", loss, dtype="float32")
    finding = next(each for each in report.findings if "second backward" in " ".join(each.needs))
    printed = run_snippet(finding.repro)
    assert printed["observed"] == finding.observed != pytest.approx(printed["exact"], rel=0.01)


def test_a_paddle_function_is_checked_with_its_derivatives(run_snippet):
    import paddle

    def with_abs(x, y):
        return paddle.clip(x, min=0) - x * y + paddle.log1p(paddle.exp(-paddle.abs(x)))

    assert measured(with_abs, run_snippet).framework.package == "paddle"
    found = oracle.eval("bce_with_logits", impl=with_abs, framework="paddle", input=[0], target=[0], reduction="none")
    assert found.backends["impl"]["grad:input"] != found["grad:input"]
