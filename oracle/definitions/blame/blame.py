"""From a witness to the line at fault, what happens there, and a remedy."""

import contextlib
import linecache
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cache
from types import CodeType

import numpy as np

from oracle.adapters.adapter import FrameworkAdapter
from oracle.adapters.framework import Call
from oracle.cases.plan import Plan
from oracle.definitions.blame import suspects
from oracle.definitions.blame.replay import Replay
from oracle.definitions.blame.rewriting import Editor, Finder, Mend, functions_of
from oracle.definitions.blame.suspects import Suspect
from oracle.definitions.graph.source import Source, entries_noted
from oracle.errors import OracleError
from oracle.expect.expectations import arrange
from oracle.expect.verdict import CONVENTION, IMPRECISE, WRONG
from oracle.judge.calls import call
from oracle.judge.graded import Graded, Numbers
from oracle.judge.grader import Blame, Grader
from oracle.report.causes import Cause
from oracle.spec import guard
from oracle.spec.case import Case, Variant
from oracle.spec.dtypes import Array
from oracle.spec.observation import Adapter, Cost, Failure
from oracle.spec.quantity import VALUE, Mode

#: A larger witness is not replayed.
_LARGEST = 1 << 16
#: Two graphs are held against each other on a witness of up to this many numbers.
_LARGEST_COMPARED = 256
#: Their numbers count as the same within this share, which covers the constants that JAX has rounded to float32.
_ALIKE = 1e-6
#: A result that is off by this share of its size has another meaning.
_FAR = 2.0**-8
#: A larger witness is not run again for each line.
_LARGEST_WIDENED = 1 << 22
_GONE = "; with that, the finding is gone"


@dataclass(frozen=True)
class Blamer:
    """Names the line at fault in an implementation that is plain torch or JAX."""

    #: If the op is a function and the implementation is another: its name, and what makes its adapter.
    definition: tuple[str, Callable[[], Adapter | None]] | None = None
    #: Each search goes through the whole heap, so one check makes it only once for a function.
    find: Finder = field(default_factory=lambda: cache(functions_of))

    def __call__(self, witness: Graded, grader: Grader) -> Blame | None:
        """The blame for the `witness` that the `grader` judged, or None if there is nothing to say."""
        if witness.numbers is None or witness.defects or witness.case.piece:
            return None
        if witness.case.copies > 1 or witness.case.size > _LARGEST:
            return _narrow_line(witness, grader)
        theirs = self.definition and self.definition[1]()
        try:
            blame = _Inquiry(witness, grader, theirs, self.find).blame()
        # The replay runs faulty code on unusual numbers. Whatever that raises, the finding stands without its line.
        except Exception:
            blame = None
        if not (blame and blame.is_proven):
            blame = _narrow_line(witness, grader) or blame
        if self.definition and theirs:
            is_right = _is_sound(witness, grader, theirs)
            note = f"{self.definition[0]} is right here" if is_right else f"{self.definition[0]} is off here too"
            return replace(blame or Blame(""), note=note)
        return blame


def _narrow_line(witness: Graded, grader: Grader) -> Blame | None:
    """The line of torch code that rounds to 16 bits, if the `witness` is right once that line does not."""
    adapter = grader.adapter
    if not isinstance(adapter, FrameworkAdapter) or adapter.framework.package != "torch":
        return None
    # A cast makes a contiguous copy, which would cure a fault of the layout for the wrong reason.
    if witness.case.variant not in (Variant.PLAIN, Variant.TILED):
        return None
    # Forward mode makes tensors of zeros that have no memory, and torch crashes on some of those under a dispatch mode.
    if witness.quantity.mode not in (Mode.VALUE, Mode.GRAD):
        return None
    if witness.case.size > _LARGEST_WIDENED or adapter.cost is not Cost.NOTHING or not grader.affords(witness.case):
        return None
    from oracle.definitions.blame.widening import narrow_line

    found = narrow_line(lambda mode: _is_sound(witness, grader, _under(adapter, witness.case, lambda: mode)))
    if found is None:
        return None
    advice = f"this line rounds to {found[1]}; keep its tensors in float32{_GONE}"
    return Blame(str(found[0]), advice, is_proven=True)


