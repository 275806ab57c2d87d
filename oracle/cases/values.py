"""The numbers worth trying in a domain and a dtype."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from oracle.spec.domains import Interval
from oracle.spec.dtypes import Array, DType
from oracle.spec.op import Shape

_ROUND = (0, 0.25, 0.5, 1, 1.5, 2, 3, 4, 5, 6, 8, 10, 15, 20, 30, 50, 100)
_DECADES = (*range(-12, 13), -30, -20, -16, 16, 20, 30, -300, -100, -50, 50, 100, 300)


def within(domain: Interval, dtype: DType, values: ArrayLike) -> Array:
    """The distinct finite values that stay in the domain once rounded. -0 is kept beside 0."""
    rounded = dtype.round(values).ravel()
    kept = rounded[np.isfinite(rounded) & domain.contains(rounded)]
    return kept[np.sort(np.unique(kept.view(np.int64), return_index=True)[1])]


def _mirrored(domain: Interval, sizes: ArrayLike) -> Array:
    """Both signs of each size, and the same distances from the domain's finite ends."""
    signed = np.stack([sizes, np.negative(sizes, dtype=float)], axis=-1).ravel()
    return np.concatenate([signed, *(end + signed for end in (domain.low, domain.high) if 0 < abs(end) < math.inf)])


def _cliffs(dtype: DType) -> list[float]:
    """Where exp(x) overflows, underflows, or vanishes beside 1."""
    return [-math.log(size) for size in (1 / dtype.max, dtype.tiny, dtype.tiny * dtype.eps, dtype.eps / 2)]


def edges(domain: Interval, dtype: DType, landmarks: Sequence[float] = ()) -> Array:
    """Every place where floating point changes its behaviour."""
    if domain.discrete:
        return np.array(domain.hard, float)
    # Half-precision kernels usually compute in float32, and float64 ones sometimes do by mistake.
    cliffs = np.array([*_cliffs(dtype), *_cliffs(DType.FLOAT32)])
    roots = [size**power for size in (dtype.max, dtype.tiny, dtype.eps, 1 / dtype.eps) for power in (1, 1 / 2, 1 / 3)]
    sharp = _mirrored(domain, [0, 1, dtype.tiny, dtype.max, *cliffs])
    spread = [
        *_ROUND,
        *roots,
        *np.ceil(cliffs),
        *np.ceil(cliffs / 2),
        dtype.tiny / 4,
        *(10.0**n for n in _DECADES),
    ]
    marks = dtype.neighbours(landmarks)
    return within(domain, dtype, np.concatenate([marks, _mirrored(domain, spread), dtype.neighbours(sharp)]))


def moderate(domain: Interval, dtype: DType, landmarks: Sequence[float] = ()) -> Array:
    """A short list that leaves room for weights and options to scale the result."""
    if domain.discrete:
        return np.array(domain.hard, float)
    sizes = np.array(
        [0, 0.5, 1, 2, 3, 5, 10, 20, 50, 100, 1e3, 1e6, 0.1, 1e-2, 1e-4, 1e-8, math.ceil(_cliffs(dtype)[0])]
    )
    marks = np.asarray(landmarks, float)
    around = np.concatenate([dtype.neighbours(marks), np.outer(marks, (0.5, 0.9, 1.1, 2)).ravel()])
    return within(domain, dtype, np.concatenate([around, _mirrored(domain, sizes[sizes <= dtype.max / 256])]))


def masks(dtype: DType) -> Array:
    """The numbers that programs mask a logit with, as far as the `dtype` holds them."""
    return np.unique(dtype.round([-np.inf, -1e4, -1e9, -dtype.max]))


def is_mask(values: Array, dtype: DType) -> Array:
    """Which of the `values` are masks in the `dtype`."""
    return np.isin(values, masks(dtype))


def anchors(domain: Interval) -> Array:
    """A few plain values, for one argument to hold while another explores."""
    plain = [value for value in (0, 1, -2, 0.25, -0.5, 3) if domain.contains(np.asarray(value))]
    return np.array([*domain.hard, *(value for value in plain if value not in domain.hard)][:3], float)


def ordinary(domain: Interval, rng: np.random.Generator, shape: Shape) -> Array:
    """What a model in training would produce."""
    if domain.simplex:
        return _distributions(rng, shape)
    if domain.factor:
        signs = rng.choice([-1, 1], shape) if domain.low < 0 else 1
        return np.asarray(signs * 2 ** rng.uniform(-1, 1.75, shape))
    if math.isinf(domain.low) and math.isinf(domain.high):
        values = rng.normal(0, 3, shape)
    elif math.isinf(domain.high):
        values = domain.low + rng.lognormal(0, 1, shape)
    elif math.isinf(domain.low):
        values = domain.high - rng.lognormal(0, 1, shape)
    else:
        values = domain.low + (domain.high - domain.low) * rng.uniform(0.02, 0.98, shape)
    if domain.hard:
        return np.where(domain.discrete | (rng.random(shape) < 0.5), rng.choice(domain.hard, shape), values)
    return values


def _distributions(rng: np.random.Generator, shape: Shape) -> Array:
    """One-hot, soft and peaked rows. A wide row has a few classes, so that none of them is subnormal."""
    mass = rng.uniform(0.1, 1, shape)
    cut = np.sort(mass, axis=-1)[..., -min(8, shape[-1]), None]
    cut = np.where(rng.random((*shape[:-1], 1)) < 0.3, mass.max(axis=-1, keepdims=True), cut)
    mass = np.where(mass >= cut, rng.uniform(0.1, 1, shape) ** rng.choice([1, 1, 4], (*shape[:-1], 1)), 0)
    return np.asarray(mass / mass.sum(axis=-1, keepdims=True))


def spread(domain: Interval, dtype: DType, rng: np.random.Generator, count: int) -> Array:
    """`count` values: every normal number of a 16-bit dtype or else every binade, then a dense ordinary range."""
    if dtype.numpy.itemsize <= 2:
        with np.errstate(invalid="ignore"):
            wide = np.arange(1 << 8 * dtype.numpy.itemsize).astype(f"u{dtype.numpy.itemsize}")
            wide = wide.view(dtype.numpy).astype(float)
    else:
        exponents = np.arange(math.frexp(dtype.tiny)[1] - 1, math.frexp(dtype.max)[1])
        exponents = np.tile(exponents, max(1, count // 4 // len(exponents)))
        wide = np.ldexp(rng.uniform(1, 2, len(exponents)), exponents)
        # Beyond float32's range, a binade gets one sign or the other.
        signs = np.where((exponents % 2 == 0) | (domain.low >= 0), 1, -1) if domain.high > 0 else -1
        wide = np.concatenate(
            [_mirrored(domain, wide[np.abs(exponents) < 128]), (wide * signs)[np.abs(exponents) >= 128]]
        )
    wide = rng.permutation(within(domain, dtype, wide[np.abs(wide) >= dtype.tiny]))
    wide = wide[: count if count >= len(wide) else count // 2]
    scales = rng.choice([1, 1, 4, 16], count) if math.isinf(domain.high - domain.low) else 1
    dense = dtype.round(ordinary(domain, rng, (count,)) * scales)
    dense = np.where(domain.contains(dense), dense, anchors(domain)[-1])
    return rng.permutation(np.concatenate([wide, dense])[:count])
