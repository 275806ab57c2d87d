"""Joins ops and cases to adapters: runs one job."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from oracle.adapters.user import Implementation
from oracle.cases.scope import Scope
from oracle.errors import OracleError, unknown
from oracle.expect.verdict import Verdict
from oracle.judge.graded import Graded
from oracle.judge.grader import Grader
from oracle.judge.judge import Judge
from oracle.judge.tally import Tally
from oracle.report.report import Report, environment
from oracle.report.results import LandmarkResult, Result
from oracle.run.garbage import rare_collections
from oracle.run.request import Job, resolve_backend, resolve_op
from oracle.spec.dtypes import DType
from oracle.spec.observation import Adapter
from oracle.spec.op import Op, Overload, Scalar
from oracle.spec.quantity import Mode, quantities_of


@dataclass(frozen=True)
class Done:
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
    """With `asserted`, a pin that the function has no parameter for states what the function does."""
    offer = adapter.offer
    own = {name: value for name, value in pins.items() if name in overload.options or name in overload.tensors}
    for name, option in overload.options.items():
        if option.selects and own.pop(name, option.default) != option.default:
            raise NotOffered(f"{name} is pinned to {pins[name]!r}")
        if option.selects and option.required and name not in offer.accepts and not (asserted and name in pins):
            raise NotOffered(f"takes no {name}")
    for name, value in own.items():
        built_in = offer.pins.get(name, overload.defaults.get(name))
        if name not in (*offer.accepts, *overload.required) and value != built_in and not asserted:
            raise NotOffered(f"takes no {name}")
    if offer.limits.dtypes and dtype not in offer.limits.dtypes:
        raise NotOffered("outside the declared dtypes")
    for name in offer.limits.range:
        if name not in overload.tensors:
            raise unknown("tensor", name, overload.tensors)
    own = {**offer.pins, **own}
    fixed = {*own, *overload.selectors, *(name for name in offer.always if name in overload.tensors)}
    free = tuple(name for name in overload.optional if name in offer.accepts and name not in fixed)
    return Scope(overload, dtype, seed, free, own, offer.always, offer.limits)


def grader_of(job: Job, overload: Overload) -> Grader:
    op, backend = resolve_op(job.op), resolve_backend(job.backend)
    adapter = backend.adapter(op, overload, job.device) if backend.offers(op) else None
    if adapter is None:
        raise NotOffered(f"{backend.name} has no {op.name}{f' with {overload.label}' if backend.offers(op) else ''}")
    own = isinstance(backend, Implementation)
    scope = scope_of(overload, adapter, job.dtype, job.pins, job.seed, asserted=own)
    if own:
        adapter.offer = replace(adapter.offer, pins=scope.pins)
    return Grader(adapter, scope, _like(job, op, overload))


def _like(job: Job, op: Op, overload: Overload) -> Adapter | None:
    if job.like is None:
        return None
    backend = resolve_backend(job.like)
    if not backend.offers(op):
        raise OracleError(f"{job.like} has no {op.name} to be like; drop --like, or name another backend")
    return backend.adapter(op, overload, job.device)


@rare_collections()
@np.errstate(all="ignore")
def run_job(job: Job, observer: Callable[[Graded], None] | None = None) -> Done:
    """Judge the `job`. The `observer`, if there is one, is shown each result that is tallied."""
    op = resolve_op(job.op)
    tally, landmark_results = Tally(job.like or "", observer), list[LandmarkResult]()
    template = Result(op.name, job.backend_name, job.dtype, "", Verdict.UNCOVERED)
    started = False
    for overload in op.overloads:
        quantities = [quantity.name for quantity in quantities_of(overload, overload.tensors)]
        try:
            grader = grader_of(job, overload)
        except NotOffered as reason:
            for quantity in quantities:
                tally.leave_out(quantity, overload.label or op.name, str(reason))
            continue
        scope = grader.scope
        template = replace(template, runs_on=grader.adapter.runs_on)
        for (what, why), quantity in itertools.product(scope.gaps(job.pins).items(), quantities):
            tally.leave_out(quantity, what, why)
        declared = scope.limits.dtypes
        lead = job.lead or (bool(declared) and DType.FLOAT32 not in declared)
        trial = Judge(
            grader,
            tally,
            (Mode.VALUE,) if job.values_only else tuple(Mode),
            secondary=started,
        )
        started = True
        seen = trial.run(template, lead=lead)
        landmark_results = landmark_results or seen
    return Done(list(tally.results(template, job.strict)), landmark_results)


def report_of(done: Sequence[Done], **settings: Any) -> Report:
    """One report of the jobs that are `done`, which records the `settings` that they ran with."""
    results = tuple(result for each in done for result in each.results)
    landmarks = tuple(landmark for each in done for landmark in each.landmark_results)
    return Report(results, landmarks, environment(**settings))
