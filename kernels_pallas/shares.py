"""Turns labels, class weights and smoothing into each class's share of a row's loss."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from .rows import IGNORED


class Shares(NamedTuple):
    """The share of class j in row i is `smoothing[j]`, plus `label_share[i]` if j is `label[i]`."""

    label: Array
    label_share: Array
    #: One entry per class, or one for all, or None.
    smoothing: Array | None = None


def from_labels(
    target: Array, classes: int, weight: Array | None, ignore_index: int, label_smoothing: float
) -> tuple[Shares, Array]:
    """The shares for a flat array of class indices, and the weight with which each row counts in a mean."""
    # Labels are judged before they are narrowed, so that 2^32 does not pass for 0.
    limits = jnp.iinfo(target.dtype)
    representable = limits.min <= ignore_index <= limits.max
    ignored = target == target.dtype.type(ignore_index) if representable else jnp.zeros(target.shape, bool)
    counted = (target >= 0) & (target <= min(classes - 1, limits.max)) & ~ignored
    label = jnp.where(counted, target, 0).astype(jnp.int32)

    class_weight = jnp.ones(1, jnp.float32) if weight is None else weight.astype(jnp.float32)
    row_weight = jnp.where(counted, class_weight[0] if weight is None else class_weight[label], 0)
    # A label out of range reads class 0, and its NaN share spoils that row alone.
    label_share = jnp.where(counted | ignored, (1 - label_smoothing) * row_weight, jnp.nan)
    smoothing = label_smoothing / classes * class_weight if label_smoothing else None
    return Shares(jnp.where(ignored, IGNORED, label), label_share, smoothing), row_weight


class Targets(NamedTuple):
    """What a kernel reads for each row. A field that the options do not need is None, and costs nothing."""

    #: The class with the largest share. It is the label, unless class weights and smoothing combine.
    pivot: Array
    pivot_share: Array
    #: The sum of the other classes' shares.
    other_share: Array | None = None
    #: The label and its share, where it may be one of those other classes.
    label: Array | None = None
    label_share: Array | None = None
    #: The factor of the z-loss, logsumexp².
    z_share: Array | None = None

    @property
    def total_share(self) -> Array:
        return self.pivot_share if self.other_share is None else self.pivot_share + self.other_share


def targets(shares: Shares, classes: int) -> Targets:
    """Chooses each row's pivot, and adds up the other shares without subtracting a large one from the total."""
    label, label_share, smoothing = shares
    if smoothing is None:
        return Targets(label, label_share)
    if smoothing.size == 1:
        return Targets(label, label_share + smoothing, jnp.broadcast_to(smoothing * (classes - 1), label.shape))

    heaviest = jnp.argmax(smoothing).astype(jnp.int32)
    largest, own = smoothing[heaviest], smoothing[label]
    lighter = jnp.sum(jnp.where(jnp.arange(classes) == heaviest, 0, smoothing))
    outweighed = (label_share + own < largest) & (label != IGNORED) & (label != heaviest)
    return Targets(
        pivot=jnp.where(outweighed, heaviest, label),
        pivot_share=jnp.where(outweighed, largest, label_share + own),
        other_share=lighter + jnp.where(outweighed, label_share, largest - own),
        label=label,
        label_share=label_share,
    )
