"""What a user asks to have compared, checked before anything runs."""

import importlib.util
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from oracle.adapters.backend import Backend
from oracle.adapters.loading import anchored
from oracle.adapters.registry import DEFAULT, find_backend
from oracle.adapters.user import Implementation
from oracle.definitions.formula import load_op
from oracle.errors import OracleError, unknown
from oracle.ops import OPS, find
from oracle.run.impl_dir import kernels_in
from oracle.spec.constraints import option_violations
from oracle.spec.domains import Interval
from oracle.spec.dtypes import STANDARD, DType
from oracle.spec.limits import Limits
from oracle.spec.op import Op, Scalar

Names: TypeAlias = Any


@dataclass(frozen=True)
class Job:
    """One op on one backend in one dtype: the unit of work that a process or a cluster's worker takes."""

    op: Op | str
    backend: Backend | str
    dtype: DType
    #: Whether this dtype gets every case on a backend that compiles each shape.
    lead: bool = True
    device: str | None = None
    strict: bool = False
    like: str | None = None
    seed: int = 0
    pins: Mapping[str, Scalar] = field(default_factory=dict)
    values_only: bool = False

    @property
    def op_name(self) -> str:
        return resolve_op(self.op).name

    @property
    def group(self) -> tuple[str, str]:
        """Jobs of one group share their imports and compilations."""
        return self.op_name, self.backend_name

    @property
    def backend_name(self) -> str:
        return self.backend if isinstance(self.backend, str) else self.backend.name


def resolve_op(op: Op | str) -> Op:
    """An op, a built-in op's name, or FILE.py:NAME for a user's own."""
    if not isinstance(op, Op | str):
        raise OracleError(f"{str(op)[:60]!r} is not an op; give its name first, and your function second")
    return load_op(op) if isinstance(op, str) and _names_a_file(op) else find(op)


def _names_a_file(op: Op | str) -> bool:
    return isinstance(op, str) and ":" in op.replace("::", "")


def resolve_backend(backend: Backend | str) -> Backend:
    return find_backend(backend) if isinstance(backend, str) else backend


def listed(names: Names) -> list[Any]:
    """From None, one item, "a,b", or a sequence of those."""
    if names is None:
        return []
    if isinstance(names, str):
        return [name.strip() for name in names.split(",") if name.strip()]
    if isinstance(names, list | tuple | set):
        return [name for item in names for name in listed(item)]
    return [names]


def chosen_backends(
    backend: Names,
    impl: Callable[..., Any] | str | None = None,
    framework: str | None = None,
    rename: Mapping[str, str] | None = None,
    limits: Limits | Mapping[str, Any] | None = None,
    pins: Mapping[str, Scalar] | None = None,
    root: Path | None = None,
) -> list[Backend | str]:
    """The named backends, and then the user's function; torch and jax if there are neither."""
    if impl is None and (framework or rename or limits):
        raise OracleError("a framework, a renaming and limits describe your own function; name it with --impl")
    backends: list[Backend | str] = []
    for each in listed(backend) or (DEFAULT if impl is None else ()):
        found = resolve_backend(each)
        found.check_installed()
        named = found.name if isinstance(each, str) and each.lower() == found.name else each
        if named not in backends:
            backends.append(named)
    if impl is not None:
        function = anchored(impl, root) if isinstance(impl, str) else impl
        named_framework = framework and framework.strip().lower()
        backends.append(
            Implementation(function, "impl", named_framework, rename or {}, _declared(limits), pins or {}, root)
        )
    return backends


def _declared(limits: Limits | Mapping[str, Any] | None) -> Limits | None:
    return (Limits.parse(limits) if limits else None) if isinstance(limits, Mapping) else limits


def chosen_dtypes(dtype: Names) -> list[DType]:
    dtypes = list(dict.fromkeys(map(DType.parse, listed(dtype)))) or list(STANDARD)
    if narrow := [each for each in dtypes if each not in STANDARD]:
        raise OracleError(f"compare has no {narrow[0]}; `sweep` checks every one of its values")
    return dtypes


def checked_device(device: str | None) -> str | None:
    if device is not None and device.lower() not in ("cpu", "cuda"):
        raise unknown("device", device, ("cpu", "cuda"))
    return device and device.lower()


