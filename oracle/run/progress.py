"""A progress bar on standard error, for people only."""

import sys
import time
from collections.abc import Iterable, Iterator
from typing import TypeVar

T = TypeVar("T")
#: Where there is no terminal, as in a CI log, a line at most this often shows that a long run is alive.
_LINE_SECONDS = 30


def progress(items: Iterable[T], total: int, title: str, done: int = 0) -> Iterator[T]:
    if not sys.stderr.isatty():
        last = time.monotonic()
        for count, item in enumerate(items, done + 1):
            yield item
            if time.monotonic() - last > _LINE_SECONDS and count < total:
                last = time.monotonic()
                print(f"{title}: {count} of {total}", file=sys.stderr, flush=True)
        return
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    # No refresh thread: workers are forked while the bar is up.
    columns = (*Progress.get_default_columns()[:2], MofNCompleteColumn(), Progress.get_default_columns()[-1])
    console = Console(stderr=True)
    with Progress(*columns, console=console, transient=True, auto_refresh=False, redirect_stdout=False) as bar:
        task = bar.add_task(title, total=total, completed=done)
        bar.refresh()
        for item in items:
            yield item
            bar.update(task, advance=1, refresh=True)
