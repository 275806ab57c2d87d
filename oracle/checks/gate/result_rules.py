"""Hold a run's wrong numbers to the accepted ones: by region, and at the stored witnesses.

A result may move toward the exact one. It may not move away from it, or past it to the other side.
"""

from collections.abc import Collection, Iterator

import numpy as np

from oracle.checks.gate.changes import Change, ChangeKind
from oracle.checks.gate.evidence import FLOOR, Errors, Evidence, Replayed
from oracle.checks.gate.records import Entry, Record, Region, scores
from oracle.checks.gate.runs import Run
from oracle.checks.gate.witnesses import Witness, name_of, parsed
from oracle.expect.verdict import Verdict
from oracle.report.ranges import inside
from oracle.report.results import Finding, Result
from oracle.spec.literals import brief

#: An error that has grown by less than this share is the same error.
_MATERIAL = 1 / 8
#: The last bits of a result move its error by up to this many bounds.
_LAST_BITS = 1 / 4
#: Under other arithmetic, an error that comes of cancellation is drawn anew. Its score then has a standard deviation
#: of about 1, and sums of scores get this many deviations. A single error gets a factor of `_REDRAWN`.
_DEVIATIONS, _REDRAWN = 3, 4
#: An error of over this share of the exact result is more than a last bit that was magnified.
_GROSS = 1 / 4
#: Errors that are more two-sided than this are taken for random draws, and it takes `_FEW` inputs to compare those.
_NOISY, _FEW = 1 / 4, 32
#: Schema 1 wrote a witness's result to as few as three digits.
_THREE_DIGITS = 0.005


def stored_witnesses(record: Record) -> list[Witness]:
    """The calls that `result_changes` needs to have been made again for this `record`."""
    return [(entry.quantity, call) for entry, call, _ in _stored(record)]


def _stored(record: Record) -> Iterator[tuple[Entry, dict[str, object], tuple[float, ...]]]:
    for entry in record.findings:
        call, result = (entry.call, entry.result) if record.cases else parsed(entry.witness)
        # In schema 1, nothing says whether a plain call repeats a witness that needs a certain kind of call.
        if call and entry.verdict is Verdict.WRONG and (record.cases or entry.sign not in ("layout", "state")):
            yield entry, call, result


def result_changes(run: Run, record: Record, *, other_release: bool) -> Iterator[Change]:
    """At most one change for each quantity of the `run` whose wrong numbers are worse than the `record` accepts."""
    if (evidence := run.evidence) is None:
        return
    same_cases = evidence.cases == record.cases and not other_release
    tight = same_cases and _same_arithmetic(evidence, record, run.key.dtype)
    for result in run.results:
        objections = [*_at_witnesses(result.quantity, evidence, record, tight)]
        objections += _by_region(result.quantity, evidence, record, tight) if same_cases else []
        for detail, positions in objections:
            if finding := _blamed(result, positions):
                yield Change.about(run, ChangeKind.LARGER, result, finding, detail)
                break


def _same_arithmetic(evidence: Evidence, record: Record, dtype: str) -> bool:
    """Whether the results that are right have kept their last bits, so that the wrong ones should have too."""
    if not (evidence.bits and record.bits):
        return False
    if evidence.machine and evidence.machine == record.machine:
        # A fault at a few more points changes a few parts of the digest. Other arithmetic changes nearly all of them.
        return 2 * sum(a == b for a, b in zip(evidence.bits, record.bits, strict=False)) >= len(record.bits)
    # Rounding to 16 bits hides most of the differences between two machines.
    return evidence.bits == record.bits and dtype in ("float32", "float64")


def _blamed(result: Result, positions: np.ndarray) -> Finding | None:
    """The failing finding that holds some of the `positions`. Where `compare` would not fail, nor does the gate."""
    failing = [each for each in result.findings if each.fails and each.verdict is Verdict.WRONG]
    placed = (each for each in failing if inside(positions, each.ranges).any())
    anywhere = (each for each in failing if not each.ranges or np.isnan(positions).any())
    return next(placed, None) or next(anywhere, None)


def moved_witnesses(run: Run, record: Record) -> set[str]:
    """The quantities of the `run` that have another result than the `record` stores at one of its witnesses."""
    return {
        entry.quantity
        for entry, _, accepted, again in _replayed(run.evidence, record)
        if not np.isclose(again.observed, accepted, rtol=_THREE_DIGITS, atol=0, equal_nan=True).all()
    }


def _replayed(
    evidence: Evidence | None, record: Record
) -> Iterator[tuple[Entry, dict[str, object], np.ndarray, Replayed]]:
    for entry, call, result in _stored(record):
        again = evidence.replays.get(name_of(entry.quantity, call)) if evidence else None
        if again is not None and len(result) == len(again.observed):
            yield entry, call, np.array(result), again


