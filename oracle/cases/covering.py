"""A short list of rows in which every pair of levels occurs. A row holds one level of each factor, by its index."""

import itertools
import random
from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias

Row: TypeAlias = tuple[int, ...]
#: A factor and one of its levels.
Choice: TypeAlias = tuple[int, int]

#: A pair that this many random rows cannot complete is one that the constraints forbid.
_ATTEMPTS = 300


def pairwise(
    counts: Sequence[int], allowed: Callable[[Row], bool], rng: random.Random, had: Sequence[Row] = ()
) -> Iterator[Row]:
    """Greedy: each row starts from a missing pair, and takes the levels that cover the most other missing pairs."""
    choices = [[(factor, level) for level in range(count)] for factor, count in enumerate(counts)]
    missing = dict.fromkeys(pair for a, b in itertools.combinations(choices, 2) for pair in itertools.product(a, b))
    for pair in (pair for row in had for pair in itertools.combinations(enumerate(row), 2)):
        missing.pop(pair, None)
    while missing:
        start = next(iter(missing))
        others = (
            tuple(dict(start).get(factor, rng.randrange(count)) for factor, count in enumerate(counts))
            for _ in range(_ATTEMPTS)
        )
        row = next(filter(allowed, itertools.chain([_completed(start, choices, missing, rng)], others)), None)
        for pair in itertools.combinations(enumerate(row), 2) if row else [start]:
            missing.pop(pair, None)
        if row:
            yield row


def _completed(
    start: tuple[Choice, Choice],
    choices: Sequence[Sequence[Choice]],
    missing: dict[tuple[Choice, Choice], None],
    rng: random.Random,
) -> Row:
    taken = list(start)

    def gain(choice: Choice) -> float:
        # The random part only breaks ties.
        return sum((choice, each) in missing or (each, choice) in missing for each in taken) + rng.random()

    for factor, levels in enumerate(choices):
        if factor not in dict(start):
            taken.append(max(levels, key=gain))
    return tuple(level for _, level in sorted(taken))


def each_level(rows: Sequence[Row]) -> list[Row]:
    """A few of the rows that, between them, hold every level that the rows hold."""
    missing = {choice for row in rows for choice in enumerate(row)}
    kept = []
    while missing:
        kept.append(max(rows, key=lambda row: len(missing.intersection(enumerate(row)))))
        missing.difference_update(enumerate(kept[-1]))
    return kept
