"""Paddle tensors and autograd, on its fused kernels."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, ClassVar

import numpy as np
import paddle

from oracle.adapters.base import FrameworkAdapter, assemble, attempt, literal, plain_source, variables
from oracle.errors import OracleError
from oracle.spec.case import Case, Variant
from oracle.spec.observation import Failure, Observation, Reading, Why
from oracle.spec.quantity import VALUE, Mode, Quantity
from oracle.spec.units import COTANGENT, direction


def strided(x: Any) -> Any:
    """Every second element of a larger buffer."""
    return paddle.stack([x, paddle.full_like(x, 7)], axis=-1)[..., 0]


def transposed(x: Any) -> Any:
    """Dense, with its axes in reverse order in memory."""
    order = list(range(x.ndim))[::-1]
    return x.transpose(order).contiguous().transpose(order)


_LAYOUTS = {Variant.STRIDED: strided, Variant.TRANSPOSED: transposed}


def read(result: Any) -> Reading:
    return Reading(_as_numpy(result).astype(np.float64), str(result.dtype).removeprefix("paddle."))


def _as_numpy(tensor: Any) -> np.ndarray:
    """Paddle hands bfloat16 to NumPy as uint16."""
    return np.asarray(tensor.numpy()).view("bfloat16") if tensor.dtype == paddle.bfloat16 else tensor.numpy()


def _plainly(result: Reading | Failure) -> Reading | Failure:
    """Paddle tells of a missing kernel with an ordinary error."""
    if isinstance(result, Failure) and "kernel" in result.message and "not registered" in result.message:
        return Failure(Why.REFUSED, "Paddle has no kernel for it in this dtype")
    if isinstance(result, Failure) and "doesn't have any grad op" in result.message:
        return Failure(Why.REFUSED, "Paddle has no second derivative of it")
    return result


class PaddleAdapter(FrameworkAdapter):
    variants = frozenset({Variant.PLAIN, Variant.TRAINING, Variant.REPEATED, Variant.SECOND_BACKWARD, *_LAYOUTS})
    lacking: ClassVar[dict[Mode, str]] = {Mode.JVP: "Paddle has no forward mode"}

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if self.device == "cuda" and not paddle.device.cuda.device_count():
            raise OracleError("Paddle finds no CUDA GPU; use --device cpu, or pip install paddlepaddle-gpu")
        self._place = "gpu:0" if self.device == "cuda" else "cpu"

    def call(self, case: Case, tensors: Sequence[Any]) -> Any:
        return self.callee.bound(case)(*tensors)

    def observe(self, case: Case, quantities: Sequence[Quantity]) -> Observation:
        handed: list[tuple[str, Any]] = []

        def fresh(key: str) -> Any:
            array = case.typed(key)
            tensor = paddle.to_tensor(array.view(np.uint16) if array.dtype.name == "bfloat16" else array)
            handed.append((key, _LAYOUTS[case.variant](tensor) if case.variant in _LAYOUTS else tensor))
            return handed[-1][1]

        def measure(quantity: Quantity) -> Reading | Failure:
            return _plainly(attempt(partial(self._measure, case, quantity, fresh)))

        with paddle.device.device_guard(self._place), paddle.enable_grad():
            results = {VALUE: (value := measure(VALUE))}
            if isinstance(value, Reading) and value.values.shape == case.shape(VALUE):
                results |= {quantity: measure(quantity) for quantity in quantities if quantity != VALUE}
        changed = (key for key, tensor in handed if _as_numpy(tensor).tobytes() != case.typed(key).tobytes())
        return Observation(results, list(dict.fromkeys(changed)))

    def _measure(self, case: Case, quantity: Quantity, fresh: Callable[[str], Any]) -> Reading | Failure:
        if quantity.mode in self.lacking:
            return Failure(Why.REFUSED, self.lacking[quantity.mode])
        tensors = {name: fresh(name) for name in case.tensors}
        for name in tracked(case, quantity):
            tensors[name].stop_gradient = False
        output = self.call(case, list(tensors.values()))
        if quantity == VALUE:
            return read(output)
        first, cotangent = quantity.along or quantity.arg, fresh(COTANGENT)
        if case.variant is Variant.SECOND_BACKWARD:
            _pull(output, tensors[first], cotangent, retain_graph=True)
        result = _pull(output, tensors[first], cotangent, create_graph=quantity.mode is Mode.HESS)
        if result is None:
            return Failure(Why.ABSENT, f"no gradient flows to {first}")
        if quantity.mode is Mode.HESS:
            result = _pull(result, tensors[quantity.arg], fresh(direction(first)))
        return Failure(Why.ABSENT, "its gradient cannot be differentiated") if result is None else read(result)

    def snippet(self, case: Case, quantity: Quantity) -> tuple[str, str]:
        layout = _LAYOUTS.get(case.variant)
        lines = [f'paddle.set_device("{self._place}")']
        for key, name in variables(case, quantity).items():
            # Through float64: Paddle would round a list to its default dtype first.
            text = f'paddle.to_tensor(np.array({literal(case, key)})).astype("{case.typed(key).dtype}")'
            lines.append(f"{name} = {f'{layout.__name__}({text})' if layout else text}")
        lines += [f"{name}.stop_gradient = False" for name in tracked(case, quantity)]
        helper = plain_source(layout) if layout else ""
        setup = assemble(["import paddle"], self.callee.preamble, helper, self.callee.spelled(case), "\n".join(lines))
        return setup, _measurement(case, quantity)


def tracked(case: Case, quantity: Quantity) -> list[str]:
    """The tensors that record gradients."""
    names = (quantity.arg, quantity.along, case.overload.main.name if case.variant is Variant.TRAINING else "")
    return [name for name in case.tensors if name in names]


def _pull(output: Any, input: Any, cotangent: Any, **flags: Any) -> Any:
    return None if output.stop_gradient else paddle.grad(output, input, cotangent, allow_unused=True, **flags)[0]


def _measurement(case: Case, quantity: Quantity) -> str:
    call = f"call({', '.join(case.tensors)})"
    if quantity == VALUE:
        return f"observed = {call}"
    pull = f"paddle.grad(output, {quantity.along or quantity.arg}, cotangent"
    lines = [f"output = {call}", *[f"{pull}, retain_graph=True)"] * (case.variant is Variant.SECOND_BACKWARD)]
    if quantity.mode is Mode.GRAD:
        return "\n".join([*lines, f"(observed,) = {pull})"])
    lines.append(f"(gradient,) = {pull}, create_graph=True)")
    return "\n".join([*lines, f"(observed,) = paddle.grad(gradient, {quantity.arg}, direction)"])
