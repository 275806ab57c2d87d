"""Projection fused with cross-entropy. Matrix products accumulate and come out in float32, as on tensor cores."""

import torch
from torch.autograd import Function
from torch.autograd.function import once_differentiable


def _logits(x, w, bias):
    z = x.float() @ w.t()
    return z if bias is None else z.add_(bias.float())


def _reduce(loss, denom, reduction):
    if reduction == "none":
        return loss
    return loss.sum() / denom if reduction == "mean" else loss.sum()


def make_row_chunks(chunk, narrow_accumulator=False, first_upstream=False, drop_smoothing=False):
    """Logits exist for one chunk of rows at a time, and are recomputed in backward."""

    class Kernel(Function):
        @staticmethod
        def forward(ctx, x, w, bias, target, ignore_index, smoothing=0.0):
            valid = target != ignore_index
            y, wide = torch.where(valid, target, 0), w.float()
            loss = torch.empty(len(x), dtype=torch.float32)
            for lo in range(0, len(x), chunk):
                r = slice(lo, lo + chunk)
                logp = _logits(x[r], wide, bias).log_softmax(1)
                loss[r] = -(1 - smoothing) * logp.gather(1, y[r, None])[:, 0]
                if smoothing:
                    loss[r] -= smoothing * logp.mean(1)
            ctx.save_for_backward(x, w, bias, y, valid)
            ctx.smoothing = smoothing
            return torch.where(valid, loss, 0.0)

        @staticmethod
        @once_differentiable
        def backward(ctx, grad):
            x, w, bias, y, valid = ctx.saved_tensors
            scale = torch.where(valid, grad[:1] if first_upstream else grad, 0.0)
            wide, dx = w.float(), torch.empty_like(x)
            dw = torch.zeros(w.shape, dtype=w.dtype if narrow_accumulator else torch.float32)
            db = torch.zeros(len(w), dtype=torch.float32)
            for lo in range(0, len(x), chunk):
                r = slice(lo, lo + chunk)
                d = _logits(x[r], wide, bias).softmax(1)
                d[torch.arange(len(d)), y[r]] -= 1 - ctx.smoothing
                d.sub_(ctx.smoothing / len(w)).mul_(scale[r, None])
                dx[r] = d @ wide
                dw += d.t() @ x[r].float()
                db += d.sum(0)
            return dx, dw.to(w.dtype), None if bias is None else db.to(bias.dtype), None, None, None

    def linear_cross_entropy(
        input, linear_weight, target, linear_bias=None, reduction="mean", ignore_index=-100, label_smoothing=0.0
    ):
        args = (input, linear_weight, linear_bias, target, ignore_index)
        loss = Kernel.apply(*args) if drop_smoothing else Kernel.apply(*args, label_smoothing)
        return _reduce(loss, (target != ignore_index).sum(), reduction)

    return linear_cross_entropy


def make_vocab_tiles(block, bias_per_tile=False, hidden_tile=128):
    """An online normaliser over vocabulary tiles, and an indexed dot product for the true logit."""

    class Kernel(Function):
        @staticmethod
        def forward(ctx, x, w, bias, y):
            m = torch.full((len(x),), float("-inf"), dtype=torch.float32)
            s, true = torch.zeros_like(m), torch.zeros_like(m)
            for lo in range(0, len(w), block):
                c = slice(lo, lo + block)
                z = _logits(x, w[c].float(), None if bias is None else bias[c])
                new = torch.maximum(m, z.amax(1))
                shift = torch.where(new.isneginf(), 0.0, new)
                s = s * (m - shift).exp() + z.sub_(shift[:, None]).exp_().sum(1)
                m = new
            for lo in range(0, x.shape[1], hidden_tile):
                k = slice(lo, lo + hidden_tile)
                true += (x[:, k].float() * w[y, k].float()).sum(1)
                if bias is not None and (bias_per_tile or lo == 0):
                    true += bias[y].float()
            ctx.save_for_backward(x, w, bias, y, m, s)
            return s.log() - (true - m)

        @staticmethod
        @once_differentiable
        def backward(ctx, grad):
            x, w, bias, y, m, s = ctx.saved_tensors
            dx, dw = torch.zeros(x.shape, dtype=torch.float32), torch.empty_like(w)
            db = None if bias is None else torch.empty_like(bias)
            for lo in range(0, len(w), block):
                c = slice(lo, lo + block)
                d = _logits(x, w[c].float(), None if bias is None else bias[c])
                d.sub_(m[:, None]).exp_().div_(s[:, None])
                d.sub_((torch.arange(lo, lo + d.shape[1]) == y[:, None]).float()).mul_(grad[:, None])
                dx += d @ w[c].float()
                dw[c] = d.t() @ x.float()
                if db is not None:
                    db[c] = d.sum(0)
            return dx.to(x.dtype), dw, db, None

    def linear_cross_entropy(
        input, linear_weight, target, linear_bias=None, weight=None, reduction="mean", ignore_index=-100
    ):
        valid = target != ignore_index
        y = torch.where(valid, target, 0)
        w = valid.float() if weight is None else weight.detach().float()[y] * valid
        loss = torch.where(valid, Kernel.apply(input, linear_weight, linear_bias, y) * w, 0.0)
        return _reduce(loss, w.sum(), reduction)

    return linear_cross_entropy


OP = {"op": "linear_cross_entropy", "limits": {"ndim": 2}, "order": 1}

# fmt: off
KERNELS = [
    dict(name="flce_256_bf16", dtype="bfloat16", **OP,
         faulty=make_row_chunks(256, narrow_accumulator=True), sound=make_row_chunks(256),
         fault="The weight gradient is accumulated across row chunks in bfloat16.",
         source="Liger-Kernel, PR 1391; axolotl, PR 1601"),
    dict(name="flce_1024_bf16", dtype="bfloat16", **OP,
         faulty=make_row_chunks(1024, first_upstream=True), sound=make_row_chunks(1024),
         fault="The upstream gradient is loaded as a scalar, so with reduction='none' all rows use the first row's.",
         source="Liger-Kernel, issue 968 and PR 1298"),
    dict(name="flce_512_fp32", dtype="float32", **OP,
         faulty=make_row_chunks(512, drop_smoothing=True), sound=make_row_chunks(512),
         fault="The wrapper accepts label_smoothing but does not pass it to the kernel.",
         source="Liger-Kernel, issue 243"),
    dict(name="lce_vocab_tiles_fp32", dtype="float32", **OP,
         faulty=make_vocab_tiles(4096, bias_per_tile=True), sound=make_vocab_tiles(4096),
         fault="The true logit gets its bias once per tile of the hidden dimension instead of once.",
         source="cut-cross-entropy (apple/ml-cross-entropy), PR 53"),
    dict(name="lce_vocab_tiles_bf16", dtype="bfloat16", **OP, sound=make_vocab_tiles(2048)),
]
# fmt: on
