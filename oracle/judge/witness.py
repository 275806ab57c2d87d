"""Write a shrunk outcome up as a finding: its cause in words, its exact result from mpmath, and its snippet."""

import textwrap
from typing import Any

import numpy as np

from oracle.case import Case, Manner
from oracle.dtypes import Array
from oracle.expected import exact_result
from oracle.judge.diagnosis import Diagnosis
from oracle.judge.examine import Examiner
from oracle.judge.outcome import Flaw, Outcome
from oracle.judge.signs import Sign, magnitudes
from oracle.judge.simpler import is_plain
from oracle.literals import compact, source
from oracle.probe import VALUE, Kind, Probe
from oracle.results import Finding
from oracle.units import COTANGENT, direction, unflatten
from oracle.verdict import CONVENTION, WRONG

MANY, SEEDED = "several elements", "a cotangent other than 1"
#: A result with more elements than this is shown by its worst one.
_SHOWN = 32
#: Inputs beyond this or its inverse, or whose squares leave the dtype's range, are rare in a model.
_EXTREME = 1e18


def features(case: Case) -> frozenset[str]:
    """All that a witness shrunk from the case could still need."""
    found = {*case.settings, SEEDED, *([case.manner.value] if case.manner is not Manner.PLAIN else [])}
    found |= {f"{name}={case.options[name]}" for name in case.form.selectors if case.form.options[name].required}
    return frozenset(found | {_structure(case)} | ({MANY} if len(case.units) > 1 else set()))


def _structure(case: Case) -> str:
    if not len(case.units):
        return "an empty tensor"
    if len(case.batch) != len(case.form.batch(1)):
        return "several batch axes" if case.batch else "no batch axis"
    return "a wide row" if case.units.width > 8 else ""


def _seeds(case: Case, probe: Probe) -> list[str]:
    """The cotangent and the direction, as far as the probe uses them."""
    return [COTANGENT] * (not probe.like_output) + [direction(probe.direction)] * bool(probe.direction)


def needs_of(examiner: Examiner, outcome: Outcome) -> frozenset[str]:
    case, scope = outcome.case, examiner.scope
    needs = set(features(case)) - {"", *scope.pins, *scope.always}
    plain = all(is_plain(case, key) for key in _seeds(case, outcome.probe))
    # Any factor but 1 adds a rounding, which is no cause of its own.
    if plain or outcome.numbers is None or outcome.numbers.worst.max(initial=0) < WRONG:
        needs.discard(SEEDED)
    if scope.limits.ndim or scope.limits.multiple > 1:
        needs -= {MANY, _structure(case)}
    return frozenset(needs)


def write_up(examiner: Examiner, outcome: Outcome, flaw: Flaw, like: str = "") -> Finding:
    case, probe = outcome.case, outcome.probe
    if case.piece:
        case = case.pieces()[0]
    needs = needs_of(examiner, outcome)
    sign = Diagnosis(examiner, outcome, flaw).sign(seeded=SEEDED in needs)
    cause, observed, exact, spot = sign.text, outcome.defects.get(flaw.sign), None, None
    if observed is not None:
        cause = f"{cause}: {observed}"
        exact = (
            compact(exact_result(case, probe))
            if np.prod(case.shape(probe)) <= _SHOWN and case.units.width < 64
            else None
        )
    else:
        exact, observed, spot, other = _numbers(outcome)
        if flaw.sign is Sign.UNLIKE:
            cause = f"{cause}: {like} gives {other}"
    if sign not in (Sign.COTANGENT, Sign.MISMATCH):
        needs -= {SEEDED}
    shown = sorted(needs - ({SEEDED} if sign is Sign.COTANGENT else set()) - ({MANY} if len(needs) > 1 else set()))
    if shown:
        cause = f"{cause} (with {', '.join(shown)})"
    with np.errstate(all="ignore"):
        largest, smallest = magnitudes(case.units)
    high, low = min(case.dtype.max**0.5, _EXTREME), max(case.dtype.tiny**0.5, 1 / _EXTREME)
    far = np.any(largest > high) or np.any((smallest > 0) & (smallest < low))
    return Finding(
        flaw.verdict,
        cause,
        sign.value,
        tuple(sorted(needs)),
        arguments(case, probe),
        exact,
        observed,
        script(examiner, case, probe, flaw.sign, exact, spot),
        extreme=bool(far),
        shared=flaw.shared,
    )


