"""What an implementation declares that it does not handle."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, TypeVar

from oracle.errors import OracleError, unknown
from oracle.spec.dtypes import DType
from oracle.spec.op import Op, Overload

F = TypeVar("F")
_MAX_MULTIPLE = 1 << 14
_MAX_WIDTH = 1 << 18
#: As a key of `range`: every real tensor that has no range of its own.
EVERY = "*"


@dataclass(frozen=True)
class Limits:
    """Cases outside them are reshaped to fit, or left out and listed in the report."""

    #: The numbers of dimensions that the first tensor may have.
    ndim: Sequence[int] = ()
    contiguous: bool = False
    dtypes: Sequence[DType] = ()
    #: The first tensor's last dimension, or a row op's class dimension, is a multiple of this.
    multiple: int = 1
    #: For each tensor, its smallest and largest value.
    range: Mapping[str, Sequence[float]] = field(default_factory=dict)
    #: It may write into its tensors.
    overwrites: bool = False
    #: A word from the label of the one overload that it takes, such as "indices".
    form: str = ""
    #: Its labels are never soft.
    hard_labels: bool = False
    #: No tensor is empty.
    nonempty: bool = False
    #: The size of the dimension that `multiple` is of, and its largest size. 0 leaves it free.
    width: int = 0
    max_width: int = 0
    #: The most elements in the first tensor. 0 leaves it free.
    max_size: int = 0
    #: The backward pass may be made only once for each forward pass.
    single_backward: bool = False
    #: The tensors that get no gradient.
    frozen: Sequence[str] = ()

    def __post_init__(self) -> None:
        """Plain values will do, as in a configuration file. `ndim`, `dtypes` and `frozen` may be one value."""
        for name, (valid, example) in _CHECKS.items():
            if not valid(value := getattr(self, name)):
                raise OracleError(f"the limit {name} cannot be {value!r}; write it like {name}={example}")
        ranges = self.range if isinstance(self.range, Mapping) else {EVERY: self.range}
        object.__setattr__(self, "ndim", tuple(_listed(self.ndim)))
        object.__setattr__(self, "dtypes", tuple(map(DType.parse, _listed(self.dtypes))))
        object.__setattr__(self, "range", dict(ranges))
        object.__setattr__(self, "frozen", tuple(_listed(self.frozen)))
        widths = [each for each in (self.width, self.max_width, self.max_size) if each]
        if self.width % self.multiple or min(widths, default=self.multiple) < max(self.multiple, self.width):
            raise OracleError("no size fits the limits multiple, width, max_width and max_size together; drop one")

    @classmethod
    def parse(cls, given: Mapping[str, Any]) -> "Limits":
        """The limits that are `given` by name, as in a configuration file."""
        names, spellings = [each.name for each in fields(cls)], {"dtype": "dtypes"}
        for name in given:
            if name not in (*names, *spellings):
                raise unknown("limit", name, names)
        return cls(**{spellings.get(name, name): value for name, value in given.items()})

    def updated(self, other: "Limits") -> "Limits":
        """These limits, with each one that the `other` sets in place of its own."""
        given = {name: value for name, value in vars(other).items() if value != getattr(Limits(), name)}
        return replace(self, **{**given, "range": {**self.range, **other.range}})

    def for_overload(self, overload: Overload) -> "Limits":
        """The limits with the `overload`'s own names. `input` is its first tensor, whatever it calls that."""
        first = "input" if "input" in overload.tensors else overload.main.name
        named = {first if name == "input" else name: ends for name, ends in self.range.items() if name != EVERY}
        reals = [name for name, tensor in overload.tensors.items() if tensor.real and not tensor.derived]
        shared = dict.fromkeys(reals, self.range[EVERY]) if EVERY in self.range else {}
        return replace(self, range=shared | named)

    def spelled(self, name: str) -> str:
        """The limit `name` as `--limit` takes it."""
        value = getattr(self, name)
        if isinstance(value, bool):
            return name
        if isinstance(value, tuple):
            return f"{name}={value[0]}" if len(value) == 1 else f"{name}=[{','.join(map(str, value))}]"
        return f"{name}={value}"

    def stored(self, name: str) -> str:
        """The limit `name` with its value, as reports and baselines name what it leaves out."""
        value = getattr(self, name)
        return f"{name}={', '.join(map(str, value)) if isinstance(value, tuple) else value}"

    def overloads_of(self, op: Op) -> list[Overload]:
        """The overloads of the `op` that `form` leaves."""
        if len(op.overloads) == 1:
            return list(op.overloads)
        if not (found := [overload for overload in op.overloads if self.form.lower() in overload.label]):
            raise unknown(f"form of {op.name} called", self.form, (overload.label for overload in op.overloads))
        return found


def limits(**declared: Any) -> Callable[[F], F]:
    """Declare a function's limits beside it: `@oracle.limits(ndim=2, contiguous=True)`."""
    parsed = Limits.parse(declared)

    def mark(function: F) -> F:
        function.oracle_limits = parsed  # type: ignore[attr-defined]
        return function

    return mark


def declared_on(function: Any) -> Limits:
    """Those of a function, or of what it is a method or a partial application of."""
    while function is not None and not hasattr(function, "oracle_limits"):
        function = getattr(function, "__self__", None) or getattr(function, "func", None)
    return getattr(function, "oracle_limits", Limits())


def _listed(value: Any) -> Sequence[Any]:
    return value if isinstance(value, list | tuple) else [value]


def _is_range(value: Any) -> bool:
    numbers = [end for end in _listed(value) if isinstance(end, int | float) and not math.isnan(end)]
    return len(numbers) == len(_listed(value)) == 2 and numbers[0] <= numbers[1]


_CHECKS: dict[str, tuple[Callable[[Any], bool], str]] = {
    "ndim": (lambda value: all(type(each) is int and 0 <= each <= 8 for each in _listed(value)), "2"),
    **dict.fromkeys(
        ("contiguous", "overwrites", "hard_labels", "nonempty", "single_backward"),
        (lambda value: isinstance(value, bool), "true"),
    ),
    "width": (lambda value: type(value) is int and 0 <= value <= _MAX_WIDTH, f"4096, up to {_MAX_WIDTH}"),
    **dict.fromkeys(("max_width", "max_size"), (lambda value: type(value) is int and value >= 0, "65536")),
    "frozen": (lambda value: all(isinstance(each, str) for each in _listed(value)), "linear_weight"),
    "dtypes": (lambda value: True, "bfloat16"),
    "multiple": (
        lambda value: type(value) is int and 0 < value <= _MAX_MULTIPLE,
        f"128, up to {_MAX_MULTIPLE}",
    ),
    "range": (
        lambda value: all(map(_is_range, value.values())) if isinstance(value, Mapping) else _is_range(value),
        "[-30, 30]",
    ),
    "form": (lambda value: isinstance(value, str), "indices"),
}
