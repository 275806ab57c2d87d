"""What an op is, as data.

An op is a function of one *unit*: a number for a pointwise op, a row of logits and its label for a classifier.
The axes inside a unit are its *core*; all others are *batch* axes. Batching, broadcasting, weights and
reductions are applied around the unit, once, for every op.
"""

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import cache, cached_property
from typing import Any, Protocol, TypeAlias, TypeVar

import numpy as np

from oracle.display import Displayed
from oracle.spec.domains import REAL, WEIGHT, Domain, Interval

#: An option's value. A tuple names several axes.
Scalar: TypeAlias = bool | int | float | str | tuple[int, ...] | None
Options: TypeAlias = Mapping[str, Scalar]
Shape: TypeAlias = tuple[int, ...]
T = TypeVar("T")

#: The small ones are powers of two, so that 1 - x is exact as long as it can be.
_SIZES = (2.0**-40, 2.0**-26, 2.0**-20, 2.0**-13, 2.0**-7, 0.125, 0.5, 1.0, 1.5, 3.0, 8.0, 32.0, 128.0)


class Batching(Enum):
    FULL = auto()  # has the whole batch shape
    BROADCAST = auto()  # broadcasts to it
    ONE_AXIS = auto()  # has its rank, and broadcasts along one axis at most; or lacks the last axis
    USUALLY_FULL = auto()  # may broadcast in a user's own batch, but no kernel owes that, so no generated case does
    SHARED = auto()  # has no batch axes
    OUTPUT = auto()  # like the forward op's output: shared under a reduction, else full


class Role(Enum):
    """What a tensor is in training. Only a trained one must get a gradient, but one that is returned must be right."""

    TRAINED = auto()  # logits, embeddings and a layer's weights
    LABEL = auto()  # a target, or a teacher's output
    MASK = auto()
    WEIGHT = auto()  # a factor of the loss, such as class weights
    CONSTANT = auto()  # anything else that is not trained, such as a reference model's output


@dataclass(frozen=True)
class Tensor:
    """A tensor argument of an op."""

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
    role: Role = Role.TRAINED
    #: What libraries call it, beside its own name.
    synonyms: tuple[str, ...] = ()
    #: Turns drawn numbers into valid ones where an interval cannot say what is valid, as with the corners of a box.
    arranged: Callable[[Any], Any] | None = None
    #: The norm that the op divides each of its rows by, from the rows and the options. Derivatives grow as it shrinks.
    norm: Callable[[Any, Options], Any] | None = None

    @property
    def real(self) -> bool:
        """Whether it holds real numbers, not integers."""
        return isinstance(self.domain, Interval)

    @property
    def continuous(self) -> bool:
        """Whether it is free to take any real number of an interval."""
        return isinstance(self.domain, Interval) and not self.domain.discrete and not self.derived

    @property
    def factor(self) -> bool:
        """Whether it only scales the result, as a weight or a cotangent does."""
        return isinstance(self.domain, Interval) and self.domain.factor

    def aligned(self, shape: Shape, batch: Shape) -> Shape:
        """Its `shape` with the last axis put back if it may lack that one, so that it broadcasts to `batch`."""
        return (*shape, 1) if self.batching is Batching.ONE_AXIS and len(shape) == len(batch) - 1 else shape

    def core_axes(self, ndim: int, options: Options) -> Shape:
        """Where its core axes sit when it has `ndim` axes, under the `options`."""
        if self.axes is None:
            return tuple(range(ndim - len(self.core), ndim))
        return invoke(self.axes, {**options, "ndim": ndim})


