"""Divergences between distributions and distances between embeddings."""

import math

import torch
from torch.autograd import Function
from torch.autograd.function import once_differentiable

BLOCK = 16384


def _reduce(loss, reduction):
    if reduction == "none":
        return loss
    return loss.mean() if reduction == "mean" else loss.sum()


def make_jsd(narrow_logprobs=False, mix_probabilities=False):
    class Kernel(Function):
        @staticmethod
        def forward(ctx, student, teacher):
            dtype = student.dtype if narrow_logprobs else torch.float32
            logq = torch.log_softmax(student.to(dtype), 1).float()
            logp = torch.log_softmax(teacher.to(dtype), 1).float()
            loss, dlogq = torch.zeros(len(logq), dtype=torch.float32), torch.empty_like(logq)
            for lo in range(0, logq.shape[1], BLOCK):
                c = slice(lo, lo + BLOCK)
                # Masked entries get a finite floor, so that their terms are zero times a number.
                lq, lp = logq[:, c].clamp(min=-1e30), logp[:, c].clamp(min=-1e30)
                q, p = lq.exp(), lp.exp()
                lm = (0.5 * q + 0.5 * p).log() if mix_probabilities else torch.logaddexp(lq, lp) - math.log(2)
                dlogq[:, c] = 0.5 * q * (lq - lm)
                loss += (dlogq[:, c] + 0.5 * p * (lp - lm)).sum(1)
            ctx.save_for_backward(logq, dlogq)
            ctx.dtype = student.dtype
            return loss

        @staticmethod
        @once_differentiable
        def backward(ctx, grad):
            logq, dlogq = ctx.saved_tensors
            d = dlogq - logq.exp() * dlogq.sum(1, keepdim=True)
            return d.mul_(grad[:, None]).to(ctx.dtype), None

    def jsd_loss(input, target, reduction="mean"):
        return _reduce(Kernel.apply(input, target), reduction)

    return jsd_loss


class _KlDiv(Function):
    @staticmethod
    def forward(ctx, x, target, reduction, log_target):
        out = torch.empty(x.shape, dtype=torch.float32)
        for lo in range(0, x.shape[1], BLOCK):
            c = slice(lo, lo + BLOCK)
            t = target[:, c].float()
            p, logp = (t.exp(), t) if log_target else (t, t.log())
            out[:, c] = torch.where(p == 0, 0.0, p * (logp - x[:, c].float()))
        ctx.save_for_backward(target)
        ctx.log_target, ctx.dtype = log_target, x.dtype
        ctx.divisor = {"mean": x.numel(), "batchmean": len(x)}.get(reduction, 1)
        return out if reduction == "none" else out.sum(1).sum() / ctx.divisor

    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        t = ctx.saved_tensors[0].float()
        return ((t.exp() if ctx.log_target else t) * (-grad / ctx.divisor)).to(ctx.dtype), None, None, None


def kl_div(input, target, reduction="mean", log_target=False):
    return _KlDiv.apply(input, target, reduction, log_target)


def make_cosine(narrow_product=False):
    class Kernel(Function):
        @staticmethod
        def forward(ctx, x1, x2, dim, eps):
            a, b = x1.float(), x2.float()
            aa = (a * a).sum(dim, keepdim=True).clamp(min=eps * eps)
            bb = (b * b).sum(dim, keepdim=True).clamp(min=eps * eps)
            product = aa * bb
            if narrow_product:
                product = product.to(x1.dtype).float()
            inverse = product.rsqrt()
            cos = (a * b).sum(dim, keepdim=True) * inverse
            ctx.save_for_backward(x1, x2, aa, bb, inverse, cos)
            ctx.dim = dim
            return cos.squeeze(dim).to(x1.dtype)

        @staticmethod
        @once_differentiable
        def backward(ctx, grad):
            x1, x2, aa, bb, inverse, cos = ctx.saved_tensors
            a, b, g = x1.float(), x2.float(), grad.float().unsqueeze(ctx.dim)
            da, db = g * (b * inverse - a * (cos / aa)), g * (a * inverse - b * (cos / bb))
            return da.to(x1.dtype), db.to(x2.dtype), None, None

    def cosine_similarity(x1, x2, dim=1, eps=1e-8):
        return Kernel.apply(*torch.broadcast_tensors(x1, x2), dim, eps)

    return cosine_similarity


class _Triplet(Function):
    @staticmethod
    def forward(ctx, anchor, positive, negative, margin, eps, swap):
        a, p, n = anchor.float(), positive.float(), negative.float()
        near, far = a - p + eps, a - n + eps
        swapped = torch.zeros(len(a), 1, dtype=torch.bool)
        if swap:
            other = p - n + eps
            swapped = other.square().sum(1, keepdim=True) < far.square().sum(1, keepdim=True)
            far = torch.where(swapped, other, far)
        d_near, d_far = near.square().sum(1).sqrt(), far.square().sum(1).sqrt()
        hinge = d_near - d_far + margin
        ctx.save_for_backward(near, far, d_near, d_far, swapped, hinge >= 0)
        ctx.dtype = anchor.dtype
        return hinge.clamp(min=0)

    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        near, far, d_near, d_far, swapped, active = ctx.saved_tensors
        pull = near * torch.where(active & (d_near > 0), grad / d_near, 0.0)[:, None]
        push = far * torch.where(active & (d_far > 0), grad / d_far, 0.0)[:, None]
        grads = pull - push * ~swapped, -pull - push * swapped, push
        return *(g.to(ctx.dtype) for g in grads), None, None, None


def triplet_margin_loss(anchor, positive, negative, margin=1.0, eps=1e-6, swap=False, reduction="mean"):
    return _reduce(_Triplet.apply(*torch.broadcast_tensors(anchor, positive, negative), margin, eps, swap), reduction)


TEACHER = {"limits": {"ndim": 2, "frozen": ["target"]}, "order": 1}

# fmt: off
KERNELS = [
    dict(name="jsd_bf16", op="jsd_loss", dtype="bfloat16", **TEACHER,
         faulty=make_jsd(narrow_logprobs=True), sound=make_jsd(),
         fault="The cast to float32 comes after log_softmax has rounded to bfloat16, "
               "which swamps the gradient when the student is near the teacher.",
         source="Liger-Kernel, issue 1432 (there the projection's output); genlm-backend, PR 66"),
    dict(name="jsd_fp32", op="jsd_loss", dtype="float32", **TEACHER,
         faulty=make_jsd(mix_probabilities=True), sound=make_jsd(),
         fault="The mixture is formed in probability space, so an entry that underflows on both sides gives NaN.",
         source="Liger-Kernel, issues 1453 and 769"),
    {"name": "cosine_fp16", "op": "cosine_similarity", "dtype": "float16", "limits": {}, "order": 1,
         "faulty": make_cosine(narrow_product=True), "sound": make_cosine(),
         "fault": "The product of the squared norms is held in float16 and overflows, so wide vectors score zero.",
         "source": "PyTorch, issue 69512"},
    dict(name="kl_div_bf16", op="kl_div", dtype="bfloat16", **TEACHER, sound=kl_div),
    {"name": "triplet_fp32", "op": "triplet_margin_loss", "dtype": "float32", "limits": {"ndim": 2}, "order": 1,
         "sound": triplet_margin_loss},
]
# fmt: on
