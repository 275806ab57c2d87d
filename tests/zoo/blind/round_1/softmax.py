"""Softmax, log-softmax and logsumexp over column blocks."""

import torch
from torch.autograd import Function
from torch.autograd.function import once_differentiable

NEG_INF = float("-inf")


def _rows(x, dim):
    x = torch.atleast_1d(x).movedim(dim, -1)
    return x.reshape(-1, x.shape[-1]), x.shape


def _online(x, block, start=NEG_INF, guard=True, sum_dtype=torch.float32, blocks=None):
    m, s = torch.full((len(x), 1), start, dtype=torch.float32), torch.zeros(len(x), 1, dtype=sum_dtype)
    for b in x.split(block, 1)[:blocks]:
        b = b.float()
        new = torch.maximum(m, b.amax(1, keepdim=True))
        shift = torch.where(new == NEG_INF, 0.0, new) if guard else new
        s = (s * (m - shift).exp() + (b - shift).exp_().sum(1, keepdim=True)).to(sum_dtype)
        m = new
    return m, s.float()


def make_softmax(block, unguarded=False, narrow_sum=False):
    class Kernel(Function):
        @staticmethod
        def forward(ctx, x):
            m, s = _online(x, block, guard=not unguarded, sum_dtype=x.dtype if narrow_sum else torch.float32)
            ctx.save_for_backward(x, m, s)
            return (x.float() - m).exp_().div_(s).to(x.dtype)

        @staticmethod
        @once_differentiable
        def backward(ctx, grad):
            x, m, s = ctx.saved_tensors
            p, g = (x.float() - m).exp_().div_(s), grad.float()
            dot = sum(b.sum(1, keepdim=True) for b in (p * g).split(block, 1))
            return (p * (g - dot)).to(x.dtype)

    def softmax(input, dim=-1):
        x, shape = _rows(input, dim)
        return Kernel.apply(x).reshape(shape).movedim(-1, dim).reshape(input.shape)

    return softmax


def make_log_softmax(block, floor_count=False):
    class Kernel(Function):
        @staticmethod
        def forward(ctx, x):
            blocks = max(1, x.shape[1] // block) if floor_count else -(-x.shape[1] // block)
            m, s = _online(x, block, blocks=blocks)
            ctx.save_for_backward(x, m, s)
            return (x.float() - m).sub_(s.log()).to(x.dtype)

        @staticmethod
        @once_differentiable
        def backward(ctx, grad):
            x, m, s = ctx.saved_tensors
            g = grad.float()
            return (g - (x.float() - m).exp_().mul_(g.sum(1, keepdim=True) / s)).to(x.dtype)

    def log_softmax(input, dim=-1):
        x, shape = _rows(input, dim)
        return Kernel.apply(x).reshape(shape).movedim(-1, dim).reshape(input.shape)

    return log_softmax


def make_logsumexp(block, start=NEG_INF):
    class Kernel(Function):
        @staticmethod
        def forward(ctx, x):
            m, s = _online(x, block, start=start)
            ctx.save_for_backward(x, m, s)
            return (m + s.log())[:, 0].to(x.dtype)

        @staticmethod
        @once_differentiable
        def backward(ctx, grad):
            x, m, s = ctx.saved_tensors
            return (x.float() - m).exp_().div_(s).mul_(grad.float()[:, None]).to(x.dtype)

    def logsumexp(input, dim=-1, keepdim=False):
        x, shape = _rows(input, dim)
        out = Kernel.apply(x).reshape(shape[:-1])
        return out.unsqueeze(dim) if keepdim and input.ndim else out

    return logsumexp


class _OneBlockSoftmax(Function):
    """The whole row in one power-of-two block, with padding lanes."""

    @staticmethod
    def forward(ctx, x):
        width = x.shape[1]
        z = torch.nn.functional.pad(x.float(), (0, (1 << (width - 1).bit_length()) - width), value=NEG_INF)
        e = (z - z.amax(1, keepdim=True)).exp_()
        y = (e * e.sum(1, keepdim=True).reciprocal())[:, :width].to(x.dtype).contiguous()
        ctx.save_for_backward(y)
        return y

    @staticmethod
    def backward(ctx, grad):
        (y,) = ctx.saved_tensors
        product = y.float() * grad.float()
        return (product - y.float() * product.sum(1, keepdim=True)).to(y.dtype)


def one_block_softmax(input):
    if input.shape[-1] > 32768:
        raise ValueError("rows wider than 32768 do not fit in one block")
    return _OneBlockSoftmax.apply(input)


ROWS = {"limits": {"nonempty": True}, "order": 1}

# fmt: off
KERNELS = [
    dict(name="softmax_1024_bf16", op="softmax", dtype="bfloat16", **ROWS,
         faulty=make_softmax(1024, narrow_sum=True), sound=make_softmax(1024),
         fault="The running denominator is kept in bfloat16, so long rows do not sum to one.",
         source="ExecuTorch, PR 20090"),
    dict(name="softmax_2048_bf16", op="softmax", dtype="bfloat16", **ROWS,
         faulty=make_softmax(2048, unguarded=True), sound=make_softmax(2048),
         fault="A row whose first block is entirely masked with -inf becomes NaN in the online update.",
         source="FlagGems, PR 330; flashinfer, PR 1178"),
    dict(name="log_softmax_4096_fp32", op="log_softmax", dtype="float32", **ROWS,
         faulty=make_log_softmax(4096, floor_count=True), sound=make_log_softmax(4096),
         fault="The loop count is rounded down, so a wide row's partial last block is left out of the normaliser.",
         source="Liger-Kernel, PR 1139 (a miscounted softmax loop; the rounding is this set's choice)"),
    dict(name="logsumexp_fp32", op="logsumexp", dtype="float32", **ROWS,
         faulty=make_logsumexp(4096, start=torch.finfo(torch.float32).tiny), sound=make_logsumexp(4096),
         fault="The running maximum starts at the smallest positive float, so very negative rows underflow.",
         source="nvFuser (csarofeen/pytorch), PR 1141; NNlib.jl, PR 43"),
    dict(name="log_softmax_8192_bf16", op="log_softmax", dtype="bfloat16", **ROWS, sound=make_log_softmax(8192)),
    dict(name="logsumexp_fp16", op="logsumexp", dtype="float16", **ROWS, sound=make_logsumexp(2048)),
    {"name": "softmax_one_block_fp32", "op": "softmax", "dtype": "float32", "order": 1, "sound": one_block_softmax,
         "limits": {"ndim": 2, "nonempty": True, "max_width": 32768}},
]
# fmt: on
