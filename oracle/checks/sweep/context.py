"""An implementation, made ready to be swept."""

import hashlib
import math
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property

import numpy as np

from oracle.cases.plan import FIRST_ORDER, Plan
from oracle.checks.sweep.calls import Caller, caller_of
from oracle.checks.sweep.grading import BlockGrader
from oracle.checks.sweep.ordinals import Ordinals, overlap
from oracle.checks.sweep.plan import Block, Patterns, SweepPlan, size
from oracle.checks.sweep.screen import BlockScreen
from oracle.checks.sweep.sources import Sources
from oracle.errors import OracleError
from oracle.expect.exact_truth import exact_truth
from oracle.judge.judge import Judge
from oracle.judge.tally import Tally
from oracle.ops import OPS
from oracle.run.job import NotOffered, grader_of, template_of
from oracle.run.request import resolve_op
from oracle.spec.case import Case
from oracle.spec.dtypes import Array
from oracle.spec.observation import Failure
from oracle.spec.quantity import VALUE, Mode, Quantity, quantities_of
from oracle.spec.units import COTANGENT, Units, divisor

#: The points of a spread: enough to meet every other binade of float32.
_SPREAD = 256


class SweepContext:
    def __init__(self, sweep_plan: SweepPlan) -> None:
        job, overload = sweep_plan.job, sweep_plan.overload
        self.sources = Sources()
        self.sweep_plan, self.overload, self.ordinals, self.tally = sweep_plan, overload, Ordinals(job.dtype), Tally()
        self.template = template_of(job)
        modes = (Mode.VALUE,) if job.values_only else FIRST_ORDER
        #: What the report speaks of, and the part of it that the implementation offers.
        self.wanted, self.quantities = quantities_of(overload, sweep_plan.swept, FIRST_ORDER), list[Quantity]()
        try:
            self.grader = grader_of(job, overload)
        except NotOffered as reason:
            for quantity in self.wanted:
                self.tally.leave_out(quantity.name, job.op_name, str(reason))
            return
        # A range that the user has asked for is never extreme.
        spans = zip(sweep_plan.swept, sweep_plan.asked, strict=True)
        asked = {name: self.ordinals.values([x[0], x[-1]]).tolist() for name, x in spans if x != self.ordinals.every}
        self.scope = self.grader.scope = replace(self.grader.scope, asked=asked)
        self.template = replace(self.template, runs_on=self.grader.adapter.runs_on)
        self.judge = Judge(self.grader, self.tally, modes)
        if not self.judge.open():
            return
        if not size(self.valid):
            raise OracleError("the range is outside the function's declared limits; widen one of them")
        self.quantities = [quantity for quantity in self.wanted if quantity in self.judge.offered]
        self._plain = Caller(
            self.grader.adapter,
            self.scope,
            self.quantities,
            Plan(self.scope).sampler("").options,
        )
        self._check_reduction()
        self.caller = caller_of(self._plain, *self.units(self.spread()), size(self.valid))
        if self.caller.variant:
            self.template = replace(self.template, runs_on=f"{self.template.runs_on}, {self.caller.variant}")

    @cached_property
    def _pinned(self) -> Units:
        """One unreduced unit. Its cotangent, and any weight that has to be passed, is 1."""
        units = Plan(self.scope).sampler("").units(1)
        arrays = {name: x if name in self.scope.pins else np.ones(1, x.dtype) for name, x in units.tensors.items()}
        return Units(self.overload, {**arrays, COTANGENT: np.ones(1)}, {**units.options, **self.scope.reduced("none")})

    def _check_reduction(self) -> None:
        if np.any(divisor(self.overload, self._pinned.tensors, self._plain.options, (1,)) != 1):
            raise OracleError("the mean of one element is not its loss here; sweep it unreduced, or without weights")

    @cached_property
    def _limits(self) -> list[range]:
        declared = self.scope.limits.range
        return [
            self.ordinals.between(*declared[x]) if x in declared else self.ordinals.every for x in self.sweep_plan.swept
        ]

    def within_limits(self, block: Block) -> Block:
        return tuple(map(overlap, block, self._limits))

    @cached_property
    def valid(self) -> Block:
        return self.within_limits(self.sweep_plan.valid())

    def representable(self, points: Patterns) -> Patterns:
        """As in `compare`, without the points whose natural variable overflows the dtype."""
        origin, dtype = self.overload.main.relative_to, self.scope.dtype
        if origin is None:
            return points
        if len(points) == 1:
            ends = self.units((points[0][[0, -1]],))[0].position
            if not (np.abs(ends) > dtype.max).any():
                return points
        units = self.units(points)[0]
        keep = ~(np.abs(units.position) > dtype.max) | np.isinf(units.position)
        return tuple(each[keep] for each in points)

    def units(self, points: Patterns) -> tuple[Units, Mapping[str, Array]]:
        """And the swept tensors in the dtype."""
        bits = {name: self.ordinals.typed(each) for name, each in zip(self.sweep_plan.swept, points, strict=True)}
        arrays = {key: np.broadcast_to(x, len(points[0])) for key, x in self._pinned.arrays.items()}
        return replace(self._pinned, arrays=arrays | {name: x.astype(float) for name, x in bits.items()}), bits

    def spread(self) -> Patterns:
        """A few finite points from all over the sweep."""
        rng = np.random.default_rng(0)
        axes = [np.linspace(span[0], span[-1], _SPREAD).astype(np.int64) for span in self.valid]
        return self.representable((axes[0], *map(rng.permutation, axes[1:])))

    def case(self, points: Patterns, length: int = 0, *, bulk: bool = False) -> Case:
        """A call of the kind that `compare` makes, which repeats the points up to its length."""
        units = self.units(points)[0]
        if self.overload.reduction(self._plain.options) != "none":
            return replace(self._plain.one_by_one(units), bulk=bulk)
        batch = self._plain.batch(max(length, len(units)))
        index = np.arange(math.prod(batch)) % len(units)
        return Case.of(units.take(index), self.scope.dtype, batch, modes=FIRST_ORDER, bulk=bulk)

    @cached_property
    def block_grader(self) -> BlockGrader:
        sweep_plan = self.sweep_plan
        return BlockGrader(
            self.scope.dtype, sweep_plan.swept, self.quantities, sweep_plan.dense, self._reference_holds()
        )

    def _reference_holds(self) -> bool:
        """Tests hold the built-in references to their definitions. A user's is tried here."""
        op = resolve_op(self.sweep_plan.job.op)
        if self.overload.stable is None or OPS.get(op.name) is op:
            return self.overload.stable is not None
        dtype, units = self.scope.dtype, self.units(self.spread())[0]
        truth = exact_truth(units, self.quantities, dtype)
        for quantity, (values, _) in (
            BlockScreen(dtype, self.sweep_plan.swept, self.quantities).reference(units).items()
        ):
            exact, sensitivity, _, open_radius = truth[quantity]
            if np.any(
                (np.abs(values - exact) > (dtype.eps * np.abs(exact) + sensitivity + dtype.tiny) / 64)
                & (open_radius == 0)
            ):
                return False
        return True

    @cached_property
    def behaviour(self) -> str:
        """A digest of where it is loaded from, and of what it returns on the spread."""
        if not self.quantities:
            return ""
        setup, _ = self.grader.adapter.snippet(self.case(tuple(each[:1] for each in self.spread())), VALUE)
        results = self.caller(*self.units(self.spread()))
        returned = (
            [results.why.name.encode()] if isinstance(results, Failure) else map(np.ndarray.tobytes, results.values())
        )
        return hashlib.sha256(b"".join([setup.encode(), *returned])).hexdigest()


_kept: dict[str, SweepContext] = {}


def context_of(sweep_plan: SweepPlan) -> SweepContext:
    """A process keeps the last one, with its compilations, for that sweep's next job."""
    if sweep_plan.token not in _kept:
        _kept.clear()
        _kept[sweep_plan.token] = SweepContext(sweep_plan)
    return _kept[sweep_plan.token]
