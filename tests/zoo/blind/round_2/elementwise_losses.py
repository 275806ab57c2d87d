"""Binary, regression and ranking losses, emulated in torch."""

import torch
from torch.autograd.function import once_differentiable

BLOCK = 4096


def _reduce(loss, reduction):
    return loss if reduction == "none" else loss.mean() if reduction == "mean" else loss.sum()


def _block_sum(loss):
    """Two stages: one partial sum per block, then the sum of those."""
    flat = loss.reshape(-1)
    body = flat.numel() // BLOCK * BLOCK
    return flat[:body].view(-1, BLOCK).sum(1).sum() + flat[body:].sum()


def _fused(value, slopes, narrow_output=False, narrow_sum=False):
    """A loss kernel from its float32 formula and its slopes for (input, target); None means no gradient."""

    class Kernel(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, t, reduction, *options):
            ctx.save_for_backward(x, t)
            ctx.reduction, ctx.options = reduction, options
            loss = value(x.float(), t.float(), *options)
            if reduction != "none":
                loss = _block_sum(loss)
                if narrow_sum:
                    loss = loss.to(x.dtype).float()
                if reduction == "mean":
                    loss = loss / x.numel()
            return loss.to(x.dtype) if narrow_output else loss

        @staticmethod
        @once_differentiable
        def backward(ctx, grad):
            x, t = ctx.saved_tensors
            scale = grad.float() / x.numel() if ctx.reduction == "mean" else grad.float()
            grads = [
                (scale * slope).to(x.dtype) if needed and slope is not None else None
                for slope, needed in zip(slopes(x.float(), t.float(), *ctx.options), ctx.needs_input_grad, strict=False)
            ]
            return *grads, None, *[None] * len(ctx.options)

    def launch(x, t, reduction, *options):
        return Kernel.apply(*torch.broadcast_tensors(x, t), reduction, *options)

    return launch


def _softplus(x):
    return x.clamp(min=0) + torch.log1p(torch.exp(-x.abs()))


def _both(slope):
    return slope, -slope


def make_pos_weight(bug):
    def value(x, t, pos_weight):
        if pos_weight is None:
            return (1 - t) * _softplus(x) + t * _softplus(-x)
        tail = torch.log1p(torch.exp(-x.abs()))
        hinge = (-x).clamp(min=0)
        positive = pos_weight * tail + hinge if bug else pos_weight * (tail + hinge)
        return (1 - t) * _softplus(x) + t * positive

    def slopes(x, t, pos_weight):
        w = 1.0 if pos_weight is None else pos_weight
        positive = w * torch.sigmoid(-x)
        if bug:
            positive = positive - (w - 1) * (x < 0).float()
        return (1 - t) * torch.sigmoid(x) - t * positive, None

    kernel = _fused(value, slopes)

    def bce_with_logits(input, target, reduction="mean", pos_weight=None):
        return kernel(input, target, reduction, pos_weight)

    return bce_with_logits


def make_composite_bce(bug):
    def bce_with_logits(input, target, weight=None, reduction="mean"):
        # torch.maximum splits the gradient at a tie; relu and abs both give none there.
        hinge = torch.relu(input) if bug else torch.maximum(input, torch.zeros_like(input))
        loss = hinge - input * target + torch.log1p(torch.exp(-input.abs()))
        return _reduce(loss if weight is None else loss * weight, reduction)

    return bce_with_logits


def make_bce(bug):
    def value(p, t):
        log_p, log_q = torch.log(p), torch.log1p(-p)
        if not bug:
            log_p, log_q = log_p.clamp(min=-100), log_q.clamp(min=-100)
        return -(t * log_p + (1 - t) * log_q)

    kernel = _fused(value, lambda p, t: ((p - t) / (p * (1 - p)).clamp(min=1e-12), None))

    def bce(input, target, reduction="mean"):
        return kernel(input, target, reduction)

    return bce


