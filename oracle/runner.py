"""Joins ops and cases to adapters: runs one job."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from oracle.adapters.user import Implementation
from oracle.cases.scope import Scope
from oracle.dtypes import DType
from oracle.errors import OracleError, unknown
from oracle.garbage import rare_collections
from oracle.judge.examine import Examiner
from oracle.judge.ledger import Ledger
from oracle.judge.trial import Trial
from oracle.observation import Adapter
from oracle.probe import Kind, probes_of
from oracle.request import Job, resolve_backend, resolve_op
from oracle.results import Result, Sight
from oracle.spec import Form, Op, Scalar
from oracle.verdict import Verdict


@dataclass(frozen=True)
class Done:
    results: list[Result]
    sights: list[Sight]


class NotOffered(Exception):
    """Its message says why a form cannot be run on a backend."""


def scope_of(
    form: Form,
    adapter: Adapter,
    dtype: DType,
    pins: Mapping[str, Scalar],
    seed: int = 0,
    *,
    asserted: bool = False,
) -> Scope:
    """With `asserted`, a pin that the function has no parameter for states what the function does."""
    offer = adapter.offer
    own = {name: value for name, value in pins.items() if name in form.options or name in form.tensors}
    for name, option in form.options.items():
        if option.selects and own.pop(name, option.default) != option.default:
            raise NotOffered(f"{name} is pinned to {pins[name]!r}")
        if option.selects and option.required and name not in offer.accepts and not (asserted and name in pins):
            raise NotOffered(f"takes no {name}")
    for name, value in own.items():
        built_in = offer.pins.get(name, form.defaults.get(name))
        if name not in (*offer.accepts, *form.required) and value != built_in and not asserted:
            raise NotOffered(f"takes no {name}")
    if offer.limits.dtypes and dtype not in offer.limits.dtypes:
        raise NotOffered("outside the declared dtypes")
    for name in offer.limits.range:
        if name not in form.tensors:
            raise unknown("tensor", name, form.tensors)
    own = {**offer.pins, **own}
    fixed = {*own, *form.selectors, *(name for name in offer.always if name in form.tensors)}
    free = tuple(name for name in form.optional if name in offer.accepts and name not in fixed)
    return Scope(form, dtype, seed, free, own, offer.always, offer.limits)


def examiner_of(job: Job, form: Form) -> Examiner:
    op, backend = resolve_op(job.op), resolve_backend(job.backend)
    adapter = backend.adapter(op, form, job.device) if backend.offers(op) else None
    if adapter is None:
        raise NotOffered(f"{backend.name} has no {op.name}{f' with {form.label}' if backend.offers(op) else ''}")
    own = isinstance(backend, Implementation)
    scope = scope_of(form, adapter, job.dtype, job.pins, job.seed, asserted=own)
    if own:
        adapter.offer = replace(adapter.offer, pins=scope.pins)
    return Examiner(adapter, scope, _like(job, op, form))


def _like(job: Job, op: Op, form: Form) -> Adapter | None:
    if job.like is None:
        return None
    backend = resolve_backend(job.like)
    if not backend.offers(op):
        raise OracleError(f"{job.like} has no {op.name} to be like; drop --like, or name another backend")
    return backend.adapter(op, form, job.device)


@rare_collections()
@np.errstate(all="ignore")
def run_job(job: Job) -> Done:
    op = resolve_op(job.op)
    ledger, sights = Ledger(job.like or ""), list[Sight]()
    template = Result(op.name, job.backend_name, job.dtype, "", Verdict.UNCOVERED)
    started = False
    for form in op.forms:
        quantities = [probe.quantity for probe in probes_of(form, form.tensors)]
        try:
            examiner = examiner_of(job, form)
        except NotOffered as reason:
            for quantity in quantities:
                ledger.leave_out(quantity, form.label or op.name, str(reason))
            continue
        scope = examiner.scope
        template = replace(template, runs_on=examiner.adapter.runs_on)
        for (what, why), quantity in itertools.product(scope.gaps(job.pins).items(), quantities):
            ledger.leave_out(quantity, what, why)
        declared = scope.limits.dtypes
        lead = job.lead or (bool(declared) and DType.FLOAT32 not in declared)
        trial = Trial(
            examiner,
            ledger,
            (Kind.VALUE,) if job.values_only else tuple(Kind),
            secondary=started,
        )
        started = True
        seen = trial.run(template, lead=lead)
        sights = sights or seen
    return Done(list(ledger.results(template, job.strict)), sights)
