"""What a user asks to have compared, checked before anything runs."""

import importlib.util
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from pathlib import Path
from typing import Any, TypeAlias

from oracle.adapters.backend import Backend
from oracle.adapters.loading import anchored
from oracle.adapters.registry import BUILT_IN, DEFAULT, find_backend
from oracle.adapters.user import Implementation
from oracle.definitions.definition import Definition
from oracle.definitions.function.op import FunctionOp
from oracle.errors import OracleError, unknown
from oracle.ops import OPS, find
from oracle.run.impl_dir import kernels_in
from oracle.run.pins import check_generated, check_pins
from oracle.spec.dtypes import STANDARD, DType
from oracle.spec.limits import Limits
from oracle.spec.op import Op, Scalar, option_value
from oracle.spec.quantity import Mode

#: None, one item, "a,b", or a sequence of those.
Names: TypeAlias = Any
#: A function, or the FILE.py:FUNC or MODULE:FUNC that names one.
Function: TypeAlias = Callable[..., Any] | str
#: One function, several, or several by the names that a report should give them.
Impl: TypeAlias = Function | Sequence[Function] | Mapping[str, Function] | None

#: The settings that each job takes over from its request, and that a report records.
_JOB_SETTINGS = ("device", "strict", "like", "seed", "values_only", "order", "huge")


@dataclass(frozen=True)
class Job:
    """One op on one backend in one dtype: the unit of work that a process or a cluster's worker takes."""

    op: Op | Definition | str
    backend: Backend | str
    dtype: DType
    #: Whether this dtype gets every case on a backend that compiles each shape.
    lead: bool = True
    device: str | None = None
    strict: bool = False
    #: The name of the backend whose conventions must be matched, and that backend if it is a user's function.
    like: str | None = None
    like_function: Backend | None = None
    seed: int = 0
    pins: Mapping[str, Scalar] = field(default_factory=dict)
    values_only: bool = False
    #: The highest order of derivative that is checked: 1 or 2.
    order: int = 2
    #: Whether to add one call of over 2^31 elements.
    huge: bool = False
    #: The seconds that its calls may take, if the user has set a budget.
    budget: float | None = None

    @property
    def modes(self) -> tuple[Mode, ...]:
        """The value, and the derivatives that are checked."""
        return tuple(mode for mode in Mode if mode.order <= (0 if self.values_only else self.order))

    @property
    def is_built_in(self) -> bool:
        """Whether the backend is a library's, which the user cannot mend."""
        return isinstance(self.backend, str) and self.backend in BUILT_IN

    @property
    def checks_itself(self) -> bool:
        """Whether the op is a function, and the implementation is that very function."""
        op = resolve_op(self.op)
        return isinstance(op, FunctionOp) and getattr(self.backend, "function", None) == op.function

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


def resolve_op(op: Op | Definition | Function) -> Op:
    """An op, a built-in op's name, a function of one tensor, or FILE.py:NAME for a user's op or function."""
    if callable(op) or names_a_file(op):
        op = Definition(op)  # type: ignore[arg-type]
    if not isinstance(op, Op | Definition | str):
        raise OracleError(f"{str(op)[:60]!r} is not an op; give an op's name or a function first")
    return op.op if isinstance(op, Definition) else find(op)


def names_a_file(op: object) -> bool:
    """Whether `op` is a FILE.py:NAME or a MODULE:NAME."""
    return isinstance(op, str) and ":" in op.replace("::", "")


def resolve_backend(backend: Backend | str) -> Backend:
    """The backend itself, or the one of that name."""
    return find_backend(backend) if isinstance(backend, str) else backend


def listed(names: Names) -> list[Any]:
    """The `names` as one flat list."""
    if names is None:
        return []
    if isinstance(names, str):
        return [name.strip() for name in names.split(",") if name.strip()]
    if isinstance(names, list | tuple | set):
        return [name for item in names for name in listed(item)]
    return [names]


def _named_backends(names: Names) -> list[Backend | str]:
    """Each backend once, and checked to be installed."""
    backends: list[Backend | str] = []
    for each in listed(names):
        found = resolve_backend(each)
        found.check_installed()
        named = found.name if isinstance(each, str) and each.lower() == found.name else each
        if named not in backends:
            backends.append(named)
    return backends


def _named_functions(impl: Impl) -> dict[str, Function]:
    """One function is called "impl". Several are told apart by their own names, or else by their numbers."""
    if isinstance(impl, Mapping):
        return {str(name): function for name, function in impl.items()}
    functions: list[Any] = list(impl) if isinstance(impl, list | tuple) else [] if impl is None else [impl]
    if len(functions) == 1:
        return {"impl": functions[0]}
    names = [each.rpartition(":")[2] if isinstance(each, str) else getattr(each, "__name__", "") for each in functions]
    if len(set(names)) < len(names) or not all(names):
        names = [str(number) for number, _ in enumerate(functions, 1)]
    return {f"impl:{name}": function for name, function in zip(names, functions, strict=True)}


