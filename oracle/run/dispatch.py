"""The one way to run jobs: in this process, in worker processes, or on a Dask cluster."""

import contextlib
from collections.abc import Callable, Generator, Sequence
from typing import TypeVar

from oracle.adapters.loading import import_path_restored
from oracle.run.cluster import run_on_cluster
from oracle.run.progress import progress
from oracle.run.workers import Isolation, Pool

J = TypeVar("J")
R = TypeVar("R")


def finished(
    function: Callable[[J], R], jobs: Sequence[J], isolation: Isolation | None = None, scheduler: str | None = None
) -> Generator[tuple[int, R], None, None]:
    """Apply `function` to each of the `jobs`, and yield each job's index and result as it finishes.

    They run on the Dask cluster at `scheduler` if there is one, else in workers if `isolation` is given, else here.
    A worker stays with the jobs of one `group`, if they have that attribute.
    """
    if scheduler is not None:
        yield from run_on_cluster(function, jobs, scheduler, isolation)
    elif isolation:
        yield from Pool(function, jobs, isolation, lambda job: getattr(job, "group", None))
    else:
        with import_path_restored():
            yield from enumerate(map(function, jobs))


def run_jobs(
    function: Callable[[J], R],
    jobs: Sequence[J],
    isolation: Isolation | None = None,
    scheduler: str | None = None,
    title: str = "comparing",
) -> list[R]:
    """The results of `finished`, in the jobs' order, under a progress bar with the `title`."""
    # The generator is closed at once, so that an interrupt stops the workers wherever it lands.
    with contextlib.closing(finished(function, jobs, isolation, scheduler)) as results:
        done = dict(progress(results, len(jobs), title))
    return [done[index] for index in range(len(jobs))]
