"""Run jobs in worker processes: on every core, and out of reach of a kernel that crashes, hangs or floods.

This is isolation from accidents, not a security sandbox.
"""

import contextlib
import multiprocessing
import os
import pickle
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from multiprocessing.connection import Connection, wait
from pathlib import Path
from types import FrameType
from typing import Any, Generic, TypeVar

import psutil

from oracle.adapters.modules import SOURCES_READ
from oracle.errors import OracleError, summary
from oracle.run import activity
from oracle.spec import guard

J = TypeVar("J")
R = TypeVar("R")

#: After a job has killed this many processes, none of its later calls is made.
_MOST_CRASHES = 8
#: Calls that reject their input by poisoning the process get this many more.
_MOST_POISONINGS = 24
_MOST_WORKERS = 8
_POLL_SECONDS = 0.05
_MEMORY = "of memory"
#: Importing and compiling may take this many times as long as a call, and these seconds more.
_PREPARING_FACTOR, _PREPARING_SECONDS = 10, 120


@dataclass(frozen=True)
class Isolation:
    """How to run implementations in worker processes."""

    #: The default is one per core, up to 8.
    workers: int | None = None
    #: Seconds that one call of an implementation or of a formula may take, and so may writing up one finding.
    timeout: float = 60
    #: Gigabytes that one worker may hold. The default is a third of the machine's memory.
    memory: float | None = None

    def __post_init__(self) -> None:
        for name, value in (("workers", self.workers), ("timeout", self.timeout), ("memory", self.memory)):
            if value is not None and not value > 0:
                raise OracleError(f"{name} cannot be {value}; give a number above 0")


@dataclass(frozen=True)
class WarmIsolation(Isolation):
    """Its workers outlive each pool and serve the next, with their imports and compilations, until `close`."""

    idle: list["_Worker"] = field(default_factory=list)
    #: The user's source files that any of the workers has read.
    sources: set[Path] = field(default_factory=set)

    def close(self) -> None:
        """Stop the workers."""
        while self.idle:
            self.idle.pop().stop()


