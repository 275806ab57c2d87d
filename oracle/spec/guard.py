"""Every call into an implementation passes here, so that a supervisor knows which call killed or stalled a process.

After a crash the job is run again in a new process. A call is known by its content, and one that has crashed is not
made again but reported.
"""

import ctypes
import os
import re
import signal
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

import numpy as np

from oracle.errors import OracleError, summary
from oracle.spec.case import Case
from oracle.spec.observation import Adapter, Failure, Observation, Reading, Why
from oracle.spec.quantity import VALUE, Quantity

T = TypeVar("T")
HANG = "did not return"
#: A larger call gets more time than the limit, in proportion.
_USUAL_ELEMENTS = 1 << 24
#: An unwatched call is known by this many of each array's elements, as reading them all would cost as much as the call.
_SAMPLED = 1 << 10
#: The errors after which CUDA fails every later call of the process.
_DEAD_DEVICE = re.compile(
    r"device-side assert|illegal (memory access|instruction)|misaligned address|unspecified launch failure"
    r"|CUDA_ERROR_(ASSERT|ILLEGAL|LAUNCH_FAILED|MISALIGNED)"
)


class Status(ctypes.Structure):
    """What a worker is doing, in memory that its supervisor shares."""

    _fields_ = (
        # The key of the call under way or of the last one, and 0 before the first.
        ("call", ctypes.c_uint64),
        ("in_call", ctypes.c_bool),
        # It is running a user's code outside any call, which is the formula of an op.
        ("in_formula", ctypes.c_bool),
        # It is importing or compiling.
        ("preparing", ctypes.c_bool),
        # Counts up whenever the time limit starts afresh.
        ("step", ctypes.c_uint64),
        # How many times the usual limit this step may take.
        ("allowance", ctypes.c_double),
        # The error that left the process unusable, if it exits for that.
        ("poison", ctypes.c_char * 512),
    )


class Crash(NamedTuple):
    """How a call ended its process."""

    message: str
    #: No further call is made after this one.
    fatal: bool = False
    #: The call raised, and left the process or its GPU unusable.
    poisoned: bool = False


class Overdue(BaseException):
    """A `time_limit` has run out. It is no `Exception`, so that no handler on the way takes it for a failed call."""


@dataclass
class Watch:
    """One job in a worker."""

    status: Status
    timeout: float
    #: By the key of each call that killed an earlier run of this job.
    crashes: Mapping[int, Crash]
    fatal: Crash | None = None
    #: For each adapter, the first case that it answered.
    controls: dict[Adapter, Case] = field(default_factory=dict)
    #: The error with which an adapter's process was poisoned by NaN or infinite inputs.
    rejections: dict[str, Failure] = field(default_factory=dict)


watch: Watch | None = None


def progressed() -> None:
    """Start the time limit afresh, because the call under way has finished a part of its work."""
    if watch:
        watch.status.step += 1


def protect(name: str, compute: Callable[[], T], *, fatal: bool = False, allowance: float = 1) -> T | Failure:
    """The result of `compute`, or the crash that a call of this `name` has caused in an earlier run of the job.

    After a crash in a `fatal` call, no further call is made. It may take `allowance` times the usual limit.
    """
    if watch is None:
        return compute()
    if crash := watch.fatal or watch.crashes.get(key := _key(name)):
        watch.fatal = crash if fatal or crash.fatal else watch.fatal
        return Failure(Why.CRASHED, crash.message)
    status = watch.status
    status.call, status.allowance, status.in_call = key, allowance, True
    progressed()
    try:
        return compute()
    finally:
        status.allowance, status.in_call = 1, False
        progressed()


