"""`oracle.calibrate`: hand an op's generated calls to a backend, and see what it does with each."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from oracle.adapters.loading import import_path_restored
from oracle.adapters.registry import BUILT_IN
from oracle.cases.generated.call import GeneratedCall
from oracle.cases.generated.invalid import broken
from oracle.cases.generated.valid import ValidCalls
from oracle.cases.plan import Plan
from oracle.errors import OracleError
from oracle.expect.tolerance import is_wide_enough
from oracle.judge.calls import call
from oracle.judge.grader import Grader
from oracle.report.calibration import Calibration, Call, Fit, Response
from oracle.report.report import environment
from oracle.run.dispatch import run_jobs
from oracle.run.job import NotOffered, grader_of
from oracle.run.request import Impl, Job, Request, listed, resolve_op
from oracle.run.workers import Isolation
from oracle.spec.case import Case
from oracle.spec.dtypes import DType
from oracle.spec.limits import Limits
from oracle.spec.observation import Cost, Failure, Reading, Why
from oracle.spec.op import Op, Overload
from oracle.spec.quantity import VALUE, Mode
from oracle.spec.units import COTANGENT

#: How many valid calls each way of breaking a constraint is tried on.
_EACH_WAY = 2
#: Where each call costs a C++ build, one in this many is made.
_BUILD_STEP = 8
#: The settings of `compare` that mean nothing where no number is looked at.
_UNUSED = ("impl_dir", "like", "values_only", "order", "huge", "budget")


@import_path_restored()
def calibrate(
    op: Op | str | Sequence[Op | str] | None = None,
    impl: Impl = None,
    *,
    isolation: Isolation | None = None,
    **settings: Any,
) -> Calibration:
    """Check that valid calls run and give the right shape and dtype, and that invalid ones raise.

    Args:
        op, impl, isolation: As for `compare`.
        **settings: `backend`, `dtype`, `all`, `device`, `seed`, `set`, `framework`, `rename` and `limits`, as for
            `compare`. With `strict`, an invalid call that is accepted fails; otherwise it is only reported.

    Returns:
        The response to each call, by op and backend. `passed` is the outcome.
    """
    request = Request.of(op, impl, settings, without=_UNUSED)
    if not (listed(op) or request.all):
        raise OracleError("no op to calibrate; name one, as in `calibrate bce_with_logits`, or pass --all")
    groups = [list(group) for _, group in itertools.groupby(request.jobs(), lambda job: (id(job.op), id(job.backend)))]
    fits = run_jobs(_calibrate_jobs, groups, isolation, title="calibrating")
    return Calibration(tuple(fits), environment(**request.recorded(without=_UNUSED)))


def _case(sample: GeneratedCall) -> Case:
    arrays = {name: x if x.dtype == np.int64 else x.astype(float) for name, x in sample.tensors.items()}
    seeded = {**arrays, COTANGENT: np.ones(sample.shape)}
    return Case(sample.overload, sample.dtype, seeded, sample.all_options, modes=(Mode.VALUE,), as_written=True)


def _calibrate_jobs(jobs: Sequence[Job]) -> Fit:
    """The jobs are those of one op and one backend, one for each dtype."""
    op, calls, uncovered = resolve_op(jobs[0].op), list[Call](), dict[str, str]()
    for overload in op.overloads:
        graders = list(_offered(jobs, overload, uncovered))
        if not graders:
            continue
        grader = graders[0]
        scope = grader.scope
        uncovered |= scope.gaps(jobs[0].pins)
        stream = ValidCalls(scope, [each.scope.dtype for each in graders])
        valid = list(itertools.islice(stream, stream.covering))
        if grader.adapter.cost is Cost.BUILD:
            uncovered["most valid calls"] = "each takes a compilation"
            valid = valid[::_BUILD_STEP]
        made = [_valid_call(grader, sample) for sample in valid]
        # An error proves nothing if the call would have raised unbroken too.
        sound = [sample for sample, each in zip(valid, made, strict=True) if each.response is Response.RAN]
        if overload.trusting and jobs[0].backend_name in BUILT_IN:
            uncovered["invalid calls"], sound = "ATen does not check this op's arguments, and crashes on some", []
        calls += [*made, *(_invalid_call(grader, sample) for sample in broken(op, sound, _EACH_WAY))]
    return Fit(op.name, jobs[0].backend_name, tuple(calls), uncovered, jobs[0].strict)


def _offered(jobs: Sequence[Job], overload: Overload, uncovered: dict[str, str]) -> Iterator[Grader]:
    """A grader for each dtype in which an ordinary call is not refused."""
    for job in jobs:
        try:
            grader = grader_of(job, overload)
        except NotOffered as reason:
            uncovered[_named(overload, job.dtype)] = str(reason)
            continue
        plain = grader.scope.fit(Plan(grader.scope).plain())
        result = call(grader.adapter, plain, [VALUE]).results[VALUE] if plain else None
        if isinstance(result, Failure) and result.why is Why.REFUSED:
            uncovered[_named(overload, job.dtype)] = result.message
        else:
            yield grader


def _named(overload: Overload, dtype: DType) -> str:
    return f"{dtype} {overload.label}".strip()


def _valid_call(grader: Grader, sample: GeneratedCall) -> Call:
    case, made = _case(sample), Call(sample.signature, None, Response.RAN)
    if limit := grader.scope.limits != Limits() and grader.scope.excess(case):
        return replace(made, response=Response.UNCOVERED, detail=f"outside the declared {limit}")
    match call(grader.adapter, case, [VALUE]).results[VALUE]:
        case Failure(why, message):
            response = {Why.CRASHED: Response.CRASHED, Why.REFUSED: Response.UNCOVERED}.get(why, Response.REJECTED)
            return replace(made, response=response, detail=message)
        case Reading(values, _) if values.shape != sample.shape:
            return replace(made, response=Response.WRONG_SHAPE, detail=f"shape {values.shape}, not {sample.shape}")
        case Reading(_, dtype) if not is_wide_enough(dtype, sample.dtype):
            return replace(made, response=Response.WRONG_DTYPE, detail=f"{dtype}, not {sample.dtype}")
    return made


def _invalid_call(grader: Grader, sample: GeneratedCall) -> Call:
    result = call(grader.adapter, _case(sample), [VALUE]).results[VALUE]
    if isinstance(result, Reading):
        detail = f"returned {result.dtype}{list(result.values.shape)}"
        return Call(sample.signature, sample.breaks, Response.ACCEPTED, detail)
    response = Response.CRASHED if result.why is Why.CRASHED else Response.RAISED
    return Call(sample.signature, sample.breaks, response, result.message)
