"""The two arithmetics that run a definition, on object arrays.

mpmath is the authority. FLINT's balls run the same definition some thirty times faster, and their error bounds
say when the precision is enough, which comparing two precisions cannot: log(sigmoid(300)) is a steady 0 at both
50 and 100 digits.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, Protocol

import flint
import numpy as np

from oracle.dtypes import Array

#: Infinity stands in as 2 to this power: so large that its product with the smallest float64 still overflows,
#: yet finite, so that 0 * inf is 0 and results at infinite inputs are limits.
HUGE_EXPONENT = 2200


def each(function: Callable[..., Any], *arrays: Array) -> Array:
    return np.asarray(np.frompyfunc(function, len(arrays), 1)(*arrays))


class Arithmetic(Protocol):
    huge: Any

    def number(self, value: float) -> Any: ...

    def pi(self) -> Any: ...

    def function(self, name: str) -> Callable[[Any], Any]:
        """An elementary function, called only inside its domain."""

    def foreign(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Adapt `function(context, *numbers)`, which computes with an mpmath context."""

    def settled(self, values: Array, floor: float) -> Array:
        """Which values are known to 80 bits, or to within `floor`."""


def lift(arithmetic: Arithmetic, values: Array) -> Array:
    lifted = each(arithmetic.number, values)
    lifted[values == np.inf] = arithmetic.huge
    lifted[values == -np.inf] = -arithmetic.huge
    return lifted


class Balls:
    huge = flint.arb(2) ** HUGE_EXPONENT
    number: Any = flint.arb

    def pi(self) -> Any:
        return flint.arb.pi()

    def function(self, name: str) -> Callable[[Any], Any]:
        method: Callable[[Any], Any] = getattr(flint.arb, name)
        return method

    def foreign(self, function: Callable[..., Any]) -> Callable[..., Any]:
        context = Mpmath(flint.ctx.prec + 32).context

        def at(balls: list[Any]) -> Any:
            exact = [context.mpf(tuple(map(int, ball.mid().man_exp()))) for ball in balls]
            result = function(context, *exact)
            return flint.arb(result if isinstance(result, context.mpf) else "nan")

        def enclose(*balls: Any) -> Any:
            if not all(ball.is_finite() for ball in balls):
                return flint.arb("nan")
            # An estimate, not a proof: the change across the arguments' radii, plus one rounding.
            centre = at(list(balls))
            moved = centre if all(ball.is_exact() for ball in balls) else at([b.upper() for b in balls])
            return centre + flint.arb(0, 1) * (2 * abs(moved - centre) + abs(centre) / 2**flint.ctx.prec)

        return enclose

    def settled(self, values: Array, floor: float) -> Array:
        good = np.asarray(each(flint.arb.rel_accuracy_bits, values) >= 80)
        good[~good] = each(flint.arb.rad, values[~good]).astype(float) <= floor
        return good


@contextmanager
def balls(bits: int) -> Iterator[Balls]:
    with flint.ctx.workprec(bits):
        yield Balls()


@cache
def _context(bits: int) -> Any:
    import mpmath

    context = mpmath.MPContext()
    context.prec = bits
    return context


class Mpmath:
    """Works in a context of its own, so the user's `mp.prec` neither matters nor changes."""

    def __init__(self, bits: int) -> None:
        self.context = _context(bits)
        self.number = self.context.mpf
        self.huge = self.context.ldexp(1, HUGE_EXPONENT)

    def pi(self) -> Any:
        return +self.context.pi

    def function(self, name: str) -> Callable[[Any], Any]:
        function: Callable[[Any], Any] = self._erfc if name == "erfc" else getattr(self.context, name)
        return function

    def _erfc(self, x: Any) -> Any:
        # mpmath's erfc overflows an integer conversion at vast arguments; the incomplete gamma does not.
        if abs(x) < 1e6:
            return self.context.erfc(x)
        tail = self.context.gammainc(0.5, x * x) / self.context.sqrt(self.context.pi)
        return tail if x > 0 else 2 - tail

    def foreign(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *numbers: function(self.context, *numbers)

    def settled(self, values: Array, floor: float) -> Array:
        return np.ones(values.shape, bool)
