"""Hold a run's normwise errors on the workloads to the accepted ones. This decides about its `lossy` findings."""

from collections.abc import Iterator

from oracle.checks.gate.changes import Change, ChangeKind
from oracle.checks.gate.evidence import FLOOR
from oracle.checks.gate.finding_rules import unaccepted
from oracle.checks.gate.records import Record, workload_excesses
from oracle.checks.gate.runs import Run
from oracle.expect.verdict import Verdict
from oracle.report.results import Result

#: A norm over thousands of results hardly moves with their last bits, and moves a little with their inputs.
_SAME_BATCH, _OTHER_BATCH = 1.25, 2
#: The error of a single number, such as a mean, moves by this factor more.
_SINGLE_NUMBER = 2


def workload_changes(run: Run, record: Record, *, other_release: bool) -> Iterator[Change]:
    """At most one change for each quantity of the `run` that is lossy, and more so than the `record` accepts."""
    same_batches = not other_release and record.has_cases_of(run)
    for result in run.results:
        own = [each for each in result.findings if not each.shared]
        lossy = next((each for each in own if each.verdict is Verdict.LOSSY), None)
        # A workload on which a point is wrong has no lossy finding, yet its error must not grow either.
        finding = lossy or next((each for each in own if each.fails and each.verdict is Verdict.WRONG), None)
        if finding is None or (lossy is None and (not same_batches or run.settings.get("like"))):
            continue
        entries = record.entries(result.quantity)
        if not record.checks(result.quantity) or (other_release and not record.cases):
            # Schema 1 has no workloads. The points that it accepted are taken to be what makes the whole result lossy.
            if lossy and lossy.fails:
                change = unaccepted(run, record, result, lossy)
                yield change.tolerated("its points were accepted by an earlier release") if entries else change
        elif growth := _growth(result, record, same_batches):
            if lossy and not any(each.verdict is Verdict.LOSSY for each in entries):
                if lossy.fails or not other_release:
                    yield unaccepted(run, record, result, lossy)
            else:
                yield Change.about(run, ChangeKind.LARGER, result, finding, growth)


def _growth(result: Result, record: Record, same_batches: bool) -> str | None:
    """How the `result`'s error on some workload exceeds the accepted one, if it does."""
    accepted = record.workloads.get(result.quantity, {})
    for name, excess in workload_excesses(result).items():
        regime = name.partition(",")[0]
        of_regime = max((size for each, size in accepted.items() if each.partition(",")[0] == regime), default=FLOOR)
        was = accepted.get(name, FLOOR) if same_batches else of_regime
        factor = _SAME_BATCH if same_batches else _OTHER_BATCH
        if result.quantity == "value" and not name.endswith("none") and was > 1:
            factor *= _SINGLE_NUMBER
        if excess > max(1, factor * was):
            return f"on the workload ({name}) its error is {excess:.3g} times what is allowed, and was up to {was:.3g}"
    return None
