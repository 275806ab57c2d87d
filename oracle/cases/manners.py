"""The cases that try other ways to lay out the tensors and to make the call."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

from oracle.case import Case, Manner
from oracle.cases.plan import FIRST_ORDER, Plan, Setting
from oracle.cases.scope import LAYOUTS
from oracle.constraints import violations
from oracle.dtypes import DType
from oracle.probe import Kind
from oracle.units import COTANGENT, described

_BY_MEMORY = (*LAYOUTS, Manner.OFFSET, Manner.AMONG_OTHERS, Manner.SECOND_BACKWARD)


def manners(plan: Plan) -> Iterator[Case]:
    """The same small calls, made in every other way."""
    yield from _in_each(plan, Manner, {}, 3)
    # Among few classes, one of them ignored, the weights could cancel in the mean.
    if everything := {**plan.on(plan.toggles, 0), **plan.default_reduction()}:
        yield from _in_each(plan, Manner, everything, 6)
    # The call with no options is the one that kernels have a path of their own for.
    if plan.toggles and plan.default_reduction():
        yield from _in_each(plan, _BY_MEMORY, plan.default_reduction(), 3)


def _in_each(plan: Plan, wanted: Iterable[Manner], setting: Setting, width: int) -> Iterator[Case]:
    case = plan.shaped(plan.drawer("manners", setting, width), (3, 4) if 2 in plan.form.ranks else plan.form.batch(4))
    for manner in wanted:
        if manner is Manner.EXPANDED:
            yield from _expanded(plan, case)
        elif manner.mixed and (plan.scope.dtype is DType.FLOAT64 or len(case.units.reals) < 2):
            continue
        elif manner is Manner.CHANNELS_LAST:
            yield from _images(plan, setting)
        elif manner not in (Manner.PLAIN, Manner.TILED):
            only_value = manner in (Manner.OUT, Manner.TRAINING)
            yield replace(case, manner=manner, kinds=(Kind.VALUE,) if only_value else FIRST_ORDER)


def _images(plan: Plan, setting: Setting) -> Iterator[Case]:
    batch = (2, 3, 2, 2)[len(plan.form.main.core) :]
    if len(batch) in plan.form.ranks:
        case = plan.shaped(plan.drawer("images", setting), batch)
        yield replace(case, manner=Manner.CHANNELS_LAST, kinds=FIRST_ORDER)


def _expanded(plan: Plan, case: Case) -> Iterator[Case]:
    """Constant along their first axis: the cotangent, as sum() hands it back, and then each tensor."""
    for keys in (
        [COTANGENT],
        [plan.form.main.name],
        [key for key in case.tensors if key != plan.form.main.name],
    ):
        arrays = {key: case.arrays[key] for key in keys if not case.shared(key)}
        arrays = {
            key: np.broadcast_to(x[:1], x.shape)
            for key, x in arrays.items()
            if x.ndim > len(described(plan.form, key).core)
        }
        expanded = replace(case.updated(arrays), manner=Manner.EXPANDED, kinds=FIRST_ORDER)
        if arrays and not violations(plan.form, expanded.tensors, expanded.options):
            yield expanded
