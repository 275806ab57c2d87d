"""Users' arguments, matched to a form of an op and checked."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from oracle.case import Case
from oracle.constraints import Violation, domain_violations, option_violations, shape_violations
from oracle.dtypes import Array, DType
from oracle.errors import OracleError, unknown
from oracle.spec import Form, Op, Options
from oracle.units import COTANGENT, Units, direction, flatten, split_shape, unflatten


def refuse(violations: Iterable[Violation]) -> None:
    for violation in violations:
        raise OracleError(violation.message)


def bind(op: Op, arguments: Mapping[str, Any], convert: Callable[[Any], Any]) -> tuple[Form, dict[str, Any], Options]:
    """The form that the arguments fit, its tensors after `convert`, and all of its options."""
    known = dict.fromkeys(each.name for form in op.forms for each in form.parameters)
    given = {"self" if key == "input" and "self" in known else key: value for key, value in arguments.items()}
    for name in given:
        if name not in known:
            raise unknown(f"{op.name} argument", name, known)
    errors = []
    for form in op.forms:
        try:
            return form, *_bind_form(form, given, convert)
        except OracleError as error:
            errors.append(str(error))
    raise OracleError("; or else ".join(dict.fromkeys(errors)))


def _bind_form(form: Form, given: Mapping[str, Any], convert: Callable[[Any], Any]) -> tuple[dict[str, Any], Options]:
    if missing := [name for name in form.required if given.get(name) is None]:
        raise OracleError(f"missing {' and '.join(missing)}; pass {', '.join(form.required)}")
    tensors = {name: convert(given[name]) for name in form.tensors if given.get(name) is not None}
    # Whole numbers are fine as reals: [0, 1] is how people type labels.
    tensors = {name: x * 1.0 if form.tensors[name].real else x for name, x in tensors.items()}
    options = {name: given.get(name, default) for name, default in form.defaults.items()}
    refuse(option_violations(form, options))
    refuse(shape_violations(form, tensors, options))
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
    form, tensors, options = bind(op, {k: v for k, v in arguments.items() if k not in seeds}, as_array)
    arrays = {name: dtype.round(x) if form.tensors[name].real else np.asarray(x) for name, x in tensors.items()}
    refuse(domain_violations(form, arrays, options))
    batch, _ = split_shape(form.main, arrays[form.main.name].shape, options)
    units = Units(form, {name: flatten(form.tensors[name], x, batch, options) for name, x in arrays.items()}, options)
    unreduced = np.ones((len(units), *(units.sizes[letter] for letter in form.output)))
    ones = {direction(name): np.ones(arrays[name].shape) for name in form.differentiable if name in arrays}
    ones[COTANGENT] = np.ones(()) if form.summed(options) else unflatten(form.result, unreduced, batch, options)
    for key, value in seeds.items():
        if key not in ones:
            raise unknown(f"{op.name} argument", key, ones)
        if (seed := dtype.round(as_array(value))).shape not in ((), ones[key].shape):
            raise OracleError(f"{key} must have the shape {ones[key].shape}, not {seed.shape}")
        ones[key] = ones[key] * seed
    return Case(form, dtype, arrays | ones, options)
