"""An implementation, made ready to be swept."""

import hashlib
import math
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property

import numpy as np

from oracle import guard
from oracle.case import Case
from oracle.cases.plan import FIRST_ORDER, Plan
from oracle.dtypes import Array
from oracle.errors import OracleError
from oracle.exact.truth import exact_truth
from oracle.judge.ledger import Ledger
from oracle.judge.trial import Trial
from oracle.observation import Failure
from oracle.ops import OPS
from oracle.probe import VALUE, Kind, Probe, probes_of
from oracle.request import resolve_op
from oracle.results import Result
from oracle.runner import NotOffered, examiner_of
from oracle.sweeping.calls import Caller, caller_of, lean
from oracle.sweeping.grading import Grader
from oracle.sweeping.ordinals import Ordinals, overlap
from oracle.sweeping.screen import Screen
from oracle.sweeping.sources import Sources
from oracle.sweeping.survey import Block, Points, Survey, size
from oracle.units import COTANGENT, Units, divisor
from oracle.verdict import Verdict

#: The points of a spread: enough to meet every other binade of float32.
_SPREAD = 256
#: More calls than getting ready can take.
_FIRST_CALL = 1 << 20


class Bench:
    def __init__(self, survey: Survey) -> None:
        job, form = survey.job, survey.form
        self.sources = Sources()
        self.survey, self.form, self.ordinals, self.ledger = survey, form, Ordinals(job.dtype), Ledger()
        self.template = Result(job.op_name, job.backend_name, job.dtype, "", Verdict.UNCOVERED)
        kinds = (Kind.VALUE,) if job.values_only else FIRST_ORDER
        #: What the report speaks of, and the part of it that the implementation offers.
        self.wanted, self.probes = probes_of(form, survey.swept, FIRST_ORDER), list[Probe]()
        try:
            self.examiner = examiner_of(job, form)
        except NotOffered as reason:
            for probe in self.wanted:
                self.ledger.leave_out(probe.quantity, job.op_name, str(reason))
            return
        self.scope = self.examiner.scope
        self.template = replace(self.template, runs_on=self.examiner.adapter.runs_on)
        self.trial = Trial(self.examiner, self.ledger, kinds)
        if not self.trial.open():
            return
        if not size(self.valid):
            raise OracleError("the range is outside the function's declared limits; widen one of them")
        gaps = {result.quantity: result.uncovered for result in self.ledger.results(self.template, strict=False)}
        self.probes = [probe for probe in self.wanted if probe.quantity not in gaps[probe.quantity]]
        self._plain = Caller(
            lean(self.examiner.adapter, job.backend == "torch"),
            self.scope,
            self.probes,
            Plan(self.scope).drawer("").options,
        )
        self._check_reduction()
        self.caller = caller_of(self._plain, *self.units(self.spread()), size(self.valid))
        if self.caller.manner:
            self.template = replace(self.template, runs_on=f"{self.template.runs_on}, {self.caller.manner}")

    @cached_property
    def _pinned(self) -> Units:
        """One unreduced unit. Its cotangent, and any weight that has to be passed, is 1."""
        units = Plan(self.scope).drawer("").units(1)
        arrays = {name: x if name in self.scope.pins else np.ones(1, x.dtype) for name, x in units.tensors.items()}
        return Units(self.form, {**arrays, COTANGENT: np.ones(1)}, {**units.options, **self.scope.reduced("none")})

    def _check_reduction(self) -> None:
        if np.any(divisor(self.form, self._pinned.tensors, self._plain.options, (1,)) != 1):
            raise OracleError("the mean of one element is not its loss here; sweep it unreduced, or without weights")

    @cached_property
    def _limits(self) -> list[range]:
        declared = self.scope.limits.range
        return [
            self.ordinals.between(*declared[x]) if x in declared else self.ordinals.every for x in self.survey.swept
        ]

    def within_limits(self, block: Block) -> Block:
        return tuple(map(overlap, block, self._limits))

    @cached_property
    def valid(self) -> Block:
        return self.within_limits(self.survey.valid())

    def representable(self, points: Points) -> Points:
        """As in `compare`, without the points whose natural variable overflows the dtype."""
        origin, dtype = self.form.main.less, self.scope.dtype
        if origin is None:
            return points
        if len(points) == 1:
            ends = self.units((points[0][[0, -1]],))[0].position
            if not (np.abs(ends) > dtype.max).any():
                return points
        units = self.units(points)[0]
        keep = ~(np.abs(units.position) > dtype.max) | np.isinf(units.position)
        return tuple(each[keep] for each in points)

    def units(self, points: Points) -> tuple[Units, Mapping[str, Array]]:
        """And the swept tensors in the dtype."""
        bits = {name: self.ordinals.typed(each) for name, each in zip(self.survey.swept, points, strict=True)}
        arrays = {key: np.broadcast_to(x, len(points[0])) for key, x in self._pinned.arrays.items()}
        return replace(self._pinned, arrays=arrays | {name: x.astype(float) for name, x in bits.items()}), bits

    def spread(self) -> Points:
        """A few finite points from all over the sweep."""
        rng = np.random.default_rng(0)
        axes = [np.linspace(span[0], span[-1], _SPREAD).astype(np.int64) for span in self.valid]
        return self.representable((axes[0], *map(rng.permutation, axes[1:])))

    def case(self, points: Points, length: int = 0, *, bulk: bool = False) -> Case:
        """A call of the kind that `compare` makes, which repeats the points up to its length."""
        units = self.units(points)[0]
        if self.form.reduction(self._plain.options) != "none":
            return replace(self._plain.one_by_one(units), bulk=bulk)
        batch = self._plain.batch(max(length, len(units)))
        index = np.arange(math.prod(batch)) % len(units)
        return Case.of(units.take(index), self.scope.dtype, batch, kinds=FIRST_ORDER, bulk=bulk)

    @cached_property
    def grader(self) -> Grader:
        survey = self.survey
        return Grader(self.scope.dtype, survey.swept, self.probes, survey.dense, self._reference_holds())

    def _reference_holds(self) -> bool:
        """Tests hold the built-in references to their definitions. A user's is tried here."""
        op = resolve_op(self.survey.job.op)
        if self.form.stable is None or OPS.get(op.name) is op:
            return self.form.stable is not None
        dtype, units = self.scope.dtype, self.units(self.spread())[0]
        truth = exact_truth(units, self.probes, dtype)
        for probe, (values, _) in Screen(dtype, self.survey.swept, self.probes).reference(units).items():
            exact, slack, _, reach = truth[probe]
            if np.any((np.abs(values - exact) > (dtype.eps * np.abs(exact) + slack + dtype.tiny) / 64) & (reach == 0)):
                return False
        return True

    @cached_property
    def behaviour(self) -> str:
        """A digest of where it is loaded from, and of what it returns on the spread."""
        if not self.probes:
            return ""
        setup, _ = self.examiner.adapter.snippet(self.case(tuple(each[:1] for each in self.spread())), VALUE)
        results = self.caller(*self.units(self.spread()))
        returned = (
            [results.why.name.encode()] if isinstance(results, Failure) else map(np.ndarray.tobytes, results.values())
        )
        return hashlib.sha256(b"".join([setup.encode(), *returned])).hexdigest()


_kept: dict[str, Bench] = {}


def bench_of(survey: Survey) -> Bench:
    """A process keeps the last one, with its compilations, for the survey's next job."""
    if survey.token not in _kept:
        _kept.clear()
        _kept[survey.token] = Bench(survey)
    if guard.watch:
        # Crashes are known by the number of their call, which must not depend on whether the bench was at hand.
        guard.watch.calls = _FIRST_CALL
    return _kept[survey.token]