def chosen_dtypes(dtype: Names) -> list[DType]:
    """The dtypes that `dtype` names, or all four standard ones."""
    dtypes = list(dict.fromkeys(map(DType.parse, listed(dtype)))) or list(STANDARD)
    if narrow := [each for each in dtypes if each not in STANDARD]:
        raise OracleError(f"compare has no {narrow[0]}; `sweep` checks every one of its values")
    return dtypes


def checked_device(device: str | None) -> str | None:
    """The `device` in lower case. Anything but cpu and cuda is refused."""
    if device is not None and device.lower() not in ("cpu", "cuda"):
        raise unknown("device", device, ("cpu", "cuda"))
    return device and device.lower()


@dataclass(frozen=True)
class Request:
    """What to check, and how. `oracle.compare` documents the fields; every other check takes some of them."""

    op: Names = None
    impl: Impl = None
    backend: Names = None
    dtype: Names = None
    all: bool = False
    impl_dir: str | Path | None = None
    device: str | None = None
    strict: bool = False
    like: Function | None = None
    seed: int = 0
    set: Mapping[str, Scalar] | None = None
    framework: str | None = None
    rename: Mapping[str, str] | None = None
    limits: Limits | Mapping[str, Any] | None = None
    values_only: bool = False
    order: int = 2
    huge: bool = False
    budget: float | None = None
    example: Any = None
    domains: Mapping[str, Any] | None = None
    #: Where relative paths start. The default is the current folder.
    root: Path | None = None
    #: False if the cases are the user's own batch.
    generated: bool = True

    @classmethod
    def of(cls, op: Names, impl: Impl, settings: Mapping[str, Any], without: Collection[str] = ()) -> "Request":
        """The request for a public function's keyword `settings`. It has no use for those named in `without`."""
        known = [each.name for each in fields(cls) if each.name not in ("op", "impl", "root", "generated", *without)]
        for name in settings:
            if name not in known:
                raise unknown("setting", name, known)
        return cls(op, impl, **settings)

    @property
    def pins(self) -> dict[str, Scalar]:
        """The options that are held at one value, and the tensors that are filled with one."""
        return {name: option_value(value) for name, value in (self.set or {}).items()}

    def recorded(self, without: Collection[str] = ()) -> dict[str, Any]:
        """The settings that a report records, but for those named in `without`."""
        settings = {name: getattr(self, name) for name in _JOB_SETTINGS if name not in without} | {"set": self.pins}
        settings |= {"like": self._like_name()} if "like" in settings else {}
        if defined := self._function_op():
            settings["definition"] = {"name": defined.name, "tensors": dict(defined.guesses)}
        return settings | ({"skipped": self._kernels()[1]} if self.impl_dir is not None else {})

    def backends(self) -> list[Backend | str]:
        """The named backends, and then the user's functions; torch and jax if there are neither."""
        functions = _named_functions(self.impl)
        if not functions and self.impl is not None:
            raise OracleError("impl holds no function; give one, or leave it out to check the backends")
        if not functions and not listed(self.backend) and (defined := self._function_op()):
            # With no implementation, a function is held to its own exact meaning.
            functions = {defined.name: defined.function}
        if not functions and (self.framework or self.rename or self.limits):
            raise OracleError("a framework, a renaming and limits describe your own function; name it with --impl")
        backends = _named_backends(listed(self.backend) or (() if functions else DEFAULT))
        framework, rename = self.framework and self.framework.strip().lower(), self.rename or {}
        for name, given in functions.items():
            function = anchored(given, self.root) if isinstance(given, str) else given
            backends.append(Implementation(function, name, framework, rename, self._limits(), self.pins, self.root))
        return backends

    def jobs(self) -> list[Job]:
        """One job for each op, backend and dtype. A request that cannot be met raises OracleError."""
        if self.impl_dir is not None:
            return self._kernel_jobs()
        ops, backends = list(self.ops), self.backends()
        if self.all and self.impl is not None:
            raise OracleError("one function cannot be every op; name its op in place of --all")
        if self.all:
            ops += [name for name, op in OPS.items() if any(resolve_backend(each).offers(op) for each in backends)]
        return self._jobs(ops, backends, self.pins)

    @cached_property
    def ops(self) -> list[Op | Definition | str]:
        """The ops as a job holds them. A function comes with its example."""
        ops = [self._defined(each) if callable(each) or names_a_file(each) else each for each in listed(self.op)]
        if (self.example is not None or self.domains) and not any(isinstance(each, Definition) for each in ops):
            raise OracleError(
                "an example describes a function that is the definition; for an op, pass a batch with --inputs"
            )
        return ops

    def _defined(self, function: Function) -> Definition | str:
        root = self.root or Path.cwd()
        definition = Definition(function, self.example, self.domains or {}, self.pins, root).anchored()
        return definition if isinstance(definition.op, FunctionOp) else str(definition)

    def _function_op(self) -> FunctionOp | None:
        found = [op for op in map(resolve_op, self.ops) if isinstance(op, FunctionOp)]
        if found and len(self.ops) > 1:
            raise OracleError(
                f"{found[0].name} is a function, which is checked alone; name its implementation with --impl"
            )
        return found[0] if found else None

    def dtypes(self) -> list[DType]:
        """Those to check. Functions often cast to float32 inside, so they get float64 only if their example has it."""
        defined = self._function_op()
        if listed(self.dtype) or defined is None or defined.dtype is DType.FLOAT64:
            return chosen_dtypes(self.dtype)
        return [each for each in STANDARD if each is not DType.FLOAT64]

    def _limits(self) -> Limits | None:
        if isinstance(self.limits, Mapping):
            return Limits.parse(self.limits) if self.limits else None
        return self.limits

    def _jobs(
        self, ops: Sequence[Op | Definition | str], backends: Sequence[Backend | str], pins: dict[str, Scalar]
    ) -> list[Job]:
        named = {resolve_op(op): op for op in ops}
        if not named:
            raise OracleError("no op to compare; name one, as in `compare bce_with_logits`, or pass --all")
        for each in named:
            if OPS.get(each.name) is not each and not any(resolve_backend(x).offers(each) for x in backends):
                raise OracleError(f"no library has your op {each.name}; name your function with --impl")
        dtypes, settings = self.dtypes(), self._job_settings()
        check_pins(list(named), pins, own_parameters=any(isinstance(each, Implementation) for each in backends))
        for each in named:
            if self.generated and OPS.get(each.name) is each:
                check_generated(each, pins)
        lead = DType.FLOAT32 if DType.FLOAT32 in dtypes else dtypes[0]
        return [
            Job(
                op,
                backend,
                dtype,
                lead=dtype is lead,
                pins=pins,
                budget=self.budget and self.budget / len(dtypes),
                **settings,
            )
            for op in named.values()
            for backend in backends
            for dtype in dtypes
        ]

    def _job_settings(self) -> dict[str, Any]:
        if self.seed < 0:
            raise OracleError(f"the seed cannot be {self.seed}; use 0 or more")
        if self.budget is not None and not 0 < self.budget < math.inf:
            raise OracleError(f"the budget cannot be {self.budget}; give a number of seconds above 0")
        if self.order not in (1, 2):
            raise OracleError(f"the order cannot be {self.order!r}; use 1 or 2, or --values-only for no derivatives")
        settings = {name: getattr(self, name) for name in _JOB_SETTINGS} | {"device": checked_device(self.device)}
        if self.like and (callable(self.like) or names_a_file(self.like)):
            function = anchored(self.like, self.root) if isinstance(self.like, str) else self.like
            theirs = Implementation(function, "like", root=self.root)
            return settings | {"like": self._like_name(), "like_function": theirs}
        like = [str(each) for each in _named_backends(self.like)]
        if len(like) > 1:
            raise OracleError(f"--like takes one backend, not {self.like}; choose one")
        return settings | {"like": like[0] if like else None}

    def _like_name(self) -> str | None:
        return getattr(self.like, "__name__", type(self.like).__name__) if callable(self.like) else self.like

    def _kernels(self) -> tuple[Mapping[Op, Sequence[Implementation]], dict[str, str]]:
        """Each op's kernels in `impl_dir`, and the folders there that are not checked, with the reason."""
        folder = (self.root or Path.cwd()) / Path(self.impl_dir or "").expanduser()
        return kernels_in(folder, [resolve_op(each) for each in self.ops], self._limits())

    def _kernel_jobs(self) -> list[Job]:
        if self.impl is not None or self.framework or self.rename:
            raise OracleError("--impl-dir calls torch kernels as ATen does; drop --impl, --framework and --rename")
        kernels, beside, jobs = self._kernels()[0], _named_backends(self.backend), []
        check_pins(list(kernels), self.pins)
        for op, own in kernels.items():
            pins = {name: value for name, value in self.pins.items() if name in op.optional}
            planned = self._jobs([op.name], [*beside, *(replace(each, pins=pins) for each in own)], pins)
            # An ATen kernel runs below autograd, which gets its derivatives from other kernels.
            jobs += [job if job.backend in beside else replace(job, values_only=True) for job in planned]
        return jobs


def installed_defaults() -> list[str]:
    """The default backends that are installed, for commands to which they are only an illustration."""
    return [name for name in DEFAULT if importlib.util.find_spec(name)]
