"""NumPy functions, which have values only."""

from typing import Any, ClassVar

import numpy as np

from oracle.adapters.framework import Call, Framework, Wrapper
from oracle.errors import OracleError
from oracle.spec.case import Case, Variant
from oracle.spec.dtypes import Array, DType
from oracle.spec.quantity import Mode


def strided(x: Array) -> Array:
    """Every second element of a larger buffer."""
    return np.stack([x, np.full_like(x, 7)], axis=-1)[..., 0]


def transposed(x: Array) -> Array:
    """Dense, with its axes in reverse order in memory."""
    return np.array(x, order="F")


def as_array(call: Call) -> Call:
    """With a Python number as an array."""
    return lambda *arrays: np.asarray(y) if isinstance(y := call(*arrays), float) else y


class Numpy(Framework):
    """NumPy, which has no derivatives."""

    package = "numpy"
    imports = ("import numpy as np",)
    layouts: ClassVar[dict[Variant, Call]] = {Variant.STRIDED: strided, Variant.TRANSPOSED: transposed}
    variants = Framework.variants | set(layouts)

    def __init__(self, device: str | None = None) -> None:
        super().__init__(device)
        if self.device != "cpu":
            raise OracleError("a NumPy function runs on the CPU; drop --device")

    def from_numpy(self, array: Array) -> Array:
        return array

    def to_numpy(self, array: Any) -> Array | None:
        return np.asarray(array) if isinstance(array, np.ndarray | np.generic) else None

    def literal(self, numbers: str, dtype: str) -> str:
        return f'np.array({numbers}, "{dtype}")'

    def wrappers(self, case: Case) -> list[Wrapper]:
        return [Wrapper(as_array)]

    def lacks(self, case: Case, mode: Mode) -> str | None:
        return "NumPy has no bfloat16" if case.dtype is DType.BFLOAT16 else super().lacks(case, mode)
