"""Read a report back from the JSON of `compare`, `sweep` or `gate`."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec

from oracle.checks.gate.documents import converted, read_json
from oracle.errors import OracleError
from oracle.report.report import SCHEMA, Report
from oracle.report.results import Finding, LandmarkResult, Result

_REMEDY = "name a file that --json of `compare`, `sweep` or `gate` wrote"


class _Document(msgspec.Struct):
    results: tuple[Result, ...]
    environment: dict[str, Any]
    landmarks: tuple[LandmarkResult, ...] = ()


def read_report(path: Path) -> Report:
    """The report that was saved at `path`, by this release or an earlier one."""
    stored = read_json(path, SCHEMA + 1, _REMEDY)
    if "results" not in stored and "runs" in stored:
        raise OracleError(f"{path} is a baseline, not a report; `gate` holds a run against it")
    if stored["schema"] > SCHEMA:
        raise OracleError(f"{path} is of a newer version: schema {stored['schema']}; upgrade loss-oracle")
    document = converted(stored, _Document, f"{path} is damaged", _REMEDY)
    if not document.results:
        raise OracleError(f"{path} is of a run that checked nothing; make that run again")
    results = (replace(each, findings=tuple(map(_with_numbers, each.findings))) for each in document.results)
    return Report(tuple(results), document.landmarks, document.environment)


def _with_numbers(finding: Finding) -> Finding:
    return replace(
        finding, args=revived(finding.args), exact=revived(finding.exact), observed=revived(finding.observed)
    )


def revived(value: Any) -> Any:
    """The `value` from strict JSON, with its non-finite numbers as floats again. Large arrays stay compact."""
    if isinstance(value, dict):
        return {key: revived(item) for key, item in value.items()}
    if isinstance(value, list):
        return [revived(item) for item in value]
    return float(value) if value in ("nan", "inf", "-inf") else value
