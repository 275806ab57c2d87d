"""Invalid calls: valid ones with one thing changed, kept if they break just the constraint that was aimed at."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np

from oracle.constraints import domain_violations, violations
from oracle.domains import Interval
from oracle.dtypes import Array
from oracle.generation.sample import Sample
from oracle.spec import Form, Op, Option, Scalar, Tensor, parameter_names

#: The constraint that is aimed at, the way to break it, and the arguments to replace.
Change: TypeAlias = tuple[str, str, Mapping[str, Any]]


def broken(op: Op, samples: Iterable[Sample], each_way: int | None = None) -> Iterator[Sample]:
    """Each way of breaking each constraint, on at most `each_way` of the samples. None repeats another."""
    made, seen = Counter[object](), set[object]()
    for sample in samples:
        for constraint, way, arguments in _changes(sample):
            if made[way_key := (sample.form, constraint, way)] == each_way:
                continue
            changed = _changed(sample, constraint, arguments)
            if (key := (constraint, changed.signature)) not in seen and _breaks_only(op, changed):
                seen.add(key)
                made[way_key] += 1
                yield changed


def _changed(sample: Sample, constraint: str, arguments: Mapping[str, Any]) -> Sample:
    tensors = {name: np.array(arguments.get(name, array), order="C") for name, array in sample.tensors.items()}
    options = {**sample.options, **{name: value for name, value in arguments.items() if name not in tensors}}
    return replace(sample, tensors=tensors, options=options, breaks=constraint)


def _breaks_only(op: Op, sample: Sample) -> bool:
    form, tensors, options = sample.form, sample.tensors, sample.all_options
    if [each.constraint for each in violations(form, tensors, options)] != [sample.breaks]:
        return False
    # `violations` stops short of the domains, which a cast may leave as well.
    if str(sample.breaks).endswith(".dtype") and any(domain_violations(form, tensors, options)):
        return False
    return not any(_fits(other, sample) for other in op.forms if other is not form)


def _fits(form: Form, sample: Sample) -> bool:
    """Whether it is a valid call of this other form, as float targets are of cross-entropy's."""
    if not set(form.required) <= set(sample.tensors) <= set(form.tensors):
        return False
    options = {name: sample.options.get(name, default) for name, default in form.defaults.items()}
    return not violations(form, sample.tensors, options)


def _changes(sample: Sample) -> Iterator[Change]:
    form = sample.form
    for name in sample.options:
        for way, value in _bad_options(form.options[name]).items():
            yield f"{name}.domain", way, {name: value}
        if form.main.axes and name in parameter_names(form.main.axes):
            yield f"{form.main.name}.rank", name, {name: sample.tensors[form.main.name].ndim}
    for rule in form.rules:
        if set(rule.broken) <= set(sample.options):
            yield rule.name, "", rule.broken
    # In an empty call, a library may rightly return before it looks at anything.
    if not sample.empty:
        yield from _bad_layouts(sample)
        for name, array in sample.tensors.items():
            yield from _bad_tensors(form.tensors[name], array, sample)


def _bad_options(option: Option) -> dict[str, Scalar]:
    if option.domain:
        return {**_outside(option.domain)} or {"text": "one"}
    if isinstance(option.default, str):
        return {"unlisted": "unlisted"}
    if type(option.default) is int:
        return {"unlisted": max(map(int, filter(None, option.values)), default=0) + 1} if option.closed else {"": 0.5}
    # Python takes anything as a truth value.
    return {}


def _outside(domain: Interval) -> dict[str, float]:
    found = {"below": domain.low - 0.5, "above": domain.high + 0.5}
    if domain.above:
        found["at the open end"] = float(domain.low)
    if domain.discrete:
        found["between the labels"] = (domain.low + domain.high) / 2
    return {way: value for way, value in found.items() if math.isfinite(value)}


def _bad_tensors(tensor: Tensor, array: Array, sample: Sample) -> Iterator[Change]:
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
    if tensor is not sample.form.main:
        yield f"{name}.shape", "one more axis", {name: np.stack([array, array])}
        # From size 1, the other tensors would broadcast to it, which is another mistake.
        if array.ndim and array.shape[-1] > 1:
            yield f"{name}.shape", "longer", {name: np.concatenate([array, array[..., :1]], axis=-1)}
        if array.ndim > 1 and array.shape[0] > 2:
            yield f"{name}.shape", "shorter", {name: array[1:]}


def _core_size(sample: Sample) -> int:
    """The largest size of a core axis of the main tensor, which bounds labels and lengths."""
    array = sample.tensors[sample.form.main.name]
    return max((array.shape[axis] for axis in sample.form.main.core_axes(array.ndim, sample.all_options)), default=1)


def _bad_layouts(sample: Sample) -> Iterator[Change]:
    """Changes to all the tensors together, so that they still agree with each other."""
    form, options, main = sample.form, sample.all_options, sample.form.main
    batched = {name: x for name, x in sample.tensors.items() if not form.shared(form.tensors[name], options)}
    yield f"{main.name}.rank", "higher", {name: x[None] for name, x in batched.items()}
    yield f"{main.name}.rank", "lower", {name: x[0] for name, x in batched.items() if x.ndim}
    if sample.tensors[main.name].ndim > len(main.core):
        yield f"{main.name}.size", "no units", {name: x[:0] for name, x in batched.items() if x.ndim}
    if main.core and all(form.tensors[name].real for name in sample.tensors):
        for way, kept in (("no columns", 0), ("one column fewer", -1)):
            cut = {name: _cut(form.tensors[name], x, kept, sample) for name, x in sample.tensors.items()}
            yield f"{main.name}.size", way, cut


def _cut(tensor: Tensor, array: Array, kept: int, sample: Sample) -> Array:
    for letter, axis in zip(tensor.core, tensor.core_axes(array.ndim, sample.all_options), strict=True):
        if letter == sample.form.main.core[-1]:
            array = np.take(array, np.arange(array.shape[axis])[:kept], axis=axis)
    return array
