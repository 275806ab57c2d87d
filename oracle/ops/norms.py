"""Layers that normalise each row of hidden states."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from oracle.exact import Real, fsum, sqrt
from oracle.lazy import jnp
from oracle.ops.stable import Floats
from oracle.spec.case import Regime
from oracle.spec.domains import NON_NEGATIVE, REAL
from oracle.spec.dtypes import Array
from oracle.spec.op import Batching, Op, Option, Options, Overload, Tensor


def rms_norm(input: Real, weight: Real | None, eps: Real, offset: Real | int) -> Real:
    """(offset + w) x / √(mean(x²) + eps), along the last axis

    Without a weight, the factor offset + w is 1.
    """
    normalised = input / sqrt(fsum(input**2) / len(input) + eps)
    return normalised if weight is None else normalised * (offset + weight)


def stable_rms_norm(input: Floats, weight: Floats | None, eps: float, offset: float) -> Floats:
    normalised = input / jnp.sqrt((input**2).mean(axis=-1, keepdims=True) + eps)
    return normalised if weight is None else normalised * (offset + weight)


def layer_norm(input: Real, weight: Real | None, bias: Real | None, eps: Real) -> Real:
    """w (x - mean(x)) / √(var(x) + eps) + b, along the last axis; the variance divides by the row's length"""
    scaled = rms_norm(input - fsum(input) / len(input), weight, eps, 0)
    return scaled if bias is None else scaled + bias


def stable_layer_norm(input: Floats, weight: Floats | None, bias: Floats | None, eps: float) -> Floats:
    scaled = stable_rms_norm(input - input.mean(axis=-1, keepdims=True), weight, eps, 0)
    return scaled if bias is None else scaled + bias


def hidden_states(sampler: Any, regime: Regime, count: int, drawn: Mapping[str, Array]) -> dict[str, Array]:
    """Rows of several sizes, in which training makes a few features far larger than the rest, and weights near 1."""
    rng, width = sampler.rng, drawn["input"].shape[-1]
    drift = {Regime.FRESH: 0.0, Regime.MID_TRAINING: 0.5, Regime.CONVERGED: 1.0}[regime]
    features = drift * np.where(rng.random(width) < 0.01, 40, 1) * rng.standard_normal(width)
    return {
        "input": (drawn["input"] + features) * 2 ** (drift * rng.uniform(-3, 2, (count, 1))),
        "weight": rng.normal(1 - sampler.options.get("offset", 0), 0.02 + drift / 4, (1, width)),
        "bias": rng.normal(0, 0.02 + drift / 4, (1, width)),
    }


def shifted_rows(sampler: Any) -> Iterator[dict[str, Array]]:
    """Ordinary rows on top of a common offset, and rows so small that eps matters."""
    rows = sampler.ordinary(sampler.scope.overload.main, 10)
    yield {"input": rows + np.repeat([10, -100, 300, 1e3, 1e4], 2)[:, None]}
    yield {"input": rows * np.repeat([1e-1, 1e-2, 1e-3, 3e-4, 1e-4], 2)[:, None]}


def root_mean_square(rows: Array, options: Options) -> Array:
    """What an RMS norm divides the `rows` by, under the `options`."""
    return np.asarray(np.sqrt(np.mean(rows * rows, axis=-1) + np.asarray(options["eps"])))


def deviation(rows: Array, options: Options) -> Array:
    """What a layer norm divides the `rows` by, under the `options`."""
    return root_mean_square(rows - rows.mean(axis=-1, keepdims=True), options)


HIDDEN = Tensor("input", core="D", synonyms=("hidden_states", "x", "X"), norm=root_mean_square)
GAIN = Tensor("weight", REAL, "D", Batching.SHARED, optional=True, synonyms=("W", "w", "gamma", "scale", "g"))
BIAS = replace(GAIN, name="bias", synonyms=("B", "b", "beta"))
# Without an eps, a tiny row has a vast gradient whose terms cancel, so 0 is valid and is not tried.
EPS = Option("eps", 1e-6, (0.25, 1e-5), NON_NEGATIVE, explored=False, synonyms=("epsilon", "variance_epsilon"))
_RMS_NORM = Overload(
    (HIDDEN, GAIN, EPS, Option("offset", 0.0, (1.0,), REAL, explored=False)),
    rms_norm,
    stable_rms_norm,
    output="D",
    widest=1 << 14,
    cases=shifted_rows,
    workload=hidden_states,
    workload_sizes=({"D": 257}, {"D": (1 << 13) + 131}),
)
RMS_NORM = Op("rms_norm", (_RMS_NORM,), ("rmsnorm",))
LAYER_NORM = Op(
    "layer_norm",
    (
        replace(
            _RMS_NORM,
            parameters=(replace(HIDDEN, norm=deviation), GAIN, BIAS, replace(EPS, default=1e-5, tries=(0.25, 1e-6))),
            definition=layer_norm,
            stable=stable_layer_norm,
        ),
    ),
    ("layernorm",),
)
