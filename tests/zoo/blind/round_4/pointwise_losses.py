"""Regression, likelihood and binary losses."""

import math

import torch
from torch.autograd.function import once_differentiable


def _reduce(loss, reduction):
    if reduction == "none":
        return loss
    return loss.mean() if reduction == "mean" else loss.sum()


def _softplus(x):
    return x.clamp(min=0) + torch.log1p(torch.exp(-x.abs()))


def _fit(grad, like):
    return grad.sum_to_size(like.shape).to(like.dtype)


def make_bce_composite(faulty):
    def bce_with_logits(input, target, weight=None, reduction="mean"):
        x, t = input.float(), target.float()
        if faulty:
            positive, negative = torch.relu(x), torch.relu(-x)
        else:
            positive, negative = torch.where(x >= 0, x, 0), torch.where(x >= 0, 0, -x)
        loss = positive * (1 - t) + negative * t + torch.log1p(torch.exp(-(positive + negative)))
        return _reduce(loss if weight is None else loss * weight.float(), reduction)

    return bce_with_logits


def make_bce_balanced(faulty):
    def coefficients(t, boost):
        """The factors of softplus(-x) and of softplus(x)."""
        if faulty:
            overall = 1 + (boost - 1) * t
            return overall * t, overall * (1 - t)
        return boost * t, 1 - t

    class Balanced(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, t, boost):
            ctx.save_for_backward(x, t, boost)
            hit, miss = coefficients(t, boost)
            return hit * _softplus(-x) + miss * _softplus(x)

        @staticmethod
        @once_differentiable
        def backward(ctx, g):
            x, t, boost = ctx.saved_tensors
            hit, miss = coefficients(t, boost)
            dx = g * (miss * torch.sigmoid(x) - hit * torch.sigmoid(-x))
            if not ctx.needs_input_grad[1]:
                return _fit(dx, x), None, None
            slope = torch.where(x < -1, boost * _softplus(-x) - _softplus(x), (boost - 1) * _softplus(-x) - x)
            return _fit(dx, x), _fit(g * slope, t), None

    def bce_with_logits(input, target, weight=None, reduction="mean", pos_weight=None):
        loss = Balanced.apply(input, target, input.new_ones(()) if pos_weight is None else pos_weight)
        return _reduce(loss if weight is None else loss * weight, reduction)

    return bce_with_logits


def make_smooth_l1(faulty):
    class SmoothL1(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, t, beta):
            ctx.save_for_backward(x, t)
            ctx.beta = beta
            gap = (x - t).abs()
            return torch.where(gap < beta, 0.5 * gap * (gap / beta), gap - 0.5 * beta)

        @staticmethod
        @once_differentiable
        def backward(ctx, g):
            x, t = ctx.saved_tensors
            d = x - t
            if ctx.beta == 0 and not faulty:
                slope = d.sign()
            else:
                slope = torch.where(d.abs() > ctx.beta, d.sign(), d / ctx.beta)
            return _fit(g * slope, x), _fit(-g * slope, t), None

    def smooth_l1_loss(input, target, reduction="mean", beta=1.0):
        return _reduce(SmoothL1.apply(input, target, beta), reduction)

    return smooth_l1_loss


def make_poisson(faulty):
    def poisson_nll_loss(input, target, log_input=True, full=False, eps=1e-8, reduction="mean"):
        loss = input.exp() - target * input if log_input else input - target * (input + eps).log()
        if full:
            n = target.clamp(min=1)
            stirling = n * n.log() - n + 0.5 * (2 * math.pi * n).log()
            loss = loss + torch.where((stirling if faulty else target) > 1, stirling, 0)
        return _reduce(loss, reduction)

    return poisson_nll_loss


