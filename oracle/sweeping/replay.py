"""Turn what a sweep saw into findings, by putting its worst points through `compare`'s judge."""

from collections.abc import Mapping

import numpy as np

from oracle.cases import values
from oracle.domains import Interval
from oracle.dtypes import Array
from oracle.expected import arrange
from oracle.judge.outcome import Numbers, Outcome
from oracle.probe import Probe
from oracle.spec import invoke
from oracle.sweeping.bench import Bench
from oracle.sweeping.grading import MISSED
from oracle.sweeping.shard import Miss
from oracle.sweeping.survey import BLOCK, Points, halves, points_of, size
from oracle.sweeping.tally import Tally

#: Ordinary inputs, beside which a fault shows whether it is local or general.
_ORDINARY = np.r_[np.arange(-8, 8.5, 0.5), np.arange(-7, 8, 2) / 8]
#: A longer call is screened, should it go through this time.
_EXACT = 4096


def points_in(bench: Bench, records: Array) -> Points:
    return (records["first"], records["second"])[: len(bench.survey.swept)]


def replay_miss(bench: Bench, miss: Miss) -> bool:
    """False if the call no longer fails."""
    # The judge narrows a crash down to its point only in a call of up to half a block.
    parts = [*halves(miss.block)] * miss.crashed if size(miss.block) > BLOCK // 2 else []
    for block in (*parts, miss.block):
        case = bench.case(bench.representable(points_of(block)), bulk=size(block) > _EXACT)
        if any(outcome.failure or outcome.defects for outcome in bench.trial.judge(case, halvings=0).values()):
            return True
    return False


def replay_faults(bench: Bench, tallies: Mapping[Probe, Tally]) -> set[Probe]:
    """Returns the probes whose faults did not all come again. What the sweep saw is filed all the same."""
    faults = {probe: tally.faulty for probe, tally in tallies.items()}
    parts = [_context(bench, next(iter(tallies.values()))), *(points_in(bench, each) for each in faults.values())]
    points = tuple(map(np.concatenate, zip(*parts, strict=True)))
    if not len(points[0]):
        return set()
    starts = np.cumsum([len(part[0]) for part in parts])
    rows = {probe: start + np.arange(len(faults[probe])) for probe, start in zip(faults, starts, strict=False)}
    # A kernel may take another path for a long tensor.
    for length in (0, BLOCK):
        outcomes = bench.examiner.examine(bench.case(points, length), bench.probes)
        elusive = {probe for probe in faults if not _comes_again(outcomes.get(probe), rows[probe], faults[probe])}
        if not elusive:
            break
    for probe, outcome in outcomes.items():
        if probe not in elusive or outcome.defects:
            bench.ledger.record(bench.examiner, outcome)
    for probe in (probe for probe in faults if probe in elusive):
        bench.ledger.record(bench.examiner, _as_seen(bench, probe, faults[probe]))
    return elusive


def _comes_again(outcome: Outcome | None, rows: Array, faults: Array) -> bool:
    """Whether the worst grade does. Points at the edge of a bound may come and go with a tensor's length."""
    if not len(faults):
        return True
    return bool(outcome and outcome.numbers and outcome.numbers.worst[rows].max() >= faults["rank"].max())


def _as_seen(bench: Bench, probe: Probe, faults: Array) -> Outcome:
    case = bench.case(points_in(bench, faults))
    observed = arrange(case, probe, np.resize(faults["observed"], case.shape(probe)))
    return Outcome(case, probe, Numbers.graded(observed, bench.examiner.expectations(case)[probe], case))


def _context(bench: Bench, tally: Tally) -> Points:
    """Plain points of the sweep, which make the simplest witnesses."""
    ordinals, form, axes = bench.ordinals, bench.form, list[Array]()
    marks = [mark for mark in invoke(form.landmarks, bench.scope.options()) if np.isfinite(mark)]
    for name, valid in zip(bench.survey.swept, bench.valid, strict=True):
        domain = form.tensors[name].domain
        assert isinstance(domain, Interval)
        plain = values.anchors(domain) if axes else np.r_[values.moderate(domain, ordinals.dtype, marks), _ORDINARY]
        found = np.unique(ordinals.of(plain))
        found = found[(found >= valid.start) & (found < valid.stop)]
        axes.append(found if len(found) else np.array([valid[0]]))
    for run in tally.runs[tally.runs["rank"] == MISSED]:
        axes[0] = axes[0][(axes[0] < run["low"]) | (axes[0] > run["high"])]
    points = tuple(each.ravel() for each in np.meshgrid(*axes))
    return bench.representable(points) if len(points[0]) else points
