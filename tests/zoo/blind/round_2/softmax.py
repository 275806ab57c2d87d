"""Softmax, log-softmax and logsumexp kernels, emulated in torch."""

import math

import torch
import torch.nn.functional as F
from torch.autograd.function import once_differentiable

NEG_INF = float("-inf")
LOG2_E = math.log2(math.e)


def _online(x, block, guard=True):
    """The running maximum and the rescaled sum over blocks of the last axis (kept), in float32."""
    m = torch.full((*x.shape[:-1], 1), NEG_INF, dtype=torch.float32)
    d = torch.zeros_like(m)
    for tile in x.split(block, -1):
        tile = tile.float()
        m_new = torch.maximum(m, tile.amax(-1, keepdim=True))
        shift = m_new.masked_fill(m_new == NEG_INF, 0.0) if guard else m_new
        d = d * (m - shift).exp() + (tile - shift).exp().sum(-1, keepdim=True)
        m = m_new
    return m, d


def _read_as_packed(t):
    """What a kernel sees through t's data pointer if it assumes packed rows (zeros past the allocation)."""
    available = t.untyped_storage().nbytes() // t.element_size() - t.storage_offset()
    flat = t.as_strided((min(available, t.numel()),), (1,))
    return F.pad(flat, (0, t.numel() - flat.numel())).view(t.shape)


def make_softmax(block, guard=True, pack_grad=True):
    class Kernel(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, dim):
            rows = x.movedim(dim, -1)
            m, d = _online(rows, block, guard)
            y = ((rows.float() - m).exp() / d).to(x.dtype).movedim(-1, dim).contiguous()
            ctx.save_for_backward(y)
            ctx.dim = dim
            return y

        @staticmethod
        @once_differentiable
        def backward(ctx, grad):
            (y,) = ctx.saved_tensors
            g = _read_as_packed(grad.contiguous() if pack_grad else grad).float()
            p = y.float()
            return (p * (g - (g * p).sum(ctx.dim, keepdim=True))).to(y.dtype), None

    def softmax(input, dim=-1):
        return Kernel.apply(input, dim)

    return softmax


