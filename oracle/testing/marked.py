"""The tests that `loss_oracle` markers ask for, and the fixture's value in each."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pytest

from oracle.errors import OracleError
from oracle.report.report import Report
from oracle.run.request import Function, Request, chosen_dtypes, listed, resolve_op
from oracle.spec.dtypes import STANDARD, DType
from oracle.testing.assertions import assert_passed, comparison


@dataclass(frozen=True)
class Marked:
    """One op and one dtype of one of a test's markers."""

    op: Any
    dtype: DType
    #: The keywords of that marker.
    settings: Mapping[str, Any]
    #: All the markers of the test, its class and its module.
    markers: Sequence[pytest.Mark]


def parameters(test: str, markers: Sequence[pytest.Mark]) -> list[Any]:
    """A pytest parameter for each op and dtype of each of the `markers`, which are those of the named `test`."""
    found = []
    try:
        for marker in markers:
            if not (ops := _ops(marker)):
                raise OracleError('the marker names no op; write it like @pytest.mark.loss_oracle("cross_entropy")')
            found += [
                pytest.param(Marked(op, dtype, marker.kwargs, markers), id=f"{name}-{dtype}")
                for name, op in ops.items()
                for dtype in _request(marker, op).dtypes()
            ]
    except OracleError as error:
        raise pytest.Collector.CollectError(f"{test}: {error}") from None
    return found


def _request(marker: pytest.Mark, op: Any) -> Request:
    return Request(
        [op], **{key: marker.kwargs[key] for key in ("dtype", "example", "domains", "set") if key in marker.kwargs}
    )


def _ops(marker: pytest.Mark) -> dict[str, Any]:
    return {resolve_op(_request(marker, op).ops[0]).name: op for op in listed(marker.args)}


class Checker:
    """The value of the `loss_oracle` fixture."""

    def __init__(self, marked: Marked) -> None:
        self.op, self.dtype, self._marked = marked.op, marked.dtype, marked
        self.called = False

    def __call__(self, function: Function | dict[Any, Function], **settings: Any) -> Report:
        """Assert that `function` computes this test's op in its dtype, and return the report.

        With several ops, `function` is a dict from op to function. The `settings` are those of `oracle.compare`, and
        add to the marker's.
        """
        __tracebackhide__ = True
        self.called = True
        if "dtype" in settings and chosen_dtypes(settings["dtype"]) != [self.dtype]:
            raise OracleError(f"this test is of {self.dtype}, and its call names another dtype; name it in the marker")
        chosen = self._own(function) if isinstance(function, dict) else function
        settings = {**self._marked.settings, **settings}
        report = comparison(chosen, self.op, **{**settings, "dtype": self.dtype})
        if settings.get("dtype") is None and not any(result.points for result in report.results):
            # Nobody asked for this dtype by name. But a function that offers none must not pass as skipped.
            others = ({**settings, "dtype": each, "values_only": True} for each in STANDARD if each != self.dtype)
            if report.exit_code == 2 and any(comparison(chosen, self.op, **each).exit_code != 2 for each in others):
                pytest.skip(str(report.problem))
        return assert_passed(report)

    def _own(self, functions: dict[Any, Function]) -> Function:
        """The function for this test's op. The dict may use any of an op's names."""
        by_name, name = {resolve_op(op).name: each for op, each in functions.items()}, resolve_op(self.op).name
        marked = {resolve_op(op).name for marker in self._marked.markers for op in listed(marker.args)}
        if unmarked := [each for each in by_name if each not in marked]:
            raise OracleError(f"no test checks the function for {unmarked[0]}; add that op to the marker")
        if name not in by_name:
            raise OracleError(f"there is no function for {name}; add one to the dict, or take the op off the marker")
        return by_name[name]
