"""What JAX's primitives mean. The recorder gives each result the shape and the kind that JAX gave it."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import numpy as np

from oracle.definitions.graph import compounds as c
from oracle.definitions.graph.node import Kind, Node, computed, constant, detached, join, pointwise, smooth, where
from oracle.spec.dtypes import Array
from oracle.spec.op import parameter_names

#: The primitives that only move elements, and which of their operands hold those. The others are indices.
_MOVES: dict[str, slice] = {
    **dict.fromkeys(("gather", "dynamic_slice", "tile"), slice(1)),
    **dict.fromkeys(("pad", "dynamic_update_slice"), slice(2)),
    "scatter": slice(0, 3, 2),
    "stack": slice(None),
}


def lower(equation: Any, operands: Sequence[Node]) -> list[Node] | None:
    """The results of the `equation` on the `operands`, or None if its primitive is not in the table."""
    name, parameters = equation.primitive.name, equation.params
    if name in _MOVES:
        return [_moved(equation, operands)]
    if name == "scatter-add":
        return [_added(equation, *operands)]
    if (function := _TABLE.get(name)) is None:
        return None
    results = function(*operands, **{key: parameters[key] for key in parameters if key in parameter_names(function)})
    return list(results) if isinstance(results, tuple | list) else [results]


def scan_counts(parameters: Any) -> tuple[int, int]:
    """How many of a scan's operands are constants, and how many are carried, from its `parameters`."""
    if "num_consts" in parameters:
        return parameters["num_consts"], parameters["num_carry"]
    constants, carried, _ = parameters["ft_in"].unpack()
    return len(constants), len(carried)


def _moved(equation: Any, operands: Sequence[Node]) -> Node:
    """JAX itself moves the elements' positions, which shows where each goes. Position 0 is a gather's fill."""
    data = range(len(operands))[_MOVES[equation.primitive.name]]
    indices = [place for place in range(len(operands)) if place not in data]
    parameters = dict(equation.params)
    fill = parameters.get("fill_value")
    parameters |= {"fill_value": 0} if "fill_value" in parameters else {}
    parts = [constant(0 if fill is None else fill).to(operands[0].kind), *(operands[place] for place in data)]
    starts = np.cumsum([part.size for part in parts])
    numbered = {
        place: np.arange(start, start + operands[place].size, dtype=np.int32).reshape(operands[place].shape)
        for place, start in zip(data, starts, strict=False)
    }

    def positions(*given: Array) -> Array:
        arrays = numbered | {place: x.astype(np.int32) for place, x in zip(indices, given, strict=True)}
        return np.asarray(equation.primitive.bind(*(arrays[place] for place in sorted(arrays)), **parameters), np.int64)

    return join(parts).take(computed(positions, [operands[place] for place in indices], equation.outvars[0].aval.shape))


def _added(equation: Any, x: Node, indices: Node, updates: Node) -> Node:
    """Each update goes where the transposed operation reads it from. One that is out of range reads a 0."""

    def positions(index: Array) -> Array:
        def scatter(terms: Any) -> Any:
            numbers, mode = equation.params["dimension_numbers"], equation.params["mode"]
            return jax.lax.scatter_add(np.zeros(x.shape), index, terms, numbers, mode=mode)

        with jax.enable_x64(True):
            (read,) = jax.vjp(scatter, np.zeros(updates.shape))[1](1.0 + np.arange(x.size).reshape(x.shape))
        return (np.asarray(read).astype(np.int64) - 1) % (x.size + 1)

    return c.add_at(x, updates, computed(positions, [indices], updates.shape))


def _broadcast(x: Node, shape: Sequence[int], broadcast_dimensions: Sequence[int]) -> Node:
    sizes = dict(zip(broadcast_dimensions, x.shape, strict=True))
    return x.reshape([sizes.get(axis, 1) for axis in range(len(shape))]).broadcast(shape)


def _concatenate(*parts: Node, dimension: int) -> Node:
    starts = np.cumsum([0, *(part.size for part in parts)])
    positions = [start + np.arange(x.size).reshape(x.shape) for start, x in zip(starts, parts, strict=False)]
    return join(parts).take(np.concatenate(positions, dimension))


def _split(x: Node, sizes: Sequence[int], axis: int) -> list[Node]:
    return [x.take(part) for part in np.split(np.arange(x.size).reshape(x.shape), np.cumsum(sizes)[:-1], axis)]


def _select(which: Node, *cases: Node) -> Node:
    if which.kind is Kind.BOOLEAN:
        return where(which, cases[-1], cases[0])
    result = cases[0]
    for number, case in enumerate(cases[1:], 1):
        result = where(c.equal(which, number), case, result)
    return result