class _Huber(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, t, delta, reduction):
        d = x.float() - t.float()
        inner = d.clamp(-delta, delta)
        ctx.save_for_backward(x, t)
        ctx.delta, ctx.divisor = delta, max(d.numel(), 1) if reduction == "mean" else 1
        return _reduce(inner * (d - 0.5 * inner), reduction)

    @staticmethod
    @once_differentiable
    def backward(ctx, g):
        x, t = ctx.saved_tensors
        grad = (x.float() - t.float()).clamp(-ctx.delta, ctx.delta) * (g / ctx.divisor)
        return _fit(grad, x), _fit(-grad, t), None, None


def huber_loss(input, target, reduction="mean", delta=1.0):
    return _Huber.apply(input, target, delta, reduction)


class _TwoStageMse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, t, reduction):
        ctx.save_for_backward(x, t)
        squares = (x.float() - t.float()).square()
        ctx.divisor = squares.numel() if reduction == "mean" else 1
        if reduction == "none":
            return squares
        flat = torch.nn.functional.pad(squares.reshape(-1), (0, -squares.numel() % 2048))
        return flat.view(-1, 2048).sum(1).sum() / ctx.divisor

    @staticmethod
    @once_differentiable
    def backward(ctx, g):
        x, t = ctx.saved_tensors
        grad = (x.float() - t.float()) * (2 * g / ctx.divisor)
        return _fit(grad, x), _fit(-grad, t), None


def mse_loss(input, target, reduction="mean"):
    return _TwoStageMse.apply(input, target, reduction)


class _SoftMargin(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, t):
        ctx.save_for_backward(x, t)
        return _softplus(-x.float() * t.float())

    @staticmethod
    @once_differentiable
    def backward(ctx, g):
        x, t = ctx.saved_tensors
        return _fit(-g * t.float() * torch.sigmoid(-x.float() * t.float()), x), None


def soft_margin_loss(input, target, reduction="mean"):
    return _reduce(_SoftMargin.apply(input, target), reduction)


class _LogCosh(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, t):
        ctx.save_for_backward(x, t)
        gap = (x - t).abs()
        near = torch.log1p(2 * torch.sinh(0.5 * gap.clamp(max=4)).square())
        return torch.where(gap < 4, near, gap - math.log(2) + torch.log1p(torch.exp(-2 * gap)))

    @staticmethod
    def backward(ctx, g):
        x, t = ctx.saved_tensors
        grad = g * torch.tanh(x - t)
        return _fit(grad, x), _fit(-grad, t)


def log_cosh(input, target):
    return _LogCosh.apply(input, target)


class _Gaussian(torch.autograd.Function):
    """As in torch, the floor on the variance is transparent to the gradient."""

    @staticmethod
    def forward(ctx, x, t, var, eps, constant):
        floored = var.clamp(min=eps)
        ctx.save_for_backward(x, t, floored)
        d = x - t
        return 0.5 * (floored.log() + d * (d / floored)) + constant

    @staticmethod
    @once_differentiable
    def backward(ctx, g):
        x, t, var = ctx.saved_tensors
        d = x - t
        pull = d / var
        return _fit(g * pull, x), _fit(-g * pull, t), _fit(0.5 * g * (1 - d * pull) / var, var), None, None


def gaussian_nll_loss(input, target, var, full=False, eps=1e-6, reduction="mean"):
    if not torch.is_tensor(var):
        var = torch.full_like(input, var)
    if (var < 0).any():
        raise ValueError("the variance must not be negative")
    if var.shape != input.shape and var.shape == input.shape[:-1]:
        var = var.unsqueeze(-1)
    return _reduce(_Gaussian.apply(input, target, var, eps, 0.5 * math.log(2 * math.pi) if full else 0.0), reduction)


class _Bce(torch.autograd.Function):
    """Keeps torch's floors: -100 on the logarithms and 1e-12 on the gradient's denominator."""

    @staticmethod
    def forward(ctx, p, t):
        ctx.save_for_backward(p, t)
        return -t * p.log().clamp(min=-100) - (1 - t) * torch.log1p(-p).clamp(min=-100)

    @staticmethod
    @once_differentiable
    def backward(ctx, g):
        p, t = ctx.saved_tensors
        return g * ((p - t) / (p * (1 - p)).clamp(min=1e-12)), None


