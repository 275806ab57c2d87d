"""The numbers of a training batch, drawn from an op's spec: its tensors' domains and roles.

A fresh model knows nothing of its targets. In mid-training it has learnt half of them, and once converged it is
confident of all. Losses are small there, so that is where a kernel's rounding hurts.
"""

import math
from collections.abc import Mapping

import numpy as np

from oracle.cases.sampler import Sampler
from oracle.spec.case import GAP, TRAINING, Regime
from oracle.spec.domains import Classes, Interval
from oracle.spec.dtypes import Array
from oracle.spec.op import Tensor
from oracle.spec.units import Units

#: The standard deviation of logits and activations.
SPREAD = dict(zip(TRAINING, (1.0, 2.0, 4.0), strict=True))
#: Soft labels are multiples of one over this, so that every dtype holds them and they add up to exactly 1.
_DRAWS = 256
_RIVALS = 8


def margins(regime: Regime, rng: np.random.Generator, shape: tuple[int, ...]) -> Array:
    """The log-odds that a model in the `regime` gives to the right answer. NaN where it has learnt nothing."""
    confident = rng.uniform(4, 8, shape)
    if regime is Regime.CONVERGED:
        return confident
    learnt = (rng.random(shape) < 0.5) & (regime is Regime.MID_TRAINING)
    return np.where(learnt, confident - rng.uniform(0, 6, shape), np.nan)


def training_units(sampler: Sampler, regime: Regime, count: int, labels: Array | None = None) -> Units:
    """`count` units of a batch in the `regime`, none of them ignored. The class `labels` may be given."""
    overload = sampler.scope.overload
    arrays = {each.name: x for each in sampler.tensors if (x := _untrained(sampler, each, regime, count)) is not None}
    if labels is not None and overload.labels:
        arrays[overload.labels.name] = labels
    if overload.workload:
        arrays |= overload.workload(sampler, regime, count, arrays)
    else:
        arrays |= _learnt(sampler, regime, arrays)
    for tensor in sampler.data:
        domain = tensor.domain
        assert isinstance(domain, Interval)
        low = max(domain.low, sampler.scope.dtype.tiny) if domain.above and not domain.low else domain.low
        arrays[tensor.name] = np.clip(arrays[tensor.name], low, domain.high)
    return sampler.units(count, arrays)


def log_softmax(logits: Array) -> Array:
    """The log-probabilities of the `logits`, along their last axis."""
    return np.asarray(logits - _logsumexp(logits)[..., None])


def _logsumexp(logits: Array) -> Array:
    top = logits.max(axis=-1)
    return np.asarray(top + np.log(np.exp(logits - top[..., None]).sum(axis=-1)))


def _ends(tensor: Tensor) -> tuple[float, float]:
    assert isinstance(tensor.domain, Interval)
    return tensor.domain.low, tensor.domain.high


def _from_logits(tensor: Tensor, logits: Array) -> Array:
    """What a model would hand over for these logits: themselves, their probabilities or their log-probabilities."""
    if _ends(tensor) not in ((0, 1), (-math.inf, 0)):
        return logits
    logs = log_softmax(logits) if tensor.core else -np.logaddexp(0, -logits)
    # In bfloat16 a confident probability would round to the pole at 1.
    return np.minimum(np.exp(logs), 1 - 2.0**-8) if _ends(tensor) == (0, 1) else logs


def _takes_logits(tensor: Tensor) -> bool:
    return tensor.continuous and _ends(tensor) in ((-math.inf, math.inf), (0, 1), (-math.inf, 0))


