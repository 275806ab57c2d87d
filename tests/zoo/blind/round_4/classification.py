"""Cross-entropy and negative log-likelihood kernels, with and without a fused projection."""

import torch
from torch.autograd.function import once_differentiable

INDICES = {"ndim": 2, "form": "indices", "nonempty": True}


def _reduce(rows, count, reduction):
    if reduction == "none":
        return rows
    return rows.sum() / count if reduction == "mean" else rows.sum()


def _labels(target, ignore_index):
    keep = target != ignore_index
    return keep, torch.where(keep, target, 0).long()


def _log_probs(x):
    z = x - x.amax(-1, keepdim=True)
    return z - z.exp().sum(-1, keepdim=True).log()


def _row_loss(logp, label, smoothing):
    loss = -logp.gather(1, label[:, None])[:, 0]
    if smoothing:
        loss = (1 - smoothing) * loss - (logp * (smoothing / logp.shape[1])).sum(1)
    return loss


def _row_grad(logp, label, smoothing):
    grad = logp.exp()
    own = logp.gather(1, label[:, None]).expm1() + smoothing
    grad.scatter_(1, label[:, None], own)
    return grad - smoothing / logp.shape[1]


def make_sharded(faulty):
    """The vocabulary is split in two, as on two tensor-parallel ranks."""

    class Sharded(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, label, keep, smoothing):
            shards = x.tensor_split(min(2, x.shape[1]), 1)
            top = torch.stack([s.amax(1) for s in shards]).amax(0)[:, None]
            log_total = sum((s - top).exp().sum(1, keepdim=True) for s in shards).log()
            loss = (log_total - (x.gather(1, label[:, None]) - top))[:, 0]
            seen = shards[:1] if faulty else shards
            classes = sum(s.shape[1] for s in seen)
            if smoothing:
                average = sum(((s - top - log_total) / classes).sum(1) for s in seen)
                loss = (1 - smoothing) * loss - smoothing * average
            ctx.save_for_backward(x, label, keep, top, log_total)
            ctx.smoothing, ctx.classes = smoothing, classes
            return torch.where(keep, loss, 0)

        @staticmethod
        @once_differentiable
        def backward(ctx, g):
            x, label, keep, top, log_total = ctx.saved_tensors
            logp = x - top - log_total
            grad = logp.exp().scatter_(1, label[:, None], logp.gather(1, label[:, None]).expm1() + ctx.smoothing)
            grad -= ctx.smoothing / ctx.classes
            return torch.where(keep[:, None], grad * g[:, None], 0), None, None, None

    def cross_entropy(input, target, ignore_index=-100, reduction="mean", label_smoothing=0.0):
        keep, label = _labels(target, ignore_index)
        return _reduce(Sharded.apply(input, label, keep, label_smoothing), keep.sum(), reduction)

    return cross_entropy


def make_token_mean(faulty):
    class TokenMean(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, target, ignore_index, reduction, smoothing):
            keep, label = _labels(target, ignore_index)
            count = keep.numel() if faulty else keep.sum()
            ctx.save_for_backward(x, label, keep)
            ctx.divisor, ctx.smoothing = count if reduction == "mean" else 1, smoothing
            return _reduce(torch.where(keep, _row_loss(_log_probs(x.float()), label, smoothing), 0), count, reduction)

        @staticmethod
        @once_differentiable
        def backward(ctx, g):
            x, label, keep = ctx.saved_tensors
            grad = _row_grad(_log_probs(x.float()), label, ctx.smoothing) * (g.reshape(-1, 1) / ctx.divisor)
            return torch.where(keep[:, None], grad, 0).to(x.dtype), None, None, None, None

    def cross_entropy(input, target, ignore_index=-100, reduction="mean", label_smoothing=0.0):
        rows = input if input.ndim == 1 else input.movedim(1, -1)
        out = TokenMean.apply(
            rows.reshape(-1, rows.shape[-1]), target.reshape(-1), ignore_index, reduction, label_smoothing
        )
        return out.reshape(target.shape) if reduction == "none" else out

    return cross_entropy


