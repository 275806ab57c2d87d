"""Where in a user's code a step was taken."""

import itertools
import linecache
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from types import CodeType, FrameType
from typing import Any

from oracle.adapters.measurement import FILENAME

#: The packages whose own code is never the place to name.
_FRAMEWORKS = ("oracle", "torch", "jax", "jaxlib", "numpy")


@dataclass(frozen=True)
class Source:
    """One instruction of a function."""

    code: CodeType
    offset: int
    #: If that function is made anew in each call of another, the code of the outermost such function.
    maker: CodeType | None = None

    @property
    def span(self) -> tuple[int, int, int, int]:
        """The first and last line of its expression, and the columns at which that starts and ends."""
        first, last, start, end = next(itertools.islice(self.code.co_positions(), self.offset // 2, None))
        line = first or self.code.co_firstlineno
        return line, last or line, start or 0, end or 0

    @property
    def expression(self) -> str:
        """Its text, or "" if that is not to be found on one line."""
        first, last, start, end = self.span
        # The columns count bytes.
        return linecache.getline(self.code.co_filename, first).encode()[start:end].decode() if first == last else ""

    @property
    def place(self) -> str:
        """FILE:LINE, from the current folder or else from where the file is imported."""
        path = Path(self.code.co_filename)
        if path.parent.name.startswith("ipykernel_"):
            return f"cell:{self.span[0]}"
        roots = (root for root in (Path.cwd(), *map(Path, filter(None, sys.path))) if path.is_relative_to(root))
        shortest = min((path.relative_to(root) for root in roots), key=lambda each: len(each.parts), default=path)
        nearby = path.is_relative_to(Path.cwd()) and "site-packages" not in path.parts
        return f"{(path.relative_to(Path.cwd()) if nearby else shortest).as_posix()}:{self.span[0]}"

    def __str__(self) -> str:
        linecache.checkcache(self.code.co_filename)
        text = linecache.getline(self.code.co_filename, self.span[0]).strip()
        return f"{self.place}: {text}" if text else self.place


def is_library(filename: str) -> bool:
    """Whether the file belongs to a framework, to this package or to Python."""
    modules = (sys.modules.get(name) for name in _FRAMEWORKS)
    folders = tuple(os.path.dirname(str(module.__file__)) + os.sep for module in modules if module)
    is_standard = filename.startswith(os.path.dirname(os.__file__)) and "-packages" not in filename
    return is_standard or filename.startswith(("<frozen", "<oracle", FILENAME, *folders))


def enter(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call the `function` that is being recorded. No frame outside this one is named as a source."""
    return function(*arguments)


def innermost(frames: Iterable[tuple[CodeType, int]]) -> Source | None:
    """The first of the `frames`, from the inside out, that is the user's own code."""
    inside = itertools.takewhile(lambda frame: frame[0] is not enter.__code__, frames)
    for code, offset in inside:
        if not is_library(code.co_filename):
            makers = [outer for outer, _ in inside if code in nested(outer)] if "<locals>" in code.co_qualname else []
            return Source(code, offset, makers[-1] if makers else None)
    return None


def in_measurement(frames: Iterable[tuple[CodeType, int]]) -> Source | None:
    """As `innermost`, for a call that an adapter is making."""
    return innermost(itertools.takewhile(lambda frame: frame[0].co_filename != FILENAME, frames))


@contextmanager
def entries_noted(entered: list[CodeType]) -> Iterator[None]:
    """In an adapter's call, add to `entered` each of the user's functions that no other one of theirs has called."""

    def note(frame: FrameType, event: str, _: Any) -> None:
        if event == "call" and not is_library(frame.f_code.co_filename):
            callers = list(stack(frame.f_back))
            is_measured = any(code.co_filename == FILENAME for code, _ in callers)
            entered.extend([frame.f_code] if is_measured and not in_measurement(callers) else [])

    before = sys.getprofile()
    sys.setprofile(note)
    try:
        yield
    finally:
        sys.setprofile(before)


def nested(code: CodeType) -> Iterator[CodeType]:
    """The code of all the functions and classes that the `code` defines."""
    for each in code.co_consts:
        if isinstance(each, CodeType):
            yield each
            yield from nested(each)


def stack(frame: FrameType | None = None) -> Iterator[tuple[CodeType, int]]:
    """The calls that are under way, from the `frame` or else from the caller, outwards."""
    frame = frame or sys._getframe(1)
    while frame:
        yield frame.f_code, frame.f_lasti
        frame = frame.f_back
