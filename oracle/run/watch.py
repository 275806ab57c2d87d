"""Run a check again whenever one of the user's files changes, in workers that stay warm."""

import time
from collections.abc import Callable, Collection, Iterable
from pathlib import Path

from oracle.adapters.modules import SOURCES_READ
from oracle.run.workers import Isolation, WarmIsolation

_POLL_SECONDS = 0.05


def watch(check: Callable[[Isolation], bool], named: Collection[Path], isolation: Isolation) -> None:
    """Call `check` now and after each change, until an interrupt.

    The files that are watched are the `named` ones, and those that they turn out to import. `check` gets an
    `isolation` whose workers outlive it, and returns whether it could be made.
    """
    warm = WarmIsolation(**vars(isolation))
    known = set(named)
    try:
        while True:
            # The stamps are taken first, so that a file which is saved during the check is not missed.
            before, modules, started = _stamps(known), _modules_beside(known), time.time_ns()
            made = check(warm)
            known |= warm.sources | SOURCES_READ
            new = _stamps(known - before.keys())
            if not any(stamp and stamp[0] >= started for stamp in new.values()):
                # An import that failed may be mended by a module which is not there yet.
                _wait_for_change(before | new, None if made else _modules_beside(new) | modules)
    finally:
        warm.close()


def _wait_for_change(stamps: dict[Path, tuple[int, ...]], modules: dict[Path, set[Path]] | None) -> None:
    """Return when a file no longer has its entry in `stamps`, or a folder no longer has its `modules`."""
    while (now := _stamps(stamps)) == stamps and (modules is None or modules == _modules_beside(stamps)):
        time.sleep(_POLL_SECONDS)
    # An editor may save a file in several steps.
    while now != stamps:
        time.sleep(_POLL_SECONDS)
        stamps, now = now, _stamps(stamps)


def _modules_beside(paths: Iterable[Path]) -> dict[Path, set[Path]]:
    return {folder: set(folder.glob("*.py")) for folder in {path.parent for path in paths}}


def _stamps(paths: Iterable[Path]) -> dict[Path, tuple[int, ...]]:
    return {path: _stamp(path) for path in paths}


def _stamp(path: Path) -> tuple[int, ...]:
    try:
        status = path.stat()
    except OSError:
        return ()
    return status.st_mtime_ns, status.st_ctime_ns, status.st_size, status.st_ino
