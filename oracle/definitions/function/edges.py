"""The edges inside a graph, and inputs that land on them.

Every comparison, `abs`, maximum, division, root and logarithm has an edge, where its *margin* is 0.
"""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from oracle.cases import values
from oracle.definitions.function.draws import Call
from oracle.definitions.function.guesses import Guess
from oracle.definitions.function.meaning import Meaning, in_float64
from oracle.definitions.graph.graph import Graph, compute, descendants
from oracle.definitions.graph.node import Kind, Node
from oracle.definitions.graph.primitives import floats
from oracle.spec.dtypes import Array, DType

_COMPARISONS = ("lt", "le", "eq", "ne", "maximum", "minimum")
#: The operand that is 0 at a pole.
_POLES = {"div": 1, "log": 0, "sqrt": 0, "pow": 0, "lgamma": 0}
#: So many edges are solved for, by moving so many elements of each tensor.
_MOST_EDGES, _MOST_ELEMENTS = 48, 4
#: The sizes at which a margin is looked at for a change of sign.
_GRID = (
    0,
    2.0**-20,
    2.0**-10,
    2.0**-5,
    *np.arange(1, 9) / 8,
    1.25,
    1.5,
    2,
    2.5,
    3,
    4,
    6,
    8,
    16,
    32,
    128,
    1024,
    2.0**15,
)
#: Each round of the search cuts an interval into this many parts.
_PARTS = 32
#: A constant under this size that is added to a divisor only guards its pole.
_GUARD = 1e-2


@dataclass(frozen=True)
class Edge:
    """The place where `margin` is 0."""

    margin: Node
    is_pole: bool


@dataclass(frozen=True)
class Root:
    """A value of one element of one tensor that puts the call on an edge, as nearly as the dtype can."""

    name: str
    element: int
    value: float
    is_pole: bool


def edges_of(graph: Graph) -> list[Edge]:
    """The edges of the `graph` that its real inputs can move."""
    moving, found = descendants((node for node in graph.inputs if node.kind is Kind.REAL), graph.nodes), []
    for node in graph.nodes:
        if node not in moving or not node.operands or node.operands[0].kind is not Kind.REAL:
            continue
        if node.primitive in _COMPARISONS:
            found.append(Edge(node.operands[0] - node.operands[1], False))
        elif node.primitive == "abs":
            found.append(Edge(node.operands[0], False))
        elif node.primitive == "log1p":
            found.append(Edge(node.operands[0] + 1, True))
        elif node.primitive in _POLES and (operand := node.operands[_POLES[node.primitive]]) in moving:
            found.append(Edge(_unguarded(operand), True))
    return found[:_MOST_EDGES]


def _unguarded(operand: Node) -> Node:
    """In x + eps the author expects x = 0, and never x = -eps."""
    for term, other in (operand.operands, operand.operands[::-1]) if operand.primitive == "add" else ():
        if other.primitive == "constant" and np.abs(other.parameters["value"]).max() < _GUARD:
            return term
    return operand


class Edges:
    """The edges of one `graph` of a `meaning`, for calls in the `dtype`."""

    def __init__(self, meaning: Meaning, graph: Graph, dtype: DType) -> None:
        self._meaning, self._graph, self._dtype, self._edges = meaning, graph, dtype, edges_of(graph)

    def margins(self, points: Mapping[str, Array], count: int) -> list[Array]:
        """For each edge, its (elements, points) margins at `count` `points`, whose arrays may be shared by all."""
        with in_float64(count, self._dtype):
            known = self._meaning.inputs(self._graph, points)
            found = [floats(compute(edge.margin, known)) for edge in self._edges]
        return [np.broadcast_to(each.reshape(-1, each.shape[-1]), (each[..., 0].size, count)) for each in found]

    def touched(self, calls: Sequence[Call]) -> list[tuple[bool, ...]]:
        """For each of the `calls`, which edges it lies on."""
        margins = self.margins({name: np.stack([call[name] for call in calls]) for name in calls[0]}, len(calls))
        return [tuple(bool((each[:, at] == 0).any()) for each in margins) for at in range(len(calls))]

    def roots(self, guesses: Sequence[Guess], call: Call) -> list[Root]:
        """For each edge that one element of the `call` can reach, up to two values that reach it."""
        if not self._edges:
            return []
        moves = [
            (guess.name, element, value)
            for guess in guesses
            if guess.interval and guess.normalized is None
            for element in range(min(call[guess.name].size, _MOST_ELEMENTS))
            for value in np.sort(values.within(guess.interval, self._dtype, [*_GRID, *np.negative(_GRID[1:])]))
        ]
        if not moves:
            return []
        is_same_line = np.array([a[:2] == b[:2] for a, b in itertools.pairwise(moves)])
        brackets = []
        for number, margins in enumerate(self._moved(call, moves)):
            signs = np.sign(margins)
            # A margin that stays 0 over a stretch, as that of two equal branches does, counts only at its ends.
            crossed = (signs[:, :-1] != signs[:, 1:]) & np.isfinite(signs[:, :-1] + signs[:, 1:]) & is_same_line
            starts, rows = np.nonzero(crossed.T)
            chosen = [
                (row, at)
                for at, row in zip(starts, rows, strict=True)
                if (moves[at][:2], row) == (moves[starts[0]][:2], rows[0])
            ]
            brackets += [(number, int(row), *moves[at], moves[at + 1][2]) for row, at in chosen[:4]]
        return list(dict.fromkeys(self._narrowed(call, brackets))) if brackets else []

    def _narrowed(self, call: Call, brackets: Sequence[tuple[int, int, str, int, float, float]]) -> list[Root]:
        """Each bracket holds an edge, the row of its margin, the tensor and element that move, and their two ends."""
        ends = np.array([bracket[-2:] for bracket in brackets])
        while True:
            grids = self._dtype.round(np.linspace(ends[:, 0], ends[:, 1], _PARTS + 1, axis=1))
            moves = [
                (name, element, x)
                for (_, _, name, element, *_), grid in zip(brackets, grids, strict=True)
                for x in grid
            ]
            margins = self._moved(call, moves)
            lines = np.array(
                [margins[edge][row].reshape(grids.shape)[at] for at, (edge, row, *_) in enumerate(brackets)]
            )
            after = np.maximum((np.sign(lines) != np.sign(lines[:, :1])).argmax(axis=1), 1)
            pair = np.stack([after - 1, after], axis=1)
            before, ends, nearest = ends, np.take_along_axis(grids, pair, 1), np.take_along_axis(lines, pair, 1)
            # Near 0 the numbers are dense without end, and 0 itself is on the grid.
            if ((ends == before).all(axis=1) | (np.abs(ends).max(axis=1) < 2.0**-32)).all():
                break
        found = []
        for (edge, _, name, element, *_), pair, margin in zip(brackets, ends, np.abs(nearest), strict=True):
            is_pole = self._edges[edge].is_pole
            if not (is_pole and margin.min()):
                found.append(Root(name, element, float(pair[np.argmin(margin)]) + 0.0, is_pole))
        return found

    def _moved(self, call: Call, moves: Sequence[tuple[str, int, float]]) -> list[Array]:
        points = {name: np.repeat(x[None], len(moves) if x.dtype.kind == "f" else 1, 0) for name, x in call.items()}
        for at, (name, element, value) in enumerate(moves):
            points[name][at : at + 1].flat[element] = value
        return self.margins(points, len(moves))
