"""Make the calls of witnesses again. Unlike the cases, these stay the same under another seed or release."""

import json
import re
from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias

import numpy as np

from oracle.checks.gate.evidence import Replayed
from oracle.checks.gate.runs import Run
from oracle.errors import OracleError
from oracle.expect.verdict import WRONG, Verdict
from oracle.report.results import Finding, Result
from oracle.run.job import NotOffered, grader_of
from oracle.run.request import Job, resolve_op
from oracle.spec.arguments import case_from
from oracle.spec.literals import expand, parse_assignment, strict

#: A quantity's name, and the arguments of a call.
Witness: TypeAlias = tuple[str, Mapping[str, Any]]

#: A larger witness would swell the baseline.
_MOST_CHARACTERS = 1000
_MOST_RESULTS = 32


def name_of(quantity: str, call: Mapping[str, Any]) -> str:
    """One text for the `quantity` of the `call`, the same before and after it is stored."""
    return f"{quantity} {json.dumps(strict(dict(call)), sort_keys=True)}"


def witnesses_in(results: Iterable[Result]) -> list[Witness]:
    """The witnesses of the `results` that are wrong numbers, and small enough to store."""
    return [
        (result.quantity, finding.args)
        for result in results
        for finding in result.findings
        if finding.verdict is Verdict.WRONG and isinstance(finding.observed, list | float)
        if len(name_of(result.quantity, finding.args)) <= _MOST_CHARACTERS
    ]


def replay(job: Job, witnesses: Iterable[Witness]) -> dict[str, Replayed]:
    """The results of the `job`'s function at the `witnesses`, by `name_of`. A call that gives none is left out."""
    found = {}
    for name, (quantity, call) in {name_of(*each): each for each in witnesses}.items():
        try:
            case = case_from(resolve_op(job.op), {key: expand(value) for key, value in call.items()}, job.dtype)
            grader = grader_of(job, case.overload)
        except (OracleError, NotOffered, KeyError, TypeError, ValueError):
            # The op or the check has changed since the call was stored, or someone has edited it.
            continue
        scope = grader.scope
        wanted = [each for each in case.quantities if each.name == quantity]
        pinned = all(case.options.get(key, value) == value for key, value in scope.pins.items())
        offered = pinned and case.settings <= {*scope.free, *scope.pins, *scope.always, *case.overload.selectors}
        if not (wanted and offered) or scope.excess(case):
            continue
        outcome = grader.examine(case, wanted).get(wanted[0])
        if outcome and (numbers := outcome.numbers) is not None and numbers.observed.size <= _MOST_RESULTS:
            expected = numbers.expected
            arrays = np.broadcast_arrays(numbers.observed, expected.exact, expected.imprecise_tolerance, numbers.grades)
            observed, exact, bound, grades = (each.ravel() for each in arrays)
            found[name] = Replayed(observed, exact, bound, grades == WRONG)
    return found


def stored_result(run: Run, result: Result, finding: Finding) -> tuple[float, ...]:
    """The flat result to store with the `finding`, or nothing if a plain call does not repeat it.

    That is so for a fault which needs a certain layout, or which depends on earlier calls.
    """
    again = run.evidence and run.evidence.replays.get(name_of(result.quantity, finding.args))
    if not again or not again.wrong.any() or isinstance(finding.observed, str):
        return ()
    repeats = np.array_equal(np.sort(again.observed), np.sort(np.ravel(finding.observed)), equal_nan=True)
    return tuple(again.observed.tolist()) if repeats else ()


def parsed(line: str) -> tuple[dict[str, Any], tuple[float, ...]]:
    """The call and the result in a witness's `line`, which is all that schema 1 kept; or nothing, if it is abridged."""
    found = re.fullmatch(r"\S+ at ([^…×]+) is (\S+), exact \S+", line)
    try:
        call = dict(map(parse_assignment, found[1].split())) if found else {}
        return (call, (float(found[2]),)) if found else ({}, ())
    except (OracleError, ValueError):
        return {}, ()