@dataclass
class _Worker:
    process: Any
    connection: Connection
    status: guard.Status
    job: int | None = None
    group: Hashable = None
    #: It has finished a job, which may have left damage or garbage behind.
    used: bool = False
    #: It was started by an earlier pool, and so does not hold this pool's jobs.
    inherited: bool = False
    #: The step that it was last seen in, when that was, and the seconds that the step has spent working and preparing.
    step: int = -1
    seen_at: float = 0
    working: float = 0
    preparing: float = 0

    def is_overdue(self, timeout: float) -> bool:
        """Bring its clocks up to date, and return whether its step has run out of time."""
        status, now = self.status, time.monotonic()
        if status.step != self.step:
            self.step, self.working, self.preparing = status.step, 0, 0
        elif status.preparing:
            self.preparing += now - self.seen_at
        elif status.in_call or status.in_formula:
            self.working += now - self.seen_at
        self.seen_at = now
        limit = timeout * max(1, status.allowance)
        return self.working > limit or self.preparing > _PREPARING_FACTOR * limit + _PREPARING_SECONDS

    def stop(self) -> None:
        """Kill it and whatever it has started."""
        with contextlib.suppress(ProcessLookupError, PermissionError, AttributeError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.kill()
        self.process.join()
        self.connection.close()


@dataclass
class Pool(Generic[J, R]):
    """Applies `function` to each of the `jobs` in worker processes."""

    function: Callable[[J], R]
    jobs: Sequence[J]
    isolation: Isolation = field(default_factory=Isolation)
    #: Jobs of one group share imports and compilations, so a worker stays with its group.
    group: Callable[[J], Hashable] = lambda job: None

    def __iter__(self) -> Iterator[tuple[int, R]]:
        """Each job's index and result, as they finish."""
        self._groups = [self.group(job) for job in self.jobs]
        self._waiting = list(range(len(self.jobs)))
        self._crashes: dict[int, dict[int, guard.Crash]] = {}
        self._warm = self.isolation if isinstance(self.isolation, WarmIsolation) else WarmIsolation()
        self._workers = self._warm.idle.copy()
        self._warm.idle.clear()
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        size = self.isolation.workers or min(cores, _MOST_WORKERS)
        try:
            while self._waiting or any(worker.job is not None for worker in self._workers):
                self._assign(size)
                busy = [worker for worker in self._workers if worker.job is not None]
                ready = wait([worker.connection for worker in busy], _POLL_SECONDS)
                for worker in busy:
                    yield from self._attend(worker, worker.connection in ready)
        finally:
            for worker in list(self._workers):
                if self._warm is self.isolation and worker.job is None:
                    self._warm.idle.append(replace(worker, inherited=True))
                else:
                    self._stop(worker)

    def _assign(self, size: int) -> None:
        while self._waiting:
            worker = next((each for each in self._workers if each.job is None), None)
            if worker is None and len(self._workers) >= size:
                return
            worker = worker or self._start()
            taken = {each.group for each in self._workers if each.job is not None}
            worker.group = min(
                (self._groups[job] for job in self._waiting),
                key=lambda group: (group != worker.group, group in taken),
            )
            # Neighbours start from opposite ends, so that each finds the other's reference results in the cache.
            candidates = [job for job in self._waiting if self._groups[job] == worker.group]
            worker.job = candidates[-(self._workers.index(worker) % 2)]
            self._waiting.remove(worker.job)
            worker.status.call, worker.step = 0, -1
            # If it has died meanwhile, that is seen when it is attended to.
            with contextlib.suppress(ConnectionError):
                task = (self.function, self.jobs[worker.job]) if worker.inherited else worker.job
                worker.connection.send((task, self._crashes.get(worker.job, {})))

    def _start(self) -> _Worker:
        # Forking saves the imports, but is not safe once a framework has started its threads.
        fork = sys.platform == "linux" and not {"jax", "torch", "paddle"} & set(sys.modules)
        context: Any = multiprocessing.get_context("fork" if fork else "spawn")
        ours, theirs = context.Pipe()
        status = context.RawValue(guard.Status)
        arguments = (self.function, self.jobs, theirs, status, self.isolation.timeout, os.getpid())
        process = context.Process(target=_serve, args=arguments)
        try:
            process.start()
        except (pickle.PicklingError, AttributeError, TypeError) as error:
            raise OracleError(f"a worker cannot be handed this ({summary(error)}); name it as FILE.py:NAME") from None
        finally:
            theirs.close()
        self._workers.append(_Worker(process, ours, status))
        return self._workers[-1]

    def _attend(self, worker: _Worker, ready: bool) -> Iterator[tuple[int, R]]:
        job = worker.job
        assert job is not None
        if ready:
            with contextlib.suppress(EOFError, ConnectionError):
                error, result, sources = worker.connection.recv()
                self._warm.sources.update(sources)
                worker.job, worker.used = None, True
                if error:
                    raise error
                yield job, result
                return
        if (trouble := self._trouble(worker, ready)) is None:
            return
        status = worker.status
        self._stop(worker)
        self._waiting.insert(0, job)
        if status.in_formula and not status.in_call and not status.preparing and guard.HANG in trouble:
            raise OracleError(f"the op's formula {trouble}; mend its loop, or raise --timeout")
        if worker.used and (not status.in_call or status.poison or _MEMORY in trouble):
            # An earlier job may be to blame, so this one gets a fresh process first.
            return
        if not status.call:
            raise OracleError(
                f"a worker {trouble} before any call; check that Python imports the implementation's file, "
                "within --timeout and --max-memory"
            )
        crashes = self._crashes.setdefault(job, {})
        if status.call in crashes and crashes[status.call].fatal:
            raise OracleError(
                f"a worker {trouble} again and again outside any call; raise --max-memory if that is short"
            )
        poisonings = min(sum(each.poisoned for each in crashes.values()), _MOST_POISONINGS)
        # A crash between calls cannot be tied to one input, so there is nothing to narrow down.
        fatal = not status.in_call or len(crashes) + 1 >= _MOST_CRASHES + poisonings
        message = f"the call {trouble}" if status.in_call else f"after the call, the process {trouble}"
        crashes[status.call] = guard.Crash(message, fatal, poisoned=bool(status.poison))

    def _trouble(self, worker: _Worker, closed: bool) -> str | None:
        worker.process.join(1 if closed else 0)
        if (code := worker.process.exitcode) is not None:
            if worker.status.poison:
                return f"left its process unusable ({worker.status.poison.decode(errors='replace')})"
            names = {-each: each.name for each in signal.Signals}
            return f"was killed by {names.get(code, 'a signal')}" if code < 0 else f"exited with status {code}"
        if closed:
            return "closed its connection"
        if worker.is_overdue(self.isolation.timeout):
            return f"{guard.HANG} within {self.isolation.timeout:g} s"
        limit = self.isolation.memory or psutil.virtual_memory().total / 3e9
        with contextlib.suppress(psutil.Error):
            if psutil.Process(worker.process.pid).memory_info().rss > limit * 1e9:
                return f"took over {limit:.3g} GB {_MEMORY}"
        return None

    def _stop(self, worker: _Worker) -> None:
        worker.stop()
        self._workers.remove(worker)


def _serve(
    function: Callable[[J], R],
    jobs: Sequence[J],
    connection: Connection,
    status: guard.Status,
    timeout: float,
    parent: int,
) -> None:
    if sys.platform != "win32":
        import resource

        os.setsid()
        # A crash is expected here, and a framework's core dump takes gigabytes.
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    nowhere = os.open(os.devnull, os.O_RDWR)
    for descriptor in (0, 1, 2):
        os.dup2(nowhere, descriptor)
    sys.stdout = sys.stderr = os.fdopen(nowhere, "w")
    # Workers share the cores and the GPU: none may spin on the first, or reserve all of the second.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    threading.Thread(target=_report, args=(status, threading.get_ident(), sys._getframe(), parent), daemon=True).start()
    while True:
        task, crashes = connection.recv()
        apply, job = (function, jobs[task]) if isinstance(task, int) else task
        guard.watch = guard.Watch(status, timeout, crashes)
        try:
            connection.send((None, apply(job), SOURCES_READ))
        except OracleError as error:
            connection.send((OracleError(str(error)), None, SOURCES_READ))
        except Exception:
            connection.send((RuntimeError(f"in a worker:\n{traceback.format_exc()}"), None, SOURCES_READ))


def _report(status: guard.Status, thread: int, base: FrameType, parent: int) -> None:
    """Keep the `status` true of the worker's main `thread`, and end the worker when its `parent` has gone."""
    last = None
    while os.getppid() == parent:
        time.sleep(_POLL_SECONDS)
        stack = activity.stack_above(sys._current_frames()[thread], base)
        status.preparing = activity.is_preparing(stack)
        frame = None if status.in_call else activity.users_frame(stack)
        if frame is not last:
            guard.progressed()
        status.in_formula, last = frame is not None, frame
        # Frames hold their arrays.
        del stack
    os.killpg(0, signal.SIGKILL)
