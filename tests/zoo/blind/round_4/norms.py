"""Layer and RMS normalisation over the last axis."""

import torch
from torch.autograd.function import once_differentiable

NONEMPTY = {"nonempty": True}
DEFAULT_RMS_EPS = torch.finfo(torch.float32).eps


def _rows(t):
    return t.reshape(-1, t.shape[-1]).float()


def _affine(unit, weight, bias=None):
    out = unit if weight is None else unit * weight.float()
    return out if bias is None else out + bias.float()


def _centre(rows):
    rough = rows - rows.mean(1, keepdim=True)
    return rough - rough.mean(1, keepdim=True)


def _from_pointer(t):
    """What a kernel sees if it walks on from the tensor's data pointer."""
    available = t.untyped_storage().nbytes() // t.element_size() - t.storage_offset()
    flat = t.as_strided((min(available, t.numel()),), (1,))
    return torch.cat([flat, flat.new_zeros(t.numel() - len(flat))]).view(t.shape)


def _layer_norm_backward(ctx, g):
    x, weight, rstd = ctx.saved_tensors
    unit, g = _centre(_rows(x)) * rstd, _rows(g)
    h = _centre(_affine(g, weight))
    dx = rstd * (h - unit * (h * unit).mean(1, keepdim=True))
    dw = (g * unit).sum(0) if ctx.needs_input_grad[1] else None
    db = g.sum(0) if ctx.needs_input_grad[2] else None
    return dx.reshape(x.shape).to(x.dtype), dw, db, None


def _rms_norm_backward(ctx, g):
    x, weight, rstd = ctx.saved_tensors
    unit, g = _rows(x) * rstd, _rows(g)
    h = _affine(g, weight)
    dx = rstd * (h - unit * (h * unit).mean(1, keepdim=True))
    return dx.reshape(x.shape).to(x.dtype), (g * unit).sum(0) if ctx.needs_input_grad[1] else None, None


def _as_layer_norm(function):
    def layer_norm(input, weight=None, bias=None, eps=1e-5):
        return function.apply(input, weight, bias, eps)

    return layer_norm


def _as_rms_norm(function):
    def rms_norm(input, weight=None, eps=None):
        return function.apply(input, weight, DEFAULT_RMS_EPS if eps is None else eps)

    return rms_norm


def make_single_block(faulty):
    """One block of a power-of-two size holds the whole row."""

    class SingleBlock(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, weight, bias, eps):
            width = x.shape[-1]
            size = 1 << (width - 1).bit_length()
            block = torch.nn.functional.pad(_rows(x), (0, size - width))
            centred = block - block.sum(1, keepdim=True) / width
            if not faulty:
                centred = torch.where(torch.arange(size) < width, centred, 0)
            rstd = (centred.square().sum(1, keepdim=True) / width + eps).rsqrt()
            ctx.save_for_backward(x, weight, rstd)
            return _affine(centred[:, :width] * rstd, weight, bias).reshape(x.shape).to(x.dtype)

        backward = staticmethod(once_differentiable(_layer_norm_backward))

    return _as_layer_norm(SingleBlock)


def make_row_grid(faulty):
    """One program for each row, on a grid axis that holds at most 65535 of them."""
    grid = 65535

    class RowGrid(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, weight, bias, eps):
            rows = _rows(x)
            out, rstd = torch.zeros_like(rows), rows.new_zeros(len(rows), 1)
            for start in [0] if faulty else range(0, len(rows), grid):
                wave = slice(start, start + grid)
                centred = _centre(rows[wave])
                rstd[wave] = (centred.square().mean(1, keepdim=True) + eps).rsqrt()
                out[wave] = _affine(centred * rstd[wave], weight, bias)
            ctx.save_for_backward(x, weight, rstd)
            return out.reshape(x.shape).to(x.dtype)

        backward = staticmethod(once_differentiable(_layer_norm_backward))

    return _as_layer_norm(RowGrid)


