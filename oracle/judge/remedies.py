"""The flag or the declared limit that would settle a finding, if its author meant the kernel to be so."""

import math
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from typing import Any

from oracle.cases.plan import Plan
from oracle.expect.verdict import WRONG, Verdict
from oracle.judge import parity, simpler
from oracle.judge.calls import call
from oracle.judge.diagnosis import SOFT_LABELS
from oracle.judge.graded import Graded, Symptom
from oracle.judge.grader import Grader
from oracle.report.causes import Cause
from oracle.spec.case import LAYOUTS, Case, Variant
from oracle.spec.dtypes import STANDARD, Array, DType
from oracle.spec.observation import Cost, Reading
from oracle.spec.quantity import VALUE, Mode

#: What kernels most often ask of a shape.
_COMMON_SHAPES: tuple[dict[str, Any], ...] = (
    *({"ndim": (ndim,)} for ndim in (2, 1, 3, 4)),
    *({"multiple": multiple} for multiple in (8, 128, 1024)),
    {"ndim": (2,), "multiple": 128},
)


def settling_flags(grader: Grader, witness: Graded, symptom: Symptom, needs: Collection[str]) -> tuple[str, ...]:
    """The flags under which the `witness` of the `symptom`, with its `needs`, would not be asked of the implementation.

    A wrong number on an ordinary call has none, unless the implementation's own library gives it too.
    """
    if symptom.verdict is not Verdict.WRONG or symptom.extreme:
        return ()

    def is_shared(other: Array) -> bool:
        numbers = witness.numbers
        return bool(numbers and not witness.defects and numbers.same_as(other, margin=2)[numbers.grades == WRONG].all())

    return _declarations(grader, witness, symptom, needs) or like_the_library(grader, witness, is_shared)


def like_the_library(grader: Grader, graded: Graded, is_shared: Callable[[Array], bool]) -> tuple[str, ...]:
    """`--like` with the implementation's own library, if its result on the `graded` call `is_shared`."""
    library = grader.library and grader.library[1]()
    if not (grader.library and library and graded.numbers and parity.covers(library, graded.case)):
        return ()
    theirs = grader.examine_with(library, graded.case, [VALUE, graded.quantity]).get(graded.quantity)
    return (f"--like {grader.library[0]}",) if theirs and theirs.numbers and is_shared(theirs.numbers.observed) else ()


def _declarations(grader: Grader, witness: Graded, symptom: Symptom, needs: Collection[str]) -> tuple[str, ...]:
    case, quantity, scope = witness.case, witness.quantity, witness.scope
    declared = {
        "overwrites": symptom.cause is Cause.MUTATION,
        "contiguous": case.variant in LAYOUTS,
        "single_backward": case.variant is Variant.SECOND_BACKWARD,
        "nonempty": not case.size,
        "hard_labels": SOFT_LABELS in needs and quantity.arg != getattr(case.overload.labels, "name", None),
    }
    if names := [name for name, is_needed in declared.items() if is_needed]:
        return (f"--limit {names[0]}",)
    if _is_float32_inside(witness, symptom):
        narrower = tuple(each for each in scope.limits.dtypes or STANDARD if each is not DType.FLOAT64)
        return (f"--limit {replace(scope.limits, dtypes=narrower).spelled('dtypes')}",) if narrower else ()
    if quantity.mode is Mode.HESS or case.variant is Variant.DOUBLE_BACKWARD:
        return ("--order 1",)
    if symptom.cause in (Cause.EXCEPTION, Cause.SHAPE) and quantity == VALUE:
        return tuple(_limits_that_go_through(grader, case))
    is_missing = symptom.cause in (Cause.NO_GRADIENT, Cause.EXCEPTION) and not set(needs) - set(scope.free)
    is_untrained = quantity.arg not in case.overload.trained and not case.overload.backward
    if (is_missing or is_untrained) and quantity.arg and quantity.arg != case.overload.main.name:
        return (f"--limit frozen={quantity.arg}",)
    return ("--values-only",) if symptom.cause is Cause.NO_GRADIENT else ()


def _is_float32_inside(witness: Graded, symptom: Symptom) -> bool:
    """Whether a float64 call has only the dtype or the rounding errors of float32, as after `.float()`."""
    numbers = witness.numbers
    if witness.case.dtype is not DType.FLOAT64:
        return False
    if symptom.cause is Cause.DTYPE or numbers is None:
        return symptom.cause is Cause.DTYPE
    return bool((numbers.error <= numbers.expected.imprecise_tolerance * (DType.FLOAT32.eps / DType.FLOAT64.eps)).all())


def _goes_through(grader: Grader, case: Case | None) -> bool:
    result = case and call(grader.adapter, case, [VALUE]).results[VALUE]
    return case is not None and isinstance(result, Reading) and result.array.shape == case.returned_shape(VALUE)


def _limits_that_go_through(grader: Grader, case: Case) -> Iterator[str]:
    """For a call that raises: the first limit that leaves it out, while an ordinary call inside the limit goes
    through.
    """
    scope = grader.scope
    if grader.adapter.cost is Cost.BUILD:
        return
    for name in sorted(case.settings.intersection(scope.free, case.options) - {"reduction"}):
        if _goes_through(grader, scope.fit(simpler.without(case, name))):
            yield f"--set {name}={case.overload.defaults[name]}"
            return
    is_ordinary_fine = _goes_through(grader, scope.fit(Plan(scope).plain()))
    for changes in [*(_largest_size(grader, case) if is_ordinary_fine else ()), *_COMMON_SHAPES]:
        if any(getattr(scope.limits, name) not in (0, 1, ()) for name in changes):
            continue
        narrower = replace(scope, limits=replace(scope.limits, **changes))
        inside = narrower.fit(case) or narrower.fit(Plan(narrower).plain())
        if narrower.excess(case) and _goes_through(grader, inside):
            yield from (f"--limit {narrower.limits.spelled(name)}" for name in changes)
            return
    if not is_ordinary_fine:
        others = (replace(scope, dtype=dtype) for dtype in STANDARD if dtype is not scope.dtype)
        if dtypes := tuple(each.dtype for each in others if _goes_through(grader, each.fit(Plan(each).plain()))):
            yield f"--limit {replace(scope.limits, dtypes=dtypes).spelled('dtypes')}"


def _largest_size(grader: Grader, case: Case) -> Iterator[dict[str, int]]:
    """A kernel that is limited in size is limited to a power of two, so the one below the witness's size is tried."""
    scope = grader.scope
    main = case.overload.main
    width = case.units.width if main.core else math.prod(case.passed_shape(main.name)[-1:])
    for name, size in (("max_width", width), ("max_size", case.size)):
        largest = 1 << max(size - 1, 1).bit_length() - 1
        while largest >= max(8, scope.limits.multiple, scope.limits.width):
            narrower = replace(scope, limits=replace(scope.limits, **{name: largest}))  # type: ignore[arg-type]
            plan = Plan(narrower)
            sampler = plan.sampler("largest", width=largest if name == "max_width" else case.units.width)
            units = sampler.units(1)
            count = 1 if name == "max_width" else max(1, largest // units.arrays[case.overload.main.name].size)
            inside = simpler.repeated(case, units, count)
            if name == "max_width" and not main.core:
                inside = case.with_units(units.take([0] * largest))
            if not grader.affords(inside):
                break
            if _goes_through(grader, narrower.fit(inside)):
                yield {name: largest}
                break
            largest //= 2
