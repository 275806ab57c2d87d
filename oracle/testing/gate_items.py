"""The configured checks as pytest items. The plugin imports this only for `pytest --loss-oracle`."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import pytest

from oracle.checks.gate.changes import Change, dropped
from oracle.checks.gate.config import load_config
from oracle.checks.gate.plan import CheckJob, Standard, problem_in, tasks_of
from oracle.checks.gate.runs import Key
from oracle.errors import OracleError
from oracle.render.console import printable
from oracle.render.gate import details
from oracle.run.dispatch import run_jobs
from oracle.run.job import report_of, run_job
from oracle.testing.assertions import abridged


class Checks(pytest.Collector):
    def collect(self) -> Iterator[pytest.Item]:
        try:
            config = load_config(self.config.getoption("loss_oracle_config"), self.config.invocation_params.dir)
            standard, tasks = Standard.of(config), tasks_of(config)
        except OracleError as error:
            raise self.CollectError(printable(error)) from None
        for key in dict.fromkeys([*(task.key for task in tasks), *standard.baseline.records]):
            name = f"{key.op}-{key.dtype}-{key.subject}"
            yield CheckItem.from_parent(self, name=name, key=key, tasks=tasks, standard=standard)


class CheckItem(pytest.Item):
    def __init__(self, *, key: Key, tasks: Sequence[CheckJob], standard: Standard, **node: Any) -> None:
        super().__init__(**node)
        self._key, self._tasks, self._standard = key, tasks, standard

    def runtest(self) -> None:
        task = next((each for each in self._tasks if each.key == self._key), None)
        if task is None:
            self._fail_on(dropped(self._key, self._standard.baseline.records[self._key]))
            pytest.skip("it is in the baseline only")
        (done,) = run_jobs(run_job, [task.job])
        self._fail_on(self._standard.changes(task.run_of(done)))
        if problem := report_of([done]).problem:
            if any(result.unsettled for result in done.results) or self._nothing_covered(task):
                raise OracleError(problem)
            pytest.skip(problem)

    def _nothing_covered(self, task: CheckJob) -> bool:
        """One dtype may be missing from a check, but a check that covers none must not pass as skipped."""
        others = (each for each in self._tasks if each.check is task.check and each.key.op == task.key.op)
        siblings = [
            each
            for each in others
            if each is not task and (each.key.subject == task.key.subject or isinstance(task.job.backend, str))
        ]
        return all(problem_in([each], run_jobs(run_job, [each.job])) for each in siblings)

    def _fail_on(self, changes: list[Change]) -> None:
        if failing := [change for change in changes if change.fails]:
            pytest.fail(abridged(printable(details(failing))), pytrace=False)
        if changes:
            self.warn(pytest.PytestWarning(abridged(printable(details(changes)))))

    def repr_failure(self, excinfo: pytest.ExceptionInfo[BaseException], style: Any = None) -> Any:
        if isinstance(excinfo.value, OracleError):
            return printable(excinfo.value)
        return super().repr_failure(excinfo, style)

    def reportinfo(self) -> tuple[Path, int, str]:
        return self.path, 0, self.name
