import html
import json
import re
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import mpmath
import pytest
import torch
from msgspec import structs

import oracle
from oracle.checks.gate.records import record_of
from oracle.checks.gate.runs import runs_of
from tests.render.subjects import HOSTILE, abs_form

NOTEBOOKS = sorted((Path(__file__).parents[2] / "notebooks").glob("*.ipynb"))


def shown(record):
    """The text of a record's view."""
    return " ".join(html.unescape(re.sub(r"<style>.*?</style>|<[^>]*>", " ", record._repr_html_(), flags=re.S)).split())


def test_a_report_shows_its_table_and_its_witness(kinked):
    assert shown(kinked).startswith("FAILED torch and abs_form (bce_with_logits): 2 faults")
    assert "gradient of input △ imprecise" in shown(kinked)
    assert "float32 gradient of input at input=[0] target=[0]" in shown(kinked)


def test_a_finding_shows_its_quantity_and_its_snippet(kinked):
    assert "exact gradient of input [0.5] observed gradient of input [1]" in shown(kinked.findings[0])
    assert "torch.autograd.grad" in shown(kinked.findings[0])


def test_an_op_shows_its_formula_and_its_arguments():
    assert "log σ(x)" in shown(oracle.show("bce_with_logits"))
    assert "pos_weight" in shown(oracle.show("bce_with_logits"))


def test_an_evaluation_shows_exact_beside_observed():
    assert "exact torch value 2.0 2" in shown(oracle.eval("relu", input=2, backend="torch"))


def test_a_sweep_shows_its_histogram_and_its_finding(swept):
    assert "up to 0.5 ULPs" in shown(swept)
    assert shown(swept).count("false kink") == 1


def test_a_gate_shows_what_is_new_and_then_why_it_is_accepted(tmp_path):
    config = tmp_path / "gate.toml"
    check = 'op = "bce_with_logits"\nimpl = "tests.render.subjects:abs_form"\ndtype = "float32"'
    config.write_text(f"[[tool.oracle.check]]\n{check}\n")
    outcome = oracle.gate(config)
    assert shown(outcome).startswith("FAILED 1 change")
    assert "new finding (fails)" in shown(outcome)
    assert "<h2>Changes</h2>" in outcome.to_html()
    assert outcome.to_dataframe()["fails"].any()
    for view in (shown(outcome), str(outcome), outcome.to_junit(), outcome.to_markdown()):
        assert "gradient of input at input=[0]" in view and "try: " in view and "subjects.py:" in view

    records = {run.key: record_of(run) for run in runs_of(outcome.report)}
    for key, record in records.items():
        entries = tuple(structs.replace(each, reason="logits are never 0") for each in record.findings)
        records[key] = structs.replace(record, findings=entries)
    accepted = replace(outcome, changes=(), records=records)
    assert (
        "accepted:</span> logits are never 0" in accepted.to_html() and "standing fails" not in accepted._repr_html_()
    )
    for view in (shown(accepted), accepted.to_junit(), accepted.to_markdown()):
        assert "logits are never 0" in view


def test_a_calibration_shows_its_table():
    assert shown(oracle.calibrate("relu", backend="torch")).startswith("PASSED: 0 failing calls op backend")


def test_users_text_stays_text(kinked):
    finding = replace(kinked.findings[0], cause=HOSTILE, repro=HOSTILE, observed=HOSTILE, args={HOSTILE: HOSTILE})
    result = replace(kinked.results[0], op=HOSTILE, backend=HOSTILE, findings=(finding,))
    for record in (finding, oracle.Report((result,))):
        assert not re.search("<(script|img)", record._repr_html_())
        assert HOSTILE in shown(record)


def test_a_dataframe_has_a_row_per_result(kinked, swept):
    frame = kinked.to_dataframe()
    assert frame["verdict"].tolist() == [result.verdict for result in kinked.results]
    assert (frame[["accurate", "convention", "imprecise", "wrong"]].sum(axis=1) == frame["points"]).all()
    assert set(frame.query("fails")["backend"]) == {"impl"}
    assert swept.to_dataframe().query("quantity == 'grad:input'")["wrong"].item() == 2


def test_a_dataframe_gives_no_error_where_nothing_was_checked():
    row = oracle.compare("relu", backend="torch", dtype="float32", values_only=True).to_dataframe().iloc[-1]
    assert (row["quantity"], row["verdict"]) == ("hess:input", "uncovered")
    assert row.isna()["max_ulp"]
    assert "only values" in row["reason"]


def test_without_pandas_the_error_gives_the_remedy(kinked, monkeypatch):
    monkeypatch.setitem(sys.modules, "pandas", None)
    with pytest.raises(oracle.OracleError, match="pip install pandas"):
        kinked.to_dataframe()


def test_a_notebooks_settings_neither_matter_nor_change(request):
    def settings():
        of_torch = torch.get_default_dtype(), torch.is_grad_enabled(), torch.get_num_threads()
        return of_torch, torch.get_rng_state().tolist(), dict(jax.config.values), jnp.ones(1).dtype, mpmath.mp.prec

    request.addfinalizer(partial(torch.set_default_dtype, torch.get_default_dtype()))
    torch.set_default_dtype(torch.float64)
    with torch.no_grad(), jax.enable_x64(False):
        before = settings()
        report = oracle.compare("bce_with_logits", abs_form, dtype="float32")
        figure = oracle.plot.landmark("silu", lambda input: input * jax.nn.sigmoid(input), dtype="float64")
        assert settings() == before
    assert (report.findings[0].sign, report.findings[0].observed) == ("false-kink", [1])
    assert [text.get_text() for text in figure.legends[0].texts][:2] == ["exact", "your function"]
    assert not any(axes.texts for axes in figure.axes)


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_saved_notebook_was_run_and_names_no_machine_path(path):
    cells = [cell for cell in json.loads(path.read_text("utf-8"))["cells"] if cell["cell_type"] == "code"]
    outputs = [output for cell in cells for output in cell["outputs"]]
    assert [cell["execution_count"] for cell in cells] == list(range(1, len(cells) + 1))
    assert not any(output["output_type"] == "error" or output.get("name") == "stderr" for output in outputs)
    for output in outputs:
        output.get("data", {}).pop("image/png", None)
    assert not re.search(r"/(tmp|home|root|work|Users|usr|var)/", json.dumps(outputs))
