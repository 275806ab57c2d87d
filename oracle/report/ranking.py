"""Rank findings by how much they matter, and group those that have one cause."""

import itertools
import math
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, TypeAlias

from oracle.expect.verdict import Verdict
from oracle.report.causes import MANY, SEEDED, Cause
from oracle.report.results import Finding, Result
from oracle.spec.case import Variant
from oracle.spec.dtypes import STANDARD, DType
from oracle.spec.quantity import Mode

Member: TypeAlias = tuple[Result, Finding]

#: The causes that say little more than that a number is off.
_VAGUE = (Cause.MISMATCH, Cause.SLIGHT, Cause.SATURATION)
#: The causes that spoil a share of ordinary points, and so the norm of a batch.
_SPREAD = (Cause.MISMATCH, Cause.COTANGENT, Cause.DENOMINATOR, Cause.ACCUMULATOR, Cause.LARGE_TENSOR)
#: Two witnesses are equally ordinary unless one is this many doublings further from 1.
_DOUBLINGS = 8
#: So many numbers of each tensor tell how ordinary it is.
_SAMPLE = 64
#: A witness that cannot be shrunk below this many elements needs a rarer input than any small one does.
_LARGE = 4096
#: Exceptions count as one cause if their messages start alike, since the rest often holds shapes.
_MESSAGE_START = 40


class Intent(IntEnum):
    """How likely it is that the implementation's author meant a finding to be so."""

    #: A wrong number that no author means. One under an unusual layout is silent, and so counts here.
    NONE = 0
    #: A wrong number in what the implementation may not be meant for, such as soft labels or second derivatives.
    OUT_OF_SCOPE = 1
    #: No wrong number, but a refusal or a side effect that a limit can declare.
    DECLARABLE = 2


def intent_of(finding: Finding) -> Intent:
    """How likely it is that the `finding` is meant."""
    if not finding.settled_by or finding.settled_by[0].startswith("--like"):
        return Intent.NONE
    if isinstance(finding.observed, str):
        return Intent.DECLARABLE
    return Intent.NONE if "--limit contiguous" in finding.settled_by else Intent.OUT_OF_SCOPE


def mode_of(quantity: str) -> Mode:
    """The mode of a `quantity` that is named as in a report."""
    return Mode(quantity.partition(":")[0])


@dataclass(frozen=True)
class FindingGroup:
    """The findings of one op and backend that have one cause, across dtypes and quantities."""

    #: The first one stands for the group.
    members: tuple[Member, ...]

    @property
    def result(self) -> Result:
        """That of the first member."""
        return self.members[0][0]

    @property
    def finding(self) -> Finding:
        """That of the first member."""
        return self.members[0][1]

    @property
    def dtypes(self) -> list[DType]:
        """Those in which it was seen, the narrowest first."""
        seen = {result.dtype for result, _ in self.members}
        return [dtype for dtype in dict.fromkeys([*STANDARD, *DType]) if dtype in seen]

    @property
    def quantities(self) -> list[str]:
        """Those in which it was seen."""
        return list(dict.fromkeys(result.quantity for result, _ in self.members))

    def led_by(self, dtype: DType) -> "FindingGroup":
        """The same group, with a witness in the `dtype` standing for it."""
        return FindingGroup(tuple(sorted(self.members, key=lambda member: member[0].dtype != dtype)))

    def is_within(self, other: "FindingGroup", granted: Collection[str] = ()) -> bool:
        """Whether it shows only in quantities and calls that the `other` group spoils too, given the `granted`
        needs.
        """
        ours, theirs = ((each.result.op, each.result.backend, each.finding.fails) for each in (self, other))
        spoilt = set(self.quantities) <= set(other.quantities) and set(other.finding.needs) <= {
            *self.finding.needs,
            *granted,
        }
        return ours == theirs and spoilt

    def is_half_precision_form_of(self, other: "FindingGroup") -> bool:
        """Whether it is the `other` group's wrong number, which needs more options to exceed a 16-bit tolerance."""
        is_half = [all(dtype.numpy.itemsize <= 2 for dtype in each.dtypes) for each in (self, other)]
        is_alike = self.finding.sign == other.finding.sign == Cause.MISMATCH
        return is_alike and is_half == [True, False] and self.is_within(other)

    def is_lossy_form_of(self, other: "FindingGroup") -> bool:
        """Whether it is the `other` group's wrong number, seen again on whole batches."""
        is_wrong = (
            other.finding.verdict is Verdict.WRONG and not other.finding.extreme and other.finding.sign in _SPREAD
        )
        is_alike = self.finding.verdict is Verdict.LOSSY and set(self.dtypes) <= set(other.dtypes)
        # Every batch has many elements and a cotangent of its own.
        return is_wrong and is_alike and self.is_within(other, granted={MANY, SEEDED})


