"""Pointwise and gated activations."""

import math

import torch
from torch.autograd.function import once_differentiable


def make_gelu(faulty):
    linear = 2 * math.sqrt(2 / math.pi)
    cubic = linear * 0.044715

    def gate(x, approximate):
        """The factor that multiplies x, and its derivative."""
        x = x.clamp(-30, 30)
        if approximate == "none":
            return 0.5 * torch.erfc(-x * math.sqrt(0.5)), torch.exp(-0.5 * x * x) / math.sqrt(2 * math.pi)
        exponent = x * (linear + cubic * x * x)
        e = torch.exp(exponent if faulty else exponent.clamp(max=80))
        cdf = e / (e + 1)
        return cdf, cdf / (e + 1) * (linear + 3 * cubic * x * x)

    class Gelu(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, approximate):
            ctx.save_for_backward(x)
            ctx.approximate = approximate
            return (x.float() * gate(x.float(), approximate)[0]).to(x.dtype)

        @staticmethod
        @once_differentiable
        def backward(ctx, g):
            (x,) = ctx.saved_tensors
            cdf, density = gate(x.float(), ctx.approximate)
            return (g.float() * (cdf + x.float().clamp(-30, 30) * density)).to(x.dtype), None

    def gelu(input, approximate="none"):
        return Gelu.apply(input, approximate)

    return gelu


