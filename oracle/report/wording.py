"""A report's names and numbers in the user's words. No tensor is ever written out at length."""

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from oracle.report.causes import Cause
from oracle.report.ranges import Ranges
from oracle.report.ranking import mode_of
from oracle.report.results import Finding, Result
from oracle.spec.dtypes import STANDARD, DType
from oracle.spec.literals import brief, percent
from oracle.spec.quantity import Mode

MODE_WORDS = {
    Mode.VALUE: "value",
    Mode.GRAD: "gradient",
    Mode.JVP: "forward derivative",
    Mode.HESS: "second derivative",
}
#: The most characters of a tensor, and the most ranges of inputs, that are written out.
_LONGEST_TENSOR, _MOST_RANGES = 40, 3


def counted(count: int, noun: str, plural: str = "") -> str:
    """The `count` with its `noun`, as in "2 points". `plural` is for a noun that does not just add an s."""
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def listing(items: Iterable[str]) -> str:
    """The distinct `items` as "a, b and c"."""
    *first, last = list(dict.fromkeys(items)) or [""]
    return f"{', '.join(first)} and {last}" if first else last


def subject_of(result: Result) -> str:
    """What the `result` is of: a library, or the user's function by its own name."""
    kind, _, label = result.backend.partition(":")
    if kind != "impl":
        return result.backend
    name = result.function if result.function.replace(".", "_").isidentifier() else "your function"
    # Functions of one name are told apart by their numbers.
    return f"{name} #{label}" if label.isdigit() else label or name


def quantity_words(quantity: str) -> str:
    """The `quantity` of a report in words, as in "gradient of input". Other text is left as it is."""
    mode, _, argument = quantity.partition(":")
    if mode not in MODE_WORDS or not argument:
        return quantity
    return f"{MODE_WORDS[Mode(mode)]} {'of' if mode == Mode.GRAD else 'by'} {argument}"


def mode_words(quantities: Iterable[str]) -> str:
    """The kinds of the `quantities`, as in "value and gradient" or "derivatives"."""
    modes = set(map(mode_of, quantities))
    is_all = Mode.GRAD in modes and len(modes - {Mode.VALUE}) > 1
    return listing("derivatives" if is_all and mode.order else MODE_WORDS[mode] for mode in Mode if mode in modes)


def dtype_words(dtypes: Iterable[str]) -> str:
    """The `dtypes` by name, or "every dtype"."""
    distinct = list(dict.fromkeys(dtypes))
    return "every dtype" if set(distinct) == set(STANDARD) else listing(distinct)


def range_words(ranges: Ranges) -> str:
    """The `ranges` of inputs. Many are shown as one for each sign."""
    is_many = len(ranges) > _MOST_RANGES
    if is_many:
        signs = [list(group) for _, group in itertools.groupby(ranges, lambda ends: ends[0] < 0)]
        ranges = tuple((group[0][0], group[-1][1]) for group in signs)
    ends = [[brief(float(end) + 0.0) for end in pair] for pair in ranges]
    text = ", ".join(low if low == high else f"[{low}, {high}]" for low, high in ends)
    return f"some of {text}" if is_many else text


def tensor_words(value: Any, dtype: DType | None = None, digits: int = 4) -> str:
    """A `value` in the `dtype`, or else with so many `digits`. A long tensor is cut to its shape and first element."""
    if len(text := brief(value, dtype, digits)) <= _LONGEST_TENSOR or not isinstance(value, list | dict):
        return text
    if isinstance(value, dict):
        shape, elements = value["shape"], value.get("cycle") or value.get("runs") or value["fill"]
    else:
        shape, elements = np.shape(value), value
    return f"{'×'.join(map(str, shape))}[{brief(np.ravel(elements)[0].item(), dtype)},…]"


