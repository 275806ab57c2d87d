"""Run a formula that was written against mpmath itself on `Real`s."""

import builtins
import contextlib
import functools
import inspect
import types
from collections.abc import Callable
from fractions import Fraction
from typing import Any

import numpy as np

from oracle.exact import functions
from oracle.exact.functions import cosh, erfc, exp, fsum, log, sinh, sqrt
from oracle.exact.number import Operand, Real, real
from oracle.exact.special import special
from oracle.exact.state import current


def _log(x: Operand, b: Real | float | None = None) -> Real:
    return log(x) if b is None else log(x) / log(b)


def _number(value: Any) -> Real:
    if isinstance(value, str) and "inf" not in value:
        return real(Fraction(value).numerator) / Fraction(value).denominator
    return real(float(value) if isinstance(value, str) else value)


def _sum(terms: Any, absolute: bool = False, squared: bool = False) -> Real:
    return fsum(x**2 if squared else abs(x) if absolute else x for x in terms)


def _norm(terms: Any, p: Any = 2) -> Real:
    sizes = [abs(real(x)) if p != 2 else real(x) for x in terms]
    if isinstance(p, Real | float) and p > 2**1000:
        return functools.reduce(functions.maximum, sizes)
    return fsum(x**p for x in sizes) ** (1 / real(p))


def _product(terms: Any) -> Real:
    return functools.reduce(Real.__mul__, terms, real(1))


def _gamma_ratio(above: list[Any], below: list[Any]) -> Real:
    return _product(special("gamma", x) for x in above) / _product(special("gamma", x) for x in below)


def _any_precision(*_: Any) -> Any:
    return contextlib.nullcontext()


def _refused(name: str) -> Callable[..., Any]:
    def refuse(*_: Any, **__: Any) -> Any:
        raise TypeError(f"mpmath.{name} cannot be differentiated; use a closed form of smooth functions and `if`")

    return refuse


_EQUIVALENTS: dict[str, Callable[..., Any]] = {
    **{
        name: getattr(functions, name)
        for name in ("exp", "expm1", "log1p", "sqrt", "sinh", "cosh", "tanh", "erf", "erfc", "sigmoid")
    },
    **dict.fromkeys(("log", "ln"), _log),
    **dict.fromkeys(("mpf", "mpmathify", "convert"), _number),
    **dict.fromkeys(("fabs", "absmax", "absmin"), abs),
    **dict.fromkeys(("fac", "factorial"), lambda x: special("gamma", x + 1)),
    **dict.fromkeys(("workdps", "workprec", "extradps", "extraprec"), _any_precision),
    **{name: _refused(name) for name in ("floor", "ceil", "nint", "frac", "fmod", "quad", "nsum", "findroot", "diff")},
    "log10": lambda x: _log(x, 10),
    "sign": lambda x: 1 if x > 0 else -1 if x < 0 else 0,
    "power": lambda x, y: real(x) ** y,
    "powm1": lambda x, y: real(x) ** y - 1,
    "root": lambda x, n: real(x) ** (1 / real(n)),
    "cbrt": lambda x: real(x) ** (1 / real(3)),
    "hypot": lambda x, y: sqrt(real(x) ** 2 + real(y) ** 2),
    "tan": lambda x: special("sin", x) / special("cos", x),
    "sech": lambda x: 1 / cosh(x),
    "coth": lambda x: cosh(x) / sinh(x),
    "fsum": _sum,
    "fprod": _product,
    "fdot": lambda xs, ys: fsum(x * y for x, y in zip(xs, ys, strict=True)),
    "norm": _norm,
    "ncdf": lambda x, mu=0, sigma=1: erfc((mu - x) / (sigma * sqrt(2))) / 2,
    "npdf": lambda x, mu=0, sigma=1: exp(-(((x - mu) / sigma) ** 2) / 2) / (sigma * sqrt(2 * functions.pi())),
    "digamma": lambda x: special("psi", 0, x),
    "polygamma": lambda n, x: special("psi", n, x),
    "beta": lambda x, y: _gamma_ratio([x, y], [x + y]),
    "binomial": lambda n, k: _gamma_ratio([n + 1], [k + 1, n - k + 1]),
}


