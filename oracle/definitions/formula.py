"""Users' own ops: an mpmath formula and the domains of its arguments."""

import inspect
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any
from typing import overload as typing_overload

import numpy as np

from oracle.definitions.roles import role_of
from oracle.errors import OracleError, unknown
from oracle.exact.foreign import on_exact_numbers
from oracle.spec.domains import REAL, WEIGHT, Classes, Domain, Interval
from oracle.spec.op import ELEMENT_WEIGHT, REDUCTION, Batching, Op, Option, Overload, Role, Scalar, Tensor, invoke

#: A row that the op sees only less its maximum, and in which -inf masks a class.
LOGITS = Tensor("logits", core="C", relative_to="max", masked=True)
#: Rows are lists of numbers to a formula, so its derivatives cost the square of their width.
_WIDEST = 129
#: With a shared matrix, the formula itself costs that square.
_WIDEST_MATRIX = 8

Formula = Callable[..., Any]


def row(domain: Interval = REAL) -> Tensor:
    """An argument that the formula gets as a list: the tensor's last axis."""
    return Tensor("row", domain, "C")


def shared(domain: Interval = REAL, axes: str = "C") -> Tensor:
    """An argument of the `domain` that all rows have in common, such as a layer's weights.

    It has one letter for each of its `axes`. C is as long as a row, and "" makes it one number.
    """
    if not re.fullmatch("[A-Z]*", axes):
        raise OracleError(f'the axes cannot be {axes!r}; give one capital letter for each, as in "KC"')
    return Tensor("shared", domain, axes, Batching.SHARED)


def relative_to(origin: str, domain: Interval = REAL) -> Tensor:
    """An argument that matters only by its distance from the argument `origin`, as a prediction from its target."""
    return Tensor("relative", domain, relative_to=origin)


@typing_overload
def define(formula: Formula, /) -> Op: ...
@typing_overload
def define(**settings: Any) -> Callable[[Formula], Op]: ...
def define(
    formula: Formula | None = None,
    /,
    *,
    landmarks: Sequence[float] | Callable[..., Sequence[float]] = (),
    reference: Formula | None = None,
    reduction: bool = True,
    returns_row: bool = False,
    width: int | None = None,
    **arguments: Any,
) -> Op | Callable[[Formula], Op]:
    """Turn a formula for one element, or one row, into an op.

    A parameter without a default is a tensor, and takes its domain here; any real, if none is given. One with a
    default is an option, and takes a domain or the other values to try. `landmarks` are the kinks and thresholds of
    the first tensor, or a function from options to them. `reference` is the same formula in stable JAX, which only
    makes the check denser. `width` is the one length that a row may have, such as 4 for a box.
    """

    def decorate(formula: Formula) -> Op:
        if not inspect.isfunction(formula):
            raise OracleError("define takes the domains by name, as in @oracle.define(target=oracle.LABEL)")
        declared = _parameters(formula, arguments)
        if width is not None and not (type(width) is int and 0 < width <= _WIDEST):
            raise OracleError(f"the width cannot be {width!r}; give a whole number from 1 to {_WIDEST}")
        if width and isinstance(declared[0], Tensor):
            declared[0] = replace(declared[0], core="C")
        options = [each.name for each in declared if isinstance(each, Option)]
        for name in inspect.signature(landmarks).parameters if callable(landmarks) else ():
            if name not in options:
                raise unknown("option for the landmarks called", name, options, "name only the formula's options")

        def marks(**given: Scalar) -> list[float]:
            return [float(x) for x in (invoke(landmarks, given) if callable(landmarks) else np.ravel(landmarks))]

        has_matrix = any(len(each.core) > 1 for each in declared if isinstance(each, Tensor))
        overload = Overload(
            (*declared, *[REDUCTION] * (reduction and not returns_row)),
            on_exact_numbers(formula),
            reference,
            marks,
            output="C" * returns_row,
            fixed={"C": width} if width else {},
            widest=width or (_WIDEST_MATRIX if has_matrix else _WIDEST),
        )
        return Op(formula.__name__, (overload,))

    return decorate if formula is None else decorate(formula)