def witness_words(finding: Finding, dtype: DType, quantity: str) -> str:
    """The `finding`'s call in the `dtype`, with the observed and exact results of its `quantity`."""
    # The results themselves show that they are not reduced.
    shown = {name: value for name, value in finding.args.items() if (name, value) != ("reduction", "none")}
    arguments = " ".join(f"{name}={tensor_words(value, dtype)}" for name, value in shown.items())
    call = f"{dtype} {quantity_words(quantity)} at {arguments}"
    if (pair := _results(finding)) is None:
        return call
    observed, exact = (each.tolist() for each in pair)
    got, wanted = _told_apart(observed, exact)
    if max(len(got), len(wanted)) > _LONGEST_TENSOR or "…" in got:
        at = _worst_element(*pair)
        got, wanted = _told_apart([observed[at]], [exact[at]])
        got += f" in element {at}"
    return f"{call} is {got}, exact {wanted}"


def relative_error(finding: Finding) -> float:
    """The error of the `finding`'s witness as a share of its exact result. It is NaN where that means nothing."""
    if (pair := _results(finding)) is None:
        return math.nan
    observed, exact = (float(each[_worst_element(*pair)]) for each in pair)
    return abs(observed - exact) / abs(exact) if exact and math.isfinite(observed - exact) else math.nan


def error_words(finding: Finding, dtype: DType) -> str:
    """How far off the `finding`'s witness is: in percent, or else in ULPs of the `dtype`. It is "" if neither tells."""
    error = relative_error(finding)
    if not error > 0:
        return ""
    if error >= 10:
        return f"{brief(error, digits=2)} times off"
    return f"{percent(error)} off" if error >= 1e-4 else f"about {brief(error / dtype.eps, digits=2)} ULPs off"


def onset_of(finding: Finding) -> float | None:
    """The mildest size of input at which the `finding` was seen, if it is extreme or an overflow of one number."""
    if finding.extreme or finding.sign != Cause.OVERFLOW or not finding.ranges:
        return finding.onset
    least = min(abs(end) for ends in finding.ranges for end in ends)
    # The ranges are those of the first tensor, so they give the onset only if that is what overflows.
    first = next(iter(finding.args.values()))
    is_own = isinstance(first, list) and np.size(first) == 1 and 1 < least <= np.abs(first).item()
    return least if is_own else None


def onset_words(finding: Finding) -> str:
    """What the `finding` gives, and from where on, as in "NaN from |x| = 2e19"."""
    pair, onset = _results(finding), onset_of(finding)
    observed = float(pair[0][_worst_element(*pair)]) if pair else 0.0
    what = "NaN" if math.isnan(observed) else "inf" if math.isinf(observed) else str(finding.verdict)
    if not onset:
        return f"{what} on extreme inputs"
    size = brief(onset, digits=3 if 1 < onset < 1000 else 2)
    return f"{what} {'from' if onset > 1 else 'at and below'} |x| = {size}"


def _results(finding: Finding) -> tuple[np.ndarray, np.ndarray] | None:
    """The observed and the exact result, flat, if both are numbers."""
    if isinstance(finding.observed, str) or finding.exact is None or not np.size(finding.exact):
        return None
    return np.ravel(finding.observed).astype(float), np.ravel(finding.exact).astype(float)


@np.errstate(all="ignore")
def _worst_element(observed: np.ndarray, exact: np.ndarray) -> int:
    errors = np.where(observed == exact, 0, np.abs(observed - exact))
    return int(np.argmax(np.where(np.isnan(observed) & np.isnan(exact), 0, errors)))


def _told_apart(observed: Sequence[float], exact: Sequence[float]) -> list[str]:
    """Both results, with one digit more than it takes to see that they differ."""
    apart = {count for count in range(2, 17) if brief(exact, digits=count) != brief(observed, digits=count)}
    digits = min((count for count in apart if count - 1 in apart), default=4)
    return [brief(each[0] if len(each) == 1 else each, digits=digits) for each in (observed, exact)]
