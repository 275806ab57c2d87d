"""Assertions for test suites."""

from collections.abc import Callable, Sequence
from typing import Any

from oracle.api import compare
from oracle.errors import OracleError
from oracle.render.console import abridged, printable
from oracle.render.facts import facts_of
from oracle.report.report import Report
from oracle.run.request import Function, names_a_file
from oracle.spec.op import Op


def assert_matches(
    function: Callable[..., Any] | str, op: Op | Function | Sequence[Op | str] | None = None, **settings: Any
) -> Report:
    """Assert that a function computes an op, in value and in its derivatives.

    Args:
        function: Your function, "FILE.py:FUNC" or "MODULE:FUNC".
        op: What it should compute: an op, or a plain function. With none, it is held to its own exact meaning.
        **settings: As for `oracle.compare`.

    Returns:
        The report, if it passed.

    Raises:
        AssertionError: With each fault's witness and snippet.
        OracleError: Nothing could be checked.
    """
    __tracebackhide__ = True
    return assert_passed(comparison(function, op, **settings))


def comparison(
    function: Callable[..., Any] | str, op: Op | Function | Sequence[Op | str] | None, **settings: Any
) -> Report:
    """The report of `compare` on the `function` and the `op`, with its `settings`."""
    # Without a function, `compare` would check torch and jax in its place.
    if function is None or _is_swapped(function, op):
        raise OracleError('the function comes first and the op second, as in assert_matches(fused, "cross_entropy")')
    return compare(function, **settings) if op is None else compare(op, function, **settings)


def _is_swapped(function: object, op: object) -> bool:
    names_an_op = isinstance(function, Op) or (isinstance(function, str) and not names_a_file(function))
    return names_an_op and not isinstance(op, Op | str)


def assert_passed(report: Report) -> Report:
    """Return the `report` if it passed, and raise as `assert_matches` does if not."""
    __tracebackhide__ = True
    if report.exit_code == 2:
        raise OracleError(report.problem)
    if not report.passed:
        explained = "\n".join(each.as_text() for each in facts_of(report) if each.fails)
        raise AssertionError(abridged(printable(explained)))
    return report