def check_pins(ops: Sequence[Op], pins: Mapping[str, Scalar], *, own_parameters: bool = False) -> None:
    """With `own_parameters`, a name that no op has may be a parameter of the user's function."""
    names = dict.fromkeys(each.name for op in ops for overload in op.overloads for each in overload.parameters)
    for name, value in pins.items():
        if name not in names and not own_parameters:
            raise unknown("option", name, names)
        for overload in (overload for op in ops for overload in op.overloads):
            if name in overload.tensors and not isinstance(value, int | float):
                raise OracleError(f"{name} is a tensor; pin it to one number, as in {name}=1")
            domain = overload.tensors[name].domain if name in overload.tensors else None
            if isinstance(domain, Interval) and not domain.contains(np.asarray(value)):
                raise OracleError(f"{name} must be in {domain}, not {value}")
    for op in ops:
        settings = [
            {name: pins.get(name, value) for name, value in overload.defaults.items()} for overload in op.overloads
        ]
        broken = [
            list(option_violations(overload, each)) for overload, each in zip(op.overloads, settings, strict=True)
        ]
        # An option that chooses an overload suits only that one.
        if all(broken):
            raise OracleError("; or else ".join(dict.fromkeys(each[0].message for each in broken)))


def plan_jobs(
    ops: Iterable[Op | str],
    backends: Sequence[Backend | str],
    dtype: Names = None,
    *,
    device: str | None = None,
    strict: bool = False,
    like: str | None = None,
    seed: int = 0,
    pins: Mapping[str, Scalar] | None = None,
    values_only: bool = False,
) -> list[Job]:
    named = {resolve_op(op): op for op in ops}
    if not named:
        raise OracleError("no op to compare; name one, as in `compare bce_with_logits`, or pass --all")
    for each in named:
        if OPS.get(each.name) is not each and not any(resolve_backend(x).offers(each) for x in backends):
            raise OracleError(f"no library has your op {each.name}; name your function with --impl")
    dtypes = chosen_dtypes(dtype)
    if seed < 0:
        raise OracleError(f"the seed cannot be {seed}; use 0 or more")
    if like:
        (like,) = map(str, chosen_backends([like]))
    check_pins(list(named), pins or {}, own_parameters=any(isinstance(each, Implementation) for each in backends))
    lead = DType.FLOAT32 if DType.FLOAT32 in dtypes else dtypes[0]
    settings = (checked_device(device), strict, like, seed, pins or {}, values_only)
    return [
        Job(op, backend, each, each is lead, *settings)
        for op in named.values()
        for backend in backends
        for each in dtypes
    ]


@dataclass(frozen=True)
class Request:
    jobs: list[Job]
    #: The folders of an `impl_dir` that are not checked, and why.
    skipped: Mapping[str, str] = field(default_factory=dict)


def requested(
    op: Names = None,
    impl: Callable[..., Any] | str | None = None,
    *,
    impl_dir: str | Path | None = None,
    backend: Names = None,
    dtype: Names = None,
    set: Mapping[str, Scalar] | None = None,
    framework: str | None = None,
    rename: Mapping[str, str] | None = None,
    limits: Limits | Mapping[str, Any] | None = None,
    all: bool = False,
    root: Path | None = None,
    **settings: Any,
) -> Request:
    """The jobs for `oracle.compare`'s arguments, with paths taken from `root`. The settings are `plan_jobs`'."""
    ops = [anchored(each, root) if _names_a_file(each) else each for each in listed(op)]
    if impl_dir is None:
        backends = chosen_backends(backend, impl, framework, rename, limits, set, root)
        if all and impl is not None:
            raise OracleError("one function cannot be every op; name its op in place of --all")
        if all:
            ops += [name for name, each in OPS.items() if any(resolve_backend(x).offers(each) for x in backends)]
        return Request(plan_jobs(ops, backends, dtype, pins=set, **settings))
    if impl is not None or framework or rename:
        raise OracleError("--impl-dir calls torch kernels as ATen does; drop --impl, --framework and --rename")
    folder = (root or Path.cwd()) / Path(impl_dir).expanduser()
    kernels, skipped = kernels_in(folder, [resolve_op(each) for each in ops], _declared(limits))
    check_pins(list(kernels), set or {})
    jobs = []
    for each, own in kernels.items():
        pins = {name: value for name, value in (set or {}).items() if any(name in x.optional for x in each.overloads)}
        beside = chosen_backends(backend) if listed(backend) else []
        planned = plan_jobs([each.name], [*beside, *(replace(x, pins=pins) for x in own)], dtype, pins=pins, **settings)
        # An ATen kernel runs below autograd, which gets its derivatives from other kernels.
        jobs += [job if job.backend in beside else replace(job, values_only=True) for job in planned]
    return Request(jobs, skipped)


def installed_defaults() -> list[str]:
    """For commands to which the backends are only an illustration."""
    return [name for name in DEFAULT if importlib.util.find_spec(name)]
