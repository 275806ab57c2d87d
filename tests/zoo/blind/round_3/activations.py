"""Pointwise and gated activations."""

import math

import torch
from torch.autograd.function import once_differentiable

GELU_SCALE = 2 * math.sqrt(2 / math.pi)
GELU_CUBIC = 0.044715
SELU_SCALE = 1.0507009873554805
SELU_ALPHA = 1.6732632423543772
TANH_SERIES = (1 / 3, -2 / 15, 17 / 315, -62 / 2835, 1382 / 155925, -21844 / 6081075, 929569 / 638512875)


class _Pointwise(torch.autograd.Function):
    """Loads to float32, applies a function or its derivative, and rounds once on the store."""

    @staticmethod
    def forward(ctx, input, value, slope):
        ctx.save_for_backward(input)
        ctx.slope = slope
        return value(input.float()).to(input.dtype)

    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        (input,) = ctx.saved_tensors
        return (grad.float() * ctx.slope(input.float())).to(input.dtype), None, None


def _normal_cdf(x):
    return 0.5 * torch.erfc(x * -math.sqrt(0.5))


def _normal_pdf(x):
    return (-0.5 * x * x).exp() / math.sqrt(2 * math.pi)


def make_fast_gelu(faulty):
    def parts(x):
        if not faulty:
            x = x.clamp(-12.0, 9.0)
        return x, (GELU_SCALE * x * (1 + GELU_CUBIC * x * x)).exp()

    def value(x):
        e = parts(x)[1]
        return x * (e / (e + 1))

    def slope(x):
        x, e = parts(x)
        return e / (e + 1) * (1 + x * GELU_SCALE * (1 + 3 * GELU_CUBIC * x * x) / (e + 1))

    def gelu(input, approximate="none"):
        if approximate == "tanh":
            return _Pointwise.apply(input, value, slope)
        return _Pointwise.apply(input, lambda x: x * _normal_cdf(x), lambda x: _normal_cdf(x) + x * _normal_pdf(x))

    return gelu


def make_composite_gelu(faulty):
    def gelu(input, approximate="none"):
        if approximate == "none":
            x = input.float()
            return (x * _normal_cdf(x)).to(input.dtype)
        x = input if faulty else input.float()
        return (x * torch.sigmoid(GELU_SCALE * (x + GELU_CUBIC * x.pow(3)))).to(input.dtype)

    return gelu


def make_hardsigmoid(faulty):
    def value(x):
        return (x + 3).clamp(0, 6) / 6

    def slope(x):
        tested = value(x) if faulty else x
        return torch.where((tested > -3) & (tested < 3), 1 / 6, 0.0)

    def hardsigmoid(input):
        return _Pointwise.apply(input, value, slope)

    return hardsigmoid


def make_mish(faulty):
    def value(x):
        e = x.clamp(max=20.0).exp()
        n = e * (e + 2)
        return x * (n / (n + 2))

    def slope(x):
        z = x.clamp(-120.0, 20.0)
        e = z.exp()
        omega = 4 * (z + 1) + e * (4 * z + 6) + 4 * e * e
        if not faulty:
            omega = omega + e * e * e
        delta = e * (e + 2) + 2
        return torch.where(x >= 20, 1.0, e * omega / (delta * delta))

    def mish(input):
        return _Pointwise.apply(input, value, slope)

    return mish


def make_sigmoid(faulty):
    def value(x):
        e = (-x.abs()).exp()
        return torch.where(x >= 0, 1.0, e) / (1 + e)

    def slope(x):
        e = (-x if faulty else -x.abs()).exp()
        return e / (1 + e).square()

    def sigmoid(input):
        return _Pointwise.apply(input, value, slope)

    return sigmoid


def make_logit(faulty):
    def logit(input, eps=None):
        def odds(x):
            if eps is None:
                return x, 1 - x
            if faulty:
                p = x.to(input.dtype).clamp(eps, 1 - eps).float()
                return p, 1 - p
            return x.clamp(eps, 1 - eps), (1 - x).clamp(eps, 1 - eps)

        def value(x):
            p, q = odds(x)
            return (p / q).log()

        def slope(x):
            low, outside = (0.0, math.nan) if eps is None else (eps, 0.0)
            return torch.where((x < low) | (1 - x < low), outside, 1 / (x * (1 - x)))

        return _Pointwise.apply(input, value, slope)

    return logit


