"""The arithmetics that run a definition.

mpmath is the authority. FLINT's balls run the same definition some thirty times faster, and their error bounds
say when the precision is enough, which comparing two precisions cannot: log(sigmoid(300)) is a steady 0 at both
50 and 100 digits. Float64 runs it on tensors that are too large for either.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, Protocol

import flint
import numpy as np

from oracle.spec.dtypes import Array

#: Infinity stands in as 2 to this power: so large that its product with the smallest float64 still overflows,
#: yet finite, so that 0 * inf is 0 and results at infinite inputs are limits.
HUGE_EXPONENT = 2200
#: Beyond this precision, mpmath takes seconds for one special function.
_MOST_ESTIMATED_BITS = 1280


def _polygamma(order: Any, x: Any) -> Any:
    if order == 0:
        return x.digamma()
    # The real zeta function takes no negative shift.
    return (-1) ** (order + 1) * order.fac() * (order + 1).zeta(x) if x > 0 else flint.acb(x).polygamma(order).real


#: The special functions that FLINT has too, by mpmath's names.
_NATIVE: dict[str, Callable[..., Any]] = {
    **{
        name: getattr(flint.arb, name)
        for name in ("sin", "cos", "asin", "acos", "atan", "asinh", "acosh", "atanh", "erfinv", "gamma")
    },
    "lambertw": flint.arb.lambertw,
    "loggamma": flint.arb.lgamma,
    "psi": _polygamma,
    "besseli": lambda order, x: x.bessel_i(order),
    "besselj": lambda order, x: x.bessel_j(order),
    "besselk": lambda order, x: x.bessel_k(order),
}


def each(function: Callable[..., Any], *arrays: Array) -> Array:
    return np.asarray(np.frompyfunc(function, len(arrays), 1)(*arrays))


class Arithmetic(Protocol):
    huge: Any
    #: Whether its precision can rise until a result is settled. Its numbers are then held in object arrays.
    exact: bool

    def number(self, value: float) -> Any: ...

    def apply(self, function: Callable[..., Any], *arrays: Array) -> Array:
        """One of its own functions, on each element of the `arrays`."""

    def pi(self) -> Any: ...

    def function(self, name: str) -> Callable[[Any], Any]:
        """An elementary function, called only inside its domain."""

    def special(self, name: str, orders: tuple[int, ...]) -> Callable[..., Any]:
        """Any function of mpmath, differentiated so often by each argument. NaN where it has no real value."""

    def off_zero(self, values: Array) -> Array:
        """For numbers that cannot be told from 0: positive ones as small as the precision allows, and as vague."""

    def settled(self, values: Array, floor: float) -> Array:
        """Which values are known to 80 bits, or to within `floor`."""


def lift(arithmetic: Arithmetic, values: Array) -> Array:
    """The float64 `values` as numbers of the `arithmetic`."""
    lifted = arithmetic.apply(arithmetic.number, values)
    lifted[values == np.inf] = arithmetic.huge
    lifted[values == -np.inf] = -arithmetic.huge
    return lifted


class Balls:
    huge = flint.arb(2) ** HUGE_EXPONENT
    number: Any = flint.arb
    exact = True
    apply = staticmethod(each)

    def pi(self) -> Any:
        return flint.arb.pi()

    def function(self, name: str) -> Callable[[Any], Any]:
        method: Callable[[Any], Any] = getattr(flint.arb, name)
        return method

    def special(self, name: str, orders: tuple[int, ...]) -> Callable[..., Any]:
        if name in _NATIVE and not any(orders):
            return _NATIVE[name]
        bits = flint.ctx.prec
        if bits > _MOST_ESTIMATED_BITS:
            return lambda *_: flint.arb("nan")

        def at(balls: Iterable[Any], arithmetic: Mpmath) -> Any:
            exact = [arithmetic.number(tuple(map(int, ball.mid().man_exp()))) for ball in balls]
            result = arithmetic.special(name, orders)(*exact)
            return flint.arb(result if arithmetic.context.isfinite(result) else "nan")

        def enclose(*balls: Any) -> Any:
            if not all(ball.is_finite() for ball in balls):
                return flint.arb("nan")
            # An estimate, not a proof: the change across the arguments' radii and between two precisions.
            centre = at(balls, Mpmath(bits + 32))
            moved = at((ball if ball.is_exact() else ball.upper() for ball in balls), Mpmath(bits))
            return centre + flint.arb(0, 1) * (2 * abs(moved - centre) + abs(centre) / 2**bits)

        return enclose

    def off_zero(self, values: Array) -> Array:
        return each(lambda ball: ball.abs_upper() * flint.arb(1, 0.5), values)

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

    exact = True
    apply = staticmethod(each)

    def __init__(self, bits: int) -> None:
        self.context = _context(bits)
        self.number = self.context.mpf
        self.huge = self.context.ldexp(1, HUGE_EXPONENT)

    def pi(self) -> Any:
        return +self.context.pi

    def function(self, name: str) -> Callable[[Any], Any]:
        own = {"erf": self._erf, "erfc": self._erfc, "exp": self._exp, "expm1": self._expm1}
        function: Callable[[Any], Any] = own.get(name) or getattr(self.context, name)
        return function

    def _erf(self, x: Any) -> Any:
        return self.context.erf(x) if abs(x) < 1 else 1 - self._erfc(x)

    def _expm1(self, x: Any) -> Any:
        return self.context.expm1(x) if abs(x) < 1 else self._exp(x) - 1

    def _erfc(self, x: Any) -> Any:
        # mpmath's erfc overflows an integer conversion at vast arguments; the incomplete gamma does not.
        if abs(x) < 1e6:
            return self.context.erfc(x)
        tail = self.context.gammainc(0.5, x * x) / self.context.sqrt(self.context.pi)
        return tail if x > 0 else 2 - tail

    def _exp(self, x: Any) -> Any:
        # exp(-exp(1e30)) would need more bits for its exponent than there is memory.
        return self.context.exp(x if self.context.mag(x) < 2 * HUGE_EXPONENT else self.context.sign(x) * self.huge**2)

    def special(self, name: str, orders: tuple[int, ...]) -> Callable[..., Any]:
        context, function = self.context, getattr(self.context, name)

        def at(*numbers: Any) -> Any:
            try:
                result = self._derivative(function, numbers, orders) if any(orders) else function(*numbers)
            except (ValueError, ArithmeticError, context.NoConvergence):
                return context.nan
            return +result if isinstance(result, context.mpf) else context.nan

        return at

    def _derivative(self, function: Callable[..., Any], numbers: tuple[Any, ...], orders: tuple[int, ...]) -> Any:
        # A step must neither cross a pole at 0 from a tiny argument nor vanish beside a vast one.
        spread = max(abs(self.context.mag(x)) if x else 0 for x, n in zip(numbers, orders, strict=True) if n)
        if spread > _MOST_ESTIMATED_BITS:
            return self.context.nan
        with self.context.extraprec(spread):
            return self.context.diff(function, numbers, orders)

    def off_zero(self, values: Array) -> Array:
        return values

    def settled(self, values: Array, floor: float) -> Array:
        return np.ones(values.shape, bool)


class Doubles:
    """Plain float64 arrays. It has no error bounds, so it can clear a point but never convict one."""

    huge = 2.0**900
    exact = False

    def number(self, value: Any) -> Any:
        return np.array(value, np.float64)

    def apply(self, function: Callable[..., Any], *arrays: Array) -> Array:
        return np.asarray(function(*arrays))

    def pi(self) -> Any:
        return np.pi

    def function(self, name: str) -> Callable[[Any], Any]:
        return self.special(name, ())

    def special(self, name: str, orders: tuple[int, ...]) -> Callable[..., Any]:
        found = None if any(orders) else getattr(np, name, None) or _scipy_function(name)
        return found or (lambda *arrays: np.full(np.broadcast(*arrays).shape, np.nan))

    def off_zero(self, values: Array) -> Array:
        return values

    def settled(self, values: Array, floor: float) -> Array:
        return np.ones(values.shape, bool)


def _scipy_function(name: str) -> Callable[..., Any] | None:
    import scipy.special

    spellings = {"loggamma": "gammaln", "psi": "polygamma", "besseli": "iv", "besselj": "jv", "besselk": "kv"}
    known = name in ("erf", "erfc", "erfinv", "gamma", *spellings)
    return getattr(scipy.special, spellings.get(name, name)) if known else None
