"""Every call into an implementation passes here, so that a supervisor knows which call killed a process.

A job is deterministic. After a crash it is run again, and the call with the same number is not made but reported.
"""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from oracle.case import Case
from oracle.observation import Adapter, Cost, Failure, Observation, Why
from oracle.probe import VALUE, Probe

HANG = "did not return"
#: A call that compiles C++ may take this many times the usual limit.
_BUILD_ALLOWANCE = 10


@dataclass
class Watch:
    #: Shared with the supervisor: the number of the call under way or else -1, and when it will be overdue.
    state: Any
    timeout: float
    #: What happened at each call that killed an earlier run of this job.
    crashes: Mapping[int, str]
    calls: int = 0
    fatal: str | None = None


watch: Watch | None = None


def observe(adapter: Adapter, case: Case, probes: Sequence[Probe], *, fatal: bool = False) -> Observation:
    """After a crash in a `fatal` call, no further call is made."""
    if watch is None:
        return adapter.observe(case, probes)
    watch.calls += 1
    if crash := watch.fatal or watch.crashes.get(watch.calls):
        watch.fatal = crash if fatal else watch.fatal
        return Observation({VALUE: Failure(Why.CRASHED, crash)})
    watch.state[1] = time.monotonic() + watch.timeout * (_BUILD_ALLOWANCE if adapter.cost is Cost.BUILD else 1)
    watch.state[0] = watch.calls
    try:
        return adapter.observe(case, probes)
    finally:
        watch.state[0] = -1
        watch.state[1] = time.monotonic() + watch.timeout * _BUILD_ALLOWANCE
