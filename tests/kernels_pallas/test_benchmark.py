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
    environment = {**os.environ, "JAX_PLATFORMS": "cpu", "JAX_DISABLE_MOST_OPTIMIZATIONS": "1"}
    return subprocess.run(command, env=environment, capture_output=True, text=True)


def test_a_rehearsal_times_every_jax_contender_and_says_what_it_is(tmp_path):
    result = benchmark("--rehearse", "--stages", "jax", "--logs", tmp_path)
    assert result.returncode == 0
    assert "say nothing about a GPU" in result.stdout
    times = result.stdout.split("\n\n")[1]
    rows = [[cell.strip() for cell in line.split("|")] for line in times.splitlines() if " 2048 " in line]
    assert {row[1].split()[0] for row in rows} == {"cross_entropy", "bce_with_logits", "linear_cross_entropy"}
    in_torch = {"torch eager", "torch.compile", "Liger", "Liger, float32 accumulator", "cut-cross-entropy"}
    assert {row[2] for row in rows if not row[3]} == in_torch


def test_without_a_gpu_nothing_is_timed(tmp_path):
    result = benchmark("--logs", tmp_path)
    assert (result.returncode, result.stdout) == (2, "")
    assert "--rehearse" in result.stderr


def test_targets_are_judged_against_the_faster_copy_and_a_missing_peer_is_no_pass(load):
    work, table = load("gpu_work"), load("gpu_table")
    first = work.works(rehearsal=False)[0]
    seconds = [(work.COPY, 1.0), (work.COPY, 0.8), (work.FUSED, 1.0), (work.AUTODIFF, 0.9), (work.COMPILED, 1.7)]
    rows = table.target_rows([work.Timing(first.name, *pair) for pair in seconds], [first])
    assert [(row.measured, row.met) for row in rows] == [
        *[("80.0%", "NO"), ("1.70x", "NO"), ("", "unknown")],
        *[("88.9%", "yes"), ("1.89x", "yes"), ("", "unknown")],
    ]


@pytest.mark.parametrize(
    ("op", "verdicts", "liger", "met"),
    [
        ("bce", {("pallas", "accurate"), ("torch", "wrong")}, False, "yes"),
        ("bce", {("pallas", "imprecise")}, False, "NO"),
        ("bce", {("pallas", "uncovered"), ("torch", "accurate")}, False, "unknown"),
        ("linear_cross_entropy", {("pallas", "imprecise")}, False, "yes"),
        ("linear_cross_entropy", {("pallas", "lossy")}, False, "NO"),
        ("softmax", {("softmax", "wrong")}, True, ""),
        ("softmax", {("softmax", "uncovered")}, True, "unknown"),
    ],
)
def test_only_our_own_findings_fail_and_nothing_checked_is_no_pass(load, op, verdicts, liger, met):
    assert load("gpu").judged("row", op, verdicts, liger).met == met


def test_a_stage_that_runs_late_is_stopped_and_keeps_its_output(load, tmp_path):
    runner = load("gpu").Runner(tmp_path, rehearsal=False)
    assert runner.run("late", ["-uc", "import time; print('first'); time.sleep(60)"], deadline=2) is None
    assert runner.lines("late") == ["first"]
