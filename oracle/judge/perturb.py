"""A witness with its numbers changed in one way, for a diagnosis to try. Shapes stay, so nothing is compiled anew."""

from collections.abc import Collection, Iterator

import numpy as np

from oracle.cases.scope import has_soft_labels, with_hard_labels
from oracle.cases.values import anchors
from oracle.spec.case import Case
from oracle.spec.domains import Classes, Interval
from oracle.spec.dtypes import Array
from oracle.spec.units import Units, per_unit


def _ramp(array: Array) -> Array:
    """From 1 up to 2, so that each element moves by its own amount and ties break."""
    return 1 + np.arange(array.size).reshape(array.shape) / array.size


def _to_each_side(case: Case, step: Array) -> Iterator[Case]:
    name = case.overload.main.name
    return (case.updated({name: case.dtype.round(case.arrays[name] + way * step)}) for way in (-1, 1))


def off_the_landmark(case: Case) -> Iterator[Case]:
    """The `case` with its main tensor moved a little to each side."""
    distance = float(np.abs(case.units.position).max(initial=0))
    return _to_each_side(case, (distance or 1) / 32 * _ramp(case.arrays[case.overload.main.name]))


def by_a_few_ulps(case: Case) -> Iterator[Case]:
    """The `case` with its main tensor moved by a few ULPs to each side."""
    main = case.arrays[case.overload.main.name]
    # Clear of the subnormals, which may be flushed.
    step = np.maximum(case.dtype.ulp(np.nan_to_num(main)), 2 * case.dtype.tiny)
    return _to_each_side(case, step * (1 + np.arange(main.size).reshape(main.shape) % 4))


def unmasked(case: Case) -> Case:
    """The `case` with its smallest finite number in place of each mask."""
    masks = {name: x for name, x in case.tensors.items() if case.overload.tensors[name].masked}
    return case.updated({k: np.where(x == -np.inf, x[np.isfinite(x)].min(initial=-1), x) for k, x in masks.items()})


def centred(case: Case) -> Iterator[Case]:
    """The `case` without its large common offset, if it has one."""
    main = case.overload.main
    if main.relative_to is None or len(case.units) != 1:
        return
    origin = case.arrays[main.name].max() if main.relative_to == "max" else case.arrays[main.relative_to]
    names = [
        name
        for name, each in case.overload.tensors.items()
        if name == main.relative_to or each.relative_to == main.relative_to
    ]
    if np.abs(origin).max() > 16:
        yield case.updated({name: case.dtype.round(case.arrays[name] - origin) for name in names})


def tamed(case: Case, pinned: Collection[str]) -> Iterator[Case]:
    """The `case` with each natural variable that is not `pinned` at an ordinary size, with its own sign.

    Zeros go down, and then up.
    """
    units = case.units
    # An origin comes before the tensors that are measured from it.
    data = sorted(
        (units.overload.tensors[name] for name in units.reals), key=lambda tensor: tensor.relative_to is not None
    )
    for side in (-1, 1):
        arrays: dict[str, Array] = {}
        for tensor in data:
            domain, array = tensor.domain, units.arrays[tensor.name]
            assert isinstance(domain, Interval)
            if tensor.factor or domain.simplex or not tensor.continuous or tensor.name in pinned:
                continue
            natural = units.natural(tensor.name)
            size = np.clip(np.abs(natural), 1 / 16, 2)
            size = np.where(size == np.abs(natural), size, size * _ramp(array[:1]))
            origin = arrays.get(tensor.relative_to or "", units.arrays.get(tensor.relative_to or "", 0))
            tame = case.dtype.round(origin + np.where(natural == 0, side, np.sign(natural)) * size)
            inside = domain.contains(tame) & (domain.high - tame >= 1 / 16)
            kept = np.isin(array, domain.hard) | ~np.isfinite(array)
            arrays[tensor.name] = np.where(kept, array, np.where(inside, tame, anchors(domain)[-1]))
        yield case.with_units(units.updated(arrays), case.batch)


def ignored_rows(units: Units) -> Array:
    """Which of the `units` have an ignored label."""
    labels, ignored = units.overload.labels, units.overload.ignored_label(units.options)
    if labels is None or ignored is None or labels.name not in units.arrays:
        return np.zeros(len(units), bool)
    return per_unit(units.arrays[labels.name] == ignored, np.logical_or, False)


def with_labels_kept(case: Case) -> Iterator[Case]:
    """The `case` with a real label in each ignored row, if it has such rows."""
    labels, units = case.overload.labels, case.units
    if labels and ignored_rows(units).any():
        ignored = case.overload.ignored_label(case.options)
        kept = np.where(units.arrays[labels.name] == ignored, int(ignored == 0), units.arrays[labels.name])
        yield case.with_units(units.updated({labels.name: kept}), case.batch, case.copies)


def hardened(case: Case) -> Iterator[Case]:
    """The `case` with hard labels, if it has soft ones."""
    if has_soft_labels(case.units):
        yield case.with_units(with_hard_labels(case.units), case.batch, case.copies)


def with_distinct_labels(case: Case) -> Iterator[Case]:
    """The `case` with no class named twice, if one is and there are enough classes."""
    labels, units = case.overload.labels, case.units
    if labels and isinstance(labels.domain, Classes) and case.copies == 1 and not ignored_rows(units).any():
        own = units.arrays[labels.name]
        if len(np.unique(own)) < own.size <= (classes := units.sizes[labels.domain.of]):
            distinct = (own.flat[0] + np.arange(own.size).reshape(own.shape)) % classes
            yield case.with_units(units.updated({labels.name: distinct}), case.batch)
