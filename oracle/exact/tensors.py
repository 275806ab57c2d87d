"""Steps that rearrange or add up the elements of whole tensors.

A tensor is a `Real`, or an array of integers or booleans. Either has the points along a hidden last axis, whose
length is 1 where all points agree.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from oracle.exact.number import Pull, Real, linear, real
from oracle.exact.state import current
from oracle.spec.dtypes import Array
from oracle.spec.op import Shape

Value: TypeAlias = Any


def shape_of(x: Value) -> Shape:
    """The shape of the tensor `x`, without the axis of the points."""
    return x.shape if isinstance(x, Real) else tuple(x.shape[:-1])


def _applied(step: Callable[[Array], Array], x: Value, pull: Callable[[Real], Real], *, adds: bool = False) -> Value:
    return linear(step, [(x, lambda g, _: pull(g))], rounds=adds) if isinstance(x, Real) else step(x)


def reshape(x: Value, shape: Shape) -> Value:
    """The elements of `x` in another `shape`."""
    before = shape_of(x)
    if before == shape:
        return x
    return _applied(lambda value: value.reshape(*shape, value.shape[-1]), x, lambda g: reshape(g, before))


def broadcast(x: Value, shape: Shape) -> Value:
    """`x`, repeated along the axes that it lacks of `shape`."""
    return x.fitted(shape) if isinstance(x, Real) else np.broadcast_to(x, (*shape, x.shape[-1]))


def transpose(x: Value, order: Sequence[int]) -> Value:
    """`x` with its axes in the given `order`."""
    return _applied(lambda value: value.transpose(*order, -1), x, lambda g: transpose(g, np.argsort(order).tolist()))


def join(*parts: Value) -> Value:
    """The elements of all the `parts` in one flat tensor."""
    flat = [reshape(part, (math.prod(shape_of(part)),)) for part in parts]
    ends = np.cumsum([shape_of(part)[0] for part in flat])

    def step(*values: Array) -> Array:
        points = max(value.shape[-1] for value in values)
        return np.concatenate([np.broadcast_to(value, (len(value), points)) for value in values])

    def pull(index: int) -> Pull:
        return lambda g, _: g[ends[index] - len(flat[index]) : ends[index]]

    if not isinstance(flat[0], Real):
        return step(*flat)
    return linear(step, [(part, pull(index)) for index, part in enumerate(flat)])


def take(x: Value, index: Array) -> Value:
    """The elements of the flattened `x` at the integer tensor `index`, in the shape of `index`."""
    size = math.prod(shape_of(x))

    def step(value: Array) -> Array:
        if index.shape[-1] == 1:
            return value.take(index[..., 0], axis=0)
        return np.asarray(value[index, np.arange(value.shape[-1])])

    return _applied(step, reshape(x, (size,)), lambda g: add_at(g, index, size))


def add_at(x: Value, index: Array, size: int) -> Value:
    """A flat tensor of `size` zeros, to which each element of `x` is added at its place in `index`."""

    def step(value: Array) -> Array:
        points = max(value.shape[-1], index.shape[-1])
        places, terms = np.broadcast_arrays(index * points + np.arange(points), value)
        whole = np.full(size * points, real(0).value[0] if value.dtype == object else 0, value.dtype)
        np.add.at(whole, places.ravel(), terms.ravel())
        return whole.reshape(size, points)

    return _applied(step, x, lambda g: take(g, index), adds=True)


def total(x: Value, axes: Shape) -> Value:
    """The sum of `x` over the `axes`, each of which keeps a length of 1."""

    def step(value: Array) -> Array:
        return np.asarray(value.sum(axes, keepdims=True, initial=real(0).value[0] if value.dtype == object else 0))

    return _applied(step, x, lambda g: g, adds=True)


def cumulative_sum(x: Value, axis: int, reverse: bool = False) -> Value:
    """The running sum of `x` along the `axis`, from its end if `reverse`."""

    def step(value: Array) -> Array:
        return np.flip(np.flip(value, axis).cumsum(axis), axis) if reverse else value.cumsum(axis)

    return _applied(step, x, lambda g: cumulative_sum(g, axis, not reverse), adds=True)


def matmul(a: Value, b: Value) -> Value:
    """The product of the matrices in the last two axes of `a` and `b`, whose other axes are alike."""
    (*batch, rows, inner), columns = shape_of(a), shape_of(b)[-1]
    if current.get().arithmetic.exact or not isinstance(a, Real):
        terms = reshape(a, (*batch, rows, inner, 1)) * reshape(b, (*batch, 1, inner, columns))
        return reshape(total(terms, (len(batch) + 1,)), (*batch, rows, columns))
    swap = (*range(len(batch)), len(batch) + 1, len(batch))
    links: list[tuple[Real, Pull]] = [
        (a, lambda g, _: matmul(g, transpose(b, swap))),
        (b, lambda g, _: matmul(transpose(a, swap), g)),
    ]
    product = np.moveaxis(np.moveaxis(a.value, -1, 0) @ np.moveaxis(b.value, -1, 0), 0, -1)
    product = current.get().dtype.round(product) if current.get().storing else product
    # Float64 keeps no error bounds, so this step only carries marks: each reaches its whole row or column.
    return Real(product, links, rounds=True, linear=lambda x, y: x.sum(-2, keepdims=True) + y.sum(-3, keepdims=True))
