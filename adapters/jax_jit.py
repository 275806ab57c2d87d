"""JAX arrays and transformations, under jit or op by op."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache, partial
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from oracle.adapters.base import FrameworkAdapter, assemble, attempt, literal, plain_source, variables
from oracle.case import Case, Manner
from oracle.dtypes import DType
from oracle.errors import OracleError
from oracle.observation import Cost, Failure, Observation, Reading
from oracle.probe import VALUE, Kind, Probe
from oracle.units import COTANGENT, direction

Call: TypeAlias = Callable[..., Any]

#: The same XLA program, whose machine code is built in a sixth of the time. Its last bits may differ.
_DRAFT: dict[str, Any] = {
    "xla_backend_optimization_level": 0,
    "xla_cpu_use_fusion_emitters": False,
    "xla_cpu_parallel_codegen_split_count": 1,
}


@cache
def _draft_options() -> dict[str, Any]:
    """As far as this XLA has them."""
    nothing, known = jax.jit(lambda: None).lower(), {}
    for name, value in _DRAFT.items():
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
    manners = frozenset(
        {Manner.PLAIN, Manner.TRAINING, Manner.REPEATED, Manner.TILED, Manner.VMAP, *(x for x in Manner if x.mixed)}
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
        self.drafts = self.jit and self.device == "cpu"

    def _needs_x64(self, case: Case) -> bool:
        return self.callee.x64 or any(case.dtype_of(key) is DType.FLOAT64 for key in case.units.reals)

    def observe(self, case: Case, probes: Sequence[Probe]) -> Observation:
        # A value that failed or has the wrong shape fails its derivatives too, so it is looked at only then.
        with jax.enable_x64(self._needs_x64(case)), jax.default_device(self.placement):
            arrays = {key: case.typed(key) for key in case.arrays}
            try:
                return Observation(dict(zip(probes, map(read, self._run(case, tuple(probes), arrays)), strict=True)))
            except (jax.errors.JAXTypeError, jax.errors.JAXIndexError):
                if self.jit:
                    # It branches on its values in Python, which only works op by op.
                    self.jit, self.drafts, self._programs = False, False, {}
                    return self.observe(case, probes)
            except (Exception, SystemExit):
                pass

            def alone(probe: Probe) -> Reading:
                return read(self._run(case, (probe,), arrays)[0])

            results: dict[Probe, Reading | Failure] = {VALUE: (value := attempt(partial(alone, VALUE)))}
            if isinstance(value, Reading) and value.values.shape == case.shape(VALUE):
                results |= {probe: attempt(partial(alone, probe)) for probe in probes if probe != VALUE}
            return Observation(results)

    def _run(self, case: Case, probes: tuple[Probe, ...], arrays: dict[str, Any]) -> Any:
        draft = case.draft and self.drafts
        key = (case.manner, tuple(case.options.items()), tuple((k, x.ndim) for k, x in arrays.items()), probes, draft)
        if key not in self._programs:
            call = self.callee_for(case).bound(case)
            program = partial(_measure, vmapped(call) if case.manner is Manner.VMAP else call, case, probes)
            options = _draft_options() if draft else None
            self._programs[key] = jax.jit(program, compiler_options=options) if self.jit else program
        return self._programs[key](arrays if self.jit else {key: jnp.asarray(x) for key, x in arrays.items()})

    def snippet(self, case: Case, probe: Probe) -> tuple[str, str]:
        names = variables(case, probe)
        lines = ['jax.config.update("jax_enable_x64", True)'] * self._needs_x64(case)
        lines += [f'jax.config.update("jax_default_device", jax.devices("{self.device}")[0])']
        for key, name in names.items():
            dtype = f"jnp.{case.dtype_of(key)}" if case.arrays[key].dtype.kind == "f" else "int"
            lines.append(f"{name} = jnp.asarray(np.array({literal(case, key)}, {dtype}))")
        mapped = case.manner is Manner.VMAP
        callee, parameters = self.callee_for(case), ", ".join(names.values())
        body = "\n".join(f"    {line}" for line in _measurement(case, probe))
        blocks = [
            callee.preamble,
            callee.spelled(case),
            f"{plain_source(vmapped)}\n\ncall = vmapped(call)" * mapped,
            f"{'@jax.jit' * self.jit}\ndef measure({parameters}):\n{body}".strip(),
            "\n".join(lines),
        ]
        return assemble(["import jax", "import jax.numpy as jnp"], *blocks), f"observed = measure({parameters})"


def _measure(call: Call, case: Case, probes: tuple[Probe, ...], arrays: dict[str, Any]) -> list[Any]:
    def moved(changes: dict[str, Any]) -> Any:
        return call(*(changes.get(name, arrays[name]) for name in case.tensors))

    def gradient(name: str, changes: dict[str, Any]) -> Any:
        output, pull = jax.vjp(lambda x: moved({**changes, name: x}), changes.get(name, arrays[name]))
        return pull(arrays[COTANGENT].astype(output.dtype))[0]

    def measured(probe: Probe) -> Any:
        name = probe.arg or case.form.main.name
        match probe.kind:
            case Kind.VALUE if case.manner is Manner.TRAINING:
                return jax.vjp(lambda x: moved({name: x}), arrays[name])[0]
            case Kind.VALUE:
                return moved({})
            case Kind.GRAD:
                return gradient(name, {})
            case Kind.JVP:
                return jax.jvp(lambda x: moved({name: x}), (arrays[name],), (arrays[direction(name)],))[1]
            case Kind.HESS:
                _, pull = jax.vjp(lambda x: gradient(probe.along, {name: x}), arrays[name])
                return pull(arrays[direction(probe.along)])[0]

    return [measured(probe) for probe in probes]


def _measurement(case: Case, probe: Probe) -> list[str]:
    call, name = f"call({', '.join(case.tensors)})", probe.arg or case.form.main.name
    if probe == VALUE:
        return [
            f"return jax.vjp(lambda {name}: {call}, {name})[0]" if case.manner is Manner.TRAINING else f"return {call}"
        ]
    if probe.kind is Kind.JVP:
        return [f"return jax.jvp(lambda {name}: {call}, ({name},), (direction,))[1]"]
    first = probe.along or name
    gradient = [
        f"output, pull = jax.vjp(lambda {first}: {call}, {first})",
        "return pull(cotangent.astype(output.dtype))[0]",
    ]
    if probe.kind is Kind.GRAD:
        return gradient
    inner = [f"def gradient({name}):", *(f"    {line}" for line in gradient)]
    return [*inner, f"return jax.vjp(gradient, {name})[1](direction)[0]"]


class EagerJaxAdapter(JaxAdapter):
    jit = False
