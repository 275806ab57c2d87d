"""Losses over a vocabulary. Each factory builds a faulty kernel or, when mended is true, its twin."""

import torch
from torch.autograd.function import once_differentiable


def _log_probs(logits):
    shifted = logits - logits.amax(-1, keepdim=True)
    return shifted - shifted.exp().sum(-1, keepdim=True).log()


def _rows_loss_and_grad(logits, target, ignore_index=-100):
    """Return each row's loss and its gradient, both in float32 and both zero on ignored rows."""
    skip = (target == ignore_index)[:, None]
    index = target[:, None].masked_fill(skip, 0)
    logp = _log_probs(logits.float())
    loss = -logp.gather(1, index).masked_fill(skip, 0.0)
    grad = logp.exp_().scatter_add_(1, index, torch.full_like(loss, -1.0)).masked_fill_(skip, 0.0)
    return loss[:, 0], grad


def _reduce(loss, reduction, count):
    if reduction == "none":
        return loss
    return loss.sum() if reduction == "sum" else loss.sum() / count


def eager_grad_cross_entropy(mended):
    class Rows(torch.autograd.Function):
        @staticmethod
        def forward(ctx, logits, target, ignore_index):
            loss, grad = _rows_loss_and_grad(logits, target, ignore_index)
            ctx.save_for_backward(grad, target == ignore_index)
            ctx.dtype = logits.dtype
            return loss

        @staticmethod
        @once_differentiable
        def backward(ctx, dloss):
            grad, skip = ctx.saved_tensors
            scale = dloss if mended else dloss[:1]
            return (grad * scale[:, None]).masked_fill_(skip[:, None], 0.0).to(ctx.dtype), None, None

    def kernel(input, target, ignore_index=-100, reduction="mean"):
        return _reduce(Rows.apply(input, target, ignore_index), reduction, (target != ignore_index).sum())

    return kernel


def smoothed_cross_entropy(mended):
    def kernel(input, target, ignore_index=-100, reduction="mean", label_smoothing=0.0):
        logits = input.float()
        keep = target != ignore_index
        logp = torch.log_softmax(logits, -1)
        loss = -logp.gather(1, (target * keep)[:, None])[:, 0]
        if label_smoothing > 0:
            every = logp if mended else torch.softmax(logits, -1).log()
            loss = (1 - label_smoothing) * loss - (every * (label_smoothing / logits.shape[1])).sum(-1)
        return _reduce(torch.where(keep, loss, 0.0), reduction, keep.sum())

    return kernel


