"""The configured checks as pytest items. The plugin imports this only for `pytest --loss-oracle`."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import pytest

from oracle.checks.gate.changes import Change
from oracle.checks.gate.config import load_config
from oracle.checks.gate.plan import CheckJob, jobs_of, problem_in, run_check
from oracle.checks.gate.rules import dropped
from oracle.checks.gate.runs import Key
from oracle.checks.gate.standard import Standard
from oracle.errors import OracleError
from oracle.render.console import abridged, printable
from oracle.render.gate import details
from oracle.run.dispatch import run_jobs


class Checks(pytest.Collector):
    """Collects one item for each run of the configuration or of its baseline."""

    def collect(self) -> Iterator[pytest.Item]:
        try:
            config = load_config(self.config.getoption("loss_oracle_config"), self.config.invocation_params.dir)
            standard = Standard.of(config)
            jobs = jobs_of(config, standard.baseline.records)
        except OracleError as error:
            raise self.CollectError(printable(error)) from None
        for key in dict.fromkeys([*(each.key for each in jobs), *standard.baseline.records]):
            name = f"{key.op}-{key.dtype}-{key.subject}"
            yield CheckItem.from_parent(self, name=name, key=key, jobs=jobs, standard=standard)


class CheckItem(pytest.Item):
    """One run, held to the baseline as the gate holds it."""

    def __init__(self, *, key: Key, jobs: Sequence[CheckJob], standard: Standard, **node: Any) -> None:
        super().__init__(**node)
        self._key, self._jobs, self._standard = key, jobs, standard

    def runtest(self) -> None:
        planned = next((each for each in self._jobs if each.key == self._key), None)
        if planned is None:
            self._fail_on(dropped(self._key, self._standard.baseline.records[self._key]))
            pytest.skip("it is in the baseline only")
        (run,) = run_jobs(run_check, [planned])
        self._fail_on(self._standard.changes(run))
        if problem := problem_in([planned], [run]):
            if any(result.points or result.unsettled for result in run.results) or self._nothing_covered(planned):
                raise OracleError(problem)
            pytest.skip(problem)

    def _nothing_covered(self, planned: CheckJob) -> bool:
        """One dtype may be missing from a check, but a check that covers none must not pass as skipped."""
        others = (each for each in self._jobs if each.check is planned.check and each.key.op == planned.key.op)
        siblings = [
            each
            for each in others
            if each is not planned and (each.key.subject == planned.key.subject or isinstance(planned.job.backend, str))
        ]
        return all(problem_in([each], run_jobs(run_check, [each])) for each in siblings)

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
