"""Sweep a float32 binade on the device that the implementation runs on, in its own framework.

The points are made there and the results stay there. The host sends the reference's parabolas, and gets back a tally of
each block that is plainly accurate. Any other block is a suspect, which the host then sweeps as it does on a CPU.
"""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from oracle.adapters.adapter import FrameworkAdapter
from oracle.checks.sweep.context import SweepContext
from oracle.checks.sweep.distribution import EDGES, Distribution, accurate_stretch
from oracle.checks.sweep.plan import BLOCK, Block
from oracle.checks.sweep.screen import STRIDE, SUSPECT, errors_between
from oracle.spec import guard
from oracle.spec.case import Case
from oracle.spec.dtypes import Array
from oracle.spec.observation import Reading
from oracle.spec.quantity import Quantity

#: The host evaluates the reference once in so many points. The wider stride is tried first.
_STRIDES = (8 * STRIDE, STRIDE)


def stays_on_device(context: SweepContext) -> bool:
    """Whether the `context`'s sweep is one that its framework can screen on a device of its own."""
    adapter = context.caller.adapter
    if not isinstance(adapter, FrameworkAdapter) or not adapter.framework.is_remote or adapter.framework.xp is None:
        return False
    has_by_products = any(tensor.derived for tensor in context.overload.tensors.values())
    return context.sweep_plan.dense and context.block_grader.screens and not (context.caller.alone or has_by_products)


class DeviceScreen:
    """Clears the blocks of one sweep for which `stays_on_device` holds."""

    def __init__(self, context: SweepContext) -> None:
        assert isinstance(context.caller.adapter, FrameworkAdapter)
        self._context, self._adapter = context, context.caller.adapter
        self._framework, self._xp = self._adapter.framework, self._adapter.framework.xp

    def cleared(self, blocks: Sequence[Block]) -> dict[Block, dict[str, Distribution]]:
        """Of consecutive `blocks` of one binade, those that are plainly accurate, with each quantity's tally."""
        whole = [block for block in blocks if len(block[0]) == BLOCK]
        if not whole or not self._is_screenable(span := range(whole[0][0].start, whole[-1][0].stop)):
            return {}
        if (results := self._results(span)) is None:
            return {}
        found: dict[Block, dict[str, Distribution]] = {}
        units = self._context.units((np.array(span[:2]),))[0]
        candidates = [at for at, block in enumerate(whole) if not self._has_tie(block[0])]
        for stride in _STRIDES:
            parabolas = self._context.block_grader.screen.parabolas(units, len(span), stride)
            tallies = {each.name: self._tallies(span, parabolas[each], results[each]) for each in results}
            for at in (at for at in candidates if all(at in each for each in tallies.values())):
                found.setdefault(whole[at], {name: each[at] for name, each in tallies.items()})
            if len(found) == len(candidates):
                break
        return found

    def _is_screenable(self, span: range) -> bool:
        """Subnormal numbers have conventions, and numbers that are not finite have no neighbours."""
        context, ends = self._context, (np.array([span[0], span[-1]]),)
        sizes, dtype = np.abs(context.ordinals.values(ends[0])), context.scope.dtype
        is_normal = bool(((sizes >= dtype.tiny) & (sizes <= dtype.max)).all())
        return is_normal and len(context.representable(ends)[0]) == 2

    def _has_tie(self, span: range) -> bool:
        ends = self._context.units((np.array([span[0], span[-1]]),))[0]
        return bool(self._context.block_grader.spots_between(ends))

    def _results(self, span: range) -> dict[Quantity, Any] | None:
        """The implementation's results on the `span` of ordinals, or None if it gives anything but those."""
        context, batch = self._context, self._context.caller.batch(len(span))
        case = context.caller.hollow(context.units((np.array(span[:1]),))[0], batch)
        make = partial(self._array, case, span)
        seen = guard.protect(f"on the device {span}", lambda: self._adapter.observe(case, context.quantities, make))
        results: Mapping[Quantity, Any] = getattr(seen, "results", {})
        readings = {each: results.get(each) for each in context.quantities}
        if all(isinstance(x, Reading) and (x.array.shape, x.dtype) == (batch, case.dtype) for x in readings.values()):
            return {quantity: results[quantity].array.reshape(-1)[: len(span)] for quantity in readings}
        return None

    def _array(self, case: Case, span: range, key: str) -> Any:
        """The `case`'s array under `key` on the device: the `span`'s numbers, or else copies of a pinned one."""
        xp, hollow = self._xp, case.arrays[key]
        one = self._framework.from_numpy(np.array(hollow.flat[:1]))
        if key not in self._context.sweep_plan.swept:
            return xp.tile(one, (hollow.size,)).reshape(hollow.shape)
        words = xp.arange(hollow.size, dtype=xp.int32, device=one.device) % len(span) + span.start
        # Negative floats count backwards.
        return (words ^ 0x7FFF_FFFF if span.start < 0 else words).view(xp.float32).reshape(hollow.shape)

    def _tallies(self, span: range, parabolas: Sequence[Array], results: Any) -> dict[int, Distribution]:
        """By its place in the `span`, the tally of each block whose `results` all lie on the `parabolas`."""
        xp, up, down = self._xp, self._framework.from_numpy, self._framework.to_numpy
        stride, dtype = len(span) // len(parabolas[0]), self._context.scope.dtype
        with self._framework.computing():
            columns, steps = [up(np.array(each)) for each in parabolas], up(np.arange(stride) / stride)
            ulps = errors_between(dtype, columns, steps, results.reshape(-1, stride), xp).reshape(-1, BLOCK)
            spots = xp.argmax(ulps, 1)
            worst = xp.arange(len(ulps), device=ulps.device), spots
            largest, observed = np.asarray(down(ulps[worst])), np.asarray(down(results.reshape(-1, BLOCK)[worst]))
            is_plain, places = np.asarray(down(xp.amin(ulps, 1))) != SUSPECT, np.asarray(down(spots))
            above = np.zeros((len(EDGES), len(ulps)), np.int64)
            for at in np.flatnonzero(largest[is_plain].max(initial=0) > EDGES):
                above[at] = np.asarray(down((ulps > EDGES[at]).sum(1)))
        blocks = ((at, span[at * BLOCK : (at + 1) * BLOCK]) for at in np.flatnonzero(is_plain).tolist())
        ordinals = self._context.ordinals
        return {
            at: accurate_stretch(own, above[:, at], own[places[at]], observed[at], largest[at], ordinals)
            for at, own in blocks
        }
