import os

import jax
import pytest
from jax._src import compiler

from oracle import kernels_pallas as kernels

from . import emulated, h100


@pytest.fixture(autouse=True)
def compiled_if_asked(monkeypatch):
    """With KERNELS_EMULATE_PTX set, the tests run the kernels' sm_90 code instead of interpreting them."""
    path = None
    if os.environ.get("KERNELS_EMULATE_PTX"):
        monkeypatch.setattr(kernels.mosaic, "launch", emulated.launch)
        path = kernels.ExecutionPath.GPU
    with kernels.configured(path=path):
        yield


@pytest.fixture(autouse=True)
def no_data_races(capfd):
    """Interpreted kernels run under the race detector. Before jax 0.12, it only prints what it finds."""
    with kernels.configured(detect_races=True):
        yield
    jax.effects_barrier()
    assert "RACE DETECTED" not in capfd.readouterr().out


@pytest.fixture(autouse=True)
def quick_compilation(request, monkeypatch, compiled_if_asked):
    """Each interpreted kernel runs once, on a few rows, so optimising its CPU code would take most of the time."""
    compiles_for_gpu = h100.needs_compiler.mark in request.node.iter_markers()
    if compiles_for_gpu or kernels.execution_path("kernel") != "interpreter":
        return
    quick = {"xla_backend_optimization_level": 0}
    if jax.__version_info__ < (0, 11):
        quick["xla_cpu_use_fusion_emitters"] = False
    # JAX takes such options only from the outermost jit, and XLA_FLAGS would reach the rest of the suite.
    options = compiler.get_compile_options
    monkeypatch.setattr(
        compiler, "get_compile_options", lambda **given: options(**{**given, "env_options_overrides": quick})
    )
