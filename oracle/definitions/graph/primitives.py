"""The one table of primitives, for both frameworks and for every arithmetic.

Each takes tensors as `oracle.exact.tensors` describes them, and its fixed parameters by name.
"""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from oracle.exact import functions, tensors
from oracle.exact.arithmetic import each, lift
from oracle.exact.marks import INDETERMINATE, INFINITE, UNDEFINED, marked
from oracle.exact.number import Real, linear, real, select
from oracle.exact.special import special
from oracle.exact.state import anywhere, current
from oracle.exact.tensors import Value
from oracle.spec.dtypes import Array


def number(values: Array) -> Real:
    """Float64 `values`, with the points along their last axis, as exact numbers."""
    run, missing = current.get(), np.isnan(values)
    marks = marked((np.isinf(values), INFINITE), (missing, INDETERMINATE))
    # The dtype rounds a constant such as 0.1, so a comparison with it may go either way.
    rounds = run.arithmetic.exact and bool((run.dtype.round(values) != values).any())
    return Real(lift(run.arithmetic, np.where(missing, 0.0, values)), rounds=rounds, marks=marks)


def floats(x: Value) -> Array:
    """The tensor `x` as plain numbers, with inf and NaN where it is infinite and undefined."""
    if not isinstance(x, Real):
        return np.asarray(x)
    values = x.value.astype(float)
    if x.marks is None:
        return values
    return np.where(x.has(UNDEFINED), np.nan, np.where(x.has(INFINITE), np.copysign(np.inf, values), values))


def _constant(value: Array) -> Value:
    return number(value[..., None]) if value.dtype.kind == "f" else value[..., None]


def _order(a: Value, b: Value) -> Array:
    """The sign of a - b; NaN where either is undefined, so that comparisons follow IEEE."""
    if not isinstance(a, Real):
        return np.asarray((a > b).astype(int) - (a < b))
    if a.marks is None and b.marks is None:
        return a.compare(b)
    odd = a.has(UNDEFINED | INFINITE) | b.has(UNDEFINED | INFINITE)
    first, second = floats(a), floats(b)
    plain = np.where(first == second, 0, np.sign(first - second))
    return np.where(odd, plain, select(odd, 1, a).compare(select(odd, 0, b)))


def _comparison(holds: Callable[[Array, int], Array]) -> Callable[[Value, Value], Array]:
    return lambda a, b: holds(_order(a, b), 0)


def _select(mask: Array, chosen: Value, otherwise: Value) -> Value:
    return select(mask, chosen, otherwise) if isinstance(chosen, Real) else np.where(mask, chosen, otherwise)


def _side(a: Value, b: Value) -> Array:
    """As `_order`, where a tie changes no value. Float64 cannot step aside from one, so it is told which way to go."""
    run, order = current.get(), _order(a, b)
    if run.arithmetic.exact or not run.forced_branches:
        return order
    return np.where(order == 0, run.forced_branches[0], order)


def _extreme(side: int, a: Value, b: Value) -> Value:
    """The larger or the smaller. It is undefined where either is."""
    first = _side(a, b) == side
    return _select(first | a.has(UNDEFINED) if isinstance(a, Real) else first, a, b)


def _absolute(x: Value) -> Value:
    return select(_side(x, real(0)) < 0, -x, x) if isinstance(x, Real) else np.abs(x)


def _floor(x: Real) -> Real:
    values = floats(x)
    # Beyond 2^52 every float is whole.
    whole = ~(np.abs(values) < 2.0**52)
    nearest = np.rint(np.where(whole, 0, values))
    below = select(whole, 0.5, x).compare(Real(lift(current.get().arithmetic, nearest))) < 0
    return select(whole, functions.frozen(x), number(nearest - below))


def _root(x: Real) -> Real:
    run = current.get()
    if run.arithmetic.exact:
        # No precision shows that a / |a| - a / |a| is 0. So far below the dtype's range, its root counts as that.
        unresolved = ~np.asarray(x.value > 0) & ~np.asarray(x.value < 0) & ~np.asarray(x.value == 0)
        if unresolved.any():
            run.unsettled |= anywhere(unresolved & ~run.arithmetic.settled(x.value, max(run.floor**2, 5e-324)))
            x = _with_value(x, np.where(unresolved, real(0).value, x.value))
    return functions.sqrt(x)


def _with_value(x: Real, value: Array) -> Real:
    """Another value with the derivatives of `x`."""
    return Real(value, [(x, lambda g, _: g)])


def _overwritten(before: Real, after: Real) -> Real:
    """A write that autodiff does not see: the new numbers, with the derivatives of the old."""
    return linear(lambda _, new: new, [(before, lambda g, _: g), (functions.frozen(after), lambda g, _: g)])


def _decay(x: Real) -> tuple[Array, Real]:
    """Where x is negative, and exp(-|x|). Its callers are smooth at 0, so no tie is noted there."""
    negative = np.asarray(x.value < 0)
    return negative, functions.exp(select(negative, x, -x))


