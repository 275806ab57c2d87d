"""Write a shrunk outcome up as a finding: its cause in words, its exact result from mpmath, and its snippet."""

import textwrap
from typing import Any

import numpy as np

from oracle.expect.expectations import exact_result
from oracle.expect.verdict import CONVENTION, WRONG
from oracle.judge.diagnosis import Diagnosis
from oracle.judge.graded import Graded, Symptom
from oracle.judge.grader import Grader
from oracle.judge.simpler import is_plain
from oracle.judge.symptoms import magnitudes
from oracle.report.causes import Cause
from oracle.report.results import Finding
from oracle.spec.case import Case, Variant
from oracle.spec.dtypes import Array
from oracle.spec.literals import compact, source
from oracle.spec.quantity import VALUE, Mode, Quantity
from oracle.spec.units import COTANGENT, direction, unflatten

MANY, SEEDED = "several elements", "a cotangent other than 1"
#: A result with more elements than this is shown by its worst one.
_SHOWN = 32
#: Inputs beyond this or its inverse, or whose squares leave the dtype's range, are rare in a model.
_EXTREME = 1e18


def features(case: Case) -> frozenset[str]:
    """All that a witness shrunk from the case could still need."""
    found = {*case.settings, SEEDED, *([case.variant.value] if case.variant is not Variant.PLAIN else [])}
    found |= {
        f"{name}={case.options[name]}" for name in case.overload.selectors if case.overload.options[name].required
    }
    return frozenset(found | {_structure(case)} | ({MANY} if len(case.units) > 1 else set()))


def _structure(case: Case) -> str:
    if not len(case.units):
        return "an empty tensor"
    if len(case.batch) != len(case.overload.batch(1)):
        return "several batch axes" if case.batch else "no batch axis"
    return "a wide row" if case.units.width > 8 else ""


def _seeds(case: Case, quantity: Quantity) -> list[str]:
    """The cotangent and the direction, as far as the quantity uses them."""
    return [COTANGENT] * (not quantity.like_output) + [direction(quantity.direction)] * bool(quantity.direction)


def needs_of(grader: Grader, outcome: Graded) -> frozenset[str]:
    case, scope = outcome.case, grader.scope
    needs = set(features(case)) - {"", *scope.pins, *scope.always}
    plain = all(is_plain(case, key) for key in _seeds(case, outcome.quantity))
    # Any factor but 1 adds a rounding, which is no cause of its own.
    if plain or outcome.numbers is None or outcome.numbers.worst.max(initial=0) < WRONG:
        needs.discard(SEEDED)
    if scope.limits.ndim or scope.limits.multiple > 1:
        needs -= {MANY, _structure(case)}
    return frozenset(needs)


def write_up(grader: Grader, outcome: Graded, symptom: Symptom, like: str = "") -> Finding:
    case, quantity = outcome.case, outcome.quantity
    if case.piece:
        case = case.pieces()[0]
    needs = needs_of(grader, outcome)
    cause = Diagnosis(grader, outcome, symptom).cause(seeded=SEEDED in needs)
    text, observed, exact, spot = cause.text, outcome.defects.get(symptom.cause), None, None
    if observed is not None:
        text = f"{text}: {observed}"
        exact = (
            compact(exact_result(case, quantity))
            if np.prod(case.shape(quantity)) <= _SHOWN and case.units.width < 64
            else None
        )
    else:
        exact, observed, spot, other = _numbers(outcome)
        if symptom.cause is Cause.UNLIKE:
            text = f"{text}: {like} gives {other}"
    if cause not in (Cause.COTANGENT, Cause.MISMATCH):
        needs -= {SEEDED}
    shown = sorted(needs - ({SEEDED} if cause is Cause.COTANGENT else set()) - ({MANY} if len(needs) > 1 else set()))
    if shown:
        text = f"{text} (with {', '.join(shown)})"
    with np.errstate(all="ignore"):
        largest, smallest = magnitudes(case.units)
    high, low = min(case.dtype.max**0.5, _EXTREME), max(case.dtype.tiny**0.5, 1 / _EXTREME)
    far = np.any(largest > high) or np.any((smallest > 0) & (smallest < low))
    return Finding(
        symptom.verdict,
        text,
        cause.value,
        tuple(sorted(needs)),
        arguments(case, quantity),
        exact,
        observed,
        script(grader, case, quantity, symptom.cause, exact, spot),
        extreme=bool(far),
        shared=symptom.shared,
    )


