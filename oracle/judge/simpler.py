"""Simpler versions of a case, for the shrinker to try."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

from oracle.cases.scope import Scope
from oracle.spec.case import Case, Variant
from oracle.spec.domains import Integers
from oracle.spec.dtypes import Array
from oracle.spec.op import Scalar, Tensor
from oracle.spec.quantity import direction
from oracle.spec.units import Units, described

#: What one more digit adds to a number's complexity, where a factor of ten adds 1.
DIGIT = 3
#: The lengths that a fault is tried at: one past each usual block size.
LENGTHS = (2, 3, 4, 8, 16, 17, 32, 33, 64, 65, 129, 257, 1025, 2049, 4097, 1 << 14, 1 << 16, 1 << 18, 1 << 20)
#: Up to this many copies of a unit are laid out one by one, so that later passes can change each.
WRITTEN_UNITS = 64
#: The widths that a wide row is tried at. A row of the second is short enough to write down.
_WIDTHS = (2, 9, 33, 129, 513, 2049)
#: Up to this length, each unit or class is left out in turn.
_SHORT = 8
#: A long axis is tried as repeats of so many of its first places.
_PERIODS = (8, 61)


def complexity(values: Array) -> Array:
    """For each of the `values`, a number that is low if a person would write it: it has few digits, and is near 1."""
    with np.errstate(all="ignore"):
        size = np.abs(values)
        decade = np.floor(np.log10(size))
        lead = size / 10.0 ** np.maximum(decade, -307)
        digits = sum(np.abs(np.round(lead, places) - lead) > 1e-7 for places in (0, 1, 2, 4))
        score = 1 + DIGIT * digits + np.abs(np.log10(size)) + 0.1 * (values < 0)
    return np.where(np.isfinite(score), score, np.where(values == 0, 0.1 * np.signbit(values), 2))


def bulkiness(case: Case) -> tuple[int, ...]:
    """The order in which cases are simpler than each other. Shrinking lowers it."""
    main = case.arrays[case.overload.main.name]
    odd_seeds = sum(not is_plain(case, key) for key in case.arrays if key not in case.tensors)
    others = sum(array.size for name, array in case.tensors.items() if case.shared(name) and array.ndim > 1)
    return case.variant is not Variant.PLAIN, case.size + others, main.size, len(case.settings), main.ndim, odd_seeds


def is_plain(case: Case, key: str) -> bool:
    """Whether the `case`'s cotangent or direction under `key` is as simple as `ones` makes it."""
    return bool(np.isin(case.arrays[key], (0, 1) if described(case.overload, key).core else (1,)).all())


def ones(case: Case, keys: Iterable[str]) -> Case:
    """The `case` with ones under the `keys`. In a row, where ones often cancel, it is the first basis vector."""
    arrays = {}
    for key in keys:
        array = case.arrays[key]
        basis = np.arange(array.size).reshape(array.shape) == 0
        arrays[key] = basis.astype(float) if described(case.overload, key).core else np.ones(array.shape)
    return case.updated(arrays)


def plain_variant(case: Case) -> Iterator[Case]:
    """The `case` as a plain call, if it is not one."""
    if case.variant is not Variant.PLAIN:
        yield replace(case, variant=Variant.PLAIN)


def plain_seeds(case: Case) -> Iterator[Case]:
    """The `case` with each of its cotangent and directions made plain in turn."""
    return (ones(case, [key]) for key in case.arrays if key not in case.tensors and not is_plain(case, key))


