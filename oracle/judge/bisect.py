"""Halve a call that fails, to reach the points that go through."""

import heapq
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

P = TypeVar("P")
R = TypeVar("R")


def bisected(
    part: P, result: R, attempt: Callable[[P], R], halves: Callable[[P, R], Sequence[P]], calls: int
) -> Iterator[tuple[P, R]]:
    """The pieces that a `part` with this `result` ends up in, each with its own result.

    `attempt` makes a part's call. `halves` splits a part, or returns nothing if its result needs no splitting. At most
    so many further `calls` are made. A half whose other half went through is split first, as the faulty points end in
    it.
    """
    order = itertools.count()
    waiting: list[tuple[tuple[bool, int, int], P, R, Sequence[P]]] = []
    tried, depth = [(part, result)], 0
    while True:
        splits = [halves(*each) for each in tried]
        for each, split in zip(tried, splits, strict=True):
            if split:
                heapq.heappush(waiting, ((all(splits), depth, next(order)), *each, split))
            else:
                yield each
        if not waiting or calls < 2:
            break
        (_, depth, _), _, _, split = heapq.heappop(waiting)
        tried, depth, calls = [(half, attempt(half)) for half in split], depth + 1, calls - len(split)
    yield from ((part, result) for _, part, result, _ in waiting)
