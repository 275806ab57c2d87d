"""What a user asks to have compared, checked before anything runs."""

import importlib.util
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np

from oracle.adapters.backend import Backend
from oracle.adapters.registry import DEFAULT, find_backend
from oracle.adapters.user import Implementation
from oracle.arguments import refuse
from oracle.constraints import option_violations
from oracle.declared import Limits
from oracle.domains import Interval
from oracle.dtypes import STANDARD, DType
from oracle.errors import OracleError, unknown
from oracle.ops import find
from oracle.spec import Op, Scalar
from oracle.user_ops import load_op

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
    def backend_name(self) -> str:
        return self.backend if isinstance(self.backend, str) else self.backend.name


def resolve_op(op: Op | str) -> Op:
    """An op, a built-in op's name, or FILE.py:NAME for a user's own."""
    return load_op(op) if isinstance(op, str) and ":" in op.replace("::", "") else find(op)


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
        declared = Limits.parse(limits) if isinstance(limits, Mapping) and limits else limits or None
        assert not isinstance(declared, Mapping)
        backends.append(Implementation(impl, "impl", framework, rename or {}, declared, pins or {}))
    return backends


def checked_device(device: str | None) -> str | None:
    if device is not None and device.lower() not in ("cpu", "cuda"):
        raise unknown("device", device, ("cpu", "cuda"))
    return device and device.lower()


def check_pins(ops: Sequence[Op], pins: Mapping[str, Scalar], *, own_parameters: bool = False) -> None:
    """With `own_parameters`, a name that no op has may be a parameter of the user's function."""
    names = dict.fromkeys(each.name for op in ops for form in op.forms for each in form.parameters)
    for name, value in pins.items():
        if name not in names and not own_parameters:
            raise unknown("option", name, names)
        for form in (form for op in ops for form in op.forms):
            if name in form.tensors and not isinstance(value, int | float):
                raise OracleError(f"{name} is a tensor; pin it to one number, as in {name}=1")
            domain = form.tensors[name].domain if name in form.tensors else None
            if isinstance(domain, Interval) and not domain.contains(np.asarray(value)):
                raise OracleError(f"{name} must be in {domain}, not {value}")
    for form in (form for op in ops for form in op.forms):
        refuse(option_violations(form, {name: pins.get(name, value) for name, value in form.defaults.items()}))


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
    dtypes = list(dict.fromkeys(map(DType.parse, listed(dtype)))) or list(STANDARD)
    if narrow := [each for each in dtypes if each not in STANDARD]:
        raise OracleError(f"compare has no {narrow[0]}; `sweep` checks every one of its values")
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


def installed_defaults() -> list[str]:
    """For commands to which the backends are only an illustration."""
    return [name for name in DEFAULT if importlib.util.find_spec(name)]
