"""Bulk results from the vectorised JAX reference. They clear points; only exact arithmetic convicts one."""

from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from oracle.dtypes import Array, DType
from oracle.lazy import jax, jnp
from oracle.probe import VALUE, Kind, Probe
from oracle.spec import Form, Scalar
from oracle.truth import Truth, nudges
from oracle.units import COTANGENT, Units, direction

#: The relative step of a sensitivity: under half a float32 ULP, and far above float64's rounding.
_NUDGE = 2.0**-26


def screened_truth(units: Units, probes: Sequence[Probe], dtype: DType) -> Truth:
    function = _compiled(units.form, tuple(units.options.items()), tuple(probes))
    count = len(units)
    # Padded to a power of two, so that the dtypes share one compilation.
    units = units.take(np.arange(1 << (count - 1).bit_length()) % count)
    truth = Truth(units, probes)

    def results(arrays: Mapping[str, Array]) -> list[Array]:
        return [np.asarray(result) for result in function(dict(arrays))]

    with jax.enable_x64(True), jax.default_device(jax.devices("cpu")[0]), np.errstate(all="ignore"):
        centre = results(units.arrays)
        for probe, value in zip(probes, centre, strict=True):
            truth[probe].value[:] = value
        for nudge in nudges(units):
            totals = [np.zeros(value.shape) for value in centre]
            for steps in nudge.steps:
                moves = (
                    {key: units.arrays[key] + way * step for key, step in steps.items()} for way in (_NUDGE, -_NUDGE)
                )
                up, down = (results({**units.arrays, **move}) for move in moves)
                for total, at, above, below in zip(totals, centre, up, down, strict=True):
                    # The smaller side: a step across a jump says nothing about the local slope.
                    change = np.fmin(np.abs(above - at), np.abs(below - at))
                    nudge.combine(total, np.where(np.isfinite(change), change, 0), out=total)
            for probe, total in zip(probes, totals, strict=True):
                truth[probe].slack[:] += total * (dtype.eps / _NUDGE)
    truth.matrix = truth.matrix[..., :count]
    return truth


@lru_cache(maxsize=16)
def _compiled(
    form: Form, options: tuple[tuple[str, Scalar], ...], probes: tuple[Probe, ...]
) -> Callable[[dict[str, Array]], list[Any]]:
    def results(arrays: dict[str, Any]) -> list[Any]:
        tensors = {name: arrays[name] for name in form.tensors if name in arrays}

        def value(moved: dict[str, Any]) -> Any:
            assert form.stable
            return form.apply(form.stable, {**dict(options), **tensors, **moved})

        def first_order(moved: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
            output, pull = jax.vjp(value, moved)
            return output, pull(arrays.get(COTANGENT, jnp.ones_like(output)))[0]

        at = {probe.arg: tensors[probe.arg] for probe in probes if probe.arg}
        output, grads = first_order(at)
        found = {VALUE: output} | {Probe(Kind.GRAD, name): grad for name, grad in grads.items()}
        for name in dict.fromkeys(probe.direction for probe in probes if probe.direction):
            along = lambda x, name=name: first_order({**at, name: x})  # noqa: E731
            _, (slope, curves) = jax.jvp(along, (at[name],), (arrays[direction(name)],))
            found[Probe(Kind.JVP, name)] = slope
            found |= {Probe(Kind.HESS, arg, name): curve for arg, curve in curves.items()}
        return [found[probe] for probe in probes]

    return jax.jit(results)
