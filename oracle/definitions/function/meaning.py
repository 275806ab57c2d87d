"""One output of a function, as a definition that runs on exact numbers and in float64."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np

from oracle.adapters.loading import Loaded, running
from oracle.definitions.graph.graph import Graph, Unsupported, Values
from oracle.definitions.graph.node import Kind
from oracle.definitions.graph.primitives import floats, number
from oracle.definitions.graph.recorded import Evaluated, Recorded, Refused
from oracle.exact.arithmetic import Doubles
from oracle.exact.functions import anything
from oracle.exact.marks import INDETERMINATE, INFINITE, UNDEFINED, VAST, marked
from oracle.exact.number import Real
from oracle.exact.state import PassState, current
from oracle.exact.tensors import Value
from oracle.spec.dtypes import Array, DType
from oracle.spec.op import Options, Shape


@contextmanager
def in_float64(count: int, dtype: DType) -> Iterator[None]:
    """Inside, primitives run in float64 on `count` points of a call in the `dtype`."""
    token = current.set(PassState(Doubles(), count, dtype, ()))
    try:
        with np.errstate(all="ignore"):
            yield
    finally:
        current.reset(token)


def tensor_of(points: Array) -> Value:
    """The (points, *shape) array as a tensor for the primitives."""
    last = np.moveaxis(points, 0, -1)
    return number(last) if last.dtype.kind == "f" else last


class Meaning:
    """What a `loaded` function of named tensors and options means. It returns one tensor of the `framework`."""

    def __init__(self, loaded: Loaded, names: Sequence[str], framework: str, dtype: DType) -> None:
        """`names` are those of its tensors. `dtype` is the example's, which stands in for one that it does not take."""
        self._loaded, self.names, self._framework, self.dtype = loaded, names, framework, dtype
        self._recorded: dict[object, Recorded] = {}

    def evaluate(self, tensors: Mapping[str, Value], options: Options, dtype: DType) -> Evaluated:
        """Its graph for the `tensors` under the `options` in the `dtype`, with the values of the nodes."""
        if (key := tuple(options.items())) not in self._recorded:
            self._recorded[key] = Recorded(
                lambda *given: self._loaded.value(**dict(zip(self.names, given, strict=True)), **options),
                self._framework,
                partial(running, self._loaded),
            )
        ordered = [tensors[name] for name in self.names]
        try:
            return self._recorded[key].evaluate(ordered, dtype)
        except Refused:
            return self._recorded[key].evaluate(ordered, self.dtype)

    def exactly(self, arguments: Mapping[str, Any], options: Options, shape: Shape) -> Real:
        """Its result, of the given `shape`, on the tensors among the `arguments` that a definition receives."""
        current.get().as_written = True
        tensors = {name: _marked(arguments[name]) for name in self.names}
        try:
            output = self.evaluate(tensors, options, current.get().called_in).output
        except Refused:
            return anything().fitted(shape)
        output = output if isinstance(output, Real) else number(output.astype(float))
        if output.shape != shape:
            raise Unsupported("the shape of the function's output depends on its numbers; return a fixed shape")
        # The domains are only guessed, so a point outside a logarithm's has no answer, and is nobody's fault.
        current.get().depends_on(marked((output.has(UNDEFINED), INDETERMINATE)))
        with current.get().unmarked():
            return Real(output.value, [(output, lambda g, _: g)])

    def at(self, call: Mapping[str, Array], options: Options, dtype: DType | None = None) -> tuple[Graph, Array]:
        """Its graph and its float64 result on one `call`. Raises `Refused` if the function does not take that."""
        with in_float64(1, dtype or self.dtype):
            tensors = {name: tensor_of(array[None]) for name, array in call.items()}
            evaluated = self.evaluate(tensors, options, dtype or self.dtype)
            return evaluated.graph, floats(evaluated.output)[..., 0]

    def inputs(self, graph: Graph, points: Mapping[str, Array]) -> Values:
        """The values of the `graph`'s inputs, from (points, *shape) arrays by name."""
        return {node: tensor_of(points[name]) for name, node in zip(self.names, graph.inputs, strict=True)}


def _marked(given: Any) -> Value:
    """A definition gets integers as lists, and infinities as mere large numbers."""
    if not isinstance(given, Real):
        return np.array(given, Kind.INTEGER.numpy)[..., None]
    largest = DType.FLOAT64.max if current.get().arithmetic.exact else VAST
    marks = marked((np.abs(given.value.astype(float)) > largest, INFINITE))
    return given if marks is None else Real(given.value, [(given, lambda g, _: g)], marks=marks)
