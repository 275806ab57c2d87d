"""`compare` beside a script over OpInfo's samples, as whole processes: python benchmarks/compare.py [--all PATH]

With --all it also times `compare --all` from an empty cache and again, and leaves its JSON at PATH.
"""

import argparse
import json
import os
import statistics
import tempfile
from pathlib import Path

from measuring import Cost, header, python, row, seconds

import oracle

PEER = """
import torch
from torch.autograd import gradcheck, gradgradcheck
from torch.testing._internal.common_methods_invocations import op_db

(info,) = [each for each in op_db if each.name == "nn.functional.binary_cross_entropy_with_logits"]
for dtype in (torch.float16, torch.bfloat16, torch.float32, torch.float64):
    for sample in info.sample_inputs("cpu", dtype, requires_grad=True):
        def call(input):
            return info.op(input, *sample.args, **sample.kwargs)

        result = call(sample.input)
        result.sum().backward()
        wide = {key: x.double() if torch.is_tensor(x) else x for key, x in sample.kwargs.items()}
        torch.isclose(result.double(), info.op(sample.input.double(), sample.args[0].double(), **wide))
        if dtype is torch.float64:
            gradcheck(call, sample.input, check_forward_ad=True)
            gradgradcheck(call, sample.input)
"""
OWN = """import torch.nn.functional as F


def loss(input, target):
    return -(target * F.logsigmoid(input) + (1 - target) * F.logsigmoid(-input))
"""
RUNS = ("--backend torch", "--impl own.py:loss", "--backend torch --order 1", "--backend torch,jax")


def median(costs: list[Cost]) -> Cost:
    return Cost(statistics.median(each.seconds for each in costs), max(each.peak for each in costs))


def fewest_points(path: Path) -> int:
    points: dict[str, int] = {}
    for result in json.loads(path.read_text())["results"]:
        points[result["backend"]] = points.get(result["backend"], 0) + result["points"] * (
            result["quantity"] == "value"
        )
    return min(points.values())


def one_op(folder: Path, rounds: int) -> None:
    (folder / "own.py").write_text(OWN)
    peers, costs, points = [], {(flags, run): [] for flags in RUNS for run in ("first", "repeat")}, {}
    for turn in range(rounds):
        peers.append(python("-c", PEER))
        for (flags, _), own in costs.items():
            command = f"-m oracle compare bce_with_logits {flags} --json out.json"
            own.append(python(*command.split(), cache=folder / f"{turn}{flags}", folder=folder))
            points[flags] = fewest_points(folder / "out.json")
    peer = median(peers)
    header("`compare bce_with_logits`", "run", "points per backend", "seconds", "GB", "time / peer's")
    row("the peer: OpInfo", "", "26 samples", f"{peer.seconds:.1f}", f"{peer.peak / 1e9:.2f}", "1")
    for (flags, run), own in costs.items():
        cost = median(own)
        figures = f"{cost.seconds:.1f}", f"{cost.peak / 1e9:.2f}", f"{cost.seconds / peer.seconds:.2f}"
        row(f"`{flags}`", run, f"{points[flags]:,}", *figures)
    os.environ["LOSS_ORACLE_CACHE"] = str(folder / "running")
    warm = seconds(lambda: oracle.compare("bce_with_logits", backend="torch", dtype="float32"), 3)
    row("torch in float32, in a running process", "repeat", "", f"{warm:.2f}", "", f"{warm / peer.seconds:.2f}")


def every_op(folder: Path, path: Path) -> None:
    header("`compare --all`", "seconds", "GB")
    for run in ("first", "repeat"):
        cost = python("-m", "oracle", "compare", "--all", "--json", path, cache=folder / "all")
        row(run, f"{cost.seconds:.0f}", f"{cost.peak / 1e9:.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--all", type=Path, metavar="PATH")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        one_op(Path(name), arguments.rounds)
        if arguments.all:
            print()
            every_op(Path(name), arguments.all)


if __name__ == "__main__":
    main()