def make_swiglu(faulty):
    class SwiGlu(torch.autograd.Function):
        """One program for each row, with row offsets into the inputs and the outputs."""

        @staticmethod
        def forward(ctx, gate, up):
            ctx.save_for_backward(gate, up)
            return gate * torch.sigmoid(gate) * up

        @staticmethod
        @once_differentiable
        def backward(ctx, grad):
            gate, up = ctx.saved_tensors
            s = torch.sigmoid(gate)
            results = grad * up * (s * (1 + gate * torch.sigmoid(-gate))), grad * (gate * s)
            programs = torch.arange(gate.shape[0])
            offsets = torch.zeros_like(programs) if faulty else programs
            return tuple(torch.zeros_like(rows).index_copy_(0, offsets, rows) for rows in results)

    def swiglu(gate, up):
        g, u = torch.broadcast_tensors(gate.float(), up.float())
        width = g.shape[-1] if g.dim() else 1
        return SwiGlu.apply(g.reshape(-1, width), u.reshape(-1, width)).reshape(g.shape).to(gate.dtype)

    return swiglu


class _Silu(torch.autograd.Function):
    @staticmethod
    def forward(ctx, input):
        ctx.save_for_backward(input)
        x = input.float()
        return (x * torch.sigmoid(x)).to(input.dtype)

    @staticmethod
    def backward(ctx, grad):
        return _SiluBackward.apply(ctx.saved_tensors[0], grad)


class _SiluBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, input, grad):
        ctx.save_for_backward(input, grad)
        x = input.float()
        return (grad.float() * (torch.sigmoid(x) * (1 + x * torch.sigmoid(-x)))).to(input.dtype)

    @staticmethod
    @once_differentiable
    def backward(ctx, outer):
        input, grad = ctx.saved_tensors
        x, outer = input.float(), outer.float()
        s, c = torch.sigmoid(x), torch.sigmoid(-x)
        d_input = s * c * (2 + x * (c - s)) * grad.float() * outer
        return d_input.to(input.dtype), (s * (1 + x * c) * outer).to(grad.dtype)


def silu(input):
    return _Silu.apply(input)


class _Glu(torch.autograd.Function):
    @staticmethod
    def forward(ctx, input, dim):
        ctx.save_for_backward(input)
        ctx.dim = dim
        a, b = input.float().tensor_split(2, dim)
        return (a * torch.sigmoid(b)).to(input.dtype)

    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        (input,) = ctx.saved_tensors
        a, b = input.float().tensor_split(2, ctx.dim)
        d_a = grad.float() * torch.sigmoid(b)
        return torch.cat([d_a, d_a * torch.sigmoid(-b) * a], ctx.dim).to(input.dtype), None


def glu(input, dim=-1):
    if input.shape[dim] % 2:
        raise ValueError("the halved dimension must have an even size")
    return _Glu.apply(input, dim)


def selu(input):
    return _Pointwise.apply(
        input,
        lambda x: torch.where(x > 0, SELU_SCALE * x, SELU_SCALE * SELU_ALPHA * x.expm1()),
        lambda x: torch.where(x > 0, SELU_SCALE, SELU_SCALE * SELU_ALPHA * x.exp()),
    )


def tanhshrink(input):
    def value(x):
        square, series = x * x, torch.zeros_like(x)
        for coefficient in reversed(TANH_SERIES):
            series = series * square + coefficient
        return torch.where(x.abs() < 0.5, series * square * x, x - x.tanh())

    return _Pointwise.apply(input, value, lambda x: x.tanh().square())


def hardswish(input):
    return _Pointwise.apply(
        input,
        lambda x: x * ((x + 3).clamp(0, 6) / 6),
        lambda x: torch.where(x <= -3, 0.0, torch.where(x >= 3, 1.0, (2 * x + 3) / 6)),
    )


def softsign(input):
    return _Pointwise.apply(input, lambda x: x / (1 + x.abs()), lambda x: (1 + x.abs()).reciprocal().square())


class _LeakyRelu(torch.autograd.Function):
    """Keeps only the signs for the backward pass, which is the same linear map as the forward pass."""

    @staticmethod
    def forward(ctx, values, positive, negative_slope):
        ctx.save_for_backward(positive)
        ctx.negative_slope = negative_slope
        return torch.where(positive, values, (values.float() * negative_slope).to(values.dtype))

    @staticmethod
    def backward(ctx, grad):
        return _LeakyRelu.apply(grad, ctx.saved_tensors[0], ctx.negative_slope), None, None