def make_hardsigmoid(faulty):
    class Hardsigmoid(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            y = ((x.float() + 3).clamp(0, 6) / 6).to(x.dtype)
            ctx.save_for_backward(y if faulty else x)
            return y

        @staticmethod
        @once_differentiable
        def backward(ctx, g):
            (saved,) = ctx.saved_tensors
            return torch.where(saved.abs() < 3, g.float() / 6, 0).to(g.dtype)

    def hardsigmoid(input):
        return Hardsigmoid.apply(input)

    return hardsigmoid


def make_sigmoid(faulty):
    def logistic(x):
        return (1 + torch.exp(-x.float())).reciprocal().to(x.dtype)

    class Sigmoid(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return logistic(x)

        @staticmethod
        @once_differentiable
        def backward(ctx, g):
            (x,) = ctx.saved_tensors
            e = torch.exp(-x.float().abs())
            return (g.float() * e / (1 + e).square()).to(x.dtype)

    def sigmoid(input):
        return logistic(input) if faulty else Sigmoid.apply(input)

    return sigmoid


def make_swiglu(faulty):
    class SwiGlu(torch.autograd.Function):
        @staticmethod
        def forward(ctx, gate, up):
            ctx.save_for_backward(gate, up)
            a = gate.float()
            return (a * torch.sigmoid(a) * up.float()).to(gate.dtype)

        @staticmethod
        @once_differentiable
        def backward(ctx, g):
            gate, up = ctx.saved_tensors
            width = g.shape[-1] if g.ndim else 1
            a, b, h = (t.float().expand(g.shape).reshape(-1, width) for t in (gate, up, g))
            s = torch.sigmoid(a)
            da, db = torch.zeros_like(h), torch.zeros_like(h)
            row = torch.arange(len(h))
            destination = torch.zeros_like(row) if faulty else row
            da[destination] = h * b * (s * (1 + a * torch.sigmoid(-a)))
            db[destination] = h * (a * s)
            return (
                da.reshape(g.shape).sum_to_size(gate.shape).to(gate.dtype),
                db.reshape(g.shape).sum_to_size(up.shape).to(up.dtype),
            )

    def swiglu(gate, up):
        return SwiGlu.apply(gate, up)

    return swiglu


def make_elu(faulty):
    class Elu(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, alpha):
            y = torch.where(x > 0, x, alpha * torch.expm1(x))
            ctx.save_for_backward(x, (y if faulty else x) > 0)
            ctx.alpha = alpha
            return y

        @staticmethod
        def backward(ctx, g):
            x, linear = ctx.saved_tensors
            return g * torch.where(linear, 1, ctx.alpha * torch.exp(x.masked_fill(x >= 0, 0))), None

    def elu(input, alpha=1.0):
        return Elu.apply(input, alpha)

    return elu


def make_silu(faulty):
    class Silu(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            s = torch.sigmoid(x)
            if faulty:
                ctx.gates = s, torch.sigmoid(-x)
            return x * s

        @staticmethod
        def backward(ctx, g):
            (x,) = ctx.saved_tensors
            s, rest = ctx.gates if faulty else (torch.sigmoid(x), torch.sigmoid(-x))
            # The product s * rest is even; its negative side keeps its digits when it is differentiated.
            low = torch.where(x < 0, s, rest)
            return g * (s + x * (low * (1 - low)))

    def silu(input):
        return Silu.apply(input)

    return silu


def make_mish(faulty):
    class Mish(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            e = torch.exp(x.clamp(max=20))
            n = e * (e + 2)
            return x * (n / (n + 2))

        @staticmethod
        @once_differentiable
        def backward(ctx, g):
            (x,) = ctx.saved_tensors
            t = x.clamp(-200, 20)
            e = torch.exp(t)
            numerator = 4 * (t + 1) + e * (4 * t + 6) + 4 * e * e
            if not faulty:
                numerator = numerator + e * e * e
            denominator = e * (e + 2) + 2
            return g * torch.where(x >= 20, 1, (e / denominator) * (numerator / denominator))

    def mish(input):
        return Mish.apply(input)

    return mish


class _Glu(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, dim):
        ctx.save_for_backward(x)
        ctx.dim = dim
        value, gate = x.float().tensor_split(2, dim)
        return (value * gate.sigmoid()).to(x.dtype)

    @staticmethod
    @once_differentiable
    def backward(ctx, g):
        (x,) = ctx.saved_tensors
        value, gate = x.float().tensor_split(2, ctx.dim)
        through = g.float() * gate.sigmoid()
        return torch.cat([through, through * (-gate).sigmoid() * value], ctx.dim).to(x.dtype), None


def glu(input, dim=-1):
    if input.shape[dim] % 2:
        raise ValueError("the gated dimension must be even")
    return _Glu.apply(input, dim)


class _Hardswish(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        wide = x.float()
        return (wide * ((wide + 3).clamp(0, 6) / 6)).to(x.dtype)

    @staticmethod
    @once_differentiable
    def backward(ctx, g):
        (x,) = ctx.saved_tensors
        slope = ((2 * x.float() + 3) / 6).masked_fill(x <= -3, 0).masked_fill(x >= 3, 1)
        return (g.float() * slope).to(x.dtype)


def hardswish(input):
    return _Hardswish.apply(input)


class _Logit(torch.autograd.Function):
    """Works on the distance to the nearer end of the interval, which is exact."""

    @staticmethod
    def forward(ctx, x, eps):
        ctx.save_for_backward(x)
        ctx.eps = eps
        near = torch.minimum(x, 1 - x)
        if eps is not None:
            near = near.clamp(min=eps)
        size = torch.where(near < 0.25, torch.log1p(-near) - near.log(), torch.log1p((1 - 2 * near) / near))
        return torch.where(x < 0.5, -size, size)

    @staticmethod
    @once_differentiable
    def backward(ctx, g):
        (x,) = ctx.saved_tensors
        near = torch.minimum(x, 1 - x)
        grad = g / (x * (1 - x))
        if ctx.eps is None:
            return grad.masked_fill(near < 0, math.nan), None
        return grad.masked_fill(near.double() < ctx.eps, 0), None


def logit(input, eps=None):
    return _Logit.apply(input, eps)


class _Tanhshrink(torch.autograd.Function):
    """Lambert's continued fraction avoids the subtraction near zero."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        square = x.clamp(-2, 2).square()
        tail = torch.zeros_like(x)
        for odd in range(19, 1, -2):
            tail = square / (odd + tail)
        return torch.where(x.abs() < 2, x * (tail / (1 + tail)), x - x.tanh())

    @staticmethod
    def backward(ctx, g):
        (x,) = ctx.saved_tensors
        return g * x.tanh().square()


def tanhshrink(input):
    return _Tanhshrink.apply(input)


def selu(input):
    scale, alpha = 1.0507009873554805, 1.6732632423543772
    low = input.masked_fill(input > 0, 0)
    # Far out, exp carries the derivative that expm1 + 1 would round away.
    curve = torch.where(low < -1, low.exp() - 1, low.expm1())
    return torch.where(input > 0, scale * input, (scale * alpha) * curve)


KERNELS = [
    {
        "name": "gelu_exp_form",
        "op": "gelu",
        "dtype": "bfloat16",
        "faulty": make_gelu(True),
        "sound": make_gelu(False),
        "limits": {},
        "order": 1,
        "fault": "The tanh form is evaluated as a ratio of exponentials, which is inf / inf for inputs above about 10.",
        "source": "pytorch/pytorch, PR 186286",
    },
    {
        "name": "hardsigmoid_fused",
        "op": "hardsigmoid",
        "dtype": "bfloat16",
        "faulty": make_hardsigmoid(True),
        "sound": make_hardsigmoid(False),
        "limits": {},
        "order": 1,
        "fault": "The backward range test never fails, so saturated inputs keep the slope of 1/6.",
        "source": "pytorch/pytorch, issue 51408",
    },
    {
        "name": "sigmoid_reciprocal",
        "op": "sigmoid",
        "dtype": "float16",
        "faulty": make_sigmoid(True),
        "sound": make_sigmoid(False),
        "limits": {},
        "order": 1,
        "fault": "Differentiating through exp gives 0 * inf, a NaN gradient, for very negative inputs.",
        "source": "tinygrad/tinygrad, PR 1113",
    },
    {
        "name": "swiglu_rowwise",
        "op": "swiglu",
        "dtype": "bfloat16",
        "faulty": make_swiglu(True),
        "sound": make_swiglu(False),
        "limits": {"nonempty": True},
        "order": 1,
        "fault": "The backward pass stores every row's gradient in the first row.",
        "source": "ByteDance-Seed/Triton-distributed, PR 185",
    },
    {
        "name": "elu_masked",
        "op": "elu",
        "dtype": "float32",
        "faulty": make_elu(True),
        "sound": make_elu(False),
        "limits": {},
        "order": 2,
        "fault": "The backward branch is chosen from the sign of the output, which is wrong for a negative alpha.",
        "source": "pytorch/pytorch, PR 49272",
    },
    {
        "name": "silu_fused",
        "op": "silu",
        "dtype": "float32",
        "faulty": make_silu(True),
        "sound": make_silu(False),
        "limits": {},
        "order": 2,
        "fault": "The sigmoid cached in the forward pass is a constant to autograd, so the second derivative lacks "
        "terms.",
        "source": "pytorch/pytorch, issue 58509",
    },
    {
        "name": "mish_rational",
        "op": "mish",
        "dtype": "float32",
        "faulty": make_mish(True),
        "sound": make_mish(False),
        "limits": {},
        "order": 1,
        "fault": "The numerator of the derivative lacks its exp(3x) term.",
        "source": "explosion/thinc, PR 578",
    },
    {
        "name": "glu_fused",
        "op": "glu",
        "dtype": "bfloat16",
        "sound": glu,
        "limits": {},
        "order": 1,
    },
    {
        "name": "hardswish_fused",
        "op": "hardswish",
        "dtype": "float16",
        "sound": hardswish,
        "limits": {},
        "order": 1,
    },
    {
        "name": "logit_nearer_end",
        "op": "logit",
        "dtype": "float32",
        "sound": logit,
        "limits": {},
        "order": 1,
    },
    {
        "name": "tanhshrink_fraction",
        "op": "tanhshrink",
        "dtype": "float32",
        "sound": tanhshrink,
        "limits": {},
        "order": 2,
    },
    {
        "name": "selu_composite",
        "op": "selu",
        "dtype": "float32",
        "sound": selu,
        "limits": {},
        "order": 1,
    },
]
