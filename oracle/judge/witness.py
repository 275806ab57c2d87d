"""Write a shrunk call up as a finding: its cause in words, its exact result in high precision, and its snippet."""

import math
import textwrap
from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np

from oracle.cases.scope import has_soft_labels
from oracle.expect.confirm import is_affordable
from oracle.expect.expectations import exact_result, shaped_like
from oracle.expect.verdict import CONVENTION, WRONG, Verdict
from oracle.judge import perturb
from oracle.judge.diagnosis import IGNORED_ROWS, REPEATED_LABEL, SOFT_LABELS, Diagnosis
from oracle.judge.graded import Graded, Symptom
from oracle.judge.grader import Blame, Grader
from oracle.judge.matching import matching_option
from oracle.judge.remedies import settling_flags
from oracle.judge.simpler import is_plain
from oracle.report.causes import MANY, SEEDED, Cause
from oracle.report.results import Finding
from oracle.spec import guard
from oracle.spec.case import Case, Variant
from oracle.spec.dtypes import Array
from oracle.spec.literals import compact, source
from oracle.spec.observation import Adapter
from oracle.spec.quantity import COTANGENT, VALUE, Mode, Quantity
from oracle.spec.units import unflatten

#: A result with more elements than this is shown by its worst one.
_SHOWN = 32
#: A row of more elements than this is wide.
_NARROW = 8


@lru_cache(maxsize=1)
def features(case: Case) -> frozenset[str]:
    """All that a witness shrunk from the `case` could still need."""
    overload, units = case.overload, case.units
    selected = {f"{name}={case.options[name]}" for name in overload.selectors if overload.options[name].required}
    held = {
        case.variant.value: case.variant is not Variant.PLAIN,
        MANY: case.count > 1,
        SOFT_LABELS: has_soft_labels(units),
        IGNORED_ROWS: perturb.ignored_rows(units).any(),
        REPEATED_LABEL: case.count > 1 or bool(overload.labels and overload.labels.core),
    }
    return frozenset({*case.settings, *selected, SEEDED, _structure(case), *(name for name in held if held[name])})


def _structure(case: Case) -> str:
    if not len(case.units):
        return "an empty tensor"
    if len(case.batch) != len(case.overload.batch(1)):
        return "several batch axes" if case.batch else "no batch axis"
    return "a wide row" if max(case.units.sizes.values(), default=1) > _NARROW else ""


def _needs(witness: Graded, diagnosis: Diagnosis) -> frozenset[str]:
    """What the `witness` cannot do without. Shrinking has tried to take its options and its size away."""
    case, scope = witness.case, witness.scope
    conditions = {SOFT_LABELS, IGNORED_ROWS, REPEATED_LABEL}
    needs = set(features(case)) - {"", *conditions, *scope.pins, *scope.always} | diagnosis.conditions()
    # Any factor but 1 adds a rounding, which is no cause of its own.
    is_gross = witness.numbers is not None and witness.numbers.worst.max(initial=0) == WRONG
    if not is_gross or all(is_plain(case, key) for key in witness.quantity.seeds):
        needs.discard(SEEDED)
    if scope.limits.ndim or scope.limits.multiple > 1 or scope.limits.width:
        needs -= {MANY, _structure(case)} - {"an empty tensor"}
    return frozenset(needs)


def write_up(grader: Grader, witness: Graded, symptom: Symptom, like: str = "") -> Finding:
    """The finding for a shrunk `witness` of the `symptom`. `like` names the backend that it was held against."""
    try:
        with guard.time_limit():
            return _in_full(grader, witness, symptom, like)
    except guard.Overdue:
        return _in_brief(grader, witness, symptom)


