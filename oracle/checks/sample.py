"""A generated call as users get it, with the arrays of their framework."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

from oracle.adapters.registry import find_backend
from oracle.cases.generated.call import GeneratedCall
from oracle.errors import OracleError, unknown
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
