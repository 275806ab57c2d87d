import importlib
import os
import subprocess
import sys
from pathlib import Path

import pytest

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"


@pytest.fixture
def load(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    return importlib.import_module


def benchmark(*arguments):
    command = [sys.executable, BENCHMARKS / "gpu.py", *arguments]
    return subprocess.run(command, env={**os.environ, "JAX_PLATFORMS": "cpu"}, capture_output=True, text=True)


def test_a_rehearsal_times_every_jax_contender_and_says_what_it_is(tmp_path):
    result = benchmark("--rehearse", "--stages", "jax", "--logs", tmp_path)
    assert result.returncode == 0
    assert "say nothing about a GPU" in result.stdout
    rows = [[cell.strip() for cell in line.split("|")] for line in result.stdout.splitlines() if " 2048 " in line]
    assert {row[2] for row in rows if not row[3]} == {"torch eager", "torch.compile", "Liger"}


def test_without_a_gpu_nothing_is_timed(tmp_path):
    result = benchmark("--logs", tmp_path)
    assert (result.returncode, result.stdout) == (2, "")
    assert "--rehearse" in result.stderr


def test_targets_are_judged_against_the_faster_copy_and_a_missing_peer_is_no_pass(load):
    work, table = load("gpu_work"), load("gpu_table")
    first = work.works(rehearsal=False)[0]
    seconds = [(work.COPY, 1.0), (work.COPY, 0.8), (work.FUSED, 1.0), (work.OPTAX, 2.5), (work.BEST_XLA, 1.4)]
    rows = {row.contender: row for row in table.rows([work.Timing(first.name, *pair) for pair in seconds], [first])}
    assert (rows[work.FUSED].bandwidth, rows[work.FUSED].met) == ("80%", "NO")
    assert [rows[peer].met for peer in (work.OPTAX, work.BEST_XLA, work.LIGER)] == ["yes", "NO", "unknown"]


def test_a_stage_that_runs_late_is_stopped_and_keeps_its_output(load, tmp_path):
    runner = load("gpu").Runner(tmp_path, rehearsal=False)
    assert runner.run("late", ["-uc", "import time; print('first'); time.sleep(60)"], deadline=2) is None
    assert runner.lines("late") == ["first"]
