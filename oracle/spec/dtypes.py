"""Floating-point formats. Numbers travel as float64 arrays that the format holds exactly."""

from enum import StrEnum
from functools import cached_property
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np
from numpy.typing import ArrayLike, NDArray

from oracle.errors import unknown

Array: TypeAlias = NDArray[Any]


class DType(StrEnum):
    FLOAT8_E4M3FN = "float8_e4m3fn"
    FLOAT8_E5M2 = "float8_e5m2"
    FLOAT16 = "float16"
    BFLOAT16 = "bfloat16"
    FLOAT32 = "float32"
    FLOAT64 = "float64"

    @classmethod
    def parse(cls, name: object) -> "DType":
        """From a name, or from a NumPy, JAX or torch dtype."""
        text = getattr(name, "__name__", str(name)).removeprefix("torch.").strip().lower()
        try:
            return cls(_NICKNAMES.get(text, text))
        except ValueError:
            raise unknown("dtype", text, map(str, cls)) from None

    @cached_property
    def numpy(self) -> np.dtype[Any]:
        return np.dtype(getattr(ml_dtypes, self.value, self.value))

    @cached_property
    def eps(self) -> float:
        return float(ml_dtypes.finfo(self.numpy).eps)

    @cached_property
    def tiny(self) -> float:
        """The smallest normal number."""
        return float(ml_dtypes.finfo(self.numpy).smallest_normal)

    @cached_property
    def max(self) -> float:
        return float(ml_dtypes.finfo(self.numpy).max)

    def cast(self, values: ArrayLike) -> Array:
        with np.errstate(all="ignore"):
            return np.asarray(values, np.float64).astype(self.numpy)

    def round(self, values: ArrayLike) -> Array:
        return self.cast(values).astype(np.float64)

    def neighbours(self, values: ArrayLike) -> Array:
        """The rounded values, and the numbers one ULP to each side of them."""
        centre = self.cast(values).ravel()
        with np.errstate(all="ignore"):
            sides = [np.nextafter(centre, self.cast(end)) for end in (-self.max, self.max)]
        return np.concatenate([centre, *sides]).astype(np.float64)

    def ulp(self, values: Array) -> Array:
        """The spacing at each value. The subnormal range counts as one step, as it may be flushed."""
        binade = (np.abs(values).view(np.int64) & 0x7FF0_0000_0000_0000).view(np.float64)
        return np.where(binade < self.tiny, self.tiny, binade * self.eps)


_NICKNAMES = {
    "fp16": "float16",
    "half": "float16",
    "bf16": "bfloat16",
    "fp32": "float32",
    "fp64": "float64",
    "double": "float64",
    "float8": "float8_e4m3fn",
}

STANDARD = (DType.FLOAT16, DType.BFLOAT16, DType.FLOAT32, DType.FLOAT64)
