"""Layer norm and RMS norm over the last axis."""

import torch
import torch.nn.functional as F
from torch.autograd.function import once_differentiable

TILE = 512


def _rms_eps(eps):
    return torch.finfo(torch.float32).eps if eps is None else eps


def _rows(tensor):
    return tensor.reshape(-1, tensor.shape[-1]).float()


def _affine(normed, weight, bias=None):
    out = normed if weight is None else normed * weight.float()
    return out if bias is None else out + bias.float()


def _centre(x):
    """Subtracts the mean, and then what the rounding of the mean has left."""
    mean = x.mean(1, keepdim=True)
    residue = (x - mean).mean(1, keepdim=True)
    return (x - mean) - residue, mean, residue


def _layer_grads(normed, rstd, dy, weight, bias):
    scaled = _affine(dy, weight)
    dx = (scaled - scaled.mean(1, keepdim=True) - normed * (scaled * normed).mean(1, keepdim=True)) * rstd
    d_weight = None if weight is None else (dy * normed).sum(0).to(weight.dtype)
    return dx, d_weight, None if bias is None else dy.sum(0).to(bias.dtype)


def _rms_grads(input, weight, rstd, dy):
    normed, scaled = _rows(input) * rstd, _affine(dy, weight)
    dx = (scaled - normed * (scaled * normed).mean(1, keepdim=True)) * rstd
    d_weight = None if weight is None else (dy * normed).sum(0).to(weight.dtype)
    return dx.to(input.dtype).reshape(input.shape), d_weight


def make_block_layer_norm(faulty):
    class BlockLayerNorm(torch.autograd.Function):
        """A row is loaded into one block, whose size is the next power of two."""

        @staticmethod
        def forward(ctx, input, weight, bias, eps):
            width = input.shape[-1]
            size = 1 << (width - 1).bit_length()
            block = F.pad(_rows(input), (0, size - width))
            mean = block.sum(1, keepdim=True) / width
            centred = block - mean
            if not faulty:
                centred = torch.where(torch.arange(size) < width, centred, 0.0)
            rstd = (centred.square().sum(1, keepdim=True) / width + eps).rsqrt()
            ctx.save_for_backward(input, weight, bias, mean, rstd)
            return _affine(centred[:, :width] * rstd, weight, bias).to(input.dtype).reshape(input.shape)

        @staticmethod
        @once_differentiable
        def backward(ctx, grad):
            input, weight, bias, mean, rstd = ctx.saved_tensors
            dx, d_weight, d_bias = _layer_grads((_rows(input) - mean) * rstd, rstd, _rows(grad), weight, bias)
            return dx.to(input.dtype).reshape(input.shape), d_weight, d_bias, None

    def layer_norm(input, weight=None, bias=None, eps=1e-5):
        return BlockLayerNorm.apply(input, weight, bias, eps)

    return layer_norm


def make_row_grid_layer_norm(faulty):
    class RowGridLayerNorm(torch.autograd.Function):
        """The backward pass launches one program for each row."""

        @staticmethod
        def forward(ctx, input, weight, bias, eps):
            centred = _centre(_rows(input))[0]
            rstd = (centred.square().mean(1, keepdim=True) + eps).rsqrt()
            ctx.save_for_backward(input, weight, bias, rstd)
            return _affine(centred * rstd, weight, bias).reshape(input.shape)

        @staticmethod
        @once_differentiable
        def backward(ctx, grad):
            input, weight, bias, rstd = ctx.saved_tensors
            grid = input.shape[0] if faulty else input.numel() // input.shape[-1]
            x, dy, rstd = _rows(input), _rows(grad)[:grid], rstd[:grid]
            dx = torch.zeros_like(x)
            dx[:grid], d_weight, d_bias = _layer_grads(_centre(x[:grid])[0] * rstd, rstd, dy, weight, bias)
            return dx.reshape(input.shape), d_weight, d_bias, None

    def layer_norm(input, weight=None, bias=None, eps=1e-5):
        return RowGridLayerNorm.apply(input, weight, bias, eps)

    return layer_norm


