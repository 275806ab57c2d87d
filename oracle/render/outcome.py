"""What every view says of a whole run: how it came out, what was checked, and what was not."""

from collections.abc import Iterator, Sequence

from oracle.checks.budget import FULL_SIZES
from oracle.render.facts import FIRST_ORDER, Facts, Standing, merged_flags
from oracle.report.ranking import mode_of
from oracle.report.report import Report
from oracle.report.results import Result
from oracle.report.wording import counted, dtype_words, listing, mode_words, quantity_words, subject_of
from oracle.spec.case import Regime
from oracle.spec.literals import brief
from oracle.spec.quantity import Mode

#: By exit code.
OUTCOMES = ("PASSED", "FAILED", "NOT CHECKED")
_NOT_OFFERED = "not offered"
#: More ops or functions than this are counted, and not named.
_MOST_NAMED = 3


def title(report: Report) -> str:
    """What the `report` is about, as in "fused_loss (cross_entropy)"."""
    checked = [each for each in report.results if each.points or each.findings] or report.results
    subjects, ops = (list(dict.fromkeys(names)) for names in (map(subject_of, checked), (x.op for x in checked)))
    who = listing(subjects) if len(subjects) <= _MOST_NAMED else counted(len(subjects), "implementation")
    what = ", ".join(ops) if len(ops) <= _MOST_NAMED else counted(len(ops), "op")
    return who if who == what or not ops else f"{who} ({what})"


def findings_sentence(facts: Sequence[Facts]) -> str:
    """What the `facts` of all of a run's findings come to."""
    if failing := [each for each in facts if each.fails]:
        quantities = [quantity for each in failing for quantity in each.group.quantities]
        if {mode_of(each) for each in quantities} == {Mode.HESS}:
            return "only second derivatives fail."
        meant = sum(bool(each.flags) for each in failing)
        if meant == len(failing):
            return f"{counted(meant, 'finding')} that may be meant."
        faults = [each.group.result.quantity for each in failing if not each.flags]
        rest = f"and {counted(meant, 'finding')} that may be meant" if meant else f"in the {mode_words(faults)}"
        return f"{counted(len(faults), 'fault')}, {rest}."
    kinds = [_kind(each) for each in facts]
    counts = [f"{kinds.count(kind)} {kind}" for kind in dict.fromkeys(kinds)]
    return f"nothing fails; {', '.join(counts)}." if counts else "no findings."


def _kind(facts: Facts) -> str:
    return facts.finding.verdict if facts.standing is Standing.TOLERATED else facts.standing


def settling_line(facts: Sequence[Facts]) -> tuple[str, tuple[str, ...]]:
    """The words and the flags that declare all of the failing `facts` that their author may mean."""
    flags = merged_flags(flag for each in facts for flag in each.flags)
    return "If you need no second derivatives:" if flags == (FIRST_ORDER,) else "If it is meant so:", flags


def checked_sentence(report: Report, *, briefly: bool = False) -> str:
    """What the `report` covers: its points, workloads, dtypes, devices, settings and, unless `briefly`, quantities."""
    if not (results := [each for each in report.results if each.points]):
        return "No result was a number that could be checked."
    values = [each for each in results if each.quantity == Mode.VALUE]
    amounts = [counted(sum(each.points for each in values), "point")]
    if regimes := [workload.regime for each in values for workload in each.workloads]:
        is_given = set(regimes) == {Regime.GIVEN}
        amounts.append("your batch" if is_given else counted(len(regimes), "training batch", "training batches"))
    order = max(mode_of(each.quantity).order for each in results)
    what = ("only values on ", "values and gradients on ", "values, gradients and second derivatives on ")[order]
    dtypes, devices = dtype_words(each.dtype for each in results), listing(each.runs_on for each in results)
    what, where = "" if briefly and order else what, "" if briefly and devices == "cpu" else f" on {devices}"
    return f"Checked {what}{listing(amounts)} in {dtypes}{where}{_settings(report)}{_definition(report)}."


def _definition(report: Report) -> str:
    """If the op is a function: its name, and what was taken from its example."""
    if not (given := report.environment.get("definition")):
        return ""
    tensors = "; ".join(f"{name} {text}" for name, text in given["tensors"].items())
    return f", against the exact meaning of {given['name']}. From the example: {tensors}"


def _settings(report: Report) -> str:
    given = report.environment
    parts = [f"{name}={brief(value)}" for name, value in (given.get("set") or {}).items()]
    parts += [f"{name} only in {brief(list(ends))}" for name, ends in (given.get("range") or {}).items()]
    parts += [f"--like {given['like']}"] if given.get("like") else []
    parts += [f"--{name}" for name in ("strict", "huge") if given.get(name)]
    return f", with {listing(parts)}" if parts else ""


def scaled_sentence(results: Sequence[Result]) -> str:
    """How the cases of the first of the `results` that were scaled down were cut, or "" if none were."""
    reason = next((each.uncovered[FULL_SIZES] for each in results if FULL_SIZES in each.uncovered), "")
    return reason and f"Scaled down, as {reason}."


def gaps(results: Sequence[Result]) -> Iterator[tuple[str, dict[str, list[str]]]]:
    """For each backend of the `results`, its name, and by reason what it left out or scaled down.

    Options that a backend does not have come last, since they surprise nobody.
    """
    found: dict[str, dict[str, dict[str, None]]] = {}
    for result in results:
        for what, why in result.uncovered.items():
            is_absent = why == f"takes no {what.rpartition(':')[2]}" or why.startswith(f"{result.backend} has no ")
            if is_absent and what == result.quantity:
                # The argument itself is listed, which covers its derivatives.
                continue
            name = str(result.dtype) if what == "this dtype" else quantity_words(what)
            found.setdefault(subject_of(result), {}).setdefault(_NOT_OFFERED if is_absent else why, {})[name] = None
    for subject, reasons in found.items():
        ordered = sorted(reasons, key=lambda why: why == _NOT_OFFERED or why.startswith("held at "))
        yield subject, {why: list(reasons[why]) for why in ordered}


def gap_sentences(results: Sequence[Result]) -> list[str]:
    """The `gaps` of the `results` in full, in a sentence for each backend."""
    sentences = []
    for subject, own in gaps(results):
        parts = (f"{', '.join(names)} ({why})" for why, names in own.items())
        sentences.append(f"Not checked on {subject}: {'; '.join(parts)}.")
    return sentences
