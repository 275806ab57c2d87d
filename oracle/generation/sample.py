"""One generated call."""

import itertools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any

from oracle.adapters.registry import find_backend
from oracle.dtypes import Array, DType
from oracle.errors import OracleError, unknown
from oracle.lazy import x64_is_on
from oracle.spec import Form, Options, Scalar, Shape


@dataclass(frozen=True, eq=False, slots=True)
class Sample:
    """Call a function with it: `function(*sample.args, **sample.kwargs)`."""

    form: Form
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
        return 0 in self.tensors[self.form.main.name].shape

    @property
    def all_options(self) -> dict[str, Scalar]:
        """With the defaults of those that are not passed."""
        return {**self.form.defaults, **self.options}

    @property
    def arguments(self) -> dict[str, Any]:
        """By name, in the op's order. ATen's backward ops have no defaults, so an absent tensor is None there."""
        given = {**self.tensors, **self.options}
        names = (each.name for each in self.form.parameters)
        return {name: given.get(name) for name in names if name in given or self.form.backward}

    @property
    def args(self) -> tuple[Any, ...]:
        """The leading required tensors."""
        leading = itertools.takewhile(lambda each: each.name in self.form.required, self.form.parameters)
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

    def to(self, framework: str) -> "Sample":
        """From NumPy's arrays to "torch" or "jax" ones, bit for bit."""
        convert = converter(framework)
        tensors = {name: convert(array) for name, array in self.tensors.items()}
        return Sample(self.form, self.dtype, tensors, self.options, self.shape, self.breaks)

    def __repr__(self) -> str:
        return f"Sample({self.signature}{f'; breaks {self.breaks}' * (not self.valid)})"


def _dtype_name(tensor: Any) -> str:
    return str(tensor.dtype).removeprefix("torch.")


@cache
def converter(framework: str) -> Callable[[Array], Any]:
    match framework.strip().lower():
        case "numpy":
            return lambda array: array
        case "torch":
            find_backend("torch").check_installed()
            from oracle.adapters.torch_eager import to_torch

            return to_torch
        case "jax":
            return _to_jax
    raise unknown("framework", framework, ("numpy", "torch", "jax"))


def _to_jax(array: Array) -> Any:
    import jax

    if array.dtype == DType.FLOAT64.numpy:
        require_x64()
    return jax.device_put(array)


def require_x64() -> None:
    if not x64_is_on():
        raise OracleError('JAX would round float64 to float32; call jax.config.update("jax_enable_x64", True) first')