def chunked_cross_entropy(mended):
    def kernel(input, target, ignore_index=-100):
        def rows(logits, labels, reduction):
            return torch.nn.functional.cross_entropy(
                logits.float(), labels, ignore_index=ignore_index, reduction=reduction
            )

        # A short batch is not worth splitting.
        size = max(128, input.shape[0] // 64)
        if input.shape[0] <= size:
            return rows(input, target, "mean")
        loss = torch.cat([rows(x, t, "none") for x, t in zip(input.split(size), target.split(size))])
        return loss.sum() / ((target != ignore_index).sum() if mended else loss.numel())

    return kernel


def _head_pass(hidden, weight, target, size, accumulator):
    """Run the output layer and its loss a chunk of tokens at a time, and form both gradients on the way."""
    w = weight.float()
    count = (target != -100).sum()
    dh = torch.empty(hidden.shape, dtype=torch.float32)
    dw = torch.zeros(weight.shape, dtype=accumulator)
    losses = []
    for start in range(0, hidden.shape[0], size):
        h = hidden[start : start + size].float()
        loss, grad = _rows_loss_and_grad(h @ w.T, target[start : start + size])
        grad /= count.clamp(min=1)
        dh[start : start + size] = grad @ w
        dw += grad.T @ h
        losses.append(loss)
    return torch.cat(losses).sum() / count, dh, dw


def small_chunk_head(mended):
    class Head(torch.autograd.Function):
        @staticmethod
        def forward(ctx, hidden, weight, target):
            size = max(32, hidden.shape[0] // 1024)
            loss, dh, dw = _head_pass(hidden, weight, target, size, torch.float32 if mended else weight.dtype)
            ctx.save_for_backward(dh, dw)
            ctx.dtype = hidden.dtype
            return loss

        @staticmethod
        @once_differentiable
        def backward(ctx, dloss):
            dh, dw = ctx.saved_tensors
            return (dh * dloss).to(ctx.dtype), (dw.float() * dloss).to(ctx.dtype), None

    def kernel(input, linear_weight, target):
        return Head.apply(input, linear_weight, target)

    return kernel


def precomputed_head(mended):
    class Head(torch.autograd.Function):
        @staticmethod
        def forward(ctx, hidden, weight, target):
            loss, dh, dw = _head_pass(hidden, weight, target, 1024, torch.float32)
            ctx.save_for_backward(dh, dw)
            ctx.dtype = hidden.dtype
            return loss

        @staticmethod
        @once_differentiable
        def backward(ctx, dloss):
            dh, dw = (g.mul(dloss) if mended else g.mul_(dloss) for g in ctx.saved_tensors)
            return dh.to(ctx.dtype), dw.to(ctx.dtype), None

    def kernel(input, linear_weight, target):
        return Head.apply(input, linear_weight, target)

    return kernel


def sharded_token_log_probs(mended):
    width = 4096

    class Sharded(torch.autograd.Function):
        @staticmethod
        def forward(ctx, logits, target):
            shards = logits.split(width, 1)
            peak = torch.stack([s.amax(1) for s in shards]).amax(0).float()[:, None]
            total = torch.stack([(s.float() - peak).exp().sum(1) for s in shards]).sum(0)[:, None]
            ctx.save_for_backward(logits, target, peak, total)
            return ((logits.gather(1, target[:, None]).float() - peak) - total.log())[:, 0]

        @staticmethod
        @once_differentiable
        def backward(ctx, dout):
            logits, target, peak, total = ctx.saved_tensors
            pieces = []
            for rank, shard in enumerate(logits.split(width, 1)):
                hit = torch.arange(shard.shape[1]) + rank * width == target[:, None]
                scale = dout if mended else dout * (target // width == rank)
                pieces.append((hit.float() - (shard.float() - peak).exp() / total) * scale[:, None])
            return torch.cat(pieces, 1).to(logits.dtype), None

    def kernel(input, target):
        return Sharded.apply(input, target)

    return kernel


def policy_entropy(mended):
    def kernel(logits):
        flat = logits.reshape(-1, logits.shape[-1])
        pieces = []
        for chunk in flat.split(max(128, flat.shape[0] // 32)):
            logp = torch.log_softmax(chunk.float(), -1)
            probs = logp.exp()
            if mended:
                logp = logp.masked_fill(probs == 0, 0.0)
            pieces.append(-(probs * logp).sum(-1))
        return torch.cat(pieces).reshape(logits.shape[:-1])

    return kernel


def dense_nll(mended):
    def kernel(input, target, weight=None, ignore_index=-100, reduction="mean"):
        axis = min(1, input.ndim - 1)
        keep = target != ignore_index
        index = target * keep
        share = keep.float() if weight is None else weight.float()[index] * keep
        picked = input.gather(axis, index.unsqueeze(axis)).squeeze(axis).float()
        loss = -torch.where(keep, picked, 0.0) * share
        if reduction != "mean":
            return _reduce(loss, reduction, None)
        totals = torch.float32 if mended else input.dtype
        return loss.sum().to(totals) / share.sum().to(totals)

    return kernel


def _pair(factory, op, dtype, order, limits, fault, source):
    return {
        "name": factory.__name__,
        "op": op,
        "dtype": dtype,
        "order": order,
        "limits": limits,
        "fault": fault,
        "source": source,
        "sound": factory(True),
        "faulty": factory(False),
    }


_ROWS = {"ndim": 2, "form": "indices"}
_HEAD = {"ndim": 2, "nonempty": True, "range": [-1e15, 1e15]}

KERNELS = [
    _pair(
        eager_grad_cross_entropy,
        "cross_entropy",
        "bfloat16",
        1,
        dict(_ROWS),
        "The backward pass scales every row by the incoming gradient of the first row.",
        "NVIDIA/TransformerEngine, PR 2139",
    ),
    _pair(
        smoothed_cross_entropy,
        "cross_entropy",
        "bfloat16",
        2,
        dict(_ROWS),
        "The smoothing term takes the log of probabilities that can underflow, so a wide gap gives an infinite loss.",
        "NVIDIA/Megatron-LM, PR 5522",
    ),
    _pair(
        chunked_cross_entropy,
        "cross_entropy",
        "bfloat16",
        2,
        dict(_ROWS),
        "Once the batch is long enough to be chunked, the mean counts ignored tokens in its divisor.",
        "Lightning-AI/litgpt, PR 751",
    ),
    _pair(
        small_chunk_head,
        "linear_cross_entropy",
        "bfloat16",
        1,
        dict(_HEAD),
        "The weight gradient is accumulated across token chunks in bfloat16, so its error grows with the batch.",
        "linkedin/Liger-Kernel, PR 1391",
    ),
    _pair(
        precomputed_head,
        "linear_cross_entropy",
        "bfloat16",
        1,
        dict(_HEAD),
        "The backward pass scales its saved gradients in place, so a second pass over a retained graph fails.",
        "Dao-AILab/quack, PR 209",
    ),
    _pair(
        sharded_token_log_probs,
        "token_log_probs",
        "bfloat16",
        1,
        {"ndim": 2},
        "A vocabulary shard that does not own the target token gets no gradient for that row.",
        "modelscope/ms-swift, PR 9947",
    ),
    _pair(
        policy_entropy,
        "entropy",
        "bfloat16",
        2,
        {},
        "A logit masked to minus infinity contributes zero times infinity, which makes the entropy NaN.",
        "huggingface/trl, issue 7221",
    ),
    _pair(
        dense_nll,
        "nll_loss",
        "float16",
        2,
        {},
        "The mean keeps its two totals in float16, which overflow when there are many targets.",
        "pytorch/pytorch, issue 61523",
    ),
]
