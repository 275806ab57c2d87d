"""Losses over classes: cross entropy, NLL, fused linear cross entropy, KL divergence and the multi-class hinge."""

import torch
from torch.autograd.function import once_differentiable

VOCAB_TILE = 4096
TOKEN_CHUNK = 64
SHARDS = 4


def _reduce(rows, count, reduction):
    if reduction == "none":
        return rows
    return rows.sum() / count if reduction == "mean" else rows.sum()


def _row_scale(grad, valid, count, reduction):
    """The upstream gradient of each row, zero on ignored rows."""
    return torch.where(valid, grad / count if reduction == "mean" else grad, 0.0)


def _labels(target, ignore_index):
    valid = target != ignore_index
    return valid, torch.where(valid, target, 0).long()


def _online_stats(logits):
    """Row maximum and sum of shifted exponentials, as float32 columns, in one sweep over the vocabulary."""
    top = torch.full((logits.shape[0], 1), torch.finfo(torch.float32).min)
    total = torch.zeros_like(top)
    for tile in logits.split(VOCAB_TILE, 1):
        tile = tile.float()
        new_top = torch.maximum(top, tile.amax(1, keepdim=True))
        total = total * (top - new_top).exp() + (tile - new_top).exp().sum(1, keepdim=True)
        top = new_top
    return top, total


def _subtract_at(rows, label, amount):
    return rows.scatter_add_(1, label[:, None], rows.new_full((rows.shape[0], 1), -amount))


def make_eager_gradient(faulty):
    class EagerGradient(torch.autograd.Function):
        """Forms the logit gradient in the forward pass; the backward pass only scales it."""

        @staticmethod
        def forward(ctx, logits, target, ignore_index, reduction, smoothing):
            valid, label = _labels(target, ignore_index)
            top, total = _online_stats(logits)
            shifted = logits.float() - top
            rows = total.log()[:, 0] - (1 - smoothing) * shifted.gather(1, label[:, None])[:, 0]
            if smoothing:
                rows = rows - (shifted * (smoothing / logits.shape[1])).sum(1)
            slope = _subtract_at(shifted.exp() / total - smoothing / logits.shape[1], label, 1 - smoothing)
            ctx.save_for_backward(slope.masked_fill_(~valid[:, None], 0.0).to(logits.dtype), valid)
            ctx.reduction = reduction
            return _reduce(torch.where(valid, rows, 0.0), valid.sum(), reduction)

        @staticmethod
        @once_differentiable
        def backward(ctx, grad):
            slope, valid = ctx.saved_tensors
            if faulty:
                grad = grad.reshape(-1)[0]
            scale = _row_scale(grad, valid, valid.sum(), ctx.reduction)
            return (slope.float() * scale[:, None]).to(slope.dtype), None, None, None, None

    def cross_entropy(input, target, ignore_index=-100, reduction="mean", label_smoothing=0.0):
        return EagerGradient.apply(input, target, ignore_index, reduction, label_smoothing)

    return cross_entropy


def make_lean_memory(faulty):
    class LeanMemory(torch.autograd.Function):
        """Writes the logit gradient tile by tile into one buffer of the logits' dtype."""

        @staticmethod
        def forward(ctx, logits, target, ignore_index, reduction):
            logits = logits.contiguous()
            valid, label = _labels(target, ignore_index)
            top, total = _online_stats(logits)
            rows = (total.log() - (logits.gather(1, label[:, None]).float() - top))[:, 0]
            if ctx.needs_input_grad[0]:
                buffer = logits.data if faulty else torch.empty_like(logits)
                for start in range(0, logits.shape[1], VOCAB_TILE):
                    tile = logits[:, start : start + VOCAB_TILE].float()
                    hit = torch.arange(start, start + tile.shape[1]) == label[:, None]
                    slope = (tile - top).exp() / total - hit.float()
                    buffer[:, start : start + VOCAB_TILE] = torch.where(valid[:, None], slope, 0.0)
                ctx.save_for_backward(buffer, valid)
            ctx.reduction = reduction
            return _reduce(torch.where(valid, rows, 0.0), valid.sum(), reduction)

        @staticmethod
        @once_differentiable
        def backward(ctx, grad):
            buffer, valid = ctx.saved_tensors
            scale = _row_scale(grad, valid, valid.sum(), ctx.reduction)
            return (buffer.float() * scale[:, None]).to(buffer.dtype), None, None, None

    def cross_entropy(input, target, ignore_index=-100, reduction="mean"):
        return LeanMemory.apply(input, target, ignore_index, reduction)

    return cross_entropy


