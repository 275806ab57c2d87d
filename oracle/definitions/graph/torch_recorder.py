"""Record the ATen operations of a torch function as it runs."""

import contextlib
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes, _get_current_dispatch_mode_stack

from oracle.definitions.graph import aten, aten_moves
from oracle.definitions.graph.graph import Graph, Step, Unsupported, ancestors, refusal
from oracle.definitions.graph.node import Kind, Node, detached, node, unsupported
from oracle.definitions.graph.source import enter, innermost, stack
from oracle.definitions.graph.torch_memory import Memory, kind_of, numbers
from oracle.spec.dtypes import Array, DType

#: The methods that hand a tensor's memory to code that no mode can see.
_ESCAPES = ("tolist", "numpy", "__dlpack__", "data_ptr")


def record(graph: Graph, function: Callable[..., Any], arrays: Sequence[Array], dtype: DType) -> None:
    """Fill the `graph` with the steps of the `function` on the `arrays`, whose reals are cast to the `dtype`."""
    recorder = _Recorder(graph)
    with torch.inference_mode(False), torch.enable_grad(), torch.random.fork_rng([]), _uncompiled():
        tensors = [torch.tensor(x, dtype=getattr(torch, dtype) if x.dtype.kind == "f" else None) for x in arrays]
        for array, tensor in zip(arrays, tensors, strict=True):
            recorder.memory.allocate(tensor, graph.add_input(array))
        with _watching_escapes(recorder), recorder:
            result = enter(function, *tensors)
    if not isinstance(result, torch.Tensor):
        raise TypeError(f"it returned {type(result).__name__}, not a torch tensor")
    graph.output = recorder.memory.read(result)


def _uncompiled() -> contextlib.AbstractContextManager[Any]:
    return torch.compiler.set_stance("force_eager") if "torch._dynamo" in sys.modules else contextlib.nullcontext()


