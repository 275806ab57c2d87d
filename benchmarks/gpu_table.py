"""Turns timings into the benchmark's tables, and judges them against the targets."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from gpu_work import COPY, Timing, Work

TIME_HEADINGS = ("work", "contender", "ms", "of copy bandwidth", "note")
TARGET_HEADINGS = ("work", "ours", "against", "measured", "target", "met")


class TimeRow(NamedTuple):
    work: str
    contender: str
    milliseconds: str
    bandwidth: str
    note: str


class TargetRow(NamedTuple):
    work: str
    ours: str
    against: str
    measured: str
    target: str
    met: str


def _fastest(timings: Sequence[Timing], work: Work, contender: str) -> Timing:
    own = [timing for timing in timings if (timing.work, timing.contender) == (work.name, contender)]
    absent = Timing(work.name, contender, None, "its worker stopped first; see its log")
    return min(own, key=lambda timing: timing.seconds or float("inf"), default=absent)


def copy_bandwidth(timings: Sequence[Timing], works: Sequence[Work]) -> float | None:
    """Bytes read and written per second, by the faster of JAX and torch."""
    seconds = _fastest(timings, works[0], COPY).seconds
    return seconds and 2 * works[0].bytes_per_pass / seconds


def _floor_seconds(work: Work, bandwidth: float | None) -> float | None:
    """How long the work's fewest passes take at the speed of a copy."""
    return work.passes * work.bytes_per_pass / bandwidth if work.passes and bandwidth else None


def time_rows(timings: Sequence[Timing], works: Sequence[Work]) -> Iterator[TimeRow]:
    """Each contender's best time for each work."""
    bandwidth = copy_bandwidth(timings, works)
    for work in works:
        floor = _floor_seconds(work, bandwidth)
        for contender in work.contenders:
            timing = _fastest(timings, work, contender)
            seconds = timing.seconds
            share = f"{floor / seconds:.0%}" if floor and seconds else ""
            yield TimeRow(work.name, contender, f"{1000 * seconds:.3f}" if seconds else "", share, timing.note)


def target_rows(timings: Sequence[Timing], works: Sequence[Work]) -> Iterator[TargetRow]:
    """Each target, and whether it is met. That is unknown if either side has no time."""
    bandwidth = copy_bandwidth(timings, works)
    for work in works:
        for target in work.targets:
            ours = _fastest(timings, work, target.ours).seconds
            if target.against == COPY:
                theirs, show = _floor_seconds(work, bandwidth), "{:.1%}".format
            else:
                theirs, show = _fastest(timings, work, target.against).seconds, "{:.2f}x".format
            measured, met = "", "unknown"
            if ours and theirs:
                measured, met = show(theirs / ours), "yes" if theirs / ours >= target.speed_up else "NO"
            yield TargetRow(work.name, target.ours, target.against, measured, show(target.speed_up), met)


def markdown(headings: Sequence[str], body: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(headings, *body, strict=True)]
    lines = [headings, ["-" * width for width in widths], *body]
    return "\n".join("| " + " | ".join(map(str.ljust, line, widths)) + " |" for line in lines)