def make_vocab_parallel(faulty):
    class VocabParallel(torch.autograd.Function):
        """The vocabulary is split over ranks, whose partial results are combined; rank 0 reports the loss."""

        @staticmethod
        def forward(ctx, logits, target, ignore_index, reduction, smoothing):
            valid, label = _labels(target, ignore_index)
            shards = logits.tensor_split(min(SHARDS, logits.shape[1]), 1)
            top = torch.stack([shard.amax(1, keepdim=True) for shard in shards]).amax(0)
            shards = [shard - top for shard in shards]
            total = sum(shard.exp().sum(1, keepdim=True) for shard in shards)
            rows = total.log()[:, 0] - (1 - smoothing) * (logits.gather(1, label[:, None]) - top)[:, 0]
            seen = shards[:1] if faulty else shards
            ctx.floor = smoothing / sum(shard.shape[1] for shard in seen)
            if smoothing:
                rows = rows - sum((shard * ctx.floor).sum(1) for shard in seen)
            ctx.save_for_backward(torch.cat([shard.exp() / total for shard in shards], 1), valid, label)
            ctx.reduction, ctx.smoothing = reduction, smoothing
            return _reduce(torch.where(valid, rows, 0.0), valid.sum(), reduction)

        @staticmethod
        @once_differentiable
        def backward(ctx, grad):
            probs, valid, label = ctx.saved_tensors
            slope = _subtract_at(probs - ctx.floor, label, 1 - ctx.smoothing)
            scale = _row_scale(grad, valid, valid.sum(), ctx.reduction)
            return torch.where(valid[:, None], slope * scale[:, None], 0.0), None, None, None, None

    def cross_entropy(input, target, ignore_index=-100, reduction="mean", label_smoothing=0.0):
        return VocabParallel.apply(input, target, ignore_index, reduction, label_smoothing)

    return cross_entropy


def make_saved_normaliser(faulty):
    class SavedNormaliser(torch.autograd.Function):
        """Keeps only per-row statistics and rebuilds the probabilities in the backward pass."""

        @staticmethod
        def forward(ctx, logits, target, ignore_index, reduction):
            valid, label = _labels(target, ignore_index)
            top, total = _online_stats(logits)
            rest = total.log()
            if faulty:
                top, rest = top + rest, torch.zeros_like(rest)
            rows = (rest - (logits.gather(1, label[:, None]) - top))[:, 0]
            ctx.save_for_backward(logits, top, rest, valid, label)
            ctx.reduction = reduction
            return _reduce(torch.where(valid, rows, 0.0), valid.sum(), reduction)

        @staticmethod
        @once_differentiable
        def backward(ctx, grad):
            logits, top, rest, valid, label = ctx.saved_tensors
            slope = _subtract_at(((logits - top) - rest).exp(), label, 1.0)
            scale = _row_scale(grad, valid, valid.sum(), ctx.reduction)
            return torch.where(valid[:, None], slope * scale[:, None], 0.0), None, None, None

    def cross_entropy(input, target, ignore_index=-100, reduction="mean"):
        return SavedNormaliser.apply(input, target, ignore_index, reduction)

    return cross_entropy


def make_nll(faulty):
    class Nll(torch.autograd.Function):
        @staticmethod
        def forward(ctx, log_probs, target, weight, ignore_index, reduction):
            axis = min(1, log_probs.dim() - 1)
            valid, label = _labels(target, ignore_index)
            factor = torch.where(valid, 1.0 if weight is None else weight.float()[label], 0.0)
            picked = log_probs.gather(axis, label.unsqueeze(axis)).squeeze(axis).float()
            rows = torch.where(valid, -picked * factor, 0.0)
            total, mass = rows.sum(), factor.sum()
            if faulty:
                total, mass = total.to(log_probs.dtype).float(), mass.to(log_probs.dtype).float()
            ctx.save_for_backward(valid, label, factor, mass)
            ctx.meta = axis, log_probs.shape, log_probs.dtype, reduction
            return {"none": rows, "sum": total, "mean": total / mass}[reduction]

        @staticmethod
        @once_differentiable
        def backward(ctx, grad):
            valid, label, factor, mass = ctx.saved_tensors
            axis, shape, dtype, reduction = ctx.meta
            value = (-factor * _row_scale(grad, valid, mass, reduction)).to(dtype)
            out = torch.zeros(shape, dtype=dtype).scatter_(axis, label.unsqueeze(axis), value.unsqueeze(axis))
            return out, None, None, None, None

    def nll_loss(input, target, weight=None, ignore_index=-100, reduction="mean"):
        return Nll.apply(input, target, weight, ignore_index, reduction)

    return nll_loss