def make_focal(bug):
    def terms(x, t, alpha):
        p, q = torch.sigmoid(x), torch.sigmoid(-x)
        ce = (1 - t) * _softplus(x) + t * _softplus(-x)
        return p, q, ce, t * q + (1 - t) * p, 1.0 if alpha is None else alpha * t + (1 - alpha) * (1 - t)

    def value(x, t, alpha, gamma):
        _, _, ce, miss, balance = terms(x, t, alpha)
        return balance * ce * miss**gamma

    def slopes(x, t, alpha, gamma):
        p, q, ce, miss, balance = terms(x, t, alpha)
        d_miss = (1 - 2 * t) * p * q
        if bug:
            d_focus = gamma * (1 - (t * p + (1 - t) * q)) ** (gamma - 1) * d_miss
        else:
            d_focus = gamma * miss**gamma * (d_miss / miss.clamp(min=1e-37))
        return balance * (((1 - t) * p - t * q) * miss**gamma + ce * d_focus), None

    kernel = _fused(value, slopes)

    def sigmoid_focal_loss(input, target, alpha=None, gamma=2.0, reduction="mean"):
        return kernel(input, target, reduction, alpha, gamma)

    return sigmoid_focal_loss


def make_l1(bug):
    kernel = _fused(lambda x, t: (x - t).abs(), lambda x, t: _both((x - t).sign()), narrow_output=True, narrow_sum=bug)

    def l1_loss(input, target, reduction="mean"):
        return kernel(input, target, reduction)

    return l1_loss


def make_smooth_l1(bug):
    def value(x, t, beta):
        d = (x - t).abs()
        return torch.where(d < beta, 0.5 * d * d / beta, d - 0.5 * beta)

    def slopes(x, t, beta):
        d = x - t
        if beta == 0 and not bug:
            return _both(d.sign())
        return _both(torch.where(d.abs() > beta, d.sign(), d / beta))

    kernel = _fused(value, slopes)

    def smooth_l1_loss(input, target, reduction="mean", beta=1.0):
        return kernel(input, target, reduction, beta)

    return smooth_l1_loss


def make_huber(bug):
    def inside(d, delta):
        return (d if bug else d.abs()) < delta

    def value(x, t, delta):
        d = x - t
        return torch.where(inside(d, delta), 0.5 * d * d, delta * (d.abs() - 0.5 * delta))

    def slopes(x, t, delta):
        d = x - t
        return _both(torch.where(inside(d, delta), d, delta * d.sign()))

    kernel = _fused(value, slopes)

    def huber_loss(input, target, reduction="mean", delta=1.0):
        return kernel(input, target, reduction, delta)

    return huber_loss


def make_ranking(bug):
    def launch(a, b, sign, margin):
        with torch.no_grad():  # a raw kernel launch is invisible to autograd
            return (margin - sign * (a - b)).clamp(min=0)

    class Kernel(torch.autograd.Function):
        @staticmethod
        def forward(ctx, a, b, sign, margin):
            loss = launch(a, b, sign, margin)
            ctx.save_for_backward(sign, margin - sign * (a - b) >= 0)
            return loss

        @staticmethod
        @once_differentiable
        def backward(ctx, grad):
            sign, active = ctx.saved_tensors
            return *_both(torch.where(active, -sign * grad, 0.0)), None, None

    def margin_ranking_loss(input1, input2, target, margin=0.0, reduction="mean"):
        run = launch if bug else Kernel.apply
        return _reduce(run(*torch.broadcast_tensors(input1, input2, target), margin), reduction)

    return margin_ranking_loss


_MSE = _fused(lambda x, t: (x - t).square(), lambda x, t: _both(2 * (x - t)))


def mse_loss(input, target, reduction="mean"):
    return _MSE(input, target, reduction)


def _binary_value(x, t, weight):
    loss = _softplus(torch.where(t > 0.5, -x, x))
    return loss if weight is None else loss * weight.float()


def _binary_slopes(x, t, weight):
    flip = 1 - 2 * t
    slope = flip * torch.sigmoid(flip * x)
    return slope if weight is None else slope * weight.float(), None


_BINARY = _fused(_binary_value, _binary_slopes)