def make_eager_gradient(faulty):
    """The forward pass leaves the gradient behind; the backward pass only scales it."""

    class Eager(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, target, weight, ignore_index, reduction):
            keep, label = _labels(target, ignore_index)
            share = keep.float() if weight is None else weight.float()[label] * keep
            logp = _log_probs(x.float())
            factor = share / share.sum() if reduction == "mean" else share
            ctx.save_for_backward(torch.where(keep[:, None], _row_grad(logp, label, 0.0) * factor[:, None], 0))
            ctx.dtype = x.dtype
            return _reduce(torch.where(keep, _row_loss(logp, label, 0.0) * share, 0), share.sum(), reduction)

        @staticmethod
        @once_differentiable
        def backward(ctx, g):
            (grad,) = ctx.saved_tensors
            scale = g.reshape(-1, 1)
            if faulty:
                scale = scale[:1]
            return (grad * scale).to(ctx.dtype), None, None, None, None

    def cross_entropy(input, target, weight=None, ignore_index=-100, reduction="mean"):
        return Eager.apply(input, target, weight, ignore_index, reduction)

    return cross_entropy


def make_composite(faulty):
    def cross_entropy(input, target, ignore_index=-100, reduction="mean"):
        keep, label = _labels(target, ignore_index)
        x = torch.where(keep[:, None], input, 0)
        top = x.detach().amax(1)
        log_total = (x - top[:, None]).exp().sum(1).log()
        picked = x.gather(1, label[:, None])[:, 0]
        loss = (top + log_total) - picked if faulty else log_total - (picked - top)
        return _reduce(torch.where(keep, loss, 0), keep.sum(), reduction)

    return cross_entropy


def make_dense_nll(faulty):
    def nll_loss(input, target, weight=None, ignore_index=-100, reduction="mean"):
        accumulator = input.dtype if faulty else torch.float32
        keep, label = _labels(target, ignore_index)
        axis = min(1, input.ndim - 1)
        picked = input.gather(axis, label.unsqueeze(axis)).squeeze(axis).float()
        share = keep.float() if weight is None else weight.detach().float()[label] * keep
        loss = torch.where(keep, -picked * share, 0)
        if reduction == "none":
            return loss
        total = loss.sum(dtype=accumulator)
        return (total / share.sum(dtype=accumulator) if reduction == "mean" else total).float()

    return nll_loss


def make_scatter_nll(faulty):
    class Scatter(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, target, weight, ignore_index, reduction):
            keep, label = _labels(target, ignore_index)
            share = keep.to(x.dtype) if weight is None else weight[label] * keep
            ctx.save_for_backward(target, keep, share)
            ctx.shape, ctx.mean = x.shape, reduction == "mean"
            return _reduce(torch.where(keep, -x.gather(1, label[:, None])[:, 0] * share, 0), share.sum(), reduction)

        @staticmethod
        @once_differentiable
        def backward(ctx, g):
            target, keep, share = ctx.saved_tensors
            rows, classes = ctx.shape
            value = torch.where(keep, -g * (share / share.sum() if ctx.mean else share), 0)
            address = torch.arange(rows) * classes + target
            grad = value.new_zeros(rows * classes)
            grad[address[keep]] = value[keep]
            if faulty:
                stray = ~keep & (address >= 0) & (address < grad.numel())
                grad[address[stray]] = value[stray]
            return grad.view(rows, classes), None, None, None, None

    def nll_loss(input, target, weight=None, ignore_index=-100, reduction="mean"):
        return Scatter.apply(input, target, weight, ignore_index, reduction)

    return nll_loss


