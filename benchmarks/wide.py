"""Every op through every interface, at the usual size and at ten times that: python benchmarks/wide.py [OP...]

`compare` has no size, so ten times its work is a batch of 655,360 numbers, given with --inputs.
"""

import os
import statistics
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
from measuring import header, python, row, seconds

import oracle
from oracle.cases.plan import Plan
from oracle.cases.scope import Scope
from oracle.spec.dtypes import DType

#: Whole processes cost seconds each, so the gate, pytest and `eval` get these ops.
FEW = ["bce_with_logits", "mse_loss", "relu", "silu", "softplus", "l1_loss", "huber_loss", "hardtanh", "elu", "sigmoid"]
TESTS = """import pytest
import torch.nn.functional as F


@pytest.mark.loss_oracle({ops}, dtype="float32")
def test_each(loss_oracle):
    loss_oracle({{op: getattr(F, op.replace("bce", "binary_cross_entropy")) for op in {ops}}})
"""


def arguments(op: str, count: int) -> dict[str, object]:
    overload = oracle.show(op).overloads[0]
    plan = Plan(Scope(overload, DType.FLOAT32))
    sampler = plan.sampler("benchmark")
    units = max(1, count // np.prod(sampler.core(overload.main), dtype=int))
    case = plan.shaped(sampler, overload.batch(units))
    return {**{name: case.typed(name) for name in case.tensors}, **case.options}


def summary(work: str, times: dict[str, float]) -> None:
    slowest = ", ".join(f"`{op}` {times[op]:.2g}" for op in sorted(times, key=times.__getitem__, reverse=True)[:3])
    row(work, len(times), f"{statistics.median(times.values()):.2g}", slowest)


def each(ops: list[str], work: Callable[[str], object]) -> dict[str, float]:
    return {op: seconds(lambda op=op: work(op)) for op in ops}


def in_process(ops: list[str]) -> None:
    works: dict[str, Callable[[str], object]] = {
        "`oracle.compare`, float32, repeat": lambda op: oracle.compare(op, backend="torch", dtype="float32"),
        "`oracle.eval`, 24 numbers": lambda op: oracle.eval(op, **arguments(op, 24)),
        "`oracle.eval`, 240 numbers": lambda op: oracle.eval(op, **arguments(op, 240)),
        "`oracle.calibrate`": lambda op: oracle.calibrate(op, backend="torch"),
        "`oracle.generate`, 1,000 samples": lambda op: list(oracle.generate(op, 1000)),
        "`oracle.compare`, a batch of 655,360": lambda op: oracle.compare(
            op, backend="torch", inputs=arguments(op, 655_360)
        ),
    }
    for work, function in works.items():
        function(ops[0])
        summary(work, each(ops, function))


def whole_processes(folder: Path) -> None:
    for count in (1, len(FEW)):
        ops = FEW[:count]
        (folder / "pyproject.toml").write_text(f'[[tool.oracle.check]]\nops = {ops}\nbackend = "torch"\n')
        (folder / "test_losses.py").write_text(TESTS.format(ops=ops))
        commands = {"`gate`": "-m oracle gate", "pytest, float32": "-m pytest", "`calibrate`": "-m oracle calibrate"}
        for work, command in commands.items():
            words = [*command.split(), *[*ops, "--backend", "torch"] * ("calibrate" in command)]
            _, cost = (python(*words, cache=folder / "repeats", folder=folder) for _ in range(2))
            row(f"{work}, whole process, repeat", count, f"{cost.seconds:.2g} in all", "")


def main(names: list[str]) -> None:
    ops = names or [each["name"] for each in oracle.list_ops() if "torch" in each["backends"]]
    header("on torch", "ops", "median seconds", "slowest")
    with tempfile.TemporaryDirectory() as name:
        cache = Path(name) / "cache"
        command = ("-m", "oracle", "compare", "--backend", "torch")
        summary("`compare`, whole process, first", {op: python(*command, op, cache=cache).seconds for op in ops})
        os.environ["LOSS_ORACLE_CACHE"] = str(cache)
        in_process(ops)
        whole_processes(Path(name))


if __name__ == "__main__":
    main(sys.argv[1:])
