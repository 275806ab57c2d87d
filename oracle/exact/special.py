"""mpmath's special functions on `Real`s. Those without a rule here are differentiated numerically."""

from collections.abc import Callable

import numpy as np

from oracle.exact.functions import exp, pi, sqrt
from oracle.exact.marks import INFINITE, OUTSIDE, marked
from oracle.exact.number import Operand, Pull, Real, real
from oracle.exact.state import current

#: The derivative by the last argument.
_SLOPES: dict[str, Callable[..., Real]] = {
    "sin": lambda x: special("cos", x),
    "cos": lambda x: -special("sin", x),
    "asin": lambda x: 1 / sqrt(1 - x**2),
    "acos": lambda x: -1 / sqrt(1 - x**2),
    "atan": lambda x: 1 / (1 + x**2),
    "asinh": lambda x: 1 / sqrt(x**2 + 1),
    "acosh": lambda x: 1 / sqrt(x**2 - 1),
    "atanh": lambda x: 1 / (1 - x**2),
    "erfinv": lambda x: sqrt(pi()) / 2 * exp(special("erfinv", x) ** 2),
    "gamma": lambda x: special("gamma", x) * special("psi", 0, x),
    "lambertw": lambda x: exp(-special("lambertw", x)) / (1 + special("lambertw", x)),
    "loggamma": lambda x: special("psi", 0, x),
    "psi": lambda n, x: special("psi", n + 1, x),
    "besseli": lambda n, x: (special("besseli", n - 1, x) + special("besseli", n + 1, x)) / 2,
    "besselj": lambda n, x: (special("besselj", n - 1, x) - special("besselj", n + 1, x)) / 2,
    "besselk": lambda n, x: -(special("besselk", n - 1, x) + special("besselk", n + 1, x)) / 2,
}
#: The ends of the real domain, and the function's limit at each where that is a pole.
_INF = float("inf")
_ENDS: dict[str, tuple[tuple[float, float | None], tuple[float, float | None]]] = {
    "asin": ((-1, None), (1, None)),
    "acos": ((-1, None), (1, None)),
    "acosh": ((1, None), (_INF, None)),
    "atanh": ((-1, -_INF), (1, _INF)),
    "erfinv": ((-1, -_INF), (1, _INF)),
    "loggamma": ((0, _INF), (_INF, None)),
    "besselk": ((0, _INF), (_INF, None)),
}


def special(name: str, *arguments: Operand, orders: tuple[int, ...] = ()) -> Real:
    """mpmath's function `name`, differentiated `orders` times by each argument."""
    operands = [real(argument) for argument in arguments]
    orders = orders or (0,) * len(operands)

    def pull(index: int) -> Pull:
        if name in _SLOPES and index == len(operands) - 1 and not any(orders):
            return lambda g, _: g * _SLOPES[name](*operands)
        higher = tuple(order + (place == index) for place, order in enumerate(orders))
        return lambda g, _: g * special(name, *operands, orders=higher)

    arithmetic, conditions = current.get().arithmetic, []
    for side, (end, limit) in zip((-1, 1), _ENDS.get(name, ()), strict=False):
        if abs(end) < _INF:
            beyond = side * (operands[-1] - end)
            conditions.append((np.asarray(beyond.value > 0), OUTSIDE, 0.0))
            if limit is not None:
                conditions.append((beyond.zeros(), INFINITE, limit))
    value = arithmetic.apply(arithmetic.special(name, orders), *(operand.value for operand in operands))
    for mask, _, stand_in in conditions:
        value = np.where(mask, real(stand_in).value, value)
    links = [(operand, pull(index)) for index, operand in enumerate(operands)]
    return Real(value, links, rounds=True, marks=marked(*((mask, mark) for mask, mark, _ in conditions)))
