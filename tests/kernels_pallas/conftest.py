import jax
import pytest

from oracle import kernels_pallas as kernels


@pytest.fixture(autouse=True)
def no_data_races(capfd):
    """Interpreted kernels run under the race detector. Before jax 0.12, it only prints what it finds."""
    with kernels.configured(detect_races=True):
        yield
    jax.effects_barrier()
    assert "RACE DETECTED" not in capfd.readouterr().out
