"""Users' arguments, matched to an overload of an op and checked."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from oracle.errors import OracleError, unknown
from oracle.spec.case import Case
from oracle.spec.constraints import Violation, domain_violations, option_violations, shape_violations
from oracle.spec.dtypes import Array, DType
from oracle.spec.op import Op, Options, Overload, option_value
from oracle.spec.units import COTANGENT, Units, direction, flatten, split_shape, unflatten


def refuse(violations: Iterable[Violation]) -> None:
    for violation in violations:
        raise OracleError(violation.message)


def bind(
    op: Op, arguments: Mapping[str, Any], convert: Callable[[Any], Any]
) -> tuple[Overload, dict[str, Any], Options]:
    """The overload that the arguments fit, its tensors after `convert`, and all of its options."""
    known = dict.fromkeys(each.name for overload in op.overloads for each in overload.parameters)
    given = {"self" if key == "input" and "self" in known else key: value for key, value in arguments.items()}
    for name in given:
        if name not in known:
            raise unknown(f"{op.name} argument", name, known)
    errors = []
    for overload in op.overloads:
        try:
            return overload, *_bind_overload(overload, given, convert)
        except OracleError as error:
            errors.append(str(error))
    raise OracleError("; or else ".join(dict.fromkeys(errors)))


def _bind_overload(
    overload: Overload, given: Mapping[str, Any], convert: Callable[[Any], Any]
) -> tuple[dict[str, Any], Options]:
    if missing := [name for name in overload.required if given.get(name) is None]:
        raise OracleError(f"missing {' and '.join(missing)}; pass {', '.join(overload.required)}")
    tensors = {name: convert(given[name]) for name in overload.tensors if given.get(name) is not None}
    # Whole numbers are fine as reals: [0, 1] is how people type labels.
    tensors = {name: x * 1.0 if overload.tensors[name].real else x for name, x in tensors.items()}
    options = {name: option_value(given.get(name, default)) for name, default in overload.defaults.items()}
    refuse(option_violations(overload, options))
    refuse(shape_violations(overload, tensors, options))
    return tensors, options


def as_array(value: Any) -> Array:
    """A number, nested list or any framework's tensor, as float64 or int64."""
    if hasattr(value, "detach"):
        value = value.detach().cpu()
        value = (value.double() if value.is_floating_point() else value).numpy()
    try:
        array = np.asarray(value)
        if array.dtype.kind not in "USO":
            return array.astype(np.int64 if array.dtype.kind in "iub" else np.float64)
    except ValueError:
        pass
    raise OracleError(f"{str(value)[:60]!r} is not a tensor; give a number or a rectangular list such as [0, -inf]")


def case_from(op: Op, arguments: Mapping[str, Any], dtype: DType) -> Case:
    """A checked case, rounded to the dtype. The cotangent and the directions are ones unless they are given."""
    seeds = {key: value for key, value in arguments.items() if key == COTANGENT or key.startswith(direction(""))}
    overload, tensors, options = bind(op, {k: v for k, v in arguments.items() if k not in seeds}, as_array)
    arrays = {name: dtype.round(x) if overload.tensors[name].real else np.asarray(x) for name, x in tensors.items()}
    refuse(domain_violations(overload, arrays, options))
    batch, _ = split_shape(overload.main, arrays[overload.main.name].shape, options)
    units = Units(
        overload, {name: flatten(overload.tensors[name], x, batch, options) for name, x in arrays.items()}, options
    )
    unreduced = np.ones((len(units), *(units.sizes[letter] for letter in overload.output)))
    ones = {direction(name): np.ones(arrays[name].shape) for name in overload.differentiable if name in arrays}
    ones[COTANGENT] = np.ones(()) if overload.summed(options) else unflatten(overload.result, unreduced, batch, options)
    for key, value in seeds.items():
        if key not in ones:
            raise unknown(f"{op.name} argument", key, ones)
        if (seed := dtype.round(as_array(value))).shape not in ((), ones[key].shape):
            raise OracleError(f"{key} must have the shape {ones[key].shape}, not {seed.shape}")
        ones[key] = ones[key] * seed
    return Case(overload, dtype, arrays | ones, options)
