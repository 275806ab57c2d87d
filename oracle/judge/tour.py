"""Record the results at an op's landmarks, for reports to show side by side."""

from collections.abc import Iterator

import numpy as np

from oracle.judge.outcome import Outcome
from oracle.literals import brief
from oracle.probe import Kind
from oracle.results import Result, Sight
from oracle.verdict import GRADES


def sights(outcome: Outcome, template: Result) -> Iterator[Sight]:
    """Of the value and the derivatives by the main tensor. A row of results is shown by its last element."""
    numbers, probe, units = outcome.numbers, outcome.probe, outcome.case.units
    if numbers is None or not outcome.by_unit or probe.kind is Kind.JVP or probe.arg not in ("", units.form.main.name):
        return
    expected = numbers.expected
    fields = (
        expected.exact,
        numbers.observed,
        numbers.grades,
        expected.open,
        expected.reach,
        expected.tight,
        expected.loose,
    )
    rows = np.sort(units.distinct()[0])
    columns = [field.reshape(len(units), -1)[rows, -1].tolist() for field in fields]
    tensors, labels = units.form.tensors, set()
    telling = [name for name in units.tensors if not (tensors[name].factor or tensors[name].derived)]
    for row, exact, observed, grade, is_open, reach, tight, loose in zip(rows, *columns, strict=True):
        shown = {name: units.arrays[name][row].tolist() for name in telling}
        at = " ".join(f"{name}={brief(value, template.dtype)}" for name, value in shown.items())
        if at not in labels:
            labels.add(at)
            # Below the dtype's range, the reference only promises 0.
            exact = 0.0 if abs(exact) < template.dtype.tiny * 2.0**-60 else exact + 0.0
            key = (template.op, template.backend, template.dtype, probe.quantity, at)
            yield Sight(*key, exact, observed, GRADES[grade], is_open, loose if reach else 2 * tight)
