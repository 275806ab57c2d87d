"""Faults that were reported against real libraries: the reference is right at each, and `compare` finds it unaided."""

from functools import cache
from math import inf, log, nan

import numpy as np
import pytest

import oracle
from oracle.report.ranges import inside

LN_2 = 0.6931471805599453
SMOOTHED = {"input": [[1, 0], [4, 0]], "target": [0, -100], "label_smoothing": 0.25}
IMAGE = {"input": np.broadcast_to([[[0.0], [-32.0]]], (1, 2, 2048)), "target": np.ones((1, 2048), int)}
ONE_FRAME = {"log_probs": [[[-LN_2, -LN_2]]], "targets": [[1]], "input_lengths": [1], "target_lengths": [1]}
PER_TOKEN = {"input": [[0, 0], [0, 0]], "target": [-100, 0], "cotangent": [0, 2], "reduction": "none"}
NO_FOCUS = {"input": [20], "target": [1], "gamma": 0.0, "alpha": None}

#: By the number of the upstream issue or pull request, where there is one.
RIGHT = {
    "pytorch-2298": ("bce_with_logits", "float32", {"input": [0], "target": [0]}, "grad:input", 0.5),
    "pytorch-195529": ("bce_with_logits", "float64", {"input": [-40], "target": [0]}, "value", 4.248354255291589e-18),
    "pytorch-103316": ("binary_cross_entropy", "float32", {"input": [2**-60], "target": [1]}, "grad:input", -(2.0**60)),
    "paddle-65859": (
        "bce_with_logits", "float32", {"input": [-15], "target": [1], "pos_weight": [3]}, "value", 45.00000091770682,
    ),
    "pytorch-73205": ("cross_entropy", "float32", SMOOTHED, "value", 0.4382616875182228),
    "optax-896": ("cross_entropy", "float32", {"input": [-inf, 0], "target": [0.0, 1.0]}, "value", 0),
    "pytorch-85791": ("cross_entropy", "float16", IMAGE, "value", 32.000000000000014),
    "mlx-4188": ("cross_entropy", "float32", {"input": [1e8, 1e8], "target": 0}, "value", log(2)),
    "pytorch-96813": ("smooth_l1_loss", "float32", {"input": [0], "target": [0], "beta": 0.0}, "grad:input", 0),
    "optax-1267": ("sigmoid_focal_loss", "float32", NO_FOCUS, "grad:input", -2.0611536181902037e-09),
    "pytorch-52241": ("ctc_loss", "float64", {**ONE_FRAME, "reduction": "sum"}, "grad:log_probs", [0, -1]),
    "jax-2107": ("softplus", "float32", {"input": [0]}, "grad:input", 0.5),
    "pytorch-195530": ("logsigmoid", "float64", {"input": [40]}, "hess:input", -4.248354255291589e-18),
    "pytorch-81138": ("hardshrink", "float32", {"input": [nan] * 65}, "value", nan),
    "pytorch-187806": ("gelu", "float32", {"input": [-6]}, "value", -5.9195258702261885e-09),
    "pytorch-185484": ("softshrink", "bfloat16", {"input": [-10.0625], "lambd": 9.99}, "value", -0.07249999999999979),
    "liger-968": ("cross_entropy", "float32", PER_TOKEN, "grad:input", [0, 0, -1, 1]),
    "soft-margin-value": ("soft_margin_loss", "float32", {"input": [-89], "target": [1]}, "value", 89),
    "soft-margin-slope": ("soft_margin_loss", "float32", {"input": [-89], "target": [1]}, "grad:input", -1),
    "bfloat16-offset": ("cross_entropy", "bfloat16", {"input": [100, 100], "target": 0}, "value", log(2)),
    "bfloat16-tail": ("bce_with_logits", "bfloat16", {"input": [-4], "target": [0]}, "value", 0.01814992791780974),
}  # fmt: skip

#: Where a library is still off: the backend, the verdict and cause, and the input that the finding must cover.
OFF = [
    ("pytorch-2298", "paddle", "wrong", "false-kink", 0),
    ("pytorch-195529", "torch", "imprecise", "cancellation", -40),
    ("pytorch-103316", "torch", "wrong", "clamp-or-epsilon", 2**-60),
    ("optax-896", "torch", "wrong", "masked", None),
    ("optax-896", "jax", "wrong", "masked", None),
    ("pytorch-85791", "torch", "wrong", "accumulator", None),
    ("pytorch-52241", "torch", "wrong", "wrong-number", None),
    ("pytorch-195530", "torch", "imprecise", "cancellation", 40),
    ("pytorch-187806", "torch", "imprecise", "cancellation", -6),
    ("soft-margin-value", "torch", "wrong", "overflow", -89),
    ("soft-margin-slope", "torch", "wrong", "overflow", -89),
    ("bfloat16-offset", "jax", "wrong", "common-offset", None),
    ("bfloat16-tail", "torch", "imprecise", "cancellation", -4),
]


@pytest.mark.parametrize("row", RIGHT)
def test_the_reference_gives_the_right_answer(row):
    op, dtype, arguments, quantity, right = RIGHT[row]
    exact = oracle.eval(op, dtype=dtype, **arguments).reference[quantity]
    np.testing.assert_allclose(np.ravel(exact), right, rtol=3e-16)


def test_a_common_offset_that_a_float32_rounding_explains_is_not_wrong():
    op, dtype, arguments, _, _ = RIGHT["mlx-4188"]
    report = oracle.compare(op, backend="jax", dtype=dtype, inputs=arguments, values_only=True)
    assert {each.verdict for each in report.findings} == {"imprecise", "lossy"}
    assert report.passed


@cache
def compared(op, backend, dtype, mode):
    return oracle.compare(
        op, backend=backend, dtype=dtype, values_only=mode == "value", order=2 if mode == "hess" else 1
    )


@pytest.mark.parametrize(("row", "backend", "verdict", "sign", "position"), OFF)
def test_compare_finds_the_fault_without_being_told(row, backend, verdict, sign, position):
    if backend == "paddle":
        pytest.importorskip("paddle")
    op, dtype, _, quantity, _ = RIGHT[row]
    report = compared(op, backend, dtype, quantity.partition(":")[0])
    (result,) = (each for each in report.results if each.quantity == quantity)
    found = [each for each in result.findings if (each.verdict, each.sign) == (verdict, sign)]
    assert found, report
    assert position is None or any(inside(np.array([position]), each.ranges).all() for each in found)