def make_flat(faulty):
    class Flat(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, weight, bias, eps):
            centred = _centre(_rows(x))
            rstd = (centred.square().mean(1, keepdim=True) + eps).rsqrt()
            ctx.save_for_backward(x, weight, rstd)
            return _affine((centred * rstd).reshape(x.shape), weight, bias).clone()

        @staticmethod
        @once_differentiable
        def backward(ctx, g):
            x, weight, rstd = ctx.saved_tensors
            width = x.shape[-1]
            m = x.shape[0] if faulty else x.numel() // width
            n = x.numel() // m
            rstd, g = rstd[:m], g.reshape(m, n)
            unit = _centre(x.reshape(m, n)) * rstd
            h = _centre(g if weight is None else g * weight[torch.arange(n) % width])
            dx = rstd * (h - unit * (h * unit).mean(1, keepdim=True))
            dw = (g * unit).sum(0)[:width] if ctx.needs_input_grad[1] else None
            db = g.sum(0)[:width] if ctx.needs_input_grad[2] else None
            return dx.reshape(x.shape), dw, db, None

    return _as_layer_norm(Flat)


def make_vector_lanes(faulty):
    """Sixteen lanes each sum every sixteenth square."""

    class Lanes(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, weight, eps):
            rows = _rows(x)
            lanes = torch.zeros(len(rows), 16, dtype=x.dtype if faulty else torch.float32)
            for vector in rows.square().split(16, 1):
                lanes[:, : vector.shape[1]] += vector
            rstd = (lanes.float().sum(1, keepdim=True) / rows.shape[1] + eps).rsqrt()
            ctx.save_for_backward(x, weight, rstd)
            return _affine(rows * rstd, weight).reshape(x.shape).to(x.dtype)

        backward = staticmethod(once_differentiable(_rms_norm_backward))

    return _as_rms_norm(Lanes)


def make_packed(faulty):
    class Packed(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, weight, eps):
            x = x.contiguous()
            rstd = (x.square().mean(-1, keepdim=True) + eps).rsqrt()
            ctx.save_for_backward(x, weight, rstd.reshape(-1, 1))
            return _affine(x * rstd, weight)

        @staticmethod
        @once_differentiable
        def backward(ctx, g):
            return _rms_norm_backward(ctx, _from_pointer(g) if faulty else g.contiguous())

    return _as_rms_norm(Packed)


def make_rescaled(faulty):
    """Divides each row by its peak first, so that the squares cannot overflow."""

    def rms_norm(input, weight=None, eps=None):
        eps = DEFAULT_RMS_EPS if eps is None else eps
        peak = input.detach().abs().amax(-1, keepdim=True).clamp(min=1)
        scaled = input / peak
        floor = eps if faulty else eps / peak / peak
        return _affine(scaled / (scaled.square().mean(-1, keepdim=True) + floor).sqrt(), weight)

    return rms_norm


class _MergedMoments(torch.autograd.Function):
    """Merges the mean and the squared deviations of one tile after another."""

    @staticmethod
    def forward(ctx, x, weight, bias, eps):
        rows = _rows(x)
        origin = rows[:, :1]
        count, mean, spread = 0, torch.zeros_like(origin), torch.zeros_like(origin)
        for tile in rows.split(768, 1):
            tile, n = tile - origin, tile.shape[1]
            local = tile.mean(1, keepdim=True)
            step = local - mean
            spread += (tile - local).square().sum(1, keepdim=True) + step.square() * (count * n / (count + n))
            mean += step * (n / (count + n))
            count += n
        rstd = (spread / count + eps).rsqrt()
        ctx.save_for_backward(x, weight, mean, rstd)
        return _affine((rows - origin - mean) * rstd, weight, bias).reshape(x.shape).to(x.dtype)

    @staticmethod
    @once_differentiable
    def backward(ctx, g):
        x, weight, mean, rstd = ctx.saved_tensors
        rows, g = _rows(x), _rows(g)
        unit = (rows - rows[:, :1] - mean) * rstd
        h = _affine(g, weight)
        dx = (h - h.mean(1, keepdim=True) - unit * (h * unit).mean(1, keepdim=True)) * rstd
        dw = (g * unit).sum(0) if ctx.needs_input_grad[1] else None
        db = g.sum(0) if ctx.needs_input_grad[2] else None
        return dx.reshape(x.shape).to(x.dtype), dw, db, None


