"""The words for how right a result is."""

from collections.abc import Iterable
from enum import StrEnum


class Verdict(StrEnum):
    """`lossy` is said of a whole result on a workload, and `uncovered` of what was not checked. The other four are also
    the grades of single points.
    """

    ACCURATE = "accurate"
    CONVENTION = "convention"
    IMPRECISE = "imprecise"
    LOSSY = "lossy"
    WRONG = "wrong"
    UNCOVERED = "uncovered"

    @property
    def rank(self) -> int:
        """The number that stands for this grade in arrays, or -1 if it is no grade."""
        return GRADES.index(self) if self in GRADES else -1

    @property
    def severity(self) -> int:
        """Higher for the verdict that decides a result. A few open points do not relabel accurate ones."""
        return _BY_SEVERITY.index(self)


GRADES = (Verdict.ACCURATE, Verdict.CONVENTION, Verdict.IMPRECISE, Verdict.WRONG)
ACCURATE, CONVENTION, IMPRECISE, WRONG = range(4)
_BY_SEVERITY = (
    Verdict.UNCOVERED,
    Verdict.CONVENTION,
    Verdict.ACCURATE,
    Verdict.IMPRECISE,
    Verdict.LOSSY,
    Verdict.WRONG,
)


def worst(verdicts: Iterable[Verdict]) -> Verdict:
    """The most severe of the `verdicts`, or `uncovered` if there are none."""
    return max(verdicts, key=lambda verdict: verdict.severity, default=Verdict.UNCOVERED)