def _sigmoid(x: Real) -> Real:
    negative, decay = _decay(x)
    return select(negative, decay, 1) / (1 + decay)


def _softplus(x: Real) -> Real:
    negative, decay = _decay(x)
    return select(negative, 0, x) + functions.log1p(decay)


def _log_gamma(x: Real) -> Real:
    negative = np.asarray(x.value < 0)
    if not negative.any():
        return special("loggamma", x)
    # Euler's reflection formula.
    sine = special("sin", functions.pi() * select(negative, x, 0.5))
    mirrored = special("loggamma", select(negative, 1 - x, x))
    return select(negative, functions.log(functions.pi() ** 2 / sine**2) / 2 - mirrored, mirrored)


def _peak(x: Real, axes: tuple[int, ...]) -> Real:
    """About the largest finite element, as a constant. Only a shift that cancels may use it."""
    peak = np.nan_to_num(floats(x), nan=-np.inf, posinf=-np.inf, neginf=-np.inf).max(axes, keepdims=True)
    return Real(lift(current.get().arithmetic, np.where(np.isfinite(peak), peak, 0)))


def _argsort(x: Value, descending: bool, decisive: int, stable: bool) -> Array:
    """The order along the last axis. Which of two equal elements comes first matters in the `decisive` first places.

    There a tie leaves the point open, unless the sort is `stable`; so does one that rounding could make.
    """
    values = x.value if isinstance(x, Real) else x.astype(np.int64)
    run = current.get()
    if values.dtype == object:
        values = each(lambda ball: ball.mid() if hasattr(ball, "mid") else ball, values)
    order = np.argsort(-values if descending else values, axis=-2, kind="stable")
    if not isinstance(x, Real):
        return order
    rows = np.arange(0, np.prod(x.shape, dtype=int), max(x.shape[-1], 1)).reshape(*x.shape[:-1], 1, 1)
    ordered, near = tensors.take(x, rows + order), run.near.copy()
    run.depends_on(x.marks)
    if not decisive:
        _order(ordered[..., 1:, :], ordered[..., :-1, :])
    elif run.arithmetic.exact:
        leading = ordered[..., : decisive + 1, :]
        tied = _order(leading[..., 1:, :], leading[..., :-1, :]) == 0
        run.open |= (run.near > near) | (anywhere(tied) & (not stable))
    run.near[:] = near
    return order


def _computed(*operands: Array, function: Callable[..., Array]) -> Array:
    """A framework's own `function` of integer tensors, called once for each distinct point."""
    results: dict[bytes, Array] = {}
    columns = []
    for point in range(max(operand.shape[-1] for operand in operands)):
        at = [np.array(operand[..., point % operand.shape[-1]]) for operand in operands]
        if (key := b"".join(array.tobytes() for array in at)) not in results:
            results[key] = function(*at)
        columns.append(results[key])
    return np.stack(columns[:1] if len(results) == 1 else columns, axis=-1)


SPECIAL = ("sin", "cos", "asin", "acos", "atan", "asinh", "acosh", "atanh", "erfinv")

#: The primitives whose results each depend on other elements than their own.
OF_WHOLE_TENSORS = ("argsort", "computed", "peak", "transpose", "join", "take", "add_at", "sum", "cumsum", "matmul")

PRIMITIVES: dict[str, Callable[..., Any]] = {
    "constant": _constant,
    "pi": functions.pi,
    # Arithmetic, on reals or on integers.
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "neg": operator.neg,
    "pow": operator.pow,
    # Smooth functions.
    **{name: getattr(functions, name) for name in ("exp", "expm1", "log", "log1p", "tanh", "erf", "erfc")},
    **{name: partial(special, name) for name in SPECIAL},
    "sqrt": _root,
    "sigmoid": _sigmoid,
    "softplus": _softplus,
    "lgamma": _log_gamma,
    "polygamma": lambda x, order: special("psi", order, x),
    # Comparisons and selection.
    **{name: _comparison(getattr(operator, name)) for name in ("lt", "le", "eq", "ne")},
    "isnan": lambda x: np.broadcast_to(x.has(UNDEFINED), x.value.shape),
    "select": _select,
    "maximum": partial(_extreme, 1),
    "minimum": partial(_extreme, -1),
    "abs": _absolute,
    "floor": _floor,
    "argsort": _argsort,
    # Integers and booleans.
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "invert": operator.invert,
    "floor_divide": operator.floordiv,
    "to_real": lambda x: number(x.astype(float)),
    "to_integer": lambda x: floats(x).astype(np.int64),
    "computed": _computed,
    # What autodiff does not see.
    "detach": functions.frozen,
    "overwritten": _overwritten,
    "peak": _peak,
    # Whole tensors.
    "reshape": tensors.reshape,
    "broadcast": tensors.broadcast,
    "transpose": tensors.transpose,
    "join": tensors.join,
    "take": tensors.take,
    "add_at": tensors.add_at,
    "sum": tensors.total,
    "cumsum": tensors.cumulative_sum,
    "matmul": tensors.matmul,
}
