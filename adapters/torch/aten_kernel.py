"""A Python kernel for an ATen operator, called as torch's dispatcher calls it."""

import inspect
import sys
from dataclasses import dataclass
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


@dataclass(frozen=True)
class AtenKernel(Implementation):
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
        function.oracle_limits = declared_on(kernel.value)
        loaded = Loaded(function, f"as_aten({kernel.expression})", f"{kernel.preamble}\n\n{text}", kernel.state)
        return self.adapter_of(loaded, op, overload, device)

    def _kernel(self) -> Loaded:
        """A file that does not load is a fault of its kernel, and does not stop the folder's other checks."""
        path, _, name = str(self.function).rpartition(":")
        try:
            found = guard.protect(lambda: _load_kernel(path, name), fatal=True, slow=True)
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
    before = set(sys.modules)
    try:
        module = load(f"{path}:__dict__").value
    finally:
        # Each folder may have its own helper module of one name.
        for key in set(sys.modules) - before:
            file = Path(vars(sys.modules[key]).get("__file__") or "") if sys.modules[key] else Path()
            if file.parent == Path(path).parent and file != Path(path):
                del sys.modules[key]
    others = [key for key in module if key.endswith(_SUFFIX)]
    return load(f"{path}:{others[0] if len(others) == 1 else name}")


def _on_valid_calls(kernel: Any, operator: Any) -> Any:
    """An ATen operator can take less than the op does, such as fewer axes. Its kernel owes no more."""

    def call(*args: Any, **kwargs: Any) -> Any:
        try:
            operator(*args, **kwargs)
        except (RuntimeError, IndexError) as error:
            if "not implemented for" not in str(error):
                raise Refusal(f"ATen rejects this call: {error}") from None
        return kernel(*args, **kwargs)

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
    parameters = ", ".join([*overload.required, *["*"] * bool(optional), *optional])
    first = "[0]" * (len(schema.returns) > 1)
    return f"def as_aten(kernel):\n    return lambda {parameters}: kernel({', '.join(parts)}){first}"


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
