"""torch's tensors and autograd."""

import inspect
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, ClassVar

import numpy as np
import torch

from oracle.adapters.framework import Call, Framework, Wrapper
from oracle.adapters.torch import variants as ways
from oracle.errors import OracleError, summary
from oracle.spec.case import Case, Variant
from oracle.spec.dtypes import Array, DType
from oracle.spec.observation import Cost, Failure, Why
from oracle.spec.quantity import VALUE, Mode

_WRAPPERS = {
    Variant.VMAP: ways.vmapped,
    Variant.INPLACE: ways.in_place,
    Variant.AMONG_OTHERS: ways.among_others,
}
#: The dtypes that NumPy has only through ml_dtypes.
_BORROWED = {getattr(torch, each): each.numpy for each in DType if each.numpy.char not in "efd"}
#: torch's names for the dtypes that some kernel may lack. Every kernel for real numbers has float32.
_SCALAR_TYPES = {
    DType.FLOAT8_E4M3FN: "Float8_e4m3fn",
    DType.FLOAT8_E5M2: "Float8_e5m2",
    DType.FLOAT16: "Half",
    DType.BFLOAT16: "BFloat16",
    DType.FLOAT64: "Double",
}
_NO_KERNEL = re.compile(r""""(?!bitwise|[lr]shift).+" not implemented for '(\w+)'|Got unsupported ScalarType (\w+)""")
_NO_DERIVATIVE = re.compile(
    r"Trying to use forward AD with \S+ that does not support it"
    r"|You must implement the jvp function for custom autograd\.Function"
    r"|(the )?derivative for \S+ is not implemented"
    r"|The function '\w+' is not differentiable with respect to argument"
    r"|(b.)?trying to differentiate twice a function that was marked with @once_differentiable"
    r"|torch\.compile with aot_autograd does not currently support double backward"
    r"|\w+\(\): functions with out=\.\.\. arguments don't support automatic differentiation"
    r"|Can't call numpy\(\) on Tensor that requires grad"
    r"|jvp is not implemented for aten::"
)
_NO_PATH = re.compile(
    r"element 0 of tensors does not require grad"
    r"|(One of the differentiated Tensors|The differentiated Tensor at index \d+) appears to not have been used"
    r"|Trying to backward through \S+ but no autograd formula was registered"
    r"|You must implement either the backward or vjp method"
)
_MIXED_DTYPES = re.compile(r"\b(dtypes?|scalar type|result type|same type)\b", re.IGNORECASE)


def vjp(function: Call, *inputs: torch.Tensor) -> tuple[Any, Call]:
    """The output of the `function`, and a function from its cotangent to the gradients of the `inputs`."""
    y = function(*[x.requires_grad_() for x in inputs])
    return y, lambda cotangent, **flags: torch.autograd.grad(y, inputs, cotangent.to(y.dtype), **flags)


def vjp_by_backward(function: Call, *inputs: torch.Tensor) -> tuple[Any, Call]:
    """The output and its pullback, through backward(), since a reentrant checkpoint refuses autograd.grad()."""
    y = function(*[x.requires_grad_() for x in inputs])

    def pull(cotangent: torch.Tensor, **flags: Any) -> list[Any]:
        for x in inputs:
            x.grad = None
        y.backward(cotangent.to(y.dtype), **flags)
        return [x.grad for x in inputs]

    return y, pull


def jvp(function: Call, x: torch.Tensor, direction: torch.Tensor) -> Any:
    """The change in the output of the `function` as `x` moves along the `direction`."""
    forward_ad = torch.autograd.forward_ad
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(function(forward_ad.make_dual(x, direction))).tangent


