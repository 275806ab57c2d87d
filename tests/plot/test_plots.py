import sys

import matplotlib
import numpy as np
import pytest
import torch

import oracle
from oracle import plot
from oracle.checks.plot_cases import Landmark, trace_plot
from oracle.checks.traces import UNCHECKED
from oracle.ops import OPS
from oracle.run.request import Request
from tests.render.subjects import HOSTILE, abs_form, raises_above_three

# Matplotlib only warns of a layout that collapses, and of a glyph that it lacks.
pytestmark = pytest.mark.filterwarnings("error::UserWarning:oracle.plot")


def marked(axes, marker="X"):
    """The points that are marked as wrong, or with another marker."""
    return [tuple(point) for line in axes.lines if line.get_marker() == marker for point in line.get_xydata().tolist()]


def legend(figure):
    return [text.get_text() for text in figure.legends[0].texts]


def drawn(figure):
    assert figure._repr_png_().startswith(b"\x89PNG")
    return figure


def test_the_landmark_plot_marks_the_one_wrong_point():
    value, gradient, second = drawn(plot.landmark("bce_with_logits", abs_form, backend="torch")).axes
    assert (marked(value), marked(gradient), marked(second)) == ([], [(0, 1)], [(0, 0)])
    assert gradient.texts[0].get_text() == "abs_form at 0: 1, exact 0.5"
    inputs, exact = gradient.lines[0].get_data()
    np.testing.assert_allclose(exact, 1 / (1 + np.exp(-inputs)), rtol=1e-14)


def test_the_landmark_plot_goes_to_the_ops_own_landmark_which_an_option_moves():
    inputs = plot.landmark("softshrink", backend="torch", set={"lambd": 7}, span=1).axes[0].lines[0].get_xdata()
    assert (abs(inputs.mean().round(3)), np.ptp(inputs)) == (7, 2)


def test_the_errors_plot_has_a_line_per_backend_and_bands_on_a_symmetric_log_axis():
    figure = drawn(plot.errors("bce_with_logits", {"mine": abs_form}, backend="torch"))
    value, gradient, _ = figure.axes
    assert legend(figure)[:5] == ["torch", "mine", "accurate band", "imprecise band", "wrong band"]
    assert (value.get_xscale(), value.get_xlim(), len(value.collections)) == ("symlog", (-1e6, 1e6), 3)
    # 0.5 too much, where a float32 is 2^-24 from the next.
    assert marked(gradient) == [(0, 2**23)]
    assert marked(value, "^")
    assert all(-100 < input < -2 for input, _ in marked(value, "^"))


def test_inputs_that_raise_are_marked_and_the_rest_are_drawn():
    figure = drawn(plot.landmark("silu", {HOSTILE: raises_above_three}, at=3))
    assert [input for input, _ in marked(figure.axes[0])] == pytest.approx(np.linspace(3.1, 5, 20))
    assert "ValueError" in figure.get_suptitle()


def test_a_missing_derivative_is_shown_as_not_checked():
    figure = drawn(plot.errors("hardsigmoid", backend="torch"))
    assert [text.get_text() for text in figure.axes[2].texts] == ["not checked"]
    assert "not implemented" in figure.get_suptitle()


def test_inputs_outside_a_declared_range_are_not_tried():
    figure = plot.errors("silu", raises_above_three, limits={"range": [-3, 3]})
    assert marked(figure.axes[0]) == []
    assert "outside the declared range" in figure.get_suptitle()


def test_the_heat_map_marks_the_cells_that_overflow():
    axes = drawn(plot.heatmap("soft_margin_loss", lambda input, target: torch.log1p((-input * target).exp()))).axes[0]
    columns, rows = ([float(x.get_text()) for x in each] for each in (axes.get_xticklabels(), axes.get_yticklabels()))
    cells = {(columns[int(column)], rows[int(row)]) for column, row in marked(axes)}
    assert cells == {(input, target) for input in columns for target in rows if input * target < -89}


@pytest.mark.parametrize(("against", "row"), [("dtype", "bfloat16"), ("beta", "1.0")])
def test_the_heat_map_also_runs_over_dtypes_and_options(against, row):
    figure = plot.heatmap("softplus", backend="torch", against=against, quantity="grad")
    assert row in [label.get_text() for label in figure.axes[0].get_yticklabels()]
    assert figure.get_suptitle().startswith("grad:input of softplus")


def test_the_overview_has_a_symbol_in_every_cell():
    figure = drawn(plot.overview("relu", lambda input: input, backend="torch", dtype="float32", values_only=True))
    assert [text.get_text() for text in figure.axes[0].texts] == ["✓", "–", "✗", "–"]


def test_plotting_leaves_matplotlib_as_it_was(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.pyplot", None)
    before = matplotlib.rcParams.copy()
    drawn(plot.landmark("relu", backend="torch"))
    assert dict.items(matplotlib.rcParams) == dict.items(before)


@pytest.mark.parametrize("op", [each["name"] for each in oracle.list_ops() if "torch" in each["backends"]])
def test_every_op_has_values_to_draw(op):
    (job,) = Request(OPS[op], backend="torch", dtype="float32").jobs()
    assert (trace_plot((Landmark(), job)).traces["value"].ranks != UNCHECKED).sum() > 10


@pytest.mark.parametrize(
    ("kind", "op", "settings", "cause"),
    [
        (plot.errors, "relu", {"range": (2, 1)}, "the lower one first"),
        (plot.errors, "bce", {"range": (2, 3)}, "in the input's domain"),
        (plot.errors, "relu", {"dtype": "float16,float32"}, "one op in one dtype"),
        (plot.errors, "log_cosh", {}, "torch has no log_cosh"),
        (plot.landmark, "relu", {"span": 0}, "above 0"),
        (plot.heatmap, "bce", {"against": "targt"}, "did you mean 'target'"),
        (plot.heatmap, "bce", {"quantity": "slope"}, "no quantity 'slope'"),
    ],
)
def test_what_cannot_be_plotted_is_refused_with_its_cause(kind, op, settings, cause):
    with pytest.raises(oracle.OracleError, match=cause):
        kind(op, backend="torch", **settings)
