"""Row normalisations. Each factory builds a faulty kernel or, when mended is true, its twin."""

import torch
from torch.autograd.function import once_differentiable


def _rows(tensor):
    return tensor.reshape(-1, tensor.shape[-1])


def _rms_eps(eps):
    return torch.finfo(torch.float32).eps if eps is None else eps


def _centre(x):
    # The second pass removes what rounding left in the first mean.
    x = x - x.mean(-1, keepdim=True)
    return x - x.mean(-1, keepdim=True)


def _rms_forward(ctx, x, weight, eps):
    wide = x.float()
    rstd = torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps)
    ctx.save_for_backward(x, weight, rstd)
    return (wide * rstd * weight.float()).to(x.dtype)


def _rms_backward(ctx, dy):
    x, weight, rstd = ctx.saved_tensors
    unit, dy = x.float() * rstd, dy.float()
    scaled = dy * weight.float()
    dx = (scaled - unit * (scaled * unit).mean(-1, keepdim=True)) * rstd
    return dx.to(x.dtype), _rows(dy * unit).sum(0).to(weight.dtype)


def _layer_dx(dy, weight, unit, rstd):
    scaled = dy * weight
    return (scaled - scaled.mean(-1, keepdim=True) - unit * (scaled * unit).mean(-1, keepdim=True)) * rstd


def lean_rms_norm(mended):
    class Norm(torch.autograd.Function):
        forward = staticmethod(_rms_forward)

        @staticmethod
        @once_differentiable
        def backward(ctx, dy):
            dx, dw = _rms_backward(ctx, dy)
            # The write goes through the raw buffer, as a device kernel's write would.
            out = torch.empty(dy.shape, dtype=dy.dtype) if mended else dy.contiguous().data
            return out.copy_(dx), dw, None

    def kernel(input, weight, eps=None):
        return Norm.apply(input, weight, _rms_eps(eps))

    return kernel


def row_pointer_rms_norm(mended):
    class Norm(torch.autograd.Function):
        forward = staticmethod(_rms_forward)

        @staticmethod
        @once_differentiable
        def backward(ctx, dy):
            flat = _rows(dy).contiguous() if mended else _rows(dy)
            # The row loop is given a row stride and steps through the columns one by one.
            loaded = flat.as_strided(flat.shape, (flat.stride(0), 1))
            return *_rms_backward(ctx, loaded.reshape(dy.shape)), None

    def kernel(input, weight, eps=None):
        return Norm.apply(input, weight, _rms_eps(eps))

    return kernel


def plain_half_rms_norm(mended):
    def kernel(input, weight, eps=None):
        wide = input.float()
        squares = wide.square() if mended else input.square().float()
        unit = wide * torch.rsqrt(squares.mean(-1, keepdim=True) + _rms_eps(eps))
        return (unit * weight.float()).to(input.dtype)

    return kernel


def one_block_layer_norm(mended):
    class Norm(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, weight, bias, eps):
            width = x.shape[-1]
            block = 1 << (width - 1).bit_length()
            lanes = torch.nn.functional.pad(x.float(), (0, block - width))
            centred = lanes - lanes.sum(-1, keepdim=True) / width
            if mended:
                centred = centred.masked_fill(torch.arange(block) >= width, 0.0)
            rstd = torch.rsqrt(centred.square().sum(-1, keepdim=True) / width + eps)
            unit = centred[..., :width] * rstd
            ctx.save_for_backward(unit, rstd, weight)
            return (unit * weight.float() + bias.float()).to(x.dtype)

        @staticmethod
        @once_differentiable
        def backward(ctx, dy):
            unit, rstd, weight = ctx.saved_tensors
            wide = dy.float()
            grads = _layer_dx(wide, weight.float(), unit, rstd), _rows(wide * unit).sum(0), _rows(wide).sum(0)
            return *(g.to(dy.dtype) for g in grads), None

    def kernel(input, weight, bias, eps=1e-5):
        return Norm.apply(input, weight, bias, eps)

    return kernel


def moments_layer_norm(mended):
    def kernel(input, weight, bias, eps=1e-5):
        centred = _centre(input)
        if mended:
            variance = centred.square().mean(-1, keepdim=True)
        else:
            variance = input.square().mean(-1, keepdim=True) - input.mean(-1, keepdim=True).square()
        return centred / torch.sqrt(variance + eps) * weight + bias

    return kernel


def row_block_layer_norm(mended):
    def column_sums(values):
        rows, width = values.shape
        # Many narrow rows are grouped, so that each program has enough work.
        group = min(128, rows // 512) if width < 64 and rows >= 1024 else 1
        slots = -(-rows // group) if mended else rows // group
        padded = torch.nn.functional.pad(values, (0, 0, 0, -rows % group))
        return padded.reshape(-1, group, width).sum(1)[:slots].sum(0)

    class Norm(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, weight, bias, eps):
            centred = _centre(x)
            rstd = torch.rsqrt(centred.square().mean(-1, keepdim=True) + eps)
            unit = centred * rstd
            ctx.save_for_backward(unit, rstd, weight)
            return torch.addcmul(bias, unit, weight)

        @staticmethod
        @once_differentiable
        def backward(ctx, dy):
            unit, rstd, weight = ctx.saved_tensors
            return _layer_dx(dy, weight, unit, rstd), column_sums(_rows(dy * unit)), column_sums(_rows(dy)), None

    def kernel(input, weight, bias, eps=1e-5):
        return Norm.apply(input, weight, bias, eps)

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


# The sum of squares is held in float32, which bounds the magnitude of the input.
_SQUARES = {"range": [-1e15, 1e15]}

KERNELS = [
    _pair(
        lean_rms_norm,
        "rms_norm",
        "bfloat16",
        1,
        dict(_SQUARES),
        "The input gradient is written over the incoming gradient, which a residual branch may still need.",
        "linkedin/Liger-Kernel, PR 376",
    ),
    _pair(
        row_pointer_rms_norm,
        "rms_norm",
        "bfloat16",
        1,
        dict(_SQUARES),
        "The backward pass reads the incoming gradient as if its columns were adjacent in memory.",
        "unslothai/unsloth, PR 10617",
    ),
    _pair(
        plain_half_rms_norm,
        "rms_norm",
        "float16",
        2,
        {},
        "The input is squared in float16, so one activation of 256 or more turns its whole row to zero.",
        "pytorch/pytorch, PR 134106",
    ),
    _pair(
        one_block_layer_norm,
        "layer_norm",
        "bfloat16",
        1,
        dict(_SQUARES, max_width=65536),
        "When the width is not a power of two, each padding lane adds the squared mean to the variance.",
        "unslothai/unsloth, PR 1867",
    ),
    _pair(
        moments_layer_norm,
        "layer_norm",
        "float32",
        2,
        {"range": [-1e9, 1e9]},
        "The variance is the mean square less the squared mean, which cancels on rows with a large mean.",
        "microsoft/onnxruntime, issue 28463",
    ),
    _pair(
        row_block_layer_norm,
        "layer_norm",
        "float32",
        1,
        dict(_SQUARES),
        "The partial sums are counted by floor division, so the weight and bias gradients lose a last short block.",
        "BobMcDear/attorch, issue 18",
    ),
]
