"""The units that stress an op's numerics: edges of each argument, and the relations between arguments."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TypeAlias

import numpy as np

from oracle.cases import values
from oracle.cases.sampler import Sampler
from oracle.spec.domains import Classes, Interval
from oracle.spec.dtypes import Array, DType
from oracle.spec.op import Tensor
from oracle.spec.units import Units, column, described

Choice: TypeAlias = Mapping[str, Array]
Pool: TypeAlias = Callable[[Interval, DType, Sequence[float]], Array]
#: A size near the largest ordinary one, which float16 holds too.
_FAR = 3 * 2.0**13


def _domain(tensor: Tensor) -> Interval:
    assert isinstance(tensor.domain, Interval)
    return tensor.domain


def edge_units(sampler: Sampler, pool: Pool = values.edges) -> Units:
    """Each argument in turn runs through the pool while the others stay plain; then they move together."""
    build = _row_edges if sampler.scope.overload.main.core else _point_edges
    return sampler.join([*build(sampler, pool), _grid(sampler, 64 if pool is values.edges else 16)])


def _point_edges(sampler: Sampler, pool: Pool) -> Iterator[Choice]:
    main, dtype = sampler.scope.overload.main, sampler.scope.dtype
    for tensor in sampler.data:
        if tensor is main or (pool is values.edges and tensor.continuous):
            own = pool(_domain(tensor), dtype, sampler.landmarks if tensor is main else ())
            for others in _anchored(sampler, tensor):
                yield {tensor.name: own, **others}
    if main.relative_to:
        # The natural variable at its landmarks, and at ordinary sizes, on top of a large or an odd offset.
        gaps = np.array([0, 1, -1, 0.25, -3, *dtype.neighbours(sampler.landmarks)])
        offsets = values.within(_domain(main), dtype, [0.3, -7, 100, -1e4, 0.25 / dtype.eps, 1e8])
        yield {main.name: np.add.outer(offsets, gaps).ravel(), main.relative_to: np.repeat(offsets, len(gaps))}
    for other in sampler.data[1:]:
        both = values.within(_domain(other), dtype, values.moderate(_domain(main), dtype, ()))
        if main.relative_to and pool is values.edges:
            both = values.within(_domain(other), dtype, pool(_domain(main), dtype, ()))[::3]
        yield {main.name: dtype.neighbours(both), other.name: np.tile(both, 3)}
    for tensor in sampler.data:
        for others in _anchored(sampler, tensor) if tensor.masked else ():
            yield {tensor.name: np.array([-np.inf]), **others}


def _anchored(sampler: Sampler, exploring: Tensor) -> list[Choice]:
    plain = {each.name: values.anchors(_domain(each)) for each in sampler.data if each is not exploring}
    turns = max(map(len, plain.values()), default=1)
    return [{name: each[turn % len(each)] for name, each in plain.items()} for turn in range(turns)]


def _row_edges(sampler: Sampler, pool: Pool) -> Iterator[Choice]:
    rng = sampler.rng
    rows = [each for each in sampler.data if each.core and each.continuous and not _domain(each).simplex]
    for tensor in rows if pool is values.edges else rows[:1]:
        domain, core = _domain(tensor), sampler.core(tensor)
        own = _thinned(sampler, pool, tensor, len(rows))
        plain = values.anchors(domain)[0]
        for spot in (0, -1):
            # One class stands out from a tie.
            standing = np.full((len(own), math.prod(core)), plain)
            standing[:, spot] = own
            yield {tensor.name: standing.reshape(-1, *core)}
        # The far ends of what is ordinary lie beyond a finite stand-in for -inf, such as -10,000.
        far = values.within(domain, sampler.scope.dtype, [-_FAR, _FAR])
        few = column(np.append(own, far) if pool is values.edges else own[::3], sampler.ordinary(tensor, 1))
        steps = rng.integers(-2, 1, (len(few), *core))
        with np.errstate(over="ignore"):
            yield {tensor.name: few + steps * (tensor.relative_to is not None)}
        yield {tensor.name: _scaled(sampler, tensor, few)}
        if tensor.masked and core[-1] > 1:
            yield {tensor.name: _masked_rows(sampler, tensor, 12)}
            # Under an option such as smoothing, a sum of finite masks rightly overflows.
            for mask in values.masks(sampler.scope.dtype)[1:] if pool is values.edges else ():
                yield {tensor.name: np.maximum(_masked_rows(sampler, tensor, 3), mask)}
    same = [each for each in rows if each.core == rows[0].core and each.domain == rows[0].domain]
    if len(same) > 1:
        yield from _related_rows(sampler, same, _thinned(sampler, pool, same[0], len(rows))[::2])


def _thinned(sampler: Sampler, pool: Pool, tensor: Tensor, explorers: int) -> Array:
    """The simple numbers at the front of the pool, its ends, and less of the rest as units get more expensive."""
    own = pool(_domain(tensor), sampler.scope.dtype, sampler.landmarks)
    elements = sum(math.prod(sampler.core(each)) for each in sampler.tensors if each.continuous)
    thin = max(2, elements * explorers // 3) if pool is values.edges else max(1, elements // 3)
    return np.concatenate([own[:8], sampler.rng.permutation(own[8:])[::thin], own[[own.argmin(), own.argmax()]]])


def _scaled(sampler: Sampler, tensor: Tensor, sizes: Array) -> Array:
    rows = sampler.ordinary(tensor, len(sizes)) / 8
    with np.errstate(over="ignore"):
        scaled = sampler.scope.dtype.round(column(sizes, rows) * rows)
    return np.where(np.isfinite(scaled), scaled, values.anchors(_domain(tensor))[0])


def _related_rows(sampler: Sampler, same: Sequence[Tensor], sizes: Array) -> Iterator[Choice]:
    """Rows that are equal, nearly equal or opposite; that cluster; that are of one size; or share an extreme entry."""
    for first, second in itertools.combinations(same, 2):
        rows = sampler.ordinary(first, 8)
        others = rows + column(np.array([0, 0, 0, 0, 2**-3, 2**-6, 2**-10, 0]), rows) * sampler.ordinary(second, 8)
        others[-1] *= -1
        yield {first.name: rows, second.name: others}
    centres = _scaled(sampler, same[0], np.repeat([8, 256, 4096, 0.25 / sampler.scope.dtype.eps], 3))
    yield {each.name: centres + _scaled(sampler, each, np.tile([0.25, 2, 8], 4)) for each in same}
    yield {each.name: _scaled(sampler, each, sizes) for each in same}
    shared = {each.name: sampler.ordinary(each, len(sizes)) for each in same}
    for rows in shared.values():
        rows[..., -1] = column(sizes, rows[..., -1])
    yield shared


def _masked_rows(sampler: Sampler, tensor: Tensor, count: int) -> Array:
    rows = sampler.ordinary(tensor, count)
    rows[: count // 3] = values.anchors(_domain(tensor))[0]
    width = rows.shape[-1]
    # Masked at the front, at the back and at random, and never all of a row.
    cut = column(1 + np.arange(count) * 7 % (width - 1), rows)
    order = np.broadcast_to(np.arange(width), rows.shape).copy()
    order[1::3], order[2::3] = order[1::3, ..., ::-1], sampler.rng.permuted(order[2::3], axis=-1)
    return np.where(order < cut, -np.inf, rows)


def _grid(sampler: Sampler, count: int) -> Choice:
    """Halves and small integers, which land on ties and margins and make the simplest witnesses."""
    chosen = {}
    for tensor in sampler.data:
        grid = values.within(_domain(tensor), sampler.scope.dtype, [0, 1, -1, 2, -2, 0.5, -0.5, 1.5, 3])
        if len(grid) and not _domain(tensor).simplex:
            chosen[tensor.name] = sampler.rng.choice(grid, (count, *sampler.core(tensor)))
    return chosen


def wide_units(sampler: Sampler, count: int) -> Units:
    """Wide rows. Of logits, the first rises, the second is masked at the front, and the next has a late dominant class.

    In a fourth, all is of one sign, so that no sum along the row cancels.
    """
    main = sampler.scope.overload.main
    rows = sampler.ordinary(main, count)
    if main.relative_to == "max":
        rows[0] = np.sort(rows[0] / 4, axis=-1)
        rows[1:3, ..., -1][-1:] += 1000 * (rows.shape[-1] > 256)
        rows[3:] /= 16
    if main.masked and count > 1:
        rows[1, ..., : rows.shape[-1] * 3 // 4] = -np.inf
    units = sampler.units(count, {main.name: rows})
    for key, array in units.arrays.items() if count > 3 else ():
        tensor = described(units.overload, key)
        signed = key not in units.tensors or (tensor.real and _domain(tensor).low < 0 < _domain(tensor).high)
        if (
            signed
            and tensor.core
            and not units.overload.shared(tensor, units.options)
            and key not in sampler.scope.pins
        ):
            units = units.updated({key: np.concatenate([array[:3], np.abs(array[3:])])})
    target = sampler.scope.overload.labels
    if target and isinstance(target.domain, Classes) and target.name not in sampler.scope.pins:
        labels = np.array(units.arrays[target.name])
        labels[0] = units.sizes[target.domain.of] - 1
        return units.updated({target.name: labels})
    return units


def non_finite_units(sampler: Sampler) -> Units:
    """Units from the `sampler` with a NaN or an infinity in each of their tensors in turn."""
    parts = []
    for tensor in (each for each in sampler.data if each.continuous):
        for others in [{}] if tensor.core else _anchored(sampler, tensor)[:2]:
            array = np.full((3, *sampler.core(tensor)), values.anchors(_domain(tensor))[0])
            array.reshape(3, -1)[:, 0] = (np.nan, np.inf, -np.inf)
            parts.append({tensor.name: array, **others})
        if tensor.masked and tensor.core:
            parts.append({tensor.name: np.full((1, *sampler.core(tensor)), -np.inf)})
    units = sampler.join(parts)
    return units.take(units.non_finite)


def bulk_units(sampler: Sampler, count: int) -> Units:
    """`count` units from the `sampler`, spread over the main tensor's sizes."""
    main, dtype, rng = sampler.scope.overload.main, sampler.scope.dtype, sampler.rng
    if not main.core:
        own = values.spread(_domain(main), dtype, rng, count)
        origin = (
            {main.relative_to: sampler.ordinary(main, count) * rng.integers(0, 2, count)} if main.relative_to else {}
        )
        return sampler.join([{main.name: own, **origin}])
    rows = sampler.ordinary(main, count)
    if math.isinf(_domain(main).high - _domain(main).low):
        rows = rows * column(2.0 ** rng.integers(-8, 6, count), rows)
    if main.relative_to == "max":
        rows = rows + column(rng.choice([0, 0, -10, 30], count), rows)
    return sampler.join([{main.name: rows}])


def landmark_units(sampler: Sampler) -> Units:
    """The few plain points that reports show side by side: the landmarks, 0 first, and then the tails."""
    overload, dtype = sampler.scope.overload, sampler.scope.dtype
    main, domain = overload.main, _domain(overload.main)
    marks = values.within(domain, dtype, [0, *sampler.landmarks])
    tails = values.within(domain, dtype, [-20, 20, 1, -100, 100, max(2.0**-60, dtype.tiny)])
    tails = tails[~np.isin(tails, marks)]
    if not main.core:
        turns = _anchored(sampler, main)[: 1 if main.relative_to else 2]
        parts = [{main.name: np.array([mark]), **others} for mark in marks for others in turns]
        units = sampler.join([*parts, *({main.name: tails, **others} for others in turns)])
    else:
        firsts = [*marks, *tails[:3], *([-np.inf] * main.masked)]
        rows = np.full((len(firsts), math.prod(sampler.core(main))), values.anchors(domain)[0])
        rows[:, -1] = firsts
        rows = np.concatenate([rows, rows[:1] + min(1e8, dtype.max / 2)]) if main.relative_to else rows
        units = sampler.join([{main.name: rows.reshape(-1, *sampler.core(main))}])
    return units
