"""The lines that measure a quantity, in terms of `call`, `vjp` and `jvp`. The adapter runs them, and a snippet quotes
the same text, so the two cannot differ.
"""

import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from types import CodeType

from oracle.adapters.framework import Call
from oracle.adapters.names import variable
from oracle.spec.case import Case, Variant
from oracle.spec.quantity import Mode, Quantity
from oracle.spec.units import COTANGENT, direction

#: The file name of a measurement's frames, which lie just outside the implementation's.
FILENAME = "<measurement>"


@dataclass(frozen=True)
class Measurement:
    """Source that measures one or more quantities of a call."""

    #: The name of the variable for each array that it uses, by the array's key in the case.
    variables: Mapping[str, str]
    statements: Sequence[str]
    #: The expression for what is measured.
    result: str

    @cached_property
    def definition(self) -> str:
        """The source of a function `measure`, which takes the arrays in the order of `variables`."""
        body = textwrap.indent("\n".join([*self.statements, f"return {self.result}"]), "    ")
        return f"def measure({', '.join(self.variables.values())}):\n{body}"

    @cached_property
    def _code(self) -> CodeType:
        return compile(self.definition, FILENAME, "exec")

    def function(self, call: Call, vjp: Call | None, jvp: Call | None) -> Call:
        """`measure`, for this `call` and a framework's `vjp` and `jvp`."""
        namespace = {"call": call, "vjp": vjp, "jvp": jvp}
        exec(self._code, namespace)
        measure = namespace["measure"]
        assert measure is not None
        return measure


def measurement_of(case: Case, quantity: Quantity, records_graph: bool) -> Measurement:
    """How to measure the `quantity` of the `case`, in a framework that does or does not record a graph."""
    if case.variant is Variant.ALL_GRADIENTS and quantity.mode is Mode.GRAD:
        arguments = tuple(name for name in case.overload.differentiable if name in case.tensors.keys() - case.frozen)
        every = all_gradients(tuple(case.tensors), arguments)
        return replace(every, result=f"pull(cotangent)[{arguments.index(quantity.arg)}]")
    return _measurement(tuple(case.tensors), case.overload.main.name, case.variant, quantity, records_graph)


@cache
def all_gradients(tensors: tuple[str, ...], arguments: tuple[str, ...]) -> Measurement:
    """The value of a call on the `tensors` and then the gradient of each of the `arguments`, from one backward pass."""
    statement = f"result, pull = {_vjp(tensors, *arguments)}"
    return Measurement(_variables(tensors) | {COTANGENT: "cotangent"}, [statement], "result, *pull(cotangent)")


@cache
def _measurement(
    tensors: tuple[str, ...], main: str, variant: Variant, quantity: Quantity, records_graph: bool
) -> Measurement:
    variables, name = _variables(tensors), variable(quantity.arg)
    if not quantity.like_output:
        variables[COTANGENT] = "cotangent"
    if quantity.direction:
        variables[direction(quantity.direction)] = "direction"
    if quantity.mode is Mode.VALUE:
        return Measurement(
            variables, [], f"{_vjp(tensors, main)}[0]" if variant is Variant.TRAINING else _call(tensors)
        )
    if quantity.mode is Mode.JVP and variant is Variant.DOUBLE_BACKWARD:
        # The gradient is linear in the cotangent, so any will do, and 0 is the one that code forgets.
        statements = [
            f"_, pull = {_vjp(tensors, quantity.arg)}",
            "_, pull_twice = vjp(lambda c: pull(c, create_graph=True)[0], cotangent * 0)",
        ]
        return Measurement(variables | {COTANGENT: "cotangent"}, statements, "pull_twice(direction)[0]")
    if quantity.mode is Mode.JVP:
        return Measurement(variables, [], f"jvp(lambda {name}: {_call(tensors)}, {name}, direction)")
    statements = [f"_, pull = {_vjp(tensors, quantity.along or quantity.arg)}"]
    if variant is Variant.SECOND_BACKWARD:
        statements.append("pull(cotangent, retain_graph=True)" if records_graph else "pull(cotangent)")
    if quantity.mode is Mode.GRAD:
        return Measurement(variables, statements, "pull(cotangent)[0]")
    statements.append("return pull(cotangent, create_graph=True)[0]" if records_graph else "return pull(cotangent)[0]")
    gradient = [f"def gradient({name}):", *(f"    {line}" for line in statements), ""]
    return Measurement(variables, [*gradient, f"_, pull = vjp(gradient, {name})"], "pull(direction)[0]")


def _variables(tensors: Sequence[str]) -> dict[str, str]:
    return {name: variable(name) for name in tensors}


def _call(tensors: Sequence[str]) -> str:
    return f"call({', '.join(map(variable, tensors))})"


def _vjp(tensors: Sequence[str], *arguments: str) -> str:
    names = ", ".join(map(variable, arguments))
    return f"vjp(lambda {names}: {_call(tensors)}, {names})"
