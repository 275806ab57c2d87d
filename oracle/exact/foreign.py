"""Run a formula that was written against mpmath itself on `Real`s."""

import functools
import inspect
import types
from collections.abc import Callable
from fractions import Fraction
from typing import Any

from oracle.exact import functions
from oracle.exact.arithmetic import each
from oracle.exact.number import Operand, Pull, Real, real
from oracle.exact.run import current


def _special(name: str, orders: tuple[int, ...], *arguments: Operand) -> Real:
    """A partial derivative of any smooth mpmath function, by mpmath's own differentiation."""
    operands = [real(argument) for argument in arguments]

    def at(context: Any, *numbers: Any) -> Any:
        function = getattr(context, name)
        return context.diff(function, numbers, orders) if any(orders) else +function(*numbers)

    def pull(index: int) -> Pull:
        higher = tuple(order + (place == index) for place, order in enumerate(orders))
        return lambda g, _: g * _special(name, higher, *operands)

    value = each(current.get().arithmetic.foreign(at), *(operand.value for operand in operands))
    return Real(value, [(operand, pull(index)) for index, operand in enumerate(operands)], rounds=True)


def _log(x: Operand, base: Real | float | None = None) -> Real:
    return functions.log(x) if base is None else functions.log(x) / functions.log(base)


def _number(value: Any) -> Real:
    if isinstance(value, str):
        return real(Fraction(value).numerator) / Fraction(value).denominator
    return real(value)


_EQUIVALENTS: dict[str, Callable[..., Any]] = {
    "log": _log,
    "ln": _log,
    "log10": lambda x: _log(x, 10),
    "mpf": _number,
    "mpmathify": _number,
    "fabs": abs,
    "absmax": abs,
    "absmin": abs,
    "sign": lambda x: 1 if x > 0 else -1 if x < 0 else 0,
    "power": lambda x, y: real(x) ** y,
    "hypot": lambda x, y: functions.sqrt(real(x) ** 2 + real(y) ** 2),
    "fdot": lambda xs, ys: functions.fsum(x * y for x, y in zip(xs, ys, strict=True)),
    "ncdf": lambda x: functions.erfc(-x / functions.sqrt(2)) / 2,
}
_CONSTANTS: dict[str, Callable[[], Any]] = {
    "pi": functions.pi,
    "e": lambda: functions.exp(1),
    "ln2": lambda: functions.log(2),
    "inf": lambda: real(float("inf")),
}


class _Mpmath:
    """Stands in for the mpmath module, or its `mp` context. Constants take the precision of the current pass."""

    def __getattr__(self, name: str) -> Any:
        if name == "mp":
            return self
        if name in _CONSTANTS:
            return _CONSTANTS[name]()
        own = _EQUIVALENTS.get(name) or vars(functions).get(name)
        return own or (lambda *arguments: _special(name, (0,) * len(arguments), *arguments))


def on_exact_numbers(formula: Callable[..., Any]) -> Callable[..., Any]:
    """The formula, with mpmath's names in it, and in the helpers from its own file, bound to ours."""

    @functools.wraps(formula)
    def definition(**arguments: Any) -> Any:
        return _translated(formula, formula, {})(**arguments)

    return definition


def _translated(value: Any, formula: Any, done: dict[Any, Any]) -> Any:
    import mpmath

    if value is mpmath or value is mpmath.mp:
        return _Mpmath()
    if name := _mpmath_names().get(id(value)):
        return getattr(_Mpmath(), name)
    if isinstance(value, mpmath.mpf):
        mantissa, exponent = value.man_exp
        return real(int(mantissa) * (-1 if value < 0 else 1)) * real(2) ** real(exponent)
    if not (inspect.isfunction(value) and value.__globals__ is formula.__globals__):
        return value
    if value not in done:
        scope, cells = dict(value.__globals__), tuple(types.CellType() for _ in value.__closure__ or ())
        done[value] = types.FunctionType(value.__code__, scope, value.__name__, value.__defaults__, cells)
        done[value].__kwdefaults__ = value.__kwdefaults__
        for name in _global_names(value.__code__) & set(scope):
            scope[name] = _translated(scope[name], formula, done)
        for cell, original in zip(cells, value.__closure__ or (), strict=True):
            cell.cell_contents = _translated(original.cell_contents, formula, done)
    return done[value]


@functools.cache
def _mpmath_names() -> dict[int, str]:
    import mpmath

    return {id(value): name for name, value in vars(mpmath).items() if callable(value) or name in _CONSTANTS}


def _global_names(code: types.CodeType) -> set[str]:
    inner = (_global_names(each) for each in code.co_consts if isinstance(each, types.CodeType))
    return set(code.co_names).union(*inner)
