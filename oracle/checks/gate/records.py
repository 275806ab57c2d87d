"""What a baseline remembers of each run. The fields are the file's keys."""

from decimal import ROUND_CEILING, ROUND_FLOOR, Context
from typing import Annotated, Any

import numpy as np
from msgspec import Meta, Struct

from oracle.checks.budget import FULL_SIZES
from oracle.checks.gate.evidence import FLOOR, Errors
from oracle.checks.gate.runs import Run, gaps, landmark_name
from oracle.checks.gate.witnesses import stored_result
from oracle.expect.tolerance import allowed_bias
from oracle.expect.verdict import Verdict
from oracle.report.ranges import Ranges
from oracle.report.results import Finding, Result
from oracle.report.wording import witness_words

#: This also refuses NaN, which compares as false with everything and so would accept any error.
Size = Annotated[float, Meta(ge=0)]


class _Stored(Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    pass


class Entry(_Stored, frozen=True):
    """An accepted finding."""

    quantity: str
    verdict: Verdict
    sign: str
    points: int
    excess: Size
    needs: tuple[str, ...] = ()
    ranges: Ranges = ()
    extreme: bool = False
    #: The witness, in one line for people.
    witness: str = ""
    #: A small witness's arguments and its flat result. The gate makes this call again.
    call: dict[str, Any] = {}
    result: tuple[float, ...] = ()
    #: The only field that people write.
    reason: str = ""


class Region(_Stored, frozen=True):
    """The accepted errors of one quantity in one region."""

    #: The largest finite error, in bounds.
    worst: Size = 0
    #: The summed scores of the results that are too small, and of those that are too large.
    low: Size = 0
    high: Size = 0
    #: How many results are NaN or infinite.
    non_finite: int = 0

    @classmethod
    def of(cls, errors: Errors) -> "Region":
        """The summary of the `errors`, rounded up."""
        sizes = errors.sizes[np.isfinite(errors.sizes)]
        low, high = (float(np.ceil(100 * scores(sizes[side]).sum()) / 100) for side in (sizes < 0, sizes > 0))
        worst = _rounded(np.abs(sizes).max(initial=0), 2, ROUND_CEILING)
        return cls(worst, low, high, len(errors.sizes) - len(sizes))


def scores(sizes: np.ndarray) -> np.ndarray:
    """How often each error would have to halve to reach `FLOOR`. On this scale no error drowns out the others."""
    return np.asarray(np.log2(np.abs(sizes) / FLOOR))


class Record(_Stored, frozen=True):
    """What is accepted of one run."""

    op: str
    subject: str
    dtype: str
    #: By quantity: its verdict, and how many points were checked.
    verdicts: dict[str, Verdict]
    points: dict[str, int] = {}
    settings: dict[str, Any] = {}
    #: These three are the digests of `Evidence`. Schema 1 has none.
    cases: str = ""
    machine: str = ""
    bits: str = ""
    #: What was left out, and of which of the checked quantities.
    unchecked: dict[str, tuple[str, ...]] = {}
    #: By quantity, how many calls of each kind gave no numbers.
    refused: dict[str, dict[str, int]] = {}
    #: By "QUANTITY at POINT", the results that are a convention. All other landmarks have the exact result.
    conventions: dict[str, float] = {}
    findings: tuple[Entry, ...] = ()
    #: By quantity and workload, as in `workload_excesses`.
    workloads: dict[str, dict[str, Size]] = {}
    #: By quantity and region.
    errors: dict[str, dict[str, Region]] = {}

    def checks(self, quantity: str) -> bool:
        """Whether the `quantity` was checked."""
        return self.verdicts.get(quantity, Verdict.UNCOVERED) is not Verdict.UNCOVERED

    def has_cases_of(self, run: Run) -> bool:
        """Whether the `run` drew the same cases. A budget scales them down by the clock, and so never twice alike."""
        is_scaled = FULL_SIZES in self.unchecked or FULL_SIZES in gaps(run.results)
        drawn_from = ("seed", "example", "domains")
        return not is_scaled and all(run.settings.get(name) == self.settings.get(name) for name in drawn_from)

    def entries(self, quantity: str) -> list[Entry]:
        """The accepted findings of the `quantity`."""
        return [each for each in self.findings if each.quantity == quantity]


def record_of(run: Run) -> Record:
    """The record that accepts the `run` as it is."""
    results = sorted(run.results, key=lambda result: result.quantity)
    entries = [entry_of(run, result, finding) for result, finding in run.findings]
    entries.sort(key=lambda each: (each.quantity, -each.verdict.severity, each.sign, each.needs, each.ranges))
    conventions = {landmark_name(x): x.observed for x in run.landmark_results if x.verdict is Verdict.CONVENTION}
    noted: dict[str, Any] = {}
    if (evidence := run.evidence) is not None:
        noted = {"cases": evidence.cases, "refused": evidence.refused}
        noted["errors"] = {
            quantity: {name: Region.of(errors) for name, errors in regions.items()}
            for quantity, regions in evidence.errors.items()
        }
        if evidence.errors:
            noted |= {"machine": evidence.machine, "bits": evidence.bits}
    return Record(
        *run.key,
        settings=dict(run.settings),
        verdicts={result.quantity: result.verdict for result in results},
        points={result.quantity: result.points for result in results if result.points},
        unchecked=dict(sorted(gaps(results).items())),
        conventions=dict(sorted(conventions.items())),
        findings=tuple(entries),
        workloads={result.quantity: found for result in results if (found := workload_excesses(result))},
        **noted,
    )


def entry_of(run: Run, result: Result, finding: Finding) -> Entry:
    """The entry that accepts the `finding`. It has few digits, so that another machine's update changes few lines."""
    stored = stored_result(run, result, finding)
    return Entry(
        result.quantity,
        finding.verdict,
        finding.sign,
        finding.points,
        _rounded(finding.excess, 2, ROUND_CEILING),
        finding.needs,
        tuple((_rounded(low, 3, ROUND_FLOOR), _rounded(high, 3, ROUND_CEILING)) for low, high in finding.ranges),
        finding.extreme,
        witness_words(finding, result.dtype, result.quantity).removeprefix(f"{result.dtype} "),
        dict(finding.args) if stored else {},
        stored,
    )


def workload_excesses(result: Result) -> dict[str, float]:
    """The `result`'s error or bias on each workload, as a multiple of what is allowed, where that is over `FLOOR`."""
    found: dict[str, float] = {}
    for each in result.workloads:
        name = f"{each.regime}, {'x'.join(map(str, each.shape))}, reduction {each.reduction}"
        excess = max(each.error / each.allowed, abs(each.bias) / allowed_bias(result.dtype), found.get(name, 0))
        if excess > FLOOR:
            found[name] = _rounded(excess, 3, ROUND_CEILING)
    return dict(sorted(found.items()))


def _rounded(value: float, digits: int, direction: str) -> float:
    return float(Context(prec=digits, rounding=direction).create_decimal(repr(float(value))))
