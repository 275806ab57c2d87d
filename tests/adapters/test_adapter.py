"""What holds in every framework: snippets, refusals, and calls that are not watched."""

import contextlib
import gc
import weakref
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

from oracle.adapters.registry import find_backend
from oracle.adapters.user import Implementation
from oracle.expect.expectations import exact_result
from oracle.ops import find
from oracle.spec.arguments import case_from
from oracle.spec.case import Variant
from oracle.spec.dtypes import DType
from oracle.spec.limits import Limits
from oracle.spec.observation import Why
from oracle.spec.quantity import VALUE, Mode, Quantity

# Where Paddle has no wheel, its tests are skipped.
with contextlib.suppress(ModuleNotFoundError):
    import optax
import paddle

MSE = find("mse_loss")
GRAD, JVP, HESS = Quantity(Mode.GRAD, "input"), Quantity(Mode.JVP, "input"), Quantity(Mode.HESS, "input", "input")
TARGET_GRAD = Quantity(Mode.GRAD, "target")


def adapter_of(function, framework=None, **limits):
    return Implementation(function, framework=framework, limits=Limits(**limits)).adapter(MSE, MSE.overloads[0], None)


def case_of(dtype=DType.FLOAT32, **fields):
    arguments = {"input": [[0.5, -2], [3, 1]], "target": [[1, 0.25], [0, 2]], "reduction": "none", "cotangent": 0.5}
    return replace(case_from(MSE, arguments, dtype), **fields)


def unwatched(dtype=DType.FLOAT32):
    case = case_of(dtype)
    return replace(case, arrays={key: case.typed(key) for key in case.arrays}, watched=False)


def printed_by(adapter, case, quantity, run_snippet):
    return run_snippet("\n".join([*adapter.snippet(case, quantity), 'print("observed:", observed.tolist())']))[
        "observed"
    ]


def squared(x, y):
    return (x - y) * (x - y)


@pytest.mark.parametrize("framework", ["torch", "jax", "paddle", "numpy"])
def test_a_snippet_gives_what_the_call_gave_and_that_is_exact(framework, run_snippet):
    adapter, checked = adapter_of(squared, framework), set()
    for variant in (Variant.PLAIN, Variant.TRAINING, Variant.TRANSPOSED, Variant.SECOND_BACKWARD, Variant.VMAP):
        case = case_of(variant=variant)
        quantities = [x for x in case.quantities if x == VALUE or adapter.differentiates]
        quantities = quantities if variant is Variant.PLAIN else quantities[:2]
        for quantity, result in adapter.observe(case, quantities).results.items() if adapter.supports(case) else ():
            if (framework, quantity.mode) != ("paddle", Mode.JVP):
                exact = exact_result(case, quantity).tolist()
                assert printed_by(adapter, case, quantity, run_snippet) == result.values.tolist() == exact
                checked.add(quantity.mode)
    assert len(checked) == {"numpy": 1, "paddle": 3}.get(framework, 4)


@pytest.mark.parametrize(
    "function",
    [lambda x, y: squared(x.float(), y.float()), lambda x, y: squared(x.astype(jnp.float32), y.astype(jnp.float32))],
)
def test_a_wider_result_keeps_its_dtype_and_takes_the_cotangent(function, run_snippet):
    adapter, case = adapter_of(function), case_of(DType.BFLOAT16)
    value, gradient = adapter.observe(case, [VALUE, GRAD]).results.values()
    assert (value.array.dtype, value.dtype) == (np.float32, "float32")
    assert (gradient.array.dtype, gradient.dtype) == (DType.BFLOAT16.numpy, "bfloat16")
    assert printed_by(adapter, case, GRAD, run_snippet) == gradient.values.tolist() == exact_result(case, GRAD).tolist()


def test_an_unwatched_call_shares_its_arrays_and_takes_one_backward_pass():
    seen = []

    def recording(x, y):
        seen.append((x.data_ptr(), x.requires_grad, y.requires_grad))
        return squared(x, y)

    adapter, case = adapter_of(recording, "torch"), unwatched(DType.BFLOAT16)
    seen.clear()
    for quantity, result in adapter.observe(case, [VALUE, GRAD, TARGET_GRAD]).results.items():
        assert result.values.tolist() == exact_result(case_of(DType.BFLOAT16), quantity).tolist()
    address = case.arrays["input"].ctypes.data
    assert seen == [(address, False, False), (address, True, True)]


@pytest.mark.parametrize("declared", [True, False])
def test_an_unwatched_call_is_made_on_copies_once_the_function_is_known_to_overwrite(declared):
    adapter, case = adapter_of(lambda x, y: x.sub_(y).square(), "torch", overwrites=declared), unwatched()
    assert adapter.observe(case_of(), [VALUE]).changed == ([] if declared else ["input"])
    adapter.observe(case, [VALUE])
    assert np.array_equal(case.arrays["input"], case_of().arrays["input"])


def test_an_unwatched_call_still_tells_which_gradient_is_missing():
    results = adapter_of(lambda x, y: squared(x, y.detach())).observe(unwatched(), [VALUE, GRAD, TARGET_GRAD]).results
    assert results[GRAD].values.any() and results[TARGET_GRAD].why is Why.ABSENT


def test_a_jitted_program_holds_no_arrays():
    adapter, case = find_backend("jax").adapter(MSE, MSE.overloads[0], None), case_of()
    adapter.observe(case, [VALUE, GRAD])
    array = weakref.ref(case.arrays["input"])
    del case
    gc.collect()
    assert adapter.programs and array() is None


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx, grad):
        return 2 * grad * ctx.saved_tensors[0]


