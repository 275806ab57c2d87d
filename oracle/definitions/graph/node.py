"""The steps of a graph. A node reads like a tensor, and each operation on it adds a step."""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, TypeAlias

import numpy as np

from oracle.spec.dtypes import Array
from oracle.spec.op import Shape

Operand: TypeAlias = "Node | float | Array"

_serials = itertools.count()


class Kind(IntEnum):
    """What a tensor holds, in the order of promotion. Casts between floats mean nothing, so there is one real kind."""

    BOOLEAN = 0
    INTEGER = 1
    REAL = 2

    @classmethod
    def of(cls, dtype: Any) -> "Kind":
        """The kind of a NumPy `dtype`."""
        return {"b": cls.BOOLEAN, "i": cls.INTEGER, "u": cls.INTEGER}.get(np.dtype(dtype).kind, cls.REAL)

    @property
    def numpy(self) -> type:
        """The dtype that holds every number of this kind."""
        return (np.bool_, np.int64, np.float64)[self]


@dataclass(frozen=True, eq=False)
class Node:
    """One primitive, applied to earlier nodes."""

    primitive: str
    operands: tuple["Node", ...]
    shape: Shape
    kind: Kind
    parameters: Mapping[str, Any] = field(default_factory=dict)
    #: A node is made after its operands, so this orders them.
    serial: int = field(default_factory=lambda: next(_serials))

    __array_ufunc__ = None

    def __repr__(self) -> str:
        return f"<{self.primitive} {self.shape}>"

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def to(self, kind: Kind) -> "Node":
        """The same tensor as another `kind`. A real becomes an integer by dropping its fraction."""
        if kind is self.kind:
            return self
        if self.primitive == "constant" and self.kind is not Kind.REAL:
            return constant(self.parameters["value"].astype(kind.numpy))
        if kind is Kind.BOOLEAN:
            return compare("ne", self, 0)
        if kind is Kind.REAL:
            return Node("to_real", (self,), self.shape, kind)
        return Node("to_integer", (truncated(self) if self.kind is Kind.REAL else self,), self.shape, kind)

    def reshape(self, shape: Sequence[int]) -> "Node":
        """The same elements in another `shape`."""
        shape = tuple(shape)
        return self if shape == self.shape else Node("reshape", (self,), shape, self.kind, {"shape": shape})

    def broadcast(self, shape: Sequence[int]) -> "Node":
        """Repeated along the axes that it lacks of `shape`."""
        shape = tuple(shape)
        return self if shape == self.shape else Node("broadcast", (self,), shape, self.kind, {"shape": shape})

    def transpose(self, order: Sequence[int]) -> "Node":
        """With its axes in the given `order`."""
        if list(order) == list(range(self.ndim)):
            return self
        return Node("transpose", (self,), tuple(self.shape[axis] for axis in order), self.kind, {"order": tuple(order)})

    def take(self, index: Operand) -> "Node":
        """The elements at the flat positions `index`, in its shape."""
        if isinstance(index, np.ndarray) and np.array_equal(index.ravel(), np.arange(self.size)):
            return self.reshape(index.shape)
        positions = node(index)
        return Node("take", (self, positions), positions.shape, self.kind)

    def moved(self, function: Callable[[Array], Array]) -> "Node":
        """Rearranged by a NumPy `function` that only moves elements."""
        return self.take(np.asarray(function(np.arange(self.size).reshape(self.shape))))

    def __getitem__(self, key: Any) -> "Node":
        return self.moved(lambda positions: positions[key])

    def sum(self, axes: Sequence[int]) -> "Node":
        """The sum over the `axes`, each of which keeps a length of 1."""
        x = self.to(max(self.kind, Kind.INTEGER))
        return Node("sum", (x,), reduced(self.shape, axes), x.kind, {"axes": tuple(axes)}) if axes else x

    def __add__(self, other: Operand) -> "Node":
        return pointwise("add", self, other, least=Kind.INTEGER)

    def __sub__(self, other: Operand) -> "Node":
        return pointwise("sub", self, other, least=Kind.INTEGER)

    def __mul__(self, other: Operand) -> "Node":
        if isinstance(other, int) and other == 1:
            return self
        return pointwise("mul", self, other, least=Kind.INTEGER)

    def __truediv__(self, other: Operand) -> "Node":
        return pointwise("div", self, other, least=Kind.REAL)

    def __pow__(self, other: Operand) -> "Node":
        return pointwise("pow", self, other, least=Kind.INTEGER)

    __radd__ = __add__
    __rmul__ = __mul__

    def __rsub__(self, other: Operand) -> "Node":
        return node(other) - self

    def __rtruediv__(self, other: Operand) -> "Node":
        return node(other) / self

    def __neg__(self) -> "Node":
        return pointwise("neg", self)

    def __abs__(self) -> "Node":
        return pointwise("abs", self)

    def __lt__(self, other: "Node | float") -> "Node":
        return compare("lt", self, other)

    def __le__(self, other: "Node | float") -> "Node":
        return compare("le", self, other)

    def __gt__(self, other: "Node | float") -> "Node":
        return compare("lt", other, self)

    def __ge__(self, other: "Node | float") -> "Node":
        return compare("le", other, self)

    def __and__(self, other: Operand) -> "Node":
        return pointwise("and", self, other)

    def __or__(self, other: Operand) -> "Node":
        return pointwise("or", self, other)

    def __invert__(self) -> "Node":
        return pointwise("invert", self)


