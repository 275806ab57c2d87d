"""Similarity, ranking and margin losses."""

import torch
from torch.autograd.function import once_differentiable


def _reduce(loss, reduction):
    if reduction == "none":
        return loss
    return loss.mean() if reduction == "mean" else loss.sum()


def make_cosine(faulty):
    def cosine_similarity(x1, x2, dim=1):
        accumulator = x1.dtype if faulty else torch.float32
        a, b = torch.broadcast_tensors(x1.to(accumulator), x2.to(accumulator))
        energy = (a * a).sum(dim).clamp(min=1e-16) * (b * b).sum(dim).clamp(min=1e-16)
        return ((a * b).sum(dim) / energy.sqrt()).to(x1.dtype)

    return cosine_similarity


class _MultiMargin(torch.autograd.Function):
    @staticmethod
    def violations(x, label, margin):
        x = x.float()
        return ((x - x.gather(1, label)) + margin).clamp(min=0).scatter_(1, label, 0)

    @staticmethod
    def forward(ctx, x, label, share, p, margin):
        ctx.save_for_backward(x, label, share)
        ctx.p, ctx.margin = p, margin
        return _MultiMargin.violations(x, label, margin).pow(p).mean(1) * share

    @staticmethod
    @once_differentiable
    def backward(ctx, g):
        x, label, share = ctx.saved_tensors
        v = _MultiMargin.violations(x, label, ctx.margin)
        slope = (v > 0).float() if ctx.p == 1 else 2 * v
        slope.scatter_(1, label, -slope.sum(1, keepdim=True))
        return (slope * (g * share / x.shape[1])[:, None]).to(x.dtype), None, None, None, None


def multi_margin_loss(input, target, p=1, margin=1.0, weight=None, reduction="mean"):
    if p not in (1, 2):
        raise ValueError("p must be 1 or 2")
    share = torch.ones(len(input), dtype=torch.float32) if weight is None else weight.float()[target]
    return _reduce(_MultiMargin.apply(input, target[:, None], share, p, margin), reduction)


def margin_ranking_loss(input1, input2, target, margin=0.0, reduction="mean"):
    lead = (input1.float() - input2.float()) * target.float()
    return _reduce((margin - lead).clamp_min(0), reduction)


class _Length(torch.autograd.Function):
    @staticmethod
    def forward(ctx, d):
        length = d.square().sum(-1).sqrt()
        ctx.save_for_backward(d, length)
        return length

    @staticmethod
    @once_differentiable
    def backward(ctx, g):
        d, length = ctx.saved_tensors
        return g.unsqueeze(-1) * (d / torch.where(length == 0, 1, length).unsqueeze(-1))


def triplet_margin_loss(anchor, positive, negative, margin=1.0, eps=1e-6, swap=False, reduction="mean"):
    near, far = _Length.apply(anchor - positive + eps), _Length.apply(anchor - negative + eps)
    if swap:
        far = torch.minimum(far, _Length.apply(positive - negative + eps))
    return _reduce((near - far + margin).clamp_min(0), reduction)


def cosine_embedding_loss(input1, input2, target, margin=0.0, reduction="mean"):
    first, second = ((t.square().sum(-1) + 1e-12).sqrt() for t in (input1, input2))
    cosine = (input1 * input2).sum(-1) / first / second
    loss = torch.where(target == 1, 1 - cosine, torch.where(target == -1, (cosine - margin).clamp_min(0), 0))
    return _reduce(loss, reduction)


class _LabelTerms(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, t):
        ctx.save_for_backward(x, t)
        return torch.where(x > 0, x * (1 - t), -x * t) + torch.log1p(torch.exp(-x.abs()))

    @staticmethod
    def backward(ctx, g):
        x, t = ctx.saved_tensors
        slope = torch.where(x > 0, (1 - t) - torch.sigmoid(-x), torch.sigmoid(x) - t)
        return (g * slope).sum_to_size(x.shape), (-g * x).sum_to_size(t.shape)


def multilabel_soft_margin_loss(input, target, weight=None, reduction="mean"):
    terms = _LabelTerms.apply(input, target)
    return _reduce((terms if weight is None else terms * weight).mean(-1), reduction)


KERNELS = [
    {
        "name": "cosine_three_sums",
        "op": "cosine_similarity",
        "dtype": "float16",
        "faulty": make_cosine(True),
        "sound": make_cosine(False),
        "limits": {},
        "order": 1,
        "fault": "The product of the squared norms is formed in float16 and overflows for ordinary embeddings, "
        "giving 0.",
        "source": "pytorch/pytorch, issue 69512",
    },
    {
        "name": "multi_margin_fused",
        "op": "multi_margin_loss",
        "dtype": "bfloat16",
        "sound": multi_margin_loss,
        "limits": {"ndim": 2, "nonempty": True},
        "order": 1,
    },
    {
        "name": "margin_ranking_composite",
        "op": "margin_ranking_loss",
        "dtype": "bfloat16",
        "sound": margin_ranking_loss,
        "limits": {},
        "order": 1,
    },
    {
        "name": "triplet_euclidean",
        "op": "triplet_margin_loss",
        "dtype": "float32",
        "sound": triplet_margin_loss,
        "limits": {"ndim": 2},
        "order": 1,
    },
    {
        "name": "cosine_embedding_composite",
        "op": "cosine_embedding_loss",
        "dtype": "float32",
        "sound": cosine_embedding_loss,
        "limits": {"ndim": 2},
        "order": 1,
    },
    {
        "name": "multilabel_fused",
        "op": "multilabel_soft_margin_loss",
        "dtype": "float32",
        "sound": multilabel_soft_margin_loss,
        "limits": {"ndim": 2},
        "order": 2,
    },
]
