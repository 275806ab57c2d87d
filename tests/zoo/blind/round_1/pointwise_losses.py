"""Binary, regression and preference losses: an elementwise kernel and a two-stage float32 reduction."""

import torch
from torch.autograd import Function
from torch.autograd.function import once_differentiable

BLOCK = 4096


class _Loss(Function):
    """`value` gives the per-element losses, `slopes` a derivative (or None) for each tensor."""

    @staticmethod
    def forward(ctx, value, slopes, reduction, *tensors):
        ctx.save_for_backward(*tensors)
        ctx.slopes, ctx.reduction = slopes, reduction
        loss = value(*(t.float() for t in tensors))
        if reduction == "none":
            return loss
        padded = torch.nn.functional.pad(loss.reshape(-1), (0, -loss.numel() % BLOCK))
        total = padded.view(-1, BLOCK).sum(1).sum()
        return total / loss.numel() if reduction == "mean" else total

    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        tensors = ctx.saved_tensors
        if ctx.reduction == "mean":
            grad = grad / tensors[0].numel()
        slopes = ctx.slopes(*(t.float() for t in tensors))
        grads = [None if d is None else (grad * d).to(t.dtype) for d, t in zip(slopes, tensors, strict=True)]
        return None, None, None, *grads


def _launch(value, slopes, reduction, *tensors):
    return _Loss.apply(value, slopes, reduction, *torch.broadcast_tensors(*tensors))


def _of_difference(value, slope, reduction, input, target):
    def slopes(x, t):
        d = slope(x - t)
        return d, -d

    return _launch(lambda x, t: value(x - t), slopes, reduction, input, target)


def _softplus(x):
    return x.clamp(min=0) + torch.log1p(torch.exp(-x.abs()))


def make_bce_with_logits(weight_the_sigmoid=False):
    def bce_with_logits(input, target, weight=None, reduction="mean", pos_weight=None):
        w = 1.0 if weight is None else weight.float()
        pw = 1.0 if pos_weight is None else pos_weight.float()

        def value(x, t):
            return w * (pw * t * _softplus(-x) + (1 - t) * _softplus(x))

        def slopes(x, t):
            if weight_the_sigmoid:
                return w * (pw * torch.sigmoid(x) - t), None
            return w * ((1 - t) * torch.sigmoid(x) - pw * t * torch.sigmoid(-x)), None

        return _launch(value, slopes, reduction, input, target)

    return bce_with_logits


def make_bce(clip=False):
    def bce(input, target, weight=None, reduction="mean"):
        w = 1.0 if weight is None else weight.float()

        def value(p, t):
            if clip:
                p = p.clamp(1e-7, 1 - 1e-7)
            return -w * (t * p.log().clamp(min=-100) + (1 - t) * torch.log1p(-p).clamp(min=-100))

        def slopes(p, t):
            d = w * (p - t) / (p * (1 - p)).clamp(min=1e-12)
            if clip:
                d = torch.where((p < 1e-7) | (p > 1 - 1e-7), 0.0, d)
            return d, None

        return _launch(value, slopes, reduction, input, target)

    return bce


def make_focal(negative_power=False):
    def sigmoid_focal_loss(input, target, alpha=None, gamma=2.0, reduction="mean"):
        def terms(x, t):
            p, q = torch.sigmoid(x), torch.sigmoid(-x)
            balance = 1.0 if alpha is None or alpha < 0 else alpha * t + (1 - alpha) * (1 - t)
            return p, q, balance, t * _softplus(-x) + (1 - t) * _softplus(x), t * q + (1 - t) * p

        def value(x, t):
            _, _, balance, ce, miss = terms(x, t)
            return balance * ce * miss**gamma

        def slopes(x, t):
            p, q, balance, ce, miss = terms(x, t)
            dmiss = (1 - 2 * t) * p * q
            if negative_power:
                dfocus = gamma * (1 - (t * p + (1 - t) * (1 - p))) ** (gamma - 1) * dmiss
            else:
                dfocus = gamma * miss**gamma * torch.where(miss > 0, dmiss / miss, 0.0)
            return balance * (dfocus * ce + miss**gamma * ((1 - t) * p - t * q)), None

        return _launch(value, slopes, reduction, input, target)

    return sigmoid_focal_loss


def make_l1(two_way=False):
    def slope(d):
        return torch.where(d > 0, 1.0, -1.0) if two_way else torch.sign(d)

    def l1_loss(input, target, reduction="mean"):
        return _of_difference(torch.abs, slope, reduction, input, target)

    return l1_loss


def make_smooth_l1(closed_interval=False):
    def smooth_l1_loss(input, target, reduction="mean", beta=1.0):
        def value(d):
            return torch.where(d.abs() < beta, 0.5 * d * d / beta, d.abs() - 0.5 * beta)

        def slope(d):
            return torch.where(d.abs() <= beta if closed_interval else d.abs() < beta, d / beta, torch.sign(d))

        return _of_difference(value, slope, reduction, input, target)

    return smooth_l1_loss


