"""One call on a whole batch, for its value, with none of the copies that an ordinary case makes."""

import warnings
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np

from oracle.spec import guard
from oracle.spec.case import Case
from oracle.spec.dtypes import Array, DType
from oracle.spec.observation import Adapter, Failure, Reading
from oracle.spec.op import Options, Overload
from oracle.spec.quantity import VALUE
from oracle.spec.units import COTANGENT, Units

#: JAX takes a NumPy array without a copy only if it starts at a multiple of this many bytes.
_ALIGNMENT = 64


class WholeCase(Case):
    """Its arrays are already in the dtypes in which they are passed."""

    @classmethod
    def copied(cls, overload: Overload, dtype: DType, tensors: Mapping[str, Array], options: Options) -> "WholeCase":
        arrays = {
            name: _aligned(x, dtype.numpy if overload.tensors[name].real else np.int64) for name, x in tensors.items()
        }
        return cls(overload, dtype, {**arrays, COTANGENT: np.ones((), dtype.numpy)}, options, watched=False)

    def typed(self, key: str) -> Array:
        return self.arrays[key]

    @cached_property
    def units(self) -> Units:
        """Adapters want only the names from it, and laying the tensors out as units could copy them."""
        return Units(self.overload, dict.fromkeys(self.arrays, np.empty(0)), self.options)


def _aligned(array: Array, dtype: Any) -> Array:
    size = array.size * np.dtype(dtype).itemsize
    raw = np.empty(size + _ALIGNMENT, np.uint8)
    copy = raw[-raw.ctypes.data % _ALIGNMENT :][:size].view(dtype).reshape(array.shape)
    copy[...] = array
    return np.asarray(copy)


def whole_value(adapter: Adapter, case: WholeCase) -> Reading | Failure:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return guard.observe(adapter, case, [VALUE]).results[VALUE]