def _under(adapter: FrameworkAdapter, case: Case, mode: Call) -> FrameworkAdapter:
    """An adapter that makes the `case`'s calls as the `adapter` does, in the context that `mode` makes."""
    other = FrameworkAdapter(adapter.framework, adapter.callee_for(case), adapter.offer)
    other.modes = [mode]
    return other


def _is_sound(witness: Graded, grader: Grader, adapter: Adapter) -> bool:
    """Whether the `adapter` is free of the `witness`'s fault on its case."""
    assert witness.numbers is not None
    case, quantity = replace(witness.case, unoptimized=False), witness.quantity
    results = grader.examine_with(adapter, case, [VALUE, quantity])
    graded = results.get(quantity)
    if graded is None or graded.numbers is None or any(each.defects or each.failure for each in results.values()):
        return False
    worst = witness.numbers.worst.max()
    if case.regime and worst < WRONG:
        return grader.norms(graded).error < grader.norms(witness).error / 2
    # What is left of a gross fault may be the roundings of a sound formula.
    return bool(graded.numbers.worst.max() <= (IMPRECISE if worst == WRONG else CONVENTION))


def _is_far_off(numbers: Numbers) -> bool:
    """Another fault of the same function may leave an ordinary call slightly wrong."""
    return bool(numbers.worst.max() == WRONG and numbers.error.max() > _FAR * np.abs(numbers.expected.exact).max())


