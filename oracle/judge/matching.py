"""Recognise a function that is right, but for another value of an option than the one that it was checked with."""

from collections.abc import Iterator
from dataclasses import replace

from oracle.cases.plan import Plan
from oracle.expect.verdict import WRONG, Verdict
from oracle.judge import simpler
from oracle.judge.graded import Graded, Symptom
from oracle.judge.grader import Grader
from oracle.ops import OPS
from oracle.spec.case import Case
from oracle.spec.constraints import option_violations
from oracle.spec.op import Overload, Scalar
from oracle.spec.quantity import VALUE

#: An option's value explains an error if it leaves no more than this share of it.
_LEFT_OVER = 1 / 4


def matching_option(grader: Grader, witness: Graded, symptom: Symptom) -> str | None:
    """As OPTION=VALUE, the setting under which the `witness` of the `symptom` is right, or None.

    Only options that the implementation is never passed are tried. A small witness may fit one by chance, so an
    ordinary call has to be right under it too.
    """
    if witness.numbers is None or symptom.verdict not in (Verdict.WRONG, Verdict.LOSSY) or symptom.extreme:
        return None
    case, quantity, error = witness.case, witness.quantity, witness.numbers.error.max(initial=0)
    for overload, name, value in _alternatives(grader, case):
        scope = replace(grader.scope, overload=overload, pins={**grader.scope.pins, name: value})
        trying = Grader(grader.adapter, scope)
        if not _is_ordinary_call_right(trying):
            continue
        again = trying.examine(_changed(case, overload, name, value), [quantity]).get(quantity)
        if again and again.numbers and _is_right(again) and again.numbers.error.max(initial=0) < _LEFT_OVER * error:
            return f"{name}={value}"
    return None


def _alternatives(grader: Grader, case: Case) -> Iterator[tuple[Overload, str, Scalar]]:
    """Each other value of each option that the implementation does not take, with the overload that has it."""
    overloads = next((op.overloads for op in OPS.values() if case.overload in op.overloads), (case.overload,))
    for overload in overloads:
        selected = [name for name in overload.selectors if overload.defaults[name] != case.options.get(name)]
        if overload is not case.overload and len(selected) != 1:
            continue
        for name in selected or overload.options:
            option = overload.options[name]
            if name in grader.adapter.offer.accepts or option.ignores:
                continue
            for value in (each for each in option.values if each != case.options.get(name)):
                if not any(option_violations(overload, _options(case, overload, name, value))):
                    yield overload, name, value


def _options(case: Case, overload: Overload, name: str, value: Scalar) -> dict[str, Scalar]:
    return {**{key: case.options.get(key, default) for key, default in overload.defaults.items()}, name: value}


def _changed(case: Case, overload: Overload, name: str, value: Scalar) -> Case:
    if overload is case.overload:
        return simpler.with_option(case, name, value)
    return replace(case, overload=overload, options=_options(case, overload, name, value))


def _is_ordinary_call_right(grader: Grader) -> bool:
    scope, plan = grader.scope, Plan(grader.scope)
    setting = plan.on([name for name in plan.toggles if name in scope.overload.optional], 0)
    sampler = plan.sampler("matching", setting if plan.valid(plan.sampler("matching", setting)) else {})
    case = scope.fit(plan.shaped(sampler, scope.overload.batch(8)))
    return case is not None and _is_right(grader.examine(case, [VALUE])[VALUE])


def _is_right(graded: Graded) -> bool:
    return graded.numbers is not None and bool(graded.numbers.worst.max(initial=0) < WRONG)
