"""torch tensors and autograd."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch.autograd import forward_ad

from oracle.adapters import torch_variants as variants
from oracle.adapters.base import FrameworkAdapter, assemble, attempt, literal, plain_source, variables
from oracle.errors import OracleError
from oracle.spec.case import Case, Variant
from oracle.spec.observation import Cost, Failure, Observation, Reading, Why
from oracle.spec.quantity import VALUE, Mode, Quantity
from oracle.spec.units import COTANGENT, direction

_LAYOUTS = {
    Variant.STRIDED: variants.strided,
    Variant.TRANSPOSED: variants.transposed,
    Variant.CHANNELS_LAST: variants.channels_last,
    Variant.MISMATCHED: variants.transposed,
    Variant.OFFSET: variants.offset,
    Variant.EXPANDED: variants.expanded,
}
_WRAPPERS = {
    Variant.VMAP: variants.vmapped,
    Variant.INPLACE: variants.in_place,
    Variant.AMONG_OTHERS: variants.among_others,
}
_POISON = "torch.use_deterministic_algorithms(True, warn_only=True)  # Fills uninitialised memory with NaN."


@contextmanager
def _poisoned() -> Iterator[None]:
    """As `_POISON`, whose public function would also import Inductor and change its settings."""
    before = torch.are_deterministic_algorithms_enabled(), torch.is_deterministic_algorithms_warn_only_enabled()
    torch._C._set_deterministic_algorithms(True, warn_only=True)
    try:
        yield
    finally:
        torch._C._set_deterministic_algorithms(before[0], warn_only=before[1])


def to_torch(array: np.ndarray) -> torch.Tensor:
    """Bit for bit, also in the dtypes that NumPy has only through ml_dtypes."""
    # By its code, as a dtype's name takes longer to get than the conversion.
    if array.dtype.char in "efdlq":
        return torch.from_numpy(array)
    return torch.from_numpy(array.view(f"i{array.itemsize}")).view(getattr(torch, array.dtype.name))


def read(result: object) -> Reading:
    if not isinstance(result, torch.Tensor):
        raise TypeError(f"returned {type(result).__name__}, not a torch tensor")
    return Reading(
        result.detach().to("cpu", torch.float64, copy=True).numpy(), str(result.dtype).removeprefix("torch.")
    )


class TorchAdapter(FrameworkAdapter):
    variants = frozenset(Variant) - {Variant.STATIC}
    #: Only .backward() can take its gradient, as under a reentrant checkpoint.
    reentrant = False

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if self.device == "cuda" and not torch.cuda.is_available():
            raise OracleError("torch finds no CUDA GPU; use --device cpu, or install a CUDA build of torch")

    def sample(self, case: Case) -> Reading | Failure:
        # NumPy's functions take torch tensors too, but not those that record gradients.
        recording = super().sample(replace(case, variant=Variant.TRAINING))
        return recording if isinstance(recording, Reading) or "numpy" in recording.message else super().sample(case)

    def layout(self, case: Case, key: str) -> Callable[[torch.Tensor], torch.Tensor] | None:
        if case.variant is Variant.MISMATCHED and key != case.overload.main.name:
            return None
        return _LAYOUTS.get(case.variant)

    def tensor(self, case: Case, key: str) -> torch.Tensor:
        tensor, layout = to_torch(case.typed(key)).to(self.device), self.layout(case, key)
        return layout(tensor) if layout else tensor

    def wrappers(self, case: Case) -> list[tuple[Callable[..., Any], tuple[Any, ...]]]:
        """What goes around the call, innermost first, each with its further arguments."""
        found: list[tuple[Callable[..., Any], tuple[Any, ...]]] = []
        if case.variant is Variant.OUT:
            found.append((variants.into_out, (case.shape(VALUE),)))
        elif case.variant in _WRAPPERS:
            found.append((_WRAPPERS[case.variant], ()))
        return [*found, (variants.on_copies, ())] if self.offer.limits.overwrites else found

    def function(self, case: Case) -> Callable[..., Any]:
        function = self.callee_for(case).bound(case)
        for wrapper, arguments in self.wrappers(case):
            function = wrapper(function, *arguments)
        return function

    def _poisons(self, case: Case) -> bool:
        """A kernel may leave the sum of nothing unwritten, and a verdict must not hang on what the memory held."""
        return not case.arrays[case.overload.main.name].size and self.cost is Cost.NOTHING

    def observe(self, case: Case, quantities: Sequence[Quantity]) -> Observation:
        session = _Session(self, case)
        with torch.inference_mode(False), torch.enable_grad(), _poisoned() if self._poisons(case) else nullcontext():
            value = session.observation.results[VALUE] = attempt(session.value)
            if isinstance(value, Reading) and value.values.shape == case.shape(VALUE):
                for quantity in quantities:
                    if quantity != VALUE:
                        session.observation.results[quantity] = attempt(partial(session.derivative, quantity))
        failures = (each for each in session.observation.results.values() if isinstance(each, Failure))
        if not self.reentrant and any("checkpoint is incompatible with .grad()" in each.message for each in failures):
            self.reentrant = True
            return self.observe(case, quantities)
        return session.finish()

    def snippet(self, case: Case, quantity: Quantity) -> tuple[str, str]:
        helpers: dict[Callable[..., Any], None] = {}
        lines = [_POISON] * self._poisons(case)
        tracked = {quantity.arg, quantity.along} if quantity.mode is not Mode.JVP else set()
        for key, name in variables(case, quantity).items():
            dtype = f", dtype=torch.{case.dtype_of(key) if case.arrays[key].dtype.kind == 'f' else 'int64'}"
            device = f", device={self.device!r}" * (self.device != "cpu")
            text = f"torch.tensor({literal(case, key)}{dtype}{device})"
            if layout := self.layout(case, key):
                helpers[layout], text = None, f"{layout.__name__}({text})"
            training = case.variant is Variant.TRAINING and key == case.overload.main.name
            lines.append(f"{name} = {text}{'.requires_grad_()' * (key in tracked or training)}")
        for wrapper, arguments in self.wrappers(case):
            helpers[wrapper] = None
            lines.append(f"call = {wrapper.__name__}({', '.join(['call', *map(repr, arguments)])})")
        callee = self.callee_for(case)
        extra = {Variant.OUT: "out", Variant.INPLACE: "inplace"}.get(case.variant, "")
        blocks = [callee.preamble, *map(plain_source, helpers), self.spelled(case, extra), "\n".join(lines)]
        return assemble(["import torch"], *blocks), _measurement(case, quantity, self.reentrant)

    def spelled(self, case: Case, extra: str) -> str:
        return self.callee_for(case).spelled(case, extra)


class _Session:
    """The calls that one case takes. Each gets fresh tensors, which are checked afterwards for changes."""

    def __init__(self, adapter: TorchAdapter, case: Case) -> None:
        self.observation = Observation()
        self._case, self._function = case, adapter.function(case)
        self._original = cache(partial(adapter.tensor, case))
        self._layout = partial(adapter.layout, case)
        self._reentrant = adapter.reentrant
        self._handed: list[tuple[str, torch.Tensor]] = []

    def _fresh(self, key: str) -> torch.Tensor:
        tensor, layout = self._original(key).clone(memory_format=torch.contiguous_format), self._layout(key)
        self._handed.append((key, layout(tensor) if layout else tensor))
        return self._handed[-1][1]

    def _tensors(self, tracked: Any = ()) -> dict[str, torch.Tensor]:
        return {name: self._fresh(name).requires_grad_(name in tracked) for name in self._case.tensors}

    def value(self) -> Reading:
        training = self._case.variant is Variant.TRAINING
        return read(self._function(*self._tensors([self._case.overload.main.name] * training).values()))

    def derivative(self, quantity: Quantity) -> Reading | Failure:
        if quantity.mode is Mode.JVP:
            tensors = self._tensors()
            with forward_ad.dual_level():
                tensors[quantity.arg] = forward_ad.make_dual(
                    tensors[quantity.arg], self._fresh(direction(quantity.arg))
                )
                result = forward_ad.unpack_dual(self._function(*tensors.values())).tangent
                return Failure(Why.ABSENT, "no forward-mode derivative") if result is None else read(result)
        if quantity.mode is Mode.HESS and self._reentrant:
            return Failure(Why.REFUSED, "a reentrant checkpoint has no second derivative")
        tensors, grads = self._backward(frozenset({quantity.arg, quantity.along} - {""}), quantity.mode is Mode.HESS)
        result = grads[quantity.along or quantity.arg]
        if result is None:
            return Failure(Why.ABSENT, f"no gradient flows to {quantity.along or quantity.arg}")
        if quantity.mode is Mode.HESS:
            result = _pull(result, [tensors[quantity.arg]], self._fresh(direction(quantity.along)), retain_graph=True)[
                0
            ]
        return Failure(Why.ABSENT, "its gradient cannot be differentiated") if result is None else read(result)

    def _backward(self, names: frozenset[str], twice: bool) -> tuple[dict[str, torch.Tensor], dict[str, Any]]:
        tensors = self._tensors(names)
        output, inputs = self._function(*tensors.values()), [tensors[name] for name in names]
        cotangent = self._fresh(COTANGENT).to(output.dtype)
        pull = _pull_by_backward if self._reentrant else _pull
        if self._case.variant is Variant.SECOND_BACKWARD:
            pull(output, inputs, cotangent, retain_graph=True)
        return tensors, dict(zip(names, pull(output, inputs, cotangent, create_graph=twice), strict=True))

    def finish(self) -> Observation:
        for key, tensor in self._handed:
            if key not in self.observation.changed and not _same_bits(tensor.detach(), self._original(key)):
                self.observation.changed.append(key)
        return self.observation


def _pull(output: torch.Tensor, inputs: list[torch.Tensor], cotangent: torch.Tensor, **flags: bool) -> Sequence[Any]:
    if not output.requires_grad:
        return [None] * len(inputs)
    return torch.autograd.grad(output, inputs, cotangent, allow_unused=True, **flags)


def _pull_by_backward(
    output: torch.Tensor, inputs: list[torch.Tensor], cotangent: torch.Tensor, **flags: Any
) -> Sequence[Any]:
    for tensor in inputs:
        tensor.grad = None
    if output.requires_grad:
        torch.autograd.backward(output, cotangent, **flags)
    return [tensor.grad for tensor in inputs]


def _same_bits(a: torch.Tensor, b: torch.Tensor) -> bool:
    integers = getattr(torch, f"int{8 * a.element_size()}")
    return a.shape == b.shape and torch.equal(a.view(integers), b.view(integers))


def _measurement(case: Case, quantity: Quantity, reentrant: bool) -> str:
    names = ", ".join(case.tensors)
    if quantity == VALUE:
        return f"observed = call({names})"
    if quantity.mode is Mode.JVP:
        duals = ", ".join(f"forward_ad.make_dual({x}, direction)" if x == quantity.arg else x for x in case.tensors)
        lines = ["forward_ad = torch.autograd.forward_ad", "with forward_ad.dual_level():"]
        return "\n".join([*lines, f"    observed = forward_ad.unpack_dual(call({duals})).tangent"])
    lines, again = [f"output = call({names})"], case.variant is Variant.SECOND_BACKWARD
    cotangent = "cotangent" + ".to(output.dtype)" * case.variant.mixed
    if reentrant:
        lines += [f"output.backward({cotangent}, retain_graph=True)", f"{quantity.arg}.grad = None"] * again
        return "\n".join([*lines, f"output.backward({cotangent})", f"observed = {quantity.arg}.grad"])
    pull = f"torch.autograd.grad(output, {quantity.along or quantity.arg}, {cotangent}"
    lines += [f"{pull}, retain_graph=True)"] * again
    if quantity.mode is Mode.GRAD:
        return "\n".join([*lines, f"(observed,) = {pull})"])
    lines.append(f"(gradient,) = {pull}, create_graph=True)")
    return "\n".join([*lines, f"(observed,) = torch.autograd.grad(gradient, {quantity.arg}, direction)"])
