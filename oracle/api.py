"""The Python interface. The commands are thin wrappers around it."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from oracle.adapters.registry import backend_names, find_backend
from oracle.arguments import case_from
from oracle.declared import Limits
from oracle.dtypes import DType
from oracle.evaluation import Evaluation, evaluate
from oracle.ops import OPS
from oracle.progress import progress
from oracle.report import Report, environment
from oracle.request import (
    Job,
    Names,
    checked_device,
    chosen_backends,
    listed,
    plan_jobs,
    resolve_backend,
    resolve_op,
)
from oracle.runner import Done, run_job
from oracle.spec import Op, Scalar
from oracle.workers import Isolation, Pool


def compare(
    op: Op | str | Sequence[Op | str] | None = None,
    impl: Callable[..., Any] | str | None = None,
    *,
    backend: Names = None,
    dtype: Names = None,
    device: str | None = None,
    strict: bool = False,
    like: str | None = None,
    seed: int = 0,
    set: Mapping[str, Scalar] | None = None,
    framework: str | None = None,
    rename: Mapping[str, str] | None = None,
    limits: Limits | Mapping[str, Any] | None = None,
    values_only: bool = False,
    all: bool = False,
    isolation: Isolation | None = None,
) -> Report:
    """Hold backends, or your function `impl`, against exact mathematics. The arguments are the command's flags.

    It runs in this process, so that any function will do. With `isolation` it runs in worker processes, and `impl`
    has to be importable.
    """
    backends = chosen_backends(backend, impl, framework, rename, limits, set)
    ops = listed(op)
    if all:
        ops += [name for name, each in OPS.items() if any(resolve_backend(found).offers(each) for found in backends)]
    settings = {"device": device, "strict": strict, "like": like, "seed": seed, "values_only": values_only}
    jobs = plan_jobs(ops, backends, dtype, pins=set, **settings)  # type: ignore[arg-type]
    return report_of(run_jobs(jobs, isolation), **settings, set=dict(set or {}))


def run_jobs(jobs: Sequence[Job], isolation: Isolation | None = None) -> list[Done]:
    """In the jobs' order."""
    finished: Iterable[tuple[int, Done]] = enumerate(map(run_job, jobs))
    if isolation:
        finished = Pool(run_job, jobs, isolation, lambda job: (job.op_name, job.backend_name))
    done = dict(progress(finished, len(jobs), "comparing"))
    return [done[index] for index in range(len(jobs))]


def report_of(done: Sequence[Done], **settings: Any) -> Report:
    results = tuple(result for each in done for result in each.results)
    return Report(results, tuple(sight for each in done for sight in each.sights), environment(**settings))


def eval(
    op: Op | str,
    /,
    *,
    dtype: Any = "float64",
    backend: Names = (),
    impl: Callable[..., Any] | str | None = None,
    framework: str | None = None,
    device: str | None = None,
    **arguments: Any,
) -> Evaluation:
    """The exact value, gradients and second derivatives of one call, and those of any backends that you name.

    The arguments are the op's own, as numbers, lists or tensors, and are rounded to `dtype` first.
    """
    found = resolve_op(op)
    case = case_from(found, arguments, DType.parse(dtype))
    backends = chosen_backends(backend, impl, framework) if listed(backend) or impl else []
    return evaluate(found, case, [resolve_backend(each) for each in backends], checked_device(device))


def list_ops() -> list[dict[str, Any]]:
    """Each op's name, aliases and backends."""
    backends = [find_backend(name) for name in backend_names()]
    return [
        {
            "name": name,
            "aliases": [*op.aliases],
            "backends": [each.name for each in backends if each.offers(op)],
        }
        for name, op in OPS.items()
    ]


def show(op: Op | str) -> Op:
    """The op, which displays its formula, arguments and landmarks."""
    return resolve_op(op)
