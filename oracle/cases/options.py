"""The cases that try an op's options: alone, in combination and in pairs."""

import itertools
import random
from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

from oracle.cases import points, values
from oracle.cases.covering import Row, pairwise
from oracle.cases.plan import FIRST_ORDER, Plan, Setting
from oracle.cases.sampler import Sampler
from oracle.spec.case import Case
from oracle.spec.dtypes import DType
from oracle.spec.units import COTANGENT


def options(plan: Plan) -> Iterator[Case]:
    """Each value of each option alone, then all together, at the landmarks that they move."""
    alone = [{name: value} for name in plan.toggles for value in plan.tries(name)]
    together = [plan.on(plan.toggles, turn) for turn in range(2)] if len(plan.toggles) > 1 else []
    return _at_landmarks(plan, alone + together)


def further_values(plan: Plan) -> Iterator[Case]:
    """For a floor, a fast path or an `int()` on an option. Beside 1, half precision loses the smallest."""
    least = plan.scope.dtype.eps * (plan.scope.dtype.numpy.itemsize <= 2)
    real = (option for name, option in plan.overload.options.items() if name in plan.toggles)
    settings = [{option.name: value} for option in real for value in option.further if not 0 < abs(value) < least]
    # A clamp whose two ends meet is a constant, which nobody asks of it.
    apart = (each for each in settings if len(set(marks := plan.sampler("", each).landmarks)) == len(marks))
    return (replace(case, modes=FIRST_ORDER) for case in _at_landmarks(plan, apart))


def _at_landmarks(plan: Plan, settings: Iterable[Setting]) -> Iterator[Case]:
    for setting in settings:
        if plan.valid(sampler := plan.sampler(setting, setting)):
            yield plan.packed(points.edge_units(sampler, values.moderate))


def combinations(plan: Plan) -> Iterator[Case]:
    """Every subset of the options under every reduction, with some weights zero and some labels ignored."""
    for turn, subset in enumerate(_subsets(plan)):
        for reduction in plan.reductions():
            sampler = plan.sampler(subset, {**plan.on(subset, turn), **reduction}, width=4)
            if plan.valid(sampler) and (len(subset) > 1 or sampler.options != plan.sampler("").options or subset):
                case = plan.shaped(sampler, plan.overload.batch(6))
                yield _with_zero_weight(plan, case) if turn % 2 else case
    yield from _with_far_factors(plan)


def plain_cotangents(plan: Plan) -> Iterator[Case]:
    """A kernel may skip its scaling at 1, as .backward() passes, and a mask on the losses makes ones and zeros."""
    for reduction in plan.reductions() if plan.cotangent not in plan.scope.pins else ():
        case = plan.shaped(plan.sampler("plain cotangent", reduction), plan.overload.batch(6))
        pattern = np.resize([1.0, 0, 1, 0.5, 1], case.arrays[plan.cotangent].shape)
        yield case.updated({plan.cotangent: pattern})


def pairs(plan: Plan) -> Iterator[Case]:
    """The pairs of option values that `combinations` leaves out: one option's special case may forget another."""
    levels: list[list[Setting]] = [[{}, *({name: value} for value in plan.tries(name))] for name in plan.toggles]
    levels.append(plan.reductions())

    def sampler(row: Row) -> Sampler:
        setting = {name: value for each, at in zip(levels, row, strict=True) for name, value in each[at].items()}
        return plan.sampler(setting, setting, width=4)

    def place(name: str, setting: Setting) -> int:
        return 1 + plan.tries(name).index(setting[name]) if name in setting else 0

    had = [
        (*(place(name, plan.on(subset, turn)) for name in plan.toggles), reduction)
        for turn, subset in enumerate(_subsets(plan))
        for reduction in range(len(levels[-1]))
    ]
    for row in pairwise(list(map(len, levels)), lambda row: plan.valid(sampler(row)), random.Random(0), had):
        yield replace(plan.shaped(sampler(row), plan.overload.batch(6)), modes=FIRST_ORDER)


def _subsets(plan: Plan) -> list[tuple[str, ...]]:
    sizes = range(len(plan.toggles) + 1) if len(plan.toggles) < 5 else (0, 1, 2, len(plan.toggles))
    return [subset for size in sizes for subset in itertools.combinations(plan.toggles, size)]


def _with_zero_weight(plan: Plan, case: Case) -> Case:
    changed = {}
    for name, array in case.tensors.items():
        if plan.overload.tensors[name].factor and array.size > 1 and name not in plan.scope.pins:
            changed[name] = np.where(np.arange(array.size).reshape(array.shape) == 1, 0, array)
    return case.updated(changed)


def _with_far_factors(plan: Plan) -> Iterator[Case]:
    """Tiny weights and cotangents, then vast ones: they meet any clamp, epsilon or narrow cast."""
    half = plan.scope.dtype is DType.FLOAT16
    # The largest of each is then this. 2^16 is the usual first loss scale, and just more than float16 holds.
    gains = (2.0**-6, 128) if half else (2.0**-15, 2.0**16)
    for gain, reduction in zip(gains, itertools.cycle(plan.reductions()), strict=False):
        sampler = plan.sampler(gain, {**plan.on(plan.toggles, 0), **reduction}, width=4)
        keys = [each.name for each in sampler.tensors if each.factor and each.name not in plan.scope.pins]
        # The op's scale does not carry the cotangent of a row of outputs.
        keys += [COTANGENT] * (not (half or plan.overload.output or plan.overload.backward))
        if keys and plan.valid(sampler):
            case = plan.shaped(sampler, plan.overload.batch(6))
            shares = {key: case.arrays[key] / (np.abs(case.arrays[key]).max() or 1) for key in keys}
            yield case.updated({key: plan.scope.dtype.round(gain * share) for key, share in shares.items()})
