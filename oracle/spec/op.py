"""What an op is, as data.

An op is a function of one *unit*: a number for a pointwise op, a row of logits and its label for a classifier.
The axes inside a unit are its *core*; all others are *batch* axes. Batching, broadcasting, weights and
reductions are applied around the unit, once, for every op.
"""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from functools import cache, cached_property
from typing import Any, TypeAlias, TypeVar

import numpy as np

from oracle.display import Displayed
from oracle.spec.domains import REAL, WEIGHT, Domain, Interval

Scalar: TypeAlias = bool | int | float | str | None
Options: TypeAlias = Mapping[str, Scalar]
Shape: TypeAlias = tuple[int, ...]
T = TypeVar("T")

#: The small ones are powers of two, so that 1 - x is exact as long as it can be.
_SIZES = (2.0**-40, 2.0**-26, 2.0**-20, 2.0**-13, 2.0**-7, 0.125, 0.5, 1.0, 1.5, 3.0, 8.0, 32.0, 128.0)


class Batching(Enum):
    FULL = auto()  # has the whole batch shape
    BROADCAST = auto()  # broadcasts to it
    ONE_AXIS = auto()  # has its rank, and broadcasts along one axis at most
    SHARED = auto()  # has no batch axes
    OUTPUT = auto()  # like the forward op's output: shared under a reduction, else full


@dataclass(frozen=True)
class Tensor:
    name: str
    domain: Domain = REAL
    #: One letter per core axis. Equal letters mean equal sizes.
    core: str = ""
    batching: Batching = Batching.FULL
    optional: bool = False
    #: Whether torch differentiates with respect to it. Integers and discrete labels never are.
    grad: bool = True
    #: Where the core axes sit, from `ndim` and any option. The default is last.
    axes: Callable[..., Shape] | None = None
    #: The op depends on this tensor only through its distance from another tensor, or from its own "max".
    relative_to: str | None = None
    #: -inf is ordinary input here: a masked logit or log-probability.
    masked: bool = False
    #: A factor that weighs only a part of the result, so that the op's scale never falls with it.
    partial: bool = False
    #: A by-product of the forward pass, which a backward op is handed: a function of the options and other tensors.
    derived: Callable[..., Any] | None = None

    @property
    def real(self) -> bool:
        return isinstance(self.domain, Interval)

    @property
    def continuous(self) -> bool:
        return isinstance(self.domain, Interval) and not self.domain.discrete and not self.derived

    @property
    def factor(self) -> bool:
        return isinstance(self.domain, Interval) and self.domain.factor

    def core_axes(self, ndim: int, options: Options) -> Shape:
        if self.axes is None:
            return tuple(range(ndim - len(self.core), ndim))
        return invoke(self.axes, {**options, "ndim": ndim})


@dataclass(frozen=True)
class Option:
    name: str
    default: Scalar
    #: The other values to try: degenerate ones, and ones far from the default. Without a domain, and unless
    #: the option is an integer, these and the default are the only valid values.
    tries: tuple[Scalar, ...]
    #: Makes it a real number, which the definition receives exactly.
    domain: Interval | None = None
    #: torch has no default: ours is always passed.
    required: bool = False
    #: An integer option that takes only the listed values.
    closed: bool = False
    #: Its value tells this overload of the op from the others, as when it changes a tensor's domain.
    selects: bool = False
    #: Whether `further` values are safe to try. A user's formula may hold for less than its domain says.
    explored: bool = True

    @property
    def values(self) -> tuple[Scalar, ...]:
        return (self.default, *self.tries)

    @property
    def further(self) -> tuple[float, ...]:
        """More values of a real option: those that tempt a fast path, and some beyond its own, of their signs."""
        own = [value for value in self.values if isinstance(value, int | float) and value]
        if self.domain is None or not own or not self.explored:
            return ()
        sizes = [size for size in _SIZES if min(map(abs, own)) / 4096 <= size <= max(map(abs, own)) * 4]
        negative = (-1.0, *(-size for size in sizes[-1:])) if min(own) < 0 else ()
        # 2^-7 is the smallest that bfloat16 keeps beside 1.
        middle = (size for size in sizes if 0.5 <= size <= 1.5 or size == 2.0**-7)
        found = sorted({*negative, 0.0, *sizes[:1], *middle, *sizes[-1:]})
        return tuple(value for value in found if value not in self.values and self.domain.contains(np.asarray(value)))


