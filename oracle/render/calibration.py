"""A calibration on one screen."""

from collections.abc import Iterator

from rich.console import Group, RenderableType
from rich.text import Text

from oracle.render.console import grid, plain
from oracle.render.outcome import OUTCOMES
from oracle.report.calibration import Calibration, Call, Fit, Response
from oracle.report.wording import counted

#: Of each op and backend, this many kinds of failure are shown.
_FAILURES = 3
#: With more ops than this, each gets one line.
_DETAILED = 3


def render(calibration: Calibration, *, verbose: bool = False) -> Group:
    """The `calibration`'s table and failures. If `verbose`, with a line for every call."""
    fits = calibration.results
    detailed = verbose or len({fit.op for fit in fits}) <= _DETAILED
    silent = "accepted in silence" if detailed else "constraints\nnot enforced"
    table = grid("op", "backend", "valid\nran", "invalid\nraised", silent, right=(2, 3))
    for fit in fits:
        shares = (_share(fit, Response.RAN, valid=True), _share(fit, Response.RAISED, valid=False))
        accepted = ", ".join(fit.accepted) if detailed else f"{len(fit.accepted) or ''}"
        table.add_row(plain(fit.op), plain(fit.backend), *shares, plain(accepted, "yellow"))
    parts: list[RenderableType] = [line for fit in fits for line in _every_call(fit) if verbose]
    parts.append(table)
    if detailed:
        parts += [line for fit in fits for line in _left_out(fit)]
    parts += [line for fit in fits for line in _failures(fit)]
    return Group(*parts, Text(""), _closing(calibration, verbose))


def _share(fit: Fit, right: Response, *, valid: bool) -> Text:
    counts = fit.counts(valid=valid)
    made = counts.total() - counts[Response.UNCOVERED]
    failed = any(response.fails(fit.strict) for response in counts)
    return Text(f"{counts[right]}/{made}" if made else "-", "bold red" if failed else "")


def _line(call: Call) -> str:
    kind = "valid" if call.breaks is None else f"breaks {call.breaks}"
    return ": ".join(filter(None, [f"{kind} ({call.signature})", call.detail]))


def _every_call(fit: Fit) -> Iterator[Text]:
    for call in fit.calls:
        line = plain(f"{call.response:11} {fit.op} {fit.backend} {_line(call)}")
        # One line each, for grep.
        line.no_wrap, line.overflow = True, "ignore"
        yield line


def _left_out(fit: Fit) -> Iterator[Text]:
    by_reason: dict[str, list[str]] = {}
    for what, why in fit.uncovered.items():
        by_reason.setdefault("not offered" if why == f"takes no {what}" else why, []).append(what)
    texts = [f"{', '.join(whats)} ({why})" for why, whats in by_reason.items()]
    if skipped := [call for call in fit.calls if call.response is Response.UNCOVERED]:
        texts.append(f"{len(skipped)} valid calls ({skipped[0].detail})")
    if texts:
        yield plain(f"Not checked on {fit.backend}: {'; '.join(texts)}.", "dim")


def _failures(fit: Fit) -> Iterator[Text]:
    """Of each kind, the call that is shortest to read."""
    kinds: dict[object, list[Call]] = {}
    for call in fit.failures:
        kinds.setdefault((call.response, call.breaks, call.detail.partition(" ")[0]), []).append(call)
    for calls in list(kinds.values())[:_FAILURES]:
        call = min(calls, key=lambda each: len(each.signature))
        label = (f"\n{call.response.upper()}", "bold red")
        yield Text.assemble(label, plain(f" {fit.op} on {fit.backend}, {len(calls)} like this: ", "bold"))
        yield plain(f"  {_line(call)}")


def _closing(calibration: Calibration, verbose: bool) -> Text:
    word = (OUTCOMES[calibration.exit_code], "bold green" if calibration.passed else "bold red")
    count = f" {counted(len(calibration.failures), 'failing call')}." if calibration.failures else ""
    return Text.assemble(word, count, "" if verbose else " -v lists every call.")
