"""What an implementation declares that it does not handle."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, TypeVar

from oracle.dtypes import DType
from oracle.errors import OracleError, unknown

F = TypeVar("F")
_MAX_MULTIPLE = 1 << 14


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

    @classmethod
    def parse(cls, given: Mapping[str, Any]) -> "Limits":
        """From plain values, as in a configuration file. `ndim` and `dtypes` may be one value."""
        names = [each.name for each in fields(cls)]
        for name, value in given.items():
            if name not in names:
                raise unknown("limit", name, names)
            valid, example = _CHECKS[name]
            if not valid(value):
                raise OracleError(f"the limit {name} cannot be {value!r}; write it like {name}={example}")
        lists = {
            "ndim": tuple(_listed(given.get("ndim", ()))),
            "dtypes": tuple(map(DType.parse, _listed(given.get("dtypes", ())))),
        }
        ranges = given.get("range", {})
        return cls(**{**given, **lists, "range": ranges if isinstance(ranges, Mapping) else {"input": ranges}})


def limits(**declared: Any) -> Callable[[F], F]:
    """Declare a function's limits beside it: `@oracle.limits(ndim=2, contiguous=True)`."""
    parsed = Limits.parse(declared)

    def mark(function: F) -> F:
        function.oracle_limits = parsed  # type: ignore[attr-defined]
        return function

    return mark


def _listed(value: Any) -> Sequence[Any]:
    return value if isinstance(value, list | tuple) else [value]


def _is_range(value: Any) -> bool:
    numbers = [end for end in _listed(value) if isinstance(end, int | float) and not math.isnan(end)]
    return len(numbers) == len(_listed(value)) == 2 and numbers[0] <= numbers[1]


_CHECKS: dict[str, tuple[Callable[[Any], bool], str]] = {
    "ndim": (lambda value: all(type(each) is int and 0 <= each <= 8 for each in _listed(value)), "2"),
    "contiguous": (lambda value: isinstance(value, bool), "true"),
    "dtypes": (lambda value: True, "bfloat16"),
    "multiple": (
        lambda value: type(value) is int and 0 < value <= _MAX_MULTIPLE,
        f"128, up to {_MAX_MULTIPLE}",
    ),
    "range": (
        lambda value: all(map(_is_range, value.values())) if isinstance(value, Mapping) else _is_range(value),
        "[-30, 30]",
    ),
    "overwrites": (lambda value: isinstance(value, bool), "true"),
}