class _Inquiry:
    def __init__(self, witness: Graded, grader: Grader, definition: Adapter | None, find: Finder) -> None:
        assert witness.numbers is not None
        self._find = find
        self._witness, self._numbers, self._grader, self._definition = witness, witness.numbers, grader, definition

    def blame(self) -> Blame | None:
        adapter = self._grader.adapter
        if self._witness.case.variant is not Variant.PLAIN or not (replay := self._replay(adapter, self._witness.case)):
            return None
        assert isinstance(adapter, FrameworkAdapter)
        is_own_meaning = self._witness.quantity.mode in (Mode.JVP, Mode.HESS) or self._is_right(
            replay.result(self._witness.quantity)
        )
        suspect = next(self._in_arithmetic(replay) if is_own_meaning else self._in_formula(replay), None)
        if suspect is None and (backward := self._custom_backward(replay, is_own_meaning)):
            return backward
        step = suspect.step if suspect else next(iter(replay.steps), None)
        if step is None or step.source is None:
            return None
        # A stabler form does not change what the code means.
        is_mendable = is_own_meaning or (suspect and suspect.cause not in (None, Cause.SATURATION))
        mend = self._mend(step.source, adapter, is_mendable=bool(is_mendable))
        if suspect is None:
            return Blame(_line(step.source, mend.line), mend.text + _GONE, is_proven=True) if mend else None
        usual = suspect.cause.remedy if suspect.cause else ""
        advice = mend.text + _GONE if mend else usual
        if mend and mend.line != step.source.span[0]:
            advice = f"in line {mend.line}, {advice}"
        return Blame(str(step.source), advice, suspect.account, suspect.cause, is_proven=bool(mend))

    def _replay(self, adapter: Adapter | None, case: Case) -> Replay | None:
        if not isinstance(adapter, FrameworkAdapter) or adapter.runs_on != "cpu":
            return None
        if adapter.framework.package not in ("torch", "jax"):
            return None
        try:
            replay = guard.protect("replay", lambda: Replay(adapter.callee_for(case), adapter.framework.package, case))
        except OracleError:
            # It is no plain function: it runs a raw kernel, or something else that has no exact meaning.
            return None
        if isinstance(replay, Failure) or not replay.steps or replay.graph.output is None:
            return None
        return replay if replay.graph.output.shape == case.shape(VALUE) else None

    def _is_right(self, result: Array) -> bool:
        """Whether the `result` is far nearer to the exact one than the implementation's is."""
        case, quantity = self._witness.case, self._witness.quantity
        numbers = Numbers.graded(arrange(case, quantity, result), self._numbers.expected, case.dtype)
        is_open = self._numbers.expected.open
        return bool(((numbers.error <= self._numbers.error.max() / 8) & np.isfinite(numbers.error) | is_open).all())

    def _in_arithmetic(self, replay: Replay) -> Iterator[Suspect]:
        """The code means the right thing, so floating point or autodiff is at fault."""
        quantity, error = self._witness.quantity, self._numbers.error.max()
        if not np.isfinite(self._numbers.observed).all():
            yield from suspects.not_finite(replay, quantity)
            return
        if quantity.mode in (Mode.VALUE, Mode.GRAD):
            yield from suspects.roundings(replay, quantity, error)
            yield from (each for each in suspects.not_finite(replay, quantity) if each.cause is Cause.OVERFLOW)
        if quantity.arg:
            yield from self._kinks(replay)

    def _kinks(self, replay: Replay) -> Iterator[Suspect]:
        # An error of a few roundings at a tie is not the tie's doing.
        if (
            self._numbers.worst.max() == WRONG
            or self._numbers.error.max() > np.abs(self._numbers.expected.exact).max() / 8
        ):
            cause = Cause.BAD_SLOPE if self._numbers.expected.open.any() else Cause.FALSE_KINK
            yield from (replace(each, cause=cause) for each in suspects.ties(replay, self._witness.quantity))

    def _in_formula(self, replay: Replay) -> Iterator[Suspect]:
        """Even on exact numbers the code gives another result, or sits on a tie that decides its slope."""
        quantity = self._witness.quantity
        if not np.isfinite(self._numbers.observed).all():
            yield from suspects.not_finite(replay, quantity)
        yield from suspects.additions(replay, quantity, self._is_right)
        is_same_value = self._witness.quantity != VALUE and self._same_value(replay)
        if is_same_value:
            yield from self._kinks(replay)
        elif self._definition:
            yield from self._departure(replay)

    def _departure(self, witnessed: Replay) -> Iterator[Suspect]:
        """A witness's plain numbers coincide by chance, so an ordinary call serves better if it shows the fault too."""
        scope = self._grader.scope
        for case in (scope.fit(Plan(scope).plain()), witnessed.case):
            if case is None or case.size > _LARGEST_COMPARED:
                continue
            ours, theirs = (self._replay(adapter, case) for adapter in (self._grader.adapter, self._definition))
            if ours and theirs and not np.allclose(ours.result(VALUE), theirs.result(VALUE), _ALIKE, 0):
                yield from suspects.departure(ours, theirs, _ALIKE)

    def _same_value(self, replay: Replay) -> bool:
        case = self._witness.case
        expected = self._grader.expectations(case)[VALUE]
        return bool(
            Numbers.graded(arrange(case, VALUE, replay.result(VALUE)), expected, case.dtype).worst.max() <= CONVENTION
        )

    def _custom_backward(self, replay: Replay, is_own_meaning: bool) -> Blame | None:
        witness, adapter = self._witness, self._grader.adapter
        if not (any(each.custom for each in replay.steps) and witness.quantity.arg and is_own_meaning):
            return None
        assert isinstance(adapter, FrameworkAdapter)
        entered: list[CodeType] = []
        call(_under(adapter, witness.case, lambda: entries_noted(entered)), witness.case, [witness.quantity])
        # The framework enters the user's code once for the forward pass, and last for the backward pass.
        last = entered[-1] if entered and entered[-1] is not entered[0] else None
        source = str(Source(last, len(last.co_code) - 2)) if last else ""
        return Blame(source, account="the forward pass is right, and its custom derivative departs from it")

    def _mend(self, source: Source, adapter: FrameworkAdapter, *, is_mendable: bool) -> Mend | None:
        if (self._witness.extremes != 1).any():
            return None

        plain = self._grader.scope.fit(Plan(self._grader.scope).plain())

        def is_gone() -> bool:
            """A rewrite that changes the meaning may be right on the witness, but not on an ordinary call too."""
            fresh = FrameworkAdapter(adapter.framework, adapter.callee, adapter.offer)
            if not _is_sound(self._witness, self._grader, fresh):
                return False
            results = self._grader.examine_with(fresh, plain, [VALUE, self._witness.quantity]) if plain else {}
            return all(each.numbers and not _is_far_off(each.numbers) for each in results.values())

        with contextlib.suppress(LookupError):
            editor = Editor(source, adapter.framework.package, self._find)
            if not is_mendable:
                return editor.other_default(is_gone)
            is_narrow = self._witness.case.dtype.numpy.itemsize <= 2
            return editor.mend(is_gone) or (editor.upcast(is_gone) if is_narrow else None)
        return None


def _line(source: Source, line: int) -> str:
    return f"{source.place.rpartition(':')[0]}:{line}: {linecache.getline(source.code.co_filename, line).strip()}"
