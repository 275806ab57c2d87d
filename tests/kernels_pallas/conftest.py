import os

import jax
import pytest

from oracle import kernels_pallas as kernels

from . import emulated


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
