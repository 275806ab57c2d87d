"""`oracle.compare`, `oracle.eval`, `oracle.list_ops` and `oracle.show`."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from oracle.adapters.loading import import_path_restored
from oracle.adapters.registry import backend_names, find_backend
from oracle.checks.evaluation import Evaluation, evaluate
from oracle.checks.inputs.jobs import compare_batch
from oracle.errors import OracleError
from oracle.ops import OPS
from oracle.report.report import Report
from oracle.run.dispatch import run_jobs
from oracle.run.job import report_of, run_job
from oracle.run.request import Names, checked_device, chosen_backends, listed, requested, resolve_backend, resolve_op
from oracle.run.workers import Isolation
from oracle.spec.arguments import case_from
from oracle.spec.dtypes import DType
from oracle.spec.limits import Limits
from oracle.spec.op import Op, Scalar


@import_path_restored()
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
    impl_dir: str | Path | None = None,
    inputs: str | Path | Mapping[str, Any] | None = None,
    keys: Mapping[str, str] | None = None,
    isolation: Isolation | None = None,
    scheduler: str | None = None,
) -> Report:
    """Hold backends, or your function `impl`, against exact mathematics. The arguments are the command's flags.

    It runs in this process, so that any function will do. With `isolation` or a Dask `scheduler` it runs in worker
    processes, and `impl` has to be importable. `inputs` is a file of tensors, or a mapping of them.
    """
    settings = {"device": device, "strict": strict, "like": like, "seed": seed, "values_only": values_only}
    own: dict[str, Any] = {"impl_dir": impl_dir, "framework": framework, "rename": rename, "limits": limits}
    if inputs is not None:
        if all:
            raise OracleError("a batch is the input of one op; name it in place of --all")
        arguments = {"impl": impl, "backend": backend, **own}
        return compare_batch(op, inputs, keys or {}, dtype, set or {}, arguments, settings, isolation, scheduler)
    if keys:
        raise OracleError("--key names the tensors of a file; give the file with --inputs")
    request = requested(op, impl, backend=backend, dtype=dtype, set=set, all=all, **own, **settings)  # type: ignore[arg-type]
    skipped = {"skipped": dict(request.skipped)} if impl_dir else {}
    return report_of(run_jobs(run_job, request.jobs, isolation, scheduler), **settings, set=dict(set or {}), **skipped)


@import_path_restored()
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
