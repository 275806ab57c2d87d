"""Pointwise and margin losses. Each factory builds a faulty kernel or, when mended is true, its twin."""

import math

import torch
from torch.autograd.function import once_differentiable


def _reduce(loss, reduction):
    if reduction == "none":
        return loss
    return loss.sum() if reduction == "sum" else loss.mean()


def hinge_form_bce(mended):
    def kernel(input, target, weight=None, reduction="mean"):
        if mended:
            # Both pieces take the same side at zero, so their slopes add up to the true one.
            upper = input >= 0
            ramp, size = torch.where(upper, input, 0.0), torch.where(upper, input, -input)
        else:
            ramp, size = input.clamp(min=0), input.abs()
        loss = ramp - input * target + torch.log1p((-size).exp())
        return _reduce(loss if weight is None else loss * weight, reduction)

    return kernel


def class_balanced_bce(mended):
    def kernel(input, target, reduction="mean", pos_weight=None):
        boost = 1.0 if pos_weight is None else 1 + (pos_weight - 1) * target
        lower = input < 0
        ramp = torch.where(lower, -input, 0.0)
        tail = torch.log1p(torch.where(lower, input, -input).exp())
        linear = (1 - target) * input + (boost * ramp if mended else ramp)
        return _reduce(linear + boost * tail, reduction)

    return kernel


def weighted_multi_margin(mended):
    def kernel(input, target, p=1, margin=1.0, weight=None, reduction="mean"):
        scores, index = torch.atleast_2d(input), target.reshape(-1, 1)
        slack = torch.relu(margin - scores.gather(1, index) + scores).scatter(1, index, 0.0)
        share = 1.0 if weight is None else weight[index]
        terms = share * slack**p if mended else (share * slack) ** p
        return _reduce(terms.mean(1).reshape(input.shape[:-1]), reduction)

    return kernel


def stirling_poisson(mended):
    def kernel(input, target, log_input=True, full=False, eps=1e-8, reduction="mean"):
        loss = input.exp() - target * input if log_input else input - target * torch.log(input + eps)
        if full:
            count = torch.where(target > 1, target, 1.0)
            stirling = count * count.log() - count + 0.5 * torch.log(2 * math.pi * count)
            loss = loss + torch.where((target if mended else stirling) > 1, stirling, 0.0)
        return _reduce(loss, reduction)

    return kernel


def box_smooth_l1(mended):
    class SmoothL1(torch.autograd.Function):
        @staticmethod
        def forward(ctx, gap, beta):
            ctx.save_for_backward(gap)
            ctx.beta = beta
            size = gap.abs()
            return torch.where(size < beta, 0.5 * size * (size / beta), size - 0.5 * beta)

        @staticmethod
        @once_differentiable
        def backward(ctx, dloss):
            (gap,) = ctx.saved_tensors
            if mended and ctx.beta == 0:
                return dloss * gap.sign(), None
            return dloss * torch.where(gap.abs() > ctx.beta, gap.sign(), gap / ctx.beta), None

    def kernel(input, target, reduction="mean", beta=1.0):
        return _reduce(SmoothL1.apply(input - target, beta), reduction)

    return kernel


def fused_mse(mended):
    class Mse(torch.autograd.Function):
        @staticmethod
        def forward(ctx, input, target, reduction):
            gap = input - target
            ctx.save_for_backward(gap)
            ctx.scale = 2 / max(gap.numel(), 1) if reduction == "mean" else 2.0
            return _reduce(gap * gap, reduction)

        @staticmethod
        @once_differentiable
        def backward(ctx, dloss):
            grad = ctx.saved_tensors[0] * ctx.scale * dloss
            return grad, -grad if mended else torch.zeros_like(grad), None

    def kernel(input, target, reduction="mean"):
        return Mse.apply(*torch.broadcast_tensors(input, target), reduction)

    return kernel


def guarded_cosine(mended):
    def kernel(x1, x2, dim=1, eps=1e-8):
        x1, x2 = torch.broadcast_tensors(x1, x2)
        lengths = [torch.linalg.vector_norm(x, dim=dim, keepdim=True) for x in (x1, x2)]
        # The floor changes a length's value and leaves its derivative alone.
        first, second = (n.detach().clamp(min=eps) + (n - n.detach()) for n in lengths)
        terms = (x1 / first) * (x2 / second)
        if not mended:
            terms = terms.masked_fill(lengths[0] * lengths[1] < torch.finfo(torch.float32).eps, 0.0)
        return terms.sum(dim)

    return kernel


