"""Activations. Each factory builds a faulty kernel or, when mended is true, its twin."""

import math

import torch
from torch.autograd.function import once_differentiable


def online_softmax(mended):
    class Softmax(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            wide = x.float()
            peak = torch.full((*x.shape[:-1], 1), -math.inf, dtype=torch.float32)
            total = torch.zeros_like(peak)
            for tile in wide.split(1024, -1):
                higher = torch.maximum(peak, tile.amax(-1, keepdim=True))
                merged = total * (peak - higher).exp() + (tile - higher).exp().sum(-1, keepdim=True)
                total = torch.where(higher == -math.inf, total, merged) if mended else merged
                peak = higher
            ctx.save_for_backward(x, peak, total)
            return ((wide - peak).exp() / total).to(x.dtype)

        @staticmethod
        @once_differentiable
        def backward(ctx, dy):
            x, peak, total = ctx.saved_tensors
            probs, dy = (x.float() - peak).exp() / total, dy.float()
            return (probs * (dy - (probs * dy).sum(-1, keepdim=True))).to(x.dtype)

    def kernel(input):
        return Softmax.apply(input)

    return kernel


def flat_log_softmax(mended):
    class LogSoftmax(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, dim):
            if mended:
                x = x.contiguous()
            # The buffer is addressed as a packed block of outer, class and inner indices.
            dim %= x.ndim
            outer, classes, inner = math.prod(x.shape[:dim]), x.shape[dim], math.prod(x.shape[dim + 1 :])
            block = x.as_strided((outer, classes, inner), (classes * inner, inner, 1)).float()
            block = block - block.amax(1, keepdim=True)
            logp = block - block.exp().sum(1, keepdim=True).log()
            ctx.save_for_backward(logp)
            return logp.reshape(x.shape).to(x.dtype)

        @staticmethod
        @once_differentiable
        def backward(ctx, dy):
            (logp,) = ctx.saved_tensors
            block = dy.float().reshape(logp.shape)
            return (block - logp.exp() * block.sum(1, keepdim=True)).reshape(dy.shape).to(dy.dtype), None

    def kernel(input, dim=-1):
        return LogSoftmax.apply(torch.atleast_1d(input), dim).reshape(input.shape)

    return kernel


def shifted_softmax(mended):
    def kernel(input, dim=-1):
        seed = -math.inf if mended else 0.0
        peak = input.detach().amax(dim, keepdim=True).clamp(min=seed)
        weights = (input - peak).exp()
        return weights / weights.sum(dim, keepdim=True)

    return kernel


def erf_gelu(mended):
    def kernel(input):
        x = input.float() if mended else input
        cdf = 0.5 * (1 + torch.erf(x * math.sqrt(0.5)))
        return (x * cdf).to(input.dtype)

    return kernel


def exp_form_geglu(mended):
    root, cubic = math.sqrt(2 / math.pi), 0.044715

    def cdf_and_slope(x, approximate):
        if approximate == "none":
            return 0.5 * torch.erfc(-x * math.sqrt(0.5)), (-0.5 * x * x).exp() / math.sqrt(2 * math.pi)
        twice = 2 * root * (x + cubic * x * x * x)
        if mended:
            twice = twice.clamp(-30.0, 30.0)
        grown = twice.exp()
        tanh = (grown - 1) / (grown + 1)
        return 0.5 * (1 + tanh), 0.5 * (1 - tanh * tanh) * root * (1 + 3 * cubic * x * x)

    class Geglu(torch.autograd.Function):
        @staticmethod
        def forward(ctx, gate, up, approximate):
            ctx.save_for_backward(gate, up)
            ctx.approximate = approximate
            x = gate.float()
            return (x * cdf_and_slope(x, approximate)[0] * up.float()).to(gate.dtype)

        @staticmethod
        @once_differentiable
        def backward(ctx, dy):
            x, up = (t.float() for t in ctx.saved_tensors)
            cdf, slope = cdf_and_slope(x, ctx.approximate)
            wide = dy.float()
            return (wide * up * (cdf + x * slope)).to(dy.dtype), (wide * x * cdf).to(dy.dtype), None

    def kernel(gate, up, approximate="none"):
        return Geglu.apply(gate, up, approximate)

    return kernel


def two_ramp_relu6(mended):
    def kernel(input):
        ramp = torch.relu(input)
        return torch.where(input >= 6, 6.0, ramp) if mended else ramp - torch.relu(input - 6)

    return kernel


def fused_logaddexp(mended):
    def share(mine, other):
        return torch.sigmoid(mine - other) if mended else 1 / (1 + (other - mine).exp())

    class LogAddExp(torch.autograd.Function):
        @staticmethod
        def forward(ctx, a, b):
            ctx.save_for_backward(a, b)
            gap = torch.where(a == b, 0.0, (a - b).abs())
            return torch.maximum(a, b) + torch.log1p((-gap).exp())

        @staticmethod
        def backward(ctx, dy):
            a, b = ctx.saved_tensors
            return dy * share(a, b), dy * share(b, a)

    def kernel(input, other):
        return LogAddExp.apply(*torch.broadcast_tensors(input, other))

    return kernel


def cached_gate_silu(mended):
    class Silu(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            gate = torch.sigmoid(x)
            ctx.save_for_backward(x, gate)
            return x * gate

        @staticmethod
        def backward(ctx, dy):
            x, gate = ctx.saved_tensors
            if mended and torch.is_grad_enabled():
                gate = torch.sigmoid(x)
            return dy * (gate + x * (gate * (1 - gate)))

    def kernel(input):
        return Silu.apply(input)

    return kernel


def output_gated_elu(mended):
    class Elu(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, alpha):
            y = torch.where(x > 0, x, alpha * torch.expm1(x))
            ctx.save_for_backward(x, y)
            ctx.alpha = alpha
            return y

        @staticmethod
        @once_differentiable
        def backward(ctx, dy):
            x, y = ctx.saved_tensors
            linear = (x if mended else y) > 0
            return dy * torch.where(linear, 1.0, ctx.alpha * x.exp()), None

    def kernel(input, alpha=1.0):
        return Elu.apply(input, alpha)

    return kernel


def piecewise_hardswish(mended):
    third = 1 / 3 if mended else 0.3333

    class Hardswish(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x * ((x + 3).clamp(0, 6) / 6)

        @staticmethod
        @once_differentiable
        def backward(ctx, dy):
            (x,) = ctx.saved_tensors
            return torch.where(x <= -3, 0.0, torch.where(x < 3, dy * (x * third + 0.5), dy))

    def kernel(input):
        return Hardswish.apply(input)

    return kernel


def thresholded_mish(mended):
    def softplus(x):
        grown = x.clamp(max=20.0).exp()
        return torch.where(x > 20, x, torch.log1p(grown) if mended else torch.log(grown + 1))

    class Mish(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x * torch.tanh(softplus(x))

        @staticmethod
        @once_differentiable
        def backward(ctx, dy):
            (x,) = ctx.saved_tensors
            gate = torch.tanh(softplus(x))
            return dy * (gate + x * ((1 - gate * gate) * torch.sigmoid(x)))

    def kernel(input):
        return Mish.apply(input)

    return kernel


def _pair(factory, op, dtype, order, limits, fault, source):
    return {
        "name": factory.__name__,
        "op": op,
        "dtype": dtype,
        "order": order,
        "limits": limits,
        "fault": fault,
        "source": source,
        "sound": factory(True),
        "faulty": factory(False),
    }


KERNELS = [
    _pair(
        online_softmax,
        "softmax",
        "bfloat16",
        1,
        {"nonempty": True, "ndim": [2, 3]},
        "A row whose first tile is wholly masked subtracts minus infinity from itself and comes out as NaN.",
        "flagos-ai/FlagGems, PR 330",
    ),
    _pair(
        flat_log_softmax,
        "log_softmax",
        "bfloat16",
        1,
        {"nonempty": True},
        "The forward pass ignores the strides of its input, so a transposed or sliced tensor is misread.",
        "flagos-ai/Torch-FL, issue 171",
    ),
    _pair(
        shifted_softmax,
        "softmax",
        "float32",
        2,
        {"nonempty": True},
        "The running maximum starts at zero, so a row of very negative logits underflows to zero over zero.",
        "FluxML/NNlib.jl, PR 43",
    ),
    _pair(
        erf_gelu,
        "gelu",
        "bfloat16",
        2,
        {"range": [-1e15, 1e15]},
        "One plus erf is formed in bfloat16, which cancels and ruins the outputs for inputs below about minus two.",
        "NVIDIA/TileGym, PR 197",
    ),
    _pair(
        exp_form_geglu,
        "geglu",
        "float16",
        1,
        {},
        "The tanh is built from an unclamped exponential, so a gate above about ten gives NaN in tanh mode.",
        "intel/llm-scaler, PR 484",
    ),
    _pair(
        two_ramp_relu6,
        "relu6",
        "float16",
        2,
        {},
        "The result is a difference of two ramps, which cancels to a value other than six for inputs past 8192.",
        "tinygrad/tinygrad, PR 18028",
    ),
    _pair(
        fused_logaddexp,
        "logaddexp",
        "float32",
        2,
        {},
        "The backward pass holds an exponential that overflows, so second derivatives are NaN for distant inputs.",
        "pytorch/pytorch, PR 196787",
    ),
    _pair(
        cached_gate_silu,
        "silu",
        "float32",
        2,
        {"range": [-1e30, 1e30]},
        "The backward pass uses a saved intermediate that is outside the graph, so second derivatives are wrong.",
        "pytorch/pytorch, issue 58509",
    ),
    _pair(
        output_gated_elu,
        "elu",
        "float32",
        1,
        {},
        "The backward pass picks its branch from the sign of the output, which is wrong for a negative alpha.",
        "pytorch/pytorch, issue 47671",
    ),
    _pair(
        piecewise_hardswish,
        "hardswish",
        "float32",
        1,
        {},
        "The backward pass uses 0.3333 for one third, which is about a thousand float32 roundings off.",
        "tenstorrent/tt-metal, issue 55291",
    ),
    _pair(
        thresholded_mish,
        "mish",
        "float32",
        1,
        {},
        "The softplus adds one before taking the log, so the negative tail loses its digits and then becomes zero.",
        "AlexeyAB/darknet, issue 5452",
    ),
]
