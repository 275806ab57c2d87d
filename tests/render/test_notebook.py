import html
import json
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

import oracle
from tests.render.subjects import HOSTILE

NOTEBOOKS = sorted((Path(__file__).parents[2] / "notebooks").glob("*.ipynb"))
CELL = """
import jax, jax.numpy as jnp, mpmath, torch, oracle
torch.set_default_dtype(torch.float64)
torch.set_grad_enabled(False)
jax.config.update("jax_enable_x64", False)

def settings():
    return (torch.get_default_dtype(), torch.is_grad_enabled(), torch.get_num_threads(), torch.get_rng_state().tolist(),
            dict(jax.config.values), mpmath.mp.prec)

def in_torch(input):
    return (input + input.abs()) / 2 * torch.sigmoid(input) + input.clamp(max=0) * torch.sigmoid(input)

def in_jax(input):
    return input * jax.nn.sigmoid(input)

before = settings()
kink = next(x for x in oracle.compare("silu", in_torch, dtype="float32").findings if x.sign == "false-kink")
assert "def in_torch" in kink.repro
assert oracle.plot.landmark("silu", in_jax, dtype="float64")._repr_png_().startswith(b"\\x89PNG")
assert settings() == before
"""


def shown(record):
    """The text of a record's view."""
    return " ".join(html.unescape(re.sub(r"<style>.*?</style>|<[^>]*>", " ", record._repr_html_(), flags=re.S)).split())


def test_a_report_shows_its_table_and_its_witness(kinked):
    assert shown(kinked).startswith("FAILED 1 failing cause")
    assert "grad:input △ imprecise" in shown(kinked)
    assert "float32 grad:input at input=[0] target=[0]" in shown(kinked)


def test_a_finding_shows_its_quantity_and_its_snippet(kinked):
    assert "exact grad:input [0.5] observed grad:input [1]" in shown(kinked.findings[0])
    assert "torch.autograd.grad" in shown(kinked.findings[0])


def test_an_op_shows_its_formula_and_its_arguments():
    assert "log σ(x)" in shown(oracle.show("bce_with_logits"))
    assert "pos_weight" in shown(oracle.show("bce_with_logits"))


def test_an_evaluation_shows_exact_beside_observed():
    assert "exact torch value 2.0 2" in shown(oracle.eval("relu", input=2, backend="torch"))


def test_a_sweep_shows_its_histogram_and_its_finding(swept):
    assert "up to 0.5 ULPs" in shown(swept)
    assert shown(swept).count("false kink") == 1


def test_a_gate_shows_what_is_new(tmp_path):
    config = tmp_path / "gate.toml"
    check = 'op = "bce_with_logits"\nimpl = "tests.render.subjects:abs_form"\ndtype = "float32"'
    config.write_text(f"[[tool.oracle.check]]\n{check}\n")
    outcome = oracle.gate(config)
    assert shown(outcome).startswith("FAILED 1 change")
    assert "new finding (fails)" in shown(outcome)
    assert "<h2>Changes</h2>" in outcome.to_html()
    assert outcome.to_dataframe()["fails"].any()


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


def test_a_cells_functions_are_checked_and_its_settings_kept(tmp_path, monkeypatch):
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    shell = "import sys, IPython; IPython.InteractiveShell.instance().run_cell(sys.argv[1]).raise_error()"
    ran = subprocess.run([sys.executable, "-c", shell, CELL], capture_output=True, text=True, cwd=tmp_path)
    assert ran.returncode == 0, ran.stdout + ran.stderr


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_saved_notebook_was_run_and_names_no_machine_path(path):
    cells = [cell for cell in json.loads(path.read_text("utf-8"))["cells"] if cell["cell_type"] == "code"]
    outputs = [output for cell in cells for output in cell["outputs"]]
    assert [cell["execution_count"] for cell in cells] == list(range(1, len(cells) + 1))
    assert not any(output["output_type"] == "error" or output.get("name") == "stderr" for output in outputs)
    for output in outputs:
        output.get("data", {}).pop("image/png", None)
    assert not re.search(r"/(tmp|home|root|work|Users|usr|var)/", json.dumps(outputs))
