"""Clear whole blocks against the JAX reference, with the grading rule fused into one pass over them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any, TypeAlias

import numpy as np

from oracle.domains import Interval
from oracle.dtypes import Array, DType
from oracle.expected import unit_gain
from oracle.lazy import jax, jnp
from oracle.probe import VALUE, Kind, Probe
from oracle.spec import Form, Scalar
from oracle.sweeping.calls import Results, padded, padded_length
from oracle.units import Units
from oracle.verdict import ACCURATE, Expected, bands, grade

#: For each probe, the results and their slack, as in `Known`.
Reference: TypeAlias = dict[Probe, tuple[Array, Array]]

#: In place of an error in ULPs: the point is not plainly accurate.
SUSPECT = -1.0
#: Of evenly spaced float32 inputs, every this many get the reference itself, and those between get a parabola.
_STRIDE = 64
#: The parabolas stand in only where third differences, which bound their error, are below this many ULPs.
_SMOOTH = 2.0**-14


@dataclass(frozen=True)
class Screen:
    dtype: DType
    swept: Sequence[str]
    probes: Sequence[Probe]

    def reference(self, units: Units, length: int | None = None) -> Reference:
        length = length or padded_length(len(units))
        function = _reference(units.form, tuple(units.options.items()), tuple(self.probes), self.dtype)
        arrays = {name: padded(x, length) if name in self.swept else x[:1] for name, x in units.tensors.items()}
        found = _run(function, arrays)
        return {probe: (q[: len(units)], s[: len(units)]) for probe, (q, s) in zip(self.probes, found, strict=True)}

    def errors(self, units: Units, reference: Reference, observed: Results) -> Results:
        """Each accurate point's error in ULPs, and `SUSPECT` for the others."""
        length = padded_length(len(units))

        def column(array: Array) -> Array:
            return padded(array, length)[:, None]

        return {
            probe: self._cleared(units, [column(exact)], column(slack), column(observed[probe]))[: len(units)]
            for probe, (exact, slack) in reference.items()
        }

    def errors_if_smooth(self, units: Units, observed: Results) -> Results | None:
        """Like `errors`, for the consecutive inputs of one float32 binade. None where it takes `errors` itself.

        The reference costs several times what the rest does, and over 64 ULPs most functions are a parabola to
        within float64's rounding.
        """
        if len(units) != padded_length(len(units)):
            return None
        name, count = self.swept[0], len(units) // _STRIDE
        first, second = units.arrays[name][:2]
        inputs = first + (second - first) * _STRIDE * np.arange(count + 3)
        knots = units.take(slice(count + 3)).updated({name: inputs})
        found = {}
        for probe, (exact, slack) in self.reference(knots, count + 3).items():
            slope = np.diff(exact)
            bend = np.diff(slope)
            allowed = _SMOOTH * np.maximum(self.dtype.eps * np.abs(exact[:count]), self.dtype.tiny)
            if not (np.abs(np.diff(bend)) <= allowed).all():
                return None
            terms = [part[:count, None] for part in (exact, slope, bend)]
            least = np.minimum(slack[:count], slack[1 : count + 1])[:, None]
            found[probe] = self._cleared(units, terms, least, observed[probe].reshape(count, _STRIDE))
        return found

    def _cleared(self, units: Units, terms: Sequence[Array], slack: Array, observed: Array) -> Array:
        gain = np.maximum(unit_gain(units.take(slice(1))), 1)
        return np.asarray(_run(_clearing(self.dtype), terms, slack, gain, observed)).reshape(-1)


def _run(function: Callable[..., Any], *arguments: Any) -> Any:
    with jax.enable_x64(True), jax.default_device(jax.devices("cpu")[0]):
        return jax.tree.map(np.asarray, function(*arguments))


@lru_cache(maxsize=16)
def _reference(
    form: Form, options: tuple[tuple[str, Scalar], ...], probes: tuple[Probe, ...], dtype: DType
) -> Callable[..., Any]:
    """Swept arrays have one length, and pinned ones have length 1."""

    def value(tensors: Mapping[str, Any]) -> Any:
        assert form.stable
        return form.apply(form.stable, {**dict(options), **tensors})

    def along(function: Callable[..., Any], tensors: Mapping[str, Any], name: str, step: Any) -> Any:
        return jax.jvp(lambda x: function({**tensors, name: x}), (tensors[name],), (step,))[1]

    def results(tensors: Mapping[str, Any]) -> list[Any]:
        return [
            value(tensors)
            if probe.kind is Kind.VALUE
            else along(value, tensors, probe.arg, jnp.ones_like(tensors[probe.arg]))
            for probe in probes
        ]

    def with_slack(arrays: Mapping[str, Any]) -> list[tuple[Any, Any]]:
        tensors = dict(zip(arrays, jnp.broadcast_arrays(*arrays.values()), strict=True))
        exact = results(tensors)
        changes = [along(results, tensors, name, step) for name, step in _steps(form, tensors).items()]
        slack = [sum(jnp.where(jnp.isfinite(x), jnp.abs(x), 0) for x in each) for each in zip(*changes, strict=True)]
        return [(q, dtype.eps * s) for q, s in zip(exact, slack, strict=True)]

    assert probes[0] == VALUE
    return jax.jit(with_slack)  # type: ignore[no-any-return]


def _steps(form: Form, tensors: Mapping[str, Any]) -> dict[str, Any]:
    """The sizes of `truth.nudges`, in JAX: natural variables, and nothing for hard labels."""
    origins, steps = {tensor.less for tensor in form.tensors.values()}, {}
    for name, array in tensors.items():
        tensor = form.tensors[name]
        if tensor.continuous and name not in origins:
            assert isinstance(tensor.domain, Interval)
            steps[name] = array - tensors[tensor.less] if tensor.less else array
            for label in tensor.domain.hard:
                steps[name] = jnp.where(array == label, 0, steps[name])
    return steps


@cache
def _clearing(dtype: DType) -> Callable[..., Any]:
    """Each row of `observed` runs from one knot to the next, and `terms` are Newton's differences at the knots."""

    def clear(terms: Sequence[Any], slack: Any, gain: Any, observed: Any) -> Any:
        exact = terms[0]
        if len(terms) > 1:
            part = np.arange(_STRIDE) / _STRIDE
            exact = exact + part * terms[1] + part * (part - 1) / 2 * terms[2]
        # What is accurate does not depend on the op's scale, or on any convention.
        tight, _ = bands(exact, slack, 0, gain, dtype, jnp)
        nothing = np.zeros(())
        expected = Expected(exact, tight, tight, nothing, nothing, np.zeros((), bool))
        # A NaN from the reference is no result, and clears nothing.
        accurate = (grade(observed, expected, dtype, jnp) == ACCURATE) & ~jnp.isnan(exact)
        binade = (exact.view(jnp.int64) & 0x7FF0_0000_0000_0000).view(jnp.float64)
        ulps = jnp.abs(observed - exact) / jnp.where(binade < dtype.tiny, dtype.tiny, binade * dtype.eps)
        return jnp.where(accurate, jnp.where(jnp.isfinite(ulps), ulps, 0), SUSPECT).astype(jnp.float32)

    return jax.jit(clear)  # type: ignore[no-any-return]
