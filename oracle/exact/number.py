"""High-precision numbers that remember how they were made, and so have derivatives of any order.

A `Real` reads like one mpmath number or a small array of them. It carries a whole batch of points along a hidden
last axis, so that Python's overhead is paid once per batch.
"""

import heapq
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np

from oracle.exact.arithmetic import lift
from oracle.exact.state import Fork, anywhere, current
from oracle.spec.dtypes import Array

Operand: TypeAlias = "Real | float"
#: From the cotangent of a result, and the result, to the cotangent of one of its operands.
Pull: TypeAlias = Callable[["Real", "Real"], "Real"]

_serials = itertools.count()


class Real:
    __array_ufunc__ = None

    def __init__(
        self,
        value: Array,
        links: Sequence[tuple["Real", Pull]] = (),
        *,
        rounds: bool = False,
        linear: Callable[..., Array] | None = None,
        sources: int = 0,
    ) -> None:
        self.value = value
        self.links = links
        #: Whether floating point would round at this step.
        self.rounds = rounds
        #: The step itself, if it only moves or adds elements.
        self.linear = linear
        self.serial = next(_serials)
        #: A bit for each differentiable input that it depends on.
        self.sources = sources
        self.inexact = rounds
        for operand, _ in links:
            self.sources |= operand.sources
            self.inexact |= operand.inexact

    @property
    def shape(self) -> tuple[int, ...]:
        return self.value.shape[:-1]

    def __add__(self, other: Operand) -> "Real":
        other = real(other)
        return Real(self.value + other.value, ((self, _same), (other, _same)), rounds=True)

    def __sub__(self, other: Operand) -> "Real":
        other = real(other)
        return Real(self.value - other.value, ((self, _same), (other, _negated)), rounds=True)

    def __mul__(self, other: Operand) -> "Real":
        by = real(other)
        links = ((self, lambda g, _: g * by), (by, lambda g, _: g * self))
        return Real(self.value * by.value, links, rounds=True)

    def __truediv__(self, other: Operand) -> "Real":
        by = real(other)
        links = ((self, lambda g, _: g / by), (by, lambda g, out: -(g * out) / by))
        divisor = by.value
        if (pole := by.zeros()).any():
            arithmetic = current.get().arithmetic
            divisor = np.where(pole, np.array([1 / arithmetic.huge]), divisor)
        return Real(self.value / divisor, links, rounds=True)

    def __pow__(self, other: Operand) -> "Real":
        if isinstance(other, int) and other >= 0:
            if other < 2:
                return self if other else real(1)
            return self * self ** (other - 1)
        power, run = real(other), current.get()
        if power.value.size == 1 and not power.sources and power.value.item() in (1, 2, 3):
            return self ** int(float(power.value.item()))
        whole, negative = np.asarray(power.value.astype(float) % 1 == 0), np.asarray(self.value < 0)
        if (lost := ~negative & ~self._zeros & ~(self.value > 0) & (power.value >= 0)).any():
            # No precision resolves the base of (1 - σ(1e30))^γ. Its power is settled only where it is negligible.
            base = np.where(lost, run.arithmetic.off_zero(self.value), self.value)
            self = Real(base, ((self, _same),))
        outside = negative & ~whole
        run.undefined |= anywhere(outside)
        infinite = self.zeros() & (power.value < 0)
        value = np.where(outside | infinite, real(1).value, self.value) ** power.value
        links = (
            (self, lambda g, _: g * power * self ** (power - 1)),
            (power, lambda g, out: g * out * self.log()),
        )
        return Real(np.where(infinite, real(np.inf).value, value), links, rounds=True)

    def __neg__(self) -> "Real":
        return Real(-self.value, ((self, _negated),))

    def __pos__(self) -> "Real":
        return self

    def __abs__(self) -> "Real":
        return select(self.sign(0) < 0, -self, self)

    __radd__ = __add__
    __rmul__ = __mul__

    def __rsub__(self, other: Operand) -> "Real":
        return real(other) - self

    def __rtruediv__(self, other: Operand) -> "Real":
        return real(other) / self

    def __rpow__(self, other: Operand) -> "Real":
        return real(other) ** self

    def map(self, name: str, pull: Pull) -> "Real":
        """An elementary function that is smooth everywhere."""
        function = np.frompyfunc(current.get().arithmetic.function(name), 1, 1)
        return Real(function(self.value), ((self, pull),), rounds=True)

    def log(self) -> "Real":
        run = current.get()
        outside, pole = np.asarray(self.value < 0), self.zeros()
        run.undefined |= anywhere(outside)
        inside = Real(np.where(outside | pole, real(1).value, self.value)).map("log", _same).value
        value = np.where(pole, real(-np.inf).value, inside)
        return Real(value, ((self, lambda g, _: g / self),), rounds=True)

    def zeros(self) -> Array:
        """Where it is exactly 0, for the steps that are singular there."""
        if self.sources and self._zeros.any():
            current.get().tied |= anywhere(self._zeros)
        return self._zeros

    @cached_property
    def _zeros(self) -> Array:
        return np.asarray(self.value == real(0).value)

    def sign(self, other: Operand) -> Array:
        """The sign of self - other, noting exact ties and those that rounding could make."""
        other, run = real(other), current.get()
        margin = self.value - other.value
        zero = real(0).value
        sign: Array = np.asarray(margin > zero).astype(int) - (margin < zero)
        if (tied := sign == 0).any():
            run.unsettled |= anywhere(tied & ~run.arithmetic.settled(margin, run.floor))
        if not (self.sources or other.sources):
            return sign
        run.tied |= anywhere(tied)
        if self.inexact or other.inexact:
            gap, error_bound = np.abs(margin.astype(float)), 2 * (self.error_bound + other.error_bound)
            near = (gap < error_bound) & np.isfinite(error_bound) | (gap > 0) & (gap < run.dtype.tiny)
            return run.forced(near, sign)
        return sign

    @cached_property
    def error_bound(self) -> Array:
        """A running bound on the error of computing it in floating point."""
        rounding = current.get().dtype.eps * np.abs(self.value.astype(float))
        total = rounding if self.rounds else np.zeros(self.value.shape)
        if self.inexact and self.linear:
            return total + self.linear(*(operand.error_bound for operand, _ in self.links))
        for operand, pull in self.links:
            if operand.inexact:
                carried = np.abs(pull(real(1), self).value.astype(float)) * operand.error_bound
                total = total + np.where(np.isnan(carried), 0, carried)
        # Back from beyond float64's range, as the root of a vast sum of squares is.
        return np.where(np.isinf(total), 4 * rounding, total)

    def __lt__(self, other: Operand) -> bool:
        return _decide(self.sign(other) < 0)

    def __le__(self, other: Operand) -> bool:
        return _decide(self.sign(other) <= 0)

    def __gt__(self, other: Operand) -> bool:
        return _decide(self.sign(other) > 0)

    def __ge__(self, other: Operand) -> bool:
        return _decide(self.sign(other) >= 0)

    def __eq__(self, other: Any) -> bool:
        return isinstance(other, Real | int | float) and _decide(self.sign(other) == 0)

    def __bool__(self) -> bool:
        return self != 0

    def __float__(self) -> float:
        raise TypeError("a float would lose the precision and the derivative; use mpmath's functions, not math's")

    def __index__(self) -> int:
        raise TypeError("this number is real; annotate an option with `int` to count with it")

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("this argument is one number; declare it as oracle.row() to get a list")
        return self.shape[0]

    def __iter__(self) -> Iterator["Real"]:
        return (self[index] for index in range(len(self)))

    def __getitem__(self, key: Any) -> "Real":
        shape = self.shape
        return _linear(lambda value: value[key], [(self, lambda g, _: _scatter(g, key, shape))])

    def sum(self, axis: int | None = None) -> "Real":
        """Over one core axis, or all of them."""
        axes = range(len(self.shape)) if axis is None else [axis % len(self.shape)]
        key = tuple(None if index in axes else slice(None) for index in range(len(self.shape)))
        links = [(self, lambda g, _: g[key])]
        return _linear(lambda value: value.sum(tuple(axes)), links, rounds=True) if axes else self

    def fitted(self, shape: tuple[int, ...]) -> "Real":
        """Summed over the axes that broadcasting added to `shape`, and spread over those that it lacks."""
        if self.shape == shape:
            return self
        fit = self
        while len(fit.shape) > len(shape):
            fit = fit.sum(0)
        for axis in range(-len(fit.shape), 0):
            if shape[axis] == 1 != fit.shape[axis]:
                fit = fit.sum(axis)[(slice(None),) * (len(fit.shape) + axis) + (None,)]
        return _linear(lambda value: np.broadcast_to(value, shape + value.shape[-1:]), [(fit, _same)])