@dataclass(frozen=True)
class Option:
    """An argument of an op that is a number, a word or a flag."""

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
    #: Labels of this value are ignored, as with `ignore_index`.
    ignores: bool = False
    #: It says which library's definition is meant. No function is passed it, and only a user's pin changes it.
    stated: bool = False
    #: What libraries call it, beside its own name.
    synonyms: tuple[str, ...] = ()

    @property
    def values(self) -> tuple[Scalar, ...]:
        """The default, and then the other values to try."""
        return (self.default, *self.tries)

    @property
    def further(self) -> tuple[float, ...]:
        """More values of a real option: those that tempt a fast path, and some beyond its own, of both signs."""
        own = [value for value in self.values if isinstance(value, int | float) and value]
        if self.domain is None or not own or not self.explored:
            return ()
        sizes = [size for size in _SIZES if min(map(abs, own)) / 4096 <= size <= max(map(abs, own)) * 4]
        negative = (-0.5, -1.0, *(-size for size in sizes[-1:]))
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
ELEMENT_WEIGHT = Tensor("weight", WEIGHT, batching=Batching.BROADCAST, optional=True, grad=False, role=Role.WEIGHT)
CLASS_WEIGHT = Tensor("weight", WEIGHT, "C", Batching.SHARED, optional=True, grad=False, role=Role.WEIGHT)


def plain_divisor(reduction: str, count: int) -> int:
    """What the `reduction` of `count` units divides their sum by."""
    return count if reduction == "mean" else 1


def selector(name: str, value: Scalar, *, default: bool = False) -> Option:
    """The option that chooses an overload. Only the overload with torch's `default` value may leave it out."""
    return Option(name, value, (), required=not default, selects=True)


def along_dim(dim: int | Shape) -> Shape:
    """The core axes of an op that works along its option `dim`."""
    return dim if isinstance(dim, tuple) else (dim,)


def option_value(value: Any) -> Any:
    """An option's `value` as a user wrote it, with a list of axes as a tuple, and a list of one as that axis."""
    if not isinstance(value, list | tuple):
        return value
    return value[0] if len(value) == 1 else tuple(value)


def no_landmarks() -> Sequence[float]:
    """The landmarks of an op that is smooth everywhere."""
    return ()


def class_axis(ndim: int) -> Shape:
    """torch's (C), (N, C) and (N, C, d1, ...)."""
    return (min(1, ndim - 1),)


class WholeCall(Protocol):
    """The calls of a definition whose tensors have no batch axes. Plans and cases are those of `oracle.cases`."""

    @property
    def unchecked(self) -> Mapping[str, str]:
        """The modes of differentiation that its cases leave out, with the reason."""

    def typical_sizes(self, sizes: Mapping[str, int]) -> Mapping[str, int]:
        """The sizes at which the scale of a call of these `sizes` is measured."""

    def output_sizes(self, sizes: Mapping[str, int]) -> Mapping[str, int]:
        """The sizes of the output's axes, by letter, for these `sizes` of the tensors'."""

    def plain(self, plan: Any) -> Any:
        """An ordinary case of the `plan`."""

    def cases(self, plan: Any, *, every_shape: bool, is_definition: bool) -> Iterable[Any]:
        """The `plan`'s cases that are judged point by point.

        Unless `every_shape`, few have shapes of their own. `is_definition` says that the definition checks itself.
        """

    def workloads(self, plan: Any, divisor: int = 1) -> Iterable[Any]:
        """The `plan`'s workloads. Those that are drawn have their usual size over the `divisor`."""

    def smaller(self, case: Any) -> Iterable[Any]:
        """Parts of the `case` that are valid calls too."""


