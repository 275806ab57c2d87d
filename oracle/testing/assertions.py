"""Assertions for test suites."""

from collections.abc import Callable, Sequence
from typing import Any

from oracle.api import compare
from oracle.errors import OracleError
from oracle.render.console import printable
from oracle.report.report import Report
from oracle.report.results import witness
from oracle.spec.op import Op

#: A longer line holds a large tensor.
_LONGEST_LINE = 2000


def assert_matches(function: Callable[..., Any] | str, op: Op | str | Sequence[Op | str], **settings: Any) -> Report:
    """Assert that a function computes an op, in value and in its derivatives.

    Args:
        function: Your function, "FILE.py:FUNC" or "MODULE:FUNC".
        op: What it should compute.
        **settings: As for `oracle.compare`.

    Returns:
        The report, if it passed.

    Raises:
        AssertionError: With each fault's witness and snippet.
        OracleError: Nothing could be checked.
    """
    __tracebackhide__ = True
    return assert_passed(comparison(function, op, **settings))


def comparison(function: Callable[..., Any] | str, op: Op | str | Sequence[Op | str], **settings: Any) -> Report:
    """The report of `compare` on the `function` and the `op`, with its `settings`."""
    # Without a function, `compare` would check torch and jax in its place.
    if function is None or callable(op):
        raise OracleError('the function comes first and the op second, as in assert_matches(fused, "cross_entropy")')
    return compare(op, function, **settings)


def assert_passed(report: Report) -> Report:
    """Return the `report` if it passed, and raise as `assert_matches` does if not."""
    __tracebackhide__ = True
    if report.exit_code == 2:
        raise OracleError(report.problem)
    if not report.passed:
        raise AssertionError(abridged(_explained(report)))
    return report


def abridged(text: str) -> str:
    """The `text` with each line that would flood a log cut short."""
    note = "  # ... cut short; the finding's `repro` has all of it"
    return "\n".join(line if len(line) <= _LONGEST_LINE else line[:100] + note for line in text.split("\n"))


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