def real(value: Operand) -> Real:
    if isinstance(value, Real):
        return value
    arithmetic = current.get().arithmetic
    if value in (np.inf, -np.inf):
        return Real(lift(arithmetic, np.array([value])))
    return Real(np.array([arithmetic.number(value)]))


def select(mask: Array, chosen: Operand, otherwise: Operand) -> Real:
    chosen, otherwise = real(chosen), real(otherwise)
    links = ((chosen, lambda g, _: select(mask, g, 0)), (otherwise, lambda g, _: select(mask, 0, g)))
    return Real(np.where(mask, chosen.value, otherwise.value), links)


def stack(items: Iterable[Operand]) -> Real:
    """An array of the items, along a new first axis."""

    def pull(index: int) -> Pull:
        return lambda g, _: g[index]

    links = [(real(item), pull(index)) for index, item in enumerate(items)]
    return _linear(lambda *values: np.stack(np.broadcast_arrays(*values)), links)


def gradient(output: Real, inputs: Sequence[Real], cotangent: Operand = 1) -> list[Real]:
    """The derivative of sum(cotangent * output) by each input. It can be differentiated again."""
    wanted = 0
    for each in inputs:
        wanted |= each.sources
    totals = {output.serial: real(cotangent).fitted(output.shape)}
    waiting = [(-output.serial, output)]
    while waiting:
        _, node = heapq.heappop(waiting)
        for operand, pull in node.links:
            if operand.sources & wanted:
                share = pull(totals[node.serial], node).fitted(operand.shape)
                if operand.serial in totals:
                    totals[operand.serial] += share
                else:
                    totals[operand.serial] = share
                    heapq.heappush(waiting, (-operand.serial, operand))
    return [totals[each.serial] if each.serial in totals else real(0).fitted(each.shape) for each in inputs]


def _same(cotangent: Real, _: Real) -> Real:
    return cotangent


def _negated(cotangent: Real, _: Real) -> Real:
    return -cotangent


def _linear(step: Callable[..., Array], links: Sequence[tuple[Real, Pull]], rounds: bool = False) -> Real:
    return Real(step(*(operand.value for operand, _ in links)), links, rounds=rounds, linear=step)


def _scatter(part: Real, key: Any, shape: tuple[int, ...]) -> Real:
    def step(value: Array) -> Array:
        whole = np.full(shape + value.shape[-1:], real(0).value[0] if value.dtype == object else 0.0)
        if isinstance(key, list):
            np.add.at(whole, key, value)
        else:
            whole[key] = value
        return whole

    return _linear(step, [(part, lambda g, _: g[key])])


def _decide(mask: Array) -> bool:
    if mask.ndim > 1:
        raise TypeError("an `if` needs one number, not a row; loop over the row, or use maximum()")
    if mask.any() and not mask.all():
        raise Fork(mask)
    return bool(mask.all())
