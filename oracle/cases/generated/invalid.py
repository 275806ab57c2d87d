"""Invalid calls: valid ones with one thing changed, kept if they break just the constraint that was aimed at."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np

from oracle.cases.generated.call import GeneratedCall
from oracle.spec.constraints import domain_violations, violations
from oracle.spec.domains import Interval
from oracle.spec.dtypes import Array
from oracle.spec.op import Op, Option, Overload, Scalar, Tensor, parameter_names

#: The constraint that is aimed at, the way to break it, and the arguments to replace.
Change: TypeAlias = tuple[str, str, Mapping[str, Any]]


def broken(op: Op, samples: Iterable[GeneratedCall], each_way: int | None = None) -> Iterator[GeneratedCall]:
    """Each way of breaking each constraint, on at most `each_way` of the samples. None repeats another."""
    made, seen = Counter[object](), set[object]()
    for sample in samples:
        for constraint, way, arguments in _changes(sample):
            if made[way_key := (sample.overload, constraint, way)] == each_way:
                continue
            changed = _changed(sample, constraint, arguments)
            if (key := (constraint, changed.signature)) not in seen and _breaks_only(op, changed):
                seen.add(key)
                made[way_key] += 1
                yield changed


def _changed(sample: GeneratedCall, constraint: str, arguments: Mapping[str, Any]) -> GeneratedCall:
    tensors = {name: np.array(arguments.get(name, array), order="C") for name, array in sample.tensors.items()}
    options = {**sample.options, **{name: value for name, value in arguments.items() if name not in tensors}}
    return replace(sample, tensors=tensors, options=options, breaks=constraint)


def _breaks_only(op: Op, sample: GeneratedCall) -> bool:
    overload, tensors, options = sample.overload, sample.tensors, sample.all_options
    if [each.constraint for each in violations(overload, tensors, options)] != [sample.breaks]:
        return False
    # `violations` stops short of the domains, which a cast may leave as well.
    if str(sample.breaks).endswith(".dtype") and any(domain_violations(overload, tensors, options)):
        return False
    return not any(_fits(other, sample) for other in op.overloads if other is not overload)


def _fits(overload: Overload, sample: GeneratedCall) -> bool:
    """Whether it is a valid call of this other overload, as float targets are of cross-entropy's."""
    if not set(overload.required) <= set(sample.tensors) <= set(overload.tensors):
        return False
    options = {name: sample.options.get(name, default) for name, default in overload.defaults.items()}
    return not violations(overload, sample.tensors, options)


def _changes(sample: GeneratedCall) -> Iterator[Change]:
    overload = sample.overload
    for name in sample.options:
        for way, value in _bad_options(overload.options[name]).items():
            yield f"{name}.domain", way, {name: value}
        if overload.main.axes and name in parameter_names(overload.main.axes):
            yield f"{overload.main.name}.rank", name, {name: sample.tensors[overload.main.name].ndim}
    for rule in overload.rules:
        if set(rule.broken) <= set(sample.options):
            yield rule.name, "", rule.broken
    # In an empty call, a library may rightly return before it looks at anything.
    if not sample.empty:
        yield from _bad_layouts(sample)
        for name, array in sample.tensors.items():
            yield from _bad_tensors(overload.tensors[name], array, sample)


def _bad_options(option: Option) -> dict[str, Scalar]:
    if option.domain:
        return {**_outside(option.domain)} or {"text": "one"}
    if isinstance(option.default, str):
        return {"unlisted": "unlisted"}
    if type(option.default) is int:
        return {"unlisted": max(x for x in option.values if isinstance(x, int)) + 1} if option.closed else {"": 0.5}
    # Python takes anything as a truth value.
    return {}


def _outside(domain: Interval) -> dict[str, float]:
    found = {"below": domain.low - 0.5, "above": domain.high + 0.5}
    if domain.above:
        found["at the open end"] = float(domain.low)
    if domain.discrete:
        found["between the labels"] = (domain.low + domain.high) / 2
    return {way: value for way, value in found.items() if math.isfinite(value)}


def _bad_tensors(tensor: Tensor, array: Array, sample: GeneratedCall) -> Iterator[Change]:
    name = tensor.name
    outside: Mapping[str, float]
    if isinstance(tensor.domain, Interval):
        outside = _outside(tensor.domain)
        yield f"{name}.dtype", "", {name: np.ceil(np.nan_to_num(array.astype(float), neginf=0)).astype(np.int64)}
    else:
        # Only just outside: a kernel that does not check will read there. -1 is a common padding.
        outside = {"below": -2, "at the size": _core_size(sample), "past the size": _core_size(sample) + 1}
        yield f"{name}.dtype", "", {name: sample.dtype.cast(array)}
    for way, value in outside.items():
        spoiled = array.copy()
        spoiled.flat[0] = value
        yield f"{name}.domain", way, {name: spoiled}
    if tensor is not sample.overload.main:
        yield f"{name}.shape", "one more axis", {name: np.stack([array, array])}
        # From size 1, the other tensors would broadcast to it, which is another mistake.
        if array.ndim and array.shape[-1] > 1:
            yield f"{name}.shape", "longer", {name: np.concatenate([array, array[..., :1]], axis=-1)}
        if array.ndim > 1 and array.shape[0] > 2:
            yield f"{name}.shape", "shorter", {name: array[1:]}


def _core_size(sample: GeneratedCall) -> int:
    """The largest size of a core axis of the main tensor, which bounds labels and lengths."""
    array = sample.tensors[sample.overload.main.name]
    return max(
        (array.shape[axis] for axis in sample.overload.main.core_axes(array.ndim, sample.all_options)), default=1
    )


def _bad_layouts(sample: GeneratedCall) -> Iterator[Change]:
    """Changes to all the tensors together, so that they still agree with each other."""
    overload, options, main = sample.overload, sample.all_options, sample.overload.main
    batched = {name: x for name, x in sample.tensors.items() if not overload.shared(overload.tensors[name], options)}
    yield f"{main.name}.rank", "higher", {name: x[None] for name, x in batched.items()}
    yield f"{main.name}.rank", "lower", {name: x[0] for name, x in batched.items() if x.ndim}
    if sample.tensors[main.name].ndim > len(main.core):
        yield f"{main.name}.size", "no units", {name: x[:0] for name, x in batched.items() if x.ndim}
    if main.core and all(overload.tensors[name].real for name in sample.tensors):
        for way, kept in (("no columns", 0), ("one column fewer", -1)):
            cut = {name: _cut(overload.tensors[name], x, kept, sample) for name, x in sample.tensors.items()}
            yield f"{main.name}.size", way, cut


def _cut(tensor: Tensor, array: Array, kept: int, sample: GeneratedCall) -> Array:
    for letter, axis in zip(tensor.core, tensor.core_axes(array.ndim, sample.all_options), strict=True):
        if letter == sample.overload.main.core[-1]:
            array = np.take(array, np.arange(array.shape[axis])[:kept], axis=axis)
    return array
