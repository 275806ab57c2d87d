"""A comparison in the terminal. By default it fills at most one screen, and -v shows everything."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from enum import Enum, auto
from typing import TypeAlias

from rich.console import Group, RenderableType
from rich.text import Text

from oracle.expect.verdict import Verdict, worst
from oracle.render import grids, outcome
from oracle.render.console import HEIGHT, STYLES, WIDTH, Verbatim, wrapped
from oracle.render.facts import Facts, Standing, facts_of
from oracle.report.ranking import mode_of
from oracle.report.report import Report
from oracle.report.wording import MODE_WORDS, counted, onset_words, subject_of

Lines: TypeAlias = list[Text]
_BLANK = Text("")
#: So many failing findings get a line each before any but the first is shown in full.
_MOST_LISTED = 6
#: So many faults get their witness and remedy even if that leaves no room for the table.
_MOST_BEFORE_TABLE = 2


class _Part(Enum):
    """The parts of the screen beside the findings, which go by their numbers."""

    CHECKED = auto()
    TABLE = auto()
    DISAGREEMENTS = auto()
    GAPS = auto()


def render(report: Report, *, verbose: bool = False) -> Group:
    """The `report` on one screen, or if `verbose`, with every table, finding and snippet."""
    facts = facts_of(report)
    first = headline(report.exit_code, report, facts)
    if verbose:
        return Group(*first, *_everything(report, facts), *closing(facts))
    last = closing(facts)
    # Two lines are kept for the blank one before the findings, and for the count of those that are not shown.
    parts = _fitted(_offers(report, facts), HEIGHT - len(first) - len(last) - 2)
    shown = [parts[at] for at in range(len(facts)) if parts.get(at)]
    checked, table, disagreements, gaps = (parts.get(part, []) for part in _Part)
    findings = [line for lines in shown for line in lines]
    hidden = [each for at, each in enumerate(facts) if not parts.get(at)]
    return Group(*first, *checked, *table, *disagreements, _BLANK, *findings, *gaps, more_line(hidden), *last)


def _fitted(offers: Iterable[tuple[_Part | int, Lines]], height: int) -> dict[_Part | int, Lines]:
    """Take each offer that fits the `height`, in place of any earlier one for the same part."""
    parts: dict[_Part | int, Lines] = {}
    for part, lines in offers:
        if sum(map(len, (parts | {part: lines}).values())) <= height:
            parts[part] = lines
    return parts


def _offers(report: Report, facts: Sequence[Facts]) -> Iterator[tuple[_Part | int, Lines]]:
    """Ever fuller forms of each part of the screen, in the order in which they deserve its room."""
    failing = [at for at, each in enumerate(facts) if each.fails]
    others = [at for at, each in enumerate(facts) if not (each.fails or each.is_slight)]
    listed, rest = failing[:_MOST_LISTED], failing[_MOST_LISTED:]
    is_single = len({result.op for result in report.results}) == 1

    def findings(numbers: Iterable[int], form: Callable[[Facts, Report], Lines]) -> Iterator[tuple[int, Lines]]:
        return ((at, form(facts[at], report)) for at in numbers)

    def table(rows: int) -> tuple[_Part, Lines]:
        lines = grids.landmark_table(report, rows) if is_single else _ops_by_verdict(report, rows)
        return _Part.TABLE, [_BLANK, *lines] if lines else []

    yield _Part.CHECKED, wrapped(outcome.checked_sentence(report, briefly=True), hanging=0, most=3)
    yield _Part.GAPS, _gaps(report, 1)
    yield from findings(listed[:1], _briefly)
    yield from findings(listed[1:], _one_line)
    yield from findings((at for at in listed[:_MOST_BEFORE_TABLE] if not facts[at].flags), _briefly)
    yield table(1 if is_single else 4)
    yield from findings((at for at in listed if not facts[at].flags), _briefly)
    yield from findings((at for at in others if facts[at].standing is Standing.EXTREME and is_single), _one_line)
    yield table(2 if is_single else 8)
    yield _Part.GAPS, _gaps(report, 2)
    yield from findings(listed, _briefly)
    # What was guessed from a function's example is part of this sentence, and the user has to confirm it.
    yield _Part.CHECKED, wrapped(outcome.checked_sentence(report, briefly=True), hanging=0, most=6)
    yield from findings(listed[:1], describe)
    yield from findings([*rest, *others[:_MOST_LISTED]], _one_line)
    yield table(4 if is_single else HEIGHT)
    yield from findings(listed, describe)
    yield _Part.DISAGREEMENTS, grids.disagreements(report, 0) if is_single else []
    yield from findings(others, _briefly)
    yield _Part.CHECKED, wrapped(outcome.checked_sentence(report), hanging=0, most=6)
    yield _Part.GAPS, _gaps(report, 4)
    yield _Part.DISAGREEMENTS, grids.disagreements(report, 2) if is_single else []
    yield from findings(others, describe)


def _everything(report: Report, facts: Sequence[Facts]) -> Iterator[RenderableType]:
    yield from wrapped(outcome.checked_sentence(report), hanging=0)
    for own in report.by_op().values():
        yield from (_BLANK, *grids.verdict_grids(own.results), grids.LEGEND)
        for lines in (grids.landmark_table(own), grids.disagreements(own)):
            yield from [_BLANK, *lines] if lines else []
        yield from (line for sentence in outcome.gap_sentences(own.results) for line in wrapped(sentence, "dim"))
    yield _BLANK
    for each in facts:
        yield from in_detail(each, report)


def headline(exit_code: int, report: Report, facts: Sequence[Facts]) -> Lines:
    """The answer: the outcome for the `exit_code`, what the `report` is of, and what its `facts` come to."""
    word = outcome.OUTCOMES[exit_code]
    problem = report.problem if exit_code == 2 else None
    answer = f"{problem}." if problem else f"{outcome.title(report)}: {outcome.findings_sentence(facts)}"
    lines = wrapped(f"{word} {answer}", most=3)
    lines[0].stylize("bold red" if exit_code else "bold green", 0, len(word))
    return lines


def closing(facts: Sequence[Facts]) -> Lines:
    """The flags that declare all of the `facts` that may be meant. They share a line wherever one can hold them."""
    words, flags = outcome.settling_line(facts)
    if len(line := " ".join([words, *flags])) <= WIDTH:
        return wrapped(line, "bold") if flags else []
    return [Text(words, "bold"), *wrapped(" ".join(flags), "bold", indent=2, most=4)]


def more_line(hidden: Sequence[Facts]) -> Text:
    """What -v adds, with a count of the `hidden` findings."""
    if not hidden:
        return Text("-v adds all tables, and a snippet for each finding.", "dim")
    failing = sum(each.fails for each in hidden)
    count = counted(len(hidden), "slight finding" if all(each.is_slight for each in hidden) else "more finding")
    return Text(f"-v adds {count}{f' ({failing:,} failing)' if failing else ''}, all tables and the snippets.", "dim")


def _heading(facts: Facts, report: Report, text: str, most: int | None) -> Lines:
    """The `text` after the verdict, which is in capitals if it fails, and the names that tell findings apart."""
    verdict = facts.finding.verdict
    label = verdict.upper() if facts.fails else "extreme" if facts.standing is Standing.EXTREME else verdict
    names = [facts.group.result.op] if len({each.op for each in report.results}) > 1 else []
    names += [facts.subject] if len({each.backend for each in report.results}) > 1 else []
    shared = f"({facts.why})" if facts.standing is Standing.SHARED else ""
    lines = wrapped(f"{' '.join(filter(None, [label, ' on '.join(names), shared]))}: {text}", most=most)
    lines[0].stylize(STYLES[verdict], 0, len(label))
    return lines


def _one_line(facts: Facts, report: Report) -> Lines:
    result = facts.group.result
    where = f"{result.dtype} {MODE_WORDS[mode_of(result.quantity)]}"
    if facts.finding.extreme:
        return _heading(facts, report, f"{onset_words(facts.finding)}, in the {where}", 1)
    if facts.size:
        return _heading(facts, report, f"the {where} is {facts.size.partition(', where ')[0]}", 1)
    is_numeric = not isinstance(facts.finding.observed, str)
    return _heading(facts, report, f"{facts.title}, in the {where}" if is_numeric else facts.title, 1)


def _briefly(facts: Facts, report: Report) -> Lines:
    return describe(facts, report, briefly=True)


def describe(facts: Facts, report: Report, *, briefly: bool = False) -> Lines:
    """One finding of the `report` in a few lines: its cause, witness, source line and remedy.

    Unless `briefly`, the cause is explained, and a line says how widespread it is.
    """
    if facts.standing is Standing.EXTREME:
        return _one_line(facts, report)
    lines = _heading(facts, report, facts.size or facts.title if briefly else facts.cause, 3)
    lines += wrapped(facts.witness, indent=2, hanging=4, most=3)
    lines += [] if briefly else wrapped(facts.extent, "dim", indent=2, hanging=4, most=2)
    lines += wrapped(facts.finding.source, indent=2, hanging=4, most=2)
    if facts.remedy and (facts.fails or not briefly):
        lines += wrapped(f"try: {facts.remedy}", indent=2, hanging=4, most=3)
    return lines


def in_detail(facts: Facts, report: Report) -> Iterator[RenderableType]:
    """One finding of the `report` with all its facts and its snippet."""
    yield from _heading(facts, report, facts.cause, None)
    for text in (facts.witness, *(f"{label}: {text}" for label, text in facts.details())):
        yield from wrapped(text, indent=2, hanging=4)
    yield Verbatim(facts.finding.repro)


def _gaps(report: Report, most: int) -> Lines:
    """What was left out, in the `most` lines, and what was scaled down. Reasons are dropped if it does not all fit."""
    in_full = wrapped(" ".join(outcome.gap_sentences(report.results)), "dim")
    scaled = wrapped(outcome.scaled_sentence(report.results), "dim", most=min(most, 2))
    if len(in_full) <= most and all(line.cell_len <= WIDTH for line in in_full):
        return in_full
    is_several, parts = len({each.backend for each in report.results}) > 1, []
    for subject, own in outcome.gaps(report.results):
        names = ", ".join(dict.fromkeys(name for names in own.values() for name in names))
        parts.append(f"{names} on {subject}" if is_several else names)
    return [*scaled, *wrapped(f"Not checked: {'; '.join(parts)}.", "dim", most=most)]


def _ops_by_verdict(report: Report, most: int) -> Lines:
    """For each backend, how many ops have each verdict, and those that are wrong or lossy in the `most` lines."""
    verdicts: dict[str, dict[str, list[Verdict]]] = {}
    for result in (each for each in report.results if each.points or each.findings):
        own = verdicts.setdefault(subject_of(result), {}).setdefault(result.op, [Verdict.ACCURATE])
        own += [each.verdict for each in result.findings if not each.extreme]
    lines: Lines = []
    for subject, ops in verdicts.items():
        worst_of = {op: worst(own) for op, own in ops.items()}
        kinds = sorted(set(worst_of.values()), key=lambda verdict: -verdict.severity)
        named = {kind: [op for op in ops if worst_of[op] is kind] for kind in kinds}
        counts = ", ".join(f"{len(names)} {kind}" for kind, names in named.items())
        faulty = [f"{x.capitalize()}: {', '.join(named[x])}." for x in (Verdict.WRONG, Verdict.LOSSY) if x in named]
        lines += wrapped(" ".join([f"{subject} on ordinary inputs: {counts}.", *faulty]), most=most)
    return lines