def binary_cross_entropy(input, target, weight=None, reduction="mean"):
    loss = _Bce.apply(input, target)
    return _reduce(loss if weight is None else loss * weight, reduction)


class _Divergence(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, t, log_target):
        mass, log_mass = (t.exp(), t) if log_target else (t, t.log())
        ctx.save_for_backward(mass)
        ctx.shape = x.shape
        return (mass * (log_mass - x)).masked_fill(mass == 0, 0)

    @staticmethod
    @once_differentiable
    def backward(ctx, g):
        (mass,) = ctx.saved_tensors
        return (-g * mass).sum_to_size(ctx.shape), None, None


def kl_div(input, target, reduction="mean", log_target=False):
    terms = _Divergence.apply(input, target, log_target)
    if reduction == "batchmean":
        return terms.sum() / (len(input) if input.ndim else 1)
    return _reduce(terms, reduction)


KERNELS = [
    {
        "name": "bce_logits_composite",
        "op": "bce_with_logits",
        "dtype": "bfloat16",
        "faulty": make_bce_composite(True),
        "sound": make_bce_composite(False),
        "limits": {},
        "order": 2,
        "fault": "The subgradients of the stable form's kinks do not add up, so the gradient is 0 at a logit of "
        "exactly 0.",
        "source": "pytorch/pytorch, issue 2298",
    },
    {
        "name": "bce_logits_balanced",
        "op": "bce_with_logits",
        "dtype": "float32",
        "faulty": make_bce_balanced(True),
        "sound": make_bce_balanced(False),
        "limits": {},
        "order": 1,
        "fault": "The positive-class weight scales the whole loss instead of the positive term, which is wrong for "
        "soft labels.",
        "source": "PaddlePaddle/Paddle, PR 54869",
    },
    {
        "name": "smooth_l1_fused",
        "op": "smooth_l1_loss",
        "dtype": "float32",
        "faulty": make_smooth_l1(True),
        "sound": make_smooth_l1(False),
        "limits": {},
        "order": 1,
        "fault": "With beta = 0 the gradient is 0 / 0 wherever the input equals the target.",
        "source": "pytorch/pytorch, issue 96813",
    },
    {
        "name": "poisson_composite",
        "op": "poisson_nll_loss",
        "dtype": "float32",
        "faulty": make_poisson(True),
        "sound": make_poisson(False),
        "limits": {},
        "order": 2,
        "fault": "Stirling's term is switched on where the term itself, not the target, exceeds 1.",
        "source": "PaddlePaddle/Paddle, issue 56733",
    },
    {
        "name": "huber_fused",
        "op": "huber_loss",
        "dtype": "bfloat16",
        "sound": huber_loss,
        "limits": {},
        "order": 1,
    },
    {
        "name": "mse_two_stage",
        "op": "mse_loss",
        "dtype": "float16",
        "sound": mse_loss,
        "limits": {},
        "order": 1,
    },
    {
        "name": "soft_margin_fused",
        "op": "soft_margin_loss",
        "dtype": "bfloat16",
        "sound": soft_margin_loss,
        "limits": {"frozen": "target"},
        "order": 1,
    },
    {
        "name": "log_cosh_two_ranges",
        "op": "log_cosh",
        "dtype": "float32",
        "sound": log_cosh,
        "limits": {},
        "order": 2,
    },
    {
        "name": "gaussian_fused",
        "op": "gaussian_nll_loss",
        "dtype": "float32",
        "sound": gaussian_nll_loss,
        "limits": {},
        "order": 1,
    },
    {
        "name": "bce_fused",
        "op": "bce",
        "dtype": "float32",
        "sound": binary_cross_entropy,
        "limits": {"frozen": "target"},
        "order": 1,
    },
    {
        "name": "kl_div_teacher",
        "op": "kl_div",
        "dtype": "float32",
        "sound": kl_div,
        "limits": {"frozen": "target"},
        "order": 1,
    },
]
