"""Every call into an implementation passes here, so that a supervisor knows which call killed a process.

A job is deterministic. After a crash it is run again, and the call with the same number is not made but reported.
"""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from oracle.spec.case import Case
from oracle.spec.observation import Adapter, Cost, Failure, Observation, Why
from oracle.spec.quantity import VALUE, Quantity

T = TypeVar("T")
HANG = "did not return"
#: A call that compiles C++ may take this many times the usual limit.
_BUILD_ALLOWANCE = 10


class Crash(NamedTuple):
    message: str
    #: No further call is made after this one.
    fatal: bool = False


@dataclass
class Watch:
    #: Shared with the supervisor: the number of the call under way, or minus that of the last one; and when it will
    #: be overdue.
    state: Any
    timeout: float
    #: By the number of each call that killed an earlier run of this job.
    crashes: Mapping[int, Crash]
    calls: int = 0
    fatal: Crash | None = None


watch: Watch | None = None


def protect(compute: Callable[[], T], *, fatal: bool = False, slow: bool = False) -> T | Failure:
    """After a crash in a `fatal` call, no further call is made."""
    if watch is None:
        return compute()
    watch.calls += 1
    if crash := watch.fatal or watch.crashes.get(watch.calls):
        watch.fatal = crash if fatal or crash.fatal else watch.fatal
        return Failure(Why.CRASHED, crash.message)
    watch.state[1] = time.monotonic() + watch.timeout * (_BUILD_ALLOWANCE if slow else 1)
    watch.state[0] = watch.calls
    try:
        return compute()
    finally:
        watch.state[0] = -watch.calls


def observe(adapter: Adapter, case: Case, quantities: Sequence[Quantity], *, fatal: bool = False) -> Observation:
    seen = protect(lambda: adapter.observe(case, quantities), fatal=fatal, slow=adapter.cost is Cost.BUILD)
    return Observation({VALUE: seen}) if isinstance(seen, Failure) else seen
