"""Elementwise activations: loads are widened to float32 and each result is rounded once, on the store."""

import math

import torch
from torch.autograd import Function
from torch.autograd.function import once_differentiable

ROOT_2_OVER_PI, CUBIC = math.sqrt(2 / math.pi), 0.044715


class _Pointwise(Function):
    @staticmethod
    def forward(ctx, x, value, slope):
        ctx.save_for_backward(x)
        ctx.slope = slope
        return value(x.float()).to(x.dtype)

    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        (x,) = ctx.saved_tensors
        return (grad.float() * ctx.slope(x.float())).to(x.dtype), None, None


def _erf_gelu(x):
    return 0.5 * x * (1 + torch.erf(x * math.sqrt(0.5)))


def _erf_gelu_slope(x):
    return 0.5 * (1 + torch.erf(x * math.sqrt(0.5))) + x * torch.exp(-0.5 * x * x) / math.sqrt(2 * math.pi)


def make_gelu(fast_tanh=False, unclamped=False, narrow_backward=False):
    def tanh(u):
        if not fast_tanh:
            return torch.tanh(u)
        e = torch.exp(2 * (u if unclamped else u.clamp(-10, 10)))
        return (e - 1) / (e + 1)

    def value(x):
        return 0.5 * x * (1 + tanh(ROOT_2_OVER_PI * (x + CUBIC * x * x * x)))

    def slope(x):
        square = x * x
        t = tanh(ROOT_2_OVER_PI * (x + CUBIC * square * x))
        return 0.5 * (1 + t) + 0.5 * x * (1 - t * t) * ROOT_2_OVER_PI * (1 + 3 * CUBIC * square)

    def gelu(input, approximate="none"):
        if approximate == "none":
            return _Pointwise.apply(input, _erf_gelu, _erf_gelu_slope)
        math_dtype = input.dtype if narrow_backward else torch.float32
        return _Pointwise.apply(input, value, lambda x: slope(x.to(math_dtype)))

    return gelu


def make_silu(reuse_strides=False):
    class Kernel(Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return (x.float() * torch.sigmoid(x.float())).to(x.dtype)

        @staticmethod
        @once_differentiable
        def backward(ctx, grad):
            (x,) = ctx.saved_tensors
            if not reuse_strides:
                grad = grad.contiguous()
            # A flat pointer walk; reads past the end of the allocation come back as zeros.
            stored = grad.untyped_storage().nbytes() // grad.element_size() - grad.storage_offset()
            flat = grad.as_strided((min(x.numel(), stored),), (1,)).float()
            g = torch.nn.functional.pad(flat, (0, x.numel() - len(flat))).view(x.shape)
            s = torch.sigmoid(x.float())
            return (g * s * (1 + x.float() * (1 - s))).to(x.dtype)

    def silu(input):
        return Kernel.apply(input.contiguous())

    return silu


def make_softplus(test_output=False):
    def softplus(input, beta=1.0, threshold=20.0):
        def value(x):
            z = beta * x
            return torch.where(z > threshold, x, (z.clamp(min=0) + torch.log1p(torch.exp(-z.abs()))) / beta)

        def slope(x):
            linear = beta * (value(x) if test_output else x) > threshold
            return torch.where(linear, 1.0, torch.sigmoid(beta * x))

        return _Pointwise.apply(input, value, slope)

    return softplus


def _mish_gate(x):
    return torch.tanh(torch.where(x > 20, x, torch.log1p(torch.exp(x))))


def _mish_slope(x):
    t = _mish_gate(x)
    return t + x * torch.sigmoid(x) * (1 - t * t)


def mish(input):
    return _Pointwise.apply(input, lambda x: x * _mish_gate(x), _mish_slope)


def elu(input, alpha=1.0):
    return _Pointwise.apply(
        input,
        lambda x: torch.where(x > 0, x, alpha * torch.expm1(x)),
        lambda x: torch.where(x > 0, 1.0, alpha * torch.exp(x)),
    )


def logsigmoid(input):
    return _Pointwise.apply(
        input, lambda x: x.clamp(max=0) - torch.log1p(torch.exp(-x.abs())), lambda x: torch.sigmoid(-x)
    )


class _Tanh(Function):
    @staticmethod
    def forward(ctx, x):
        y = torch.tanh(x)
        ctx.save_for_backward(y)
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        (y,) = ctx.saved_tensors
        return grad * (1 - y * y)


def tanh(input):
    return _Tanh.apply(input)


class _Glu(Function):
    @staticmethod
    def forward(ctx, x, dim):
        ctx.save_for_backward(x)
        ctx.dim = dim
        a, b = x.float().tensor_split(2, dim)
        return (a * torch.sigmoid(b)).to(x.dtype)

    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        (x,) = ctx.saved_tensors
        a, b = x.float().tensor_split(2, ctx.dim)
        da = grad.float() * torch.sigmoid(b)
        return torch.cat([da, da * a * torch.sigmoid(-b)], ctx.dim).to(x.dtype), None


def glu(input, dim=-1):
    if input.shape[dim] % 2:
        raise ValueError("the halved dimension must be even")
    return _Glu.apply(input, dim)


# fmt: off
KERNELS = [
    {"name": "gelu_bf16", "op": "gelu", "dtype": "bfloat16", "limits": {}, "order": 1,
         "faulty": make_gelu(fast_tanh=True, unclamped=True), "sound": make_gelu(fast_tanh=True),
         "fault": "The tanh form takes tanh from an unclamped exponential, so inputs above about 10 give NaN.",
         "source": "PyTorch, issue 186278 and PR 186286"},
    {"name": "gelu_fp16", "op": "gelu", "dtype": "float16", "limits": {}, "order": 1,
         "faulty": make_gelu(narrow_backward=True), "sound": make_gelu(),
         "fault": "The tanh form's backward runs in float16, where powers of outlier activations overflow into NaN.",
         "source": "fairseq, issue 2235"},
    {"name": "silu_bf16", "op": "silu", "dtype": "bfloat16", "limits": {}, "order": 1,
         "faulty": make_silu(reuse_strides=True), "sound": make_silu(),
         "fault": "Backward reads the upstream gradient with the input's strides, wrong after a cat or a transpose.",
         "source": "PyTorch, issue 194719"},
    {"name": "softplus_fp32", "op": "softplus", "dtype": "float32", "limits": {}, "order": 1,
         "faulty": make_softplus(test_output=True), "sound": make_softplus(),
         "fault": "Backward compares the output with the threshold where forward compares the input.",
         "source": "PyTorch, issues 55587 and 61568"},
    {"name": "mish_bf16", "op": "mish", "dtype": "bfloat16", "limits": {}, "order": 1, "sound": mish},
    {"name": "glu_bf16", "op": "glu", "dtype": "bfloat16", "limits": {}, "order": 1, "sound": glu},
    {"name": "elu_fp32", "op": "elu", "dtype": "float32", "limits": {}, "order": 1, "sound": elu},
    {"name": "logsigmoid_fp32", "op": "logsigmoid", "dtype": "float32", "limits": {}, "order": 1, "sound": logsigmoid},
    {"name": "tanh_fp32", "op": "tanh", "dtype": "float32", "limits": {}, "order": 1, "sound": tanh},
]
# fmt: on
