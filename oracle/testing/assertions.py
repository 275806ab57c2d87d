"""Assertions for test suites."""

from collections.abc import Callable, Sequence
from typing import Any

from oracle.api import compare
from oracle.errors import OracleError
from oracle.render.console import printable
from oracle.report.report import Report
from oracle.report.results import witness
from oracle.spec.op import Op


def assert_matches(function: Callable[..., Any] | str, op: Op | str | Sequence[Op | str], **settings: Any) -> Report:
    """Assert that `function` computes `op`, in value and in its derivatives. The settings are `oracle.compare`'s.

    The AssertionError holds each cause's witness and snippet. If nothing could be checked, it raises OracleError.
    """
    __tracebackhide__ = True
    return assert_passed(comparison(function, op, **settings))


def comparison(function: Callable[..., Any] | str, op: Op | str | Sequence[Op | str], **settings: Any) -> Report:
    # Without a function, `compare` would check torch and jax in its place.
    if function is None or callable(op):
        raise OracleError('the function comes first and the op second, as in assert_matches(fused, "cross_entropy")')
    return compare(op, function, **settings)


def assert_passed(report: Report) -> Report:
    __tracebackhide__ = True
    if report.exit_code == 2:
        raise OracleError(report.problem)
    if not report.passed:
        raise AssertionError(_explained(report))
    return report


def _explained(report: Report) -> str:
    blocks = []
    for cause in report.causes:
        result, finding = cause.result, cause.finding
        if finding.fails:
            lines = [
                f"{result.op} on {result.backend} is {finding.verdict}: {finding.cause}",
                f"  {witness(result, finding)}",
                f"  in {', '.join(cause.quantities)}; {', '.join(cause.dtypes)}",
            ]
            blocks.append("\n".join([*lines, "", finding.repro]))
    return printable("\n".join(blocks))
