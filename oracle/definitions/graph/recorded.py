"""A function whose graphs are recorded as they are needed: one for each shape, dtype and path through its code."""

import warnings
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from oracle.definitions.graph.graph import Graph, Unanswered, Unsupported, Values, compute
from oracle.definitions.graph.node import Kind
from oracle.definitions.graph.primitives import floats
from oracle.errors import OracleError, summary
from oracle.exact.state import Fork, anywhere
from oracle.exact.tensors import Value, shape_of
from oracle.spec.dtypes import Array, DType

#: Fills a graph with the steps of a function, which it calls on arrays whose reals it casts to the dtype.
Recorder: TypeAlias = Callable[[Graph, Callable[..., Any], Sequence[Array], DType], None]

#: The most graphs that one function keeps, and the most times that a call may read a tensor's value.
_MOST_GRAPHS, _MOST_GUARDS = 512, 256
#: A graph of larger tensors is not kept, as its indices are as large.
_KEPT_SIZE = 1 << 14


class Refused(OracleError):
    """The function raises an exception on these arguments."""


def recorder_of(framework: str) -> Recorder:
    """The recorder for "torch" or "jax". Only that framework is imported."""
    if framework == "torch":
        from oracle.definitions.graph.torch_recorder import record
    else:
        from oracle.definitions.graph.jax_recorder import record
    return record


@dataclass(frozen=True)
class Evaluated:
    """A graph that holds for all the points, with the values of its nodes there."""

    graph: Graph
    values: Values

    @property
    def output(self) -> Value:
        assert self.graph.output is not None
        return self.values[self.graph.output]


class Recorded:
    """A torch or JAX `function` of tensors that returns one tensor."""

    def __init__(
        self,
        function: Callable[..., Any],
        framework: str,
        context: Callable[[], AbstractContextManager[Any]] = nullcontext,
        *,
        observes: bool = False,
    ) -> None:
        """Each recording is made in the `context`. With `observes`, its steps keep what the framework computed."""
        self._function, self._record, self._observes = function, recorder_of(framework), observes
        self._context = context
        self._graphs: dict[object, Graph] = {}

    def evaluate(self, tensors: Sequence[Value], dtype: DType) -> Evaluated:
        """The function's meaning in the `dtype`, on exact or float64 `tensors`. Points that part ways raise `Fork`."""
        answers: list[Array] = []
        while True:
            graph = self._graph(tensors, dtype, answers)
            values: Values = dict(zip(graph.inputs, tensors, strict=True))
            answers = []
            for guard in graph.guards:
                answers.append(_agreed(floats(compute(guard.node, values))))
                if guard.answer is None or not np.array_equal(answers[-1], guard.answer, equal_nan=True):
                    break
            else:
                if graph.output is None:
                    raise Refused(f"the function raised {summary(graph.error or Exception())}") from graph.error
                compute(graph.output, values)
                return Evaluated(graph, values)
            if len(answers) > _MOST_GUARDS:
                raise Unsupported(
                    f"the function branches on its tensors over {_MOST_GUARDS} times; use a smaller example"
                )

    def _graph(self, tensors: Sequence[Value], dtype: DType, answers: Sequence[Array]) -> Graph:
        key = (dtype, *map(shape_of, tensors), *(answer.tobytes() for answer in answers))
        if key in self._graphs:
            return self._graphs[key]
        arrays = [floats(tensor)[..., 0] for tensor in tensors]
        graph = self.record(arrays, dtype, answers)
        # An exception may come from these very numbers, as that of an index out of range does.
        if graph.error is None and sum(array.size for array in arrays) <= _KEPT_SIZE:
            if len(self._graphs) >= _MOST_GRAPHS:
                self._graphs.clear()
            self._graphs[key] = graph
        return graph

    def record(self, arrays: Sequence[Array], dtype: DType, answers: Sequence[Array] = ()) -> Graph:
        """The graph of a call on the `arrays` in the `dtype`, in which Python reads the `answers` first."""
        graph = self._filled(Graph(answers, observes=self._observes), arrays, dtype)
        if graph.output is not None and any(guard.node.kind is Kind.REAL for guard in graph.guards):
            # A real that is read only to be logged would otherwise cost a recording for every point.
            discrete = [each.answer for each in graph.guards if each.node.kind is not Kind.REAL]
            known = [answer for answer in discrete if answer is not None]
            decoyed = [self._filled(Graph(known, decoy, self._observes), arrays, dtype) for decoy in (1e30, -1e30)]
            if all(each.signature() == graph.signature() for each in decoyed):
                return decoyed[0]
        return graph

    def _filled(self, graph: Graph, arrays: Sequence[Array], dtype: DType) -> Graph:
        try:
            with self._context(), warnings.catch_warnings():
                warnings.simplefilter("ignore")
                self._record(graph, self._function, arrays, dtype)
        except Unanswered:
            pass
        except Unsupported:
            raise
        except Exception as error:
            graph.error = error
        return graph


def _agreed(values: Array) -> Array:
    """The tensor that all the points have."""
    first = values[..., :1]
    differs = anywhere((values != first) & ((values == values) | (first == first)))
    if differs.any():
        raise Fork(differs)
    return np.asarray(first[..., 0])