def leaky_relu(input, negative_slope=0.01):
    return _LeakyRelu.apply(input, input > 0, negative_slope)


def tanh(input):
    """Both the value and the derivative come from one decaying exponential, so neither overflows."""

    def value(x):
        m = (-2 * x.abs()).expm1()
        return torch.copysign(m / (m + 2), x)

    def slope(x):
        e = (-2 * x.abs()).exp()
        return 4 * e / (1 + e).square()

    return _Pointwise.apply(input, value, slope)


KERNELS = [
    {
        "name": "gelu_fast",
        "op": "gelu",
        "dtype": "bfloat16",
        "faulty": make_fast_gelu(True),
        "sound": make_fast_gelu(False),
        "limits": {},
        "order": 1,
        "fault": "The tanh form is built on an unclamped exponential, which gives inf / inf above about 10.",
        "source": "pytorch/pytorch, PR 186286",
    },
    {
        "name": "gelu_composite",
        "op": "gelu",
        "dtype": "float16",
        "faulty": make_composite_gelu(True),
        "sound": make_composite_gelu(False),
        "limits": {},
        "order": 1,
        "fault": "The cubic of the tanh form is evaluated in float16, so large inputs get NaN gradients.",
        "source": "facebookresearch/fairseq, issue 2235",
    },
    {
        "name": "hardsigmoid_window",
        "op": "hardsigmoid",
        "dtype": "float32",
        "faulty": make_hardsigmoid(True),
        "sound": make_hardsigmoid(False),
        "limits": {},
        "order": 1,
        "fault": "The gradient is 1/6 in the flat regions too.",
        "source": "pytorch/pytorch, issue 51408",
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
        "name": "sigmoid_exponential",
        "op": "sigmoid",
        "dtype": "float32",
        "faulty": make_sigmoid(True),
        "sound": make_sigmoid(False),
        "limits": {},
        "order": 1,
        "fault": "The derivative is exp(-x) over a square, which is inf / inf below about -88.",
        "source": "jeshraghian/snntorch, PR 433",
    },
    {
        "name": "logit_clamped",
        "op": "logit",
        "dtype": "bfloat16",
        "faulty": make_logit(True),
        "sound": make_logit(False),
        "limits": {},
        "order": 1,
        "fault": "The bound 1 - eps rounds to 1 in bfloat16, so a saturated probability passes the clamp.",
        "source": "fastino-ai/GLiNER2, PR 155 (the same clamp before another logarithm)",
    },
    {
        "name": "swiglu_rows",
        "op": "swiglu",
        "dtype": "bfloat16",
        "faulty": make_swiglu(True),
        "sound": make_swiglu(False),
        "limits": {"nonempty": True},
        "order": 1,
        "fault": "The backward pass never offsets its outputs, so every row's gradient is stored into row 0.",
        "source": "ByteDance-Seed/Triton-distributed, issue 180",
    },
    {
        "name": "silu_twice",
        "op": "silu",
        "dtype": "bfloat16",
        "sound": silu,
        "limits": {},
        "order": 2,
    },
    {
        "name": "glu_fused",
        "op": "glu",
        "dtype": "float16",
        "sound": glu,
        "limits": {},
        "order": 1,
    },
    {
        "name": "selu_fused",
        "op": "selu",
        "dtype": "float32",
        "sound": selu,
        "limits": {},
        "order": 1,
    },
    {
        "name": "tanhshrink_series",
        "op": "tanhshrink",
        "dtype": "float32",
        "sound": tanhshrink,
        "limits": {},
        "order": 1,
    },
    {
        "name": "hardswish_fused",
        "op": "hardswish",
        "dtype": "bfloat16",
        "sound": hardswish,
        "limits": {},
        "order": 1,
    },
    {
        "name": "softsign_fused",
        "op": "softsign",
        "dtype": "float16",
        "sound": softsign,
        "limits": {},
        "order": 1,
    },
    {
        "name": "leaky_relu_signs",
        "op": "leaky_relu",
        "dtype": "bfloat16",
        "sound": leaky_relu,
        "limits": {},
        "order": 2,
    },
    {
        "name": "tanh_decaying",
        "op": "tanh",
        "dtype": "float32",
        "sound": tanh,
        "limits": {},
        "order": 1,
    },
]
