"""JAX arrays and transformations, under jit or op by op."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from oracle.adapters.framework import Call, Framework, Wrapper, passed_through, raising_module
from oracle.compiling import remembered, unoptimized_options
from oracle.errors import OracleError, summary
from oracle.lazy import x64_is_on
from oracle.spec.case import Case, Variant
from oracle.spec.dtypes import Array, DType
from oracle.spec.observation import Cost, Failure, Why

_NO_DERIVATIVE = re.compile(
    r"can't apply forward-mode autodiff \(jvp\) to a custom_vjp function"
    r"|Reverse-mode differentiation does not work for lax\.(while|fori)_loop"
    r"|(Pure|IO) callbacks do not support (JVP|transpose)"
    r"|The FFI call to \S+ cannot be differentiated"
    r"|Linearization failed to produce known values"
)
_MIXED_DTYPES = re.compile(r"\b(same dtypes?|equal (output )?types|identical types)\b")
#: What JAX raises when Python code asks for the value of a traced array.
_NEEDS_VALUES = (jax.errors.JAXTypeError, jax.errors.JAXIndexError)


def vmapped(call: Call) -> Call:
    """The second of two calls under vmap."""

    def mapped(first: Any, *others: Any) -> Any:
        return jax.vmap(lambda x: call(x, *others))(jnp.stack([jax.lax.stop_gradient(first) / 2, first]))[1]

    return mapped


def vjp(function: Call, *inputs: jax.Array) -> tuple[Any, Call]:
    """The output of the `function`, and a function from its cotangent to the gradients of the `inputs`."""
    y, pull = jax.vjp(function, *inputs)
    return y, lambda cotangent: pull(cotangent.astype(y.dtype))


def jvp(function: Call, x: jax.Array, direction: jax.Array) -> Any:
    """The change in the output of the `function` as `x` moves along the `direction`."""
    return jax.jvp(function, (x,), (direction,))[1]


class Jax(Framework):
    """JAX under jit."""

    package = "jax"
    imports = ("import jax", "import jax.numpy as jnp")
    vjp, jvp, vmap = staticmethod(vjp), staticmethod(jvp), staticmethod(jax.vmap)
    mutable = False
    xp: ClassVar[Any] = jnp
    variants = Framework.variants | {Variant.TRAINING, Variant.VMAP, Variant.WIDER_MAIN, Variant.WIDER_OTHERS}
    cost = Cost.JIT
    compiler = "jax.jit"

    def __init__(self, device: str | None = None) -> None:
        super().__init__(device)
        try:
            self.placement = jax.devices(self.device)[0]
        except RuntimeError:
            raise OracleError('JAX finds no CUDA GPU; use --device cpu, or pip install "jax[cuda13]"') from None
        self.skips_optimizing = bool(self.compiler) and self.device == "cpu"

    @classmethod
    def has_gpu(cls) -> bool:
        return jax.default_backend() == "gpu"

    @contextmanager
    def computing(self) -> Iterator[None]:
        with jax.enable_x64(True), jax.default_device(self.placement):
            yield

    def from_numpy(self, array: Array) -> jax.Array:
        return jax.device_put(array)  # type: ignore[no-any-return]

    def to_numpy(self, array: Any) -> Array | None:
        return np.asarray(array) if isinstance(array, jax.Array) else None

    def literal(self, numbers: str, dtype: str) -> str:
        return f"jnp.asarray(np.array({numbers}, {'int' if dtype == 'int64' else f'jnp.{dtype}'}))"

    @contextmanager
    def running(self, case: Case) -> Iterator[None]:
        # With its own frames left in a traceback, JAX's refusals can be told from the implementation's errors.
        filtering = jax.config.jax_traceback_filtering  # type: ignore[attr-defined]
        jax.config.update("jax_traceback_filtering", "off")
        try:
            with jax.enable_x64(x64_is_on() or _has_float64(case)), jax.default_device(self.placement), remembered():
                yield
        finally:
            jax.config.update("jax_traceback_filtering", filtering)

    def setup(self, case: Case) -> list[str]:
        lines = ['jax.config.update("jax_enable_x64", True)'] if _has_float64(case) else []
        return [*lines, f'jax.config.update("jax_default_device", jax.devices("{self.device}")[0])']

    def wrappers(self, case: Case) -> list[Wrapper]:
        return [Wrapper(vmapped)] if case.variant is Variant.VMAP else []

    def compile(self, program: Call, case: Case) -> Call:
        options = unoptimized_options() if case.unoptimized and self.skips_optimizing else None
        return jax.jit(program, compiler_options=options)

    def declines(self, error: BaseException, case: Case) -> Failure | None:
        refused = (
            # JAX raises this for a primitive that has no rule for a transformation, or no code for a dtype.
            (isinstance(error, NotImplementedError) and raising_module(error))
            or _NO_DERIVATIVE.match(str(error))
            # Pallas tries to differentiate a kernel's body, and gives up in many ways.
            or passed_through(error, "_pallas_call_jvp_rule")
            or (case.variant is Variant.VMAP and isinstance(error, _NEEDS_VALUES))
            or (case.variant.mixed and isinstance(error, TypeError) and _MIXED_DTYPES.search(str(error)))
        )
        return Failure(Why.REFUSED, summary(error)) if refused else None

    def adapts(self, error: BaseException) -> bool:
        """A function that branches on its values in Python only works op by op."""
        branches = bool(self.compiler) and isinstance(error, _NEEDS_VALUES)
        if branches:
            self.compiler, self.skips_optimizing = "", False
        return branches


class EagerJax(Jax):
    """JAX op by op."""

    compiler = ""


def _has_float64(case: Case) -> bool:
    return any(case.dtype_of(key) is DType.FLOAT64 for key in case.arrays)