def make_huber(signed_test=False):
    def huber_loss(input, target, reduction="mean", delta=1.0):
        def inner(d):
            return (d if signed_test else d.abs()) < delta

        def value(d):
            return torch.where(inner(d), 0.5 * d * d, delta * (d.abs() - 0.5 * delta))

        def slope(d):
            return torch.where(inner(d), d, delta * torch.sign(d))

        return _of_difference(value, slope, reduction, input, target)

    return huber_loss


def mse_loss(input, target, reduction="mean"):
    return _of_difference(torch.square, lambda d: 2 * d, reduction, input, target)


def margin_ranking_loss(input1, input2, target, margin=0.0, reduction="mean"):
    def slopes(a, b, y):
        d = torch.where(margin - y * (a - b) >= 0, -y, 0.0)
        return d, -d, None

    return _launch(lambda a, b, y: (margin - y * (a - b)).clamp(min=0), slopes, reduction, input1, input2, target)


def make_dpo(log_of_sigmoid=False):
    def logsigmoid(z):
        return torch.log(torch.sigmoid(z)) if log_of_sigmoid else torch.nn.functional.logsigmoid(z)

    def dpo_loss(
        policy_chosen_logps,
        policy_rejected_logps,
        reference_chosen_logps,
        reference_rejected_logps,
        beta=0.1,
        label_smoothing=0.0,
        reduction="mean",
    ):
        chosen = policy_chosen_logps.float() - reference_chosen_logps.float()
        rejected = policy_rejected_logps.float() - reference_rejected_logps.float()
        z = beta * (chosen - rejected)
        loss = -(1 - label_smoothing) * logsigmoid(z)
        if label_smoothing:
            loss = loss - label_smoothing * logsigmoid(-z)
        if reduction == "none":
            return loss
        return loss.mean() if reduction == "mean" else loss.sum()

    return dpo_loss


FROZEN = {"limits": {"frozen": ["target"]}, "order": 1}

# fmt: off
KERNELS = [
    dict(name="bce_logits_fp32", op="bce_with_logits", dtype="float32", **FROZEN,
         faulty=make_bce_with_logits(weight_the_sigmoid=True), sound=make_bce_with_logits(),
         fault="Backward applies pos_weight as pos_weight * sigmoid(x) - target, which is not the loss's derivative.",
         source="Paddle, PR 64253"),
    dict(name="bce_fp32", op="bce", dtype="float32", **FROZEN,
         faulty=make_bce(clip=True), sound=make_bce(),
         fault="Probabilities are clipped to [1e-7, 1 - 1e-7], so confidently wrong predictions get no gradient.",
         source="keras, issue 9664; tensorflow addons, issue 693"),
    dict(name="focal_bf16", op="sigmoid_focal_loss", dtype="bfloat16", **FROZEN,
         faulty=make_focal(negative_power=True), sound=make_focal(),
         fault="Backward takes (1 - p_t) ** (gamma - 1), so saturated correct predictions give NaN for gamma below 1.",
         source="sam3, PR 576; kornia, issue 918"),
    {"name": "l1_bf16", "op": "l1_loss", "dtype": "bfloat16", "limits": {}, "order": 1,
         "faulty": make_l1(two_way=True), "sound": make_l1(),
         "fault": "The sign has no zero branch, so every element that equals its target gets a full-size gradient.",
         "source": "Liger-Kernel, issue 1373 (there total variation distance)"},
    {"name": "huber_bf16", "op": "huber_loss", "dtype": "bfloat16", "limits": {}, "order": 1,
         "faulty": make_huber(signed_test=True), "sound": make_huber(),
         "fault": "The threshold is tested on the signed difference, so large negative errors stay quadratic.",
         "source": "attorch, issue 13"},
    {"name": "smooth_l1_fp32", "op": "smooth_l1_loss", "dtype": "float32", "limits": {}, "order": 1,
         "faulty": make_smooth_l1(closed_interval=True), "sound": make_smooth_l1(),
         "fault": "With beta=0, backward divides zero by zero wherever input equals target.",
         "source": "PyTorch, issue 96813"},
    {"name": "dpo_fp32", "op": "dpo_loss", "dtype": "float32", "limits": {}, "order": 2,
         "faulty": make_dpo(log_of_sigmoid=True), "sound": make_dpo(),
         "fault": "The loss is log(sigmoid(z)), which gives inf and NaN gradients for a very negative margin.",
         "source": "tinker-cookbook, PR 188"},
    dict(name="bce_logits_bf16", op="bce_with_logits", dtype="bfloat16", **FROZEN, sound=make_bce_with_logits()),
    {"name": "mse_fp16", "op": "mse_loss", "dtype": "float16", "limits": {}, "order": 1, "sound": mse_loss},
    {"name": "dpo_bf16", "op": "dpo_loss", "dtype": "bfloat16", "limits": {}, "order": 2, "sound": make_dpo()},
    {"name": "mse_fp32", "op": "mse_loss", "dtype": "float32", "limits": {}, "order": 1, "sound": mse_loss},
    dict(name="focal_fp32", op="sigmoid_focal_loss", dtype="float32", **FROZEN, sound=make_focal()),
    dict(name="margin_ranking_fp32", op="margin_ranking_loss", dtype="float32", **FROZEN, sound=margin_ranking_loss),
]
# fmt: on
