"""Losses of the intersection over union of boxes, each given as (x1, y1, x2, y2)."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from oracle import exact
from oracle.exact import Real, anything
from oracle.exact.special import special
from oracle.lazy import jax, jnp
from oracle.ops import stable
from oracle.ops.stable import Floats
from oracle.spec.case import GAP, Regime
from oracle.spec.domains import NON_NEGATIVE
from oracle.spec.dtypes import Array
from oracle.spec.op import REDUCTION, Op, Option, Overload, Role, Tensor

_LARGEST_SIDE = 2.0**15


@dataclass(frozen=True)
class Pair:
    """Two boxes as exact numbers or as JAX arrays, with their four numbers on the first axis."""

    first: Any
    second: Any
    eps: Any

    def _either(self, of_exact: Callable[..., Any], of_floats: Callable[..., Any]) -> Callable[..., Any]:
        return of_exact if isinstance(self.first, Real) else of_floats

    @cached_property
    def sides(self) -> tuple[Any, Any]:
        """The width and height of each box."""
        return self.first[2:] - self.first[:2], self.second[2:] - self.second[:2]

    @cached_property
    def intersection(self) -> Any:
        """The area that the boxes share."""
        larger, smaller = self._either(exact.maximum, jnp.maximum), self._either(exact.minimum, jnp.minimum)
        sides = smaller(self.first[2:], self.second[2:]) - larger(self.first[:2], self.second[:2])
        return area(self._either(lambda x: exact.maximum(x, 0), stable.hinge)(sides))

    @cached_property
    def union(self) -> Any:
        """The area that the boxes cover."""
        return area(self.sides[0]) + area(self.sides[1]) - self.intersection

    @cached_property
    def hull(self) -> Any:
        """The width and height of the smallest box that holds both."""
        larger, smaller = self._either(exact.maximum, jnp.maximum), self._either(exact.minimum, jnp.minimum)
        return larger(self.first[2:], self.second[2:]) - smaller(self.first[:2], self.second[:2])

    @cached_property
    def aspect_gap(self) -> Any:
        """The squared difference between the angles of the boxes' diagonals, in right angles."""
        atan = self._either(lambda x: special("atan", x), jnp.arctan)
        first, second = (atan(sides[0] / sides[1]) for sides in self.sides)
        return (2 / self._either(exact.pi, lambda: math.pi)() * (first - second)) ** 2

    def held(self, x: Any) -> Any:
        """`x`, as a constant that no derivative passes through."""
        return self._either(exact.frozen, jax.lax.stop_gradient)(x)


def area(sides: Any) -> Any:
    """Of a box with these `sides`."""
    return sides[0] * sides[1]


def iou(pair: Pair) -> Any:
    """1 - I / (U + eps), with the areas I and U of the boxes' intersection and union"""
    return 1 - pair.intersection / (pair.union + pair.eps)


def generalized(pair: Pair) -> Any:
    """box_iou_loss + (H - U) / (H + eps), with the areas U of the union and H of the smallest box around both"""
    hull = area(pair.hull)
    return iou(pair) + (hull - pair.union) / (hull + pair.eps)


def distance(pair: Pair) -> Any:
    """box_iou_loss + d² / (c² + eps), with the distance d of the centres and the diagonal c of the box around both"""
    apart = pair.first - pair.second
    return iou(pair) + (((apart[:2] + apart[2:]) / 2) ** 2).sum(0) / ((pair.hull**2).sum(0) + pair.eps)


def complete(pair: Pair) -> Any:
    """distance_box_iou_loss + α v, with v = 4 / π² (atan(w1 / h1) - atan(w2 / h2))²

    α = v / (box_iou_loss + v + eps) is a constant to the derivatives.
    """
    v = pair.aspect_gap
    return distance(pair) + pair.held(v / (iou(pair) + v + pair.eps)) * v


def corners(boxes: Array) -> Array:
    """The `boxes` with each pair of coordinates in order, and inside the largest of images."""
    boxes = np.where(np.isfinite(boxes), np.clip(boxes, -_LARGEST_SIDE, _LARGEST_SIDE), boxes).astype(boxes.dtype)
    return np.concatenate([np.minimum(boxes[..., :2], boxes[..., 2:]), np.maximum(boxes[..., :2], boxes[..., 2:])], -1)


def detections(sampler: Any, regime: Regime, count: int, drawn: Mapping[str, Array]) -> dict[str, Array]:
    """True boxes in an image of side 1, and predictions that have come near to them.

    Their edges lie on alternate lines of a grid that every dtype holds, since the slope is open where two edges meet.
    """
    rng = sampler.rng
    centre, half = rng.uniform(-0.25, 0.25, (count, 2)), rng.uniform(0.04, 0.25, (count, 2))
    moved = centre + GAP[regime] * half * rng.standard_normal((count, 2))
    stretched = half * np.exp(GAP[regime] * rng.uniform(-1, 1, (count, 2)))
    return {
        "boxes1": (np.round(128 * np.hstack([moved - stretched, moved + stretched])) + 0.5) / 128,
        "boxes2": np.round(128 * np.hstack([centre - half, centre + half])) / 128,
    }


def in_pixels(sampler: Any) -> Iterator[dict[str, Array]]:
    """Boxes in images of real sizes, whose areas pass the range of float16."""
    boxes = detections(sampler, Regime.MID_TRAINING, 12, {})
    yield {name: (each + 0.5) * np.repeat([64, 640, 4000], 4)[:, None] for name, each in boxes.items()}


def box_loss(name: str, formula: Callable[[Pair], Any], alias: str) -> Op:
    """The op of this `name` and `alias` for a `formula`. A box that has no area leaves the result open."""

    def definition(boxes1: Real, boxes2: Real, eps: Real) -> Any:
        pair = Pair(boxes1, boxes2, eps)
        return formula(pair) if all(side > 0 for sides in pair.sides for side in sides) else anything()

    def reference(boxes1: Floats, boxes2: Floats, eps: float) -> Any:
        pair = Pair(boxes1.T, boxes2.T, eps)
        return jnp.where((jnp.concatenate(pair.sides) > 0).all(axis=0), formula(pair), jnp.nan)

    definition.__doc__ = formula.__doc__
    parameters = (
        Tensor("boxes1", core="B", arranged=corners, synonyms=("pred", "pred_boxes")),
        Tensor("boxes2", core="B", arranged=corners, grad=False, role=Role.LABEL, synonyms=("target", "target_boxes")),
        REDUCTION,
        Option("eps", 1e-7, (0.25,), NON_NEGATIVE, explored=False),
    )
    overload = Overload(
        parameters,
        definition,
        reference,
        fixed={"B": 4},
        ranks=range(1, 3),
        widest=4,
        cases=in_pixels,
        workload=detections,
    )
    return Op(name, (overload,), (alias,))


IOU = box_loss("box_iou_loss", iou, "iou_loss")
GENERALIZED = box_loss("generalized_box_iou_loss", generalized, "giou_loss")
DISTANCE = box_loss("distance_box_iou_loss", distance, "diou_loss")
COMPLETE = box_loss("complete_box_iou_loss", complete, "ciou_loss")
