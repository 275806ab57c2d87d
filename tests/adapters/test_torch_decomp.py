import numpy as np
import pytest
import torch
from torch._decomp import decomposition_table

import oracle

aten = torch.ops.aten
BCE = {"input": [0.25, 0.5], "target": [1, 0], "reduction": "none", "backend": "torch,torch-decomp"}


def doubled(monkeypatch, op):
    original = decomposition_table[op]
    monkeypatch.setitem(decomposition_table, op, lambda *args, **kwargs: 2 * original(*args, **kwargs))


@pytest.mark.parametrize(
    ("op", "quantity"),
    [(aten.binary_cross_entropy.default, "value"), (aten.binary_cross_entropy_backward.default, "grad:input")],
)
def test_both_passes_run_the_entries_of_the_table(monkeypatch, op, quantity):
    np.testing.assert_allclose((sound := oracle.eval("bce", **BCE)).backends["torch-decomp"][quantity], sound[quantity])
    doubled(monkeypatch, op)
    spoiled = oracle.eval("bce", **BCE)
    np.testing.assert_allclose(spoiled.backends["torch-decomp"][quantity], 2 * sound[quantity])
    np.testing.assert_allclose(spoiled.backends["torch"][quantity], sound[quantity])


def test_an_operator_inside_a_decomposition_is_decomposed_too(monkeypatch):
    original = decomposition_table[aten.log_sigmoid_forward.default]
    monkeypatch.setitem(decomposition_table, aten.log_sigmoid_forward.default, lambda x: (x * 0, original(x)[1]))
    found = oracle.eval("bce_with_logits", input=[1], target=[1], backend="torch-decomp")
    assert found.backends["torch-decomp"]["value"] == 0 < found["value"]


def test_an_op_without_a_decomposition_is_uncovered_and_never_run_eagerly(monkeypatch):
    monkeypatch.delitem(decomposition_table, aten.binary_cross_entropy.default)
    report = oracle.compare("bce", backend="torch-decomp", dtype="float32")
    assert report.exit_code == 2 and "no decomposition of aten.binary_cross_entropy" in report.problem


def test_without_a_decomposition_of_the_backward_pass_only_values_are_checked(monkeypatch):
    monkeypatch.delitem(decomposition_table, aten.softplus_backward.default)
    report = oracle.compare("softplus", backend="torch-decomp", dtype="float32")
    assert report.result("value").points and report.result("grad:input").verdict == "uncovered"


def test_a_fault_in_a_decomposition_is_found_and_its_snippet_shows_it(monkeypatch, run_snippet):
    doubled(monkeypatch, aten.silu_backward.default)
    finding = oracle.compare("silu", backend="torch-decomp", dtype="float32").result("grad:input").findings[0]
    printed = run_snippet(finding.repro)
    assert finding.fails and printed["observed"] == finding.observed
    np.testing.assert_allclose(printed["observed"], 2 * np.array(printed["exact"]), rtol=1e-5)
