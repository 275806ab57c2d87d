"""The jobs of a sweep, as a process or a cluster's worker takes them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from oracle.results import Result
from oracle.sweeping.bench import bench_of
from oracle.sweeping.conclude import conclude
from oracle.sweeping.profile import Profile
from oracle.sweeping.shard import Harvest, sweep_blocks
from oracle.sweeping.survey import Block, Survey


@dataclass(frozen=True)
class Task:
    survey: Survey
    #: The blocks to sweep.
    blocks: Sequence[Block] = ()
    #: Whether to conclude, from those blocks or else from `earlier`.
    last: bool = False
    earlier: Harvest | None = None
    #: If given, the answer says what was run: these files and all that are imported, and how it behaves.
    trace: Sequence[str] | None = None


@dataclass(frozen=True)
class Answer:
    harvest: Harvest
    conclusions: Sequence[tuple[Result, Profile]]
    sources: Mapping[str, str]
    behaviour: str


@np.errstate(all="ignore")
def run_task(task: Task) -> Answer:
    bench = bench_of(task.survey)
    harvest = task.earlier or sweep_blocks(bench, task.blocks)
    conclusions = list(conclude(bench, harvest)) if task.last else []
    if task.trace is None:
        return Answer(harvest, conclusions, {}, "")
    behaviour = "" if task.last or harvest.crashed else bench.behaviour
    return Answer(harvest, conclusions, bench.sources.imported(task.trace), behaviour)
