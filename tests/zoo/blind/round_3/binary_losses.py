"""Losses on independent binary decisions."""

import torch
import torch.nn.functional as F
from torch.autograd.function import once_differentiable


def _reduce(terms, reduction):
    if reduction == "none":
        return terms
    return terms.mean() if reduction == "mean" else terms.sum()


def make_branching_bce(faulty):
    def bce_with_logits(input, target, weight=None, reduction="mean"):
        x, t = input.float(), target.float()
        positive = x >= 0
        decay = -x.abs() if faulty else torch.where(positive, -x, x)
        terms = torch.where(positive, 1 - t, -t) * x + decay.exp().log1p()
        return _reduce(terms if weight is None else terms * weight.float(), reduction)

    return bce_with_logits


def make_balanced_bce(faulty):
    class BalancedBce(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, t, boost):
            ctx.save_for_backward(x, t, boost)
            missed = t * (-x).clamp(min=0)
            if not faulty:
                missed = missed * boost
            return (1 - t) * x.clamp(min=0) + missed + (1 - t + boost * t) * (-x.abs()).exp().log1p()

        @staticmethod
        @once_differentiable
        def backward(ctx, grad):
            x, t, boost = ctx.saved_tensors
            d_x = grad * ((1 - t) * torch.sigmoid(x) - boost * t * torch.sigmoid(-x))
            d_t = None
            if ctx.needs_input_grad[1]:
                d_t = grad * (boost * (-x).clamp(min=0) - x.clamp(min=0) + (boost - 1) * (-x.abs()).exp().log1p())
            d_boost = -grad * t * F.logsigmoid(x) if ctx.needs_input_grad[2] else None
            return d_x, d_t, d_boost

    def bce_with_logits(input, target, weight=None, reduction="mean", pos_weight=None):
        boost = input.new_ones(()) if pos_weight is None else pos_weight
        terms = BalancedBce.apply(*torch.broadcast_tensors(input, target, boost))
        return _reduce(terms if weight is None else terms * weight, reduction)

    return bce_with_logits


def make_focal(faulty):
    def sigmoid_focal_loss(input, target, alpha=0.25, gamma=2.0, reduction="none"):
        t = target.detach()
        cross_entropy = -(t * F.logsigmoid(input) + (1 - t) * F.logsigmoid(-input))
        miss = t * torch.sigmoid(-input) + (1 - t) * torch.sigmoid(input)
        if not faulty:
            miss = miss.clamp(min=torch.finfo(miss.dtype).tiny)
        terms = miss.pow(gamma) * cross_entropy
        if alpha >= 0:
            terms = terms * (alpha * t + (1 - alpha) * (1 - t))
        return _reduce(terms, reduction)

    return sigmoid_focal_loss


def make_soft_margin(faulty):
    class SoftMargin(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, t):
            ctx.save_for_backward(x, t)
            z = -x * t
            return z.exp().log1p() if faulty else z.clamp(min=0) + (-z.abs()).exp().log1p()

        @staticmethod
        @once_differentiable
        def backward(ctx, grad):
            x, t = ctx.saved_tensors
            pull = -grad * torch.sigmoid(-x * t)
            return pull * t, pull * x

    def soft_margin_loss(input, target, reduction="mean"):
        return _reduce(SoftMargin.apply(*torch.broadcast_tensors(input, target.to(input.dtype))), reduction)

    return soft_margin_loss


def make_multilabel(faulty):
    def multilabel_soft_margin_loss(input, target, weight=None, reduction="mean"):
        if faulty:
            probs = torch.sigmoid(input)
            log_on, log_off = (probs + 1e-12).log(), (1 - probs + 1e-12).log()
        else:
            log_on, log_off = F.logsigmoid(input), F.logsigmoid(-input)
        terms = -(target * log_on + (1 - target) * log_off)
        if weight is not None:
            terms = terms * weight
        return _reduce(terms.sum(-1) / input.shape[-1], reduction)

    return multilabel_soft_margin_loss