def _dot(a: Node, b: Node, dimension_numbers: Any) -> Node:
    def matrices(x: Node, summed: Sequence[int], batch: Sequence[int]) -> Node:
        free = [axis for axis in range(x.ndim) if axis not in (*summed, *batch)]
        groups = (batch, free, summed)
        rows = x.transpose([axis for group in groups for axis in group])
        return rows.reshape([math.prod(x.shape[axis] for axis in group) for group in groups])

    summed, batch = dimension_numbers
    return c.matmul(matrices(a, summed[0], batch[0]), matrices(b, summed[1], batch[1]).transpose((0, 2, 1)))


def _running(function: Callable[[Node, int], Node]) -> Callable[..., Node]:
    def running(x: Node, axis: int, reverse: bool) -> Node:
        flip = partial(np.flip, axis=axis)
        return function(x.moved(flip), axis).moved(flip) if reverse else function(x, axis)

    return running


def _sort(*operands: Node, dimension: int, is_stable: bool, num_keys: int) -> list[Node]:
    keys, order = c.top(operands[0], operands[0].shape[dimension], dimension, descending=False, stable=is_stable)
    if num_keys == 1:
        return [keys, *(c.take_along(x, order, dimension) for x in operands[1:])]
    # Stable sorts, from the last key to the first, order by all of them.
    for key in reversed(range(num_keys)):
        _, order = c.top(operands[key], keys.shape[dimension], dimension, descending=False, stable=True)
        operands = tuple(c.take_along(x, order, dimension) for x in operands)
    return list(operands)


def _divide(a: Node, b: Node) -> Node:
    return a / b if a.kind is Kind.REAL else c.truncated_divide(a, b)


def _round(x: Node, rounding_method: Any) -> Node:
    if rounding_method == jax.lax.RoundingMethod.TO_NEAREST_EVEN:
        return c.round_to_even(x)
    return c.sign(x) * c.floor(abs(x) + 0.5)


def _reduction(function: Callable[[Node, Sequence[int]], Node]) -> Callable[..., Node]:
    return lambda x, axes: function(x, axes)


_TABLE: dict[str, Callable[..., Any]] = {
    **{name: c.positional(function) for name, function in c.POINTWISE.items()},
    **dict.fromkeys(("convert_element_type", "reduce_precision", "copy", "copy_p", "name", "squeeze"), lambda x: x),
    **dict.fromkeys(("device_put", "optimization_barrier", "sharding_constraint", "pvary"), lambda *xs: xs),
    **dict.fromkeys(("add", "add_any"), lambda a, b: a + b),
    **{name: c.positional(partial(pointwise, name)) for name in ("and", "or", "xor")},
    "not": lambda x: ~x,
    "stop_gradient": detached,
    "sub": lambda a, b: a - b,
    "div": _divide,
    "rem": lambda a, b: a - c.truncated_divide(a, b) * b,
    "integer_pow": lambda x, y: x**y if y >= 0 else 1 / x**-y,
    "cbrt": lambda x: c.sign(x) * abs(x) ** (1 / constant(3)),
    "logistic": c.positional(c.sigmoid),
    "erf_inv": lambda x: smooth("erfinv", x),
    "round": _round,
    "is_finite": lambda x: ~(c.isnan(x) | c.isinf(x)),
    "max": c.positional(c.maximum),
    "min": c.positional(c.minimum),
    "clamp": lambda low, x, high: c.clamp(x, low, high),
    "select_n": _select,
    "iota": lambda shape, dimension: constant(np.indices(shape, sparse=True)[dimension]),
    "broadcast_in_dim": _broadcast,
    "reshape": lambda x, dimensions: x if dimensions is None else x.transpose(dimensions),
    "transpose": lambda x, permutation: x.transpose(permutation),
    "rev": lambda x, dimensions: x.moved(partial(np.flip, axis=dimensions)),
    "slice": lambda x, start_indices, limit_indices, strides: x[
        tuple(map(slice, start_indices, limit_indices, strides or [1] * x.ndim))
    ],
    "concatenate": _concatenate,
    "split": _split,
    "unstack": lambda x, axis: _split(x, [1] * x.shape[axis], axis),
    "reduce_sum": _reduction(Node.sum),
    "reduce_prod": _reduction(c.product),
    "reduce_max": _reduction(c.largest),
    "reduce_min": _reduction(c.smallest),
    "reduce_or": _reduction(c.any_of),
    "reduce_and": _reduction(c.all_of),
    "argmax": lambda x, axes: c.top(x, 1, axes[0], descending=True, stable=True)[1],
    "argmin": lambda x, axes: c.top(x, 1, axes[0], descending=False, stable=True)[1],
    "top_k": lambda x, k, axis=-1: c.top(x, k, axis % x.ndim, descending=True, stable=True),
    "sort": _sort,
    "cumsum": _running(c.cumsum),
    "cumprod": _running(partial(c.scan, Node.__mul__)),
    "cummax": _running(partial(c.scan, c.maximum)),
    "cummin": _running(partial(c.scan, c.minimum)),
    "cumlogsumexp": _running(partial(c.scan, c.logaddexp)),
    "dot_general": _dot,
}
