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

from oracle.exact import marks as marking
from oracle.exact.arithmetic import lift
from oracle.exact.marks import INDETERMINATE, INFINITE, OPPOSED, OUTSIDE, marked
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
        marks: Array | None = None,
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
        singular = marks is not None
        for operand, _ in links:
            self.sources |= operand.sources
            self.inexact |= operand.inexact
            singular |= operand.marks is not None
        #: Which elements are infinite or undefined. None if all are ordinary numbers.
        self.marks: Array | None = self._with_inherited(marks) if singular and current.get().marking else None

    def _with_inherited(self, own: Array | None) -> Array | None:
        inherited = [operand.marks for operand, _ in self.links]
        if self.linear:
            inherited = [marking.moved(self.linear, [operand.value for operand, _ in self.links], inherited)]
        return marking.fitted(marking.union([own, *inherited]), self.value)

    def has(self, mark: int) -> Array:
        """Which elements have the `mark`."""
        return np.zeros(1, bool) if self.marks is None else np.asarray(self.marks & mark > 0)

    def _opposed(self, other: "Real", sign: int) -> Array | None:
        """The marks of self + sign * other where both are infinite."""
        if self.marks is None or other.marks is None:
            return None
        apart = np.sign(self.value.astype(float)) * np.sign(other.value.astype(float)) == -sign
        return marked((self.has(INFINITE) & other.has(INFINITE) & apart, OPPOSED))

    @property
    def shape(self) -> tuple[int, ...]:
        return self.value.shape[:-1]

    def __add__(self, other: Operand) -> "Real":
        other = real(other)
        links = ((self, _same), (other, _same))
        return Real(self.value + other.value, links, rounds=True, marks=self._opposed(other, 1))

    def __sub__(self, other: Operand) -> "Real":
        other = real(other)
        links = ((self, _same), (other, _negated))
        return Real(self.value - other.value, links, rounds=True, marks=self._opposed(other, -1))

    def __mul__(self, other: Operand) -> "Real":
        by = real(other)
        links = ((self, lambda g, _: g * by), (by, lambda g, _: g * self))
        product = Real(self.value * by.value, links, rounds=True)
        if product.marks is not None and product.has(OPPOSED).any():
            vanishes = (self._zeros & ~self.has(OPPOSED)) | (by._zeros & ~by.has(OPPOSED))
            product.marks = np.where(vanishes, product.marks & ~OPPOSED, product.marks)
        return product

    def __truediv__(self, other: Operand) -> "Real":
        by = real(other)
        links = ((self, lambda g, _: g / by), (by, lambda g, out: -(g * out) / by))
        divisor, marks = by.value, None
        if (pole := by.zeros()).any() or by.marks is not None:
            divisor = np.where(pole, np.array([1 / current.get().arithmetic.huge]), divisor)
            indeterminate = (pole & self._zeros) | (self.has(INFINITE) & by.has(INFINITE))
            marks = marked((pole, INFINITE), (indeterminate, INDETERMINATE))
        return Real(self.value / divisor, links, rounds=True, marks=marks)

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
        infinite = self.zeros() & (power.value < 0)
        value = np.where(outside | infinite, real(1).value, self.value) ** power.value
        links = (
            (self, lambda g, _: g * power * self ** (power - 1)),
            (power, lambda g, out: g * out * self.log()),
        )
        marks = marked((outside, OUTSIDE), (infinite, INFINITE))
        return Real(np.where(infinite, real(np.inf).value, value), links, rounds=True, marks=marks)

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
        arithmetic = current.get().arithmetic
        return Real(arithmetic.apply(arithmetic.function(name), self.value), ((self, pull),), rounds=True)

    def log(self) -> "Real":
        outside, pole = np.asarray(self.value < 0), self.zeros()
        inside = Real(np.where(outside | pole, real(1).value, self.value)).map("log", _same).value
        value = np.where(pole, real(-np.inf).value, np.where(self.has(INFINITE), real(np.inf).value, inside))
        marks = marked((outside, OUTSIDE), (pole, INFINITE))
        return Real(value, ((self, lambda g, _: g / self),), rounds=True, marks=marks)

    def zeros(self) -> Array:
        """Where it is exactly 0, for the steps that are singular there."""
        if self.sources and self._zeros.any():
            current.get().tied |= anywhere(self._zeros)
        return self._zeros

    @cached_property
    def _zeros(self) -> Array:
        return np.asarray(self.value == real(0).value)

    def sign(self, other: Operand) -> Array:
        """As `compare`, for a decision about the whole point, which is undefined if either number is."""
        other = real(other)
        current.get().depends_on(self.marks)
        current.get().depends_on(other.marks)
        return self.compare(other)

    def compare(self, other: Operand) -> Array:
        """The sign of self - other, noting exact ties and those that rounding could make."""
        other, run = real(other), current.get()
        margin = self.value - other.value
        zero = real(0).value
        sign: Array = np.asarray(margin > zero).astype(int) - (margin < zero)
        if (tied := sign == 0).any():
            run.unsettled |= anywhere(tied & ~run.arithmetic.settled(margin, run.floor))
        if self.sources or other.sources:
            run.tied |= anywhere(tied)
        if run.arithmetic.exact and (self.inexact or other.inexact):
            gap, error_bound = np.abs(margin.astype(float)), 2 * (self.error_bound + other.error_bound)
            # A gap may be too small even for float64, as that between two probabilities that underflow is.
            is_apart = sign != 0 if run.as_written else gap > 0
            near = (gap < error_bound) & np.isfinite(error_bound) | is_apart & (gap < run.dtype.tiny)
            return run.forced(near, sign)
        return sign

    @cached_property
    def error_bound(self) -> Array:
        """A running bound on the error of computing it in floating point."""
        run, floats = current.get(), self.value.astype(float)
        rounding = run.dtype.eps * np.abs(floats)
        total = rounding if self.rounds else np.zeros(self.value.shape)
        if self.rounds and self.links and run.as_written:
            total = np.where(self.value == lift(run.arithmetic, np.nan_to_num(run.dtype.round(floats))), 0, total)
        if self.inexact and self.linear:
            return total + self.linear(*(operand.error_bound for operand, _ in self.links))
        for operand, pull in self.links:
            if operand.inexact:
                carried = np.abs(pull(real(1), self).value.astype(float)) * operand.error_bound
                total = total + np.where(np.isnan(carried), 0, carried)
        # Back from beyond float64's range, as the root of a vast sum of squares is.
        return np.where(np.isinf(total), 4 * rounding, total)

    def __lt__(self, other: Operand) -> bool:
        return decide(self.sign(other) < 0)

    def __le__(self, other: Operand) -> bool:
        return decide(self.sign(other) <= 0)

    def __gt__(self, other: Operand) -> bool:
        return decide(self.sign(other) > 0)

    def __ge__(self, other: Operand) -> bool:
        return decide(self.sign(other) >= 0)

    def __eq__(self, other: Any) -> bool:
        return isinstance(other, Real | int | float) and decide(self.sign(other) == 0)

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
        return linear(lambda value: value[key], [(self, lambda g, _: _scatter(g, key, shape))])

    def sum(self, axis: int | None = None) -> "Real":
        """Over one core axis, or all of them."""
        axes = range(len(self.shape)) if axis is None else [axis % len(self.shape)]
        key = tuple(None if index in axes else slice(None) for index in range(len(self.shape)))
        links = [(self, lambda g, _: g[key])]
        return linear(lambda value: value.sum(tuple(axes)), links, rounds=True) if axes else self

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
        return linear(lambda value: np.broadcast_to(value, shape + value.shape[-1:]), [(fit, _same)])


