"""Users' own functions as a backend."""

import importlib.util
import inspect
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from types import ModuleType
from typing import Any

from oracle.adapters.backend import Backend, adapter_class
from oracle.adapters.base import FrameworkAdapter
from oracle.adapters.callee import Callee, callee_of, defined, signature_of
from oracle.adapters.quoting import quote
from oracle.cases.plan import Plan
from oracle.cases.scope import Scope
from oracle.declared import Limits
from oracle.dtypes import STANDARD, DType
from oracle.errors import OracleError, unknown
from oracle.loading import Loaded, load
from oracle.observation import Adapter, Failure, Offer, Reading, Why
from oracle.spec import Form, Op, Scalar

FRAMEWORKS = {
    "torch": "torch_eager:TorchAdapter",
    "jax": "jax_jit:JaxAdapter",
    "numpy": "numpy_values:NumpyAdapter",
}


@dataclass(frozen=True)
class Implementation(Backend):
    """A function, or a FILE.py:FUNC or MODULE:FUNC that names one."""

    function: Callable[..., Any] | str
    name: str = "impl"
    framework: str | None = None
    #: From the op's argument names to the function's, where they cannot be guessed.
    rename: Mapping[str, str] = field(default_factory=dict)
    limits: Limits | None = None
    #: Pinned values: of the op's options, and of the function's own further parameters.
    pins: Mapping[str, Scalar] = field(default_factory=dict)

    def offers(self, op: Op) -> bool:
        return True

    def adapter(self, op: Op, form: Form, device: str | None) -> Adapter:
        if self.framework not in (None, *FRAMEWORKS):
            raise unknown("framework", str(self.framework), FRAMEWORKS)
        loaded = load(self.function) if isinstance(self.function, str) else quote(self.function)
        limits = self.limits or getattr(loaded.value, "oracle_limits", Limits())
        callee = self._callee(op, form, loaded)
        offer = Offer(callee.accepts, callee.always, {}, limits)
        adapter, result = self._infer(op, form, callee, offer, device or "cpu")
        if "reduction" in form.options and "reduction" not in callee.accepts and "reduction" not in self.pins:
            # Per-element losses or their mean: the result's shape tells which.
            reduction = "mean" if isinstance(result, Reading) and not result.values.ndim else "none"
            adapter.offer = replace(offer, pins=Scope(form, DType.FLOAT32).reduced(reduction))
        return adapter

    def _callee(self, op: Op, form: Form, loaded: Loaded) -> Callee:
        function, expression, preamble = loaded.value, loaded.expression, loaded.preamble
        if not callable(function):
            raise OracleError(f"{self.function} is a {type(function).__name__}, not a function; name a function")
        signature, by_position = signature_of(function), False
        owner = function if isinstance(function, type) else getattr(function, "__self__", None)
        if isinstance(owner, type) and hasattr(owner, "apply") and hasattr(owner, "backward"):
            # An autograd.Function, or its apply().
            parameters = list(inspect.signature(owner.forward).parameters.values())  # type: ignore[attr-defined]
            has_context = "setup_context" not in vars(owner)
            signature, by_position = inspect.Signature(parameters[has_context:]), True
            function, expression = owner.apply, expression + ".apply" * (function is owner)
        elif isinstance(function, type):
            # A module's class: the options go to its constructor.
            options = [x.replace(kind=x.KEYWORD_ONLY) for x in _named(signature_of(function))]
            signature = inspect.Signature([inspect.Parameter("tensors", inspect.Parameter.VAR_POSITIONAL), *options])
            wrapper = "def construct(cls):\n    return lambda *tensors, **options: cls(**options)(*tensors)"
            function = defined(wrapper, "construct")(function)
            expression, preamble = f"construct({expression})", f"{preamble}\n\n{wrapper}"
        elif inner := getattr(function, "_init_fn", None) or getattr(function, "forward", None):
            # A torch.library.custom_op, or a module.
            signature = signature_of(inner)
        for name in self.rename:
            if name not in (names := [each.name for each_form in op.forms for each in each_form.parameters]):
                raise unknown(f"{op.name} argument", name, names)
        callee = callee_of(
            form,
            function,
            expression,
            preamble,
            signature=signature,
            rename=self.rename,
            by_position=by_position,
        )
        constants = {name: value for name, value in self.pins.items() if name in callee.extras}
        for each in _named(signature):
            unfilled = each.name in callee.extras - set(constants) and each.default is each.empty
            if unfilled and form is op.forms[0] and each.name not in op.optional:
                raise OracleError(
                    f"{expression.removeprefix('module.')} needs {each.name}, which {op.name} lacks; "
                    f"pass --set {each.name}=VALUE, or --rename ARGUMENT={each.name}"
                )
        # An option of another form, such as ignore_index beside probabilities, stays at its default.
        others = {name: value for each in op.forms for name, value in each.defaults.items()}
        required = [each.name for each in _named(signature) if each.default is each.empty]
        constants |= {name: others[name] for name in required if name in callee.extras and name in others}
        return replace(callee, constants=constants)

    def _infer(
        self, op: Op, form: Form, callee: Callee, offer: Offer, device: str
    ) -> tuple[FrameworkAdapter, Reading | Failure]:
        """The first framework whose arrays it takes and returns; failing that, the one that its code mentions."""
        candidates = [self.framework] if self.framework else list(_likely_frameworks(callee.function))
        first: tuple[FrameworkAdapter, Reading | Failure] | None = None
        pins = {name: value for name, value in self.pins.items() if name in form.options}
        for framework in candidates:
            if framework == "numpy" and device != "cpu" and first:
                continue
            adapter = adapter_class(FRAMEWORKS[framework])(callee, offer, device)
            for dtype in offer.limits.dtypes or (DType.FLOAT32, *STANDARD):
                scope = Scope(form, dtype, pins=pins, always=offer.always, limits=offer.limits)
                if case := scope.fit(Plan(scope).plain()):
                    result = adapter.sample(case)
                    first = first or (adapter, result)
                    if isinstance(result, Reading) or result.why is Why.CRASHED:
                        return adapter, result
        if first is None:
            raise OracleError(f"no call of {op.name} fits the declared limits; widen them")
        return first


