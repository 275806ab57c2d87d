"""Graded points are counted once each, and a fault is shrunk to a small and plain witness."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from oracle.adapters.user import Implementation
from oracle.expect.verdict import Verdict
from oracle.judge.grader import Grader
from oracle.judge.shrink import Shrinker, telling_rows
from oracle.judge.tally import Tally, fails
from oracle.ops import find
from oracle.report.results import Finding, Result
from oracle.run.job import scope_of
from oracle.spec.arguments import case_from
from oracle.spec.dtypes import DType
from oracle.spec.quantity import VALUE

OP = find("leaky_relu")


def capped(input, negative_slope=0.01):
    return torch.nn.functional.leaky_relu(input, negative_slope).clamp(max=6)


def graded(function, **arguments):
    adapter = Implementation(function).adapter(OP, OP.overloads[0], None)
    grader = Grader(adapter, scope_of(OP.overloads[0], adapter, DType.FLOAT32, {}))
    return grader, grader.examine(case_from(OP, arguments, DType.FLOAT32), [VALUE])[VALUE]


def test_copies_of_a_point_count_once_and_one_cause_gives_one_finding():
    tally = Tally()
    for inputs in ([1, 1, 1, -2, 40, 40], [50, 3]):
        tally.record(*graded(capped, input=inputs))
    (result,) = tally.results(
        Result(OP.name, "impl", DType.FLOAT32, "", Verdict.UNCOVERED), strict=False, built_in=False
    )
    assert result.counts == {"accurate": 3, "convention": 0, "imprecise": 0, "wrong": 2}
    assert [(each.points, each.fails) for each in result.findings] == [(2, True)]


def test_a_witness_has_one_round_number_and_the_default_options():
    grader, origin = graded(capped, input=np.linspace(-9.3, 41.7, 24).reshape(2, 3, 4), negative_slope=0.3)
    symptom, rows = next(origin.symptoms())
    witness = Shrinker(grader, origin, symptom, telling_rows(origin, symptom, rows)).shrink().case
    (number,) = witness.arrays["input"].tolist()
    assert number > 6 and number == np.float32(f"{number:.2g}") and not witness.settings


def test_a_witness_keeps_the_option_and_the_length_that_its_fault_needs():
    def forgets_the_slope(input, negative_slope=0.01):
        return torch.nn.functional.leaky_relu(input, negative_slope if input.numel() <= 16 else 0.01)

    grader, origin = graded(forgets_the_slope, input=np.linspace(-9, 9, 100), negative_slope=0.5)
    symptom, rows = next(origin.symptoms())
    witness = Shrinker(grader, origin, symptom, telling_rows(origin, symptom, rows)).shrink().case
    assert witness.size == 17 and witness.settings == {"negative_slope"}


@pytest.mark.parametrize(
    ("verdict", "fields", "by_default", "in_a_library", "if_strict"),
    [
        (Verdict.WRONG, {}, True, True, True),
        (Verdict.WRONG, {"extreme": True}, False, False, True),
        (Verdict.WRONG, {"shared": True}, False, False, False),
        (Verdict.LOSSY, {}, True, False, True),
        (Verdict.IMPRECISE, {}, False, False, True),
        (Verdict.CONVENTION, {}, False, False, False),
    ],
)
def test_what_fails(verdict, fields, by_default, in_a_library, if_strict):
    finding = replace(Finding(verdict, "", "wrong-number", (), {}, None, 0.0, ""), **fields)
    assert fails(finding, strict=False, built_in=False) is by_default
    assert fails(finding, strict=False, built_in=True) is in_a_library
    assert fails(finding, strict=True, built_in=True) is if_strict
