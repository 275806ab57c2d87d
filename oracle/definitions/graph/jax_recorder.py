"""Record a JAX function by walking through its jaxpr."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import Literal

from oracle.definitions.graph import lax
from oracle.definitions.graph.graph import Graph, Step, Unsupported, ancestors, refusal
from oracle.definitions.graph.node import Kind, Node, constant, join, unsupported, where
from oracle.definitions.graph.source import Source, enter, innermost, is_library
from oracle.errors import summary
from oracle.lazy import x64_is_on
from oracle.spec.dtypes import Array, DType

#: The primitives that only call another jaxpr, and the parameter that holds it.
_CALLS = {
    **dict.fromkeys(("jit", "pjit", "checkpoint", "remat2"), "jaxpr"),
    **dict.fromkeys(("closed_call", "custom_jvp_call", "custom_vjp_call"), "call_jaxpr"),
}


class _Tensor(NamedTuple):
    node: Node
    #: What JAX computes for it, if the graph observes.
    array: Any = None


def record(graph: Graph, function: Callable[..., Any], arrays: Sequence[Array], dtype: DType) -> None:
    """Fill the `graph` with the steps of the `function` on the `arrays`, whose reals are cast to the `dtype`."""
    inputs = [graph.add_input(array) for array in arrays]
    with jax.enable_x64(dtype is DType.FLOAT64 or x64_is_on()):
        typed = [_typed(array, dtype) for array in arrays]
        closed = _traced(function, typed)
        unrounded = _unrounded(closed, function, arrays) if dtype.numpy.itemsize <= 2 else {}
        given = [_Tensor(x, array if graph.observes else None) for x, array in zip(inputs, typed, strict=True)]
        (output,) = _Walk(graph, unrounded).through(closed, given)
    graph.output = output.node


def _traced(function: Callable[..., Any], arrays: Sequence[Array]) -> Any:
    try:
        # A new function each time, as JAX would otherwise reuse the trace of one whose code has changed.
        return jax.make_jaxpr(lambda *tensors: enter(function, *tensors))(*arrays)
    except jax.errors.JAXTypeError as error:
        raise Unsupported(f"JAX cannot trace the function: {summary(error)}; write it so that jit can") from error


def _unrounded(closed: Any, function: Callable[..., Any], arrays: Sequence[Array]) -> dict[int, Any]:
    """By the identity of each 16-bit literal of the jaxpr, the number that JAX rounded to make it.

    A trace in float32 has the same literals in the same order, but for those that ask for the dtype, as `finfo` does.
    """
    try:
        wide = list(_literals(_traced(function, [_typed(array, DType.FLOAT32) for array in arrays])))
    except TypeError:
        return {}
    narrow = list(_literals(closed))
    pairs = zip(narrow, wide, strict=True) if len(narrow) == len(wide) else ()
    return {id(x): y.val for x, y in pairs if np.array_equal(np.asarray(y.val).astype(x.aval.dtype), x.val)}


def _literals(closed: Any) -> Iterator[Any]:
    for equation in getattr(closed, "jaxpr", closed).eqns:
        yield from (atom for atom in equation.invars if isinstance(atom, Literal))
        for parameter in jax.tree.leaves(equation.params):
            if hasattr(getattr(parameter, "jaxpr", parameter), "eqns"):
                yield from _literals(parameter)


def _typed(array: Array, dtype: DType) -> Array:
    return dtype.cast(array) if array.dtype.kind == "f" else array.astype(jax.dtypes.canonicalize_dtype(array.dtype))


@dataclass(frozen=True)
class _Walk:
    graph: Graph
    #: What some literals stand for, by their identity.
    unrounded: Mapping[int, Any]
    #: Inside one of JAX's own functions, the user's call of it.
    source: Source | None = None
    #: Inside a function with its own derivative, `stop_gradient` has no effect.
    custom: bool = False

    def through(self, closed: Any, given: Sequence[_Tensor]) -> list[_Tensor]:
        """The results of a jaxpr on the `given` tensors."""
        jaxpr = getattr(closed, "jaxpr", closed)
        known: dict[Any, _Tensor] = dict(
            zip(jaxpr.constvars, map(self._constant, getattr(closed, "consts", ())), strict=True)
        )
        known |= dict(zip(jaxpr.invars, given, strict=True))

        def read(atom: Any) -> _Tensor:
            dtype = atom.aval.dtype
            if isinstance(atom, Literal):
                return self._constant(self.unrounded.get(id(atom), atom.val), dtype)
            return known[atom]

        for equation in jaxpr.eqns:
            results = self._equation(equation, [read(atom) for atom in equation.invars])
            known |= dict(zip(equation.outvars, results, strict=True))
        return [read(atom) for atom in jaxpr.outvars]

    def _constant(self, value: Any, dtype: Any = None) -> _Tensor:
        if jax.numpy.issubdtype(getattr(value, "dtype", float), jax.dtypes.prng_key):
            return _Tensor(constant(np.zeros(value.shape, int)), value)
        return _Tensor(constant(value), np.asarray(value, dtype) if self.graph.observes else None)

    def _equation(self, equation: Any, operands: list[_Tensor]) -> list[_Tensor]:
        name, parameters, traceback = equation.primitive.name, equation.params, equation.source_info.traceback
        source = self.source or (innermost(zip(*traceback.raw_frames(), strict=True)) if traceback else None)
        if name in _CALLS:
            inner = parameters[_CALLS[name]]
            # JAX traces its own functions once, so the lines inside them are those of some earlier call.
            theirs = is_library(getattr(inner, "jaxpr", inner).debug_info.func_filename or "<oracle>")
            walk = replace(self, source=source if theirs else None, custom=self.custom or name.startswith("custom"))
            return walk.through(inner, operands)
        if name == "stop_gradient" and self.custom:
            return operands
        if name == "cond":
            return self.through(parameters["branches"][self._decide(operands[0])], operands[1:])
        if name == "while":
            return self._while(parameters, operands)
        if name == "scan":
            return self._scan(equation, operands)
        return self._primitive(equation, operands, source)

    def _decide(self, tensor: _Tensor) -> int:
        return int(self.graph.ask(tensor.node))

    def _while(self, parameters: Any, operands: list[_Tensor]) -> list[_Tensor]:
        first, second = parameters["cond_nconsts"], parameters["cond_nconsts"] + parameters["body_nconsts"]
        state = operands[second:]
        while True:
            (going,) = self.through(parameters["cond_jaxpr"], [*operands[:first], *state])
            # Under vmap each row has its own condition, and a row that has finished keeps its state.
            if not self.graph.ask(going.node).any():
                return state
            after = self.through(parameters["body_jaxpr"], [*operands[first:second], *state])
            state = [_kept(going, new, old) for new, old in zip(after, state, strict=True)]

    def _scan(self, equation: Any, operands: list[_Tensor]) -> list[_Tensor]:
        body, length = equation.params["jaxpr"], equation.params["length"]
        constants, carried = lax.scan_counts(equation.params)
        carry, rows = operands[constants : constants + carried], {}
        for step in reversed(range(length)) if equation.params["reverse"] else range(length):
            slices = [
                _Tensor(x.node[step], None if x.array is None else x.array[step])
                for x in operands[constants + carried :]
            ]
            results = self.through(body, [*operands[:constants], *carry, *slices])
            carry, rows[step] = results[:carried], results[carried:]
        stacked = []
        for place, variable in enumerate(equation.outvars[carried:]):
            parts = [rows[step][place] for step in range(length)]
            array = np.stack([part.array for part in parts]) if self.graph.observes else None
            stacked.append(_Tensor(join([part.node for part in parts]).reshape(variable.aval.shape), array))
        return [*carry, *stacked]

    def _primitive(self, equation: Any, operands: list[_Tensor], source: Source | None) -> list[_Tensor]:
        name, nodes = equation.primitive.name, tuple(each.node for each in operands)
        meaning = lax.lower(equation, nodes)
        arrays = [None] * len(equation.outvars)
        if self.graph.observes:
            arrays = jax.tree.leaves(equation.primitive.bind(*(x.array for x in operands), **equation.params))
        results = []
        for place, (variable, array) in enumerate(zip(equation.outvars, arrays, strict=True)):
            shape, dtype = variable.aval.shape, variable.aval.dtype
            if meaning is None or jax.numpy.issubdtype(dtype, np.complexfloating):
                results.append(_Tensor(unsupported(_reason(name, nodes, source), shape, _kind(dtype)), array))
                continue
            result = meaning[place].to(_kind(dtype))
            result = result.reshape(shape) if result.size == np.prod(shape) else result.broadcast(shape)
            observed = None if array is None else np.asarray(array).astype(result.kind.numpy)
            self.graph.steps.append(Step(name, source, nodes, result, str(dtype), observed, self.custom))
            results.append(_Tensor(result, array))
        return results


def _kept(going: _Tensor, new: _Tensor, old: _Tensor) -> _Tensor:
    if not going.node.ndim:
        return new
    shape = going.node.shape + (1,) * (new.node.ndim - going.node.ndim)
    array = None if new.array is None else np.where(np.reshape(going.array, shape), new.array, old.array)
    return _Tensor(where(going.node.reshape(shape), new.node, old.node), array)


def _kind(dtype: Any) -> Kind:
    return Kind.INTEGER if jax.numpy.issubdtype(dtype, jax.dtypes.prng_key) else Kind.of(dtype)


def _reason(name: str, operands: Sequence[Node], source: Source | None) -> str:
    """The first unsupported step on the way to this one is the one to name."""
    earlier = (each.parameters["reason"] for each in ancestors(operands) if each.primitive == "unsupported")
    random = name.startswith(("random_", "threefry", "rng_"))
    own = refusal(name, source, "is random, and so has no exact value") if random else refusal(name, source)
    return str(next(earlier, own))