@dataclass(frozen=True)
class Rule:
    """A constraint between options. `broken` holds option values that break it alone."""

    name: str
    holds: Callable[..., bool]
    broken: Options


REDUCTION = Option("reduction", "mean", ("none", "sum"))
#: ATen's integer codes are positions in this tuple.
REDUCTION_CODES = ("none", "mean", "sum")
ELEMENT_WEIGHT = Tensor("weight", WEIGHT, batching=Batching.BROADCAST, optional=True, grad=False)
CLASS_WEIGHT = Tensor("weight", WEIGHT, "C", Batching.SHARED, optional=True, grad=False)


def plain_divisor(reduction: str, count: int) -> int:
    return count if reduction == "mean" else 1


def selector(name: str, value: Scalar, *, default: bool = False) -> Option:
    """The option that chooses an overload. Only the overload with torch's `default` value may leave it out."""
    return Option(name, value, (), required=not default, selects=True)


def along_dim(dim: int) -> Shape:
    return (dim,)


def bounded() -> int:
    """The scale of an op whose value and derivatives are never large."""
    return 1


def product_gain(size: Any) -> Any:
    """The slope of a sigmoid is a difference from 1, whose rounding a factor x magnifies until it saturates."""
    return np.where(size < 40, np.maximum(1, size / 2), 1)


def no_landmarks() -> Sequence[float]:
    return ()


def class_axis(ndim: int) -> Shape:
    """torch's (C), (N, C) and (N, C, d1, ...)."""
    return (min(1, ndim - 1),)


