"""The jobs of a sweep, as a process or a cluster's worker takes them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from oracle.checks.sweep.conclude import conclude
from oracle.checks.sweep.context import context_of
from oracle.checks.sweep.plan import Block, SweepPlan
from oracle.checks.sweep.shard import ShardResult, sweep_blocks
from oracle.report.results import Result
from oracle.report.sweep import Profile


@dataclass(frozen=True)
class ShardJob:
    sweep_plan: SweepPlan
    #: The blocks to sweep.
    blocks: Sequence[Block] = ()
    #: Whether to conclude, from those blocks or else from `earlier`.
    last: bool = False
    earlier: ShardResult | None = None
    #: If given, the answer says what was run: these files and all that are imported, and how it behaves.
    trace: Sequence[str] | None = None


@dataclass(frozen=True)
class Answer:
    shard_result: ShardResult
    conclusions: Sequence[tuple[Result, Profile]]
    sources: Mapping[str, str]
    behaviour: str


@np.errstate(all="ignore")
def run_task(task: ShardJob) -> Answer:
    context = context_of(task.sweep_plan)
    shard_result = task.earlier or sweep_blocks(context, task.blocks)
    conclusions = list(conclude(context, shard_result)) if task.last else []
    if task.trace is None:
        return Answer(shard_result, conclusions, {}, "")
    behaviour = "" if task.last or shard_result.crashed else context.behaviour
    return Answer(shard_result, conclusions, context.sources.imported(task.trace), behaviour)
