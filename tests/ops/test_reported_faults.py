"""Faults from public bug reports: `compare` fails each without being told the input, and passes its mended twin."""

from math import inf

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import oracle
from tests.ops import sound


def entropy_times_minus_infinity(logits):
    log_p = F.log_softmax(logits, -1)
    return -(log_p.exp() * log_p).sum(-1)


def ratio_of_masked_tokens(logp, old_logp, advantages, mask=None):
    losses = sound.clipped(logp - old_logp, advantages, 0.2, None, None)
    return losses if mask is None else torch.where(mask == 1, losses, 0)


def ratio_of_kept_tokens(logp, old_logp, advantages, mask=None):
    return sound.ppo_policy_loss(logp, old_logp, advantages, mask, reduction="none")


def variance_from_raw_moments(x):
    mean = x.mean(-1, keepdim=True)
    return (x - mean) * torch.rsqrt((x.square().mean(-1, keepdim=True) - mean.square()).clamp(min=0) + 1e-5)


def rms_norm_that_reads(cotangent_of):
    class Norm(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return sound.rms_norm(x)

        @staticmethod
        def backward(ctx, cotangent):
            (x,), g = ctx.saved_tensors, cotangent_of(cotangent)
            scale = torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-6)
            return scale * (g - x * scale * (g * x * scale).mean(-1, keepdim=True))

    return lambda x: Norm.apply(x)


def in_storage_order(tensor):
    is_transposed = tensor.ndim > 1 and tensor.stride(-1) > tensor.stride(-2) > 0
    return tensor.mT.reshape(tensor.shape) if is_transposed else tensor


def slope_at_a_tie(p, q):
    return torch.where(p > q, p - q, q - p) / 2


#: By the report's number: the op, the fault, its mended twin, the settings, and the quantity that fails.
FAULTS = {
    "trl-7221": ("entropy", entropy_times_minus_infinity, lambda x: sound.entropy(x), {"values_only": True}, "value"),
    "soup-342": ("ppo_policy_loss", ratio_of_masked_tokens, ratio_of_kept_tokens, {}, "grad:log_probs"),
    "onnxruntime-28463": (
        "layer_norm", variance_from_raw_moments, lambda x: sound.layer_norm(x), {"values_only": True}, "value",
    ),
    "flaggems-1084": (
        "rms_norm", rms_norm_that_reads(in_storage_order), rms_norm_that_reads(torch.clone), {}, "grad:input",
    ),
    "liger-1373": ("total_variation", slope_at_a_tie, sound.total_variation, {"like": "torch"}, "grad:input"),
}  # fmt: skip
RIGHT = [
    ("entropy", {"input": [0, 0, -inf]}, "value", 0.693147),
    (
        "ppo_policy_loss",
        {"log_probs": [-1], "old_log_probs": [-101], "advantages": [1], "mask": [0], "reduction": "sum"},
        "grad:log_probs",
        0,
    ),
    ("layer_norm", {"input": [10000, 10001, 10002]}, "value", [-1.224736, 0, 1.224736]),
    (
        "rms_norm",
        {"input": [[1, 2], [3, 4]], "eps": 1e-5, "cotangent": [[0, 0], [1, 0]]},
        "grad:input",
        [0, 0, 0.181019, -0.135764],
    ),
]


@pytest.mark.parametrize(("op", "arguments", "quantity", "right"), RIGHT, ids=[row[0] for row in RIGHT])
def test_the_reference_gives_the_right_answer(op, arguments, quantity, right):
    exact = oracle.eval(op, dtype="float32", **arguments)
    np.testing.assert_allclose(np.ravel(exact.reference[quantity]), right, atol=1e-6)


@pytest.mark.parametrize("row", FAULTS)
def test_the_fault_fails_and_its_mended_twin_passes(row):
    op, faulty, mended, settings, quantity = FAULTS[row]
    # None of these faults needs a large call, and those take most of the time.
    settings = {"dtype": "float32", "order": 1, "limits": {"max_size": 64}, **settings}
    report = oracle.compare(op, faulty, **settings)
    assert report.exit_code == 1
    assert quantity in {finding.quantity for finding in report.findings if finding.fails}
    assert (report := oracle.compare(op, mended, **settings)).exit_code == 0, report
