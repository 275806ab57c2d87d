"""Regression losses and losses on distances between embeddings."""

import math

import torch
from torch.autograd.function import once_differentiable

BLOCK = 4096


def _reduce(terms, reduction):
    if reduction == "none":
        return terms
    return terms.mean() if reduction == "mean" else terms.sum()


def _two_stage(terms, reduction):
    """Sums each block, and then the blocks' partial sums."""
    if reduction == "none":
        return terms
    flat = terms.reshape(-1)
    whole = flat.numel() // BLOCK * BLOCK
    total = flat[:whole].reshape(-1, BLOCK).sum(1).sum() + flat[whole:].sum()
    return total / flat.numel() if reduction == "mean" else total


def make_huber(faulty):
    def is_quadratic(error, delta):
        return (error if faulty else error.abs()) < delta

    class Huber(torch.autograd.Function):
        @staticmethod
        def forward(ctx, error, delta, reduction):
            ctx.save_for_backward(error)
            ctx.meta = delta, reduction
            terms = torch.where(is_quadratic(error, delta), 0.5 * error * error, delta * (error.abs() - 0.5 * delta))
            return _two_stage(terms, reduction)

        @staticmethod
        @once_differentiable
        def backward(ctx, grad):
            (error,) = ctx.saved_tensors
            delta, reduction = ctx.meta
            slope = torch.where(is_quadratic(error, delta), error, delta * error.sign())
            return slope * (grad / error.numel() if reduction == "mean" else grad), None, None

    def huber_loss(input, target, reduction="mean", delta=1.0):
        return Huber.apply(input.float() - target.float(), delta, reduction)

    return huber_loss


def make_smooth_l1(faulty):
    class SmoothL1(torch.autograd.Function):
        @staticmethod
        def forward(ctx, error, beta, reduction):
            ctx.save_for_backward(error)
            ctx.meta = beta, reduction
            size = error.abs()
            terms = torch.where(size < beta, 0.5 * size * (size / beta), size - 0.5 * beta) if beta else size
            return _two_stage(terms, reduction)

        @staticmethod
        @once_differentiable
        def backward(ctx, grad):
            (error,) = ctx.saved_tensors
            beta, reduction = ctx.meta
            slope = (error / beta).clamp(-1, 1) if beta else error.sign()
            if reduction == "mean":
                slope = slope / error.numel()
            return slope if faulty else slope * grad, None, None

    def smooth_l1_loss(input, target, reduction="mean", beta=1.0):
        return SmoothL1.apply(input - target, beta, reduction)

    return smooth_l1_loss


def make_log_cosh(faulty):
    class LogCosh(torch.autograd.Function):
        @staticmethod
        def forward(ctx, error):
            ctx.save_for_backward(error)
            direct = (2 * (0.5 * error).sinh().square()).log1p()
            return direct if faulty else torch.where(error.abs() < 10, direct, error.abs() - math.log(2))

        @staticmethod
        def backward(ctx, grad):
            return grad * ctx.saved_tensors[0].tanh()

    def log_cosh(input, target):
        return LogCosh.apply(input.float() - target.float()).to(input.dtype)

    return log_cosh


def make_cosine(faulty):
    def cosine_similarity(x1, x2, dim=1, eps=1e-8):
        a, b = torch.broadcast_tensors(x1.float(), x2.float())
        energy_a, energy_b = (a * a).sum(dim).clamp(min=eps * eps), (b * b).sum(dim).clamp(min=eps * eps)
        if faulty:
            scale = (energy_a * energy_b).to(x1.dtype).float().clamp(min=eps * eps).rsqrt()
        else:
            scale = energy_a.rsqrt() * energy_b.rsqrt()
        return ((a * b).sum(dim) * scale).to(x1.dtype)

    return cosine_similarity


class _Mse(torch.autograd.Function):
    """Keeps the 16-bit operands, and forms their difference again in the backward pass."""

    @staticmethod
    def forward(ctx, input, target, reduction):
        ctx.save_for_backward(input, target)
        ctx.reduction = reduction
        return _two_stage((input.float() - target.float()).square(), reduction)

    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        input, target = ctx.saved_tensors
        error = input.float() - target.float()
        slope = error * (2 * grad / error.numel() if ctx.reduction == "mean" else 2 * grad)
        return slope.sum_to_size(input.shape).to(input.dtype), -slope.sum_to_size(target.shape).to(target.dtype), None


def mse_loss(input, target, reduction="mean"):
    return _Mse.apply(input, target, reduction)


class _Floor(torch.autograd.Function):
    """Raises a variance to its floor and, as torch does, lets the gradient through."""

    @staticmethod
    def forward(ctx, var, eps):
        return var.clamp(min=eps)

    @staticmethod
    def backward(ctx, grad):
        return grad, None


