"""torch's functions, compiled by Inductor. Shapes are dynamic, except in the variant that asks for static ones."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch._dynamo import exc
from torch._inductor.cpp_builder import get_cpp_compiler
from torch._inductor.exc import InvalidCxxCompiler

from oracle.adapters.callee import defined
from oracle.adapters.torch_eager import TorchAdapter
from oracle.adapters.torch_variants import Call
from oracle.errors import OracleError, summary
from oracle.spec.case import Case, Variant
from oracle.spec.observation import Cost, Failure, Observation, Why
from oracle.spec.quantity import Mode, Quantity

_LACKING = {
    Mode.JVP: Failure(Why.REFUSED, "compiled graphs have no forward mode"),
    Mode.HESS: Failure(Why.REFUSED, "compiled graphs have no double backward"),
}


def compiled(call: Call, dynamic: bool, tracked: Any) -> Call:
    """Under Inductor, or not at all. One backward graph serves all the tensors at the positions `tracked`."""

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


class CompiledAdapter(TorchAdapter):
    variants = frozenset({Variant.PLAIN, Variant.STATIC, Variant.TRAINING, Variant.REPEATED, Variant.TRANSPOSED})
    cost = Cost.BUILD

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._programs: dict[object, Call] = {}
        self._fell_back = False
        try:
            get_cpp_compiler()
        except InvalidCxxCompiler:
            raise OracleError("Inductor finds no C++ compiler; install g++, or name one in CXX") from None

    def wrappers(self, case: Case) -> list[tuple[Callable[..., Any], tuple[Any, ...]]]:
        tracked = tuple(at for at, name in enumerate(case.tensors) if name in case.overload.differentiable)
        return [(compiled, (case.variant is not Variant.STATIC, tracked))]

    def function(self, case: Case) -> Call:
        def call(*tensors: torch.Tensor) -> Any:
            try:
                return self._run(case, tensors)
            except (exc.Unsupported, exc.UserError) as error:
                raise NotImplementedError(f"Dynamo cannot trace it whole ({summary(error)})") from error
            except AssertionError as error:
                self._fell_back |= "torch.compile is switched off" in str(error)
                raise

        return call

    def _run(self, case: Case, tensors: Sequence[torch.Tensor]) -> Any:
        kinds = tuple((name, x.dtype, x.ndim) for name, x in zip(case.tensors, tensors, strict=True))
        key = (case.variant is Variant.STATIC, repr(case.options), kinds)
        if key in self._programs:
            try:
                return self._programs[key](*tensors)
            except exc.FailOnRecompileLimitHit:
                # A new program starts a new count, and leaves the limit as the user set it.
                pass
        # From source, so that the options are constants of the graph, as they are in the snippet.
        function = defined(f"{self.callee.preamble}\n{self.callee.spelled(case)}", "call")
        ((wrapper, arguments),) = self.wrappers(case)
        self._programs[key] = wrapper(function, *arguments)
        return self._programs[key](*tensors)

    def observe(self, case: Case, quantities: Sequence[Quantity]) -> Observation:
        seen = super().observe(case, [quantity for quantity in quantities if quantity.mode not in _LACKING])
        if self._fell_back:
            raise OracleError(
                "torch.compile ran the call eagerly; unset TORCHDYNAMO_DISABLE, TORCH_COMPILE_DISABLE and "
                "TORCHDYNAMO_SUPPRESS_ERRORS, and keep the default stance"
            )
        lacking = {quantity: _LACKING[quantity.mode] for quantity in quantities if quantity.mode in _LACKING}
        return replace(seen, results=seen.results | lacking)
