"""The sweep and exact judging, each beside what it replaces: python benchmarks/sweep.py [--quick]

All rows are of bce_with_logits with target 1, in value and in gradient.
"""

import argparse
import os
from collections.abc import Callable

import mpmath
import numpy as np
from measuring import header, python, row, seconds

import oracle
from oracle.cases.plan import FIRST_ORDER
from oracle.expect.expectations import Expectations
from oracle.expect.tolerance import grade
from oracle.spec.case import Case
from oracle.spec.dtypes import DType
from oracle.spec.quantity import VALUE, Mode, Quantity
from oracle.spec.units import COTANGENT, Units

#: torch in float32 against torch in float64, over the bit patterns from argv[1] up to argv[2].
PEER = """
import sys
import numpy as np
import torch
import torch.nn.functional as F

def results(x):
    losses = F.binary_cross_entropy_with_logits(x.requires_grad_(), torch.ones_like(x), reduction="none")
    return losses.detach(), *torch.autograd.grad(losses, x, torch.ones_like(x))

apart = 0
for start in range(int(sys.argv[1]), int(sys.argv[2]), 1 << 18):
    x = torch.from_numpy((np.arange(1 << 18, dtype=np.uint32) + np.uint32(start)).view(np.float32))
    for narrow, wide in zip(results(x.detach()), results(x.double())):
        apart += int((~torch.isclose(narrow.double(), wide, rtol=1.3e-6, atol=1e-5, equal_nan=True)).sum())
print(apart)
"""
SWEEP = "-m oracle sweep bce_with_logits --dtype float32 --backend torch --set target=1 --no-resume"


def sigmoid(x: mpmath.mpf) -> mpmath.mpf:
    return 1 / (1 + mpmath.exp(-x))


def loss(x: mpmath.mpf, y: int = 1) -> mpmath.mpf:
    return -(y * mpmath.log(sigmoid(x)) + (1 - y) * mpmath.log(sigmoid(-x)))


#: How fast a loop over mpmath is depends on where it gets its gradient from, so both ways are timed.
GRADIENTS = {"mpmath.diff": lambda x: mpmath.diff(loss, x), "a gradient formula": lambda x: sigmoid(x) - 1}


def mpmath_rate(inputs: np.ndarray, gradient: Callable[[mpmath.mpf], mpmath.mpf]) -> float:
    """Points per second, of the textbook formula at 100 digits."""
    with mpmath.workdps(100):
        points = [mpmath.mpf(x) for x in inputs.tolist()]
        return len(points) / seconds(lambda: [(float(loss(x)), float(gradient(x))) for x in points], 3)


def judge_exactly(inputs: np.ndarray) -> None:
    """What `compare` does with float64 results: exact values and gradients, their bounds, and the grades."""
    overload, ones = oracle.show("bce_with_logits").overloads[0], np.ones(len(inputs))
    units = Units(
        overload, {"input": inputs, "target": ones, COTANGENT: ones}, {**overload.defaults, "reduction": "none"}
    )
    expectations = Expectations(Case.of(units, DType.FLOAT64, modes=FIRST_ORDER))
    assert not expectations.solution.screened.any()
    tail = np.logaddexp(0, -inputs)
    for quantity, observed in ((VALUE, tail), (Quantity(Mode.GRAD, "input"), np.expm1(-tail))):
        grade(observed, expectations[quantity], DType.FLOAT64)


def rate_rows(work: str, rate: float, loops: dict[str, float]) -> None:
    for name, peer in loops.items():
        row(work, f"{rate:,.0f} points/s", f"{peer:,.0f} points/s, with {name}", f"{rate / peer:.3g}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="A few points, to see that it runs.")
    quick = parser.parse_args().quick
    # A cached result would not be judging.
    os.environ["LOSS_ORACLE_CACHE"] = "off"
    header("work", "oracle", "peer", "ratio")

    first, stop = (0x3F80_0000, 0x3F90_0000) if quick else (0, 1 << 32)
    ours, peer = python(*SWEEP.split(), *["--range", "1,1.125"] * quick), python("-c", PEER, first, stop)
    work = f"float32 sweep of {stop - first:,} inputs, whole process"
    ratio, figures = ours.seconds / peer.seconds, (f"{x.seconds:.1f} s, {x.peak / 1e9:.2f} GB" for x in (ours, peer))
    row(work, *figures, f"{ratio:.2f}")

    inputs = np.random.default_rng(0).normal(0, 10, 512 if quick else 16_384)
    loops = {name: mpmath_rate(inputs[::8], gradient) for name, gradient in GRADIENTS.items()}
    for dtype in ("float16", "bfloat16"):
        # The first run imports and compiles.
        took = seconds(lambda d=dtype: oracle.sweep("bce_with_logits", dtype=d, backend="torch", set={"target": 1}), 4)
        rate_rows(f"{dtype} sweep, once started", 2**16 / took, loops)
    # A larger call would go to the float64 reference first.
    took = seconds(lambda: [judge_exactly(part) for part in np.array_split(inputs, 4)], 3)
    rate_rows("exact float64 judging", len(inputs) / took, loops)


if __name__ == "__main__":
    main()
