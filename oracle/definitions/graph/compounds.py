"""Operations that both frameworks have, written once in primitives. A reduction keeps its axes, with a length of 1."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from oracle.definitions.graph.node import (
    Kind,
    Node,
    Operand,
    compare,
    constant,
    join,
    node,
    pointwise,
    promoted,
    reduced,
    smooth,
    truncated,
    where,
)
from oracle.definitions.graph.primitives import SPECIAL

Axes = Sequence[int]
Combine = Callable[[Node, Node], Node]

exp, log, log1p, sqrt, floor = (partial(smooth, name) for name in ("exp", "log", "log1p", "sqrt", "floor"))
sigmoid, softplus = partial(smooth, "sigmoid"), partial(smooth, "softplus")
maximum, minimum = partial(pointwise, "maximum"), partial(pointwise, "minimum")
equal = partial(compare, "eq")


def pi() -> Node:
    """The constant π."""
    return Node("pi", (), (), Kind.REAL)


def isnan(x: Node) -> Node:
    """Where `x` is undefined."""
    return Node("isnan", (x.to(Kind.REAL),), x.shape, Kind.BOOLEAN)


def isinf(x: Node) -> Node:
    """Where `x` is infinite."""
    return equal(x, math.inf) | equal(x, -math.inf)


def sign(x: Node) -> Node:
    """-1, 0 or 1 for each element of `x`."""
    return (x > 0) - (x < 0)


def clamp(x: Node, low: "Operand | None" = None, high: "Operand | None" = None) -> Node:
    """`x`, held between those of `low` and `high` that are given."""
    x = x if low is None else maximum(x, low)
    return x if high is None else minimum(x, high)


def round_to_even(x: Node) -> Node:
    """The nearest whole number to `x`, and the even one at a tie."""
    up = floor(x + 0.5)
    return where(equal(up, x + 0.5), 2 * floor(up / 2), up)


def floor_divide(a: Operand, b: Operand) -> Node:
    """The quotient of `a` and `b`, rounded down."""
    a, b = promoted([a, b], Kind.INTEGER)
    return floor(a / b) if a.kind is Kind.REAL else pointwise("floor_divide", a, b)


def truncated_divide(a: Operand, b: Operand) -> Node:
    """The quotient of `a` and `b`, rounded towards 0."""
    a, b = promoted([a, b], Kind.INTEGER)
    return truncated(a / b) if a.kind is Kind.REAL else sign(a) * sign(b) * floor_divide(abs(a), abs(b))


def atan2(y: Operand, x: Operand) -> Node:
    """The angle of the point (`x`, `y`)."""
    y, x = promoted([y, x], Kind.REAL)
    # Each half-angle form is smooth on its own side of the y axis.
    length = sqrt(x * x + y * y)
    behind = where(y < 0, -pi(), pi()) - 2 * smooth("atan", y / (length - x))
    return where(x < 0, behind, 2 * smooth("atan", y / (length + x)))


def fold(combine: Combine, x: Node, axes: Axes, empty: float) -> Node:
    """Reduce `x` over the `axes` by combining halves. The result for no elements is `empty`."""
    kept = [axis for axis in range(x.ndim) if axis not in axes]
    shape = reduced(x.shape, axes)
    rows = x.transpose([*axes, *kept]).reshape((math.prod(x.shape[axis] for axis in axes), math.prod(shape)))
    if not rows.shape[0]:
        return constant(empty).broadcast(shape)
    while (count := rows.shape[0]) > 1:
        half = count // 2
        both = combine(rows[:half], rows[half : 2 * half])
        rows = join([both, rows[-1]]).reshape((half + 1, rows.shape[1])) if count % 2 else both
    return rows.reshape(shape)


def scan(combine: Combine, x: Node, axis: int) -> Node:
    """The running reduction of `x` along the `axis`, in a logarithmic number of steps."""
    order = [axis, *(other for other in range(x.ndim) if other != axis)]
    rows, step = x.transpose(order), 1
    while step < rows.shape[0]:
        rows = join([rows[:step], combine(rows[:-step], rows[step:])]).reshape(rows.shape)
        step *= 2
    return rows.transpose(np.argsort(order).tolist())


def largest(x: Node, axes: Axes) -> Node:
    """The maximum of `x` over the `axes`."""
    return fold(maximum, x, axes, -math.inf)


def smallest(x: Node, axes: Axes) -> Node:
    """The minimum of `x` over the `axes`."""
    return fold(minimum, x, axes, math.inf)


def product(x: Node, axes: Axes) -> Node:
    """The product of `x` over the `axes`."""
    return fold(Node.__mul__, x, axes, 1)


def any_of(x: Node, axes: Axes) -> Node:
    """Whether any element of `x` over the `axes` is other than 0."""
    return x.to(Kind.BOOLEAN).sum(axes) > 0


def all_of(x: Node, axes: Axes) -> Node:
    """Whether every element of `x` over the `axes` is other than 0."""
    return ~any_of(~x.to(Kind.BOOLEAN), axes)


def cumsum(x: Node, axis: int) -> Node:
    """The running sum of `x` along the `axis`."""
    x = x.to(max(x.kind, Kind.INTEGER))
    return Node("cumsum", (x,), x.shape, x.kind, {"axis": axis})


def mean(x: Node, axes: Axes) -> Node:
    """The mean of `x` over the `axes`."""
    return x.sum(axes) / math.prod(x.shape[axis] for axis in axes)


def variance(x: Node, axes: Axes, correction: float = 0) -> Node:
    """The sum of the squared deviations of `x` over the `axes`, divided by their number less the `correction`."""
    return ((x - mean(x, axes)) ** 2).sum(axes) / max(math.prod(x.shape[axis] for axis in axes) - correction, 0)


def norm(x: Node, order: float, axes: Axes) -> Node:
    """The vector norm of `x` of the given `order` over the `axes`."""
    if order == 2:
        return sqrt((x * x).sum(axes))
    if math.isinf(order):
        return (largest if order > 0 else smallest)(abs(x), axes)
    return (abs(x) ** order).sum(axes) ** (1 / constant(order)) if order else x.to(Kind.BOOLEAN).sum(axes)


def _peak(x: Node, axes: Axes) -> Node:
    return Node("peak", (x.to(Kind.REAL),), reduced(x.shape, axes), Kind.REAL, {"axes": tuple(axes)})


def logsumexp(x: Node, axes: Axes) -> Node:
    """log Σ exp(`x`) over the `axes`. The shift by the peak changes nothing but what float64 can hold."""
    peak = _peak(x, axes)
    return log(exp(x - peak).sum(axes)) + peak


def log_softmax(x: Node, axes: Axes) -> Node:
    """`x` less its `logsumexp` over the `axes`."""
    shifted = x - _peak(x, axes)
    return shifted - log(exp(shifted).sum(axes))


def softmax(x: Node, axes: Axes) -> Node:
    """exp(`x`) over its sum along the `axes`."""
    weights = exp(x - _peak(x, axes))
    return weights / weights.sum(axes)


def logaddexp(a: Operand, b: Operand) -> Node:
    """log(exp(`a`) + exp(`b`))"""
    a, b = promoted([a, b], Kind.REAL)
    shape = np.broadcast_shapes(a.shape, b.shape)
    return logsumexp(join([a.broadcast(shape), b.broadcast(shape)]).reshape((2, *shape)), [0]).reshape(shape)


def matmul(a: Node, b: Node) -> Node:
    """The product of the matrices in the last two axes of `a` and `b`, whose other axes broadcast."""
    batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    a, b = (x.broadcast(batch + x.shape[-2:]) for x in promoted([a, b], Kind.INTEGER))
    return Node("matmul", (a, b), (*batch, a.shape[-2], b.shape[-1]), a.kind)


def add_at(x: Node, updates: Node, index: Operand) -> Node:
    """`x` plus each of the `updates` at its flat position in `index`. The position `x.size` drops an update."""
    positions = node(index)
    terms = updates.to(max(updates.kind, Kind.INTEGER)).broadcast(positions.shape)
    sums = Node("add_at", (terms, positions), (x.size + 1,), terms.kind, {"size": x.size + 1})
    return x + sums[:-1].reshape(x.shape)


def argsort(x: Node, axis: int, *, descending: bool, decisive: int, stable: bool) -> Node:
    """The order of `x` along the `axis`. Ties matter in its `decisive` first places, unless it is `stable`."""
    order = [*(other for other in range(x.ndim) if other != axis), axis]
    rows = x.transpose(order)
    parameters = {"descending": descending, "decisive": decisive, "stable": stable}
    return Node("argsort", (rows,), rows.shape, Kind.INTEGER, parameters).transpose(np.argsort(order).tolist())


def take_along(x: Node, index: Node, axis: int) -> Node:
    """The elements of `x` at `index` along the `axis`."""
    starts = np.arange(x.size).reshape(x.shape).take([0], axis)
    return x.take(index * math.prod(x.shape[axis + 1 :]) + starts)


def top(x: Node, count: int, axis: int, *, descending: bool, stable: bool) -> tuple[Node, Node]:
    """The first `count` elements of `x`, sorted along the `axis`, and their indices."""
    first = (*(slice(None),) * axis, slice(count))
    # Whichever of two equal elements comes first, the sorted values are the same.
    loose, strict = (argsort(x, axis, descending=descending, decisive=n, stable=stable)[first] for n in (0, count))
    return take_along(x, loose, axis), strict


def positional(function: Callable[..., Any]) -> Callable[..., Any]:
    """The `function` without the names of its parameters, so that a recorder passes it no keywords."""
    return lambda *operands: function(*operands)


#: Pointwise operations under the names that torch and JAX share.
POINTWISE: dict[str, Callable[..., Any]] = {
    **{name: partial(smooth, name) for name in (*SPECIAL, "exp", "expm1", "log", "log1p", "sqrt", "tanh")},
    **{name: partial(smooth, name) for name in ("erf", "erfc", "lgamma")},
    **{name: partial(compare, name) for name in ("lt", "le", "eq", "ne")},
    "gt": lambda a, b: compare("lt", b, a),
    "ge": lambda a, b: compare("le", b, a),
    "abs": abs,
    "neg": Node.__neg__,
    "sign": sign,
    "mul": lambda a, b: node(a) * b,
    "pow": lambda a, b: node(a) ** b,
    "square": lambda x: x * x,
    "rsqrt": lambda x: 1 / sqrt(x),
    "exp2": lambda x: constant(2.0) ** x,
    "floor": floor,
    "ceil": lambda x: -floor(-x),
    "tan": lambda x: smooth("sin", x) / smooth("cos", x),
    "sinh": lambda x: (smooth("expm1", x) - smooth("expm1", -x)) / 2,
    "cosh": lambda x: (exp(x) + exp(-x)) / 2,
    "atan2": atan2,
    "digamma": partial(smooth, "polygamma", order=0),
}