def make_token_chunked(faulty):
    class TokenChunked(torch.autograd.Function):
        """Projects a chunk of tokens at a time, so that the full logits never exist."""

        @staticmethod
        def forward(ctx, hidden, head, target, ignore_index, reduction):
            valid, label = _labels(target, ignore_index)
            wide, rows = head.float(), []
            for h, y in zip(hidden.split(TOKEN_CHUNK), label.split(TOKEN_CHUNK)):
                logits = h.float() @ wide.T
                logits -= logits.amax(1, keepdim=True)
                rows.append(logits.exp().sum(1).log() - logits.gather(1, y[:, None])[:, 0])
            ctx.save_for_backward(hidden, head, valid, label)
            ctx.reduction = reduction
            return _reduce(torch.where(valid, torch.cat(rows), 0.0), valid.sum(), reduction)

        @staticmethod
        @once_differentiable
        def backward(ctx, grad):
            hidden, head, valid, label = ctx.saved_tensors
            scale = _row_scale(grad, valid, valid.sum(), ctx.reduction)
            wide, d_hidden = head.float(), []
            d_head = torch.zeros(head.shape, dtype=head.dtype if faulty else torch.float32)
            for h, y, s in zip(hidden.split(TOKEN_CHUNK), label.split(TOKEN_CHUNK), scale.split(TOKEN_CHUNK)):
                h = h.float()
                probs = h @ wide.T
                probs = probs.sub_(probs.amax(1, keepdim=True)).exp_()
                slope = _subtract_at(probs.div_(probs.sum(1, keepdim=True)), y, 1.0).mul_(s[:, None])
                d_hidden.append((slope @ wide).to(hidden.dtype))
                d_head += slope.T @ h
            return torch.cat(d_hidden), d_head.to(head.dtype), None, None, None

    def linear_cross_entropy(input, linear_weight, target, ignore_index=-100, reduction="mean"):
        return TokenChunked.apply(input, linear_weight, target, ignore_index, reduction)

    return linear_cross_entropy


def make_multi_margin(faulty):
    class MultiMargin(torch.autograd.Function):
        @staticmethod
        def forward(ctx, scores, target, p, margin, weight, reduction):
            batch, classes = scores.shape
            gap = (scores - scores.gather(1, target[:, None]) + margin).clamp(min=0).scatter_(1, target[:, None], 0.0)
            factor = (scores.new_ones(batch) if weight is None else weight[target]) / classes
            ctx.save_for_backward(gap, factor, target)
            ctx.meta = p, classes if faulty else batch, reduction
            return _reduce((gap if p == 1 else gap * gap).sum(1) * factor, ctx.meta[1], reduction)

        @staticmethod
        @once_differentiable
        def backward(ctx, grad):
            gap, factor, target = ctx.saved_tensors
            p, count, reduction = ctx.meta
            slope = (gap > 0).to(gap.dtype) if p == 1 else 2 * gap
            slope.scatter_(1, target[:, None], -slope.sum(1, keepdim=True))
            scale = factor * (grad / count if reduction == "mean" else grad)
            return slope * scale[:, None], None, None, None, None, None

    def multi_margin_loss(input, target, p=1, margin=1.0, weight=None, reduction="mean"):
        return MultiMargin.apply(input, target, p, margin, weight, reduction)

    return multi_margin_loss


