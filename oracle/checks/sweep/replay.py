"""Turn what a sweep saw into findings, by putting its worst points through `compare`'s judge."""

from collections.abc import Mapping

import numpy as np

from oracle.cases import values
from oracle.checks.sweep.context import SweepContext
from oracle.checks.sweep.distribution import Distribution
from oracle.checks.sweep.grading import MISSED
from oracle.checks.sweep.plan import BLOCK, Patterns, halves, points_of, size
from oracle.checks.sweep.shard import Miss
from oracle.expect.expectations import arrange
from oracle.judge.graded import Graded, Numbers
from oracle.spec.domains import Interval
from oracle.spec.dtypes import Array
from oracle.spec.op import invoke
from oracle.spec.quantity import Quantity

#: Ordinary inputs, beside which a fault shows whether it is local or general.
_ORDINARY = np.r_[np.arange(-8, 8.5, 0.5), np.arange(-7, 8, 2) / 8]
#: A longer call is screened, should it go through this time.
_EXACT = 4096


def points_in(context: SweepContext, records: Array) -> Patterns:
    return (records["first"], records["second"])[: len(context.sweep_plan.swept)]


def replay_miss(context: SweepContext, miss: Miss) -> bool:
    """False if the call no longer fails."""
    # The judge narrows a crash down to its point only in a call of up to half a block.
    parts = [*halves(miss.block)] * miss.crashed if size(miss.block) > BLOCK // 2 else []
    for block in (*parts, miss.block):
        case = context.case(context.representable(points_of(block)), bulk=size(block) > _EXACT)
        if any(outcome.failure or outcome.defects for outcome in context.judge.check(case).values()):
            return True
    return False


def replay_faults(context: SweepContext, distributions: Mapping[Quantity, Distribution]) -> set[Quantity]:
    """Returns the quantities whose faults did not all come again. What the sweep saw is filed all the same."""
    faults = {quantity: distribution.faulty for quantity, distribution in distributions.items()}
    parts = [
        _context(context, next(iter(distributions.values()))),
        *(points_in(context, each) for each in faults.values()),
    ]
    points = tuple(map(np.concatenate, zip(*parts, strict=True)))
    if not len(points[0]):
        return set()
    starts = np.cumsum([len(part[0]) for part in parts])
    rows = {quantity: start + np.arange(len(faults[quantity])) for quantity, start in zip(faults, starts, strict=False)}
    # A kernel may take another path for a long tensor.
    for length in (0, BLOCK):
        outcomes = context.grader.examine(context.case(points, length), context.quantities)
        elusive = {
            quantity
            for quantity in faults
            if not _comes_again(outcomes.get(quantity), rows[quantity], faults[quantity])
        }
        if not elusive:
            break
    for quantity, outcome in outcomes.items():
        if quantity not in elusive or outcome.defects:
            context.tally.record(context.grader, outcome)
    for quantity in (quantity for quantity in faults if quantity in elusive):
        context.tally.record(context.grader, _as_seen(context, quantity, faults[quantity]))
    return elusive


def _comes_again(outcome: Graded | None, rows: Array, faults: Array) -> bool:
    """Whether the worst grade does. Points at the edge of a bound may come and go with a tensor's length."""
    if not len(faults):
        return True
    return bool(outcome and outcome.numbers and outcome.numbers.worst[rows].max() >= faults["rank"].max())


def _as_seen(context: SweepContext, quantity: Quantity, faults: Array) -> Graded:
    case = context.case(points_in(context, faults))
    observed = arrange(case, quantity, np.resize(faults["observed"], case.shape(quantity)))
    numbers = Numbers.graded(observed, context.grader.expectations(case)[quantity], case.dtype)
    return Graded(case, quantity, context.scope, numbers)


def _context(context: SweepContext, distribution: Distribution) -> Patterns:
    """Plain points of the sweep, which make the simplest witnesses."""
    ordinals, overload, axes = context.ordinals, context.overload, list[Array]()
    marks = [mark for mark in invoke(overload.landmarks, context.scope.options()) if np.isfinite(mark)]
    for name, valid in zip(context.sweep_plan.swept, context.valid, strict=True):
        domain = overload.tensors[name].domain
        assert isinstance(domain, Interval)
        plain = values.anchors(domain) if axes else np.r_[values.moderate(domain, ordinals.dtype, marks), _ORDINARY]
        found = np.unique(ordinals.of(plain))
        found = found[(found >= valid.start) & (found < valid.stop)]
        axes.append(found if len(found) else np.array([valid[0]]))
    for run in distribution.runs[distribution.runs["rank"] == MISSED]:
        axes[0] = axes[0][(axes[0] < run["low"]) | (axes[0] > run["high"])]
    points = tuple(each.ravel() for each in np.meshgrid(*axes))
    return context.representable(points) if len(points[0]) else points
