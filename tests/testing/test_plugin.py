"""Each test runs a real pytest. Their kernels are NumPy's, so that no framework is imported."""

import subprocess
import sys
from xml.etree import ElementTree

KERNELS = """
import numpy as np


def sound(x, lambd=0.5):
    return np.where(np.abs(x) <= lambd, 0, x)


def boundary(x, lambd=0.5):
    return np.where(np.abs(x) < lambd, 0, x)
"""
TESTS = """
import pytest
import kernels


@pytest.mark.loss_oracle("hardshrink", dtype="float64")
@pytest.mark.parametrize("name", ["sound", "boundary"])
def test_mine(loss_oracle, name):
    loss_oracle(getattr(kernels, name))


@pytest.mark.loss_oracle("hardshrink", limits={"dtypes": "float64"})
def test_limited(loss_oracle):
    loss_oracle(kernels.sound)


@pytest.mark.loss_oracle("hardshrink", dtype="float64")
def test_forgotten(loss_oracle):
    pass


@pytest.mark.loss_oracle("hardshrink", dtype="float64")
def test_no_fixture():
    pass


@pytest.mark.loss_oracle("relu", dtype="float64")
@pytest.mark.loss_oracle("hardshrink", dtype="float64")
def test_stacked(loss_oracle):
    loss_oracle(kernels.sound)


@pytest.mark.loss_oracle("hardshrink", dtype="float64")
class TestMarked:
    def test_other_dtype(self, loss_oracle):
        loss_oracle(kernels.sound, dtype="float32")

    def test_unmarked_op(self, loss_oracle):
        loss_oracle({"hardshrink": kernels.sound, "relu": kernels.sound})

    @pytest.mark.parametrize("x", [pytest.param(0, marks=pytest.mark.loss_oracle("relu"))])
    def test_marked_parameter(self, loss_oracle, x):
        loss_oracle(kernels.sound)

    def test_bystander(self):
        pass
"""
CONFIG = """
[[tool.oracle.check]]
op = "hardshrink"
impl = ["kernels.py:sound", "kernels.py:boundary"]
dtype = "float64"
"""


def run_pytest(folder, files, *flags):
    for name, text in files.items():
        (folder / name).write_text(text)
    command = [sys.executable, "-m", "pytest", "-p", "no:hypothesispytest", "--junitxml", "out.xml", *flags]
    ran = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    cases = ElementTree.parse(folder / "out.xml").iter("testcase")
    return ran, {case.get("name"): next((each.tag for each in case), "passed") for case in cases}


def test_markers_and_configured_checks_give_one_test_per_op_and_dtype_under_xdist(tmp_path):
    files = {"kernels.py": KERNELS, "test_mine.py": TESTS, "pyproject.toml": CONFIG}
    ran, outcomes = run_pytest(tmp_path, files, "--loss-oracle", "--numprocesses", "2", "--strict-markers")
    assert outcomes == {
        "test_mine[hardshrink-float64-sound]": "passed",
        "test_mine[hardshrink-float64-boundary]": "failure",
        **{f"test_limited[hardshrink-{dtype}]": "skipped" for dtype in ("float16", "bfloat16", "float32")},
        "test_limited[hardshrink-float64]": "passed",
        "test_forgotten[hardshrink-float64]": "failure",
        "test_no_fixture": "failure",
        "test_stacked[hardshrink-float64]": "passed",
        "test_stacked[relu-float64]": "failure",
        "test_other_dtype[hardshrink-float64]": "failure",
        "test_unmarked_op[hardshrink-float64]": "failure",
        "test_marked_parameter[hardshrink-float64-0]": "error",
        "test_bystander": "passed",
        "hardshrink-float64-kernels.py:sound": "passed",
        "hardshrink-float64-kernels.py:boundary": "failure",
    }
    assert ran.stdout.count("float64 value at input=[0.5] is 0.5, exact 0") >= 2
    assert 'print("observed:", observed.tolist())' in ran.stdout


def test_a_project_keeps_its_own_oracle_module_and_nothing_is_imported_for_it(tmp_path):
    test = (
        "import sys\nimport oracle\n\ndef test_light():\n"
        "    assert oracle.MINE and not {'numpy', 'jax', 'torch'} & set(sys.modules)\n"
    )
    files = {"test_light.py": test, "oracle.py": "MINE = True", "pyproject.toml": CONFIG}
    assert run_pytest(tmp_path, files)[1] == {"test_light": "passed"}
    ran, _ = run_pytest(tmp_path, files, "--loss-oracle")
    assert ran.returncode == 4 and "oracle.py, not loss-oracle; rename it" in ran.stderr


def test_a_misspelt_op_or_key_is_a_collection_error(tmp_path):
    files = {
        "kernels.py": "",
        "test_mine.py": TESTS.replace("hardshrink", "hardshrnk"),
        "pyproject.toml": CONFIG + "sede = 1",
    }
    ran, _ = run_pytest(tmp_path, files, "--loss-oracle")
    assert ran.returncode == 2
    assert "did you mean 'hardshrink'?" in ran.stdout
    assert "did you mean 'seed'?" in ran.stdout