class _Persistent(torch.autograd.Function):
    """Each of at most 48 programs owns a run of rows and a partial weight gradient."""

    @staticmethod
    def forward(ctx, x, weight, eps):
        wide = x.float()
        rms = torch.sqrt((wide * wide).sum(-1, keepdim=True) / x.shape[-1] + eps)
        ctx.save_for_backward(x, weight, rms)
        return _affine(wide / rms, weight).to(x.dtype)

    @staticmethod
    @once_differentiable
    def backward(ctx, g):
        x, weight, rms = ctx.saved_tensors
        rows, g, rms = _rows(x), _rows(g), rms.reshape(-1, 1)
        run = -(-len(rows) // 48)
        pieces, partials = [], []
        for a, b, r in zip(rows.split(run), g.split(run), rms.split(run)):
            unit, h = a / r, _affine(b, weight)
            pieces.append(((h - unit * (unit * h).mean(1, keepdim=True)) / r).to(x.dtype))
            partials.append((b * unit).sum(0))
        dw = torch.stack(partials).sum(0).to(weight.dtype) if ctx.needs_input_grad[1] else None
        return torch.cat(pieces).reshape(x.shape), dw, None


KERNELS = [
    {
        "name": "layer_norm_single_block",
        "op": "layer_norm",
        "dtype": "bfloat16",
        "faulty": make_single_block(True),
        "sound": make_single_block(False),
        "limits": {"nonempty": True, "max_width": 65536},
        "order": 1,
        "fault": "The padding lanes hold minus the mean and enter the variance when the width is no power of two.",
        "source": "unslothai/unsloth, PR 1867",
    },
    {
        "name": "layer_norm_row_grid",
        "op": "layer_norm",
        "dtype": "float16",
        "faulty": make_row_grid(True),
        "sound": make_row_grid(False),
        "limits": NONEMPTY,
        "order": 1,
        "fault": "Rows past the 65535th are never normalised.",
        "source": "NVIDIA/apex, issue 411",
    },
    {
        "name": "layer_norm_flat",
        "op": "layer_norm",
        "dtype": "float32",
        "faulty": make_flat(True),
        "sound": make_flat(False),
        "limits": {"ndim": [2, 3], "nonempty": True},
        "order": 1,
        "fault": "The backward pass takes the first dimension for the row count, which is wrong for three dimensions.",
        "source": "flagos-ai/FlagGems, issue 5392",
    },
    {
        "name": "rms_norm_vector_lanes",
        "op": "rms_norm",
        "dtype": "bfloat16",
        "faulty": make_vector_lanes(True),
        "sound": make_vector_lanes(False),
        "limits": {"nonempty": True, "max_width": 32768},
        "order": 1,
        "fault": "The sum of squares is accumulated in bfloat16 and falls short on wide rows.",
        "source": "Xilinx/mlir-air, PR 1679",
    },
    {
        "name": "rms_norm_packed",
        "op": "rms_norm",
        "dtype": "float32",
        "faulty": make_packed(True),
        "sound": make_packed(False),
        "limits": NONEMPTY,
        "order": 1,
        "fault": "The upstream gradient is read as if it were contiguous.",
        "source": "flagos-ai/FlagGems, PR 1082",
    },
    {
        "name": "rms_norm_rescaled",
        "op": "rms_norm",
        "dtype": "float32",
        "faulty": make_rescaled(True),
        "sound": make_rescaled(False),
        "limits": NONEMPTY,
        "order": 1,
        "fault": "Epsilon is added after the row is divided by its peak, which inflates it by the square of the peak.",
        "source": "apple/coremltools, PR 2822",
    },
    {
        "name": "layer_norm_merged_moments",
        "op": "layer_norm",
        "dtype": "bfloat16",
        "sound": _as_layer_norm(_MergedMoments),
        "limits": NONEMPTY,
        "order": 1,
    },
    {
        "name": "rms_norm_persistent",
        "op": "rms_norm",
        "dtype": "float16",
        "sound": _as_rms_norm(_Persistent),
        "limits": NONEMPTY,
        "order": 1,
    },
]
