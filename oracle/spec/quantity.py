"""The things that are measured on a call: its value and its derivatives."""

from collections.abc import Collection
from dataclasses import dataclass
from enum import StrEnum
from functools import cached_property

from oracle.spec.op import Overload

#: The key of the incoming gradient, beside the tensors' names.
COTANGENT = "cotangent"


def direction(name: str) -> str:
    """The key of the direction along which the tensor `name` is differentiated."""
    return f"direction:{name}"


class Mode(StrEnum):
    """The value, or a way to differentiate it."""

    VALUE = "value"
    GRAD = "grad"
    JVP = "jvp"
    HESS = "hess"

    @cached_property
    def order(self) -> int:
        """The order of the derivative, and 0 for the value."""
        return {Mode.VALUE: 0, Mode.HESS: 2}.get(self, 1)


@dataclass(frozen=True)
class Quantity:
    """With L = sum(cotangent * output), and a direction v for each argument:

    grad is dL/d`arg`; jvp is the output's change along v[`arg`]; hess is d/d`arg` of (dL/d`along` . v[`along`]).
    """

    mode: Mode
    arg: str = ""
    along: str = ""

    @cached_property
    def name(self) -> str:
        """The name in reports. A mixed second derivative counts towards `hess:<arg>`."""
        return f"{self.mode}:{self.arg}" if self.arg else str(self.mode)

    @cached_property
    def like_output(self) -> bool:
        """Whether it has the output's shape, not an argument's."""
        return self.mode in (Mode.VALUE, Mode.JVP)

    @cached_property
    def direction(self) -> str:
        """The argument whose direction it uses, if any."""
        return self.arg if self.mode is Mode.JVP else self.along

    @cached_property
    def seeds(self) -> tuple[str, ...]:
        """The keys of the cotangent and the direction, as far as it uses them."""
        cotangent = () if self.like_output else (COTANGENT,)
        return (*cotangent, direction(self.direction)) if self.direction else cotangent


VALUE = Quantity(Mode.VALUE)


def quantities_of(
    overload: Overload, given: Collection[str], modes: Collection[Mode] = tuple(Mode)
) -> tuple[Quantity, ...]:
    """Every quantity of a call that passes the tensors in `given`."""
    names = [name for name in overload.differentiable if name in given]
    every = [
        VALUE,
        *(Quantity(kind, name) for kind in (Mode.GRAD, Mode.JVP) for name in names),
        *(Quantity(Mode.HESS, name, along) for name in names for along in dict.fromkeys((name, names[0]))),
    ]
    return tuple(quantity for quantity in every if quantity.mode in modes and quantity.mode.order <= overload.order)
