"""The cases that try other ways to lay out the tensors and to make the call."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

from oracle.cases.plan import FIRST_ORDER, Plan, Setting
from oracle.spec.case import LAYOUTS, Case, Variant
from oracle.spec.constraints import violations
from oracle.spec.dtypes import DType
from oracle.spec.op import Shape
from oracle.spec.quantity import Mode
from oracle.spec.units import COTANGENT, described

#: What is measured under the variants that have no gradient of their own to check.
MODES = {
    Variant.OUT: (Mode.VALUE,),
    Variant.TRAINING: (Mode.VALUE,),
    Variant.DOUBLE_BACKWARD: (Mode.VALUE, Mode.JVP),
}
_BY_MEMORY = (*LAYOUTS, Variant.OFFSET, Variant.AMONG_OTHERS, Variant.SECOND_BACKWARD)


def variants(plan: Plan) -> Iterator[Case]:
    """The same small calls of the `plan`, made in every other way."""
    deep, flat = (3, 4) if 2 in plan.overload.ranks else plan.overload.batch(4), plan.overload.batch(4)
    yield from _in_each(plan, Variant, {}, 3, deep)
    # Among few classes, one of them ignored, the weights could cancel in the mean.
    if everything := {**plan.on(plan.toggles, 0), **plan.default_reduction()}:
        yield from _in_each(plan, Variant, everything, 6, deep)
    # The call with no options is the one that kernels have a path of their own for. Many take rows only as a matrix.
    if (plan.toggles and plan.default_reduction()) or (plan.overload.main.core and deep != flat):
        yield from _in_each(plan, _BY_MEMORY, plan.default_reduction(), 3, flat if plan.overload.main.core else deep)


def _in_each(plan: Plan, wanted: Iterable[Variant], setting: Setting, width: int, batch: Shape) -> Iterator[Case]:
    case = plan.shaped(plan.sampler("manners", setting, width), batch)
    for variant in wanted:
        if variant is Variant.EXPANDED:
            yield from _expanded(plan, case)
        elif variant.mixed and (plan.scope.dtype is DType.FLOAT64 or len(case.units.reals) < 2):
            continue
        elif variant is Variant.CHANNELS_LAST:
            yield from _images(plan, setting)
        elif variant not in (Variant.PLAIN, Variant.TILED):
            yield replace(case, variant=variant, modes=MODES.get(variant, FIRST_ORDER))


def _images(plan: Plan, setting: Setting) -> Iterator[Case]:
    batch = (2, 3, 2, 2)[len(plan.overload.main.core) :]
    if len(batch) in plan.overload.ranks:
        case = plan.shaped(plan.sampler("images", setting), batch)
        yield replace(case, variant=Variant.CHANNELS_LAST, modes=FIRST_ORDER)


def _expanded(plan: Plan, case: Case) -> Iterator[Case]:
    """Constant along their first axis: the cotangent, as sum() hands it back, and then each tensor."""
    for keys in (
        [COTANGENT],
        [plan.overload.main.name],
        [key for key in case.tensors if key != plan.overload.main.name],
    ):
        arrays = {key: case.arrays[key] for key in keys if not case.shared(key)}
        arrays = {
            key: np.broadcast_to(x[:1], x.shape)
            for key, x in arrays.items()
            if x.ndim > len(described(plan.overload, key).core)
        }
        expanded = replace(case.updated(arrays), variant=Variant.EXPANDED, modes=FIRST_ORDER)
        if arrays and not violations(plan.overload, expanded.tensors, expanded.options):
            yield expanded