class _Mpmath:
    """Stands in for the mpmath module, or its `mp` context. Constants take the precision of the current pass."""

    def __getattr__(self, name: str) -> Any:
        import mpmath

        found = getattr(mpmath, name) if hasattr(mpmath, name) else getattr(mpmath.mp, name)
        if found is mpmath.mp:
            return self
        if isinstance(found, mpmath.mp.constant):
            return Real(np.array([current.get().arithmetic.special(name, ())()]))
        if not callable(found):
            return _translated(found, {}, {})
        return _EQUIVALENTS.get(name) or functools.partial(special, name)


def _extreme(builtin: Callable[..., Any], of_two: Callable[..., Real]) -> Callable[..., Any]:
    """Python's `max` or `min`, without the branch that would part the points at every comparison."""

    def extreme(*arguments: Any, **keywords: Any) -> Any:
        items = list(arguments[0] if len(arguments) == 1 else arguments)
        if keywords or not any(isinstance(item, Real) for item in items):
            return builtin(items, **keywords)
        return functools.reduce(of_two, items)

    return extreme


def _import(name: str, *arguments: Any, **keywords: Any) -> Any:
    return _Mpmath() if name == "mpmath" else __import__(name, *arguments, **keywords)


_BUILTINS = {
    **vars(builtins),
    "max": _extreme(max, functions.maximum),
    "min": _extreme(min, functions.minimum),
    "__import__": _import,
}


def on_exact_numbers(formula: Callable[..., Any]) -> Callable[..., Any]:
    """The formula, with mpmath's names in it and in its helpers bound to ours. It gets rows as lists."""

    @functools.wraps(formula)
    def definition(**arguments: Any) -> Any:
        return _translated(formula, formula.__globals__, {})(**{name: _listed(x) for name, x in arguments.items()})

    return definition


def _listed(value: Any) -> Any:
    return [_listed(item) for item in value] if isinstance(value, Real) and value.shape else value


def _translated(value: Any, home: dict[str, Any], done: dict[Any, Any]) -> Any:
    import mpmath

    if name := _mpmath_names().get(id(value)):
        return getattr(_Mpmath(), name)
    if isinstance(value, mpmath.mpf):
        if not mpmath.isfinite(value):
            return real(float(value))
        mantissa, exponent = value.man_exp
        return real(int(mantissa) * (-1 if value < 0 else 1)) * real(2) ** real(exponent)
    if type(value) in (list, tuple):
        return type(value)(_translated(item, home, done) for item in value)
    if inspect.ismodule(value) and _uses_mpmath(vars(value)):
        return _Helpers(value, done)
    if not (inspect.isfunction(value) and (value.__globals__ is home or _uses_mpmath(value.__globals__))):
        return value
    if value not in done:
        own = value.__globals__
        scope, cells = {**own, "__builtins__": _BUILTINS}, tuple(types.CellType() for _ in value.__closure__ or ())
        done[value] = copy = types.FunctionType(value.__code__, scope, value.__name__, None, cells)
        copy.__defaults__, copy.__kwdefaults__ = _translated(value.__defaults__, own, done), value.__kwdefaults__
        for name in _global_names(value.__code__) & set(own):
            scope[name] = _translated(own[name], own, done)
        for cell, original in zip(cells, value.__closure__ or (), strict=True):
            cell.cell_contents = _translated(original.cell_contents, own, done)
    return done[value]


class _Helpers:
    """Stands in for a module of the user's whose functions call mpmath."""

    def __init__(self, module: types.ModuleType, done: dict[Any, Any]) -> None:
        self._module, self._done = module, done

    def __getattr__(self, name: str) -> Any:
        return _translated(getattr(self._module, name), vars(self._module), self._done)


def _uses_mpmath(scope: dict[str, Any]) -> bool:
    ours = str(scope.get("__name__")).partition(".")[0] in ("mpmath", "oracle")
    return not ours and any(id(value) in _mpmath_names() for value in scope.values())


@functools.cache
def _mpmath_names() -> dict[int, str]:
    import mpmath

    named = {id(value): name for name, value in vars(mpmath).items() if callable(value) and name[0] != "_"}
    return {**named, id(mpmath): "mp", id(mpmath.mp): "mp"}


def _global_names(code: types.CodeType) -> set[str]:
    inner = (_global_names(each) for each in code.co_consts if isinstance(each, types.CodeType))
    return set(code.co_names).union(*inner)