class MistypedTangent(Square):
    @staticmethod
    def jvp(ctx, tangent):
        return 2 * tangent * ctx.saved_tensor


@jax.custom_vjp
def square(x):
    return x * x


square.defvjp(lambda x: (x * x, x), lambda x, g: (2 * g * x,))


def declining(x, y):
    raise NotImplementedError("not implemented")


def imitating(x, y):
    raise RuntimeError("\"mse_cpu\" not implemented for 'Half'")


@pytest.mark.parametrize(
    ("framework", "function", "quantity", "fields", "why"),
    [
        ("torch", lambda x, y: Square.apply(x - y), JVP, {}, Why.REFUSED),
        ("torch", lambda x, y: Square.apply(x - y), VALUE, {"variant": Variant.VMAP}, Why.REFUSED),
        ("torch", lambda x, y: x - y, HESS, {}, Why.ABSENT),
        ("torch", lambda x, y: Square.apply(x - y) + x * x, HESS, {}, Why.REFUSED),
        ("torch", lambda x, y: torch.special.zeta(x, y), GRAD, {}, Why.REFUSED),
        ("torch", lambda x, y: torch.special.erfcx(x), VALUE, {"dtype": DType.FLOAT16}, Why.REFUSED),
        ("torch", lambda x, y: x @ y, VALUE, {"variant": Variant.WIDER_MAIN}, Why.REFUSED),
        ("torch", lambda x, y: x.detach() - y, GRAD, {}, Why.ABSENT),
        ("torch", lambda x, y: MistypedTangent.apply(x - y), JVP, {}, Why.RAISED),
        ("torch", lambda x, y: x * (None * 2), VALUE, {"dtype": DType.BFLOAT16}, Why.RAISED),
        ("torch", lambda x, y: x * y.long().softmax(0), VALUE, {"dtype": DType.FLOAT16}, Why.RAISED),
        ("torch", lambda x, y: x & y, VALUE, {"dtype": DType.FLOAT16}, Why.RAISED),
        ("torch", declining, VALUE, {}, Why.RAISED),
        ("torch", imitating, VALUE, {"dtype": DType.FLOAT16}, Why.RAISED),
        ("jax", lambda x, y: square(x - y), JVP, {}, Why.REFUSED),
        ("jax", lambda x, y: jax.lax.nextafter(x, y), GRAD, {}, Why.REFUSED),
        ("jax", lambda x, y: jax.lax.sub(x, y), VALUE, {"variant": Variant.WIDER_MAIN}, Why.REFUSED),
        ("jax", lambda x, y: x * (None * 2), VALUE, {}, Why.RAISED),
        ("jax", declining, VALUE, {}, Why.RAISED),
        ("paddle", squared, JVP, {}, Why.REFUSED),
        ("paddle", lambda x, y: paddle.nn.functional.mish(x), VALUE, {"dtype": DType.BFLOAT16}, Why.REFUSED),
        ("paddle", lambda x, y: x.detach() - y, GRAD, {}, Why.ABSENT),
        ("paddle", lambda x, y: x.detach() - y, TARGET_GRAD, {}, None),
        ("paddle", lambda x, y: x - y.detach(), HESS, {}, Why.ABSENT),
    ],
)
def test_only_a_frameworks_own_refusal_counts_as_one(framework, function, quantity, fields, why):
    result = adapter_of(function, framework).observe(case_of(**fields), [*{VALUE: 0, quantity: 0}]).results[quantity]
    assert getattr(result, "why", None) is why, result


def test_an_argument_named_output_is_not_hidden_in_its_snippet(run_snippet):
    op = find("_log_softmax_backward_data")
    adapter = find_backend("torch").adapter(op, op.overloads[0], None)
    case = case_from(op, {"grad_output": [1, 2], "output": [-0.25, -1.5], "dim": 0}, DType.FLOAT32)
    quantity = Quantity(Mode.GRAD, "output")
    observed = adapter.observe(case, [VALUE, quantity]).results[quantity].values
    assert printed_by(adapter, case, quantity, run_snippet) == observed.tolist()


def test_a_quoted_function_keeps_the_names_that_the_snippet_also_uses(run_snippet):
    target = 3.0

    def call(x):
        return x * target

    adapter = adapter_of(lambda x, y: call(x) + y, "torch")
    assert printed_by(adapter, case_of(), GRAD, run_snippet) == [[1.5, 1.5], [1.5, 1.5]]


def test_an_option_that_the_installed_library_lacks_is_not_offered(monkeypatch):
    def as_in_optax_0_2_6(predictions, targets, *, class_weights=None, smooth=1.0, ignore_background=False):
        return predictions

    monkeypatch.setattr(optax.losses, "dice_loss", as_in_optax_0_2_6)
    op = find("dice_loss")
    accepted = find_backend("jax").adapter(op, op.overloads[0], None).offer.accepts
    assert "smooth" in accepted and not {"alpha", "beta"} & accepted


def test_optaxs_cosine_similarity_gets_a_floor_that_float16_holds():
    op = find("cosine_similarity")
    case = case_from(op, {"x1": [[0, 0]], "x2": [[1, 0]]}, DType.FLOAT16)
    assert find_backend("jax").adapter(op, op.overloads[0], None).observe(case, [VALUE]).results[VALUE].values == 0
