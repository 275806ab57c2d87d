"""An implementation's own steps on a witness: what the framework computed, beside what they mean."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from functools import cached_property, partial

import numpy as np

from oracle.adapters.callee import Callee
from oracle.adapters.loading import running
from oracle.definitions.graph.graph import Graph, Step, Values, apply, compute, descendants
from oracle.definitions.graph.node import Kind, Node
from oracle.definitions.graph.primitives import floats, number
from oracle.definitions.graph.recorded import Recorded
from oracle.exact.arithmetic import Doubles, balls
from oracle.exact.marks import INFINITE
from oracle.exact.number import Real, gradient
from oracle.exact.state import PassState, current
from oracle.exact.tensors import Value
from oracle.spec.case import Case
from oracle.spec.dtypes import Array
from oracle.spec.quantity import VALUE, Quantity

#: A witness of up to this many numbers is replayed with so many bits. A larger one is replayed in float64.
_EXACT_SIZE, _BITS = 64, 1280
#: From the values so far, to the value that takes a node's place.
Override = Callable[[Values], Value]


class Replay:
    """The graph of a `callee` of the `framework` on the tensors of one `case`."""

    def __init__(self, callee: Callee, framework: str, case: Case) -> None:
        self.case = case
        recorded = Recorded(callee.bound(case)[1], framework, partial(running, callee), observes=True)
        with self._pass():
            evaluated = recorded.evaluate(self._inputs(), case.dtype)
        self.graph: Graph = evaluated.graph
        self._values = evaluated.values

    @contextmanager
    def _pass(self) -> Iterator[None]:
        is_small = sum(array.size for array in self.case.tensors.values()) <= _EXACT_SIZE
        with balls(_BITS) if is_small else nullcontext(Doubles()) as arithmetic, np.errstate(all="ignore"):
            token = current.set(PassState(arithmetic, 1, self.case.dtype, ()))
            try:
                yield
            finally:
                current.reset(token)

    def _inputs(self) -> list[Value]:
        tensors = [x[..., None] for x in map(np.asarray, self.case.tensors.values())]
        inputs = [number(x) if x.dtype.kind == "f" else x for x in tensors]
        for bit, x in enumerate(inputs):
            if isinstance(x, Real):
                x.sources = 1 << bit
        return inputs

    @cached_property
    def steps(self) -> list[Step]:
        """The steps that have a line and lie between the inputs and the output, in order."""
        live = descendants(self.graph.inputs, self.graph.nodes)
        return [step for step in self.graph.steps if step.result in live and step.source]

    def exact(self, node: Node) -> Array:
        """What the `node` means on the witness."""
        with self._pass():
            return floats(compute(node, self._values))[..., 0]

    def is_infinite(self, node: Node) -> Array:
        """Where the real `node` means infinity, and not just a number that is too large to hold."""
        return np.broadcast_to(self._values[node].has(INFINITE), (*node.shape, 1))[..., 0]

    def observed(self, node: Node) -> Array:
        """What the framework held for the `node`."""
        # A view is no step of its own, and has the observed numbers of what it shows.
        with self._pass():
            return floats(compute(node, self._seen))[..., 0]

    @cached_property
    def _seen(self) -> Values:
        seen = {step.result: step.observed[..., None] for step in self.graph.steps if step.observed is not None}
        known: Values = {node: number(x) if node.kind is Kind.REAL else x for node, x in seen.items()}
        return known | {each: self._values[each] for each in self.graph.inputs}

    def moves_with(self, node: Node, name: str) -> bool:
        """Whether a derivative by the tensor `name` passes through the `node`."""
        value = self._values.get(node)
        return isinstance(value, Real) and bool(value.sources >> list(self.case.tensors).index(name) & 1)

    def result(self, quantity: Quantity, overrides: Mapping[Node, Override] | None = None) -> Array:
        """The value or the gradient that the graph means, with the `overrides` in place of some of its nodes."""
        assert self.graph.output is not None
        with self._pass():
            inputs = self._inputs()
            values: Values = dict(zip(self.graph.inputs, inputs, strict=True))
            for node in (each for each in self.graph.nodes if each not in values):
                values[node] = apply(node, values)
                values[node] = overrides[node](values) if overrides and node in overrides else values[node]
            output = values[self.graph.output]
            if quantity != VALUE:
                source = inputs[list(self.case.tensors).index(quantity.arg)]
                (output,) = gradient(output, [source], number(np.asarray(self.case.cotangent)[..., None]))
            return floats(output)[..., 0]