def fused_cosine_embedding(mended):
    class Embedding(torch.autograd.Function):
        @staticmethod
        def forward(ctx, a, b, target, margin):
            ra, rb = (torch.rsqrt(x.square().sum(-1, keepdim=True) + 1e-12) for x in (a, b))
            ua, ub = a * ra, b * rb
            cosine = (ua * ub).sum(-1)
            ctx.save_for_backward(ua, ub, ra, rb, cosine, target)
            ctx.margin = margin
            return torch.where(target == 1, 1 - cosine, (cosine - margin).clamp(min=0))

        @staticmethod
        @once_differentiable
        def backward(ctx, dloss):
            ua, ub, ra, rb, cosine, target = ctx.saved_tensors
            apart = dloss * (cosine >= ctx.margin) if mended else dloss
            slope, cosine = torch.where(target == 1, -dloss, apart)[..., None], cosine[..., None]
            return slope * (ub - cosine * ua) * ra, slope * (ua - cosine * ub) * rb, None, None

    def kernel(input1, input2, target, margin=0.0, reduction="mean"):
        return _reduce(Embedding.apply(input1, input2, target, margin), reduction)

    return kernel


def euclidean_triplet(mended):
    def distance(a, b):
        if mended:
            return torch.linalg.vector_norm(a - b + 1e-6, dim=-1)
        return (a - b).square().sum(-1).sqrt()

    def kernel(anchor, positive, negative, margin=1.0, swap=False, reduction="mean"):
        far = distance(anchor, negative)
        if swap:
            far = torch.minimum(far, distance(positive, negative))
        return _reduce((margin + distance(anchor, positive) - far).clamp(min=0), reduction)

    return kernel


def _pair(factory, op, order, limits, fault, source):
    return {
        "name": factory.__name__,
        "op": op,
        "dtype": "float32",
        "order": order,
        "limits": limits,
        "fault": fault,
        "source": source,
        "sound": factory(True),
        "faulty": factory(False),
    }


KERNELS = [
    _pair(
        hinge_form_bce,
        "bce_with_logits",
        2,
        {},
        "The slopes of clamp and abs do not add up at zero, so a logit of exactly zero gets the wrong gradient.",
        "pytorch/pytorch, PR 2195",
    ),
    _pair(
        class_balanced_bce,
        "bce_with_logits",
        2,
        {},
        "The positive weight scales only the logarithmic tail, so negative logits are under-weighted.",
        "PaddlePaddle/Paddle, PR 65859",
    ),
    _pair(
        weighted_multi_margin,
        "multi_margin_loss",
        1,
        {},
        "The class weight is applied before the power, so it is squared when p is two.",
        "PaddlePaddle/Paddle, PR 73739",
    ),
    _pair(
        stirling_poisson,
        "poisson_nll_loss",
        2,
        {"frozen": "target"},
        "The Stirling term is kept where the term exceeds one, instead of where the target does.",
        "PaddlePaddle/Paddle, issue 56733",
    ),
    _pair(
        box_smooth_l1,
        "smooth_l1_loss",
        1,
        {},
        "With a beta of zero, an input equal to its target gets zero over zero as its gradient.",
        "pytorch/pytorch, issue 96813",
    ),
    _pair(
        fused_mse,
        "mse_loss",
        1,
        {},
        "A target that requires a gradient is silently given zeros.",
        "pytorch/pytorch, PR 3876",
    ),
    _pair(
        guarded_cosine,
        "cosine_similarity",
        1,
        {"range": [-1e15, 1e15]},
        "A guard on the product of the lengths reports zero for any two vectors shorter than about 3e-4.",
        "cyberlife-coder/VelesDB, issue 2103",
    ),
    _pair(
        fused_cosine_embedding,
        "cosine_embedding_loss",
        1,
        {"range": [-1e15, 1e15], "frozen": "target"},
        "A dissimilar pair that is already below the margin still gets a gradient.",
        "torch/nn, PR 169",
    ),
    _pair(
        euclidean_triplet,
        "triplet_margin_loss",
        1,
        {"range": [-1e15, 1e15]},
        "The distance is a bare square root, so an anchor equal to its positive makes the gradients NaN.",
        "tensorflow/tensorflow, issue 30199",
    ),
]
