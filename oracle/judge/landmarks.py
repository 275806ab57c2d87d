"""Record the results at an op's landmarks, for reports to show side by side."""

from collections.abc import Iterator

import numpy as np

from oracle.expect.verdict import GRADES
from oracle.judge.graded import Graded
from oracle.report.results import LandmarkResult, Result
from oracle.spec.literals import brief
from oracle.spec.quantity import Mode


def landmark_results(graded: Graded, template: Result) -> Iterator[LandmarkResult]:
    """Of the value and the derivatives by the main tensor. A row of results is shown by its last element."""
    numbers, quantity, units = graded.numbers, graded.quantity, graded.case.units
    if (
        numbers is None
        or not graded.by_unit
        or quantity.mode is Mode.JVP
        or quantity.arg not in ("", units.overload.main.name)
    ):
        return
    expected = numbers.expected
    fields = (
        expected.exact,
        numbers.observed,
        numbers.grades,
        expected.open,
        expected.open_radius,
        expected.accurate_tolerance,
        expected.imprecise_tolerance,
    )
    rows = np.sort(units.distinct()[0])
    columns = [field.reshape(len(units), -1)[rows, -1].tolist() for field in fields]
    tensors, labels = units.overload.tensors, set()
    telling = [name for name in units.tensors if not (tensors[name].factor or tensors[name].derived)]
    for row, exact, observed, grade, is_open, open_radius, accurate_tolerance, imprecise_tolerance in zip(
        rows, *columns, strict=True
    ):
        shown = {name: units.arrays[name][row].tolist() for name in telling}
        at = " ".join(f"{name}={brief(value, template.dtype)}" for name, value in shown.items())
        if at not in labels:
            labels.add(at)
            # Below the dtype's range, the reference only promises 0.
            exact = 0.0 if abs(exact) < template.dtype.tiny * 2.0**-60 else exact + 0.0
            key = (template.op, template.backend, template.dtype, quantity.name, at)
            yield LandmarkResult(
                *key,
                exact,
                observed,
                GRADES[grade],
                is_open,
                imprecise_tolerance if open_radius else 2 * accurate_tolerance,
            )
