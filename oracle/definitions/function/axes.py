"""The sizes that a function accepts, found by trying them."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from oracle.definitions.function.draws import Call, Sizes, resized
from oracle.definitions.function.guesses import Guess
from oracle.definitions.function.meaning import Meaning
from oracle.definitions.graph.graph import Graph
from oracle.errors import OracleError
from oracle.spec.op import Options, Shape

#: The sizes that are tried for a small call. Three classes show what two cannot, so the last axis starts there.
_SMALL = (2, 3, 4, 8)
#: Primitives that cost next to nothing.
_FREE = ("constant", "input", "reshape", "broadcast", "transpose")


@dataclass(frozen=True)
class Accepted:
    """What is known of a call that the function takes."""

    output: Shape
    #: How many numbers its steps compute, and how many products its matmuls add.
    work: int
    products: int


class Axes:
    """The axes of a function's tensors, by letter."""

    def __init__(self, meaning: Meaning, guesses: Sequence[Guess], example: Call, options: Options) -> None:
        self._meaning, self._guesses, self._example, self._options = meaning, guesses, example, options
        #: The sizes in the example.
        self.given = {letter: n for each in guesses for letter, n in zip(each.core, each.example.shape, strict=True)}
        self._tried: dict[tuple[int, ...], Accepted | OracleError] = {}

    def attempt(self, sizes: Sizes) -> Accepted | OracleError:
        """What the function makes of the `sizes`: the call's figures, or its refusal."""
        if (key := tuple(sizes[letter] for letter in self.given)) not in self._tried:
            try:
                graph, result = self._meaning.at(resized(self._guesses, self._example, sizes), self._options)
                self._tried[key] = _accepted(graph, result.shape)
            except OracleError as error:
                self._tried[key] = error
        return self._tried[key]

    def accepts(self, sizes: Sizes) -> bool:
        """Whether the function takes tensors of these `sizes`, and returns something."""
        found = self.attempt(sizes)
        return isinstance(found, Accepted) and 0 not in found.output

    def figures(self, sizes: Sizes) -> Accepted:
        """Those of a call of the `sizes`. Raises the refusal if there is one."""
        if isinstance(found := self.attempt(sizes), OracleError):
            raise found
        return found

    @cached_property
    def small(self) -> dict[str, int]:
        """The sizes of the calls that exact arithmetic judges."""
        sizes, last = dict(self.given), self._guesses[0].core[-1:]
        for letter in sorted(sizes, key=lambda letter: -sizes[letter]):
            candidates = [n for n in _SMALL if n < sizes[letter] and (n > 2 or letter != last)]
            # An axis of four coordinates may take three by an accident of broadcasting, but then not five.
            if not self._is_even_only(sizes, letter):
                sizes[letter] = next((n for n in candidates if self.accepts({**sizes, letter: n})), sizes[letter])
            elif sizes[letter] > 4 and self.accepts({**sizes, letter: 4}):
                sizes[letter] = 4
        return sizes

    def _is_even_only(self, sizes: Sizes, letter: str) -> bool:
        return not self.accepts({**sizes, letter: 5 if sizes[letter] < 5 else min(sizes[letter] - 1 | 1, 9)})

    @cached_property
    def free(self) -> list[str]:
        """The axes that take any size. One of size 1 in the example stays so, as it may be there to broadcast."""
        small = self.small
        return [
            letter
            for letter, size in self.given.items()
            if size > 1 and all(self.accepts({**small, letter: n}) for n in (2, 5 if small[letter] < 5 else 2))
        ]

    def grown(self, letters: Sequence[str], start: Mapping[str, int], work: int, elements: int) -> dict[str, int]:
        """The `start` with the `letters` doubled in turn, up to so much `work` and so many `elements`."""
        sizes, growing = dict(start), list(letters)
        while growing:
            letter = growing.pop(0)
            larger = {**sizes, letter: 2 * sizes[letter]}
            fits = sum(math.prod(each.shape(larger)) for each in self._guesses) <= elements
            if fits and self._estimate(larger) <= work:
                sizes = larger
                growing.append(letter)
        return sizes

    def _estimate(self, sizes: Sizes) -> float:
        """The work, on the assumption that it grows as a power of each size. Recording large calls would cost more."""
        work = float(base := self.figures(self.small).work)
        for letter in (letter for letter in self.free if sizes[letter] > self.small[letter]):
            low, high = (self.attempt({**self.small, letter: n}) for n in (5, 20))
            if not (isinstance(low, Accepted) and isinstance(high, Accepted)):
                return math.inf
            power = max(1, math.ceil(math.log(high.work / low.work, 4) - 0.1))
            work *= max(1, high.work / base * (sizes[letter] / 20) ** power)
        return work


def _accepted(graph: Graph, output: Shape) -> Accepted:
    steps = [node for node in graph.nodes if node.primitive not in _FREE]
    products = sum(node.size * node.operands[0].shape[-1] for node in steps if node.primitive == "matmul")
    return Accepted(output, max(1, sum(node.size for node in steps)), products)
