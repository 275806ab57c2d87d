"""A generated call as users get it, with the arrays of their framework."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

from oracle.adapters.frameworks import find_framework
from oracle.cases.generated.call import GeneratedCall
from oracle.errors import OracleError
from oracle.lazy import x64_is_on
from oracle.spec.dtypes import Array, DType


@dataclass(frozen=True, eq=False, slots=True, repr=False)
class Sample(GeneratedCall):
    """Call a function with it: `function(*sample.args, **sample.kwargs)`."""

    def to(self, framework: str) -> "Sample":
        """The same sample of NumPy arrays with those of the `framework`, bit for bit."""
        return sample_of(self, framework)


def sample_of(call: GeneratedCall, framework: str) -> Sample:
    """The `call`, with its NumPy arrays converted to those of the `framework`."""
    convert = converter(framework)
    tensors = {name: convert(array) for name, array in call.tensors.items()}
    return Sample(call.overload, call.dtype, tensors, call.options, call.shape, call.breaks)


@cache
def converter(framework: str) -> Callable[[Array], Any]:
    """The function that turns a NumPy array into one of the `framework`, bit for bit."""
    name = framework.strip().lower()
    from_numpy = find_framework(name)().from_numpy

    def convert(array: Array) -> Any:
        if name == "jax" and array.dtype == DType.FLOAT64.numpy:
            require_x64()
        return from_numpy(array)

    return convert


def require_x64() -> None:
    """Raise `OracleError` unless JAX can hold float64."""
    if not x64_is_on():
        raise OracleError('JAX would round float64 to float32; call jax.config.update("jax_enable_x64", True) first')