def make_twice_differentiable_layer_norm(faulty):
    def statistics(x, eps):
        centred, mean, residue = _centre(x)
        return mean, residue, (centred.square().mean(1, keepdim=True) + eps).rsqrt()

    class TwiceDifferentiable(torch.autograd.Function):
        """The backward pass is made of differentiable operations, for gradient penalties."""

        @staticmethod
        def forward(ctx, input, weight, bias, eps):
            x = _rows(input)
            mean, residue, rstd = statistics(x, eps)
            ctx.save_for_backward(input, weight, bias, mean, residue, rstd)
            ctx.eps = eps
            return _affine((x - mean - residue) * rstd, weight, bias).reshape(input.shape)

        @staticmethod
        def backward(ctx, grad):
            input, weight, bias, mean, residue, rstd = ctx.saved_tensors
            x = _rows(input)
            if not faulty and torch.is_grad_enabled():
                mean, residue, rstd = statistics(x, ctx.eps)
            dx, d_weight, d_bias = _layer_grads((x - mean - residue) * rstd, rstd, _rows(grad), weight, bias)
            return dx.reshape(input.shape), d_weight, d_bias, None

    def layer_norm(input, weight=None, bias=None, eps=1e-5):
        return TwiceDifferentiable.apply(input, weight, bias, eps)

    return layer_norm


def _load_dense(tensor):
    """Reads a tensor as a kernel does that is given its address and row-major strides."""
    size = tensor.untyped_storage().nbytes() // tensor.element_size()
    offsets = (torch.arange(tensor.numel()) + tensor.storage_offset()) % size
    return tensor.as_strided((size,), (1,), 0)[offsets].reshape(-1, tensor.shape[-1])


def make_pointer_rms_norm(faulty):
    class PointerRmsNorm(torch.autograd.Function):
        @staticmethod
        def forward(ctx, input, weight, eps):
            x = _load_dense(input.contiguous())
            rstd = (x.square().mean(1, keepdim=True) + eps).rsqrt()
            ctx.save_for_backward(input, weight, rstd)
            return _affine(x * rstd, weight).reshape(input.shape)

        @staticmethod
        @once_differentiable
        def backward(ctx, grad):
            if not faulty:
                grad = grad.contiguous()
            return *_rms_grads(*ctx.saved_tensors, _load_dense(grad)), None

    def rms_norm(input, weight=None, eps=None):
        return PointerRmsNorm.apply(input, weight, _rms_eps(eps))

    return rms_norm


def make_half_rms_norm(faulty):
    class HalfRmsNorm(torch.autograd.Function):
        @staticmethod
        def forward(ctx, input, weight, eps):
            x = _rows(input)
            lanes = x.to(input.dtype) if faulty else x
            energy = (lanes * lanes).sum(1, keepdim=True).float()
            rstd = (energy / x.shape[1] + eps).rsqrt()
            ctx.save_for_backward(input, weight, rstd)
            return _affine(x * rstd, weight).to(input.dtype).reshape(input.shape)

        @staticmethod
        @once_differentiable
        def backward(ctx, grad):
            return *_rms_grads(*ctx.saved_tensors, _rows(grad)), None

    def rms_norm(input, weight=None, eps=None):
        return HalfRmsNorm.apply(input, weight, _rms_eps(eps))

    return rms_norm


def make_tiled_rms_norm(faulty):
    def launch(x, epsilon=1e-6):
        partials = torch.stack([tile.square().sum(1) for tile in x.split(TILE, 1)], 1)
        return (partials.sum(1, keepdim=True) / x.shape[1] + epsilon).rsqrt()

    class TiledRmsNorm(torch.autograd.Function):
        @staticmethod
        def forward(ctx, input, weight, eps):
            x = _rows(input)
            rstd = launch(x) if faulty else launch(x, eps)
            ctx.save_for_backward(input, weight, rstd)
            return _affine(x * rstd, weight).to(input.dtype).reshape(input.shape)

        @staticmethod
        @once_differentiable
        def backward(ctx, grad):
            return *_rms_grads(*ctx.saved_tensors, _rows(grad)), None

    def rms_norm(input, weight=None, eps=None):
        return TiledRmsNorm.apply(input, weight, _rms_eps(eps))

    return rms_norm


def make_rescaled_rms_norm(faulty):
    def rms_norm(input, weight=None, eps=None):
        """Divides by the largest magnitude first, so that no square can overflow."""
        peak = input.detach().abs().amax(-1, keepdim=True).clamp(min=1.0)
        x = input / peak
        floor = _rms_eps(eps) if faulty else _rms_eps(eps) / peak / peak
        return _affine(x * (x.square().mean(-1, keepdim=True) + floor).rsqrt(), weight)

    return rms_norm


