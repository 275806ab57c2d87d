"""JAX arrays and transformations, under jit or op by op."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache, partial
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from oracle.adapters.base import FrameworkAdapter, assemble, attempt, literal, plain_source, variables
from oracle.errors import OracleError
from oracle.spec.case import Case, Variant
from oracle.spec.dtypes import DType
from oracle.spec.observation import Cost, Failure, Observation, Reading
from oracle.spec.quantity import VALUE, Mode, Quantity
from oracle.spec.units import COTANGENT, direction

Call: TypeAlias = Callable[..., Any]

#: The same XLA program, whose machine code is built in a sixth of the time. Its last bits may differ.
_UNOPTIMIZED: dict[str, Any] = {
    "xla_backend_optimization_level": 0,
    "xla_cpu_use_fusion_emitters": False,
    "xla_cpu_parallel_codegen_split_count": 1,
}


@cache
def _unoptimized_options() -> dict[str, Any]:
    """As far as this XLA has them."""
    nothing, known = jax.jit(lambda: None).lower(), {}
    for name, value in _UNOPTIMIZED.items():
        with suppress(jax.errors.JaxRuntimeError):
            nothing.compile({name: value})
            known[name] = value
    return known


def vmapped(call: Call) -> Call:
    """The second of two calls under vmap."""

    def mapped(first: Any, *others: Any) -> Any:
        return jax.vmap(lambda x: call(x, *others))(jnp.stack([jax.lax.stop_gradient(first) / 2, first]))[1]

    return mapped


def read(result: Any) -> Reading:
    if not isinstance(result, jax.Array):
        raise TypeError(f"returned {type(result).__name__}, not a JAX array")
    return Reading(np.asarray(result).astype(np.float64), result.dtype.name)


class JaxAdapter(FrameworkAdapter):
    variants = frozenset(
        {
            Variant.PLAIN,
            Variant.TRAINING,
            Variant.REPEATED,
            Variant.TILED,
            Variant.VMAP,
            *(x for x in Variant if x.mixed),
        }
    )
    cost = Cost.JIT
    jit = True

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        try:
            self.placement = jax.devices(self.device)[0]
        except RuntimeError:
            raise OracleError('JAX finds no CUDA GPU; use --device cpu, or pip install "jax[cuda13]"') from None
        self._programs: dict[object, Call] = {}
        self.skips_optimizing = self.jit and self.device == "cpu"

    def _needs_x64(self, case: Case) -> bool:
        return self.callee.x64 or any(case.dtype_of(key) is DType.FLOAT64 for key in case.arrays)

    def observe(self, case: Case, quantities: Sequence[Quantity]) -> Observation:
        # A value that failed or has the wrong shape fails its derivatives too, so it is looked at only then.
        with jax.enable_x64(self._needs_x64(case)), jax.default_device(self.placement):
            arrays = {key: case.typed(key) for key in case.arrays}
            try:
                return Observation(
                    dict(zip(quantities, map(read, self._run(case, tuple(quantities), arrays)), strict=True))
                )
            except (jax.errors.JAXTypeError, jax.errors.JAXIndexError):
                if self.jit:
                    # It branches on its values in Python, which only works op by op.
                    self.jit, self.skips_optimizing, self._programs = False, False, {}
                    return self.observe(case, quantities)
            except (Exception, SystemExit):
                pass

            def alone(quantity: Quantity) -> Reading:
                return read(self._run(case, (quantity,), arrays)[0])

            results: dict[Quantity, Reading | Failure] = {VALUE: (value := attempt(partial(alone, VALUE)))}
            if isinstance(value, Reading) and value.values.shape == case.shape(VALUE):
                results |= {quantity: attempt(partial(alone, quantity)) for quantity in quantities if quantity != VALUE}
            return Observation(results)

    def _run(self, case: Case, quantities: tuple[Quantity, ...], arrays: dict[str, Any]) -> Any:
        unoptimized = case.unoptimized and self.skips_optimizing
        key = (
            case.variant,
            tuple(case.options.items()),
            tuple((k, x.ndim) for k, x in arrays.items()),
            quantities,
            unoptimized,
        )
        if key not in self._programs:
            call = self.callee_for(case).bound(case)
            program = partial(_measure, vmapped(call) if case.variant is Variant.VMAP else call, case, quantities)
            options = _unoptimized_options() if unoptimized else None
            self._programs[key] = jax.jit(program, compiler_options=options) if self.jit else program
        return self._programs[key](arrays if self.jit else {key: jnp.asarray(x) for key, x in arrays.items()})

    def snippet(self, case: Case, quantity: Quantity) -> tuple[str, str]:
        names = variables(case, quantity)
        lines = ['jax.config.update("jax_enable_x64", True)'] * self._needs_x64(case)
        lines += [f'jax.config.update("jax_default_device", jax.devices("{self.device}")[0])']
        for key, name in names.items():
            dtype = f"jnp.{case.dtype_of(key)}" if case.arrays[key].dtype.kind == "f" else "int"
            lines.append(f"{name} = jnp.asarray(np.array({literal(case, key)}, {dtype}))")
        mapped = case.variant is Variant.VMAP
        callee, parameters = self.callee_for(case), ", ".join(names.values())
        body = "\n".join(f"    {line}" for line in _measurement(case, quantity))
        blocks = [
            callee.preamble,
            callee.spelled(case),
            f"{plain_source(vmapped)}\n\ncall = vmapped(call)" * mapped,
            f"{'@jax.jit' * self.jit}\ndef measure({parameters}):\n{body}".strip(),
            "\n".join(lines),
        ]
        return assemble(["import jax", "import jax.numpy as jnp"], *blocks), f"observed = measure({parameters})"


def _measure(call: Call, case: Case, quantities: tuple[Quantity, ...], arrays: dict[str, Any]) -> list[Any]:
    def moved(changes: dict[str, Any]) -> Any:
        return call(*(changes.get(name, arrays[name]) for name in case.tensors))

    def gradient(name: str, changes: dict[str, Any]) -> Any:
        output, pull = jax.vjp(lambda x: moved({**changes, name: x}), changes.get(name, arrays[name]))
        return pull(arrays[COTANGENT].astype(output.dtype))[0]

    def measured(quantity: Quantity) -> Any:
        name = quantity.arg or case.overload.main.name
        match quantity.mode:
            case Mode.VALUE if case.variant is Variant.TRAINING:
                return jax.vjp(lambda x: moved({name: x}), arrays[name])[0]
            case Mode.VALUE:
                return moved({})
            case Mode.GRAD:
                return gradient(name, {})
            case Mode.JVP:
                return jax.jvp(lambda x: moved({name: x}), (arrays[name],), (arrays[direction(name)],))[1]
            case Mode.HESS:
                _, pull = jax.vjp(lambda x: gradient(quantity.along, {name: x}), arrays[name])
                return pull(arrays[direction(quantity.along)])[0]

    return [measured(quantity) for quantity in quantities]


def _measurement(case: Case, quantity: Quantity) -> list[str]:
    call, name = f"call({', '.join(case.tensors)})", quantity.arg or case.overload.main.name
    if quantity == VALUE:
        return [
            f"return jax.vjp(lambda {name}: {call}, {name})[0]"
            if case.variant is Variant.TRAINING
            else f"return {call}"
        ]
    if quantity.mode is Mode.JVP:
        return [f"return jax.jvp(lambda {name}: {call}, ({name},), (direction,))[1]"]
    first = quantity.along or name
    gradient = [
        f"output, pull = jax.vjp(lambda {first}: {call}, {first})",
        "return pull(cotangent.astype(output.dtype))[0]",
    ]
    if quantity.mode is Mode.GRAD:
        return gradient
    inner = [f"def gradient({name}):", *(f"    {line}" for line in gradient)]
    return [*inner, f"return jax.vjp(gradient, {name})[1](direction)[0]"]


class EagerJaxAdapter(JaxAdapter):
    jit = False