@dataclass(frozen=True, eq=False)
class Overload:
    """One way to call an op. Each function here receives, by name, the arguments that it names.

    The unit's result is multiplied by each weight that `definition` does not name.
    """

    parameters: tuple[Tensor | Option, ...]
    #: The textbook formula for one unit, on `oracle.exact` numbers. It is the authority.
    definition: Callable[..., Any]
    #: The stable float64 algorithm in JAX, on arrays with one leading batch axis. That of a shared tensor may be 1.
    stable: Callable[..., Any] | None = None
    #: Kinks, thresholds and poles of the main tensor's natural variable, from the options.
    landmarks: Callable[..., Sequence[float]] = no_landmarks
    #: What the units' results are divided by, as one number or one per unit. It may also name `count`,
    #: `batch` (the batch shape) and `xp` (NumPy or jax.numpy).
    divisor: Callable[..., Any] = plain_divisor
    #: The core axes of a unit's result. They sit where the main tensor's do.
    output: str = ""
    #: Core sizes from a wanted size of the main tensor's last core axis, where they are not all equal to it.
    sizes: Callable[[int], Mapping[str, int]] | None = None
    #: The core sizes that never vary.
    fixed: Mapping[str, int] = field(default_factory=dict)
    #: The allowed numbers of batch axes. With `range(1)`, the unit is the whole call.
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
    #: From a sampler to further units that are worth trying, each part as (units, *core) arrays by name.
    cases: Callable[..., Iterable[Mapping[str, Any]]] | None = None
    #: From a sampler, a regime, a count and the (units, *core) arrays that were drawn from the tensors' domains, to
    #: those of them that training would have changed. Without it, the main tensor moves towards its target.
    workload: Callable[..., Mapping[str, Any]] | None = None
    #: The core sizes of a batch of many rows and of a batch of wide rows, where `sizes` does not give real ones.
    workload_sizes: tuple[Mapping[str, int], Mapping[str, int]] | None = None
    #: Whether `stable` marks an intermediate that implementations hold in the dtype, such as a matmul's result.
    stores: bool = False
    #: If its unit is the whole call, what takes the place of the generic cases.
    whole: "WholeCall | None" = None
    #: Tells the overloads of one op apart.
    label: str = ""

    @property
    def screens_itself(self) -> bool:
        """Whether its float64 reference is the definition itself, as that of a recorded function is."""
        return self.stable is self.definition

    @cached_property
    def tensors(self) -> dict[str, Tensor]:
        """The tensor arguments by name, in order."""
        return {each.name: each for each in self.parameters if isinstance(each, Tensor)}

    @cached_property
    def options(self) -> dict[str, Option]:
        """The other arguments by name, in order."""
        return {each.name: each for each in self.parameters if isinstance(each, Option)}

    @cached_property
    def required(self) -> tuple[str, ...]:
        """The names of the tensors that every call passes."""
        return tuple(name for name, tensor in self.tensors.items() if not tensor.optional)

    @cached_property
    def optional(self) -> tuple[str, ...]:
        """Everything that a call may pass or leave out: options and optional tensors."""
        stated = {name for name, option in self.options.items() if option.stated}
        return tuple(each.name for each in self.parameters if each.name not in (*self.required, *stated))

    @cached_property
    def selectors(self) -> tuple[str, ...]:
        """The names of the options that choose this overload."""
        return tuple(name for name, option in self.options.items() if option.selects)

    @cached_property
    def main(self) -> Tensor:
        """The tensor that landmarks and findings are located by: the first that is not a factor."""
        return next(tensor for tensor in self.tensors.values() if not tensor.factor)

    @cached_property
    def differentiable(self) -> tuple[str, ...]:
        """The names of the tensors that have derivatives, the main one first."""
        names = [name for name, tensor in self.tensors.items() if tensor.grad and tensor.continuous]
        return tuple(sorted(names, key=lambda name: name != self.main.name))

    @cached_property
    def trained(self) -> tuple[str, ...]:
        """The tensors that an implementation must give a gradient. A backward op is not itself trained through."""
        if self.backward:
            return ()
        return tuple(name for name in self.differentiable if self.tensors[name].role is Role.TRAINED)

    @cached_property
    def labels(self) -> Tensor | None:
        """The tensor of targets, if there is one."""
        return next((tensor for tensor in self.tensors.values() if tensor.role is Role.LABEL), None)

    @cached_property
    def ignore_option(self) -> str:
        """The name of the option whose value marks an ignored label, or "" if there is none."""
        return next((name for name, option in self.options.items() if option.ignores), "")

    def ignored_label(self, options: Options) -> Scalar:
        """The label that is ignored under the `options`, or None."""
        return options.get(self.ignore_option)

    @cached_property
    def defaults(self) -> Options:
        """Each option's default."""
        return {name: option.default for name, option in self.options.items()}

    @cached_property
    def result(self) -> Tensor:
        """The unreduced output, described like an argument."""
        return Tensor("output", core=self.output, axes=self.main.axes if self.output else None)

    def reduction(self, options: Options) -> str:
        """The reduction that the `options` ask for, as a word."""
        value = options.get("reduction", "none")
        return REDUCTION_CODES[value] if isinstance(value, int) else str(value)

    def summed(self, options: Options) -> bool:
        """Whether the units' results are added up under the `options`."""
        return not self.backward and self.reduction(options) != "none"

    def shared(self, tensor: Tensor, options: Options) -> bool:
        """Whether all units have the same `tensor` under the `options`."""
        if tensor.batching is Batching.OUTPUT:
            return self.reduction(options) != "none"
        return tensor.batching is Batching.SHARED

    def batch(self, count: int) -> Shape:
        """The plainest batch shape for so many units."""
        return (*(1,) * (self.ranks.start - 1), count) if self.ranks.stop > 1 else ()

    def core_sizes(self, width: int) -> dict[str, int]:
        """The size of each core axis, by letter, for a wanted `width`."""
        letters = "".join(tensor.core for tensor in self.tensors.values())
        return {**dict.fromkeys(letters, width), **(self.sizes(width) if self.sizes else {}), **self.fixed}

    def with_output_sizes(self, sizes: dict[str, int]) -> dict[str, int]:
        """The `sizes` of the tensors' axes, and those of the output's that follow from them."""
        return {**sizes, **self.whole.output_sizes(sizes)} if self.whole else sizes

    def apply(self, function: Callable[..., Any], arguments: Mapping[str, Any]) -> Any:
        """Call the definition or the stable form, with absent tensors as None, and apply the weight."""
        named = {**dict.fromkeys(self.tensors), **arguments}
        result = invoke(function, named)
        for name, tensor in self.tensors.items():
            is_named = {name, "**"} & set(parameter_names(function))
            if tensor.role is Role.WEIGHT and named[name] is not None and not is_named:
                result = result * named[name]
        return result


