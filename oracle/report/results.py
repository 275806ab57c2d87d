"""The records that a run produces."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from oracle.display import Displayed
from oracle.expect.verdict import Verdict
from oracle.report.error_profile import ErrorProfile
from oracle.report.ranges import Ranges
from oracle.spec.dtypes import DType


@dataclass(frozen=True)
class Finding(Displayed):
    """One cause, with its smallest witness."""

    verdict: Verdict
    #: In plain words.
    cause: str
    #: The cause's stable name.
    sign: str
    #: The options, tensors and variant of calling that the witness cannot do without.
    needs: tuple[str, ...]
    #: The witness: the op's arguments, and the cotangent and direction where they are not ones.
    args: Mapping[str, Any]
    exact: Any
    #: Numbers, or words where there were none.
    observed: Any
    repro: str
    #: How many points have this cause.
    points: int = 1
    #: Where they lie, by the natural variable of the op's first tensor; and where the error is at least twice
    #: its bound, which no last-bit difference between machines can change.
    ranges: Ranges = ()
    clear_ranges: Ranges = ()
    clear_points: int = 0
    #: The largest error, as a multiple of its bound.
    excess: float = 0.0
    #: It needs an input that is not ordinary, and so fails only with --strict.
    extreme: bool = False
    #: Then: the size of the least extreme number at which it was seen.
    onset: float | None = None
    #: For a lossy finding: its workload's regime, the normwise error there, what the dtype allows, and the bias.
    regime: str = ""
    error: float | None = None
    allowed: float | None = None
    bias: float | None = None
    #: The step at fault as "file:line: code", where the code could be traced.
    source: str = ""
    #: What to change.
    remedy: str = ""
    #: The flags that would leave it out, if the implementation is meant to be so.
    settled_by: tuple[str, ...] = ()
    #: In a user's batch, the place of the unit at fault. It is empty for a fault of the call as a whole.
    index: tuple[int, ...] = ()
    #: The `--like` backend has it too.
    shared: bool = False
    fails: bool = False
    #: That of its result, so that it can be shown alone.
    quantity: str = field(default="", compare=False)


@dataclass(frozen=True)
class WorkloadError:
    """How far one whole result is from exact on one workload."""

    regime: str
    #: Of the first tensor.
    shape: tuple[int, ...]
    reduction: str
    #: The normwise error, and the largest that is not lossy.
    error: float
    allowed: float
    bias: float


@dataclass(frozen=True)
class Result:
    """The verdict on one quantity of one op, on one backend, in one dtype."""

    op: str
    backend: str
    dtype: DType
    quantity: str
    verdict: Verdict
    points: int = 0
    #: The largest error outside conventions.
    max_ulp: float = 0.0
    findings: tuple[Finding, ...] = ()
    #: The number of points of each grade.
    counts: Mapping[str, int] = field(default_factory=dict)
    #: Points whose exact result could not be found. They are never passed.
    unsettled: int = 0
    #: What was not checked, and why.
    uncovered: Mapping[str, str] = field(default_factory=dict)
    runs_on: str = "cpu"
    workloads: tuple[WorkloadError, ...] = ()
    #: The own name of the user's function, where the backend is one.
    function: str = ""
    #: For drawing. It is left out of the JSON.
    error_profile: ErrorProfile | None = field(default=None, compare=False, repr=False)

    @property
    def reason(self) -> str:
        """Why the verdict is `uncovered`."""
        return "; ".join(dict.fromkeys(self.uncovered.values())) if self.verdict is Verdict.UNCOVERED else ""


@dataclass(frozen=True)
class LandmarkResult:
    """One result at one of the op's landmarks, tails or non-finite inputs."""

    op: str
    backend: str
    dtype: DType
    quantity: str
    #: The point, as NAME=VALUE pairs.
    at: str
    exact: float
    observed: float
    verdict: Verdict
    #: Mathematics leaves the answer open here.
    open: bool
    #: Results within this of each other count as the same.
    tolerance: float

    def differs(self, observed: float) -> bool:
        both_nan = observed != observed and self.observed != self.observed
        return not (both_nan or observed == self.observed or abs(observed - self.observed) <= self.tolerance)