def _untrained(sampler: Sampler, tensor: Tensor, regime: Regime, count: int) -> Array | None:
    """The tensor on its own. None leaves it to the sampler."""
    rng, domain, core = sampler.rng, tensor.domain, sampler.core(tensor)
    shape = (1 if sampler.scope.overload.shared(tensor, sampler.options) else count, *core)
    if isinstance(domain, Classes):
        return rng.integers(0, sampler.sizes[domain.of], shape)
    if not isinstance(domain, Interval) or tensor.factor or tensor.derived:
        return None
    if domain.simplex:
        teacher = np.exp(log_softmax(SPREAD[regime] * rng.standard_normal(shape)))
        return np.asarray(rng.multinomial(_DRAWS, teacher) / _DRAWS)
    is_distribution = _takes_logits(main := sampler.scope.overload.main) and _ends(main) == (-math.inf, 0)
    if domain.discrete or (domain.hard and not is_distribution):
        return np.asarray(rng.choice(np.array(domain.hard, float), shape))
    if not _takes_logits(tensor):
        return sampler.ordinary(tensor, shape[0])
    if shape[0] == 1 < count:
        # A layer's parameters are initialised so that its outputs have the size of its inputs.
        return np.asarray(rng.standard_normal(shape) / math.sqrt(core[-1] if len(core) > 1 else 1))
    return _from_logits(tensor, SPREAD[regime] * rng.standard_normal(shape, np.float32).astype(float))


def _learnt(sampler: Sampler, regime: Regime, arrays: Mapping[str, Array]) -> dict[str, Array]:
    """The main tensor, moved as near to its target as the regime has it."""
    overload, rng = sampler.scope.overload, sampler.rng
    main, labels = overload.main, overload.labels
    alike = [each for each in sampler.data[1:] if (each.domain, each.core) == (main.domain, main.core)]
    if main.name not in arrays or not (alike or (labels and labels.name in arrays)):
        return {}
    own = arrays[main.name]
    noise = GAP[regime] * rng.standard_normal(own.shape, np.float32)
    if alike:
        # Log-probabilities start lower than their targets, so that the terms of a divergence do not cancel.
        lower = GAP[regime] if _ends(main) == (-math.inf, 0) else 0
        return {main.name: arrays[alike[0].name] + noise - lower}
    assert labels is not None
    target, domain = arrays[labels.name], labels.domain
    if not _takes_logits(main):
        return {}
    if isinstance(domain, Classes) and main.core == labels.core + domain.of:
        return {main.name: _from_logits(main, confident_logits(sampler, regime, target, own.shape))}
    if not isinstance(domain, Interval) or target.shape != own.shape or not domain.hard:
        return {}
    if domain.simplex:
        # What the teacher leaves out gets a thousandth of the student's probability.
        return {main.name: _from_logits(main, np.log(target + 1e-3 / target.shape[-1]) + noise)}
    if not np.isin(target, domain.hard).all():
        return {main.name: np.log(target) + noise - GAP[regime]}
    margin = margins(regime, rng, own.shape)
    logits = np.where(np.isnan(margin), noise, np.where(target == max(domain.hard), margin, -margin))
    return {main.name: logits if main.core else _from_logits(main, logits)}


def confident_logits(sampler: Sampler, regime: Regime, labels: Array, shape: tuple[int, ...]) -> Array:
    """Logits of the `shape` that give their class `labels` the margins of the `regime`."""
    logits: Array = SPREAD[regime] * sampler.rng.standard_normal(shape, np.float32).astype(float)
    if shape[-1] == 1:
        return logits
    if regime is Regime.CONVERGED and shape[-1] > _RIVALS:
        # What a trained model does not give the label goes to a few rivals, and the long tail gets a thousandth of it.
        logits -= _logsumexp(logits)[..., None]
        rivals = sampler.rng.integers(0, shape[-1], (*shape[:-1], _RIVALS))
        np.put_along_axis(logits, rivals, sampler.rng.uniform(4, 6, rivals.shape), -1)
    at = labels[..., None]
    drawn, margin = np.take_along_axis(logits, at, -1)[..., 0], margins(regime, sampler.rng, labels.shape)
    np.put_along_axis(logits, at, -np.inf, -1)
    np.put_along_axis(logits, at, np.where(np.isnan(margin), drawn, _logsumexp(logits) + margin)[..., None], -1)
    return logits