def arguments(case: Case, quantity: Quantity) -> dict[str, Any]:
    args = {name: compact(case.passed(name)) for name in case.tensors}
    args |= {
        name: value
        for name, value in case.options.items()
        if name in case.settings or case.overload.options[name].required
    }
    return args | {key: compact(case.arrays[key]) for key in _seeds(case, quantity) if (case.arrays[key] != 1).any()}


def _numbers(outcome: Graded) -> tuple[Any, Any, int | None, Any]:
    """Exact, observed, the flat index if they are one element of a large result, and the `--like` backend's."""
    case, quantity, numbers = outcome.case, outcome.quantity, outcome.numbers
    assert numbers is not None
    tensor = case.overload.result if quantity.like_output else case.overload.tensors[quantity.arg]

    def restored(array: Array) -> Array:
        return np.asarray(unflatten(tensor, array, case.batch, case.options) if outcome.by_unit else array[0])

    observed = restored(numbers.observed)
    other = observed if outcome.other is None else restored(outcome.other)
    if observed.size <= _SHOWN:
        return exact_result(case, quantity).tolist(), observed.tolist(), None, other.tolist()
    badness = numbers.grades + (numbers.grades > CONVENTION) * np.arctan(numbers.error) / 2
    spot = int(np.argmax(restored(badness)))
    if outcome.by_unit and len(case.units) > 1 and case.overload.reduction(case.options) == "none":
        # Only its own unit needs mpmath.
        row, *place = np.unravel_index(np.argmax(badness), badness.shape)
        exact = exact_result(case.with_units(case.units.take([row])), quantity).reshape(badness.shape[1:])[tuple(place)]
        marks = np.zeros(badness.shape)
        marks[(row, *place)] = 1
        spot = int(np.argmax(restored(marks)))
    else:
        exact = exact_result(case, quantity).flat[spot]
    return float(exact), float(observed.flat[spot]), spot, float(other.flat[spot])


def script(grader: Grader, case: Case, quantity: Quantity, cause: Cause, exact: Any, spot: int | None = None) -> str:
    """A standalone program that prints the observed result beside the exact one."""
    if cause in (Cause.MUTATION, Cause.CRASH) and grader.adapter.differentiates:
        quantity = next((each for each in case.quantities if each.mode is Mode.GRAD), VALUE)
    setup, body = grader.adapter.snippet(case, quantity)
    shown = "observed.tolist()" if spot is None else f"observed.reshape(-1)[{spot}].tolist()"
    lines = [body, f'print("observed:", {shown})', f'print("exact:   ", {source(exact)})']
    if cause in (Cause.EXCEPTION, Cause.NO_GRADIENT):
        guarded = textwrap.indent(f"{body}\n{lines[1]}", "    ")
        lines[:2] = [f'try:\n{guarded}\nexcept Exception as error:\n    print("observed:", repr(error))']
    elif cause in (Cause.SHAPE, Cause.DTYPE):
        wanted = f"{case.shape(quantity)} {case.dtype}"
        lines[1:] = [
            'print("observed:", tuple(observed.shape), observed.dtype)',
            f'print("exact:   ", "{wanted}")',
        ]
    elif cause is Cause.MUTATION:
        state = f"[{', '.join(f'{name}.tolist()' for name in [*case.tensors, *[COTANGENT] * (quantity != VALUE)])}]"
        lines = [f"before = {state}", body, f'print("observed:", {state})', 'print("exact:   ", before)']
    elif cause is Cause.UNREPEATABLE:
        lines = [body, 'print("first:   ", observed.tolist())', *lines]
    return "\n".join([setup, *lines]) + "\n"