def make_log_softmax_half(bug):
    class Kernel(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            m, d = _online(x, 8192)
            ctx.save_for_backward(x, m, d)
            if bug:
                return x - (m + d.log()).to(x.dtype)
            return (x.float() - m - d.log()).to(x.dtype)

        @staticmethod
        @once_differentiable
        def backward(ctx, grad):
            x, m, d = ctx.saved_tensors
            g = grad.float()
            return (g - (x.float() - m).exp() / d * g.sum(-1, keepdim=True)).to(x.dtype)

    def log_softmax(input, dim=-1):
        return Kernel.apply(input.movedim(dim, -1)).movedim(-1, dim)

    return log_softmax


def make_log_softmax_axes(bug):
    class Kernel(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, dim):
            n = x.shape[dim]
            if n <= 1024 and (bug or math.prod(x.shape[dim + 1 :]) == 1):  # short rows: one block each
                rows = x.contiguous().view(-1, n)
                rows = rows - rows.amax(1, keepdim=True)
                y = (rows - rows.exp().sum(1, keepdim=True).log()).view(x.shape).clone()
            else:
                rows = x.movedim(dim, -1)
                m, d = _online(rows, 4096)
                y = (rows - m - d.log()).movedim(-1, dim).clone()
            ctx.save_for_backward(y)
            ctx.dim = dim
            return y

        @staticmethod
        @once_differentiable
        def backward(ctx, grad):
            (y,) = ctx.saved_tensors
            return grad - y.exp() * grad.sum(ctx.dim, keepdim=True), None

    def log_softmax(input, dim=-1):
        return Kernel.apply(input, dim % input.ndim)

    return log_softmax


def make_logsumexp(bug):
    class Kernel(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            m, d = _online(F.pad(x, (0, -x.shape[-1] % 1024), value=0.0 if bug else NEG_INF), 1024)
            ctx.save_for_backward(x, m, d)
            return m + d.log()

        @staticmethod
        @once_differentiable
        def backward(ctx, grad):
            x, m, d = ctx.saved_tensors
            return (x - m).exp() * (grad / d)

    def logsumexp(input, dim=-1, keepdim=False):
        out = Kernel.apply(input.movedim(dim, -1))
        return out.movedim(-1, dim) if keepdim else out.squeeze(-1)

    return logsumexp


class _Exp2Softmax(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, dim):
        e = torch.exp2((x.float() - x.amax(dim, keepdim=True).float()) * LOG2_E)
        y = (e * e.sum(dim, keepdim=True).reciprocal()).to(x.dtype)
        ctx.save_for_backward(y)
        ctx.dim = dim
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        (y,) = ctx.saved_tensors
        gy = grad.float() * y.float()
        return (gy - y.float() * gy.sum(ctx.dim, keepdim=True)).to(y.dtype), None


def exp2_softmax(input, dim=-1):
    if input.shape[dim] > 32768:
        raise ValueError("the row must fit in one block of 32768")
    return _Exp2Softmax.apply(input, dim)


class _SplitLogSumExp(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, dim):
        parts = [part.float().logsumexp(dim, keepdim=True) for part in x.split(4096, dim)]
        lse = torch.cat(parts, dim).logsumexp(dim, keepdim=True)
        ctx.save_for_backward(x, lse)
        return lse

    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        x, lse = ctx.saved_tensors
        return (grad * (x.float() - lse).exp()).to(x.dtype), None


def split_logsumexp(input, dim=-1, keepdim=False):
    out = _SplitLogSumExp.apply(input, dim)
    return out if keepdim else out.squeeze(dim)


class _TwiceSoftmax(torch.autograd.Function):
    """The backward pass is built from differentiable operations on the output, so it has a derivative too."""

    @staticmethod
    def forward(ctx, x, dim):
        e = (x - x.amax(dim, keepdim=True)).exp()
        y = e / sum(part.sum(dim, keepdim=True) for part in e.split(2048, dim))
        ctx.save_for_backward(y)
        ctx.dim = dim
        return y

    @staticmethod
    def backward(ctx, grad):
        (y,) = ctx.saved_tensors
        return y * (grad - (grad * y).sum(ctx.dim, keepdim=True)), None


def twice_softmax(input, dim=-1):
    return _TwiceSoftmax.apply(input, dim)


LIMITS = {"nonempty": True}

KERNELS = [
    {
        "name": "softmax_online",
        "op": "softmax",
        "dtype": "bfloat16",
        "faulty": make_softmax(2048, guard=False),
        "sound": make_softmax(2048),
        "limits": LIMITS,
        "order": 1,
        "fault": "A row whose first block is wholly masked with -inf comes out NaN.",
        "source": "flashinfer-ai/flashinfer, PR 1178",
    },
    {
        "name": "softmax_rows",
        "op": "softmax",
        "dtype": "bfloat16",
        "faulty": make_softmax(16384, pack_grad=False),
        "sound": make_softmax(16384),
        "limits": LIMITS,
        "order": 1,
        "fault": "The backward pass reads the upstream gradient as if it were contiguous.",
        "source": "flagos-ai/FlagGems, PR 5723",
    },
    {
        "name": "log_softmax_half",
        "op": "log_softmax",
        "dtype": "bfloat16",
        "faulty": make_log_softmax_half(True),
        "sound": make_log_softmax_half(False),
        "limits": LIMITS,
        "order": 1,
        "fault": "The normaliser is added to the maximum and rounded to the input type before it is subtracted.",
        "source": "ml-explore/mlx, PR 4169 (adapted to bfloat16)",
    },
    {
        "name": "log_softmax_axes",
        "op": "log_softmax",
        "dtype": "float32",
        "faulty": make_log_softmax_axes(True),
        "sound": make_log_softmax_axes(False),
        "limits": LIMITS,
        "order": 1,
        "fault": "The path for short rows assumes that the reduced axis is the innermost one.",
        "source": "flagos-ai/FlagGems, issue 4995",
    },
    {
        "name": "logsumexp_tiles",
        "op": "logsumexp",
        "dtype": "float32",
        "faulty": make_logsumexp(True),
        "sound": make_logsumexp(False),
        "limits": LIMITS,
        "order": 1,
        "fault": "Lanes past the end of the last tile load as zero and are counted in the sum.",
        "source": "verl-project/verl, PR 5349 (its logsumexp step)",
    },
    {
        "name": "softmax_exp2",
        "op": "softmax",
        "dtype": "float16",
        "sound": exp2_softmax,
        "limits": {**LIMITS, "max_width": 32768},
        "order": 1,
    },
    {
        "name": "logsumexp_split",
        "op": "logsumexp",
        "dtype": "bfloat16",
        "sound": split_logsumexp,
        "limits": LIMITS,
        "order": 1,
    },
    {
        "name": "softmax_twice",
        "op": "softmax",
        "dtype": "float32",
        "sound": twice_softmax,
        "limits": LIMITS,
        "order": 2,
    },
]
