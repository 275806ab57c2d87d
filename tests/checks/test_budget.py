"""A slow implementation gets every kind of case, at a size that fits its budget."""

import numpy as np
import pytest
import torch

import oracle
from oracle.adapters.adapter import FrameworkAdapter
from oracle.cases.plan import Plan
from oracle.cases.scaling import scaled_down
from oracle.cases.scope import Scope
from oracle.cases.workloads import workloads
from oracle.ops import find
from oracle.spec.dtypes import DType


class Slow:
    """A softmax on whose own clock a row and an element take the given seconds."""

    def __init__(self, monkeypatch, row, element, fault=lambda x: 0):
        self.now, self.shapes, self.prices, self.fault = 0.0, set(), (row, element), fault
        monkeypatch.setattr(FrameworkAdapter, "clock", lambda _: self.now)

    def compared(self, **settings):
        def softmax(x):
            self.now += 1e-4 + len(x) * self.prices[0] + x.size * self.prices[1]
            self.shapes.add(x.shape)
            terms = np.exp(x - x.max(axis=1, keepdims=True))
            return terms / terms.sum(axis=1, keepdims=True) + self.fault(x)

        return oracle.compare("softmax", softmax, dtype="float32", set={"dim": 1}, limits={"ndim": 2}, **settings)


@pytest.mark.parametrize(("row", "element", "cut"), [(1e-2, 0, "rows or fewer"), (0, 1e-4, "rows cut to a width of")])
def test_the_calls_fit_the_budget_and_the_report_says_what_was_cut(monkeypatch, row, element, cut):
    slow = Slow(monkeypatch, row, element)
    report = slow.compared(budget=40)
    assert report.passed and cut in report.result().uncovered["full sizes"]
    assert 10 < slow.now < 50
    assert max(rows for rows, _ in slow.shapes) > 64 and max(width for _, width in slow.shapes) > 1024


def test_a_fault_of_one_layout_is_found_on_the_smallest_budget(monkeypatch):
    slow = Slow(monkeypatch, 1e-2, 1e-4, fault=lambda x: not x.flags.c_contiguous)
    assert slow.compared(budget=0.01).findings[0].sign == "layout"


def test_a_quick_function_keeps_every_size(monkeypatch):
    slow = Slow(monkeypatch, 1e-8, 1e-8)
    assert "full sizes" not in slow.compared().result().uncovered
    assert max(rows * width for rows, width in slow.shapes) > 1 << 22


def test_a_smaller_workload_keeps_its_padding_and_a_count_that_divides_exactly():
    op = find("cross_entropy")
    plan = Plan(Scope(op.overloads[0], DType.BFLOAT16, free=("reduction", "ignore_index")))
    case = scaled_down(next(case for case in workloads(plan) if case.copies > 1), 100)
    counted = int((case.arrays["target"] != -100).sum())
    assert case.regime and counted.bit_count() == 1 and counted < case.count <= 100


@pytest.mark.parametrize("budget", [0, -1, float("nan")])
def test_a_budget_is_a_positive_time(budget):
    with pytest.raises(oracle.OracleError, match="seconds above 0"):
        oracle.compare("relu", budget=budget)


def test_a_pointwise_kernel_is_priced_by_its_rows_also_in_the_search_for_a_witness(monkeypatch):
    rows = []
    monkeypatch.setattr(FrameworkAdapter, "clock", lambda _: 0.01 * sum(rows))

    def relu(x):
        rows.append(len(x))
        assert x.shape[1] <= 1 << 16
        return np.maximum(x, 0)

    report = oracle.compare("relu", relu, dtype="float32", limits={"ndim": 2}, budget=10)
    assert max(rows) < 1000 and report.findings[0].settled_by == ("--limit max_width=65536",)


@pytest.mark.parametrize(("element", "is_cut"), [(1e-4, True), (1e-8, False)])
def test_the_batches_of_a_function_as_the_definition_fit_the_budget_too(monkeypatch, element, is_cut):
    slow = Slow(monkeypatch, 0, element)

    def kernel(x):
        slow.now += 1e-4 + x.numel() * element
        return x * x.sum(-1, keepdims=True)

    example = (torch.linspace(-1, 2, 12).reshape(3, 4),)
    settings = {"example": example, "dtype": "float32", "values_only": True, "budget": 20}
    report = oracle.compare(lambda x: x * x.sum(-1, keepdim=True), kernel, **settings)
    assert report.passed and slow.now < 25
    assert ("training batches cut" in report.result().uncovered.get("full sizes", "")) == is_cut
