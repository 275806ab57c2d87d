"""Pointwise activation kernels, emulated in torch. Loads widen to float32 and stores narrow again."""

import math

import torch
from torch.autograd.function import once_differentiable

SQRT_2_OVER_PI = math.sqrt(2 / math.pi)
KAPPA = 0.044715


def _pointwise(value, slope):
    """A forward and a backward kernel; the backward one recomputes from the saved input."""

    class Kernel(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, *options):
            ctx.save_for_backward(x)
            ctx.options = options
            return value(x.float(), *options).to(x.dtype)

        @staticmethod
        @once_differentiable
        def backward(ctx, grad):
            (x,) = ctx.saved_tensors
            return (grad.float() * slope(x.float(), *ctx.options)).to(x.dtype), *[None] * len(ctx.options)

    return Kernel.apply


def _cdf(x):
    return 0.5 * torch.erfc(-x * math.sqrt(0.5))


def _erf_gelu_slope(x):
    return _cdf(x) + x * torch.exp(-0.5 * x * x) * (0.5 * SQRT_2_OVER_PI)


def make_gelu(bug):
    def fast_tanh(u):
        e = torch.exp(2 * (u if bug else u.clamp(-10.0, 10.0)))
        return (e - 1) / (e + 1)

    def value(x, approximate):
        if approximate == "none":
            return x * _cdf(x)
        return 0.5 * x * (1 + fast_tanh(SQRT_2_OVER_PI * (x + KAPPA * x * x * x)))

    def slope(x, approximate):
        if approximate == "none":
            return _erf_gelu_slope(x)
        t = fast_tanh(SQRT_2_OVER_PI * (x + KAPPA * x * x * x))
        return 0.5 * (1 + t) + 0.5 * x * (1 - t * t) * SQRT_2_OVER_PI * (1 + 3 * KAPPA * x * x)

    kernel = _pointwise(value, slope)

    def gelu(input, approximate="none"):
        return kernel(input, approximate)

    return gelu


def _elu(x, alpha):
    return torch.where(x > 0, x, alpha * torch.expm1(x))


def make_elu_half(bug):
    class Kernel(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, alpha):
            y = _elu(x.float(), alpha).to(x.dtype)
            ctx.save_for_backward(y if bug else x)
            ctx.alpha = alpha
            return y

        @staticmethod
        @once_differentiable
        def backward(ctx, grad):
            saved = ctx.saved_tensors[0].float()
            negative = saved + ctx.alpha if bug else ctx.alpha * saved.exp()
            return (grad.float() * torch.where(saved > 0, 1.0, negative)).to(grad.dtype), None

    def elu(input, alpha=1.0):
        return Kernel.apply(input, alpha)

    return elu


def make_elu_twice(bug):
    def slope(x, alpha):
        return torch.where(x > 0, 1.0, alpha * x.exp())

    class Backward(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, gy, alpha):
            gx = gy * slope(x, alpha)
            ctx.save_for_backward(x, gy, gx)
            ctx.alpha = alpha
            return gx

        @staticmethod
        @once_differentiable
        def backward(ctx, ggx):
            x, gy, gx = ctx.saved_tensors
            ggy = ggx * gx / gy if bug else ggx * slope(x, ctx.alpha)
            return torch.where(x > 0, 0.0, ggx * gx), ggy, None

    class Kernel(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, alpha):
            ctx.save_for_backward(x)
            ctx.alpha = alpha
            return _elu(x, alpha)

        @staticmethod
        def backward(ctx, grad):
            return Backward.apply(ctx.saved_tensors[0], grad, ctx.alpha), None

    def elu(input, alpha=1.0):
        return Kernel.apply(input, alpha)

    return elu


def make_softplus(bug):
    def value(x, beta):
        y = torch.log1p(torch.exp(beta * x)) / beta
        return y if bug else torch.where(beta * x > 20, x, y)

    def slope(x, beta):
        e = torch.exp(beta * x)
        return e / (1 + e) if bug else torch.where(beta * x > 20, 1.0, e / (1 + e))

    kernel = _pointwise(value, slope)

    def softplus(input, beta=1.0):
        return kernel(input, beta)

    return softplus


def _softplus(x):
    return x.clamp(min=0) + torch.log1p(torch.exp(-x.abs()))


def _silu_slope(x):
    s = torch.sigmoid(x)
    return s * (1 + x * (1 - s))


def _mish_slope(x):
    t = torch.tanh(_softplus(x))
    return t + x * torch.sigmoid(x) * (1 - t * t)


def _tanh_slope(x):
    e = torch.exp(-2 * x.abs())
    return 4 * e / (1 + e).square()


def _rational_gate(x):
    """tanh(softplus(x)) and one minus it, from a single exponential."""
    e = torch.exp(x.clamp(max=20.0))
    n = e * (e + 2)
    return n / (n + 2), 2 / (n + 2)


