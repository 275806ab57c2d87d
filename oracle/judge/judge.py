"""The one path that every check's cases take: fit to the limits, call, grade, tally, and halve what raises."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from oracle.cases.plan import FIRST_ORDER, Plan
from oracle.cases.scope import Scope
from oracle.expect.expectations import arrange
from oracle.expect.tolerance import extreme_numbers
from oracle.expect.verdict import Verdict
from oracle.judge.bisect import bisected
from oracle.judge.calls import call
from oracle.judge.graded import Graded, Symptom
from oracle.judge.grader import Grader
from oracle.judge.grouping import Locate, Spots
from oracle.judge.lossy import Measured, file_lossy
from oracle.judge.tally import Tally
from oracle.judge.witness import arguments, script, write_up
from oracle.report.causes import Cause
from oracle.report.results import Finding
from oracle.spec import guard
from oracle.spec.case import Case, Variant
from oracle.spec.domains import Classes
from oracle.spec.observation import Reading, Why
from oracle.spec.op import Shape
from oracle.spec.quantity import VALUE, Mode, Quantity, quantities_of

#: How many more calls a case that raises may take, to reach the points that do not.
_RETRIES = 64
Results = dict[Quantity, Graded]


class Judge:
    """Takes one implementation of one overload through the cases that it is given, in one dtype."""

    def __init__(self, grader: Grader, tally: Tally, modes: Sequence[Mode]) -> None:
        """The `grader`'s results in these `modes` go to the `tally`."""
        self.grader, self.tally = grader, tally
        #: After a crash, no further case is run.
        self.crashed = False
        self._measured: dict[Quantity, list[Measured]] = {}
        scope, overload = grader.scope, grader.scope.overload
        given = {*overload.required, *scope.free, *scope.always, *scope.pins}
        modes = modes if grader.adapter.differentiates else (Mode.VALUE,)
        self._every = quantities_of(overload, overload.tensors)
        #: The quantities that the implementation offers, as far as is known.
        self.offered = list(quantities_of(overload, given - set(scope.limits.frozen), modes))
        for quantity in self._every:
            tally.account(quantity.name)
            if quantity in self.offered or (
                quantity.along not in ("", quantity.arg) and quantity.along in scope.limits.frozen
            ):
                continue
            if quantity.mode not in modes:
                why = "only values are checked" if len(modes) == 1 else "only first derivatives are checked"
            else:
                why = "declared frozen" if quantity.arg in given else f"takes no {quantity.arg}"
            tally.leave_out(quantity.name, quantity.name, why)

    @property
    def scope(self) -> Scope:
        """What the implementation is asked about."""
        return self.grader.scope

    def open(self, case: Case | None = None) -> bool:
        """Learn what is offered from an ordinary call, or from the `case`. False if there is no point in going on."""
        case = self.scope.fit(case or Plan(self.scope).plain())
        if case is None:
            self.leave_out(self.scope.overload.label or "every case", "outside the declared limits")
            return False
        results = self.grader.examine(case, self.quantities(case))
        value = results[VALUE]
        if value.failure and value.failure.why is Why.REFUSED:
            self.leave_out("this dtype", value.failure.message)
            return False
        if value.numbers is None:
            self.tally.record(self.grader, value)
            self.leave_out("every other case", "an ordinary call fails")
            return False
        for quantity, graded in results.items():
            if quantity in self.offered and (why := _missing(graded)):
                self._give_up(graded, why)
        return True

    def _give_up(self, graded: Graded, why: str) -> None:
        """Stop asking for a derivative that an ordinary call lacks. That is a fault if it raised, or if it is owed."""
        quantity = graded.quantity
        if quantity.mode is Mode.GRAD and quantity.arg in self.scope.overload.trained and not graded.defects:
            # Every call would show it, so there is nothing to shrink.
            graded = replace(graded, numbers=None, defects={Cause.NO_GRADIENT: why})
            symptom, findings = Symptom(Verdict.WRONG, Cause.NO_GRADIENT), self.tally.account(quantity.name).findings
            findings.note(symptom, write_up(self.grader, graded, symptom), Spots.of(graded, np.arange(0)))
        elif graded.defects:
            self.tally.record(self.grader, graded)
        # Without an argument's gradient, its other derivatives mean nothing.
        for each in list(self.offered):
            if each == quantity or (quantity.mode is Mode.GRAD and quantity.arg in (each.arg, each.along)):
                self.offered.remove(each)
                self.tally.leave_out(each.name, _named(each), why)

    def learn_ignored_label(self) -> None:
        """Pin the ignored label if the implementation has no option for it, yet gives such rows no gradient.

        Its mean is then held to leaving those rows out. A one-hot encoding drops every label that is out of range,
        which is no such feature.
        """
        scope, overload = self.scope, self.scope.overload
        option, labels = overload.ignore_option, overload.labels
        if not option or option in (*scope.free, *scope.pins) or not (labels and isinstance(labels.domain, Classes)):
            return
        # On a GPU, a label out of range may poison the process, which only a worker survives.
        is_safe = guard.watch is not None or not self.grader.adapter.runs_on.startswith("cuda")
        case = scope.fit(Plan(scope).plain())
        if not (case and is_safe and overload.reduction(scope.options()) == "mean" and labels.name not in scope.pins):
            return
        ignored = overload.defaults[option]
        if self._drops(case, ignored) and not self._drops(case, case.units.sizes[labels.domain.of]):
            self.grader.scope = replace(scope, pins={**scope.pins, option: ignored})

    def _drops(self, case: Case, label: object) -> bool:
        """Whether the first unit of the `case` gets no gradient when it has the `label`, and the value stays finite."""
        labels, gradient = case.overload.labels, Quantity(Mode.GRAD, case.overload.main.name)
        assert labels is not None
        if gradient not in self.offered:
            return False
        marked = np.array(case.units.arrays[labels.name])
        marked[0] = label
        changed = replace(case.with_units(case.units.updated({labels.name: marked}), case.batch), modes=FIRST_ORDER)
        results = call(self.grader.adapter, changed, [VALUE, gradient]).results
        value, slopes = results.get(VALUE), results.get(gradient)
        if not (isinstance(value, Reading) and isinstance(slopes, Reading) and np.isfinite(value.values).all()):
            return False
        return slopes.values.shape == changed.shape(gradient) and not arrange(changed, gradient, slopes.values)[0].any()

    def leave_out(self, what: str, why: str) -> None:
        """Record for every quantity that `what` was not checked, and `why`."""
        for quantity in self._every:
            self.tally.leave_out(quantity.name, what, why)

    def quantities(self, case: Case) -> list[Quantity]:
        """Those of the `case` that the implementation offers."""
        if case.variant is Variant.DOUBLE_BACKWARD:
            return [x for x in case.quantities if x == VALUE or Quantity(Mode.HESS, x.arg, x.arg) in self.offered]
        return [quantity for quantity in case.quantities if quantity in self.offered]

    def check(self, case: Case, locate: Locate | None = None, quantities: Sequence[Quantity] = ()) -> Results:
        """Judge one call of the `case`, and return its results: those of the `quantities`, or else all that are
        offered.

        `locate` places a witness in a user's batch.
        """
        if self.crashed or not self.grader.adapter.supports(case):
            return {}
        if case.variant is Variant.ALL_GRADIENTS:
            # Asking for a gradient that is not offered would fail the whole backward pass.
            arguments = {each.arg for each in self.quantities(case) if each.mode is Mode.GRAD}
            if len(arguments) < 2:
                return {}
            case = replace(case, frozen=frozenset(case.tensors) - arguments)
        if limit := self.scope.excess(case):
            self.leave_out(f"cases outside {self.scope.limits.stored(limit)}", "a declared limit")
        fitted = self.scope.fit(case)
        if fitted is None or (not len(fitted.units) and len(case.units)):
            return {}
        results = self.grader.examine(fitted, quantities or self.quantities(fitted))
        for quantity, graded in results.items():
            if graded.failure and not graded.defects:
                what = f"some of {_named(quantity)}" if graded.failure.why is Why.ABSENT else _circumstance(fitted)
                self.tally.leave_out(quantity.name, what, graded.failure.message)
            if graded.varies:
                self._note_variation(graded)
            self.tally.record(self.grader, graded, locate if fitted is case else None)
        if any(each.failure and each.failure.why is Why.CRASHED for each in results.values()):
            self.crashed = True
            self.leave_out("the remaining cases", "not run after a crash")
        return results

    def _note_variation(self, graded: Graded) -> None:
        case, quantity, cause = graded.case, graded.quantity, Cause.UNREPEATABLE
        snippet = script(self.grader.adapter, case, quantity, cause, None)
        text = "two calls differ within the tolerance, as atomic sums do"
        finding = Finding(
            Verdict.CONVENTION, text, cause.value, (), arguments(case, quantity), None, "other bits", snippet
        )
        findings = self.tally.account(quantity.name).findings
        findings.note(Symptom(Verdict.CONVENTION, cause), finding, Spots.at(np.full(1, np.nan)))

    def check_each_point(self, case: Case) -> Iterator[Results]:
        """Judge the `case`, and yield its results. If it raises, those of its parts take their place."""
        results = self.check(case)
        if self._halves(case, results) and self._depends_on_values(case):
            yield from (each for _, each in bisected(case, results, self.check, self._halves, _RETRIES))
        else:
            yield results

    def _halves(self, case: Case, results: Results) -> list[Case]:
        value = results.get(VALUE)
        if not (value and value.failure) or self.crashed or len(case.units) < 2 or len(case.batch) != 1:
            return []
        if case.variant is not Variant.PLAIN or case.copies > 1 or not case.separable(VALUE):
            return []
        # Ordinary points are parted from the others first. Rejected points tend to be neighbours, so sorted halves soon
        # leave them behind.
        is_extreme = extreme_numbers(case.units, case.dtype, self.scope.ordinary_ranges) != 1
        if 0 < is_extreme.sum() < len(is_extreme):
            halves = [np.flatnonzero(~is_extreme), np.flatnonzero(is_extreme)]
        else:
            halves = np.array_split(np.argsort(np.abs(case.units.position), kind="stable"), 2)
        kept = {name: getattr(case, name) for name in ("modes", "bulk", "focus", "frozen")}
        return [Plan(self.scope).packed(case.units.take(half), **kept) for half in halves]

    def _depends_on_values(self, case: Case) -> bool:
        """Whether the same call goes through on ordinary numbers."""
        plan = Plan(self.scope)
        sampler = replace(plan.sampler("ordinary", width=case.units.width), options=case.options, present=case.settings)
        ordinary = self.scope.fit(plan.packed(sampler.units(2)))
        return ordinary is not None and isinstance(call(self.grader.adapter, ordinary, [VALUE]).results[VALUE], Reading)

    def weigh(self, results: Iterable[tuple[Results, Locate | None]], shape: Shape | None = None) -> None:
        """Measure the norms of one workload from the `results` of its calls, each with what places its witnesses.

        The workload's first tensor has the `shape`, if that is not the shape of its one call.
        """
        totals: dict[Quantity, Measured] = {}
        for part, locate in results:
            for quantity, graded in part.items():
                if graded.numbers is not None:
                    measured = Measured.of(self.grader, graded, locate)
                    if measured.excess > 1:
                        measured = Measured.of(self.grader, self.grader.confirmed(graded), locate)
                    totals[quantity] = totals[quantity] + measured if quantity in totals else measured
        for quantity, measured in totals.items():
            self.tally.account(quantity.name).workloads.append(measured.summary(shape))
            # Only a lossy workload is needed again, and its arrays are large.
            if measured.excess > 1:
                self._measured.setdefault(quantity, []).append(measured)

    def conclude(self) -> None:
        """Write up the quantities that were lossy on a workload."""
        for quantity, workloads in self._measured.items() if not self.crashed else ():
            file_lossy(self.grader, self.tally.account(quantity.name), workloads)
        self._measured.clear()


def _missing(graded: Graded) -> str | None:
    """Why an ordinary call has no such derivative, if it has none."""
    if graded.failure:
        return None if graded.failure.why is Why.CRASHED else graded.failure.message
    numbers, quantity = graded.numbers, graded.quantity
    # JAX gives zeros where torch gives no gradient.
    if numbers is None or quantity.mode is not Mode.GRAD or numbers.observed.any():
        return None
    is_main = quantity.arg == graded.case.overload.main.name and not graded.case.overload.backward
    is_due = np.any(np.abs(numbers.expected.exact) > numbers.expected.accurate_tolerance)
    return f"no gradient flows to {quantity.arg}" if is_due and not is_main else None


def _named(quantity: Quantity) -> str:
    is_mixed = quantity.along not in ("", quantity.arg)
    return f"the mixed derivative by {quantity.along} and {quantity.arg}" if is_mixed else quantity.name


def _circumstance(case: Case) -> str:
    if case.units.non_finite.any():
        return "NaN and infinite inputs"
    if case.variant is not Variant.PLAIN:
        return "mixed dtypes" if case.variant.mixed else case.variant.value
    return ", ".join(sorted(case.settings - {"reduction"})) or case.overload.label or "some cases"
