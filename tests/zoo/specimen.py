"""The fault zoo's register: implementations that are known to be faulty, and known to be correct."""

from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class Specimen:
    op: str
    function: Callable
    #: For a faulty one, the causes that its failing findings must name, and a quantity that must fail.
    signs: tuple[str, ...] = ()
    quantity: str = "value"
    dtype: str = "float32"
    strict: bool = False

    def __str__(self):
        return f"{self.op}-{self.function.__name__}"


FAULTY: list[Specimen] = []
CORRECT: list[Specimen] = []


def faulty(op, signs, quantity="value", **settings):
    def register(function):
        FAULTY.append(Specimen(op, function, tuple(signs.split()), quantity, **settings))
        return function

    return register


def correct(op, **settings):
    def register(function):
        CORRECT.append(Specimen(op, function, **settings))
        return function

    return register


def reduce(losses, reduction):
    return losses if reduction == "none" else losses.mean() if reduction == "mean" else losses.sum()


def widened(x):
    """Half precision is computed in float32, as kernels do."""
    return x.float() if x.element_size() < 4 else x