def _at_witnesses(quantity: str, evidence: Evidence, record: Record, tight: bool) -> Iterator[tuple[str, np.ndarray]]:
    for entry, call, accepted, again in _replayed(evidence, record):
        worse = _worse(again, accepted, entry.excess, tight, 0 if record.cases else _THREE_DIGITS)
        if entry.quantity == quantity and worse.any():
            at = int(np.argmax(worse))
            now, was, exact = (brief(float(each[at]), digits=6) for each in (again.observed, accepted, again.exact))
            arguments = " ".join(f"{name}={brief(value)}" for name, value in call.items())
            yield f"at {arguments} it is now {now}, where {was} was accepted and {exact} is exact", np.full(1, np.nan)


@np.errstate(all="ignore")
def _worse(again: Replayed, accepted: np.ndarray, excess: float, tight: bool, rounding: float) -> np.ndarray:
    """Which elements are wrong, and do not lie between the exact result and the `accepted` one."""
    error = np.abs(accepted - again.exact)
    # An error that is drawn anew can be as large as any of its finding's, which was `excess` bounds.
    redrawn = np.maximum(_REDRAWN * error, 2 * excess * again.bound) - error
    growth = np.where(tight | (error > _GROSS * np.abs(again.exact)), _MATERIAL * error, redrawn)
    margin = again.bound + growth + rounding * np.abs(accepted)
    low, high = np.minimum(accepted, again.exact) - margin, np.maximum(accepted, again.exact) + margin
    between = (again.observed == accepted) | ((low <= again.observed) & (again.observed <= high))
    return np.asarray(again.wrong & ~np.where(np.isfinite(accepted), between, ~np.isfinite(again.observed)))


def _by_region(quantity: str, evidence: Evidence, record: Record, tight: bool) -> Iterator[tuple[str, np.ndarray]]:
    regions = record.errors.get(quantity, {})
    noisy = not tight and _two_sidedness(regions.values()) > _NOISY
    for name, errors in evidence.errors.get(quantity, {}).items():
        wrong = np.abs(errors.sizes) > 1
        # A few random draws say nothing of their distribution.
        few = noisy and len(np.unique(errors.positions, equal_nan=False)) < _FEW
        if wrong.any() and not few and (growth := _growth(errors, regions.get(name, Region()), tight)):
            yield f"{name}, {growth}", errors.positions[wrong]


def _two_sidedness(regions: Collection[Region]) -> float:
    """1 if the errors fall on both sides alike, as magnified roundings do; 0 if each region's are on one side."""
    return 2 * sum(min(each.low, each.high) for each in regions) / max(sum(x.low + x.high for x in regions), 1)


def _growth(errors: Errors, accepted: Region, tight: bool) -> str | None:
    """How the `errors` of one region exceed the `accepted` ones, if they do."""
    now, finite = Region.of(errors), np.isfinite(errors.sizes)
    if now.non_finite > accepted.non_finite + (0 if tight else _noise(errors.positions[~finite], 1)):
        return f"{now.non_finite:,} results are NaN or infinite, and {accepted.non_finite:,} were"
    if now.worst > _REDRAWN * max(accepted.worst, FLOOR):
        return f"the largest error is {now.worst:.2g} times the bound, and was at most {max(accepted.worst, FLOOR):.2g}"
    positions, sizes = errors.positions[finite], errors.sizes[finite]
    # A less accurate library function may double all the magnified roundings.
    drift = len(sizes) * _two_sidedness([accepted])
    if not tight and now.low + now.high > accepted.low + accepted.high + drift + _noise(positions, 1):
        return "the errors have grown"
    for word, side, was, total in (
        ("small", sizes < 0, accepted.low, now.low),
        ("large", sizes > 0, accepted.high, now.high),
    ):
        if tight:
            margin = np.log2(1 + _MATERIAL) + np.log2(1 + _LAST_BITS / np.abs(sizes[side])).sum()
        else:
            # An error that is drawn anew can change sides, and then takes its whole score along.
            deviations = np.maximum(scores(sizes[side]), 1)
            margin = drift * deviations.max(initial=1) / 2 + _noise(positions[side], deviations)
        if total > was + margin:
            return f"results are too {word} more often or by more than was accepted"
    return None


def _noise(positions: np.ndarray, deviation: np.ndarray | float) -> float:
    """How far a sum may stray if each term has this `deviation`. Terms at one input stray together."""
    _, place = np.unique(positions, return_inverse=True, equal_nan=False)
    together = np.bincount(place, np.broadcast_to(deviation, place.shape))
    return _DEVIATIONS * float(np.sqrt(np.sum(together**2)))