def hard_label_bce(input, target, weight=None, reduction="mean"):
    return _BINARY(input, target, reduction, weight)


def clamped_huber(input, target, reduction="mean", delta=1.0):
    d = input - target
    inner = d.clamp(-delta, delta)
    return _reduce(inner * (d - 0.5 * inner), reduction)


NO_TARGET = {"frozen": ["target"]}

KERNELS = [
    {
        "name": "bce_pos_weight",
        "op": "bce_with_logits",
        "dtype": "float32",
        "faulty": make_pos_weight(True),
        "sound": make_pos_weight(False),
        "limits": {"frozen": ["target", "pos_weight"]},
        "order": 1,
        "fault": "pos_weight scales only the logarithmic term, so positives with negative logits are underweighted.",
        "source": "PaddlePaddle/Paddle, PR 65859",
    },
    {
        "name": "bce_composite",
        "op": "bce_with_logits",
        "dtype": "float32",
        "faulty": make_composite_bce(True),
        "sound": make_composite_bce(False),
        "limits": {},
        "order": 1,
        "fault": "The gradient at a logit of exactly zero lacks its 0.5.",
        "source": "pytorch/pytorch, issue 2298",
    },
    {
        "name": "bce_probs",
        "op": "bce",
        "dtype": "bfloat16",
        "faulty": make_bce(True),
        "sound": make_bce(False),
        "limits": {**NO_TARGET, "range": [0, 1]},
        "order": 1,
        "fault": "The logarithms are not clamped, so a probability of exactly 0 or 1 gives NaN or inf.",
        "source": "ml-explore/mlx, PR 1280",
    },
    {
        "name": "focal_fused",
        "op": "sigmoid_focal_loss",
        "dtype": "bfloat16",
        "faulty": make_focal(True),
        "sound": make_focal(False),
        "limits": NO_TARGET,
        "order": 1,
        "fault": "With gamma below 1 the backward pass raises zero to a negative power for saturated correct logits.",
        "source": "facebookresearch/sam3, PR 576",
    },
    {
        "name": "l1_half",
        "op": "l1_loss",
        "dtype": "float16",
        "faulty": make_l1(True),
        "sound": make_l1(False),
        "limits": {},
        "order": 1,
        "fault": "The sum is stored as float16 before the division, so the mean of a large batch is inf.",
        "source": "chainer/chainer, issue 6702",
    },
    {
        "name": "smooth_l1_fused",
        "op": "smooth_l1_loss",
        "dtype": "float32",
        "faulty": make_smooth_l1(True),
        "sound": make_smooth_l1(False),
        "limits": {},
        "order": 1,
        "fault": "With beta 0 the gradient is NaN wherever the input equals the target.",
        "source": "pytorch/pytorch, issue 96813",
    },
    {
        "name": "huber_fused",
        "op": "huber_loss",
        "dtype": "float32",
        "faulty": make_huber(True),
        "sound": make_huber(False),
        "limits": {},
        "order": 1,
        "fault": "The branch tests the signed difference, so large negative errors stay quadratic.",
        "source": "BobMcDear/attorch, issue 13",
    },
    {
        "name": "ranking_fused",
        "op": "margin_ranking_loss",
        "dtype": "float32",
        "faulty": make_ranking(True),
        "sound": make_ranking(False),
        "limits": NO_TARGET,
        "order": 1,
        "fault": "The kernel is not registered with autograd, so no gradient reaches its inputs.",
        "source": "flagos-ai/FlagGems, issue 2348",
    },
    {"name": "mse_two_stage", "op": "mse_loss", "dtype": "float16", "sound": mse_loss, "limits": {}, "order": 1},
    {
        "name": "bce_hard_labels",
        "op": "bce_with_logits",
        "dtype": "bfloat16",
        "sound": hard_label_bce,
        "limits": {"hard_labels": True, "frozen": ["target", "weight"]},
        "order": 1,
    },
    {"name": "huber_clamped", "op": "huber_loss", "dtype": "float32", "sound": clamped_huber, "limits": {}, "order": 2},
]
