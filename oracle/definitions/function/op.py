"""A function and an example, made into an op with one overload for each output."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import numpy as np

from oracle.adapters.callables import named, plain
from oracle.adapters.frameworks import find_framework, likely_frameworks
from oracle.adapters.loading import Loaded, running
from oracle.cases.sampler import Sampler
from oracle.definitions.function.axes import Axes
from oracle.definitions.function.calling import OUTPUT, adapted, outputs_of
from oracle.definitions.function.draws import Call, example_call, plain_calls
from oracle.definitions.function.edges import Edges
from oracle.definitions.function.example import Example
from oracle.definitions.function.guesses import ADDITIVE_MASK, Guess, guesses_of
from oracle.definitions.function.meaning import Meaning
from oracle.definitions.function.whole_call import OUTPUT_LETTERS, FunctionCalls
from oracle.definitions.graph.graph import Graph, descendants
from oracle.definitions.graph.node import Kind
from oracle.definitions.graph.primitives import OF_WHOLE_TENSORS
from oracle.errors import OracleError, summary
from oracle.exact.number import Real
from oracle.exact.tensors import reshape, shape_of
from oracle.spec.domains import Classes, Integers, Interval
from oracle.spec.dtypes import STANDARD, Array, DType
from oracle.spec.op import Op, Option, Options, Overload, Role, Scalar, Tensor, selector

_TRACEABLE = ("torch", "jax")
#: Exact arithmetic takes some seconds for one call of this much work.
_MOST_WORK = 200_000
#: An option under this size is an epsilon, which is not varied.
_EPSILON = 1e-3


@dataclass(frozen=True, eq=False, repr=False)
class FunctionOp(Op):
    """An op whose definition is a torch or JAX function."""

    #: The function, or the FILE.py:FUNC that names it.
    function: Any = None
    #: The dtype of the example's first tensor.
    dtype: DType = DType.FLOAT32
    #: What was taken from the example, in words, by tensor.
    guesses: tuple[tuple[str, str], ...] = ()


def function_op(
    loaded: Loaded, function: Any, given: Any, domains: Mapping[str, Any], pins: Options, *, as_given: bool = False
) -> FunctionOp:
    """The op of the `loaded` function, for the example that is `given`.

    `function` is how the user named it. `domains` replace the guessed ones, and `pins` the example's constants.
    With `as_given`, the function is only ever tried on the example's own numbers.
    """
    if not callable(loaded.value) or isinstance(loaded.value, type):
        kind = "class" if isinstance(loaded.value, type) else type(loaded.value).__name__
        raise OracleError(f"{function} is a {kind}; name a function, a module's instance, or an op from @oracle.define")
    name = getattr(loaded.value, "__name__", None) or getattr(getattr(loaded.value, "func", None), "__name__", None)
    name, signature = (name or type(loaded.value).__name__).strip("<>"), plain(loaded).signature
    given = _only_input(name, signature) if given is None else given
    example = Example.of(loaded.value, signature, given, pins)
    guesses = guesses_of(example, domains, _ignored_label(loaded.value, signature, given))
    dtype = next((each for each in STANDARD if each == example.tensors[guesses[0].name].dtype), DType.FLOAT32)
    call = {x.name: x.example for x in guesses} if as_given else example_call(guesses, np.random.default_rng(0))
    with running(loaded):
        framework, outputs = _outputs(name, adapted(loaded, example).value, example, call, dtype, loaded.value)
    paths: dict[Overload, str] = {}
    for label, path in (each for each in outputs if not each[0] or str(pins.get(OUTPUT, each[0])) == each[0]):
        meaning = Meaning(adapted(loaded, example, path), list(example.tensors), framework, dtype)
        calls = FunctionCalls(meaning, guesses, call, example.options, Axes(meaning, guesses, call, example.options))
        if overload := _overload(calls, label, is_first=not paths, text=f"{name}({', '.join(example.sources)})"):
            paths[overload] = path
    overloads = list(paths)
    if not overloads:
        labels = " or ".join(label for label, _ in outputs)
        remedy = f"use --set {OUTPUT}={labels}" if OUTPUT in pins else "return a tensor that is computed from them"
        raise OracleError(f"no output of {name} depends on its tensors; {remedy}")

    def adapt(other: Loaded, overload: Overload, rename: Mapping[str, str], further: Options) -> Loaded:
        return adapted(other, example, paths[overload], rename, further)

    words = tuple((guess.name, _in_words(guess, overloads[0])) for guess in guesses)
    return FunctionOp(name, tuple(overloads), (), adapt, function, dtype, words)


def _only_input(name: str, signature: inspect.Signature | None) -> tuple[Array]:
    """An activation needs no example: its one argument is a tensor of any real numbers."""
    needed = [each.name for each in named(signature) if each.default is each.empty]
    if len(needed) > 1:
        raise OracleError(
            f"{name} takes {', '.join(needed)}; write a function that returns small tensors for them, as a dict "
            "or a tuple, and pass --example FILE.py:FUNC, or example= in Python"
        )
    return (np.array([[0.5, -1.25, 2], [-3, 1.5, -0.25]], np.float32),)


def _ignored_label(function: Any, signature: inspect.Signature | None, given: Any) -> int | None:
    defaults = {each.name: each.default for each in named(signature)}
    label = {**defaults, **(given if isinstance(given, Mapping) else {})}.get("ignore_index")
    label = getattr(function, "ignore_index", label)
    return label if type(label) is int else None


def _outputs(
    name: str, function: Callable[..., Any], example: Example, call: Call, dtype: DType, original: Any
) -> tuple[str, list[tuple[str, str]]]:
    """The framework in which the function runs on the example, and the label and path of each of its real outputs."""
    order = dict.fromkeys([*sorted(example.packages), *likely_frameworks(original)])
    errors = []
    for package in (each for each in order if each in _TRACEABLE):
        framework = find_framework(package)(None)
        arrays = {key: np.array(dtype.cast(x) if x.dtype.kind == "f" else x) for key, x in call.items()}
        try:
            result = function(**{key: framework.from_numpy(array) for key, array in arrays.items()})
        except Exception as error:
            errors.append(f"raised {summary(error)}")
            continue
        found = [(label, path, framework.to_numpy(tensor)) for label, path, tensor in outputs_of(result)]
        if reals := [(label, path) for label, path, x in found if x is not None and Kind.of(x.dtype) is Kind.REAL]:
            return package, reals
        errors.append(f"returned {type(result).__name__}, with no {package} tensor of floats")
    raise OracleError(
        f"on the example, {name} {errors[0]}; a definition is a torch or JAX function that runs on its example"
    )


def _overload(calls: FunctionCalls, label: str, *, is_first: bool, text: str) -> Overload | None:
    """None for an output that does not depend on the tensors."""
    meaning, axes = calls.meaning, calls.axes
    figures = axes.figures(axes.small)
    graph = meaning.at(plain_calls(calls.guesses, calls.example, axes.small)[0], calls.options)[0]
    assert graph.output is not None
    if not any(node.primitive == "input" for node in graph.nodes):
        return None
    if figures.work + figures.products > _MOST_WORK:
        shapes = ", ".join(f"{each.name} {each.shape(axes.small)}" for each in calls.guesses)
        raise OracleError(
            f"the function takes nothing smaller than {shapes}, which is too large to evaluate exactly; "
            "give a smaller example, or a smaller module"
        )
    options = [Option(name, value, _tries(calls, name)) for name, value in calls.options.items()]
    if label:
        options.append(
            replace(selector(OUTPUT, int(label) if label.isdigit() else label, default=is_first), closed=True)
        )
    is_pointwise = _is_pointwise(calls, graph)
    tensors = [_tensor(guess, guess.name in calls.masked, is_pointwise) for guess in calls.guesses]
    definition = _pointwise_definition(calls) if is_pointwise else _whole_definition(calls)
    definition.__doc__ = f"{text}, as written, on real numbers"
    # The definition runs in float64 too, and so is its own screen.
    overload = Overload((*tensors, *options), definition, definition, order=2 if _has_derivatives(graph) else 0)
    overload = replace(overload, label=f"{OUTPUT} {label}" if label else "", empty=False)
    if is_pointwise:
        return replace(overload, landmarks=_landmarks(calls), cases=lambda sampler: _edge_points(calls, sampler))
    last = calls.guesses[0].core[-1:]

    def sizes(width: int) -> dict[str, int]:
        return {**axes.small, last: width} if width > 8 and last in axes.free else axes.small

    core = OUTPUT_LETTERS[: len(figures.output)]
    return replace(
        overload,
        output=core,
        sizes=sizes,
        ranks=range(1),
        workload=calls.workload,
        whole=calls,
        stores=figures.products > 0,
    )


def _tensor(guess: Guess, is_masked: bool, is_pointwise: bool) -> Tensor:
    domain = guess.domain if guess.is_real else _integers(guess)
    is_masked = is_masked or domain == ADDITIVE_MASK
    core = "" if is_pointwise else guess.core
    return Tensor(guess.name, domain, core, grad=guess.role is Role.TRAINED, masked=is_masked, role=guess.role)


def _integers(guess: Guess) -> Integers:
    def allowed(sizes: Mapping[str, Any]) -> Array:
        return np.arange(sizes[guess.domain.of]) if isinstance(guess.domain, Classes) else np.array(guess.domain.hard)

    def draw(**given: Any) -> Array:
        return np.asarray(given["rng"].choice(allowed(given), (given["count"], *guess.shape(given))), np.int64)

    def valid(**given: Any) -> Array:
        return np.asarray(np.isin(given[guess.name], allowed(given)) | (given[guess.name] == guess.ignored))

    return Integers(str(guess), draw, valid)


def _own_options(calls: FunctionCalls, arguments: Mapping[str, Any]) -> dict[str, Scalar]:
    return {name: arguments[name] for name in calls.options}


def _whole_definition(calls: FunctionCalls) -> Callable[..., Real]:
    def definition(**arguments: Any) -> Real:
        shapes = [
            (x.core, np.shape(arguments[x.name]) if not x.is_real else shape_of(arguments[x.name]))
            for x in calls.guesses
        ]
        sizes = {letter: size for core, shape in shapes for letter, size in zip(core, shape, strict=True)}
        return calls.meaning.exactly(arguments, _own_options(calls, arguments), calls.axes.figures(sizes).output)

    return definition


def _pointwise_definition(calls: FunctionCalls) -> Callable[..., Real]:
    def definition(**arguments: Any) -> Real:
        tensors = {name: reshape(arguments[name], (1,)) for name in calls.meaning.names}
        return reshape(calls.meaning.exactly(tensors, _own_options(calls, arguments), (1,)), ())  # type: ignore[no-any-return]

    return definition


def _is_pointwise(calls: FunctionCalls, graph: Graph) -> bool:
    """Whether each element of the output depends on that element of each tensor alone, at any rank."""
    assert graph.output is not None
    shape = graph.output.shape
    if graph.guards or any(x.shape != shape or x.kind is not Kind.REAL for x in graph.inputs):
        return False
    for node in graph.nodes:
        is_uniform = node.primitive != "constant" or node.size == 1
        if node.primitive in OF_WHOLE_TENSORS or node.shape not in (shape, (), (1,)) or not is_uniform:
            return False
    first = {guess.name: calls.example[guess.name].flat[0] for guess in calls.guesses}
    try:
        results = [
            calls.meaning.at({k: np.full(n, x) for k, x in first.items()}, calls.options)[1] for n in ((), 1, (2, 1, 3))
        ]
    except OracleError:
        return False
    # A function that divides by a length has the steps of a pointwise one.
    return [x.shape for x in results] == [(), (1,), (2, 1, 3)] and len(
        np.unique(np.hstack([x.ravel() for x in results]))
    ) == 1


def _single_points(calls: FunctionCalls) -> list[Call]:
    plain = plain_calls(calls.guesses, calls.example, calls.axes.small)[:2]
    return [{name: array.reshape(-1)[:1] for name, array in call.items()} for call in plain]


def _roots(
    calls: FunctionCalls, options: Options, dtype: DType, guesses: Sequence[Guess]
) -> Iterator[tuple[Call, Any]]:
    for call in _single_points(calls):
        edges = Edges(calls.meaning, calls.meaning.at(call, options, dtype)[0], dtype)
        yield call, edges.roots([replace(guess, normalized=None) for guess in guesses], call)


def _landmarks(calls: FunctionCalls) -> Callable[..., list[float]]:
    @cache
    def landmarks(**given: Scalar) -> list[float]:
        """The values of the first tensor that lie on an edge whatever the others are."""
        found = [
            {root.value for root in roots}
            for _, roots in _roots(calls, _own_options(calls, given), DType.FLOAT64, calls.guesses[:1])
        ]
        return sorted(set.intersection(*found), key=abs)

    return landmarks


def _edge_points(calls: FunctionCalls, sampler: Sampler) -> Iterator[dict[str, Array]]:
    """The points of a pointwise function that lie on its edges, which may involve several tensors."""
    dtype, found = sampler.scope.dtype, []
    for call, roots in _roots(calls, _own_options(calls, sampler.options), dtype, calls.guesses):
        found += [
            {**call, root.name: np.array([x])}
            for root in roots
            for x in dtype.neighbours(root.value)[: 1 if root.is_pole else 3]
        ]
    if found:
        yield {name: np.concatenate([call[name] for call in found]) for name in found[0]}


def _has_derivatives(graph: Graph) -> bool:
    assert graph.output is not None
    carriers = (node for node in graph.nodes if node.kind is Kind.REAL and node.primitive not in ("detach", "peak"))
    return graph.output in descendants((node for node in graph.inputs if node.kind is Kind.REAL), carriers)


def _tries(calls: FunctionCalls, name: str) -> tuple[float, ...]:
    """A quarter of the option's value, which is likely to be valid too, if the function takes it and uses it."""
    value = calls.options[name]
    assert isinstance(value, float)
    if 0 < abs(value) < _EPSILON or value < 0:
        return ()
    call, other = plain_calls(calls.guesses, calls.example, calls.axes.small)[1], value / 4 or 0.25
    try:
        before, after = (calls.meaning.at(call, {**calls.options, name: x}) for x in (value, other))
    except OracleError:
        return ()
    return (other,) if before[1].shape == after[1].shape and before[0].signature() != after[0].signature() else ()


def _in_words(guess: Guess, overload: Overload) -> str:
    tensor = overload.tensors[guess.name]
    axes = f"({', '.join(tensor.core)}) " if tensor.core else ""
    is_logits = tensor.masked and isinstance(guess.domain, Interval) and not guess.domain.discrete
    return f"{axes}{guess}{' or -inf' if is_logits else ''}{', trained' if tensor.grad else ''}"
