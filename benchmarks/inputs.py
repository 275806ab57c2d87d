"""Time and peak memory of `compare cross_entropy --inputs` on a language model's batch with one bad row.

python benchmarks/inputs.py [--rows 4096] [--classes 50257] [--dtype float32]
"""

import argparse
import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
from safetensors.numpy import save_file

from oracle.dtypes import DType

NAIVE = """import torch


def loss(input, target):
    return (input.exp().sum(dim=1).log() - input.gather(1, target[:, None])[:, 0]).mean()
"""


def write_batch(path: Path, rows: int, classes: int, dtype: DType) -> int:
    """One logit is past exp's range, as in the step at which a run diverges. Returns the batch's bytes."""
    rng = np.random.default_rng(0)
    logits = np.empty((rows, classes), dtype.numpy)
    for row in logits:
        row[:] = 3 * rng.standard_normal(classes, np.float32)
    logits[rows * 2 // 3, classes // 2] = 120
    save_file({"input": logits, "target": rng.integers(classes, size=rows)}, path)
    return logits.nbytes


def held(process: psutil.Process) -> int:
    """By the command and its workers together."""
    with contextlib.suppress(psutil.Error):
        return sum(each.memory_info().rss for each in [process, *process.children(recursive=True)])
    return 0


def measure(folder: Path, flags: list[str]) -> tuple[float, float, int, list[int]]:
    command = [sys.executable, "-m", "oracle", "compare", "cross_entropy", "--inputs", "batch.safetensors", *flags]
    environment = {**os.environ, "LOSS_ORACLE_CACHE": "off"}
    before, started, peak = os.times(), time.perf_counter(), 0
    process = psutil.Popen([*command, "--json", "out.json"], cwd=folder, env=environment, stdout=subprocess.DEVNULL)
    while process.poll() is None:
        peak = max(peak, held(process))
        time.sleep(0.02)
    seconds, after = time.perf_counter() - started, os.times()
    if process.returncode > 1:
        raise SystemExit(f"the command exited with {process.returncode}")
    results = json.loads((folder / "out.json").read_text())["results"]
    rows = {row for each in results for x in each["findings"] if x["fails"] for row in x.get("index", [])[:1]}
    return seconds, sum(after[2:4]) - sum(before[2:4]), peak, sorted(rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=4096)
    parser.add_argument("--classes", type=int, default=50257)
    parser.add_argument("--dtype", type=DType.parse, default=DType.FLOAT32)
    checks = {"naive": ["--impl", "naive.py:loss"], "torch": ["--backend", "torch"], "torch,jax": []}
    parser.add_argument("--check", action="append", choices=checks)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "naive.py").write_text(NAIVE)
        size = write_batch(folder / "batch.safetensors", arguments.rows, arguments.classes, arguments.dtype)
        shape = f"{arguments.rows} x {arguments.classes} {arguments.dtype}"
        print(f"{shape}, {size / 1e6:.0f} MB; bad row {arguments.rows * 2 // 3}")
        print(f"{'checked':12}{'seconds':>9}{'CPU s':>8}{'peak MB':>9}{'x batch':>9}  rows at fault")
        for label in arguments.check or checks:
            seconds, cpu, peak, rows = measure(folder, checks[label])
            print(f"{label:12}{seconds:9.1f}{cpu:8.1f}{peak / 1e6:9.0f}{peak / size:9.2f}  {rows}")


if __name__ == "__main__":
    main()