def _parameters(formula: Formula, arguments: dict[str, Any]) -> list[Tensor | Option]:
    parameters, owner = inspect.signature(formula).parameters, formula.__name__
    for name in arguments:
        if name not in parameters:
            raise unknown(f"parameter of {owner} called", name, parameters)
    for name, parameter in parameters.items():
        if name == "reduction":
            raise OracleError(f"{owner} is the loss of one element or row; drop its `reduction`, which is added for it")
        if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
            raise OracleError(f"{owner} is called with keywords; give each parameter a name, with no * or /")
    declared = _with_roles([_declared(each, arguments.get(name)) for name, each in parameters.items()])
    first = declared[0] if declared else None
    is_input = isinstance(first, Tensor) and first.batching is Batching.FULL and not first.optional
    if not (isinstance(first, Tensor) and is_input and first.continuous and not first.factor):
        raise OracleError(f"{owner}'s first parameter is its input; give it no default, and a domain of reals")
    tensors = {each.name: each for each in declared if isinstance(each, Tensor)}
    for tensor in tensors.values():
        if tensor.relative_to not in (None, "max", *tensors):
            raise unknown("tensor", str(tensor.relative_to), tensors)
    if any(isinstance(each.domain, Classes) or each.core for each in tensors.values()):
        # A class index or a distribution implies that the input is a row.
        declared[0] = replace(first, core=first.core or "C")
    return declared


def _with_roles(declared: list[Tensor | Option]) -> list[Tensor | Option]:
    """The first tensor is trained, and so is any other real one that its name or its domain does not mark otherwise."""
    origins = {each.relative_to for each in declared if isinstance(each, Tensor)}

    def with_role(each: Tensor | Option) -> Tensor | Option:
        if isinstance(each, Option):
            return replace(each, ignores=each.name == "ignore_index")
        role = Role.LABEL if each.name in origins else role_of(each.name, each.domain)
        return replace(each, role=Role.WEIGHT if each.name == "weight" and each.factor else role)

    return [*declared[:1], *map(with_role, declared[1:])]


def _declared(parameter: inspect.Parameter, given: Any) -> Tensor | Option:
    name, default = parameter.name, parameter.default
    if isinstance(given, Option):
        return replace(given, name=name)
    if name == "weight" and default is None and given is None:
        return ELEMENT_WEIGHT
    if default is not parameter.empty and not (default is None and isinstance(given, Domain | Tensor)):
        return _option(parameter, given)
    if isinstance(given, Tensor):
        return replace(given, name=name, optional=given.optional or default is None)
    if not isinstance(given, Domain | None):
        raise OracleError(f"{name} is a tensor; give it a domain such as oracle.REAL or oracle.Interval(0, 1)")
    domain = given or (WEIGHT if name == "weight" else REAL)
    return Tensor(
        name, domain, "C" if isinstance(domain, Interval) and domain.simplex else "", optional=default is None
    )


def _option(parameter: inspect.Parameter, given: Any) -> Option:
    name, default = parameter.name, parameter.default
    listed = isinstance(given, tuple | list)
    values = [value for value in (default, *(given if listed else ())) if value is not None]
    numeric = bool(values) and not any(isinstance(value, bool | str) for value in values)
    if not (listed or given is None or (numeric and isinstance(given, Interval))):
        raise OracleError(f"{name} is an option; give it the values to try, as in {name}=(0, 2), or an oracle.Interval")
    if not numeric:
        return Option(name, default, _others(default, given or [not default] * isinstance(default, bool)))
    if parameter.annotation in (int, "int"):
        return Option(name, default, _others(default, given if listed else [default + 1]))
    domain = given if isinstance(given, Interval) else REAL
    try:
        default, tries = default if default is None else float(default), [float(value) for value in values[1:]]
    except TypeError:
        raise OracleError(f"{name} must be a number, a bool or a string; make it a tensor, or a constant") from None
    if default is None:
        return Option(name, None, _others(None, map(float, values)), domain, explored=False)
    if not domain.contains(np.asarray(default)):
        raise OracleError(f"{name}={default:g} is outside {domain}; change the default or the domain")
    if not listed:
        # Without a domain, only what lies between 0 and the default is likely to be valid.
        wider = (default * 3 or 3.0, float(domain.low), float(domain.high)) if given else ()
        tries = [x for x in (default / 4 or 0.25, *wider) if np.isfinite(x) and domain.contains(np.asarray(x))]
    return Option(name, default, _others(default, tries), domain, explored=False)


def _others(default: Scalar, values: Any) -> tuple[Scalar, ...]:
    return tuple(dict.fromkeys(value for value in values if value != default))
