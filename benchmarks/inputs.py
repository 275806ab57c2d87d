"""Time and peak memory of `compare cross_entropy --inputs` on a language model's batch with one bad row.

python benchmarks/inputs.py [--rows 4096] [--classes 50257] [--dtype float32]
"""

import argparse
import json
import tempfile
from pathlib import Path

import numpy as np
from measuring import Cost, header, python, row
from safetensors.numpy import save_file

from oracle.spec.dtypes import DType

NAIVE = """import torch


def loss(input, target):
    return (input.exp().sum(dim=1).log() - input.gather(1, target[:, None])[:, 0]).mean()
"""


def write_batch(path: Path, rows: int, classes: int, dtype: DType) -> int:
    """One logit is past exp's range, as in the step at which a run diverges. Returns the batch's bytes."""
    rng = np.random.default_rng(0)
    logits = np.empty((rows, classes), dtype.numpy)
    for line in logits:
        line[:] = 3 * rng.standard_normal(classes, np.float32)
    logits[rows * 2 // 3, classes // 2] = 120
    save_file({"input": logits, "target": rng.integers(classes, size=rows)}, path)
    return logits.nbytes


def measure(folder: Path, flags: list[str]) -> tuple[Cost, list[int]]:
    command = "-m oracle compare cross_entropy --inputs batch.safetensors --json out.json"
    cost = python(*command.split(), *flags, folder=folder)
    results = json.loads((folder / "out.json").read_text())["results"]
    rows = {at for each in results for x in each["findings"] if x["fails"] for at in x.get("index", [])[:1]}
    return cost, sorted(rows)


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
        header("checked", "seconds", "GB", "memory / batch", "rows at fault")
        for label in arguments.check or checks:
            cost, rows = measure(folder, checks[label])
            row(label, f"{cost.seconds:.1f}", f"{cost.peak / 1e9:.2f}", f"{cost.peak / size:.2f}", rows)


if __name__ == "__main__":
    main()
