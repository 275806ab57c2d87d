"""A witness with its numbers changed in one way, for a diagnosis to try. Shapes stay, so nothing is compiled anew."""

from collections.abc import Collection, Iterator

import numpy as np

from oracle.cases.values import anchors
from oracle.spec.case import Case
from oracle.spec.domains import Interval
from oracle.spec.dtypes import Array


def _ramp(array: Array) -> Array:
    """From 1 up to 2, so that each element moves by its own amount and ties break."""
    return 1 + np.arange(array.size).reshape(array.shape) / array.size


def _to_each_side(case: Case, step: Array) -> Iterator[Case]:
    name = case.overload.main.name
    return (case.updated({name: case.dtype.round(case.arrays[name] + way * step)}) for way in (-1, 1))


def off_the_landmark(case: Case) -> Iterator[Case]:
    distance = float(np.abs(case.units.position).max(initial=0))
    return _to_each_side(case, (distance or 1) / 32 * _ramp(case.arrays[case.overload.main.name]))


def by_a_few_ulps(case: Case) -> Iterator[Case]:
    main = case.arrays[case.overload.main.name]
    # Clear of the subnormals, which may be flushed.
    step = np.maximum(case.dtype.ulp(np.nan_to_num(main)), 2 * case.dtype.tiny)
    return _to_each_side(case, step * (1 + np.arange(main.size).reshape(main.shape) % 4))


def unmasked(case: Case) -> Case:
    masks = {name: x for name, x in case.tensors.items() if case.overload.tensors[name].masked}
    return case.updated({k: np.where(x == -np.inf, x[np.isfinite(x)].min(initial=-1), x) for k, x in masks.items()})


def centred(case: Case) -> Iterator[Case]:
    """Without its large common offset, if it has one."""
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
    """Each natural variable at an ordinary size, with its own sign. Zeros go down, and then up."""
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