class _WelfordLayerNorm(torch.autograd.Function):
    """Merges the moments of column tiles; the affine gradients are summed in two stages."""

    @staticmethod
    def forward(ctx, input, weight, bias, eps):
        x = _rows(input)
        count, mean, spread = 0, x.new_zeros(x.shape[0], 1), x.new_zeros(x.shape[0], 1)
        for tile in x.split(TILE, 1):
            tile_mean = tile.sum(1, keepdim=True) / tile.shape[1]
            share, delta = tile.shape[1] / (count + tile.shape[1]), tile_mean - mean
            spread = spread + (tile - tile_mean).square().sum(1, keepdim=True) + delta * (delta * (count * share))
            mean, count = mean + delta * share, count + tile.shape[1]
        rstd = (spread / count + eps).rsqrt()
        ctx.save_for_backward(input, weight, bias, mean, rstd)
        return _affine((x - mean) * rstd, weight, bias).to(input.dtype).reshape(input.shape)

    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        input, weight, bias, mean, rstd = ctx.saved_tensors
        dx, gains, shifts = [], [], []
        for x, dy, mu, r in zip(*(part.chunk(16) for part in (_rows(input), _rows(grad), mean, rstd))):
            normed, scaled = (x - mu) * r, _affine(dy, weight)
            drift = scaled.mean(1, keepdim=True) + normed * (normed * scaled).mean(1, keepdim=True)
            dx.append(((scaled - drift) * r).to(input.dtype))
            gains.append((dy * normed).sum(0))
            shifts.append(dy.sum(0))
        d_weight = None if weight is None else torch.stack(gains).sum(0).to(weight.dtype)
        d_bias = None if bias is None else torch.stack(shifts).sum(0).to(bias.dtype)
        return torch.cat(dx).reshape(input.shape), d_weight, d_bias, None


def welford_layer_norm(input, weight=None, bias=None, eps=1e-5):
    return _WelfordLayerNorm.apply(input, weight, bias, eps)


KERNELS = [
    {
        "name": "layer_norm_block",
        "op": "layer_norm",
        "dtype": "bfloat16",
        "faulty": make_block_layer_norm(True),
        "sound": make_block_layer_norm(False),
        "limits": {"nonempty": True},
        "order": 1,
        "fault": "The padding lanes hold minus the mean and inflate the variance unless the width is a power of two.",
        "source": "unslothai/unsloth, PR 1867",
    },
    {
        "name": "layer_norm_row_grid",
        "op": "layer_norm",
        "dtype": "float32",
        "faulty": make_row_grid_layer_norm(True),
        "sound": make_row_grid_layer_norm(False),
        "limits": {"nonempty": True},
        "order": 1,
        "fault": "The backward pass takes the first axis for the row count, so above rank 2 it skips rows.",
        "source": "flagos-ai/FlagGems, PR 4916",
    },
    {
        "name": "layer_norm_twice",
        "op": "layer_norm",
        "dtype": "float32",
        "faulty": make_twice_differentiable_layer_norm(True),
        "sound": make_twice_differentiable_layer_norm(False),
        "limits": {"nonempty": True},
        "order": 2,
        "fault": "The double backward treats the saved mean and reciprocal deviation as constants.",
        "source": "pytorch/pytorch, PR 50467 (discussion)",
    },
    {
        "name": "rms_norm_pointer",
        "op": "rms_norm",
        "dtype": "float32",
        "faulty": make_pointer_rms_norm(True),
        "sound": make_pointer_rms_norm(False),
        "limits": {"nonempty": True},
        "order": 1,
        "fault": "The upstream gradient is read with row-major strides even when it is not contiguous.",
        "source": "flagos-ai/FlagGems, PR 1084",
    },
    {
        "name": "rms_norm_half",
        "op": "rms_norm",
        "dtype": "float16",
        "faulty": make_half_rms_norm(True),
        "sound": make_half_rms_norm(False),
        "limits": {"nonempty": True},
        "order": 1,
        "fault": "The sum of squares is held in float16, where it overflows and turns the row into zeros.",
        "source": "xlite-dev/LeetCUDA, PR 335",
    },
    {
        "name": "rms_norm_tiled",
        "op": "rms_norm",
        "dtype": "bfloat16",
        "faulty": make_tiled_rms_norm(True),
        "sound": make_tiled_rms_norm(False),
        "limits": {"nonempty": True},
        "order": 1,
        "fault": "The caller's eps never reaches the kernel, which always uses 1e-6.",
        "source": "apache/tvm, PR 15856",
    },
    {
        "name": "rms_norm_rescaled",
        "op": "rms_norm",
        "dtype": "float32",
        "faulty": make_rescaled_rms_norm(True),
        "sound": make_rescaled_rms_norm(False),
        "limits": {"nonempty": True},
        "order": 1,
        "fault": "eps is added after the rescaling, which multiplies it by the square of the row's largest magnitude.",
        "source": "apple/coremltools, PR 2822",
    },
    {
        "name": "layer_norm_welford",
        "op": "layer_norm",
        "dtype": "bfloat16",
        "sound": welford_layer_norm,
        "limits": {"nonempty": True},
        "order": 1,
    },
]
