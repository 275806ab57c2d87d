"""This package's own GPU kernels. The kernel itself always runs: on a GPU, or else in the interpreter."""

import jax

from oracle.adapters.jax.jit import Jax
from oracle.errors import OracleError
from oracle.kernels_pallas import execution_path
from oracle.spec.case import Case, Variant
from oracle.spec.dtypes import DType
from oracle.spec.observation import Cost
from oracle.spec.quantity import Mode


class Pallas(Jax):
    """JAX for this package's kernels."""

    #: Each shape compiles several kernels, which takes seconds.
    cost = Cost.BUILD

    def __init__(self, device: str | None = None) -> None:
        super().__init__(device or ("cuda" if execution_path("kernel") == "gpu" else "cpu"))
        with jax.default_device(self.placement):
            self.runs_on = "cuda" if execution_path("kernel") == "gpu" else "interpreter"
        if self.device == "cuda" and self.runs_on != "cuda":
            raise OracleError("Mosaic GPU does not support this GPU; drop --device to use the interpreter")

    def lacks(self, case: Case, mode: Mode) -> str | None:
        if case.dtype not in (DType.FLOAT16, DType.BFLOAT16, DType.FLOAT32):
            return f"the kernels have no {case.dtype}"
        if case.variant is Variant.TILED and self.runs_on != "cuda":
            return "too slow in the interpreter"
        return None