class Torch(Framework):
    """Eager torch."""

    package = "torch"
    imports = ("import torch",)
    vjp: Call = staticmethod(vjp)
    jvp: Call | None = staticmethod(jvp)
    vmap: Call | None = staticmethod(torch.vmap)
    copying = staticmethod(ways.on_copies)
    records_graph = True
    xp: ClassVar[Any] = torch
    variants = frozenset(Variant) - {Variant.STATIC, Variant.GUARDED}
    layouts: ClassVar[dict[Variant, Call]] = {
        Variant.STRIDED: ways.strided,
        Variant.TRANSPOSED: ways.transposed,
        Variant.CHANNELS_LAST: ways.channels_last,
        Variant.MISMATCHED: ways.transposed,
        Variant.OFFSET: ways.with_offset,
        Variant.EXPANDED: ways.expanded,
    }

    def __init__(self, device: str | None = None) -> None:
        super().__init__(device)
        if self.device == "cuda" and not self.has_gpu():
            raise OracleError("torch finds no CUDA GPU; use --device cpu, or install a CUDA build of torch")
        #: Whether the function's graph has a step that is marked once_differentiable. None until a graph is seen.
        self._once_differentiable: bool | None = None

    @classmethod
    def has_gpu(cls) -> bool:
        return torch.cuda.is_available()

    def from_numpy(self, array: Array) -> torch.Tensor:
        # By its code, since a dtype's name takes longer to get than the conversion does.
        if array.dtype.char in "efd" or array.dtype.kind in "iub":
            return torch.from_numpy(array).to(self.device)
        return torch.from_numpy(array.view(f"i{array.itemsize}")).view(getattr(torch, array.dtype.name)).to(self.device)

    def to_numpy(self, array: Any) -> Array | None:
        if not isinstance(array, torch.Tensor):
            return None
        # Autograd may return a sparse gradient, or zeros that have no storage.
        tensor = array.detach().clone() if array._is_zerotensor() else array.detach().to_dense()
        if tensor.dtype not in _BORROWED:
            return tensor.numpy(force=True)
        bits = tensor.resolve_neg().view(getattr(torch, f"int{8 * tensor.itemsize}"))
        return np.asarray(bits.numpy(force=True).view(_BORROWED[tensor.dtype]))

    def literal(self, numbers: str, dtype: str) -> str:
        device = "" if self.device == "cpu" else f", device={self.device!r}"
        return f"torch.tensor({numbers}, dtype=torch.{dtype}{device})"

    def poisons(self, case: Case) -> bool:
        """Whether new memory is filled with NaN for the `case`, so that no verdict hangs on what it held.

        Even torch's own kernels may leave the sum of nothing unwritten.
        """
        return not case.arrays[case.overload.main.name].size and self.cost is Cost.NOTHING

    @contextmanager
    def running(self, case: Case) -> Iterator[None]:
        if self.poisons(case):
            # The public function would also import Inductor and change its settings. The adapter undoes this.
            torch._C._set_deterministic_algorithms(True, warn_only=True)
        with torch.inference_mode(False), torch.enable_grad(), _dynamo_left_unimported():
            yield

    def setup(self, case: Case) -> list[str]:
        poison = "torch.use_deterministic_algorithms(True, warn_only=True)  # Fills new memory with NaN."
        return [poison] if self.poisons(case) else []

    def wrappers(self, case: Case) -> list[Wrapper]:
        if case.variant is Variant.OUT:
            return [Wrapper(ways.into_out, (case.shape(VALUE),))]
        return [Wrapper(_WRAPPERS[case.variant])] if case.variant in _WRAPPERS else []

    def wrap(self, call: Call, case: Case, source: str) -> Call:
        wrapped = super().wrap(call, case, source)

        def inspected(*tensors: torch.Tensor) -> Any:
            # torch.autograd.grad() passes over such a step in silence, and returns only a part of the derivative.
            output = wrapped(*tensors)
            if self._once_differentiable is None and isinstance(output, torch.Tensor) and output.grad_fn:
                self._once_differentiable = any(map(_is_once_differentiable, _nodes(output.grad_fn)))
            return output

        return inspected

    def lacks(self, case: Case, mode: Mode) -> str | None:
        if mode is Mode.HESS and self.vjp is vjp_by_backward:
            return "a reentrant checkpoint has no second derivative"
        if mode is Mode.HESS and self._once_differentiable:
            return "its backward pass is marked once_differentiable"
        return super().lacks(case, mode)

    def declines(self, error: BaseException, case: Case) -> Failure | None:
        if not isinstance(error, RuntimeError | TypeError):
            return None
        message = str(error)
        if _NO_PATH.match(message):
            return Failure(Why.ABSENT, summary(error))
        lacking = _NO_KERNEL.match(message)
        refused = (
            (lacking and _SCALAR_TYPES.get(case.dtype) == (lacking[1] or lacking[2]))
            or _NO_DERIVATIVE.match(message)
            # The same code has run without vmap and on one dtype, so these are torch's limits and not its faults.
            or (isinstance(error, RuntimeError) and case.variant is Variant.VMAP)
            or (isinstance(error, RuntimeError) and case.variant.mixed and _MIXED_DTYPES.search(message))
        )
        return Failure(Why.REFUSED, summary(error)) if refused else None

    def adapts(self, error: BaseException) -> bool:
        reentrant = self.vjp is vjp and "checkpoint is incompatible with .grad()" in str(error)
        if reentrant:
            self.vjp = vjp_by_backward
        return reentrant


@contextmanager
def _dynamo_left_unimported() -> Iterator[None]:
    """Forward mode finds the shape of x + 0 in Python code, which imports Dynamo only to tell it not to trace.

    That takes over a second. While nothing has imported Dynamo, nothing traces, so that code is marked as done.
    """
    functions = () if "torch._dynamo" in sys.modules else _untraced_arithmetic()
    for function in functions:
        vars(function)["__dynamo_disable"] = function
    try:
        yield
    finally:
        for function in functions:
            vars(function).pop("__dynamo_disable", None)


@cache
def _untraced_arithmetic() -> list[Call]:
    """The functions behind torch's references for + - * / that it keeps from Dynamo."""
    found = []
    for name in ("add", "sub", "mul", "div", "true_divide"):
        wrapper = getattr(torch._refs, name)
        while inner := getattr(wrapper, "__wrapped__", None):
            if wrapper.__code__.co_qualname.startswith("_disable_dynamo."):
                found.append(inner)
            wrapper = inner
    return found


def _nodes(root: Any) -> set[Any]:
    """Every node of the autograd graph that starts at the `root`."""
    found, waiting = set(), [root]
    while waiting:
        if (node := waiting.pop()) is not None and node not in found:
            found.add(node)
            waiting += [parent for parent, _ in node.next_functions]
    return found


def _is_once_differentiable(node: Any) -> bool:
    backward = getattr(getattr(node, "_forward_cls", None), "backward", None)
    while inspect.isfunction(backward):
        if backward.__code__.co_qualname.startswith("once_differentiable."):
            return True
        backward = getattr(backward, "__wrapped__", None)
    return False
