"""Fused linear + cross-entropy kernels. Matrix products take half operands and accumulate in float32."""

import torch
import torch.nn.functional as F
from torch.autograd.function import once_differentiable

CHUNK = 256
TILE = 128
FILTER_EPS = 2.0**-12


def _drop_quiet_tiles(g):
    n, c = g.shape
    tiles = F.pad(g, (0, -c % TILE, 0, -n % TILE)).unflatten(1, (-1, TILE)).unflatten(0, (-1, TILE))
    tiles = tiles * (tiles.abs().amax((1, 3), keepdim=True) >= FILTER_EPS)
    return tiles.flatten(2).flatten(0, 1)[:n, :c]


def _function(narrow_accumulator=False, filter_tiles=False):
    class Kernel(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, w, target, bias, ignore_index, reduction):
            keep = target != ignore_index
            y = target.masked_fill(~keep, 0)
            w32, b32 = w.float(), None if bias is None else bias.float()
            rows = []
            for xs, ys in zip(x.split(CHUNK), y.split(CHUNK), strict=False):
                rows.append(-F.linear(xs.float(), w32, b32).log_softmax(1).gather(1, ys[:, None])[:, 0])
            rows = torch.where(keep, torch.cat(rows), 0.0)
            ctx.save_for_backward(x, w, bias, y, keep)
            ctx.reduction = reduction
            if reduction == "none":
                return rows
            return rows.sum() / keep.sum() if reduction == "mean" else rows.sum()

        @staticmethod
        @once_differentiable
        def backward(ctx, grad):
            x, w, bias, y, keep = ctx.saved_tensors
            scale = torch.where(keep, grad / keep.sum() if ctx.reduction == "mean" else grad, 0.0)
            w32, b32 = w.float(), None if bias is None else bias.float()
            dw = torch.zeros(w.shape, dtype=w.dtype if narrow_accumulator else torch.float32)
            db = torch.zeros(w.shape[0], dtype=torch.float32)
            dx = []
            for xs, ys, ss in zip(x.split(CHUNK), y.split(CHUNK), scale.split(CHUNK), strict=False):
                xs = xs.float()
                g = F.linear(xs, w32, b32).softmax(1)
                g[torch.arange(len(ys)), ys] -= 1.0
                if filter_tiles:
                    g = _drop_quiet_tiles(g)
                g = g * ss[:, None]
                db += g.sum(0)
                g = g.to(x.dtype).float()
                dx.append((g @ w32).to(x.dtype))
                dw += g.T @ xs
            return torch.cat(dx), dw.to(w.dtype), None, None if bias is None else db.to(bias.dtype), None, None

    return Kernel


def make_chunked(bug):
    kernel = _function(narrow_accumulator=bug)

    def linear_cross_entropy(input, linear_weight, target, linear_bias=None, reduction="mean", ignore_index=-100):
        return kernel.apply(input, linear_weight, target, linear_bias, ignore_index, reduction)

    return linear_cross_entropy


def make_tiled(bug):
    kernel = _function(filter_tiles=bug)

    def linear_cross_entropy(input, linear_weight, target, reduction="mean", ignore_index=-100):
        return kernel.apply(input, linear_weight, target, None, ignore_index, reduction)

    return linear_cross_entropy


KERNELS = [
    {
        "name": "lce_chunked",
        "op": "linear_cross_entropy",
        "dtype": "bfloat16",
        "faulty": make_chunked(True),
        "sound": make_chunked(False),
        "limits": {"ndim": 2, "nonempty": True},
        "order": 1,
        "fault": "The weight gradient is rounded to bfloat16 after every chunk of tokens.",
        "source": "linkedin/Liger-Kernel, PR 1391",
    },
    {
        "name": "lce_tiled",
        "op": "linear_cross_entropy",
        "dtype": "bfloat16",
        "faulty": make_tiled(True),
        "sound": make_tiled(False),
        "limits": {"ndim": 2, "nonempty": True},
        "order": 1,
        "fault": "Tiles whose softmax gradient is all below 2**-12 are skipped, so rare classes lose their gradient.",
        "source": "apple/ml-cross-entropy, PR 18",
    },
]
