"""The cases that try other ways to lay out the tensors and to make the call."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from oracle.case import Case, Manner
from oracle.cases.plan import FIRST_ORDER, Plan, Setting
from oracle.constraints import violations
from oracle.dtypes import DType
from oracle.probe import Kind
from oracle.units import COTANGENT, described


def manners(plan: Plan) -> Iterator[Case]:
    """The same small calls, made in every other way."""
    batch = (3, 4) if 2 in plan.form.ranks else plan.form.batch(4)
    settings = [{}, {**plan.on(plan.toggles, 0), **plan.default_reduction()}]
    # Among few classes, one of them ignored, the weights could cancel in the mean.
    for setting, width in zip(settings[: 1 + bool(settings[1])], (3, 6), strict=False):
        case = plan.shaped(plan.drawer("manners", setting, width), batch)
        for manner in Manner:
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
