"""Turns timings into the rows of the benchmark's table, and judges them against the targets."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from gpu_work import AUTODIFF, COPY, FUSED, SEARCH, Timing, Work

HEADINGS = ("work", "contender", "ms", "of copy bandwidth", "fused call's speed-up", "target", "met", "note")


class Row(NamedTuple):
    work: str
    contender: str
    milliseconds: str
    bandwidth: str
    speed_up: str
    target: str
    met: str
    note: str


def _fastest(timings: Sequence[Timing], work: Work, contender: str) -> Timing:
    own = [timing for timing in timings if (timing.work, timing.contender) == (work.name, contender)]
    absent = Timing(work.name, contender, None, "its worker stopped first; see its log")
    return min(own, key=lambda timing: timing.seconds or float("inf"), default=absent)


def copy_bandwidth(timings: Sequence[Timing], works: Sequence[Work]) -> float | None:
    """Bytes read and written per second, by the faster of JAX and torch."""
    seconds = _fastest(timings, works[0], COPY).seconds
    return seconds and 2 * works[0].bytes_per_pass / seconds


def _met(measured: float | None, target: float | None) -> str:
    if target is None:
        return ""
    return "unknown" if measured is None else "yes" if measured >= target else "NO"


def rows(timings: Sequence[Timing], works: Sequence[Work]) -> Iterator[Row]:
    bandwidth = copy_bandwidth(timings, works)
    for work in works:
        ours = _fastest(timings, work, FUSED).seconds
        for contender, target in (
            (FUSED, work.bandwidth_target),
            (SEARCH, None),
            (AUTODIFF, None),
            *work.peers,
        ):
            timing = _fastest(timings, work, contender)
            seconds = timing.seconds
            share = seconds and bandwidth and work.passes * work.bytes_per_pass / seconds / bandwidth
            speed_up = seconds and ours and seconds / ours
            yield Row(
                work.name,
                contender,
                f"{1000 * seconds:.3f}" if seconds else "",
                f"{share:.0%}" if share else "",
                f"{speed_up:.2f}x" if speed_up else "",
                "" if target is None else f"{target:.0%}" if contender == FUSED else f"{target:g}x",
                _met(share if contender == FUSED else speed_up, target),
                timing.note,
            )


def markdown(headings: Sequence[str], body: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(headings, *body, strict=True)]
    lines = [headings, ["-" * width for width in widths], *body]
    return "\n".join("| " + " | ".join(map(str.ljust, line, widths)) + " |" for line in lines)
