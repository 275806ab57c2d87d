"""Distillation, preference and similarity kernels, emulated in torch."""

import math

import torch
import torch.nn.functional as F
from torch.autograd.function import once_differentiable

LN2 = math.log(2.0)


def _reduce(loss, reduction):
    return loss if reduction == "none" else loss.mean() if reduction == "mean" else loss.sum()


def make_jsd(bug):
    def chunk(student, teacher):
        log_q, log_p = student.float().log_softmax(1), teacher.float().log_softmax(1)
        q, p = log_q.exp(), log_p.exp()
        log_m = torch.log(0.5 * (p + q)) if bug else torch.logaddexp(log_p, log_q) - LN2
        from_q = torch.where(log_q.isneginf(), 0.0, q * (log_q - log_m))
        from_p = torch.where(log_p.isneginf(), 0.0, p * (log_p - log_m))
        return 0.5 * (from_q + from_p).sum(1), 0.5 * (from_q - q * from_q.sum(1, keepdim=True))

    class Kernel(torch.autograd.Function):
        @staticmethod
        def forward(ctx, student, teacher):
            rows, grads = zip(*map(chunk, student.split(1024), teacher.split(1024)), strict=False)
            ctx.save_for_backward(torch.cat(grads))
            ctx.dtype = student.dtype
            return torch.cat(rows)

        @staticmethod
        @once_differentiable
        def backward(ctx, grad):
            return (ctx.saved_tensors[0] * grad[:, None]).to(ctx.dtype), None

    def jsd_loss(input, target, reduction="mean"):
        return _reduce(Kernel.apply(input, target), reduction)

    return jsd_loss


def make_dpo(bug):
    def log_sigmoid(z):
        return torch.log(torch.sigmoid(z)) if bug else F.logsigmoid(z)

    def dpo_loss(
        policy_chosen_logps,
        policy_rejected_logps,
        reference_chosen_logps,
        reference_rejected_logps,
        beta=0.1,
        reduction="mean",
    ):
        chosen = policy_chosen_logps - reference_chosen_logps
        rejected = policy_rejected_logps - reference_rejected_logps
        return _reduce(-log_sigmoid(beta * (chosen - rejected)), reduction)

    return dpo_loss


def make_cosine(bug):
    class Kernel(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x1, x2, dim, eps):
            a, b = x1.float(), x2.float()
            dot, aa, bb = (v.sum(dim, keepdim=True) for v in (a * b, a * a, b * b))
            na, nb = aa.sqrt().clamp(min=eps), bb.sqrt().clamp(min=eps)
            norms = (aa.to(x1.dtype) * bb.to(x1.dtype)).float().sqrt().clamp(min=eps * eps) if bug else na * nb
            cos = dot / norms
            ctx.save_for_backward(x1, x2, na, nb, norms, cos)
            ctx.dim = dim
            return cos.squeeze(dim).to(x1.dtype)

        @staticmethod
        @once_differentiable
        def backward(ctx, grad):
            x1, x2, na, nb, norms, cos = ctx.saved_tensors
            a, b, g = x1.float(), x2.float(), grad.float().unsqueeze(ctx.dim)
            da, db = g * (b / norms - cos * a / (na * na)), g * (a / norms - cos * b / (nb * nb))
            return da.to(x1.dtype), db.to(x2.dtype), None, None

    def cosine_similarity(x1, x2, dim=1, eps=1e-8):
        return Kernel.apply(*torch.broadcast_tensors(x1, x2), dim, eps)

    return cosine_similarity


class _KlDiv(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, target, reduction, log_target):
        t = target.float()
        loss = t.exp() * (t - x.float()) if log_target else torch.xlogy(t, t) - t * x.float()
        ctx.save_for_backward(target)
        ctx.log_target = log_target
        ctx.divisor = {"none": 1, "sum": 1, "mean": x.numel(), "batchmean": x.shape[0]}[reduction]
        if reduction == "none":
            return loss
        return sum(tile.sum(1) for tile in loss.split(16384, 1)).sum() / ctx.divisor

    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        (target,) = ctx.saved_tensors
        p = target.float().exp() if ctx.log_target else target.float()
        return (p * (-grad / ctx.divisor)).to(target.dtype), None, None, None


def kl_div(input, target, reduction="mean", log_target=False):
    return _KlDiv.apply(input, target, reduction, log_target)


class _Dpo(torch.autograd.Function):
    @staticmethod
    def forward(ctx, pc, pr, rc, rr, beta, smoothing):
        z = beta * ((pc.float() - rc.float()) - (pr.float() - rr.float()))
        ctx.save_for_backward(z)
        ctx.options = beta, smoothing, pc.dtype
        return -(1 - smoothing) * F.logsigmoid(z) - smoothing * F.logsigmoid(-z)

    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        (z,) = ctx.saved_tensors
        beta, smoothing, dtype = ctx.options
        g = (grad * beta * (smoothing * torch.sigmoid(z) - (1 - smoothing) * torch.sigmoid(-z))).to(dtype)
        return g, -g, None, None, None, None


def fused_dpo(
    policy_chosen_logps,
    policy_rejected_logps,
    reference_chosen_logps,
    reference_rejected_logps,
    beta=0.1,
    label_smoothing=0.0,
    reduction="mean",
):
    logps = policy_chosen_logps, policy_rejected_logps, reference_chosen_logps, reference_rejected_logps
    return _reduce(_Dpo.apply(*logps, beta, label_smoothing), reduction)


def unit_cosine(x1, x2, dim=1, eps=1e-8):
    x1, x2 = torch.broadcast_tensors(x1, x2)
    a, b = (x / torch.linalg.vector_norm(x, dim=dim, keepdim=True).clamp(min=eps) for x in (x1, x2))
    return (a * b).sum(dim)


TEACHER = {"ndim": 2, "nonempty": True, "frozen": ["target"]}

KERNELS = [
    {
        "name": "jsd_chunked",
        "op": "jsd_loss",
        "dtype": "bfloat16",
        "faulty": make_jsd(True),
        "sound": make_jsd(False),
        "limits": TEACHER,
        "order": 1,
        "fault": "The mixture is formed from probabilities, so a class that underflows on both sides gives NaN.",
        "source": "linkedin/Liger-Kernel, issue 1453",
    },
    {
        "name": "dpo_composite",
        "op": "dpo_loss",
        "dtype": "float32",
        "faulty": make_dpo(True),
        "sound": make_dpo(False),
        "limits": {},
        "order": 2,
        "fault": "log(sigmoid(z)) underflows for a very negative margin, giving inf and NaN gradients.",
        "source": "thinking-machines-lab/tinker-cookbook, PR 188",
    },
    {
        "name": "cosine_half",
        "op": "cosine_similarity",
        "dtype": "float16",
        "faulty": make_cosine(True),
        "sound": make_cosine(False),
        "limits": {"nonempty": True},
        "order": 1,
        "fault": "The squared norms are multiplied in float16 and overflow, so ordinary wide vectors score zero.",
        "source": "pytorch/pytorch, issue 69512",
    },
    {"name": "kl_tiles", "op": "kl_div", "dtype": "bfloat16", "sound": kl_div, "limits": TEACHER, "order": 1},
    {
        "name": "dpo_fused",
        "op": "dpo_loss",
        "dtype": "bfloat16",
        "sound": fused_dpo,
        "limits": {"frozen": ["reference_chosen_logps", "reference_rejected_logps"]},
        "order": 1,
    },
    {
        "name": "cosine_unit",
        "op": "cosine_similarity",
        "dtype": "float32",
        "sound": unit_cosine,
        "limits": {},
        "order": 2,
    },
]
