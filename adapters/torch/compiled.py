"""torch's functions, compiled by Inductor. Shapes are dynamic, except in the variant that asks for static ones."""

from contextlib import suppress
from typing import Any

import torch
from torch._dynamo import exc
from torch._inductor.cpp_builder import get_cpp_compiler
from torch._inductor.exc import InvalidCxxCompiler

from oracle.adapters.framework import Call, Framework, Wrapper
from oracle.adapters.torch.eager import Torch
from oracle.errors import OracleError, summary
from oracle.spec.case import Case, Variant
from oracle.spec.observation import Cost, Refusal
from oracle.spec.quantity import Mode

_LACKING = {Mode.JVP: "compiled graphs have no forward mode", Mode.HESS: "compiled graphs have no double backward"}


def compiled(call: Call, dynamic: bool, tracked: Any) -> Call:
    """The `call` under Inductor, never eager. One backward graph serves the tensors at the positions `tracked`."""

    def traced(*tensors: torch.Tensor) -> Any:
        assert torch.compiler.is_compiling(), "torch.compile is switched off"
        return call(*tensors)

    # Dynamo keeps its graphs, and counts recompilations, for each code object.
    traced.__code__ = traced.__code__.replace()
    program = torch.compile(traced, backend="inductor", fullgraph=True, dynamic=dynamic)

    def run(*tensors: torch.Tensor) -> Any:
        if any(x.requires_grad for x in tensors):
            tensors = tuple(x.requires_grad_(at in tracked) for at, x in enumerate(tensors))
        return program(*tensors)

    return run


class CompiledTorch(Torch):
    """torch under Inductor."""

    variants = frozenset({Variant.PLAIN, Variant.STATIC, Variant.TRAINING, Variant.REPEATED, Variant.TRANSPOSED})
    cost = Cost.BUILD
    vmap = None

    def __init__(self, device: str | None = None) -> None:
        super().__init__(device)
        self._programs: dict[object, Call] = {}
        try:
            get_cpp_compiler()
        except InvalidCxxCompiler:
            raise OracleError("Inductor finds no C++ compiler; install g++, or name one in CXX") from None

    def lacks(self, case: Case, mode: Mode) -> str | None:
        return _LACKING.get(mode)

    def wrappers(self, case: Case) -> list[Wrapper]:
        tracked = tuple(at for at, name in enumerate(case.tensors) if name in case.overload.differentiable)
        return [Wrapper(compiled, (case.variant is not Variant.STATIC, tracked))]

    def wrap(self, call: Call, case: Case, source: str) -> Call:
        def cached(*tensors: torch.Tensor) -> Any:
            key = (case.variant is Variant.STATIC, source, *((x.dtype, x.ndim) for x in tensors))
            if key in self._programs:
                # A new program starts a new count of recompilations, and leaves the limit as the user set it.
                with suppress(exc.FailOnRecompileLimitHit):
                    return self._programs[key](*tensors)
            self._programs[key] = Framework.wrap(self, call, case, source)
            return self._programs[key](*tensors)

        def checked(*tensors: torch.Tensor) -> Any:
            try:
                return cached(*tensors)
            except (exc.Unsupported, exc.UserError) as error:
                raise Refusal(f"Dynamo cannot trace it whole ({summary(error)})") from error
            except AssertionError as error:
                if "torch.compile is switched off" not in str(error):
                    raise
                raise OracleError(
                    "torch.compile ran the call eagerly; unset TORCHDYNAMO_DISABLE, TORCH_COMPILE_DISABLE and "
                    "TORCHDYNAMO_SUPPRESS_ERRORS, and keep the default stance"
                ) from None

        return checked
