"""Sound torch kernels for float32 tensors."""

import math

import torch
from torch.autograd.function import once_differentiable


def _finish(loss, reduction):
    if reduction == "mean":
        return loss.mean()
    return loss.sum() if reduction == "sum" else loss


def heteroscedastic_nll(input, target, var, full=False, eps=1e-6, reduction="mean"):
    if not torch.is_tensor(var):
        var = torch.full_like(input, var)
    if var.shape != input.shape and var.shape == input.shape[:-1]:
        var = var.unsqueeze(-1)
    # The floor changes the value of the variance and lets its gradient through.
    var = var.detach().clamp(min=eps) + (var - var.detach())
    loss = 0.5 * (var.log() + (input - target).square() / var)
    return _finish(loss + 0.5 * math.log(2 * math.pi) if full else loss, reduction)


class _Logit(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, eps):
        p = x if eps is None else x.clamp(eps, 1 - eps)
        ctx.save_for_backward(x, p)
        # Near one half, the odds less one can be formed without cancellation.
        return torch.where((p - 0.5).abs() < 0.25, torch.log1p((2 * p - 1) / (1 - p)), torch.log(p / (1 - p)))

    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        x, p = ctx.saved_tensors
        return torch.where(x == p, grad / (p * (1 - p)), 0.0), None


def log_odds(input, eps=None):
    return _Logit.apply(input, eps)


class _LogSigmoid(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.clamp(max=0) - torch.log1p(torch.exp(-x.abs()))

    @staticmethod
    def backward(ctx, grad):
        return grad * torch.sigmoid(-ctx.saved_tensors[0])


def preference_logsigmoid(input):
    return _LogSigmoid.apply(input)


class _TanhShrink(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        # The series replaces the subtraction where the subtraction would cancel.
        square, series = x * x, 0.0
        for coefficient in (929569 / 638512875, 21844 / 6081075, 1382 / 155925, 62 / 2835, 17 / 315, 2 / 15, 1 / 3):
            series = coefficient - square * series
        return torch.where(x.abs() < 0.5, x * square * series, x - torch.tanh(x))

    @staticmethod
    def backward(ctx, grad):
        return grad * torch.tanh(ctx.saved_tensors[0]).square()


def series_tanhshrink(input):
    return _TanhShrink.apply(input)


def tagging_loss(input, target, weight=None, reduction="mean"):
    terms = -(target * _LogSigmoid.apply(input) + (1 - target) * _LogSigmoid.apply(-input))
    if weight is not None:
        terms = terms * weight
    return _finish(terms.mean(-1), reduction)


class _Ranking(torch.autograd.Function):
    @staticmethod
    def forward(ctx, first, second, sign, margin):
        shortfall = margin - sign * (first - second)
        ctx.save_for_backward(sign * (shortfall >= 0))
        return shortfall.clamp(min=0)

    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        push = grad * ctx.saved_tensors[0]
        return -push, push, None, None


def pairwise_ranking(input1, input2, target, margin=0.0, reduction="mean"):
    return _finish(_Ranking.apply(*torch.broadcast_tensors(input1, input2, target.detach()), margin), reduction)


def contrastive_hinge(input, target, margin=1.0, reduction="mean"):
    return _finish(torch.where(target == 1, input, (margin - input).clamp(min=0)), reduction)


class _BufferReusingCrossEntropy(torch.autograd.Function):
    """Turn the logits into probabilities in their own buffer, and then into their gradient."""

    @staticmethod
    def forward(ctx, logits, target, ignore_index):
        buffer = logits.data
        dropped = target == ignore_index
        label = target.masked_fill(dropped, 0).unsqueeze(1)
        buffer -= buffer.amax(1, keepdim=True)
        chosen = buffer.gather(1, label)
        total = buffer.exp_().sum(1, keepdim=True)
        buffer /= total
        ctx.save_for_backward(buffer, label, dropped)
        return (total.log() - chosen).squeeze(1).masked_fill(dropped, 0.0)

    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        buffer, label, dropped = ctx.saved_tensors
        buffer.scatter_(1, label, buffer.gather(1, label) - 1)
        return buffer.mul_(grad.masked_fill(dropped, 0.0).unsqueeze(1)), None, None


def buffer_reusing_cross_entropy(input, target, ignore_index=-100, reduction="mean"):
    loss = _BufferReusingCrossEntropy.apply(input, target, ignore_index)
    return loss.sum() / (target != ignore_index).sum() if reduction == "mean" else _finish(loss, reduction)


class _Selu(torch.autograd.Function):
    SCALE, ALPHA = 1.0507009873554805, 1.6732632423543772

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return _Selu.SCALE * torch.where(x > 0, x, _Selu.ALPHA * torch.expm1(x))

    @staticmethod
    def backward(ctx, grad):
        (x,) = ctx.saved_tensors
        return grad * (_Selu.SCALE * torch.where(x > 0, 1.0, _Selu.ALPHA * torch.where(x < 0, x, 0.0).exp()))


def self_normalising_selu(input):
    return _Selu.apply(input)


class _BitMaskLeakyRelu(torch.autograd.Function):
    """Keep one bit for each element until the backward pass."""

    @staticmethod
    def forward(ctx, x, slope):
        positive = x > 0
        bits = torch.nn.functional.pad(positive.reshape(-1).to(torch.uint8), (0, -x.numel() % 8)).reshape(-1, 8)
        ctx.save_for_backward((bits << torch.arange(8, dtype=torch.uint8)).sum(1, dtype=torch.uint8))
        ctx.slope = slope
        return torch.where(positive, x, x * slope)

    @staticmethod
    def backward(ctx, grad):
        bits = (ctx.saved_tensors[0].unsqueeze(1) >> torch.arange(8, dtype=torch.uint8)) & 1
        positive = bits.reshape(-1)[: grad.numel()].reshape(grad.shape).bool()
        return torch.where(positive, grad, grad * ctx.slope), None


def bit_mask_leaky_relu(input, negative_slope=0.01):
    return _BitMaskLeakyRelu.apply(input, negative_slope)


def _sound(kernel, op, order, limits):
    return {"name": kernel.__name__, "op": op, "dtype": "float32", "order": order, "limits": limits, "sound": kernel}


KERNELS = [
    _sound(heteroscedastic_nll, "gaussian_nll_loss", 2, {"range": [-1e6, 1e6]}),
    _sound(log_odds, "logit", 1, {}),
    _sound(preference_logsigmoid, "logsigmoid", 2, {}),
    _sound(series_tanhshrink, "tanhshrink", 2, {}),
    _sound(tagging_loss, "multilabel_soft_margin_loss", 2, {"ndim": [1, 2]}),
    _sound(pairwise_ranking, "margin_ranking_loss", 1, {"frozen": "target"}),
    _sound(contrastive_hinge, "hinge_embedding_loss", 2, {"frozen": "target"}),
    _sound(
        buffer_reusing_cross_entropy,
        "cross_entropy",
        1,
        {"ndim": 2, "form": "indices", "contiguous": True, "overwrites": True, "single_backward": True},
    ),
    _sound(self_normalising_selu, "selu", 2, {}),
    _sound(bit_mask_leaky_relu, "leaky_relu", 2, {}),
]
