"""The cases that try ranks, lengths, widths and long sums."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from oracle.cases import points
from oracle.cases.plan import FIRST_ORDER, Plan, Setting
from oracle.cases.sampler import Sampler
from oracle.spec.case import Case, Variant
from oracle.spec.constraints import violations
from oracle.spec.domains import Classes
from oracle.spec.dtypes import DType
from oracle.spec.op import Batching, Shape
from oracle.spec.quantity import Mode
from oracle.spec.units import direction

#: One past, one short of, and a whole number of the usual vector and block widths.
_LENGTHS = (7, 33, 127, 1024, 1025)
_WIDTHS = (1, 2, 8, 17, 256, 129, 1031)
_BUCKETS = (48, 100, 384, 768, 1024, 2560, 4096)
_LONG = (1 << 18) + 37
#: A long case repeats so many units, or so few, that exact arithmetic can judge it. They are primes, so that no unit
#: always falls on the same place in a kernel's blocks.
_PERIOD, _FEW = 61, 7
#: Elements in a very large call, and in one whose offsets do not fit in 32 bits.
_LARGE, HUGE = 1 << 22, 1 << 31


def structures(plan: Plan) -> Iterator[Case]:
    """Ranks, empty and broadcast tensors, lengths around block widths, wide rows and long reductions."""
    everything, mean = plan.on(plan.toggles, 0), plan.default_reduction()
    settings = itertools.cycle([{**everything, **mean}, mean, everything, {}])
    batches: list[Shape] = [(), (), (1,), (2, 3), (3, 3), (3, 1), (2, 3, 2), (2, 1, 2, 3)]
    for batch, setting in zip(batches, settings, strict=False):
        if len(batch) in plan.overload.ranks:
            yield plan.shaped(plan.sampler(batch, setting), batch)
    for reduction, batch in zip(plan.reductions(), itertools.cycle([(0,), (2, 0)]), strict=False):
        if plan.overload.empty and plan.overload.ranks.stop > 1:
            yield plan.shaped(
                plan.sampler(batch, reduction),
                batch if len(batch) in plan.overload.ranks else plan.overload.batch(0),
            )
    yield from _deep_batches(plan)
    yield from _broadcasts(plan, everything)
    yield from _all_ignored(plan, everything)
    for length, setting in zip(_LENGTHS, ({}, mean, {}, mean, mean), strict=True):
        yield _repeating(plan, plan.sampler(length, setting), plan.overload.batch(length))
    for width, setting in zip(_WIDTHS, itertools.cycle([mean, everything]), strict=False):
        if plan.overload.main.core and width <= plan.overload.widest:
            units = points.wide_units(plan.sampler(width, setting, width), 3 if width < 1000 else 2)
            yield plan.case(units, plan.overload.batch(len(units)), modes=tuple(Mode) if width < 100 else FIRST_ORDER)
    if "reduction" in plan.overload.options:
        yield _repeating(plan, plan.sampler("sum", plan.scope.reduced("sum")), plan.overload.batch(4099))
    if everything:
        yield _repeating(plan, plan.sampler("chunks", {**everything, **mean}), plan.overload.batch(4099))


def buckets(plan: Plan) -> Iterator[Case]:
    """A row in each binade of widths, as kernels choose their code by the next power of two."""
    rows = sum(bool(each.core) and each.name in plan.overload.required for each in plan.overload.tensors.values())
    for width in _BUCKETS if plan.overload.main.core else ():
        if width <= min(plan.overload.widest, _BUCKETS[-1] // rows**2):
            sampler = plan.sampler(width, plan.default_reduction(), width)
            yield plan.case(points.wide_units(sampler, 1), plan.overload.batch(1), modes=FIRST_ORDER)


def accumulations(plan: Plan) -> Iterator[Case]:
    """Sums long enough to expose a narrow accumulator."""
    if plan.overload.main.core and plan.overload.widest > _WIDTHS[-1]:
        # The workloads have far wider rows, but only the float64 reference can judge those.
        exact = plan.scope.dtype is DType.FLOAT64 or plan.overload.stable is None
        width = min(plan.overload.widest, 4099 if exact else 50257)
        units = points.wide_units(plan.sampler("wide", width=width), 2 if exact else 4)
        batch = plan.overload.batch(len(units))
        yield plan.case(units, batch, modes=FIRST_ORDER, bulk=not exact, frozen=plan.untrained)
    if "reduction" in plan.overload.options and plan.overload.ranks.stop > 1:
        mean = plan.default_reduction()
        length = _LONG // (1 if plan.overload.widest > _WIDTHS[-1] else 16) // plan.scope.width(1)
        yield _long(plan, plan.sampler("long", mean, width=2), length)
        yield from _tiled(plan)
        yield from _large_terms(plan)
        if plan.overload.main.core and 2 in plan.overload.ranks:
            yield _repeating(plan, plan.sampler("deep", {**plan.on(plan.toggles, 0), **mean}, 2), (2, length // 4))
    else:
        yield _long(plan, plan.sampler("long", width=2), 70001)


def _repeating(plan: Plan, sampler: Sampler, batch: Shape) -> Case:
    count = math.prod(batch)
    units = sampler.units(min(count, _PERIOD)).take(np.arange(count) % _PERIOD)
    return _loss_scaled(plan, plan.case(units, batch, modes=FIRST_ORDER))


def _long(plan: Plan, sampler: Sampler, count: int) -> Case:
    """About `count` units, as copies of a few, which are far quicker to grade than so many would be."""
    case = _repeating(plan, sampler, plan.overload.batch(_PERIOD))
    # Under a limit on the rank, copies would become many short rows, where a pointwise op needs one long row.
    if case.batch != (_PERIOD,) or (plan.scope.limits.ndim and not plan.overload.main.core):
        return _repeating(plan, sampler, plan.overload.batch(count))
    return _loss_scaled(plan, replace(case, copies=-(-count // _PERIOD)))


def _loss_scaled(plan: Plan, case: Case) -> Case:
    if case.count > 1 << 14 and plan.overload.reduction(case.options) not in ("none", "sum"):
        # As under loss scaling: otherwise the gradient of a long mean is subnormal in float16.
        return case.updated({plan.cotangent: case.arrays[plan.cotangent] * 1024})
    return case


def _tiled(plan: Plan) -> Iterator[Case]:
    """A mean of millions. In float16 it would overflow, and float64 accumulators are not narrow."""
    if plan.scope.dtype not in (DType.BFLOAT16, DType.FLOAT32):
        return
    case = _repeating(plan, plan.sampler("tiled", plan.default_reduction(), width=2), plan.overload.batch(_FEW))
    if plan.overload.summed(case.options) and plan.overload.reduction(case.options) == "mean":
        unsummed = frozenset(name for name in case.tensors if not case.shared(name))
        yield replace(_grown(case, min(_LARGE // 2, 128 * plan.overload.widest)), frozen=unsummed)


def large_call(plan: Plan, *, huge: bool = False) -> Iterator[Case]:
    """One call past 2^22 elements, or past 2^31 if `huge`, built from a few repeated units."""
    overload = plan.overload
    if overload.ranks.stop == 1:
        return
    width, count = (min(overload.widest, 1031 if huge else 129), _FEW) if overload.main.core else (1, _PERIOD)
    case = _repeating(plan, plan.sampler("large call", width=width), overload.batch(count))
    size = HUGE + _LARGE if huge else min(_LARGE + _LONG, 128 * overload.widest)
    if plan.scope.dtype is not DType.FLOAT16 or not overload.summed(case.options):
        yield replace(_grown(case, size), frozen=plan.untrained)


def _grown(case: Case, size: int) -> Case:
    return replace(case, variant=Variant.TILED, copies=-(-size // case.size))


def _large_terms(plan: Plan) -> Iterator[Case]:
    """Means that float16 holds, though it does not hold the sum of one block. The smaller gain is for squares."""
    if plan.scope.dtype is not DType.FLOAT16:
        return
    case = _repeating(plan, plan.sampler("large", plan.default_reduction(), width=2), plan.overload.batch(4099))
    main = plan.overload.main
    for gain in (16, 1024) if plan.overload.summed(case.options) and main.name not in plan.scope.pins else ():
        larger = case.updated({main.name: plan.scope.dtype.round(case.arrays[main.name] * gain)})
        if not (larger.units.non_finite.any() or violations(plan.overload, larger.tensors, larger.options)):
            yield larger


def _deep_batches(plan: Plan) -> Iterator[Case]:
    """Each reduction, and each value of `dim`, where several batch axes tell them apart."""
    # A call without options often takes a path of its own.
    for reduction in plan.reductions() if plan.toggles and 3 in plan.overload.ranks else ():
        if plan.overload.reduction(reduction) != "none":
            yield plan.shaped(plan.sampler("plain axes", reduction), (2, 3, 4))
    others = [each for each in plan.reductions()[1:] if plan.overload.reduction(each) != "none"]
    dims = [{"dim": dim} for dim in plan.tries("dim")] if "dim" in plan.toggles else []
    for setting, batch in [*itertools.product(others + dims, [(2, 3, 4)]), *itertools.product(dims, [(3, 2)])]:
        sampler = plan.sampler("three axes", {**plan.on(plan.toggles, 1), **setting})
        if len(batch) in plan.overload.ranks and plan.valid(sampler):
            yield plan.shaped(sampler, batch)


def _broadcasts(plan: Plan, everything: Setting) -> Iterator[Case]:
    cuts: list[tuple[int, Any]] = [
        (2, 0),
        (2, np.s_[:, :1]),
        (2, (0, 0)),
        (2, np.s_[:1]),
        (3, (0, 0)),
        (3, np.s_[0, :, :1]),
    ]
    for (rank, cut), reduction in zip(cuts, itertools.cycle(plan.reductions()), strict=False):
        sampler = plan.sampler("broadcast", {**everything, **reduction})
        kinds = (Batching.BROADCAST, Batching.ONE_AXIS) if cut in (np.s_[:, :1], np.s_[:1]) else (Batching.BROADCAST,)
        names = [each.name for each in sampler.tensors if each.batching in kinds]
        if names and rank in plan.overload.ranks:
            # A square batch, so that broadcasting along the wrong axis raises nothing and has to be seen.
            case = plan.shaped(sampler, (3, 3) if rank == 2 else (2, 2, 2))
            keys = [key for name in names for key in (name, direction(name)) if key in case.arrays]
            yield case.updated({key: np.asarray(case.arrays[key][cut]) for key in keys})


def _all_ignored(plan: Plan, everything: Setting) -> Iterator[Case]:
    target = plan.overload.labels
    for reduction in plan.reductions():
        sampler = plan.sampler("ignored", {**everything, **reduction})
        if target and sampler.ignores and (isinstance(target.domain, Classes) or not target.core):
            case = plan.shaped(sampler, plan.overload.batch(3))
            ignored = plan.overload.ignored_label(case.options)
            yield case.updated({target.name: np.full_like(case.arrays[target.name], ignored)})
