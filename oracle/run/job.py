"""Joins a job's op to its backend's adapter, and its results to a report."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

from oracle.adapters.adapter import FrameworkAdapter
from oracle.adapters.registry import DEFAULT
from oracle.adapters.user import Implementation
from oracle.cases.scope import Scope
from oracle.definitions.blame.blame import Blamer
from oracle.definitions.function.op import FunctionOp
from oracle.errors import OracleError, unknown
from oracle.expect.verdict import Verdict
from oracle.judge.grader import Grader
from oracle.judge.tally import Tally
from oracle.report.report import Report, environment
from oracle.report.results import LandmarkResult, Result
from oracle.run.request import Job, resolve_backend, resolve_op
from oracle.spec.constraints import allows
from oracle.spec.dtypes import DType
from oracle.spec.observation import Adapter
from oracle.spec.op import Op, Overload, Scalar


@dataclass(frozen=True)
class Done:
    """What one job returns."""

    results: list[Result]
    landmark_results: list[LandmarkResult]


class NotOffered(Exception):
    """Its message says why an overload cannot be run on a backend."""


def scope_of(
    overload: Overload,
    adapter: Adapter,
    dtype: DType,
    pins: Mapping[str, Scalar],
    seed: int = 0,
    *,
    asserted: bool = False,
) -> Scope:
    """What the `adapter` is asked about the `overload` in the `dtype`, under the `pins` and the `seed`.

    With `asserted`, a pin that the function has no parameter for states what the function does.
    """
    offer = adapter.offer
    own = {name: value for name, value in pins.items() if name in overload.options or name in overload.tensors}
    for name, option in overload.options.items():
        if option.selects and own.pop(name, option.default) != option.default:
            raise NotOffered(f"{name} is pinned to {pins[name]!r}")
        if name in own and not allows(option, own[name]):
            raise NotOffered(f"{name} is pinned to {pins[name]!r}")
        is_chosen_by_it = (option.selects and option.required) or isinstance(option.default, tuple)
        if is_chosen_by_it and name not in offer.accepts and not (asserted and name in pins):
            raise NotOffered(f"takes no {name}")
    for name, value in own.items():
        built_in = offer.pins.get(name, overload.defaults.get(name))
        if name not in (*offer.accepts, *overload.required) and value != built_in and not asserted:
            raise NotOffered(f"takes no {name}")
    if offer.limits.dtypes and dtype not in offer.limits.dtypes:
        raise NotOffered("outside the declared dtypes")
    for name in (*offer.limits.range, *offer.limits.frozen):
        if name not in overload.tensors:
            raise unknown("tensor", name, overload.tensors)
    own = {**offer.pins, **own}
    fixed = {*own, *overload.selectors, *(name for name in offer.always if name in overload.tensors)}
    free = tuple(name for name in overload.optional if name in offer.accepts and name not in fixed)
    return Scope(overload, dtype, seed, free, own, offer.always, offer.limits)


def grader_of(job: Job, overload: Overload) -> Grader:
    """The grader of the `job`'s backend on one `overload`. Raises `NotOffered` if it cannot be run."""
    op, backend = resolve_op(job.op), resolve_backend(job.backend)
    adapter = backend.adapter(op, overload, job.device) if backend.offers(op) else None
    if adapter is None:
        raise NotOffered(f"{backend.name} has no {op.name}{f' with {overload.label}' if backend.offers(op) else ''}")
    own = isinstance(backend, Implementation)
    scope = scope_of(overload, adapter, job.dtype, job.pins, job.seed, asserted=own)
    if own:
        adapter.offer = replace(adapter.offer, pins=scope.pins)
    if not own:
        return Grader(adapter, scope, _like(job, op, overload))
    return Grader(
        adapter, scope, _like(job, op, overload), _blamer(job, op, overload), _library(job, op, overload, adapter)
    )


def _library(job: Job, op: Op, overload: Overload, adapter: Adapter) -> tuple[str, Callable[[], Adapter | None]] | None:
    """The backend that `--like` would name for a user's `adapter`. It is not tried on a GPU, which it could poison."""
    name = adapter.framework.package if isinstance(adapter, FrameworkAdapter) else ""
    if job.like or name not in DEFAULT or adapter.runs_on == "cuda" or not resolve_backend(name).offers(op):
        return None
    return name, cache(partial(resolve_backend(name).adapter, op, overload, None))


def _blamer(job: Job, op: Op, overload: Overload) -> Blamer:
    if not isinstance(op, FunctionOp) or job.checks_itself:
        return Blamer()
    return Blamer(
        (
            op.name,
            cache(
                partial(
                    Implementation(op.function, root=getattr(job.backend, "root", None)).adapter, op, overload, None
                )
            ),
        )
    )


def _like(job: Job, op: Op, overload: Overload) -> Adapter | None:
    if job.like is None:
        return None
    backend = job.like_function or resolve_backend(job.like)
    if not backend.offers(op):
        raise OracleError(f"{job.like} has no {op.name} to be like; drop --like, or name another backend")
    return backend.adapter(op, overload, job.device)


def template_of(job: Job) -> Result:
    """What all results of the `job` have in common."""
    given = job.backend.function if isinstance(job.backend, Implementation) else ""
    function = given.rpartition(":")[2] if isinstance(given, str) else getattr(given, "__name__", type(given).__name__)
    return Result(job.op_name, job.backend_name, job.dtype, "", Verdict.UNCOVERED, function=function)


def results_of(job: Job, tally: Tally, template: Result) -> list[Result]:
    """The results in the `job`'s `tally`, each like the `template`."""
    return list(tally.results(template, strict=job.strict, built_in=job.is_built_in))


def report_of(done: Sequence[Done], **settings: Any) -> Report:
    """One report of the jobs that are `done`, which records the `settings` that they ran with."""
    results = tuple(result for each in done for result in each.results)
    landmarks = tuple(landmark for each in done for landmark in each.landmark_results)
    return Report(results, landmarks, environment(**settings))
