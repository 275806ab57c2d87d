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
        """Whether it breaks no constraint."""
        return self.breaks is None

    @property
    def empty(self) -> bool:
        """Whether its first tensor has no elements."""
        return 0 in self.tensors[self.overload.main.name].shape

    @property
    def all_options(self) -> dict[str, Scalar]:
        """The options, with the defaults of those that are not passed."""
        return {**self.overload.defaults, **self.options}

    @property
    def arguments(self) -> dict[str, Any]:
        """All the arguments by name, in the op's order. In an ATen backward op, an absent tensor is None."""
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
        """The arguments that are not in `args`."""
        return dict(itertools.islice(self.arguments.items(), len(self.args), None))

    @property
    def signature(self) -> str:
        """Everything but the tensors' values. No two valid samples of one stream share it."""
        return ", ".join(
            f"{name}={_dtype_name(value)}{list(value.shape)}" if name in self.tensors else f"{name}={value!r}"
            for name, value in self.arguments.items()
        )

    def __repr__(self) -> str:
        return f"Sample({self.signature})" if self.valid else f"Sample({self.signature}; breaks {self.breaks})"


def _dtype_name(tensor: Any) -> str:
    return str(tensor.dtype).removeprefix("torch.")
