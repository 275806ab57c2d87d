"""Call any function as the example calls the definition. The call is source, which snippets then quote."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import fields, is_dataclass, replace
from inspect import Parameter
from typing import Any

from oracle.adapters.callables import named, plain
from oracle.adapters.frameworks import is_a
from oracle.adapters.loading import Loaded
from oracle.definitions.function.example import Example, is_tensor
from oracle.errors import OracleError, unknown
from oracle.spec.literals import source
from oracle.spec.op import Options

#: The option that chooses among a function's outputs.
OUTPUT = "output"
_ANY = {Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD}
_NAME = "as_in_example"
#: A fused kernel often returns the loss alone, where the plain version adds its metrics.
_SELECTION = 'result if hasattr(result, "shape") else result'


def outputs_of(result: Any, label: str = "", path: str = "") -> Iterator[tuple[str, str, Any]]:
    """Each tensor in a function's `result`, with its label and the source that takes it out."""
    parts: list[tuple[Any, str, Any]] = []
    if is_tensor(result):
        yield label, path, result
    elif isinstance(result, Mapping):
        parts = [(key, f"[{key!r}]", value) for key, value in result.items()]
    elif isinstance(result, tuple | list):
        parts = [(at, f"[{at}]", value) for at, value in enumerate(result)]
    elif is_dataclass(result):
        parts = [(each.name, f".{each.name}", getattr(result, each.name)) for each in fields(result)]
    for key, step, value in parts:
        yield from outputs_of(value, f"{label}.{key}" if label else str(key), path + step)


def adapted(
    loaded: Loaded,
    example: Example,
    path: str = "",
    rename: Mapping[str, str] | None = None,
    pins: Options | None = None,
) -> Loaded:
    """The `loaded` function as one of the `example`'s tensors and options, which returns the output at `path`.

    `rename` gives its own names for the example's arguments, and `pins` the values of its further parameters.
    """
    found, rename = plain(loaded), rename or {}
    function, parameters = found.loaded.value, {each.name: each for each in named(found.signature)}
    weights = {x.parameter: name for name, x in example.tensors.items() if x.parameter}
    own = dict(function.named_parameters()) if is_a(function, "torch.nn.Module") else {}
    # A function that is no module takes a module's parameters as further arguments.
    sources = example.sources | ({} if own else {name: name for name in weights.values()})
    for name in rename:
        if name not in (*sources, *weights.values()):
            raise unknown("argument", name, [*sources, *weights.values()])
    kinds = {each.kind for each in found.signature.parameters.values()} if found.signature else _ANY
    places = _matched(example, sources, parameters, rename, kinds)
    passed = {places[name]: text for name, text in sources.items() if name in places}
    passed |= {name: source(value) for name, value in (pins or {}).items() if name in parameters and name not in passed}
    if needed := [name for name, x in parameters.items() if x.default is x.empty and name not in passed]:
        remedy = f"pass --set {needed[0]}=VALUE, or --rename ARGUMENT={needed[0]}"
        raise OracleError(f"the function needs {needed[0]}, which the example lacks; {remedy}")
    ordered, keywords = _arranged(passed, parameters, found.by_position)
    call = f"checked({', '.join([*ordered, *(f'{name}={text}' for name, text in keywords.items())])})"
    if state := _state(function, example, own, weights, rename):
        arguments = "".join(f"{text}, " for text in ordered)
        entries = ", ".join(f"{name!r}: {text}" for name, text in keywords.items())
        call = f"torch.func.functional_call(checked, {state}, ({arguments}), {{{entries}}})"
    options = [f"{name}={value!r}" for name, value in example.options.items() if name in places]
    lines = [f"def {_NAME}({', '.join([*example.tensors, *options, *([f'{OUTPUT}=None'] if path else [])])}):"]
    lines += [f"    result = {call}", f"    return {_SELECTION}{path}"] if path else [f"    return {call}"]
    text = "\n".join(["import torch\n\n", *lines] if state else lines)
    return _defined(replace(found.loaded, state=loaded.state, modules=loaded.modules), text, example.objects)


def _matched(
    example: Example,
    sources: Mapping[str, str],
    parameters: Mapping[str, Parameter],
    rename: Mapping[str, str],
    kinds: Any,
) -> dict[str, Any]:
    """The function's place for each argument that it takes: a name, or a number among its *args."""
    places: dict[str, Any] = {name: theirs for name in sources if (theirs := rename.get(name, name)) in parameters}
    spare = [each for each in parameters.values() if each.kind is not each.KEYWORD_ONLY]
    spare = [each for each in spare if each.name not in places.values()]
    for name in (name for name in sources if name not in places and name not in example.defaulted):
        is_data = not set(re.findall(r"\w+", sources[name])).isdisjoint(example.tensors)
        # A constant is never put in place of a default that goes by another name.
        if spare and (is_data or spare[0].default is Parameter.empty):
            places[name] = spare.pop(0).name
        elif Parameter.VAR_POSITIONAL in kinds and (example.is_ordered or Parameter.VAR_KEYWORD not in kinds):
            places[name] = len(places)
        elif Parameter.VAR_KEYWORD in kinds:
            places[name] = rename.get(name, name)
        elif is_data:
            raise OracleError(f"the function has no parameter for {name}; it must take {', '.join(example.tensors)}")
    return places


def _arranged(
    passed: Mapping[Any, str], parameters: Mapping[str, Parameter], by_position: bool
) -> tuple[list[str], dict[str, str]]:
    """The leading arguments go by position, as a decorator or a compiled function may take no keywords."""
    slots = [name for name, each in parameters.items() if each.kind is not each.KEYWORD_ONLY]
    count = next((at for at, name in enumerate(slots) if name not in passed), len(slots))
    if by_position:
        count = max((at for at, name in enumerate(slots, 1) if name in passed), default=0)
    ordered = [passed.get(name) or source(parameters[name].default) for name in slots[:count]]
    ordered += [text for place, text in passed.items() if isinstance(place, int)]
    return ordered, {name: text for name, text in passed.items() if isinstance(name, str) and name not in slots[:count]}


def _state(
    function: Any, example: Example, own: Mapping[str, Any], weights: Mapping[str, str], rename: Mapping[str, str]
) -> str:
    """Source for a module's parameters, and for its buffers in the dtype of the call. Empty if it has neither."""
    theirs = {rename.get(name, parameter): name for parameter, name in weights.items()} if own else {}
    if set(theirs) - set(own):
        if len(own) != len(theirs):
            raise OracleError(
                f"the modules' parameters differ; match them with --rename {next(iter(weights.values()))}=NAME"
            )
        theirs = dict(zip(own, theirs.values(), strict=True))
    entries = [f"{parameter!r}: {name}" for parameter, name in theirs.items()]
    real = next(name for name, each in example.tensors.items() if each.array.dtype.kind == "f")
    for name, buffer in function.named_buffers() if is_a(function, "torch.nn.Module") else ():
        if buffer.is_floating_point():
            entries.append(f"{name!r}: checked.get_buffer({name!r}).to({real}, copy=True)")
    return "{" + ", ".join(entries) + "}" if entries else ""


def _defined(loaded: Loaded, text: str, objects: Mapping[str, Any]) -> Loaded:
    namespace = {**objects, "checked": loaded.value}
    exec(compile(text, "<oracle call>", "exec"), namespace)
    missing = [f"{name} = ...  # Set it to the example's {type(value).__name__}." for name, value in objects.items()]
    preamble = "\n".join([loaded.preamble, f"checked = {loaded.expression}", *missing, "", "", text])
    return replace(loaded, value=namespace[_NAME], expression=_NAME, preamble=preamble)