def _rational_mish_slope(x):
    t, rest = _rational_gate(x)
    return torch.where(x > 20, 1.0, t + x * torch.sigmoid(x) * rest * (1 + t))


_RATIONAL_MISH = _pointwise(lambda x: x * _rational_gate(x)[0], _rational_mish_slope)
_SILU = _pointwise(lambda x: x * torch.sigmoid(x), _silu_slope)
_MISH = _pointwise(lambda x: x * torch.tanh(_softplus(x)), _mish_slope)
_TANH = _pointwise(torch.tanh, _tanh_slope)
_LOGSIGMOID = _pointwise(lambda x: -_softplus(-x), lambda x: torch.sigmoid(-x))
_GELU = _pointwise(lambda x: 0.5 * x * (1 + torch.erf(x * math.sqrt(0.5))), _erf_gelu_slope)


def silu(input):
    return _SILU(input)


def mish(input):
    return _MISH(input)


def rational_mish(input):
    return _RATIONAL_MISH(input)


def tanh(input):
    return _TANH(input)


def logsigmoid(input):
    return _LOGSIGMOID(input)


def erf_gelu(input):
    return _GELU(input)


class _Sigmoid(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        e = torch.exp(-x.abs())
        y = torch.where(x >= 0, 1.0, e) / (1 + e)
        ctx.save_for_backward(y)
        return y

    @staticmethod
    def backward(ctx, grad):
        (y,) = ctx.saved_tensors
        return grad * y * (1 - y)


def sigmoid(input):
    return _Sigmoid.apply(input)


class _Glu(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, dim):
        a, b = x.float().chunk(2, dim)
        ctx.save_for_backward(x)
        ctx.dim = dim
        return (a * torch.sigmoid(b)).to(x.dtype)

    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        (x,) = ctx.saved_tensors
        a, b = x.float().chunk(2, ctx.dim)
        da = grad.float() * torch.sigmoid(b)
        return torch.cat([da, da * a * torch.sigmoid(-b)], ctx.dim).to(x.dtype), None


def glu(input, dim=-1):
    if input.shape[dim] % 2:
        raise ValueError("the halved dimension must be even")
    return _Glu.apply(input, dim)


KERNELS = [
    {
        "name": "gelu_fast",
        "op": "gelu",
        "dtype": "bfloat16",
        "faulty": make_gelu(True),
        "sound": make_gelu(False),
        "limits": {},
        "order": 1,
        "fault": "The fast tanh overflows to NaN for inputs above about 10.",
        "source": "pytorch/pytorch, PR 186286",
    },
    {
        "name": "elu_half",
        "op": "elu",
        "dtype": "bfloat16",
        "faulty": make_elu_half(True),
        "sound": make_elu_half(False),
        "limits": {},
        "order": 1,
        "fault": "The slope is rebuilt from the rounded output, so it is coarse and then zero for negative inputs.",
        "source": "tensorflow/tensorflow, PR 124902 (adapted to bfloat16)",
    },
    {
        "name": "elu_twice",
        "op": "elu",
        "dtype": "float32",
        "faulty": make_elu_twice(True),
        "sound": make_elu_twice(False),
        "limits": {},
        "order": 2,
        "fault": "The double backward divides by the upstream gradient and gives NaN where that is zero.",
        "source": "chainer/chainer, issue 4264",
    },
    {
        "name": "softplus_beta",
        "op": "softplus",
        "dtype": "float32",
        "faulty": make_softplus(True),
        "sound": make_softplus(False),
        "limits": {},
        "order": 1,
        "fault": "There is no linear branch, so beta * x above 88 gives inf and a NaN gradient.",
        "source": "tracel-ai/burn, PR 5374",
    },
    {"name": "silu_recompute", "op": "silu", "dtype": "bfloat16", "sound": silu, "limits": {}, "order": 1},
    {"name": "mish_half", "op": "mish", "dtype": "float16", "sound": mish, "limits": {}, "order": 1},
    {"name": "tanh_half", "op": "tanh", "dtype": "bfloat16", "sound": tanh, "limits": {}, "order": 1},
    {
        "name": "glu_fused",
        "op": "glu",
        "dtype": "bfloat16",
        "sound": glu,
        "limits": {"multiple": 2, "nonempty": True},
        "order": 1,
    },
    {"name": "logsigmoid_fused", "op": "logsigmoid", "dtype": "float32", "sound": logsigmoid, "limits": {}, "order": 1},
    {"name": "mish_rational", "op": "mish", "dtype": "float32", "sound": rational_mish, "limits": {}, "order": 1},
    {"name": "gelu_erf", "op": "gelu", "dtype": "float32", "sound": erf_gelu, "limits": {}, "order": 1},
    {"name": "sigmoid_twice", "op": "sigmoid", "dtype": "float32", "sound": sigmoid, "limits": {}, "order": 2},
]