@dataclass(frozen=True, eq=False)
class Overload:
    """One way to call an op. Each function here receives, by name, the arguments that it names.

    If `definition` does not name `weight`, the unit's result is multiplied by it.
    """

    parameters: tuple[Tensor | Option, ...]
    #: The textbook formula for one unit, on `oracle.exact` numbers. It is the authority.
    definition: Callable[..., Any]
    #: The stable float64 algorithm in JAX, on arrays with one leading batch axis.
    stable: Callable[..., Any] | None = None
    #: Kinks, thresholds and poles of the main tensor's natural variable, from the options.
    landmarks: Callable[..., Sequence[float]] = no_landmarks
    #: What the units' results are divided by, as one number or one per unit. It may also name `count`,
    #: `batch` (the batch shape) and `xp` (NumPy or jax.numpy).
    divisor: Callable[..., Any] = plain_divisor
    #: The size of a typical result per unit, before weights; may name `order` (0 for the value) and `size`,
    #: the largest natural variable. The default is max(1, size) for the value and 1 for derivatives.
    scale: Callable[..., Any] | None = None
    #: The core axes of a unit's result. They sit where the main tensor's do.
    output: str = ""
    #: Core sizes from a wanted size of the main tensor's last core axis, where they are not all equal to it.
    sizes: Callable[[int], Mapping[str, int]] | None = None
    #: The allowed numbers of batch axes.
    ranks: range = range(7)
    #: The widest core to generate, for definitions whose cost grows faster than their input.
    widest: int = 1 << 18
    #: Whether a batch may have no units.
    empty: bool = True
    rules: tuple[Rule, ...] = ()
    #: The highest derivative that torch offers.
    order: int = 2
    #: A backward op: its `reduction` sets the divisor, and nothing is summed.
    backward: bool = False
    #: ATen takes its arguments on trust, so an invalid call of ATen's own kernel can crash the process.
    trusting: bool = False
    #: Tells the overloads of one op apart.
    label: str = ""

    @cached_property
    def tensors(self) -> dict[str, Tensor]:
        return {each.name: each for each in self.parameters if isinstance(each, Tensor)}

    @cached_property
    def options(self) -> dict[str, Option]:
        return {each.name: each for each in self.parameters if isinstance(each, Option)}

    @cached_property
    def required(self) -> tuple[str, ...]:
        return tuple(name for name, tensor in self.tensors.items() if not tensor.optional)

    @cached_property
    def optional(self) -> tuple[str, ...]:
        """Everything that a call may leave out: options and optional tensors."""
        return tuple(each.name for each in self.parameters if each.name not in self.required)

    @cached_property
    def selectors(self) -> tuple[str, ...]:
        return tuple(name for name, option in self.options.items() if option.selects)

    @cached_property
    def main(self) -> Tensor:
        """The tensor that landmarks and findings are located by: the first that is not a factor."""
        return next(tensor for tensor in self.tensors.values() if not tensor.factor)

    @cached_property
    def differentiable(self) -> tuple[str, ...]:
        names = [name for name, tensor in self.tensors.items() if tensor.grad and tensor.continuous]
        return tuple(sorted(names, key=lambda name: name != self.main.name))

    @cached_property
    def defaults(self) -> Options:
        return {name: option.default for name, option in self.options.items()}

    @cached_property
    def result(self) -> Tensor:
        """The unreduced output, described like an argument."""
        return Tensor("output", core=self.output, axes=self.main.axes if self.output else None)

    def reduction(self, options: Options) -> str:
        value = options.get("reduction", "none")
        return REDUCTION_CODES[value] if isinstance(value, int) else str(value)

    def summed(self, options: Options) -> bool:
        return not self.backward and self.reduction(options) != "none"

    def shared(self, tensor: Tensor, options: Options) -> bool:
        if tensor.batching is Batching.OUTPUT:
            return self.reduction(options) != "none"
        return tensor.batching is Batching.SHARED

    def batch(self, count: int) -> Shape:
        """The plainest batch shape for so many units."""
        return (*(1,) * (self.ranks.start - 1), count) if self.ranks.stop > 1 else ()

    def core_sizes(self, width: int) -> dict[str, int]:
        letters = "".join(tensor.core for tensor in self.tensors.values())
        return {**dict.fromkeys(letters, width), **(self.sizes(width) if self.sizes else {})}

    def apply(self, function: Callable[..., Any], arguments: Mapping[str, Any]) -> Any:
        """Call the definition or the stable form, with absent tensors as None, and apply the weight."""
        named = {**dict.fromkeys(self.tensors), **arguments}
        result = invoke(function, named)
        if named.get("weight") is not None and not {"weight", "**"} & set(parameter_names(function)):
            return result * named["weight"]
        return result


@dataclass(frozen=True, eq=False)
class Op(Displayed):
    name: str
    overloads: tuple[Overload, ...]
    #: The torch name first, if it differs; then the ATen name and any others.
    aliases: tuple[str, ...] = ()

    def __repr__(self) -> str:
        return f"<op {self.name}: {self.formula}>"

    @property
    def formula(self) -> str:
        return (inspect.getdoc(self.overloads[0].definition) or "").partition("\n\n")[0]

    @property
    def optional(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(name for overload in self.overloads for name in overload.optional))


@cache
def parameter_names(function: Callable[..., Any]) -> tuple[str, ...]:
    """Its parameters; "**" stands for one that takes every keyword."""
    parameters = inspect.signature(function).parameters.values()
    return tuple("**" if each.kind is each.VAR_KEYWORD else each.name for each in parameters)


def invoke(function: Callable[..., T], available: Mapping[str, Any]) -> T:
    """Call a function of the spec with the arguments that it names."""
    names = parameter_names(function)
    return function(**{key: value for key, value in available.items() if key in names or "**" in names})
