"""An example call, taken apart into tensors, options and constants."""

import keyword
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from inspect import Parameter, Signature
from typing import Any

import numpy as np

from oracle.adapters.callables import named
from oracle.adapters.frameworks import is_a
from oracle.definitions.graph.node import Kind
from oracle.errors import OracleError, unknown
from oracle.spec.arguments import as_array
from oracle.spec.dtypes import Array
from oracle.spec.literals import source

#: The names of the arguments of a function that has no signature.
_POSITIONS = ("input", "other")
#: These mean something of their own to the engine, so an argument of that name gets an underscore.
_RESERVED = ("cotangent", "direction", "output", "count", "batch", "rng", "xp", "reduction", "checked", "result")


@dataclass(frozen=True)
class Given:
    """One tensor of the example."""

    #: As float64 or int64.
    array: Array
    dtype: str
    requires_grad: bool
    #: Its name among a module's parameters, if it is one.
    parameter: str = ""


@dataclass
class Example:
    """The arguments of one call. Tensors and options are under names that are plain identifiers."""

    tensors: dict[str, Given] = field(default_factory=dict)
    #: The real numbers that the function takes, whether the example or a default gives them.
    options: dict[str, float] = field(default_factory=dict)
    #: For each argument in order, source that builds it from the tensors, the options and the `objects`.
    sources: dict[str, str] = field(default_factory=dict)
    #: The constants that have no literal.
    objects: dict[str, Any] = field(default_factory=dict)
    #: The arguments that the example leaves at their defaults.
    defaulted: set[str] = field(default_factory=set)
    #: Whether the example is a tuple, whose arguments a function without names for them takes in order.
    is_ordered: bool = False
    #: The libraries whose arrays it holds.
    packages: set[str] = field(default_factory=set)

    @classmethod
    def of(cls, function: Any, signature: Signature | None, given: Any, pins: Mapping[str, Any]) -> "Example":
        """For the `function` with that `signature`, from a dict by name or a tuple. `pins` replace its constants."""
        arguments, parameters = by_name(signature, given), {each.name: each for each in named(signature)}
        arguments |= {
            name: value
            for name, value in pins.items()
            if name in (*parameters, *arguments) and not is_tensor(arguments.get(name))
        }
        if missing := [name for name, x in parameters.items() if x.default is x.empty and name not in arguments]:
            raise OracleError(f"the example lacks {' and '.join(missing)}; give it every argument that has no default")
        example = cls(is_ordered=not isinstance(given, Mapping))
        for name in (*parameters, *(name for name in arguments if name not in parameters)):
            parameter = parameters.get(name)
            value = arguments[name] if name in arguments else parameters[name].default
            if _is_real_number(value, parameter) and name not in _RESERVED:
                example.options[name], example.sources[name] = float(value), name
                example.defaulted |= {name} - set(arguments)
            elif name in arguments:
                example.sources[name] = example._source(name, value)
        for name, tensor in function.named_parameters() if is_a(function, "torch.nn.Module") else ():
            example._tensor(name, tensor, name)
        if not any(each.array.dtype.kind == "f" for each in example.tensors.values()):
            raise OracleError("the example has no tensor of floats; give the function's inputs as tensors or arrays")
        return example

    def _source(self, name: str, value: Any) -> str:
        if is_tensor(value):
            return self._tensor(name, value)
        if type(value) in (tuple, list):
            items = "".join(f"{self._source(f'{name}_{at}', each)}, " for at, each in enumerate(value))
            return f"[{items}]" if type(value) is list else f"({items})"
        if type(value) is dict and all(isinstance(key, str) for key in value):
            entries = (f"{key!r}: " + self._source(f"{name}_{key}", each) for key, each in value.items())
            return "{" + ", ".join(entries) + "}"
        if value is None or type(value) in (bool, int, float, str):
            return source(value)
        self.objects[identifier := self._identifier(name)] = value
        return identifier

    def _tensor(self, name: str, value: Any, parameter: str = "") -> str:
        dtype = str(value.dtype).removeprefix("torch.")
        if "complex" in dtype or not np.prod(value.shape):
            raise OracleError(f"the example's {name} is complex or empty; give it some real numbers")
        array = as_array(value).astype(np.int64 if re.match("bool|u?int", dtype) else np.float64)
        given = Given(array, dtype, bool(getattr(value, "requires_grad", False)), parameter)
        self.tensors[identifier := self._identifier(name)] = given
        self.packages.add(type(value).__module__.partition(".")[0].removesuffix("lib"))
        # Every framework gets booleans as integers.
        return f"{identifier} != 0" if dtype == "bool" else identifier

    def _identifier(self, name: str) -> str:
        identifier = re.sub(r"\W|^(?=\d)", "_", name)
        while identifier in (*self.tensors, *self.objects, *_RESERVED) or keyword.iskeyword(identifier):
            identifier += "_"
        return identifier

    def kind(self, name: str) -> Kind:
        """What the tensor `name` holds."""
        return Kind.BOOLEAN if self.tensors[name].dtype == "bool" else Kind.of(self.tensors[name].array.dtype)


def is_tensor(value: Any) -> bool:
    """Whether the `value` is an array of any library."""
    return hasattr(value, "shape") and hasattr(value, "dtype") and not isinstance(value, np.generic)


def _is_real_number(value: Any, parameter: Parameter | None) -> bool:
    is_declared = parameter is not None and parameter.annotation in (float, "float")
    return (isinstance(value, float) or (type(value) is int and is_declared)) and bool(np.isfinite(value))


def by_name(signature: Signature | None, given: Any) -> dict[str, Any]:
    """The arguments that are `given` as a dict, a tuple or one tensor, by their names in the `signature`."""
    parameters = signature.parameters.values() if signature else ()
    kinds = {each.kind for each in parameters} if signature else {Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD}
    names = [each.name for each in named(signature)]
    if isinstance(given, Mapping):
        for name in given if Parameter.VAR_KEYWORD not in kinds else ():
            if name not in names:
                raise unknown("parameter", str(name), names)
        return {str(name): value for name, value in given.items()}
    values = list(given) if isinstance(given, tuple | list) else [given]
    slots = [each.name for each in named(signature) if each.kind is not Parameter.KEYWORD_ONLY]
    if len(values) > len(slots) and Parameter.VAR_POSITIONAL not in kinds:
        raise OracleError(f"the example has {len(values)} arguments, and the function takes only {', '.join(slots)}")
    further = (*(() if slots else _POSITIONS), *(f"argument{at}" for at in range(len(slots) or 2, len(values))))
    return dict(zip((*slots, *further), values, strict=False))


def typed_in(signature: Signature | None, arguments: Mapping[str, Any]) -> dict[str, Any]:
    """The `arguments` as a person types them, with arrays for their lists. The first is always a tensor of reals.

    A number is a tensor too, unless the `signature` gives it a default or declares it a number.
    """
    parameters, found = {each.name: each for each in named(signature)}, {}
    first = next(iter(parameters or arguments), None)
    for name, value in arguments.items():
        own = parameters.get(name)
        is_data = own is not None and own.default is own.empty and own.annotation not in (int, float, "int", "float")
        is_numbers = isinstance(value, list) and not any(map(is_tensor, value))
        if name == first and (is_numbers or isinstance(value, int | float)):
            value = as_array(value).astype(float)
        elif is_numbers or (is_data and type(value) is float):
            value = as_array(value).astype(bool) if np.asarray(value).dtype == bool else as_array(value)
        found[name] = value
    return found
