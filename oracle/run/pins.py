"""Check the values that a user pins with `--set`, before anything runs."""

from collections.abc import Mapping, Sequence

import numpy as np

from oracle.cases.plan import Plan
from oracle.cases.scope import Scope
from oracle.errors import OracleError, unknown
from oracle.spec.constraints import domain_violations, option_violations
from oracle.spec.domains import Interval
from oracle.spec.dtypes import DType
from oracle.spec.op import Op, Overload, Scalar


def check_pins(ops: Sequence[Op], pins: Mapping[str, Scalar], *, own_parameters: bool = False) -> None:
    """Refuse `pins` that the `ops` do not allow.

    With `own_parameters`, a name that no op has may be a parameter of the user's function.
    """
    overloads = [overload for op in ops for overload in op.overloads]
    names = dict.fromkeys(each.name for overload in overloads for each in overload.parameters)
    for name, value in pins.items():
        if name not in names and not own_parameters:
            raise unknown("option", name, names)
        if isinstance(value, int) and abs(value) >= 1 << 63:
            raise OracleError(f"{name} does not fit in 64 bits; give a smaller number")
        for tensor in (overload.tensors[name] for overload in overloads if name in overload.tensors):
            if not isinstance(value, int | float):
                raise OracleError(f"{name} is a tensor; pin it to one number, as in {name}=1")
            if isinstance(tensor.domain, Interval) and not tensor.domain.contains(np.asarray(value)):
                raise OracleError(f"{name} must be in {tensor.domain}, not {value}")
    for op in ops:
        broken = [list(option_violations(overload, _options(overload, pins))) for overload in op.overloads]
        # An option that chooses an overload suits only that one.
        if all(broken):
            raise OracleError("; or else ".join(dict.fromkeys(each[0].message for each in broken)))


def check_generated(op: Op, pins: Mapping[str, Scalar]) -> None:
    """Refuse `pins` that some call of the `op` may have, but its generated cases cannot, such as a high index."""
    for overload in op.overloads:
        if any(option_violations(overload, _options(overload, pins))):
            continue
        ndim = len(overload.batch(1)) + len(overload.main.core)
        for axis in overload.main.core_axes(ndim, _options(overload, pins)):
            if not -ndim <= axis < ndim:
                raise OracleError(
                    f"most generated cases have {ndim} axes, and so no axis {axis}; use {-ndim} to {ndim - 1}, or "
                    "give your own batch with --inputs"
                )
        for name, value in pins.items():
            integers = name in overload.tensors and not overload.tensors[name].real
            if (integers or (name in overload.options and type(value) is int)) and not _fits(overload, name, value):
                raise OracleError(
                    f"{name}={value} is no valid index or length in the generated cases, whose rows can be short; "
                    "leave it free, or give your own batch with --inputs"
                )


def _options(overload: Overload, pins: Mapping[str, Scalar]) -> dict[str, Scalar]:
    return {name: pins.get(name, value) for name, value in overload.defaults.items()}


def _fits(overload: Overload, name: str, value: Scalar) -> bool:
    """Whether the plainest case is valid with this one pin."""
    if not isinstance(value, int | float) or not float(value).is_integer():
        return False
    try:
        case = Plan(Scope(overload, DType.FLOAT32, pins={name: value})).plain()
    except IndexError:
        return False
    return not any(domain_violations(overload, case.tensors, case.options))
