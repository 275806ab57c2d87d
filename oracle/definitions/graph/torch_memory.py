"""Which node each torch tensor holds, through views and writes in place."""

from dataclasses import dataclass

import numpy as np
import torch

from oracle.definitions.graph.node import Kind, Node, constant, detached, join, pointwise
from oracle.spec.dtypes import Array


def kind_of(tensor: torch.Tensor) -> Kind:
    """What the `tensor` holds."""
    if tensor.is_floating_point() or tensor.is_complex():
        return Kind.REAL
    return Kind.BOOLEAN if tensor.dtype is torch.bool else Kind.INTEGER


def numbers(tensor: torch.Tensor) -> Array:
    """A copy of the `tensor` in float64, int64 or booleans."""
    wide = (torch.bool, torch.int64, torch.float64)[kind_of(tensor)]
    return tensor.detach().to("cpu", wide, copy=True).numpy()


@dataclass(frozen=True)
class _Layout:
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "_Layout":
        return cls(tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()))

    def addresses(self) -> Array:
        steps = np.ix_(*(np.arange(size) * stride for size, stride in zip(self.shape, self.strides, strict=True)))
        return np.asarray(sum(steps, np.int64(self.offset)))


@dataclass(eq=False)
class _Contents:
    """A block of memory as one family of views sees it. A detached view has the same numbers and other derivatives."""

    node: Node
    layout: _Layout
    #: All the families that share the block.
    relatives: list["_Contents"]

    def positions(self, tensor: torch.Tensor) -> Array:
        """Where each element of a view lies in the flattened node."""
        own = self.layout.addresses().ravel()
        table = np.zeros(own.max(initial=0) + 1, np.int64)
        table[own] = np.arange(len(own))
        return np.asarray(table[_Layout.of(tensor).addresses()])


class Memory:
    """The contents of every tensor that a recording has met."""

    def __init__(self) -> None:
        # Holding on to a tensor keeps its address from being used again.
        self._tensors: dict[int, tuple[torch.Tensor, _Contents]] = {}
        self._blocks: dict[int, _Contents] = {}

    def allocate(self, tensor: torch.Tensor, node: Node) -> None:
        """The `tensor` is new, and holds the `node`."""
        contents = _Contents(node, _Layout.of(tensor), [])
        contents.relatives.append(contents)
        self._tensors[tensor._cdata] = tensor, contents
        if node.primitive != "constant":
            self._blocks[tensor.untyped_storage()._cdata] = contents

    def know(self, tensor: torch.Tensor) -> _Contents:
        """The contents of the `tensor`. One that the function did not make or receive is a constant."""
        if tensor._cdata not in self._tensors:
            if block := self._blocks.get(tensor.untyped_storage()._cdata):
                self._tensors[tensor._cdata] = tensor, self._without_gradient(block)
            else:
                self.allocate(tensor, constant(numbers(tensor)))
        return self._tensors[tensor._cdata][1]

    def alias(self, view: torch.Tensor, base: torch.Tensor, *, stops_gradient: bool) -> None:
        """The `view` shares the memory of `base`."""
        contents = self.know(base)
        self._tensors[view._cdata] = view, self._without_gradient(contents) if stops_gradient else contents

    def _without_gradient(self, contents: _Contents) -> _Contents:
        node = contents.node if contents.node.primitive == "constant" else detached(contents.node)
        contents.relatives.append(_Contents(node, contents.layout, contents.relatives))
        return contents.relatives[-1]

    def read(self, tensor: torch.Tensor) -> Node:
        """The node that the `tensor` holds now."""
        contents = self.know(tensor)
        if _Layout.of(tensor) == contents.layout:
            return contents.node
        return contents.node.take(contents.positions(tensor))

    def write(self, tensor: torch.Tensor, node: Node, *, seen_by_autograd: bool) -> None:
        """The `tensor` has been overwritten with the `node`, for all of its views to see."""
        written = self.know(tensor)
        if written.node.size < node.size:
            # An `out=` tensor has been resized.
            self.allocate(tensor, node)
            return
        for contents in written.relatives:
            after = node
            if _Layout.of(tensor) != contents.layout:
                index = np.arange(contents.node.size)
                index[contents.positions(tensor).ravel()] = contents.node.size + np.arange(node.size)
                after = join([contents.node, node]).take(index.reshape(contents.node.shape))
            if node.kind is Kind.REAL and not (contents is written and seen_by_autograd):
                after = pointwise("overwritten", contents.node, after)
            contents.node = after
