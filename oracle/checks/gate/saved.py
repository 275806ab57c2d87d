"""Read a report back from the JSON of `compare`, `sweep` or `gate`."""

from pathlib import Path
from typing import Any

from oracle.checks.gate.documents import Fields, read_json
from oracle.errors import OracleError
from oracle.expect.verdict import Verdict
from oracle.report.report import SCHEMA, Report
from oracle.report.results import Finding, LandmarkResult, Result
from oracle.spec.dtypes import DType


def read_report(path: Path) -> Report:
    document = read_json(path, SCHEMA, "name a file that --json of `compare`, `sweep` or `gate` wrote")
    if "results" not in document.table and "runs" in document.table:
        raise OracleError(f"{path} is a baseline, not a report; `gate` holds a run against it")
    results = [document.within(each, f"result {at}") for at, each in enumerate(document.get("results", list), 1)]
    landmark_results = [document.within(each, "a landmark") for each in document.get("landmarks", list, [])]
    return Report(
        tuple(map(_result, results)), tuple(map(_landmark_result, landmark_results)), document.get("environment", dict)
    )


def _place(row: Fields) -> tuple[str, str, DType, str]:
    return row.get("op", str), row.get("backend", str), row.choice("dtype", DType), row.get("quantity", str)


def _result(row: Fields) -> Result:
    gaps = row.within(row.get("uncovered", dict, {}), "uncovered")
    return Result(
        *_place(row),
        row.choice("verdict", Verdict),
        row.get("points", int),
        row.number("max_ulp"),
        tuple(_finding(row.within(each, "a finding")) for each in row.get("findings", list)),
        uncovered={what: gaps.get(what, str) for what in gaps.table},
        runs_on=row.get("runs_on", str, "cpu"),
    )


def _finding(row: Fields) -> Finding:
    verdict = row.choice("verdict", Verdict)
    return Finding(
        verdict,
        row.get("cause", str),
        row.get("sign", str, ""),
        row.texts("needs"),
        _revived(row.get("args", dict)),
        _revived(row.table.get("exact")),
        _revived(row.table.get("observed")),
        row.get("repro", str),
        points=row.get("points", int, 1),
        ranges=row.ranges("ranges"),
        clear_ranges=row.ranges("clear_ranges"),
        clear_points=row.get("clear_points", int, 1),
        excess=row.number("excess", 0),
        extreme=row.get("extreme", bool, False),
        shared=row.get("shared", bool, False),
        fails=row.get("fails", bool, verdict is Verdict.WRONG),
    )


def _landmark_result(row: Fields) -> LandmarkResult:
    return LandmarkResult(
        *_place(row),
        row.get("at", str),
        row.number("exact"),
        row.number("observed"),
        row.choice("verdict", Verdict),
        row.get("open", bool),
        row.number("tolerance"),
    )


def _revived(value: Any) -> Any:
    """With non-finite numbers as floats again, and large arrays still compact."""
    if isinstance(value, dict):
        return {key: _revived(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_revived(item) for item in value]
    return float(value) if value in ("nan", "inf", "-inf") else value
