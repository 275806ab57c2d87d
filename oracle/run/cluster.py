"""Run jobs on a Dask cluster, with the results that `Pool` gives on one machine.

A task is a batch of jobs, which its Dask worker hands to a `Pool` of one fresh process. So a kernel that crashes or
hangs is a finding and not a lost worker, an edited file is read again, and a worker's threads share no state.
"""

import dataclasses
import hashlib
import importlib.util
import math
import multiprocessing
import os
import queue
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from oracle.errors import OracleError, summary
from oracle.report.report import environment
from oracle.run.workers import Isolation, Pool

J = TypeVar("J")
R = TypeVar("R")

_CONNECT_SECONDS = 10
#: How long a cluster may be without any worker, at the start or after a loss.
_VACANT_SECONDS = 60
#: Each batch pays for its imports, and is repeated whole if its worker is lost.
_BATCHES_PER_THREAD = 4


@dataclass(frozen=True)
class _Origin:
    """What a worker must have in common with the machine that asks."""

    versions: Mapping[str, str]
    folder: str
    #: The digest of each of the user's files that the jobs name.
    files: Mapping[str, str | None]

    def objection(self) -> str | None:
        """Why the worker on which this is called is unfit, or None if it is fit."""
        for name, theirs in _versions().items():
            if self.versions.get(name, theirs) != theirs:
                return f"has {name} {theirs}, and this machine has {self.versions[name]}; install the same on both"
        for path, digest in self.files.items():
            if (theirs_digest := _digest(path)) != digest:
                problem = "has no" if theirs_digest is None else "has another version of"
                return f"{problem} {path}; share or copy its folder to that path on every worker"
        return None


def run_on_cluster(
    function: Callable[[J], R], jobs: Sequence[J], address: str, isolation: Isolation | None = None
) -> Iterator[tuple[int, R]]:
    """Apply `function` to the `jobs` on the cluster at `address`, and yield each index and result as it finishes.

    `isolation` gives the limits of time and memory. The cluster sets the number of workers.
    """
    if importlib.util.find_spec("distributed") is None:
        raise OracleError("--scheduler needs Dask; install it: pip install distributed")
    from distributed import CancelledError, KilledWorker

    origin = _Origin(_versions(), os.getcwd(), {path: _digest(path) for job in jobs for path in _named_files(job)})
    task = partial(_run_batch, function, origin, dataclasses.replace(isolation or Isolation(), workers=1))
    with _connect(address) as client:
        _await_workers(client, address)
        _check_workers(client, origin)
        size = math.ceil(len(jobs) / (_BATCHES_PER_THREAD * max(1, sum(client.nthreads().values())))) or 1
        # In a partial, so that Dask does not take the jobs for parts of a task graph.
        starts = {
            client.submit(partial(task, jobs[start : start + size]), pure=False): start
            for start in range(0, len(jobs), size)
        }
        try:
            for future in _completed(client, list(starts), address):
                yield from ((starts[future] + index, result) for index, result in future.result())
        except KilledWorker:
            raise OracleError("one batch of jobs lost several workers in a row; see the workers' logs") from None
        except (CancelledError, OSError) as error:
            raise OracleError(f"lost the scheduler at {address} ({summary(error)}); restart it") from None


def _connect(address: str) -> Any:
    from distributed import Client

    if not address.strip():
        raise OracleError("the scheduler's address is empty; write it like tcp://HOST:8786")
    try:
        return Client(address.strip(), timeout=_CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise OracleError(
            f"no Dask scheduler at {address} ({summary(error)}); start one, and name it like tcp://HOST:8786"
        ) from None


def _await_workers(client: Any, address: str) -> None:
    deadline = time.monotonic() + _VACANT_SECONDS
    while not client.nthreads():
        if time.monotonic() > deadline:
            raise OracleError(f"the cluster has had no worker for {_VACANT_SECONDS} s; run `dask worker {address}`")
        time.sleep(0.2)


def _check_workers(client: Any, origin: _Origin) -> None:
    """Before any work is done. A worker that joins later is checked by its first task."""
    # Built in, so that a worker without this package can be asked.
    for worker, found in client.run(importlib.util.find_spec, "oracle", on_error="ignore").items():
        if found is None:
            raise OracleError(f"the worker at {worker} lacks this package; run `pip install loss-oracle` there")
    for worker, objection in client.run(origin.objection, on_error="ignore").items():
        if objection:
            raise OracleError(f"the worker at {worker} {objection}")


def _completed(client: Any, futures: list[Any], address: str) -> Iterator[Any]:
    """The scheduler itself gives a lost worker's tasks to the others."""
    finished: queue.SimpleQueue[Any] = queue.SimpleQueue()
    for future in futures:
        future.add_done_callback(finished.put)
    for _ in futures:
        while True:
            try:
                yield finished.get(timeout=2)
                break
            except queue.Empty:
                _await_workers(client, address)


def _run_batch(
    function: Callable[[J], R], origin: _Origin, isolation: Isolation, jobs: Sequence[J]
) -> list[tuple[int, R]]:
    from distributed import get_worker

    if objection := origin.objection():
        raise OracleError(f"the worker at {get_worker().address} {objection}")
    # Dask marks its workers as daemons, which may start no process. A pool's processes leave with their parent.
    multiprocessing.current_process().daemon = False
    return list(Pool(partial(_run_job, function, origin.folder), jobs, isolation))


def _run_job(function: Callable[[J], R], folder: str, job: J) -> R:
    """In the pool's process, where relative paths and modules are made to mean what they mean to the user."""
    if os.path.isdir(folder) and folder not in sys.path[:1]:
        os.chdir(folder)
        sys.path.insert(0, folder)
    try:
        return function(job)
    except ModuleNotFoundError as error:
        raise OracleError(f"a worker lacks {error.name}; install it on every worker") from None


def _versions() -> dict[str, str]:
    found = environment()
    del found["machine"]
    return found | {"python": "{}.{}".format(*sys.version_info)}


def _named_files(value: object) -> Iterator[str]:
    """The files behind each path, FILE.py:NAME and MODULE:NAME of the current folder in a job's fields."""
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        for each in dataclasses.fields(value):
            yield from _named_files(getattr(value, each.name))
    elif isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _named_files(item)
    elif isinstance(value, Path) and value.is_file():
        yield os.path.abspath(value)
    elif isinstance(value, str) and (where := value.strip().rpartition(":")[0]):
        spellings = (os.path.expanduser(where), where.replace(".", os.sep) + ".py")
        yield from (os.path.abspath(path) for path in spellings if os.path.isfile(path))


def _digest(path: str) -> str | None:
    try:
        return hashlib.sha256(Path(path).read_bytes()).hexdigest()
    except OSError:
        return None
