"""One recorded call of a function: its steps, and the decisions that Python took on their values."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np

from oracle.definitions.graph.node import Kind, Node
from oracle.definitions.graph.primitives import PRIMITIVES
from oracle.definitions.graph.source import Source
from oracle.errors import OracleError
from oracle.exact.tensors import Value
from oracle.spec.dtypes import Array

Values: TypeAlias = dict[Node, Value]


@dataclass(frozen=True, eq=False)
class Step:
    """One result of one of the framework's operations, which may stand for several primitives."""

    name: str
    source: Source | None
    operands: tuple[Node, ...]
    result: Node
    #: The dtype in which the framework holds the result.
    dtype: str
    #: What the framework computed, as float64, if that was asked for.
    observed: Array | None
    #: It lies inside a function that has a derivative of its own.
    custom: bool = False


@dataclass(frozen=True, eq=False)
class Guard:
    """Python read a tensor's value. The rest of the graph holds only where the tensor has that value."""

    node: Node
    #: None if the recording stopped here to ask for it.
    answer: Array | None


class Unanswered(Exception):
    """The recording cannot go on without the answer to its last guard."""


@dataclass
class Graph:
    """A recorder fills it in, and nothing changes it afterwards."""

    #: The answers to the first guards, in place of the values that the framework computes.
    answers: Sequence[Array] = ()
    #: If given, Python gets this for every real that it reads, which shows whether those matter.
    decoy: float | None = None
    #: Whether steps keep what the framework computed.
    observes: bool = False
    inputs: list[Node] = field(default_factory=list)
    steps: list[Step] = field(default_factory=list)
    guards: list[Guard] = field(default_factory=list)
    #: Some step is under torch's `no_grad`, which stops a gradient and lets a forward derivative through.
    has_no_grad: bool = False
    #: None if the function raised `error`, or waits for an answer.
    output: Node | None = None
    error: Exception | None = None

    def add_input(self, array: Array) -> Node:
        """A new input that is shaped like the `array`."""
        self.inputs.append(Node("input", (), array.shape, Kind.of(array.dtype)))
        return self.inputs[-1]

    def ask(self, node: Node, computed: Array | None = None) -> Array:
        """The value of the `node` for Python to go on with. `computed` is the framework's, if it has one."""
        if node.primitive == "constant":
            return np.asarray(node.parameters["value"])
        if self.decoy is not None and node.kind is Kind.REAL:
            return np.full(node.shape, self.decoy)
        answer = self.answers[len(self.guards)] if len(self.guards) < len(self.answers) else computed
        self.guards.append(Guard(node, answer))
        if answer is None:
            raise Unanswered
        return answer

    @cached_property
    def nodes(self) -> list[Node]:
        """Those that the output or a guard depends on, in order."""
        roots = [guard.node for guard in self.guards]
        return ancestors(roots if self.output is None else [*roots, self.output])

    def signature(self) -> list[Any]:
        """Equal for two graphs that compute their outputs alike."""
        nodes = [] if self.output is None else ancestors([self.output])
        return [
            (x.primitive, x.shape, x.parameters["value"].tobytes() if "value" in x.parameters else b"") for x in nodes
        ]


def ancestors(roots: Iterable[Node], known: Values | None = None) -> list[Node]:
    """The `roots` and all that they depend on, in order, without going past the `known` nodes."""
    found: set[Node] = set()
    waiting = list(roots)
    while waiting:
        if (node := waiting.pop()) not in found and node not in (known or ()):
            found.add(node)
            waiting += node.operands
    return sorted(found, key=lambda node: node.serial)


def descendants(roots: Iterable[Node], nodes: Iterable[Node]) -> set[Node]:
    """The `roots`, and those of the ordered `nodes` that depend on them."""
    found = set(roots)
    for node in nodes:
        if not found.isdisjoint(node.operands):
            found.add(node)
    return found


def compute(root: Node, values: Values) -> Value:
    """The value of the `root`. `values` holds those of the inputs, and gains those of the nodes on the way."""
    for node in ancestors([root], values):
        values[node] = apply(node, values)
    return values[root]


def apply(node: Node, values: Values) -> Value:
    """The value of the `node`, from the `values` of its operands."""
    if node.primitive == "unsupported":
        raise Unsupported(node.parameters["reason"])
    return PRIMITIVES[node.primitive](*(values[each] for each in node.operands), **node.parameters)


class Unsupported(OracleError):
    """The function does something that has no exact meaning here."""


def refusal(name: str, source: Source | None, why: str = "is not among the primitives") -> str:
    """The message for the operation `name` at the `source`, which cannot be evaluated for the reason `why`."""
    at = f" at {source.place}" if source else ""
    return f"{name}{at} {why}; define the function without it, or pass its result as an argument"
