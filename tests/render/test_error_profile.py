import jax
import numpy as np

import oracle
from oracle.checks.comparison import _Comparison
from oracle.expect.verdict import WRONG
from oracle.report.error_profile import BINS, ZERO, bins_of


def test_bins_run_in_order_with_zero_alone_in_the_middle():
    bins = bins_of(np.array([-1e300, -1, -5e-324, -0.0, 0.0, 5e-324, 1, 1e300, np.inf, -np.inf, np.nan])).tolist()
    assert bins == [0, ZERO - 14, ZERO - 1, ZERO, ZERO, ZERO + 1, ZERO + 14, BINS - 1, BINS, BINS, BINS]


def test_the_sketch_puts_the_false_kink_at_zero_alone(kinked):
    error_profile = kinked.result("grad:input", backend="impl", dtype="float32").error_profile
    near = error_profile.close_up
    assert [at for at, rank in enumerate(error_profile.ranks) if rank == WRONG] == [ZERO]
    points = zip(near.inputs, near.exact, near.observed, near.ranks, strict=True)
    assert [point for *point, rank in points if rank == WRONG] == [[0, 0.5, 1]]


def test_the_sketch_stays_out_of_the_json(kinked, swept):
    assert "error_profile" not in kinked.to_json() + swept.to_json()


def test_the_close_up_costs_jax_no_compilation(monkeypatch):
    traced, during = [], []

    def implementation(input):
        traced.append(input.shape)
        return jax.nn.relu(input)

    def counting(comparison, close_up=_Comparison._close_up):
        before = len(traced)
        close_up(comparison)
        during.append(len(traced) - before)

    monkeypatch.setattr(_Comparison, "_close_up", counting)
    report = oracle.compare("relu", implementation, dtype="float32", framework="jax")
    assert during == [0]
    assert len(report.result().error_profile.close_up.inputs) > 10