def arguments(case: Case, probe: Probe) -> dict[str, Any]:
    args = {name: compact(case.passed(name)) for name in case.tensors}
    args |= {
        name: value for name, value in case.options.items() if name in case.settings or case.form.options[name].required
    }
    return args | {key: compact(case.arrays[key]) for key in _seeds(case, probe) if (case.arrays[key] != 1).any()}


def _numbers(outcome: Outcome) -> tuple[Any, Any, int | None, Any]:
    """Exact, observed, the flat index if they are one element of a large result, and the `--like` backend's."""
    case, probe, numbers = outcome.case, outcome.probe, outcome.numbers
    assert numbers is not None
    tensor = case.form.result if probe.like_output else case.form.tensors[probe.arg]

    def restored(array: Array) -> Array:
        return np.asarray(unflatten(tensor, array, case.batch, case.options) if outcome.by_unit else array[0])

    observed = restored(numbers.observed)
    other = observed if outcome.other is None else restored(outcome.other)
    if observed.size <= _SHOWN:
        return exact_result(case, probe).tolist(), observed.tolist(), None, other.tolist()
    badness = numbers.grades + (numbers.grades > CONVENTION) * np.arctan(numbers.error) / 2
    spot = int(np.argmax(restored(badness)))
    if outcome.by_unit and len(case.units) > 1 and case.form.reduction(case.options) == "none":
        # Only its own unit needs mpmath.
        row, *place = np.unravel_index(np.argmax(badness), badness.shape)
        exact = exact_result(case.with_units(case.units.take([row])), probe).reshape(badness.shape[1:])[tuple(place)]
        marks = np.zeros(badness.shape)
        marks[(row, *place)] = 1
        spot = int(np.argmax(restored(marks)))
    else:
        exact = exact_result(case, probe).flat[spot]
    return float(exact), float(observed.flat[spot]), spot, float(other.flat[spot])


def script(examiner: Examiner, case: Case, probe: Probe, sign: Sign, exact: Any, spot: int | None = None) -> str:
    """A standalone program that prints the observed result beside the exact one."""
    if sign in (Sign.MUTATION, Sign.CRASH) and examiner.adapter.differentiates:
        probe = next((each for each in case.probes if each.kind is Kind.GRAD), VALUE)
    setup, body = examiner.adapter.snippet(case, probe)
    shown = "observed.tolist()" if spot is None else f"observed.reshape(-1)[{spot}].tolist()"
    lines = [body, f'print("observed:", {shown})', f'print("exact:   ", {source(exact)})']
    if sign in (Sign.EXCEPTION, Sign.NO_GRADIENT):
        guarded = textwrap.indent(f"{body}\n{lines[1]}", "    ")
        lines[:2] = [f'try:\n{guarded}\nexcept Exception as error:\n    print("observed:", repr(error))']
    elif sign in (Sign.SHAPE, Sign.DTYPE):
        wanted = f"{case.shape(probe)} {case.dtype}"
        lines[1:] = [
            'print("observed:", tuple(observed.shape), observed.dtype)',
            f'print("exact:   ", "{wanted}")',
        ]
    elif sign is Sign.MUTATION:
        state = f"[{', '.join(f'{name}.tolist()' for name in [*case.tensors, *[COTANGENT] * (probe != VALUE)])}]"
        lines = [f"before = {state}", body, f'print("observed:", {state})', 'print("exact:   ", before)']
    elif sign is Sign.UNREPEATABLE:
        lines = [body, 'print("first:   ", observed.tolist())', *lines]
    return "\n".join([setup, *lines]) + "\n"