def make_row_chunked_head(faulty):
    def chunks(rows):
        step = max(16, -(-rows // 512))
        return [slice(i, i + step) for i in range(0, rows, step)]

    class Head(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, w, label, keep, smoothing):
            ctx.save_for_backward(x, w, label, keep)
            ctx.smoothing = smoothing
            wide = w.float()
            parts = [_row_loss(_log_probs(x[c].float() @ wide.T), label[c], smoothing) for c in chunks(len(x))]
            return torch.where(keep, torch.cat(parts), 0)

        @staticmethod
        @once_differentiable
        def backward(ctx, g):
            x, w, label, keep = ctx.saved_tensors
            wide = w.float()
            dx = torch.empty_like(x)
            dw = torch.zeros(w.shape, dtype=w.dtype if faulty else torch.float32)
            for c in chunks(len(x)):
                h = x[c].float()
                dz = _row_grad(_log_probs(h @ wide.T), label[c], ctx.smoothing) * g[c, None]
                dz = torch.where(keep[c, None], dz, 0)
                dx[c] = dz @ wide
                dw += dz.T @ h
            return dx, dw.to(w.dtype), None, None, None

    def linear_cross_entropy(input, linear_weight, target, ignore_index=-100, reduction="mean", label_smoothing=0.0):
        keep, label = _labels(target, ignore_index)
        return _reduce(Head.apply(input, linear_weight, label, keep, label_smoothing), keep.sum(), reduction)

    return linear_cross_entropy


def make_one_pass_head(faulty):
    class Head(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, w, target, ignore_index):
            keep, label = _labels(target, ignore_index)
            count = keep.sum()
            loss, dx, dw = x.new_empty(len(x)), torch.empty_like(x), torch.zeros_like(w)
            step = max(256, -(-len(x) // 32))
            for start in range(0, len(x), step):
                c = slice(start, start + step)
                logp = _log_probs(x[c] @ w.T)
                loss[c] = _row_loss(logp, label[c], 0.0)
                dz = torch.where(keep[c, None], _row_grad(logp, label[c], 0.0) / count, 0)
                dx[c] = dz @ w
                dw += dz.T @ x[c]
            ctx.save_for_backward(dx, dw)
            return torch.where(keep, loss, 0).sum() / count

        @staticmethod
        @once_differentiable
        def backward(ctx, g):
            dx, dw = ctx.saved_tensors
            if faulty:
                return dx.mul_(g), dw.mul_(g), None, None
            return dx * g, dw * g, None, None

    def linear_cross_entropy(input, linear_weight, target, ignore_index=-100):
        return Head.apply(input, linear_weight, target, ignore_index)

    return linear_cross_entropy


class _SoftTargets(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, target, smoothing):
        ctx.save_for_backward(x, target)
        ctx.smoothing = smoothing
        q = target.float() * (1 - smoothing) + smoothing / x.shape[1]
        return -torch.where(q == 0, 0, q * x.float().log_softmax(1)).sum(1)

    @staticmethod
    @once_differentiable
    def backward(ctx, g):
        x, target = ctx.saved_tensors
        q = target.float() * (1 - ctx.smoothing) + ctx.smoothing / x.shape[1]
        logp, g = x.float().log_softmax(1), g.unsqueeze(1)
        dx = g * (logp.exp() * q.sum(1, keepdim=True) - q)
        dt = (-g * (1 - ctx.smoothing) * logp).to(target.dtype) if ctx.needs_input_grad[1] else None
        return dx.to(x.dtype), dt, None


def soft_target_cross_entropy(input, target, reduction="mean", label_smoothing=0.0):
    rows = _SoftTargets.apply(input, target, label_smoothing)
    return _reduce(rows, rows.numel(), reduction)


class _VocabularyTiles(torch.autograd.Function):
    """Never holds more than one tile of the logits."""

    TILE = 4096

    @staticmethod
    def forward(ctx, x, w, target, keep):
        h = x.float()
        top = h.new_full((len(h),), -torch.inf)
        total, picked = torch.zeros_like(top), torch.zeros_like(top)
        for start in range(0, len(w), _VocabularyTiles.TILE):
            z = h @ w[start : start + _VocabularyTiles.TILE].float().T
            new_top = torch.maximum(top, z.amax(1))
            total = total * (top - new_top).exp() + (z - new_top[:, None]).exp().sum(1)
            top = new_top
            hit = torch.arange(start, start + z.shape[1]) == target[:, None]
            picked += torch.where(hit, z, 0).sum(1)
        ctx.save_for_backward(x, w, target, keep, top, total)
        return torch.where(keep, total.log() + (top - picked), 0)

    @staticmethod
    @once_differentiable
    def backward(ctx, g):
        x, w, target, keep, top, total = ctx.saved_tensors
        h, g = x.float(), torch.where(keep, g, 0)[:, None]
        dh, dw = torch.zeros_like(h), torch.empty_like(w)
        for start in range(0, len(w), _VocabularyTiles.TILE):
            tile = w[start : start + _VocabularyTiles.TILE].float()
            hit = torch.arange(start, start + len(tile)) == target[:, None]
            dz = g * ((h @ tile.T - top[:, None]).exp() / total[:, None] - hit.float())
            dh += dz @ tile
            dw[start : start + len(tile)] = dz.T @ h
        return dh.to(x.dtype), dw, None, None


def vocabulary_tiled_head(input, linear_weight, target, ignore_index=-100, reduction="mean"):
    keep = target != ignore_index
    return _reduce(_VocabularyTiles.apply(input, linear_weight, target, keep), keep.sum(), reduction)


KERNELS = [
    {
        "name": "ce_sharded",
        "op": "cross_entropy",
        "dtype": "float32",
        "faulty": make_sharded(True),
        "sound": make_sharded(False),
        "limits": INDICES,
        "order": 1,
        "fault": "Label smoothing takes the class count and the mean log-probability from one shard of the vocabulary.",
        "source": "NVIDIA/Megatron-LM, issue 737",
    },
    {
        "name": "ce_token_mean",
        "op": "cross_entropy",
        "dtype": "bfloat16",
        "faulty": make_token_mean(True),
        "sound": make_token_mean(False),
        "limits": {"form": "indices", "nonempty": True},
        "order": 1,
        "fault": "The mean divides by all rows, the ignored ones included.",
        "source": "ROCm/TransformerEngine, PR 336",
    },
    {
        "name": "ce_eager_gradient",
        "op": "cross_entropy",
        "dtype": "bfloat16",
        "faulty": make_eager_gradient(True),
        "sound": make_eager_gradient(False),
        "limits": INDICES,
        "order": 1,
        "fault": "Without reduction, every row is scaled by the first row's upstream gradient.",
        "source": "NVIDIA/TransformerEngine, PR 2139",
    },
    {
        "name": "ce_composite",
        "op": "cross_entropy",
        "dtype": "float32",
        "faulty": make_composite(True),
        "sound": make_composite(False),
        "limits": INDICES,
        "order": 2,
        "fault": "The row maximum is added back before the target logit is taken off, so a large offset absorbs the "
        "loss.",
        "source": "pytorch/pytorch, issue 11752",
    },
    {
        "name": "nll_dense",
        "op": "nll_loss",
        "dtype": "float16",
        "faulty": make_dense_nll(True),
        "sound": make_dense_nll(False),
        "limits": {},
        "order": 1,
        "fault": "The summed loss and the total weight are kept in float16 and overflow on large batches.",
        "source": "pytorch/pytorch, issues 29429 and 61523",
    },
    {
        "name": "nll_scatter",
        "op": "nll_loss",
        "dtype": "float32",
        "faulty": make_scatter_nll(True),
        "sound": make_scatter_nll(False),
        "limits": {"ndim": 2},
        "order": 1,
        "fault": "An ignored row stores its zero at an address made from ignore_index, which can wipe another row's "
        "gradient.",
        "source": "flagos-ai/FlagGems, issue 5025",
    },
    {
        "name": "head_row_chunked",
        "op": "linear_cross_entropy",
        "dtype": "bfloat16",
        "faulty": make_row_chunked_head(True),
        "sound": make_row_chunked_head(False),
        "limits": {"ndim": 2, "nonempty": True},
        "order": 1,
        "fault": "The weight gradient is rounded to bfloat16 after every chunk of rows.",
        "source": "linkedin/Liger-Kernel, PR 1391",
    },
    {
        "name": "head_one_pass",
        "op": "linear_cross_entropy",
        "dtype": "float32",
        "faulty": make_one_pass_head(True),
        "sound": make_one_pass_head(False),
        "limits": {"ndim": 2, "nonempty": True},
        "order": 1,
        "fault": "The saved gradients are scaled in place, so a second backward pass over a retained graph fails.",
        "source": "Dao-AILab/quack, PR 209",
    },
    {
        "name": "ce_soft_targets",
        "op": "cross_entropy",
        "dtype": "bfloat16",
        "sound": soft_target_cross_entropy,
        "limits": {"ndim": [2, 3], "form": "probabilities", "nonempty": True},
        "order": 1,
    },
    {
        "name": "head_vocabulary_tiled",
        "op": "linear_cross_entropy",
        "dtype": "bfloat16",
        "sound": vocabulary_tiled_head,
        "limits": {"ndim": 2, "nonempty": True},
        "order": 1,
    },
]