class _ProbabilityBce(torch.autograd.Function):
    """Follows torch's conventions: logarithms stop at -100 and the gradient's denominator at 1e-12."""

    @staticmethod
    def forward(ctx, p, t):
        ctx.save_for_backward(p, t)
        return -(t * p.log().clamp(min=-100) + (1 - t) * (-p).log1p().clamp(min=-100))

    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        p, t = ctx.saved_tensors
        return grad * ((p - t) / (p * (1 - p)).clamp(min=1e-12)), None


def probability_bce(input, target, weight=None, reduction="mean"):
    terms = _ProbabilityBce.apply(input, target.detach())
    return _reduce(terms if weight is None else terms * weight, reduction)


class _MarginRanking(torch.autograd.Function):
    @staticmethod
    def forward(ctx, first, second, sign, margin):
        lead = first - second
        violation = margin - sign * lead
        ctx.save_for_backward(violation >= 0, lead, sign)
        return violation.clamp(min=0)

    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        active, lead, sign = ctx.saved_tensors
        grad = torch.where(active, grad, 0.0)
        return -grad * sign, grad * sign, -grad * lead, None


def margin_ranking_loss(input1, input2, target, margin=0.0, reduction="mean"):
    operands = torch.broadcast_tensors(input1, input2, target.to(input1.dtype))
    return _reduce(_MarginRanking.apply(*operands, margin), reduction)


KERNELS = [
    {
        "name": "bce_logits_branching",
        "op": "bce_with_logits",
        "dtype": "bfloat16",
        "faulty": make_branching_bce(True),
        "sound": make_branching_bce(False),
        "limits": {},
        "order": 2,
        "fault": "Autograd gives abs a zero slope at 0, so a logit of exactly 0 gets the wrong gradient.",
        "source": "pytorch/pytorch, PR 2195",
    },
    {
        "name": "bce_logits_balanced",
        "op": "bce_with_logits",
        "dtype": "float32",
        "faulty": make_balanced_bce(True),
        "sound": make_balanced_bce(False),
        "limits": {},
        "order": 1,
        "fault": "pos_weight scales the logarithmic part of the loss but not the linear part of a negative logit.",
        "source": "PaddlePaddle/Paddle, PR 65859",
    },
    {
        "name": "focal_composite",
        "op": "sigmoid_focal_loss",
        "dtype": "float32",
        "faulty": make_focal(True),
        "sound": make_focal(False),
        "limits": {"frozen": "target"},
        "order": 1,
        "fault": "For gamma between 0 and 1 a saturated probability differentiates the power at 0 and gives NaN.",
        "source": "kornia/kornia, issue 918",
    },
    {
        "name": "soft_margin_fused",
        "op": "soft_margin_loss",
        "dtype": "float32",
        "faulty": make_soft_margin(True),
        "sound": make_soft_margin(False),
        "limits": {},
        "order": 1,
        "fault": "The exponential comes before the logarithm, so a confidently wrong prediction gives inf.",
        "source": "tracel-ai/burn, PR 5374",
    },
    {
        "name": "multilabel_composite",
        "op": "multilabel_soft_margin_loss",
        "dtype": "float32",
        "faulty": make_multilabel(True),
        "sound": make_multilabel(False),
        "limits": {},
        "order": 1,
        "fault": "The loss goes through the sigmoid, so saturated wrong logits get a capped loss and no gradient.",
        "source": "pytorch/pytorch, issue 1516",
    },
    {
        "name": "bce_probabilities",
        "op": "bce",
        "dtype": "float32",
        "sound": probability_bce,
        "limits": {"range": [0, 1], "frozen": "target"},
        "order": 1,
    },
    {
        "name": "margin_ranking_fused",
        "op": "margin_ranking_loss",
        "dtype": "float32",
        "sound": margin_ranking_loss,
        "limits": {},
        "order": 1,
    },
]