def _in_brief(grader: Grader, witness: Graded, symptom: Symptom) -> Finding:
    """With the numbers that grading has found, and no further call or exact arithmetic."""
    case, cause = witness.case.pieces()[0] if witness.case.piece else witness.case, symptom.cause
    exact, observed, spot = None, witness.defects.get(cause), None
    if observed is None:
        exact, observed, spot, _ = _numbers(witness, refined=False)
    snippet = script(grader.adapter, case, witness.quantity, cause, exact, spot)
    text, args = f"{cause.text} (not diagnosed within --timeout)", arguments(case, witness.quantity)
    flags: dict[str, Any] = {"extreme": symptom.extreme, "shared": symptom.shared}
    return Finding(symptom.verdict, text, cause.value, (), args, exact, observed, snippet, **flags)


def _in_full(grader: Grader, witness: Graded, symptom: Symptom, like: str) -> Finding:
    case = witness.case.pieces()[0] if witness.case.piece else witness.case
    diagnosis = Diagnosis(grader, witness, symptom)
    needs = _needs(witness, diagnosis)
    cause = diagnosis.cause(seeded=SEEDED in needs)
    blame = grader.blame(witness, grader) if grader.blame and symptom.verdict is not Verdict.CONVENTION else None
    blame = blame or Blame("")
    # The diagnosis goes by an op's landmarks, and a recorded function has its edges inside.
    if (
        blame.cause
        and case.overload.screens_itself
        and symptom.verdict is not Verdict.LOSSY
        and cause is not Cause.OFFSET
    ):
        cause = blame.cause
    text, observed, exact, spot = cause.text, witness.defects.get(symptom.cause), None, None
    if observed is not None:
        text = f"{text}: {observed}"
        if math.prod(case.shape(witness.quantity)) * case.copies <= _SHOWN and case.units.unit_size <= 4 * _SHOWN:
            exact = compact(exact_result(case, witness.quantity))
    else:
        exact, observed, spot, other = _numbers(witness)
        text = f"{text}: {like} gives {other}" if symptom.cause is Cause.UNLIKE else text
    if cause not in (Cause.COTANGENT, Cause.MISMATCH):
        needs -= {SEEDED}
    extremes = witness.extremes[witness.extremes != 1]
    finding = Finding(
        symptom.verdict,
        "; ".join(filter(None, [text + _only_with(needs, cause), blame.note])),
        cause.value,
        tuple(sorted(needs)),
        arguments(case, witness.quantity),
        exact,
        observed,
        script(grader.adapter, case, witness.quantity, symptom.cause, exact, spot),
        extreme=symptom.extreme,
        onset=float(extremes[0]) if symptom.extreme and len(extremes) else None,
        shared=symptom.shared,
        source=blame.source,
        remedy="; ".join(filter(None, [blame.account, blame.remedy or cause.remedy])),
        settled_by=settling_flags(grader, witness, symptom, needs),
    )
    if setting := matching_option(grader, witness, symptom):
        text, remedy = f"matches this op with {setting}", "if that is not meant, follow the formula that `show` prints"
        return replace(finding, cause=text, source="", remedy=remedy, settled_by=(f"--set {setting}",))
    return finding


def _only_with(needs: frozenset[str], cause: Cause) -> str:
    """What the witness needs, in words. That which the cause or another need implies is left out."""
    implied = {SEEDED} if cause is Cause.COTANGENT else set()
    shown = sorted(needs - implied - ({MANY} if len(needs) > 1 else set()) - {IGNORED_ROWS})
    parts = [f"on {IGNORED_ROWS}"] if IGNORED_ROWS in needs else []
    parts += [f"with {', '.join(shown)}"] if shown else []
    return f" (only {', '.join(parts)})" if parts else ""


def arguments(case: Case, quantity: Quantity) -> dict[str, Any]:
    """The `case`'s arguments as a report holds them, with the seeds of the `quantity` where they are not ones."""
    passed = (name for name in case.options if name in case.settings or case.overload.options[name].required)
    seeds = (key for key in quantity.seeds if (case.arrays[key] != 1).any())
    return {
        **{name: case.written(name) for name in case.tensors},
        **{name: case.options[name] for name in passed},
        **{key: case.written(key) for key in seeds},
    }


