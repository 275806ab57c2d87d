"""Find the line of torch code whose rounding to 16 bits is the fault, by keeping its results in float32.

It needs no graph of the function, so it reaches into loops and custom backward passes.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

from oracle.definitions.graph.source import Source, in_measurement, stack

_NARROW = (torch.float16, torch.bfloat16)
#: So many lines are tried, from the last one back.
_MOST_LINES = 24


class Widening(TorchDispatchMode):
    """Notes each line that makes a 16-bit tensor. Those of the line at the `place` are made in float32 instead."""

    def __init__(self, place: str = "") -> None:
        super().__init__()
        self._place = place
        #: By place, in the order in which they first ran, with the dtype that they make.
        self.lines: dict[str, tuple[Source, str]] = {}

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        # The guard against compiling this mode would import the compiler, which takes seconds.
        return False

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        dtypes = {getattr(each, "dtype", each) for each in tree_leaves((args, kwargs)) if _has_dtype(each)}
        if op.is_view or dtypes.isdisjoint(_NARROW):
            return op(*args, **kwargs)
        if op._schema.is_mutable:
            # A widened tensor may now be written into a 16-bit one, or the other way round.
            if self._place and op in _SAME_DTYPE:
                args = tree_map(lambda x: x.to(args[0].dtype) if _is_real(x) else x, args)
            return op(*args, **kwargs)
        source = in_measurement(stack())
        is_mixed = torch.float32 in dtypes and "dtype" not in kwargs
        if self._place and (is_mixed or (source and source.place == self._place)):
            return op(*tree_map(_widened, args), **tree_map(_widened, kwargs))
        result = op(*args, **kwargs)
        if source and (made := [x.dtype for x in tree_leaves(result) if _is_real(x) and x.dtype in _NARROW]):
            self.lines.setdefault(source.place, (source, str(made[0]).removeprefix("torch.")))
        return result


_aten = torch.ops.aten
#: The writing ops that refuse tensors of two dtypes.
_SAME_DTYPE = {
    *(_aten.addmm_.default, _aten.index_add_.default, _aten.index_put_.default, _aten._index_put_impl_.default),
    *(_aten.scatter_.src, _aten.scatter_add_.default),
}


def _has_dtype(value: Any) -> bool:
    return isinstance(value, torch.Tensor | torch.dtype)


def _is_real(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.is_floating_point()


def _widened(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.float() if value.dtype in _NARROW else value
    return torch.float32 if isinstance(value, torch.dtype) and value in _NARROW else value


def narrow_line(is_sound: Callable[[Widening], bool]) -> tuple[Source, str] | None:
    """The last line whose widening alone makes the function sound, with the dtype that it rounds to.

    `is_sound` calls the function under a mode. Widening an earlier line may do as well, since float32 spreads from it.
    """
    if is_sound(noting := Widening()):
        return None
    places = list(noting.lines)[::-1][:_MOST_LINES]
    return next((noting.lines[place] for place in places if is_sound(Widening(place))), None)
