"""Wall time and peak memory of whole processes, and the rows that the benchmarks print."""

import contextlib
import os
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import psutil


@dataclass(frozen=True)
class Cost:
    seconds: float
    #: The most bytes that the process and its workers held together.
    peak: int


def _held(process: psutil.Process) -> int:
    with contextlib.suppress(psutil.Error):
        return sum(each.memory_info().rss for each in [process, *process.children(recursive=True)])
    return 0


def python(*arguments: object, cache: str | Path = "off", folder: str | Path | None = None) -> Cost:
    """Exit status 1 is a finding. Any other but 0 is an error."""
    command, environment = [sys.executable, *map(str, arguments)], {**os.environ, "LOSS_ORACLE_CACHE": str(cache)}
    # An installed package has its bytecode.
    environment.pop("PYTHONDONTWRITEBYTECODE", None)
    started, peak = time.perf_counter(), 0
    process = psutil.Popen(command, cwd=folder, env=environment, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    while True:
        peak = max(peak, _held(process))
        with contextlib.suppress(psutil.TimeoutExpired):
            status = process.wait(0.1)
            break
    if status not in ((0, 1) if "oracle" in command else (0,)):
        raise SystemExit(f"{' '.join(command)[:200]} exited with {status}")
    return Cost(time.perf_counter() - started, peak)


def seconds(work: Callable[[], object], repeats: int = 1) -> float:
    """The best of some runs."""
    times = []
    for _ in range(repeats):
        started = time.perf_counter()
        work()
        times.append(time.perf_counter() - started)
    return min(times)


def header(*names: str) -> None:
    row(*names)
    row(*["---"] * len(names))


def row(*cells: object) -> None:
    print(f"| {' | '.join(map(str, cells))} |", flush=True)