def real(value: Operand) -> Real:
    if isinstance(value, Real):
        return value
    arithmetic = current.get().arithmetic
    if value in (np.inf, -np.inf):
        return Real(lift(arithmetic, np.array([value])), marks=np.array([INFINITE], np.int8))
    return Real(np.array([arithmetic.number(value)]))


def select(mask: Array, chosen: Operand, otherwise: Operand) -> Real:
    chosen, otherwise = real(chosen), real(otherwise)
    links = ((chosen, lambda g, _: select(mask, g, 0)), (otherwise, lambda g, _: select(mask, 0, g)))
    return linear(lambda a, b: np.asarray(np.where(mask, a, b)), links)


def stack(items: Iterable[Operand]) -> Real:
    """An array of the items, along a new first axis."""

    def pull(index: int) -> Pull:
        return lambda g, _: g[index]

    links = [(real(item), pull(index)) for index, item in enumerate(items)]
    return linear(lambda *values: np.stack(np.broadcast_arrays(*values)), links)


def gradient(output: Real, inputs: Sequence[Real], cotangent: Operand = 1) -> list[Real]:
    """The derivative of sum(cotangent * output) by each input. It can be differentiated again."""
    run = current.get()
    run.depends_on(output.marks)
    # A zero cotangent meets the poles of the branches that are not selected, which leaves nothing undefined.
    with run.unmarked():
        return _pull_back(output, inputs, cotangent, lambda term: term)


def gradient_terms(output: Real, inputs: Sequence[Real], cotangent: Operand = 1) -> list[Real]:
    """As `gradient`, but adding up the sizes of its terms, so that none cancels another."""
    with current.get().unmarked():
        return _pull_back(output, inputs, cotangent, lambda term: Real(np.abs(term.value)))


def _pull_back(output: Real, inputs: Sequence[Real], cotangent: Operand, as_term: Callable[[Real], Real]) -> list[Real]:
    wanted = 0
    for each in inputs:
        wanted |= each.sources
    totals = {output.serial: as_term(real(cotangent)).fitted(output.shape)}
    waiting = [(-output.serial, output)]
    while waiting:
        _, node = heapq.heappop(waiting)
        for operand, pull in node.links:
            if operand.sources & wanted:
                share = as_term(pull(totals[node.serial], node)).fitted(operand.shape)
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


def linear(step: Callable[..., Array], links: Sequence[tuple[Real, Pull]], rounds: bool = False) -> Real:
    """The result of a `step` that only moves elements of the linked operands or, if it `rounds`, adds them."""
    return Real(step(*(operand.value for operand, _ in links)), links, rounds=rounds, linear=step)


def _scatter(part: Real, key: Any, shape: tuple[int, ...]) -> Real:
    def step(value: Array) -> Array:
        whole = np.full(shape + value.shape[-1:], real(0).value[0] if value.dtype == object else 0.0)
        if isinstance(key, list):
            np.add.at(whole, key, value)
        else:
            whole[key] = value
        return whole

    return linear(step, [(part, lambda g, _: g[key])])


def decide(mask: Array) -> bool:
    """The answer that all points give. If they differ, each part of them is run again on its own."""
    if mask.ndim > 1:
        raise TypeError("an `if` needs one number, not a row; loop over the row, or use maximum()")
    if mask.any() and not mask.all():
        raise Fork(mask)
    return bool(mask.all())
