"""One generated call."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from oracle.spec.dtypes import DType
from oracle.spec.op import Options, Overload, Scalar, Shape


@dataclass(frozen=True, eq=False, slots=True)
class GeneratedCall:
    """The arguments of one call, valid or not."""

    overload: Overload
    dtype: DType
    #: The tensors that are passed, each with memory of its own.
    tensors: Mapping[str, Any]
    #: The options that are passed.
    options: Options
    #: The shape of the result; for an invalid sample, that of the valid one that it was made from.
    shape: Shape
    #: The one constraint that an invalid sample breaks, such as "target.shape".
    breaks: str | None = None

    @property
    def valid(self) -> bool:
        return self.breaks is None

    @property
    def empty(self) -> bool:
        return 0 in self.tensors[self.overload.main.name].shape

    @property
    def all_options(self) -> dict[str, Scalar]:
        """With the defaults of those that are not passed."""
        return {**self.overload.defaults, **self.options}

    @property
    def arguments(self) -> dict[str, Any]:
        """By name, in the op's order. ATen's backward ops have no defaults, so an absent tensor is None there."""
        given = {**self.tensors, **self.options}
        names = (each.name for each in self.overload.parameters)
        return {name: given.get(name) for name in names if name in given or self.overload.backward}

    @property
    def args(self) -> tuple[Any, ...]:
        """The leading required tensors."""
        leading = itertools.takewhile(lambda each: each.name in self.overload.required, self.overload.parameters)
        return tuple(self.tensors[each.name] for each in leading)

    @property
    def kwargs(self) -> dict[str, Any]:
        return dict(itertools.islice(self.arguments.items(), len(self.args), None))

    @property
    def signature(self) -> str:
        """Everything but the tensors' values. No two valid samples of one stream share it."""
        return ", ".join(
            f"{name}={_dtype_name(value)}{list(value.shape)}" if name in self.tensors else f"{name}={value!r}"
            for name, value in self.arguments.items()
        )

    def __repr__(self) -> str:
        return f"Sample({self.signature}{f'; breaks {self.breaks}' * (not self.valid)})"


def _dtype_name(tensor: Any) -> str:
    return str(tensor.dtype).removeprefix("torch.")
