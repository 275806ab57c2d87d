"""Users' own ops: an mpmath formula and the domains of its arguments."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from oracle.domains import REAL, Classes, Domain, Interval
from oracle.errors import OracleError, unknown
from oracle.exact.foreign import on_exact_numbers
from oracle.loading import load
from oracle.spec import REDUCTION, Form, Op, Option, Tensor


def define(
    *,
    landmarks: Sequence[float] | Callable[..., Sequence[float]] = (),
    reference: Callable[..., Any] | None = None,
    reduction: bool = True,
    output: str = "",
    **arguments: Domain | Tensor | Option | tuple[Any, ...],
) -> Callable[[Callable[..., Any]], Op]:
    """Turn a formula for one element, or one row, into an op.

    A parameter without a default is a tensor, and takes its domain here (the default is any real) or a whole
    `Tensor`. One with a default is an option, and takes the other values to try. `reference` is the same formula in
    stable JAX, which only makes the check denser.
    """

    def decorate(formula: Callable[..., Any]) -> Op:
        parameters = inspect.signature(formula).parameters
        for name in arguments:
            if name not in parameters:
                raise unknown(f"parameter of {formula.__name__} called", name, parameters)
        declared = [_declared(each, arguments.get(name)) for name, each in parameters.items()]
        tensors = [each for each in declared if isinstance(each, Tensor)]
        if not any(tensor.continuous and not tensor.factor for tensor in tensors):
            raise OracleError(f"{formula.__name__} has no real tensor; its first parameter must have no default")
        if classes := next((each.domain for each in tensors if isinstance(each.domain, Classes)), None):
            # A class index implies a row to index.
            declared[0] = replace(tensors[0], core=tensors[0].core or classes.of)
        form = Form(
            (*declared, *[REDUCTION] * (reduction and not output)),
            on_exact_numbers(formula),
            reference,
            landmarks if callable(landmarks) else lambda: landmarks,
            output=output,
            widest=129,
        )
        return Op(formula.__name__, (form,))

    return decorate


def _declared(parameter: inspect.Parameter, given: Any) -> Tensor | Option:
    name, default = parameter.name, parameter.default
    if isinstance(given, Tensor | Option):
        return replace(given, name=name)
    if default is parameter.empty:
        if not isinstance(given, Domain | None):
            raise OracleError(f"{name} is a tensor; give it a domain such as oracle.REAL or oracle.Interval(0, 1)")
        return Tensor(name, given or REAL, "C" if isinstance(given, Interval) and given.simplex else "")
    numeric = isinstance(default, int | float) and not isinstance(default, bool)
    if isinstance(given, tuple | list):
        return Option(name, default, tuple(given), REAL if numeric else None)
    if numeric:
        domain = given if isinstance(given, Interval) else REAL
        ends = (domain.low, domain.high) if given else ()
        tries = [x for x in (default * 1.5, default / 4, *ends) if abs(x) < 1e6 and domain.contains(np.asarray(x))]
        return Option(name, default, tuple(dict.fromkeys(x for x in tries if x != default)), domain)
    return Option(name, default, (not default,) if isinstance(default, bool) else ())


def load_op(reference: str) -> Op:
    op = load(reference).value
    if not isinstance(op, Op):
        raise OracleError(f"{reference} is not an op; decorate its formula with @oracle.define(...)")
    return op
