"""NumPy functions, which have values only."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from oracle.adapters.base import FrameworkAdapter, assemble, attempt, literal
from oracle.errors import OracleError
from oracle.spec.case import Case, Variant
from oracle.spec.dtypes import DType
from oracle.spec.observation import Failure, Observation, Reading, Why
from oracle.spec.quantity import VALUE, Quantity

_LAYOUTS = {
    Variant.STRIDED: "np.stack([{0}, {0} * 0 + 7], axis=-1)[..., 0]",
    Variant.TRANSPOSED: "np.asfortranarray({0})",
}


class NumpyAdapter(FrameworkAdapter):
    variants = frozenset({Variant.PLAIN, Variant.REPEATED, Variant.TILED, *_LAYOUTS})
    differentiates = False

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if self.device != "cpu":
            raise OracleError("a NumPy function runs on the CPU; drop --device")

    def observe(self, case: Case, quantities: Sequence[Quantity]) -> Observation:
        if case.dtype is DType.BFLOAT16:
            return Observation({VALUE: Failure(Why.REFUSED, "NumPy has no bfloat16")})
        arrays = {name: _laid_out(case.typed(name), case.variant) for name in case.tensors}
        value = attempt(lambda: _read(self.callee.bound(case)(*arrays.values())))
        changed = [name for name, array in arrays.items() if array.tobytes() != case.typed(name).tobytes()]
        return Observation({VALUE: value}, changed)

    def snippet(self, case: Case, quantity: Quantity) -> tuple[str, str]:
        lines = []
        for name in case.tensors:
            lines.append(f'{name} = np.array({literal(case, name)}, "{case.typed(name).dtype}")')
            if case.variant in _LAYOUTS and case.arrays[name].ndim:
                lines.append(f"{name} = {_LAYOUTS[case.variant].format(name)}")
        setup = assemble([], self.callee.preamble, self.callee.spelled(case), "\n".join(lines))
        return setup, f"observed = np.asarray(call({', '.join(case.tensors)}))"


def _laid_out(array: np.ndarray, variant: Variant) -> np.ndarray:
    if variant is Variant.STRIDED and array.ndim:
        return np.stack([array, array * 0 + 7], axis=-1)[..., 0]
    return np.asfortranarray(array) if variant is Variant.TRANSPOSED and array.ndim else array


def _read(result: object) -> Reading:
    if not isinstance(result, np.ndarray | np.generic | float):
        raise TypeError(f"returned {type(result).__name__}, not a NumPy array")
    return Reading(np.array(result, np.float64), np.asarray(result).dtype.name)
