"""A Python kernel for an ATen operator, called as torch's dispatcher calls it."""

import inspect
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from oracle.adapters.callables import named
from oracle.adapters.callee import defined, signature_of
from oracle.adapters.loading import Loaded, file_preamble, load
from oracle.adapters.user import Implementation
from oracle.errors import OracleError
from oracle.spec import guard
from oracle.spec.limits import declared_on
from oracle.spec.observation import Adapter, Failure, Refusal
from oracle.spec.op import REDUCTION_CODES, Op, Overload

_SUFFIX = "_kernel_impl"
#: The operators that take only some of the ranks that their op does.
_RANKS = {"nll_loss2d": (4,), "nll_loss2d_forward": (4,)}


@dataclass(frozen=True)
class AtenKernel(Implementation):
    """One file of a folder of kernels, for `torch.ops.aten.<operator>.<aten_overload>`."""

    operator: str = ""
    aten_overload: str = "default"

    requires = ("torch", "pip install torch")

    def adapter(self, op: Op, overload: Overload, device: str | None) -> Adapter | None:
        self.check_installed()
        import torch

        kernel = self._kernel()
        packet = getattr(torch.ops.aten, self.operator, None)
        if not hasattr(packet, self.aten_overload):
            # ATen has no such operator, so the function can only be meant as torch.nn.functional's.
            return self.adapter_of(kernel, op, overload, device)
        operator = getattr(packet, self.aten_overload)
        text = _bridge(overload, operator._schema, signature_of(kernel.value))
        if text is None:
            return None
        function: Any = defined(text, "as_aten")(_on_valid_calls(kernel.value, operator))
        limits = self.limits or declared_on(kernel.value)
        limits = replace(
            limits,
            overwrites=limits.overwrites or operator._schema.is_mutable,
            ndim=limits.ndim or _RANKS.get(self.operator, ()),
        )
        bridged = replace(
            kernel, value=function, expression=f"as_aten({kernel.expression})", preamble=f"{kernel.preamble}\n\n{text}"
        )
        return replace(self, limits=limits).adapter_of(bridged, op, overload, device)

    def _kernel(self) -> Loaded:
        """A file that does not load is a fault of its kernel, and does not stop the folder's other checks."""
        path, _, name = str(self.function).rpartition(":")
        try:
            found = guard.protect(path, lambda: _load_kernel(path, name), fatal=True)
        except OracleError as error:
            found = Failure.of(error.__cause__ or error)
        if isinstance(found, Loaded):
            return found
        message = found.message

        def broken(*args: Any, **kwargs: Any) -> Any:
            raise ImportError(f"{Path(path).name} does not load: {message}")

        return Loaded(broken, f"module.{name}", file_preamble(Path(path)))


def _load_kernel(path: str, name: str) -> Loaded:
    """The function of that name, or else the file's only one with the suffix."""
    others = [key for key in load(f"{path}:__dict__", isolated=True).value if key.endswith(_SUFFIX)]
    return load(f"{path}:{others[0] if len(others) == 1 else name}", isolated=True)


def _on_valid_calls(kernel: Any, operator: Any) -> Any:
    """An ATen operator can take less than the op does, such as fewer axes. Its kernel owes no more."""

    def call(first: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            operator(first.clone() if operator._schema.is_mutable else first, *args, **kwargs)
        except (RuntimeError, IndexError) as error:
            if "not implemented for" not in str(error):
                raise Refusal(f"ATen rejects this call: {error}") from None
        return kernel(first, *args, **kwargs)

    return call


def _as_typed(name: str, aten_type: str, overload: Overload) -> str:
    if name == "reduction" and aten_type == "int" and isinstance(overload.defaults[name], str):
        return f"{REDUCTION_CODES}.index(reduction)"
    if aten_type == "List[int]":
        return f"{name}.tolist()" if name in overload.tensors else f"[{name}]"
    return name


def _bridge(overload: Overload, schema: Any, signature: inspect.Signature | None) -> str | None:
    """The source of a function with the op's parameters that makes ATen's call. None if the two do not fit."""
    arguments = _as_far_as_taken(schema.arguments, signature)
    names = [each.name for each in overload.parameters]
    spare = iter(name for name in overload.required if name not in {each.name for each in arguments})
    used, parts = [], []
    for each in arguments:
        ours = each.name if each.name in names else next(spare, None) if str(each.type) == "Tensor" else None
        if ours is not None:
            used.append(ours)
            value = _as_typed(ours, str(each.type), overload)
        elif str(each.real_type) == "ScalarType":
            value = f"{overload.main.name}.dtype"
        elif each.has_default_value() or str(each.type) == "bool":
            value = repr(each.default_value if each.has_default_value() else False)
        else:
            return None
        parts.append(f"{each.name}={value}" if each.kwarg_only else value)
    if not set(overload.required) <= set(used):
        return None
    # Without defaults for options, so that each is always passed; ATen's defaults are not always the op's.
    optional = [f"{name}=None" if name in overload.tensors else name for name in overload.optional if name in used]
    parameters = ", ".join([*overload.required, "*", *optional] if optional else overload.required)
    result = f"kernel({', '.join(parts)})"
    if schema.is_mutable:
        # An in-place kernel is judged by what it leaves in its first tensor.
        result = f"({result}, {parts[0]})[1]"
    elif len(schema.returns) > 1:
        result = f"{result}[0]"
    return f"def as_aten(kernel):\n    return lambda {parameters}: {result}"


def _as_far_as_taken(arguments: list[Any], signature: inspect.Signature | None) -> list[Any]:
    """The dispatcher leaves out trailing arguments at their defaults, so a kernel need not have them."""
    if signature is None:
        return arguments
    kinds = {each.kind for each in signature.parameters.values()}
    slots = sum(each.kind is not each.KEYWORD_ONLY for each in named(signature))
    return [
        each
        for at, each in enumerate(arguments)
        if not each.has_default_value()
        or (
            each.name in signature.parameters or inspect.Parameter.VAR_KEYWORD in kinds
            if each.kwarg_only
            else at < slots or inspect.Parameter.VAR_POSITIONAL in kinds
        )
    ]