def ranked(results: Iterable[Result]) -> list[Member]:
    """The findings of the `results`, each beside its result, with the one that matters most first."""
    members = ((result, finding) for result in results for finding in result.findings)
    return sorted(members, key=lambda member: (*_importance(member[1]), *_plainness(*member)))


def grouped(results: Iterable[Result]) -> list[FindingGroup]:
    """The findings of the `results` by cause, with the group that matters most first."""
    by_key: dict[object, list[Member]] = {}
    for result, finding in ranked(results):
        key = (result.op, result.backend, *_cause_key(finding))
        # A witness that needs an option must not stand for one that does without.
        first = by_key.get((key, False), [(result, finding)])[0][1]
        is_apart = finding.verdict is Verdict.WRONG and set(finding.needs) < set(first.needs)
        by_key.setdefault((key, is_apart), []).append((result, finding))
    groups: list[FindingGroup] = []
    for group in (FindingGroup(tuple(members)) for members in by_key.values()):
        is_same = [group.is_half_precision_form_of(each) or group.is_lossy_form_of(each) for each in groups]
        at = is_same.index(True) if any(is_same) else None
        if at is None:
            groups.append(group)
        else:
            groups[at] = FindingGroup(groups[at].members + group.members)
    return _varied_first(groups)


def _cause_key(finding: Finding) -> tuple[object, ...]:
    needs: tuple[str, ...] = ()
    if finding.sign in (Cause.MISMATCH, Cause.NON_FINITE):
        # Where the cause says nothing more, only the options tell one fault from another.
        needs = finding.needs
    elif finding.sign in _VAGUE:
        # Each overload has a formula of its own.
        needs = _overload_needs(finding)
    message = str(finding.observed)[:_MESSAGE_START] if finding.sign == Cause.EXCEPTION else ""
    return finding.verdict, finding.sign, finding.fails, finding.shared, finding.extreme, needs, message


def _varied_first(groups: list[FindingGroup]) -> list[FindingGroup]:
    """A vague group may be an earlier one seen again, so it goes last among its equals and crowds out no other."""

    def place(at: int) -> tuple[object, ...]:
        group, earlier = groups[at], (each for each in groups[:at] if each.finding.sign in _VAGUE)
        return *_importance(group.finding), group.finding.sign in _VAGUE and any(map(group.is_within, earlier))

    return [groups[at] for at in sorted(range(len(groups)), key=place)]


def _overload_needs(finding: Finding) -> tuple[str, ...]:
    """The needs that select an overload of the op, such as approximate=tanh."""
    return tuple(each for each in finding.needs if "=" in each and each not in set(Variant))


def _importance(finding: Finding) -> tuple[Any, ...]:
    """A sort key. What fails comes first, then ordinary inputs, then what nobody intends, then the worse verdict."""
    return not finding.fails, finding.extreme, intent_of(finding), -finding.verdict.severity


def _plainness(result: Result, finding: Finding) -> tuple[Any, ...]:
    """A sort key among equals. Small, plain calls come first, then low orders, large losses and ordinary numbers.

    float32 breaks a tie, as the dtype that people know best.
    """
    samples = (itertools.islice(_numbers(value), _SAMPLE) for value in finding.args.values())
    numbers = [finding.onset] if finding.onset else itertools.chain(*samples)
    doublings = max((abs(math.log2(abs(each))) for each in numbers if each and math.isfinite(each)), default=0)
    shapes = (value.get("shape", ()) for value in finding.args.values() if isinstance(value, dict))
    is_large = any(math.prod(shape) > _LARGE for shape in shapes)
    return (
        is_large and finding.verdict is Verdict.WRONG,
        len(finding.needs) - len(_overload_needs(finding)),
        list(Mode).index(mode_of(result.quantity)),
        -(finding.error or 0) / (finding.allowed or 1),
        doublings // _DOUBLINGS,
        result.dtype != DType.FLOAT32,
    )


def _numbers(value: Any) -> Iterator[float]:
    """The floats in nested lists, or in an array's compact form."""
    if isinstance(value, float):
        yield value
    elif isinstance(value, list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _numbers(item)
