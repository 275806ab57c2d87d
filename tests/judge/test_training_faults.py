"""Faults from public bug reports that only training-sized batches show. Each fails, and its mended twin passes."""

import math
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import oracle


def streamed(input, target, *, mended):
    """An online softmax, whose running maximum is -inf after a tile that is all masked."""
    top, total = input.new_full(input.shape[:1], -torch.inf), input.new_zeros(input.shape[:1])
    for tile in input.split(16384, -1):
        higher = torch.maximum(top, tile.detach().amax(-1))
        shift = torch.where(higher == -torch.inf, 0, higher) if mended else higher
        total, top = total * (top - shift).exp() + (tile - shift[:, None]).exp().sum(-1), higher
    return (total.log() - (input.gather(-1, target[:, None])[:, 0] - top)).mean()


def padded_lanes(input, target, softcap=None, *, mended):
    """The lanes past the row's end hold -inf, which a soft cap turns into a number."""
    padded = F.pad(input.float(), (0, -input.shape[-1] % 4), value=-torch.inf)
    if softcap is not None:
        padded = softcap * torch.tanh(padded / softcap)
    return F.cross_entropy(padded[:, : input.shape[-1]] if mended else padded, target)


def micro_batches(input, target, ignore_index=-100, *, mended):
    parts = [
        (F.cross_entropy(x.float(), y, ignore_index=ignore_index, reduction="none").sum(), (y != ignore_index).sum())
        for x, y in zip(input.chunk(4), target.chunk(4), strict=True)
    ]
    totals, counts = map(torch.stack, zip(*parts, strict=True))
    return totals.sum() / counts.sum() if mended else (totals / counts.clamp(min=1)).mean()


def narrow_teacher(input, target, *, mended):
    student, teacher = input.float().log_softmax(-1), (target.float() if mended else target).log_softmax(-1)
    mixture = torch.logaddexp(student + math.log(0.5), (teacher + math.log(0.5)).float())
    return ((student.exp() * (student - mixture) + teacher.exp() * (teacher - mixture)).sum(-1) / 2).mean()


def chunked(input, linear_weight, target, *, mended):
    """Autograd adds the chunks' gradients in the dtype of the weight that they share."""
    weight = linear_weight.float() if mended else linear_weight
    chunks = zip(input.split(8), target.split(8), strict=True)
    return sum(F.cross_entropy(x.float() @ weight.float().T, y, reduction="sum") for x, y in chunks)


ROWS = {"ndim": 2, "nonempty": True}
TOKENS = {"input": np.ones((8192, 1)), "linear_weight": np.zeros((2, 1)), "target": np.zeros(8192, int)}


@pytest.mark.parametrize(
    ("op", "kernel", "settings"),
    [
        ("cross_entropy", streamed, {"dtype": "float32", "values_only": True, "limits": {**ROWS, "form": "indices"}}),
        ("cross_entropy_z_loss", padded_lanes, {"dtype": "bfloat16", "values_only": True}),
        (
            "cross_entropy",
            micro_batches,
            {"dtype": "bfloat16", "values_only": True, "limits": {**ROWS, "form": "indices"}},
        ),
        ("jsd_loss", narrow_teacher, {"dtype": "bfloat16", "values_only": True}),
        ("linear_cross_entropy", chunked, {"dtype": "bfloat16", "order": 1, "inputs": {**TOKENS, "reduction": "sum"}}),
    ],
    ids=lambda each: getattr(each, "__name__", ""),
)
def test_the_fault_fails_and_its_twin_passes(op, kernel, settings):
    faulty, twin = (
        oracle.compare(op, partial(kernel, mended=x), **{"limits": ROWS, **settings}) for x in (False, True)
    )
    assert faulty.exit_code == 1, faulty
    assert twin.exit_code == 0, twin
