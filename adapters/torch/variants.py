"""Other ways to lay out a torch tensor and to make a call. Snippets quote these, so each stands alone."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from oracle.adapters.framework import Call


def strided(x: Tensor) -> Tensor:
    """Every second element of a larger buffer."""
    return torch.stack([x, torch.full_like(x, 7)], dim=-1)[..., 0]


def transposed(x: Tensor) -> Tensor:
    """Dense, with its axes in reverse order in memory."""
    order = list(range(x.ndim))[::-1]
    return x.permute(order).contiguous().permute(order)


def channels_last(x: Tensor) -> Tensor:
    """As convolutions leave their images."""
    return x.contiguous(memory_format=torch.channels_last) if x.ndim == 4 else x


def with_offset(x: Tensor) -> Tensor:
    """Contiguous, but neither at the start of its storage nor aligned."""
    return torch.cat([x.new_full((3,), 7), x.flatten()])[3:].view(x.shape)


def expanded(x: Tensor) -> Tensor:
    """With stride 0 along each axis that it is constant on."""
    small = x
    for axis in range(x.ndim):
        if x.numel() and (x == x.narrow(axis, 0, 1)).all():
            small = small.narrow(axis, 0, 1)
    return small.clone().expand(x.shape)


def vmapped(call: Call) -> Call:
    """The second of two calls under vmap."""

    def mapped(first: Tensor, *others: Tensor) -> Any:
        return torch.vmap(lambda x: call(x, *others))(torch.stack([first.detach() / 2, first]))[1]

    return mapped


def among_others(call: Call) -> Call:
    """Between two calls on other numbers, the first of which uses the same tensors."""

    def reordered(x: Tensor) -> Tensor:
        return x.detach().flip(list(range(x.ndim))) if x.is_floating_point() else x.clone()

    def surrounded(*tensors: Tensor) -> Any:
        reused = [reordered(x) for x in tensors]
        call(*reused)
        result = call(*(buffer.detach_().copy_(x) for buffer, x in zip(reused, tensors, strict=True)))
        call(*(reordered(x).requires_grad_(x.requires_grad).clone() for x in tensors))
        return result

    return surrounded


def into_out(call: Call, shape: Any) -> Call:
    """What the call leaves in its `out` tensor."""

    def filled(*tensors: Tensor) -> Tensor:
        out = tensors[0].new_full(shape, torch.nan)
        call(*tensors, out=out)
        return out

    return filled


def in_place(call: Call) -> Call:
    """What the call leaves in a copy of its first tensor."""

    def overwritten(first: Tensor, *others: Tensor) -> Tensor:
        copy = first.clone()
        call(copy, *others, inplace=True)
        return copy

    return overwritten


def on_copies(call: Call) -> Call:
    """For a function that may write into its tensors. The copies keep their strides, unless elements overlap."""

    def copy(x: Tensor) -> Tensor:
        return x.clone() if x.is_contiguous() or 0 in x.stride() else x.new_empty_strided(x.shape, x.stride()).copy_(x)

    return lambda *tensors: call(*map(copy, tensors))


@contextlib.contextmanager
def guard_values() -> Iterator[None]:
    """Surround each new tensor with NaN, fill the uninitialised ones with it, and raise if a kernel writes outside."""
    from torch.utils._python_dispatch import TorchDispatchMode

    margin, buffers = 1 << 16, list[torch.Tensor]()

    class Guarding(TorchDispatchMode):
        def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            x, name = op(*args, **kwargs or {}), op.overloadpacket.__name__.removeprefix("new_")
            is_new = name.startswith(("empty", "zeros", "clone")) and x.layout is torch.strided and not x.is_meta
            if not is_new or not (size := x.untyped_storage().nbytes()):
                return x
            # Bytes of 255 are NaN in every float, and -1 in every integer.
            buffers.append(torch.full((size + 2 * margin,), 255, dtype=torch.uint8, device=x.device))
            inner = x.new_empty(0).set_(buffers[-1].untyped_storage()[margin:-margin], 0, x.shape, x.stride())
            return inner if name.startswith("empty") else inner.copy_(x)

    with Guarding():
        yield
    if any(min(each[:margin].min().item(), each[-margin:].min().item()) != 255 for each in buffers):
        raise IndexError("a kernel wrote outside its tensor")