def _named(signature: inspect.Signature | None) -> list[inspect.Parameter]:
    parameters = signature.parameters.values() if signature else ()
    return [each for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]


def _likely_frameworks(function: Any) -> Iterator[str]:
    """Those that its code mentions first, then those that are imported, so that none is imported in vain."""
    while hasattr(function, "func"):
        function = function.func
    function = inspect.unwrap(function)
    used = [function]
    if inspect.isfunction(function):
        scope = inspect.getclosurevars(function)
        used = [*scope.globals.values(), *scope.nonlocals.values()]
    roots = {
        (each.__name__ if isinstance(each, ModuleType) else getattr(each, "__module__", None) or "").partition(".")[0]
        for each in used
    }
    mentioned = {"jax" if root in ("optax", "jaxlib", "flax") else root for root in roots}
    if mentioned & set(FRAMEWORKS) == {"numpy"} and not mentioned - {"numpy", "scipy", "math", "builtins"}:
        yield "numpy"
    for name in sorted(("torch", "jax"), key=lambda name: (name not in mentioned, name not in sys.modules)):
        if name in sys.modules or importlib.util.find_spec(name):
            yield name
    yield "numpy"


@dataclass(frozen=True)
class Functions(Backend):
    """A backend made of one function per op, as another package offers it through an entry point."""

    name: str
    #: By the ops' short names. A value may be a MODULE:FUNC, which is imported only when it is run.
    functions: Mapping[str, Callable[..., Any] | str]
    framework: str | None = None
    limits: Limits | None = None

    def offers(self, op: Op) -> bool:
        return op.name in self.functions

    def adapter(self, op: Op, form: Form, device: str | None) -> Adapter:
        return Implementation(self.functions[op.name], self.name, self.framework, limits=self.limits).adapter(
            op, form, device
        )