@dataclass(frozen=True, eq=False)
class Op(Displayed):
    """A loss or an activation, with each way to call it."""

    name: str
    overloads: tuple[Overload, ...]
    #: The torch name first, if it differs; then the ATen name and any others.
    aliases: tuple[str, ...] = ()
    #: If users' functions do not take an overload's arguments as they are: from a loaded function, the overload, the
    #: function's own names for arguments and the pinned values, to a loaded function that does.
    adapt: Callable[..., Any] | None = None

    def __repr__(self) -> str:
        return f"<op {self.name}: {self.formula}>"

    @property
    def formula(self) -> str:
        """The formula, as the first paragraph of the definition's docstring has it."""
        return (inspect.getdoc(self.overloads[0].definition) or "").partition("\n\n")[0]

    @property
    def optional(self) -> tuple[str, ...]:
        """The names of the options and optional tensors of every overload."""
        return tuple(dict.fromkeys(name for each in self.overloads for name in (*each.optional, *each.options)))


@cache
def parameter_names(function: Callable[..., Any]) -> tuple[str, ...]:
    """Its parameters; "**" stands for one that takes every keyword."""
    parameters = inspect.signature(function).parameters.values()
    return tuple("**" if each.kind is each.VAR_KEYWORD else each.name for each in parameters)


def invoke(function: Callable[..., T], available: Mapping[str, Any]) -> T:
    """Call a function of the spec with the arguments that it names."""
    names = parameter_names(function)
    return function(**{key: value for key, value in available.items() if key in names or "**" in names})