def observe(adapter: Adapter, case: Case, quantities: Sequence[Quantity], *, fatal: bool = False) -> Observation:
    """`adapter.observe(case, quantities)`, with a crash as a failure of the value. `fatal` is as for `protect`."""
    if watch is None:
        return _observe_or_exit(adapter, case, quantities)
    name = _name(adapter, case, quantities)
    if rejection := _rejection(watch, adapter, case, watch.crashes.get(_key(name))):
        return Observation({VALUE: rejection})
    allowance = max(1, max(array.size for array in case.arrays.values()) / _USUAL_ELEMENTS)
    seen = protect(name, lambda: _observe_or_exit(adapter, case, quantities), fatal=fatal, allowance=allowance)
    return Observation({VALUE: seen}) if isinstance(seen, Failure) else seen


@contextmanager
def time_limit() -> Iterator[None]:
    """In a worker, a context that raises `Overdue` once it has taken longer than a call may."""
    if watch is None or not hasattr(signal, "setitimer") or signal.getitimer(signal.ITIMER_REAL)[0]:
        yield
        return
    status, seconds = watch.status, watch.timeout

    def expire(*_: object) -> None:
        # A call has a limit of its own, and an import must not be left half done.
        if not status.in_call and not status.preparing:
            raise Overdue

    before = signal.signal(signal.SIGALRM, expire)
    signal.setitimer(signal.ITIMER_REAL, seconds, 0.01)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, before)


def _rejection(watch: Watch, adapter: Adapter, case: Case, crash: Crash | None) -> Failure | None:
    """A device-side assert is how a GPU kernel rejects an invalid input, so on such input it counts as an exception."""
    if crash and crash.poisoned and not crash.fatal and (case.as_written or case.units.non_finite.any()):
        failure = Failure(Why.RAISED, crash.message)
        if not case.as_written:
            watch.rejections[adapter.name] = failure
        return failure
    # Each further such call would cost a new process.
    is_alike = adapter.name in watch.rejections and not case.as_written and case.units.non_finite.any()
    return watch.rejections[adapter.name] if is_alike else None


def _observe_or_exit(adapter: Adapter, case: Case, quantities: Sequence[Quantity]) -> Observation:
    """A process in which no further call can succeed ends here, as if it had crashed."""
    try:
        seen = adapter.observe(case, quantities)
    except RuntimeError as error:
        # A GPU reports an error at whatever next waits for it, which may be the adapter's own code.
        if not _DEAD_DEVICE.search(str(error)):
            raise
        seen = Observation({VALUE: Failure(Why.RAISED, summary(error))})
    errors = [each.message for each in seen.results.values() if isinstance(each, Failure) and each.why is Why.RAISED]
    dead = next(filter(_DEAD_DEVICE.search, errors), None)
    if watch is None:
        if dead:
            raise OracleError(f"a call left the GPU unusable ({dead}); restart, and pass isolation=oracle.Isolation()")
        return seen
    if not errors and isinstance(seen.results.get(VALUE), Reading) and case.watched:
        watch.controls.setdefault(adapter, case)
    elif dead or (errors and _fails_its_control(watch, adapter)):
        watch.status.poison = (dead or errors[0]).encode(errors="replace")[:500]
        os._exit(1)
    return seen


def _fails_its_control(watch: Watch, adapter: Adapter) -> bool:
    control = watch.controls.get(adapter)
    return control is not None and isinstance(adapter.observe(control, [VALUE]).results[VALUE], Failure)


def _name(adapter: Adapter, case: Case, quantities: Sequence[Quantity]) -> str:
    checksum = 0
    for array in case.arrays.values():
        numbers = array if case.watched else array.flat[:: max(1, array.size // _SAMPLED)]
        checksum = zlib.crc32(np.ascontiguousarray(numbers).reshape(-1).view(np.uint8).data, checksum)
    shapes = [(key, array.shape) for key, array in case.arrays.items()]
    asked = [(each.name, each.along) for each in quantities]
    return f"{adapter.name} {case.dtype} {case.variant} {case.options} {shapes} {asked} {checksum}"


def _key(name: str) -> int:
    text = name.encode(errors="replace")
    return zlib.crc32(text) << 32 | zlib.adler32(text)
