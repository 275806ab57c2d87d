"""`oracle.generate` and `oracle.calibrate`."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from oracle.adapters.loading import import_path_restored
from oracle.cases.generated.call import GeneratedCall
from oracle.cases.generated.invalid import broken
from oracle.cases.generated.valid import ValidCalls
from oracle.cases.scope import Scope
from oracle.checks.calibrate import calibrate_jobs
from oracle.checks.sample import Sample, converter, require_x64, sample_of
from oracle.errors import OracleError, unknown
from oracle.lazy import x64_is_on
from oracle.report.calibration import Calibration
from oracle.report.report import environment
from oracle.run.dispatch import run_jobs
from oracle.run.request import Names, check_pins, listed, requested, resolve_op
from oracle.run.workers import Isolation
from oracle.spec.dtypes import STANDARD, DType
from oracle.spec.limits import Limits
from oracle.spec.op import Op, Overload, Scalar

#: Without a count, each way of breaking a constraint is tried on this many valid calls.
_EACH_WAY = 4


def generate(
    op: Op | str,
    count: int | None = None,
    *,
    valid: bool = True,
    dtype: Names = None,
    framework: str = "numpy",
    seed: int = 0,
    set: Mapping[str, Scalar] | None = None,
    omit: Names = None,
) -> Iterator[Sample]:
    """Argument tuples for the op, each with a signature of its own.

    Without a `count`, enough of them to cover every pair of settings or, if not `valid`, every constraint.
    `set` pins options, and `omit` names options and optional tensors that are never passed.
    """
    found, pins, omitted = resolve_op(op), dict(set or {}), listed(omit)
    converter(framework)
    if count is not None and (not isinstance(count, int) or count < 0):
        raise OracleError(f"the count cannot be {count!r}; give a whole number, 0 or more")
    dtypes, streams = _dtypes(dtype, framework), []
    for overload in _overloads(found, pins, omitted):
        free = tuple(name for name in overload.optional if name not in (*pins, *omitted, *overload.selectors))
        streams.append(ValidCalls(Scope(overload, dtypes[0], seed, free, pins), dtypes))
    samples = _in_turn(each if count is not None else itertools.islice(each, each.covering) for each in streams)
    if not valid:
        samples = broken(found, samples, _EACH_WAY if count is None else None)
    return (sample_of(each, framework) for each in itertools.islice(samples, count))


def _overloads(op: Op, pins: Mapping[str, Scalar], omitted: Sequence[str]) -> tuple[Overload, ...]:
    for name in omitted:
        if name not in op.optional:
            raise unknown(f"optional {op.name} argument", name, op.optional)
    overloads = tuple(overload for overload in op.overloads if _has_settings(overload, pins, omitted))
    check_pins([replace(op, overloads=overloads or op.overloads)], pins)
    if not overloads:
        raise OracleError(f"no call of {op.name} has those settings; pin or omit fewer of its arguments")
    return overloads


def _has_settings(overload: Overload, pins: Mapping[str, Scalar], omitted: Sequence[str]) -> bool:
    """Whether the overload takes what is pinned, and can do without what is omitted."""
    options = overload.options
    chosen = all(pins.get(name, options[name].default) == options[name].default for name in overload.selectors)
    needed = any(options[name].required for name in omitted if name in options)
    return chosen and not needed and all(name in options or name in overload.tensors for name in pins)


def _dtypes(names: Names, framework: str) -> list[DType]:
    dtypes, jax = list(dict.fromkeys(map(DType.parse, listed(names)))), framework.strip().lower() == "jax"
    if jax and DType.FLOAT64 in dtypes:
        require_x64()
    return dtypes or [each for each in STANDARD if each is not DType.FLOAT64 or not jax or x64_is_on()]


def _in_turn(streams: Iterable[Iterable[GeneratedCall]]) -> Iterator[GeneratedCall]:
    return (sample for turn in itertools.zip_longest(*streams) for sample in turn if sample is not None)


@import_path_restored()
def calibrate(
    op: Op | str | Sequence[Op | str] | None = None,
    impl: Callable[..., Any] | str | None = None,
    *,
    backend: Names = None,
    dtype: Names = None,
    device: str | None = None,
    strict: bool = False,
    seed: int = 0,
    set: Mapping[str, Scalar] | None = None,
    framework: str | None = None,
    rename: Mapping[str, str] | None = None,
    limits: Limits | Mapping[str, Any] | None = None,
    all: bool = False,
    isolation: Isolation | None = None,
) -> Calibration:
    """Hold specs against backends: valid calls run and give the right shape and dtype, and invalid ones raise.

    An invalid call that is accepted is reported, and fails only if `strict`. The arguments are those of `compare`.
    """
    if not (listed(op) or all):
        raise OracleError("no op to calibrate; name one, as in `calibrate bce_with_logits`, or pass --all")
    own: dict[str, Any] = {"framework": framework, "rename": rename, "limits": limits}
    settings: dict[str, Any] = {"device": device, "strict": strict, "seed": seed}
    jobs = requested(op, impl, backend=backend, dtype=dtype, set=set, all=all, **own, **settings).jobs
    groups = [list(group) for _, group in itertools.groupby(jobs, lambda job: (id(job.op), id(job.backend)))]
    fits = run_jobs(calibrate_jobs, groups, isolation, title="calibrating")
    return Calibration(tuple(fits), environment(**settings, set=dict(set or {})))
