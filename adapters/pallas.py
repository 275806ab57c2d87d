"""This package's own GPU kernels. The kernel itself always runs: on a GPU, or else in the interpreter."""

from collections.abc import Sequence
from typing import Any

import jax

from oracle.adapters.jax_jit import JaxAdapter
from oracle.errors import OracleError
from oracle.kernels_pallas import execution_path
from oracle.spec.case import Case, Variant
from oracle.spec.dtypes import DType
from oracle.spec.observation import Failure, Observation, Why
from oracle.spec.quantity import VALUE, Quantity


class PallasAdapter(JaxAdapter):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        with jax.default_device(self.placement):
            self.runs_on = "cuda" if execution_path("kernel") == "gpu" else "interpreter"
        if self.device == "cuda" and self.runs_on != "cuda":
            raise OracleError("Mosaic GPU does not support this GPU; drop --device to use the interpreter")

    @classmethod
    def default_device(cls) -> str:
        return "cuda" if execution_path("kernel") == "gpu" else "cpu"

    def observe(self, case: Case, quantities: Sequence[Quantity]) -> Observation:
        if case.dtype not in (DType.FLOAT16, DType.BFLOAT16, DType.FLOAT32):
            return Observation({VALUE: Failure(Why.REFUSED, f"the kernels have no {case.dtype}")})
        if case.variant is Variant.TILED and self.runs_on != "cuda":
            return Observation({VALUE: Failure(Why.REFUSED, "too slow in the interpreter")})
        return super().observe(case, quantities)