class _SoftTargets(torch.autograd.Function):
    @staticmethod
    def _parts(logits, target, smoothing):
        shifted = logits.float() - logits.amax(1, keepdim=True).float()
        log_probs = shifted - shifted.exp().sum(1, keepdim=True).log()
        return log_probs, target.float() * (1 - smoothing) + smoothing / logits.shape[1]

    @staticmethod
    def forward(ctx, logits, target, reduction, smoothing):
        log_probs, mix = _SoftTargets._parts(logits, target, smoothing)
        ctx.save_for_backward(logits, target)
        ctx.meta = reduction, smoothing
        return _reduce(-torch.where(mix == 0, 0.0, mix * log_probs).sum(1), logits.shape[0], reduction)

    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        logits, target = ctx.saved_tensors
        reduction, smoothing = ctx.meta
        log_probs, mix = _SoftTargets._parts(logits, target, smoothing)
        scale = (grad / logits.shape[0] if reduction == "mean" else grad).reshape(-1, 1)
        d_logits = (log_probs.exp() * mix.sum(1, keepdim=True) - mix) * scale
        d_target = (log_probs * (scale * (smoothing - 1))).to(target.dtype) if ctx.needs_input_grad[1] else None
        return d_logits.to(logits.dtype), d_target, None, None


def soft_target_cross_entropy(input, target, reduction="mean", label_smoothing=0.0):
    return _SoftTargets.apply(input, target, reduction, label_smoothing)


def segmentation_cross_entropy(input, target, weight=None, ignore_index=-100, reduction="mean", label_smoothing=0.0):
    """Class-weighted cross entropy over any number of spatial axes, computed channels-last."""
    logits = input.movedim(min(1, input.dim() - 1), -1)
    keep = target != ignore_index
    index = target.masked_fill(~keep, 0).long()
    shifted = logits - logits.detach().amax(-1, keepdim=True)
    surprise = shifted.exp().sum(-1, keepdim=True).log() - shifted
    weight = logits.new_ones(logits.shape[-1]) if weight is None else weight.detach()
    loss = (1 - label_smoothing) * weight[index] * surprise.gather(-1, index.unsqueeze(-1)).squeeze(-1)
    if label_smoothing > 0:
        loss = loss + (surprise * (weight * (label_smoothing / logits.shape[-1]))).sum(-1)
    return _reduce(loss.masked_fill(~keep, 0.0), (weight[index] * keep).sum(), reduction)


class _VocabTiledHead(torch.autograd.Function):
    """Sweeps the classifier in tiles of classes, with an online normaliser for each token."""

    @staticmethod
    def forward(ctx, hidden, head, target, ignore_index, reduction):
        valid = target != ignore_index
        top = hidden.new_full((hidden.shape[0],), -torch.inf)
        total, picked = torch.zeros_like(top), torch.zeros_like(top)
        for start in range(0, head.shape[0], VOCAB_TILE):
            logits = hidden @ head[start : start + VOCAB_TILE].T
            local = (target - start).clamp(0, logits.shape[1] - 1)
            picked = torch.where(local + start == target, logits.gather(1, local[:, None])[:, 0], picked)
            new_top = torch.maximum(top, logits.amax(1))
            total = total * (top - new_top).exp() + (logits - new_top[:, None]).exp().sum(1)
            top = new_top
        ctx.save_for_backward(hidden, head, target, valid, top, total)
        ctx.reduction = reduction
        return _reduce(torch.where(valid, total.log() + (top - picked), 0.0), valid.sum(), reduction)

    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        hidden, head, target, valid, top, total = ctx.saved_tensors
        scale = _row_scale(grad, valid, valid.sum(), ctx.reduction)[:, None]
        d_hidden, d_head = torch.zeros_like(hidden), torch.empty_like(head)
        for start in range(0, head.shape[0], VOCAB_TILE):
            tile = head[start : start + VOCAB_TILE]
            probs = (hidden @ tile.T - top[:, None]).exp() / total[:, None]
            hit = torch.arange(start, start + tile.shape[0]) == target[:, None]
            slope = (probs - hit.to(probs.dtype)) * scale
            d_hidden += slope @ tile
            d_head[start : start + VOCAB_TILE] = sum(s.T @ h for s, h in zip(slope.split(1024), hidden.split(1024)))
        return d_hidden, d_head, None, None, None


def vocab_tiled_linear_cross_entropy(input, linear_weight, target, ignore_index=-100, reduction="mean"):
    return _VocabTiledHead.apply(input, linear_weight, target, ignore_index, reduction)


class _Distillation(torch.autograd.Function):
    @staticmethod
    def forward(ctx, student, teacher, log_target):
        probs, log_probs = (teacher.exp(), teacher) if log_target else (teacher, teacher.log())
        ctx.save_for_backward(probs)
        return torch.where(probs == 0, 0.0, probs * (log_probs - student))

    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        return -grad * ctx.saved_tensors[0], None, None