def fewer_units(case: Case, between: Iterable[Case] = ()) -> Iterator[Case]:
    """Single units of the `case` and a flat batch, then those in `between`, then parts of each axis."""
    count, units = len(case.units), case.units
    if case.copies > 1:
        yield from (
            case.with_units(units, case.batch, copies)
            for copies in sorted({1, case.copies // 16 or 1, case.copies // 2})
        )
    if count > 1 and case.copies == 1:
        yield from (case.with_units(units.take([row])) for row in range(min(count, 6)))
    if len(case.batch) > 1:
        yield case.with_units(units, copies=case.copies)
    yield from between
    grid = np.arange(count).reshape(case.batch)
    for axis, size in enumerate(case.batch):
        for kept in _parts(size):
            index = np.take(grid, kept, axis=axis)
            yield case.with_units(units.take(index.ravel()), index.shape, case.copies)


def _parts(size: int) -> list[Array]:
    """Each half of an axis and, if it is short, all but each one of its places."""
    halves = [np.arange((size + 1) // 2), np.arange(size // 2, size)] if size > 1 else []
    return halves + [np.delete(np.arange(size), out) for out in range(size) if 2 < size <= _SHORT]


def repeated(case: Case, units: Units, count: int) -> Case:
    """A call like the `case` on about `count` units, which are the `units` over and over."""
    copies = -(-count // len(units))
    if count <= WRITTEN_UNITS:
        units, copies = units.take(np.arange(count) % len(units)), 1
    batch = (len(units), *(1,) * (len(case.batch) - 1)) if copies > 1 else (*(1,) * (len(case.batch) - 1), len(units))
    return case.with_units(units, batch if case.batch else case.overload.batch(len(units)), copies if case.batch else 1)


def _free_letters(case: Case) -> list[str]:
    """The core axes whose sizes nothing else depends on."""
    overload = case.overload
    is_structured = any(isinstance(each.domain, Integers) or each.derived for each in overload.tensors.values())
    if is_structured or overload.whole or set(overload.output) - set(overload.main.core):
        return []
    letters = dict.fromkeys(letter for name in case.tensors for letter in overload.tensors[name].core[::-1])
    return [letter for letter in letters if letter not in overload.fixed]


def fewer_classes(case: Case) -> Iterator[Case]:
    """The `case` with a part of one of its core axes."""
    if case.overload.whole:
        yield from case.overload.whole.smaller(case)
    for letter in _free_letters(case):
        yield from (with_classes(case, letter, kept) for kept in _parts(case.units.sizes[letter]) if len(kept) > 1)


def narrowings(case: Case, scope: Scope, errors: Array | None = None) -> Iterator[Case]:
    """The `case` with only those classes of a wide row that are likeliest to matter, from few to many.

    Widths are those that the `scope` allows. `errors` are those of a result that has the row's shape.
    """
    for letter in _free_letters(case):
        if (size := case.units.sizes[letter]) > _WIDTHS[2]:
            is_last = letter == case.overload.main.core[-1:]
            ranked = _by_importance(case.units, letter, errors if is_last else None)
            widths = dict.fromkeys(scope.width(width) if is_last else width for width in _WIDTHS)
            yield from (with_classes(case, letter, np.sort(ranked[:width])) for width in widths if width < size)


def _by_importance(units: Units, letter: str, errors: Array | None = None) -> Array:
    """The places along an axis: the labels, the worst error, what is not finite, the extremes, the ends, the rest."""
    size, main = units.sizes[letter], units.overload.main
    places = []
    for name, array in units.tensors.items():
        tensor = units.overload.tensors[name]
        if getattr(tensor.domain, "of", None) == letter:
            places.append(array.ravel())
        elif _is_distribution(tensor) and tensor.core.endswith(letter):
            places.append(array.reshape(-1, size).argmax(axis=1))
    if errors is not None:
        places.append(errors.reshape(-1, size).max(axis=0).argmax(keepdims=True))
    rest = np.arange(size)
    if main.core.endswith(letter):
        rows = units.arrays[main.name].reshape(-1, size)
        finite = np.where(np.isfinite(rows), rows, np.median(rows[np.isfinite(rows)]) if np.isfinite(rows).any() else 0)
        odd = [np.flatnonzero(mask.any(axis=0))[:1] for mask in (np.isnan(rows), rows == np.inf, rows == -np.inf)]
        rest = np.argsort(-finite.max(axis=0))
        places += [*odd, finite.argmax(axis=1), rest[:2], finite.argmin(axis=1)]
    ranked = np.concatenate([*places, [0, size - 1], rest])
    ranked = ranked[(ranked >= 0) & (ranked < size)]
    return np.asarray(ranked[np.sort(np.unique(ranked, return_index=True)[1])])


def _is_distribution(tensor: Tensor) -> bool:
    return bool(getattr(tensor.domain, "simplex", False))


def shorter_to_write(case: Case) -> Iterator[Case]:
    """Rows as wide as the `case`'s that take few numbers to write down.

    First they are level, but for their masks and their most important classes. Then they repeat their first classes.
    """
    units, letter = case.units, case.overload.main.core[-1:]
    for other in _free_letters(case):
        if other != letter and (size := units.sizes[other]) > _WIDTHS[-2]:
            yield from (with_classes(case, other, np.arange(size) % each, moves_labels=False) for each in _PERIODS)
    if units.width <= WRITTEN_UNITS or letter not in _free_letters(case):
        return
    is_kept = np.isin(np.arange(units.width), _by_importance(units, letter)[: _WIDTHS[1]])
    level = {}
    for key, array in units.arrays.items():
        tensor = described(units.overload, key)
        if tensor.real and tensor.core.endswith(letter) and not (key in units.tensors and _is_distribution(tensor)):
            is_free = np.isfinite(array) & ~is_kept
            level[key] = np.where(is_free, case.dtype.round(_level(array, is_free, bool(tensor.masked))), array)
    yield case.with_units(units.updated(level), case.batch, case.copies)
    if not any(map(_is_distribution, case.overload.tensors.values())):
        yield from (
            with_classes(case, letter, np.arange(units.width) % period, moves_labels=False) for period in _PERIODS
        )


def _level(rows: Array, among: Array, are_logits: bool) -> Array:
    """One number for each row that stands for those `among` it. For logits, it keeps their total probability."""
    count = np.maximum(among.sum(axis=-1, keepdims=True), 1)
    if not are_logits:
        return np.asarray(np.sqrt(np.where(among, rows * rows, 0).sum(axis=-1, keepdims=True) / count))
    return np.asarray(np.logaddexp.reduce(np.where(among, rows, -np.inf), axis=-1, keepdims=True) - np.log(count))


def with_classes(case: Case, letter: str, kept: Array, *, moves_labels: bool = True) -> Case:
    """The `case` with only the places `kept` of the core axis `letter`. Its labels follow, if it `moves_labels`."""
    units, arrays = case.units, {}
    for key in units.arrays:
        tensor, array = described(units.overload, key), units.once(key)
        for axis in (axis for axis, each in enumerate(tensor.core, 1) if each == letter):
            array = np.take(array, kept, axis=axis)
        if getattr(tensor.domain, "of", None) == letter and moves_labels:
            moved = np.minimum(np.searchsorted(kept, array), len(kept) - 1)
            array = np.where(array == units.overload.ignored_label(units.options), array, moved)
        elif key in units.tensors and _is_distribution(tensor) and tensor.core.endswith(letter):
            # The dropped mass goes to the last class, as far as the dtype can hold it.
            rest = np.clip(1 - array[..., :-1].sum(axis=-1, keepdims=True), 0, 1)
            array = np.concatenate([array[..., :-1], case.dtype.round(rest)], axis=-1)
        arrays[key] = np.broadcast_to(array, (len(units), *array.shape[1:]))
    return case.with_units(replace(units, arrays=arrays), case.batch, case.copies)


def without(case: Case, name: str) -> Case:
    """The `case` with the optional tensor `name` left out, or with that option at its default."""
    if name in case.tensors:
        return replace(case, arrays={k: x for k, x in case.arrays.items() if k not in (name, direction(name))})
    return with_option(case, name, case.overload.defaults[name])


def with_option(case: Case, name: str, value: Scalar) -> Case:
    """The `case` with the `value` for the option `name`, laid out as that value asks."""
    overload, options = case.overload, {**case.options, name: value}
    units = replace(case.units, options=options)
    if name == overload.ignore_option and overload.labels:
        labels = units.arrays[overload.labels.name]
        units = units.updated({overload.labels.name: np.where(labels == case.options[name], np.asarray(value), labels)})
    elif name != "reduction" and overload.main.axes is None:
        return replace(case, options=options)
    try:
        return case.with_units(units, case.batch, case.copies)
    except np.exceptions.AxisError:
        return case