def _in_custom_forward() -> bool:
    """Only `autograd.Function.forward` switches off both modes of autograd. Its backward is no part of the meaning."""
    return not (torch.is_grad_enabled() or torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


class _Recorder(TorchDispatchMode):
    def __init__(self, graph: Graph) -> None:
        super().__init__()
        self.graph, self.memory = graph, Memory()
        #: The names of the operations whose decompositions are under way.
        self._decomposing: list[str] = []

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        # Nothing is compiled here, and the guard against it would import the compiler, which takes seconds.
        return False

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, op.overloadpacket.__name__
        if name == "_local_scalar_dense":
            return self.read_out(args[0]).item()
        if op.namespace == "prims":
            with self:
                return op.impl_aten(*args, **kwargs)
        if torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), "CompositeImplicitAutograd"):
            # Autograd takes these apart, but a decomposition runs below it.
            with self:
                return op.decompose(*args, **kwargs)
        if op.is_view or torch.Tag.inplace_view in op.tags or name == "_unsafe_view":
            return self._view(op, args, kwargs)
        if aten_moves.shapes_depend_on_values(op, args):
            args = pytree.tree_map_only(torch.Tensor, self._decided, args)
        written = [each.name for each in op._schema.arguments if each.alias_info and each.alias_info.is_write]
        inputs = {key: value for key, value in kwargs.items() if key not in written}
        operands = tuple(self.memory.read(x) for x in pytree.tree_leaves((args, inputs)) if isinstance(x, torch.Tensor))
        # The meaning comes first, as an operation in place destroys the operands that a decomposition needs.
        meaning = self._meaning(op, args, inputs)
        results = op(*args, **kwargs)
        tensors = [x for x in pytree.tree_leaves(results) if isinstance(x, torch.Tensor)]
        if not tensors and results is not None and operands:
            return self.graph.ask(meaning[0]).item() if isinstance(meaning, list) else self._refuse(meaning)
        for index, tensor in enumerate(tensors):
            self._keep(op, tensor, self._fitted(meaning, index, tensor), operands, in_place=bool(written))
        return results

    def _view(self, op: Any, args: Any, kwargs: Any) -> Any:
        self.memory.know(base := args[0])
        results = op(*args, **kwargs)
        stops = op.overloadpacket.__name__ in ("detach", "detach_") and not _in_custom_forward()
        for view in pytree.tree_leaves(results):
            if view.dtype != base.dtype:
                reason = refusal("a view of the bits", innermost(stack()))
                self.memory.allocate(view, unsupported(reason, tuple(view.shape), kind_of(view)))
            else:
                self.memory.alias(view, base, stops_gradient=stops or self._without_gradient())
        return results

    def _without_gradient(self) -> bool:
        return not (torch.is_grad_enabled() or _in_custom_forward())

    def _meaning(self, op: Any, args: Any, kwargs: Any) -> list[Node] | str:
        """The nodes of the operation's results, or why it has none."""
        name = op.overloadpacket.__name__
        name = name if name.endswith("__") else name.removesuffix("_")
        if op.namespace == "aten":
            given = pytree.tree_map_only(torch.Tensor, self.memory.read, aten.bound(op, args, kwargs))
            functional = getattr(torch.ops.aten, name, op)
            with contextlib.suppress(NotImplementedError):
                found = aten_moves.lower(name, op, functional, given, args, kwargs) or aten.lower(name, op, given)
                if found is not None:
                    return [node(each) for each in found]
        outermost = self._decomposing[0] if self._decomposing else str(op.overloadpacket)
        if torch.Tag.nondeterministic_seeded in op.tags:
            return refusal(outermost, innermost(stack()), "is random, and so has no exact value")
        if not any(kind_of(x) is Kind.REAL for x in pytree.tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)):
            return self._of_integers(op, args, kwargs)
        return self._decomposed(op, name, args, kwargs) or refusal(outermost, innermost(stack()))

    def _of_integers(self, op: Any, args: Any, kwargs: Any) -> list[Node]:
        """torch computes on integers without error, so its own result holds wherever they are the same."""
        args, kwargs = pytree.tree_map_only(torch.Tensor, lambda x: self.read_out(x).clone(), (args, kwargs))
        results = pytree.tree_leaves(op(*args, **kwargs))
        return [node(numbers(x) if isinstance(x, torch.Tensor) else x) for x in results if x is not None]

    def _decomposed(self, op: Any, name: str, args: Any, kwargs: Any) -> list[Node] | None:
        from torch._decomp import decomposition_table

        functional = getattr(getattr(torch.ops.aten, name, None), op._overloadname, op)
        if (
            op.namespace != "aten"
            or functional not in decomposition_table
            or str(op.overloadpacket) in self._decomposing
        ):
            return None
        self._decomposing.append(str(op.overloadpacket))
        try:
            with self:
                results = decomposition_table[functional](*args, **kwargs)
        finally:
            self._decomposing.pop()
        if results is NotImplemented:
            return None
        return [self.memory.read(x) for x in pytree.tree_leaves(results) if isinstance(x, torch.Tensor)]

    def _fitted(self, meaning: list[Node] | str, index: int, tensor: torch.Tensor) -> Node:
        """The node for a result, in the shape and the kind that torch gave that."""
        shape, kind = tuple(tensor.shape), kind_of(tensor)
        if isinstance(meaning, str) or index >= len(meaning) or tensor.is_complex():
            reason = meaning if isinstance(meaning, str) else refusal("this result", innermost(stack()))
            return unsupported(reason, shape, kind)
        result = meaning[index].to(kind)
        if result.size == tensor.numel():
            return result.reshape(shape)
        return result.broadcast(shape) if result.ndim <= len(shape) else unsupported("", shape, kind)

    def _keep(self, op: Any, tensor: torch.Tensor, result: Node, operands: tuple[Node, ...], in_place: bool) -> None:
        self.graph.has_no_grad |= self._without_gradient() and result.kind is Kind.REAL
        if in_place:
            self.memory.write(tensor, result, seen_by_autograd=not self._without_gradient())
        else:
            result = detached(result) if self._without_gradient() and operands else result
            self.memory.allocate(tensor, result)
        if not self._decomposing:
            observed = numbers(tensor) if self.graph.observes else None
            dtype, name = str(tensor.dtype).removeprefix("torch."), op.overloadpacket.__name__.strip("_")
            self.graph.steps.append(
                Step(name, innermost(stack()), operands, result, dtype, observed, _in_custom_forward())
            )

    def read_out(self, tensor: torch.Tensor) -> torch.Tensor:
        """The tensor's value for Python to decide by, which the graph then guards."""
        answer = self.graph.ask(self.memory.read(tensor), numbers(tensor))
        return torch.tensor(answer, dtype=torch.float64 if tensor.is_floating_point() else tensor.dtype)

    def _decided(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor if tensor.is_floating_point() else self.read_out(tensor)

    def _refuse(self, reason: str) -> None:
        raise Unsupported(reason)


@contextlib.contextmanager
def _watching_escapes(recorder: _Recorder) -> Iterator[None]:
    """Watch the ways out of torch that bypass its dispatcher.

    A `TorchFunctionMode` would see them too, but under one `F.l1_loss` drops its weight.
    """

    def watched(name: str) -> Callable[..., Any]:
        method = getattr(torch.Tensor, name)

        def escape(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
            if recorder not in _get_current_dispatch_mode_stack():
                return method(tensor, *args, **kwargs)
            with _disable_current_modes():
                if name == "tolist" or (name == "numpy" and not tensor.is_floating_point()):
                    return method(recorder.read_out(tensor), *args, **kwargs)
                if any(each.primitive == "input" for each in ancestors([recorder.memory.read(tensor)])):
                    why = "takes the tensor out of torch, as for NumPy or a raw kernel"
                    raise Unsupported(refusal(f"Tensor.{name}", innermost(stack()), why))
                return method(tensor, *args, **kwargs)

        return escape

    methods: dict[str, Any] = {name: watched(name) for name in _ESCAPES}
    with mock.patch.multiple(torch.Tensor, **methods):
        yield