def distillation_kl_div(input, target, reduction="mean", log_target=False):
    terms = _Distillation.apply(*torch.broadcast_tensors(input, target.detach()), log_target)
    if reduction == "batchmean":
        return terms.sum() / (input.shape[0] if input.dim() else 1)
    return _reduce(terms, terms.numel(), reduction)


KERNELS = [
    {
        "name": "ce_eager_gradient",
        "op": "cross_entropy",
        "dtype": "bfloat16",
        "faulty": make_eager_gradient(True),
        "sound": make_eager_gradient(False),
        "limits": {"ndim": 2, "form": "indices", "nonempty": True},
        "order": 1,
        "fault": "With reduction='none' every row is scaled by the upstream gradient of the first row.",
        "source": "NVIDIA/TransformerEngine, PR 2139",
    },
    {
        "name": "ce_lean_memory",
        "op": "cross_entropy",
        "dtype": "bfloat16",
        "faulty": make_lean_memory(True),
        "sound": make_lean_memory(False),
        "limits": {"ndim": 2, "form": "indices", "nonempty": True},
        "order": 1,
        "fault": "The gradient is written over the caller's logits, unseen by autograd's version counter.",
        "source": "linkedin/Liger-Kernel, PR 1251",
    },
    {
        "name": "ce_vocab_parallel",
        "op": "cross_entropy",
        "dtype": "float32",
        "faulty": make_vocab_parallel(True),
        "sound": make_vocab_parallel(False),
        "limits": {"ndim": 2, "form": "indices", "nonempty": True},
        "order": 1,
        "fault": "Label smoothing uses one rank's vocabulary size and mean log-probability.",
        "source": "NVIDIA/Megatron-LM, issue 737",
    },
    {
        "name": "ce_saved_normaliser",
        "op": "cross_entropy",
        "dtype": "float32",
        "faulty": make_saved_normaliser(True),
        "sound": make_saved_normaliser(False),
        "limits": {"ndim": 2, "form": "indices", "nonempty": True},
        "order": 1,
        "fault": "The maximum is added to the log-sum first, so a large common offset of the logits swallows the loss.",
        "source": "pytorch/pytorch, issue 11752",
    },
    {
        "name": "nll_spatial",
        "op": "nll_loss",
        "dtype": "float16",
        "faulty": make_nll(True),
        "sound": make_nll(False),
        "limits": {"nonempty": True},
        "order": 1,
        "fault": "The summed loss and total weight are stored in float16, and overflow before the mean is taken.",
        "source": "pytorch/pytorch, issue 61523",
    },
    {
        "name": "lce_token_chunked",
        "op": "linear_cross_entropy",
        "dtype": "bfloat16",
        "faulty": make_token_chunked(True),
        "sound": make_token_chunked(False),
        "limits": {"ndim": 2, "form": "indices", "nonempty": True},
        "order": 1,
        "fault": "The weight gradient is rounded to bfloat16 after every chunk of tokens.",
        "source": "linkedin/Liger-Kernel, PR 1391",
    },
    {
        "name": "multi_margin_rows",
        "op": "multi_margin_loss",
        "dtype": "float32",
        "faulty": make_multi_margin(True),
        "sound": make_multi_margin(False),
        "limits": {"ndim": 2, "nonempty": True},
        "order": 1,
        "fault": "The mean divides by the number of classes instead of the batch size.",
        "source": "torch/cunn, PR 215",
    },
    {
        "name": "ce_soft_targets",
        "op": "cross_entropy",
        "dtype": "bfloat16",
        "sound": soft_target_cross_entropy,
        "limits": {"ndim": 2, "form": "probabilities", "nonempty": True},
        "order": 1,
    },
    {
        "name": "ce_segmentation",
        "op": "cross_entropy",
        "dtype": "float32",
        "sound": segmentation_cross_entropy,
        "limits": {"form": "indices", "nonempty": True},
        "order": 2,
    },
    {
        "name": "lce_vocab_tiled",
        "op": "linear_cross_entropy",
        "dtype": "float32",
        "sound": vocab_tiled_linear_cross_entropy,
        "limits": {"ndim": 2, "form": "indices", "nonempty": True},
        "order": 1,
    },
    {
        "name": "kl_distillation",
        "op": "kl_div",
        "dtype": "float32",
        "sound": distillation_kl_div,
        "limits": {"frozen": "target"},
        "order": 1,
    },
]