def _numbers(witness: Graded, *, refined: bool = True) -> tuple[Any, Any, int | None, Any]:
    """The exact and observed results, their flat index if they are one element of many, and the `--like` backend's.

    If `refined`, the exact result is computed again in high precision where that is affordable.
    """
    case, quantity, numbers = witness.case, witness.quantity, witness.numbers
    assert numbers is not None
    tensor = shaped_like(case, quantity)

    def restored(array: Array) -> Array:
        whole = unflatten(tensor, array, case.batch, case.options) if witness.by_unit else array[0]
        # A tensor that is shared, or that broadcasts, lacks the batch axes even if there is only one unit.
        return np.asarray(whole).reshape(case.shape(quantity))

    observed = restored(numbers.observed)
    other = observed if witness.other is None else restored(witness.other)
    is_repeated = case.copies > 1 and not case.is_summed(quantity)
    badness = numbers.grades * 2 + (numbers.grades != CONVENTION) * np.arctan(numbers.error)
    row, *place = np.unravel_index(np.argmax(badness), badness.shape)
    is_alone = witness.by_unit and len(case.units) > 1 and case.overload.reduction(case.options) == "none"
    if not refined:
        exact = restored(numbers.expected.exact)
    elif observed.size > _SHOWN and is_alone and is_affordable(case.units.take([row])):
        # Only its own unit needs high precision.
        own = exact_result(case.with_units(case.units.take([row])), quantity).reshape(badness.shape[1:])
        exact = restored(np.broadcast_to(own, badness.shape))
    else:
        exact = exact_result(case, quantity) if is_affordable(case.units) else restored(numbers.expected.exact)
    if observed.size <= _SHOWN and not is_repeated:
        return exact.tolist(), observed.tolist(), None, other.tolist()
    marks = np.zeros(badness.shape, bool)
    marks[(row, *place)] = True
    index, shape = list(np.argwhere(restored(marks))[0]), list(observed.shape)
    found = [float(each[tuple(index)]) for each in (exact, observed, other)]
    if is_repeated:
        axis = case.batch_axis(COTANGENT if quantity.like_output else quantity.arg) or 0
        index[axis], shape[axis] = index[axis] + witness.copy * shape[axis], shape[axis] * case.copies
    return found[0], found[1], int(np.ravel_multi_index(index, shape)), found[2]


def script(adapter: Adapter, case: Case, quantity: Quantity, cause: Cause, exact: Any, spot: int | None = None) -> str:
    """A standalone program that makes the `case`'s call on the `adapter`, and prints its `quantity` beside `exact`.

    What it prints depends on the `cause`. Of a large result it prints the element at the flat index `spot`.
    """
    if cause in (Cause.MUTATION, Cause.CRASH) and adapter.differentiates:
        quantity = next((each for each in case.quantities if each.mode is Mode.GRAD), VALUE)
    case = case.tiled(hollow=True)
    setup, body = adapter.snippet(case, quantity)
    shown = "observed.tolist()" if spot is None else f"observed.reshape(-1)[{spot}].tolist()"
    lines = [body, f'print("observed:", {shown})', f'print("exact:   ", {source(exact)})']
    if cause in (Cause.EXCEPTION, Cause.NO_GRADIENT):
        guarded = textwrap.indent(f"{body}\n{lines[1]}", "    ")
        lines[:2] = [f'try:\n{guarded}\nexcept Exception as error:\n    print("observed:", repr(error))']
    elif cause in (Cause.SHAPE, Cause.DTYPE):
        wanted = f"{case.shape(quantity)} {case.dtype}"
        lines[1:] = ['print("observed:", tuple(observed.shape), observed.dtype)', f'print("exact:   ", "{wanted}")']
    elif cause is Cause.MUTATION:
        state = f"[{', '.join(f'{name}.tolist()' for name in [*case.tensors, *quantity.seeds])}]"
        lines = [f"before = {state}", body, f'print("observed:", {state})', 'print("exact:   ", before)']
    elif cause is Cause.UNREPEATABLE:
        lines = [body, 'print("first:   ", observed.tolist())', *lines]
    return "\n".join([setup, *lines]) + "\n"