def constant(value: Any) -> Node:
    """A node that holds the number or array `value`."""
    array = np.asarray(value)
    kind = Kind.of(array.dtype)
    return Node("constant", (), array.shape, kind, {"value": array.astype(kind.numpy)})


def node(value: Operand) -> Node:
    """The `value` itself if it is a node, and else a constant."""
    return value if isinstance(value, Node) else constant(value)


def unsupported(reason: str, shape: Shape, kind: Kind) -> Node:
    """A result that has no exact meaning, for the `reason`. That is an error only if the output depends on it."""
    return Node("unsupported", (), shape, kind, {"reason": reason})


def promoted(operands: Sequence[Operand], least: Kind = Kind.BOOLEAN) -> list[Node]:
    """The `operands` as nodes of one kind, which is no lower than `least`."""
    nodes = [node(each) for each in operands]
    return [each.to(max(least, *(other.kind for other in nodes))) for each in nodes]


def pointwise(primitive: str, *operands: Operand, least: Kind = Kind.BOOLEAN, **parameters: Any) -> Node:
    """The `primitive` on each element of the broadcast `operands`, which are first promoted to `least` or higher."""
    nodes = promoted(operands, least)
    return Node(primitive, tuple(nodes), np.broadcast_shapes(*(x.shape for x in nodes)), nodes[0].kind, parameters)


def smooth(primitive: str, x: Operand, **parameters: Any) -> Node:
    """A function of reals, such as "exp", on each element of `x`."""
    return pointwise(primitive, x, least=Kind.REAL, **parameters)


def compare(primitive: str, a: Operand, b: Operand) -> Node:
    """The booleans of "lt", "le", "eq" or "ne" between `a` and `b`."""
    result = pointwise(primitive, a, b)
    return Node(primitive, result.operands, result.shape, Kind.BOOLEAN)


def where(mask: Operand, chosen: Operand, otherwise: Operand) -> Node:
    """`chosen` where the `mask` holds, and `otherwise` elsewhere."""
    operands = (node(mask).to(Kind.BOOLEAN), *promoted([chosen, otherwise]))
    return Node("select", operands, np.broadcast_shapes(*(x.shape for x in operands)), operands[1].kind)


def truncated(x: Node) -> Node:
    """`x`, rounded towards 0."""
    return where(x < 0, -smooth("floor", -x), smooth("floor", x))


def detached(x: Node) -> Node:
    """The same numbers as `x`, which no derivative passes through."""
    return pointwise("detach", x) if x.kind is Kind.REAL else x


def join(parts: Sequence[Operand]) -> Node:
    """The elements of all the `parts` in one flat tensor."""
    nodes = promoted(parts)
    return Node("join", tuple(nodes), (sum(x.size for x in nodes),), nodes[0].kind)


def computed(function: Callable[..., Array], operands: Sequence[Node], shape: Shape) -> "Node | Array":
    """The integers of the given `shape` that a `function` makes of integer `operands`: at once, if those are known."""
    if all(each.primitive == "constant" for each in operands):
        return function(*(each.parameters["value"] for each in operands))
    return Node("computed", tuple(operands), shape, Kind.INTEGER, {"function": function})


def reduced(shape: Shape, axes: Sequence[int]) -> Shape:
    """The `shape` with a length of 1 on each of the `axes`."""
    return tuple(1 if axis in axes else size for axis, size in enumerate(shape))
