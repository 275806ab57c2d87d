"""The `pallas` backend. `.ci/run` holds every kernel to `--strict`, with its derivatives."""

import pytest

import oracle
from oracle.kernels_pallas import execution_path


@pytest.mark.skipif(execution_path("kernel") == "gpu", reason="a GPU runs every case")
def test_the_interpreter_is_named_and_so_is_what_it_leaves_out():
    report = oracle.compare("bce", backend="pallas", dtype=["bfloat16", "float64"], strict=True, values_only=True)
    narrow, wide = (report.result(dtype=dtype) for dtype in ("bfloat16", "float64"))
    assert report.passed and narrow.points > 10_000
    assert narrow.runs_on == "interpreter"
    assert narrow.uncovered["a very large batch"] == "too slow in the interpreter"
    assert wide.verdict == "uncovered"
