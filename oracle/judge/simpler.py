"""Simpler versions of a case, for the shrinker to try."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

from oracle.spec.case import Case, Variant
from oracle.spec.dtypes import Array
from oracle.spec.op import Scalar
from oracle.spec.units import Units, described, direction


def complexity(values: Array) -> Array:
    """Low for numbers that a person would write: few digits, and near 1."""
    with np.errstate(all="ignore"):
        size = np.abs(values)
        decade = np.floor(np.log10(size))
        lead = size / 10.0 ** np.maximum(decade, -307)
        digits = sum(np.abs(np.round(lead, places) - lead) > 1e-7 for places in (0, 1, 2, 4))
        score = 1 + 3 * digits + np.abs(np.log10(size)) + 0.1 * (values < 0)
    return np.where(np.isfinite(score), score, np.where(values == 0, 0.1 * np.signbit(values), 2))


def bulkiness(case: Case) -> tuple[int, ...]:
    """What shrinking lowers."""
    main = case.arrays[case.overload.main.name]
    odd = sum(not is_plain(case, key) for key in case.arrays if key not in case.tensors)
    return case.variant is not Variant.PLAIN, main.size, len(case.settings), main.ndim, odd


def is_plain(case: Case, key: str) -> bool:
    """Whether a cotangent or a direction is as simple as `ones` makes it."""
    return bool(np.isin(case.arrays[key], (0, 1) if described(case.overload, key).core else (1,)).all())


def ones(case: Case, keys: Iterable[str]) -> Case:
    """Ones; or, in a row, where ones often cancel, the first basis vector."""
    arrays = {}
    for key in keys:
        array = case.arrays[key]
        basis = np.arange(array.size).reshape(array.shape) == 0
        arrays[key] = basis.astype(float) if described(case.overload, key).core else np.ones(array.shape)
    return case.updated(arrays)


def plain_variant(case: Case) -> Iterator[Case]:
    if case.variant is not Variant.PLAIN:
        yield replace(case, variant=Variant.PLAIN)


def plain_seeds(case: Case) -> Iterator[Case]:
    for key in case.arrays:
        if key not in case.tensors:
            yield ones(case, [key])


def fewer_units(case: Case, between: Iterable[Case] = ()) -> Iterator[Case]:
    """Single units and a flat batch; then those in `between`; then halves, and all but one, of each axis."""
    count, units = len(case.units), case.units
    if count > 1:
        for row in range(min(count, 6)):
            yield case.with_units(units.take([row]))
    if len(case.batch) > 1:
        yield case.with_units(units)
    grid = np.arange(count).reshape(case.batch)
    yield from between
    for axis, size in enumerate(case.batch):
        halves = [range((size + 1) // 2), range(size // 2, size)] if size > 1 else []
        singles = [[i for i in range(size) if i != out] for out in range(size)] if 2 < size <= 6 else []
        for kept in (*halves, *singles):
            index = np.take(grid, list(kept), axis=axis)
            yield case.with_units(units.take(index.ravel()), index.shape)


def fewer_classes(case: Case) -> Iterator[Case]:
    width = case.units.width
    if width > 1 and not case.overload.sizes:
        halves = [np.arange((width + 1) // 2), np.arange(width // 2, width)]
        singles = [np.delete(np.arange(width), out) for out in range(width)] if 2 < width <= 8 else []
        for kept in (*halves, *singles):
            if len(kept) > 1:
                yield case.with_units(with_classes(case, kept), case.batch)


def ends_of_row(case: Case) -> Iterator[Case]:
    """A few classes from each end of a wide row, from few to many."""
    width = case.units.width
    for count in (count for count in (2, 9, 33, 129, 513, 2049) if count < width and not case.overload.sizes):
        yield case.with_units(with_classes(case, np.r_[: count // 2, width - (count + 1) // 2 : width]), case.batch)


def periodic(case: Case) -> Iterator[Case]:
    """Rows as wide that repeat their first few classes, and so are short to write down."""
    if not any(getattr(tensor.domain, "simplex", False) for tensor in case.overload.tensors.values()):
        for period in (1, 8, 64):
            yield case.with_units(with_classes(case, np.arange(case.units.width) % period), case.batch)


def stepwise(case: Case) -> Iterator[Case]:
    """Rows as wide that are constant in a few blocks, at each block's maximum: a masked front or a late peak stays."""
    units, letter = case.units, case.overload.main.core[-1:]
    for blocks in (4, 64) if units.width > 64 else ():
        starts = np.arange(blocks) * units.width // blocks
        arrays = {}
        for key, array in units.arrays.items():
            tensor = described(units.overload, key)
            distribution = key in units.tensors and getattr(tensor.domain, "simplex", False)
            if tensor.real and tensor.core.endswith(letter) and not distribution:
                lengths = np.diff(starts, append=units.width)
                arrays[key] = np.repeat(np.maximum.reduceat(array, starts, axis=-1), lengths, axis=-1)
        yield case.with_units(units.updated(arrays), case.batch)


def with_classes(case: Case, kept: Array) -> Units:
    """Only the classes at `kept`. A label of another class becomes the last."""
    units, arrays, letter = case.units, {}, case.overload.main.core[-1]
    for key, array in units.arrays.items():
        tensor = described(units.overload, key)
        for axis in (axis for axis, each in enumerate(tensor.core, 1) if each == letter):
            array = np.take(array, kept, axis=axis)
        if getattr(tensor.domain, "of", None) == letter:
            moved = np.minimum(np.searchsorted(kept, array), len(kept) - 1)
            array = np.where(array == units.options.get("ignore_index"), array, moved)
        elif key in units.tensors and getattr(tensor.domain, "simplex", False):
            # The dropped mass goes to the last class, as far as the dtype can hold it.
            rest = np.clip(1 - array[..., :-1].sum(axis=-1, keepdims=True), 0, 1)
            array = np.concatenate([array[..., :-1], case.dtype.round(rest)], axis=-1)
        arrays[key] = array
    return replace(units, arrays=arrays)


def copies(case: Case, row: int, count: int) -> Case:
    batch = (*(1,) * (len(case.batch) - 1), count) if case.batch else case.overload.batch(count)
    return case.with_units(case.units.take(np.full(count, row)), batch)


def without(case: Case, name: str) -> Case:
    """With an optional tensor left out, or an option at its default."""
    if name in case.tensors:
        return replace(case, arrays={k: x for k, x in case.arrays.items() if k not in (name, direction(name))})
    return with_option(case, name, case.overload.defaults[name])


def with_option(case: Case, name: str, value: Scalar) -> Case:
    options = {**case.options, name: value}
    units = replace(case.units, options=options)
    if name == "ignore_index":
        target = units.arrays["target"]
        units = units.updated({"target": np.where(target == case.options[name], np.asarray(options[name]), target)})
    elif name != "reduction" and case.overload.main.axes is None:
        return replace(case, options=options)
    try:
        return case.with_units(units, case.batch)
    except np.exceptions.AxisError:
        return case
