"""Paddle tensors and autograd, on its fused kernels."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, ClassVar

import numpy as np
import paddle

from oracle.adapters.framework import Call, Framework
from oracle.errors import OracleError
from oracle.spec.case import Case, Variant
from oracle.spec.dtypes import Array
from oracle.spec.observation import Failure, Why

_FAILURES = {
    r"kernel .* is not registered": Failure(Why.REFUSED, "Paddle has no kernel for it in this dtype"),
    r"doesn't have any grad op": Failure(Why.REFUSED, "Paddle has no second derivative of it"),
    r"input does not appear in the backward graph|Detected NULL grad_node": Failure(Why.ABSENT, "no gradient"),
}


def strided(x: Any) -> Any:
    """Every second element of a larger buffer."""
    return paddle.stack([x, paddle.full_like(x, 7)], axis=-1)[..., 0]


def transposed(x: Any) -> Any:
    """Dense, with its axes in reverse order in memory."""
    order = list(range(x.ndim))[::-1]
    return x.transpose(order).contiguous().transpose(order)


def on_copies(call: Call) -> Call:
    """For a function that may write into its tensors."""
    return lambda *tensors: call(*(x.clone() for x in tensors))


def vjp(function: Call, *inputs: Any) -> tuple[Any, Call]:
    """The output of the `function`, and a function from its cotangent to the gradients of the `inputs`."""
    for x in inputs:
        x.stop_gradient = False
    y = function(*inputs)
    return y, lambda cotangent, **flags: paddle.grad(y, inputs, cotangent.astype(y.dtype), **flags)


class Paddle(Framework):
    """Eager Paddle."""

    package = "paddle"
    imports = ("import paddle",)
    vjp, copying = staticmethod(vjp), staticmethod(on_copies)
    records_graph = True
    layouts: ClassVar[dict[Variant, Call]] = {Variant.STRIDED: strided, Variant.TRANSPOSED: transposed}
    variants = frozenset(
        {Variant.PLAIN, Variant.TRAINING, Variant.REPEATED, Variant.SECOND_BACKWARD, Variant.ALL_GRADIENTS, *layouts}
    )

    def __init__(self, device: str | None = None) -> None:
        super().__init__(device)
        if self.device == "cuda" and not self.has_gpu():
            raise OracleError("Paddle finds no CUDA GPU; use --device cpu, or pip install paddlepaddle-gpu")
        self._place = "gpu:0" if self.device == "cuda" else "cpu"

    @classmethod
    def has_gpu(cls) -> bool:
        return bool(paddle.device.cuda.device_count())

    def from_numpy(self, array: Array) -> Any:
        # Paddle and NumPy exchange bfloat16 as uint16.
        return paddle.to_tensor(array.view(np.uint16) if array.dtype.name == "bfloat16" else array)

    def to_numpy(self, array: Any) -> Array | None:
        if not isinstance(array, paddle.Tensor):
            return None
        return np.asarray(array.numpy()).view("bfloat16") if array.dtype == paddle.bfloat16 else array.numpy()

    def literal(self, numbers: str, dtype: str) -> str:
        # Through NumPy's float64, since Paddle would round a list to its default dtype first.
        return f'paddle.to_tensor(np.array({numbers})).astype("{dtype}")'

    @contextmanager
    def running(self, case: Case) -> Iterator[None]:
        with paddle.device.device_guard(self._place), paddle.enable_grad():
            yield

    def setup(self, case: Case) -> list[str]:
        return [f'paddle.set_device("{self._place}")']

    def declines(self, error: BaseException, case: Case) -> Failure | None:
        return next((failure for pattern, failure in _FAILURES.items() if re.search(pattern, str(error))), None)
