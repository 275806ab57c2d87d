"""The rules of the gate and of `diff`, on findings that are written out."""

from dataclasses import replace

import pytest
from msgspec import structs

import oracle
from oracle.checks.gate.baseline import Baseline
from oracle.checks.gate.records import record_of
from oracle.checks.gate.rules import changes_in
from oracle.checks.gate.runs import runs_of
from oracle.checks.gate.standard import Standard
from oracle.expect.verdict import Verdict
from oracle.report.report import Report
from oracle.report.results import Finding, LandmarkResult, Result
from oracle.spec.dtypes import DType


def finding(verdict="wrong", sign="wrong-number", ranges=((2.0, 4.0),), points=100, excess=50.0, needs=()):
    clear = {"clear_ranges": ranges, "clear_points": points} if excess >= 2 else {}
    witness = ({"input": [float("inf")]}, [1.0], [float("nan")], "")
    fails = verdict == "wrong"
    return Finding(Verdict(verdict), sign, sign, needs, *witness, points, ranges, excess=excess, fails=fails, **clear)


def report(*findings, slope=None, backend="torch", **environment):
    verdict = findings[0].verdict if findings else Verdict.ACCURATE
    place = ("l1", backend, DType.FLOAT32, "value")
    kink = LandmarkResult(
        *place, "input=0", 0.0, slope or 0.0, Verdict.CONVENTION if slope else Verdict.ACCURATE, True, 1e-6
    )
    return Report((Result(*place, verdict, 1000, findings=findings),), (kink,), environment)


def failures(before, after):
    (old,), (new,) = runs_of(before), runs_of(after)
    return [change.kind for change in changes_in(new, record_of(old)) if change.fails]


ROUGH = {"verdict": "imprecise", "sign": "cancellation"}


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ([], [finding(**ROUGH, excess=1.2)]),
        ([finding(**ROUGH)], [finding(excess=1.1, points=2), finding(**ROUGH)]),
        ([finding(**ROUGH)], [finding("imprecise", "rounding", ((1.5, 4.0), (-9.0, -9.0)), 120, 300.0, ("weight",))]),
        ([finding()], [finding(sign="slightly-off", excess=60.0, needs=("several elements",))]),
        ([finding()], [finding(**ROUGH)]),
        ([finding(), finding(ranges=((9.0, 20.0),))], [finding(ranges=((2.0, 20.0),), points=200)]),
    ],
)
def test_what_a_last_bit_can_do_and_what_is_better_pass(before, after):
    assert failures(report(*before), report(*after)) == []


@pytest.mark.parametrize(
    ("before", "after", "kind"),
    [
        ([], [finding(excess=1.1)], "new finding"),
        ([], [finding(**ROUGH)], "new finding"),
        ([finding(**ROUGH)], [finding()], "worse verdict"),
        ([finding()], [finding(excess=150.0)], "larger error"),
        ([finding()], [finding(points=200)], "more points"),
        ([finding(**ROUGH)], [replace(finding(**ROUGH, ranges=((2.0, 90.0),)), fails=True)], "new finding"),
        ([finding()], [finding(ranges=((2.0, 4.0), (-1.0, -1.0)), points=101)], "new finding"),
        ([finding()], [finding(), finding(sign="overflow")], "new finding"),
        ([finding(needs=("weight",))], [finding(needs=("weight",)), finding(needs=("beta",))], "new finding"),
        ([replace(finding(), shared=True, fails=False)], [finding()], "new finding"),
    ],
)
def test_what_is_new_or_worse_fails(before, after, kind):
    assert failures(report(*before), report(*after)) == [kind]


@pytest.mark.parametrize(
    ("before", "after", "changed"), [(0, 1, True), (1, 0, True), (1, -1, True), (1, 1 + 1e-7, False)]
)
def test_a_convention_may_not_change(before, after, changed):
    assert failures(report(slope=before), report(slope=after)) == ["changed convention"] * changed


def test_on_other_versions_only_a_new_fault_fails_the_shipped_record():
    (old,), (new,) = runs_of(report()), runs_of(report(finding(), finding(**ROUGH), slope=1))
    changes = Standard(Baseline({old.key: structs.replace(record_of(old), cases="same")}), lenient=True).changes(new)
    assert [change.kind for change in changes] == ["new finding", "tolerated change", "tolerated change"]


def test_diff_shows_both_directions_and_the_versions(cli, tmp_path):
    old, new = tmp_path / "old.json", tmp_path / "new.json"
    old.write_text(report(torch="2.11").to_json())
    new.write_text(report(finding(), torch="2.13").to_json())
    worse, better = cli("diff", old, new), cli("diff", new, old, "--json", "-")
    assert (worse.code, better.code, cli("diff", new, new).code) == (1, 0, 0)
    assert "torch: 2.11 → 2.13" in worse.out
    assert "at input=[inf] is nan, exact 1" in worse.out
    assert [change["kind"] for change in better.json["changes"]] == ["no longer occurs"]


def test_diff_pairs_two_lone_backends():
    assert [change.kind for change in oracle.diff(report(), report(slope=1, backend="impl")).changes] == [
        "changed convention"
    ]


@pytest.mark.parametrize("text", ["", "{}", '{"schema": 1, "results": [3], "environment": {}}', '{"schema": 9}'])
def test_diff_refuses_what_is_no_report(cli, tmp_path, text):
    (tmp_path / "bad.json").write_text(text)
    ran = cli("diff", tmp_path / "bad.json", tmp_path / "bad.json")
    assert (ran.code, len(ran.err.splitlines())) == (2, 1)


def test_two_runs_that_checked_nothing_are_not_the_same():
    nothing = Report((Result("l1", "torch", DType.FLOAT32, "value", Verdict.UNCOVERED),))
    assert oracle.diff(nothing, nothing).exit_code == 2


SPARSE = {"needs": ("weight",), "sign": "denominator"}


@pytest.mark.parametrize(
    ("before", "after", "passes"),
    [
        (finding(), finding(sign="slightly-off", ranges=((1.0, 9.0), (1e30, 1e31)), points=900, excess=1e9), True),
        (finding(**SPARSE), finding(**SPARSE, ranges=((-0.1, -0.1),)), True),
        (finding(ranges=((1.0, 1.0), (2.0, 2.0), (6e4, 6e4)), points=9), finding(ranges=((500.0, 500.0),)), True),
        (finding(), finding(ranges=((2.0, 4.0), (-1.0, -1.0))), False),
        (finding(**SPARSE), finding(ranges=((-0.1, -0.1),)), False),
        (finding(), finding(excess=float("inf")), False),
        (finding(), finding(sign="exception"), False),
        (replace(finding(), extreme=True, fails=False), finding(), False),
    ],
)
def test_under_another_seed_a_finding_is_held_to_its_kind_and_place(before, after, passes):
    assert oracle.diff(report(before, seed=0), report(after, seed=1)).passed is passes


def test_cases_that_a_busy_machine_scaled_down_are_shown_and_do_not_fail():
    (result,) = report(finding(ranges=((1.5, 4.0),))).results
    scaled = Report((replace(result, uncovered={"full sizes": "too slow"}),))
    assert [change.kind for change in oracle.diff(report(finding()), scaled).changes] == ["tolerated change"]
