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
from dataclasses import dataclass, field
from multiprocessing.connection import Connection, wait
from typing import Any, Generic, TypeVar

import psutil

from oracle.errors import OracleError, summary
from oracle.spec import guard

J = TypeVar("J")
R = TypeVar("R")

#: After a job has killed this many processes, none of its later calls is made.
_MOST_CRASHES = 8
_MOST_WORKERS = 8
_POLL_SECONDS = 0.05
_MEMORY = "of memory"
#: Imports get this much more time than a call.
_GRACE_SECONDS = 120


@dataclass(frozen=True)
class Isolation:
    #: The default is one per core, up to 8.
    workers: int | None = None
    #: Seconds that one call of an implementation may take.
    timeout: float = 60
    #: Gigabytes that one worker may hold. The default is a third of the machine's memory.
    memory: float | None = None

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if value is not None and not value > 0:
                raise OracleError(f"{name} cannot be {value}; give a number above 0")


@dataclass
class _Worker:
    process: Any
    connection: Connection
    state: Any
    job: int | None = None
    group: Hashable = None
    #: It has finished a job, which may have left damage or garbage behind.
    used: bool = False


@dataclass
class Pool(Generic[J, R]):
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
        self._workers: list[_Worker] = []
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
            worker.state[:] = 0, time.monotonic() + self.isolation.timeout
            # If it has died meanwhile, that is seen when it is attended to.
            with contextlib.suppress(ConnectionError):
                worker.connection.send((worker.job, self._crashes.get(worker.job, {})))

    def _start(self) -> _Worker:
        # Forking saves the imports, but is not safe once a framework has started its threads.
        fork = sys.platform == "linux" and not {"jax", "torch", "paddle"} & set(sys.modules)
        context: Any = multiprocessing.get_context("fork" if fork else "spawn")
        ours, theirs = context.Pipe()
        state = context.RawArray("d", 2)
        arguments = (self.function, self.jobs, theirs, state, self.isolation.timeout, os.getpid())
        process = context.Process(target=_serve, args=arguments)
        try:
            process.start()
        except (pickle.PicklingError, AttributeError, TypeError) as error:
            raise OracleError(f"a worker cannot be handed this ({summary(error)}); name it as FILE.py:NAME") from None
        finally:
            theirs.close()
        self._workers.append(_Worker(process, ours, state))
        return self._workers[-1]

    def _attend(self, worker: _Worker, ready: bool) -> Iterator[tuple[int, R]]:
        job = worker.job
        assert job is not None
        if ready:
            with contextlib.suppress(EOFError, ConnectionError):
                error, result = worker.connection.recv()
                worker.job, worker.used = None, True
                if error:
                    raise error
                yield job, result
                return
        if (trouble := self._trouble(worker, ready)) is None:
            return
        call = int(worker.state[0])
        self._stop(worker)
        self._waiting.insert(0, job)
        if worker.used and (call <= 0 or _MEMORY in trouble):
            # An earlier job may be to blame, so this one gets a fresh process first.
            return
        if not call:
            raise OracleError(
                f"a worker {trouble} before any call; check that Python imports the implementation's file, "
                "within --timeout and --max-memory"
            )
        crashes = self._crashes.setdefault(job, {})
        message = f"the call {trouble}" if call > 0 else f"after the call, the process {trouble}"
        # A crash between calls cannot be tied to one input, so there is nothing to narrow down.
        crashes[abs(call)] = guard.Crash(message, fatal=call < 0 or len(crashes) + 1 >= _MOST_CRASHES)

    def _trouble(self, worker: _Worker, closed: bool) -> str | None:
        worker.process.join(1 if closed else 0)
        if (code := worker.process.exitcode) is not None:
            names = {-each: each.name for each in signal.Signals}
            return f"was killed by {names.get(code, 'a signal')}" if code < 0 else f"exited with status {code}"
        if closed:
            return "closed its connection"
        call, due = worker.state[:]
        # Before the first call it imports the user's file, which may hang. After that, only calls run their code.
        if call >= 0 and time.monotonic() > due + (0 if call else _GRACE_SECONDS):
            return f"{guard.HANG} within {self.isolation.timeout:g} s"
        limit = self.isolation.memory or psutil.virtual_memory().total / 3e9
        with contextlib.suppress(psutil.Error):
            if psutil.Process(worker.process.pid).memory_info().rss > limit * 1e9:
                return f"took over {limit:.3g} GB {_MEMORY}"
        return None

    def _stop(self, worker: _Worker) -> None:
        """With whatever it has started."""
        with contextlib.suppress(ProcessLookupError, PermissionError, AttributeError):
            os.killpg(worker.process.pid, signal.SIGKILL)
        worker.process.kill()
        worker.process.join()
        worker.connection.close()
        self._workers.remove(worker)


def _serve(
    function: Callable[[J], R], jobs: Sequence[J], connection: Connection, state: Any, timeout: float, parent: int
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
    threading.Thread(target=_leave_with, args=(parent,), daemon=True).start()
    while True:
        job, crashes = connection.recv()
        guard.watch = guard.Watch(state, timeout, crashes)
        try:
            connection.send((None, function(jobs[job])))
        except OracleError as error:
            connection.send((OracleError(str(error)), None))
        except Exception:
            connection.send((RuntimeError(f"in a worker:\n{traceback.format_exc()}"), None))


def _leave_with(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.5)
    os.killpg(0, signal.SIGKILL)