def gaussian_nll_loss(input, target, var, full=False, eps=1e-6, reduction="mean"):
    var = var if torch.is_tensor(var) else torch.full_like(input, var)
    if (var < 0).any():
        raise ValueError("a variance is negative")
    if var.shape != input.shape and var.shape == input.shape[:-1]:
        var = var.unsqueeze(-1)
    var = _Floor.apply(var, eps)
    terms = 0.5 * (var.log() + (input - target).square() / var)
    return _reduce(terms + 0.5 * math.log(2 * math.pi) if full else terms, reduction)


class _RowCosine(torch.autograd.Function):
    @staticmethod
    def forward(ctx, a, b):
        inverse_a, inverse_b = ((x.square().sum(-1, keepdim=True) + 1e-12).rsqrt() for x in (a, b))
        unit_a, unit_b = a * inverse_a, b * inverse_b
        cosine = (unit_a * unit_b).sum(-1)
        ctx.save_for_backward(unit_a, unit_b, inverse_a, inverse_b, cosine)
        return cosine

    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        unit_a, unit_b, inverse_a, inverse_b, cosine = ctx.saved_tensors
        grad, cosine = grad.unsqueeze(-1), cosine.unsqueeze(-1)
        return grad * inverse_a * (unit_b - cosine * unit_a), grad * inverse_b * (unit_a - cosine * unit_b)


def cosine_embedding_loss(input1, input2, target, margin=0.0, reduction="mean"):
    cosine = _RowCosine.apply(*torch.broadcast_tensors(input1.float(), input2.float()))
    apart = torch.where(target == -1, (cosine - margin).clamp(min=0), 0.0)
    return _reduce(torch.where(target == 1, 1 - cosine, apart), reduction)


class _Length(torch.autograd.Function):
    """The p-norm of the last axis, scaled by its largest entry, with the zero subgradient at the origin."""

    @staticmethod
    def forward(ctx, x, p):
        peak = x.abs().amax(-1, keepdim=True)
        ratio = x / peak.masked_fill(peak == 0, 1.0)
        mass = ratio.abs().pow(p).sum(-1, keepdim=True)
        ctx.save_for_backward(ratio, mass)
        ctx.p = p
        return (peak * mass.pow(1 / p)).squeeze(-1)

    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        ratio, mass = ctx.saved_tensors
        slope = ratio.sign() * ratio.abs().pow(ctx.p - 1) * mass.pow(1 / ctx.p - 1)
        return grad.unsqueeze(-1) * slope.masked_fill(ratio == 0, 0.0), None


def triplet_margin_loss(anchor, positive, negative, margin=1.0, p=2, eps=1e-6, swap=False, reduction="mean"):
    def distance(a, b):
        return _Length.apply(torch.atleast_1d(a - b + eps), p)

    far = distance(anchor, negative)
    if swap:
        far = torch.minimum(far, distance(positive, negative))
    return _reduce((distance(anchor, positive) - far + margin).clamp(min=0), reduction)


KERNELS = [
    {
        "name": "huber_blocked",
        "op": "huber_loss",
        "dtype": "bfloat16",
        "faulty": make_huber(True),
        "sound": make_huber(False),
        "limits": {},
        "order": 1,
        "fault": "The threshold is tested on the signed error, so large negative errors stay quadratic.",
        "source": "BobMcDear/attorch, issue 13",
    },
    {
        "name": "smooth_l1_blocked",
        "op": "smooth_l1_loss",
        "dtype": "float32",
        "faulty": make_smooth_l1(True),
        "sound": make_smooth_l1(False),
        "limits": {},
        "order": 1,
        "fault": "The backward pass leaves out the upstream gradient.",
        "source": "kulinseth/pytorch, PR 290",
    },
    {
        "name": "log_cosh_fused",
        "op": "log_cosh",
        "dtype": "bfloat16",
        "faulty": make_log_cosh(True),
        "sound": make_log_cosh(False),
        "limits": {},
        "order": 1,
        "fault": "The hyperbolic function is evaluated directly, so errors above about 89 give inf.",
        "source": "Lightning-AI/torchmetrics, issue 3488",
    },
    {
        "name": "cosine_half",
        "op": "cosine_similarity",
        "dtype": "float16",
        "faulty": make_cosine(True),
        "sound": make_cosine(False),
        "limits": {},
        "order": 1,
        "fault": "The product of the squared norms is held in float16, where it overflows and makes the result 0.",
        "source": "pytorch/pytorch, issue 69512",
    },
    {
        "name": "mse_blocked",
        "op": "mse_loss",
        "dtype": "float16",
        "sound": mse_loss,
        "limits": {},
        "order": 1,
    },
    {
        "name": "gaussian_nll_composite",
        "op": "gaussian_nll_loss",
        "dtype": "float32",
        "sound": gaussian_nll_loss,
        "limits": {},
        "order": 2,
    },
    {
        "name": "cosine_embedding_fused",
        "op": "cosine_embedding_loss",
        "dtype": "bfloat16",
        "sound": cosine_embedding_loss,
        "limits": {},
        "order": 1,
    },
    {
        "name": "triplet_scaled",
        "op": "triplet_margin_loss",
        "dtype": "float32",
        "sound": triplet_margin_loss,
        "limits": {"nonempty": True},
        "order": 1,
    },
]
