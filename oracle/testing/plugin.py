"""The pytest plugin. Every pytest run loads it, so it imports nothing of the package until a test asks for it.

Its names say `loss_oracle`, because suites that test against the database use a plain `oracle` marker and flag.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from collections.abc import Callable

    from oracle.report.report import Report


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("loss-oracle")
    group.addoption("--loss-oracle", action="store_true", help="Also run the checks of [tool.oracle], as tests.")
    group.addoption("--loss-oracle-config", metavar="PATH", help="The same, with the table of this file.")


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers", "loss_oracle(*ops, dtype=None, **settings): one test per op and dtype, for the loss_oracle fixture."
    )


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    marker = metafunc.definition.get_closest_marker("loss_oracle")
    if marker is None or "loss_oracle" not in metafunc.fixturenames:
        return
    from oracle.errors import OracleError
    from oracle.run.request import chosen_dtypes, listed, resolve_op

    try:
        ops = {resolve_op(op).name: op for op in listed(marker.args)}
        dtypes = chosen_dtypes(marker.kwargs.get("dtype"))
        if not ops:
            raise OracleError('the marker names no op; write it like @pytest.mark.loss_oracle("cross_entropy")')
    except OracleError as error:
        raise pytest.Collector.CollectError(f"{metafunc.definition.name}: {error}") from None
    cases = [pytest.param((op, dtype), id=f"{name}-{dtype}") for name, op in ops.items() for dtype in dtypes]
    metafunc.parametrize("loss_oracle", cases, indirect=True)


class Checker:
    """Call it with a function, or with a mapping from the marker's ops to their functions."""

    def __init__(self, op: Any, dtype: Any, settings: dict[str, Any]) -> None:
        self.op, self.dtype, self._settings = op, dtype, settings
        self.called = False

    def __call__(self, function: Callable[..., Any] | str | dict[Any, Any], **settings: Any) -> Report:
        __tracebackhide__ = True
        from oracle.spec.dtypes import STANDARD
        from oracle.testing.assertions import assert_passed, comparison

        self.called = True
        chosen = function[self.op] if isinstance(function, dict) else function
        settings = {**self._settings, **settings}
        report = comparison(chosen, self.op, **{**settings, "dtype": self.dtype})
        if settings.get("dtype") is None and not any(result.points for result in report.results):
            # Nobody asked for this dtype by name. But a function that offers none must not pass as skipped.
            others = ({**settings, "dtype": each, "values_only": True} for each in STANDARD if each != self.dtype)
            if any(comparison(chosen, self.op, **each).exit_code != 2 for each in others):
                pytest.skip(str(report.problem))
        return assert_passed(report)


@pytest.fixture
def loss_oracle(request: pytest.FixtureRequest) -> Checker:
    """Asserts that a function computes this test's op in this test's dtype."""
    if not hasattr(request, "param"):
        pytest.fail('the loss_oracle fixture needs a marker: @pytest.mark.loss_oracle("cross_entropy")', pytrace=False)
    op, dtype = request.param
    return Checker(op, dtype, dict(request.node.get_closest_marker("loss_oracle").kwargs))


@pytest.hookimpl(trylast=True)
def pytest_runtest_call(item: pytest.Item) -> None:
    """Last, and so only after a test that has passed."""
    checker = getattr(item, "funcargs", {}).get("loss_oracle")
    if isinstance(checker, Checker) and not checker.called:
        pytest.fail("nothing was checked; call the fixture with your function: loss_oracle(fused)", pytrace=False)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(session: pytest.Session, config: pytest.Config, items: list[pytest.Item]) -> None:
    """First, so that -k and --deselect see these items too."""
    if config.getoption("loss_oracle") or config.getoption("loss_oracle_config"):
        from oracle.testing.gate_items import Checks

        items += session.genitems(Checks.from_parent(session, name="loss-oracle", nodeid="loss-oracle"))
