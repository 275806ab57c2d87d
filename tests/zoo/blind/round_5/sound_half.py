"""Sound torch kernels for 16-bit tensors. They all do their arithmetic in float32."""

import math

import torch
from torch.autograd.function import once_differentiable


def _finish(loss, reduction):
    return {"none": lambda: loss, "sum": loss.sum, "mean": loss.mean}[reduction]()


class _SwiGlu(torch.autograd.Function):
    @staticmethod
    def forward(ctx, gate, up):
        ctx.save_for_backward(gate, up)
        g = gate.float()
        return (g * torch.sigmoid(g) * up.float()).to(gate.dtype)

    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        gate, up = ctx.saved_tensors
        g, grad = gate.float(), grad.float()
        on = torch.sigmoid(g)
        slope = on + g * on * torch.sigmoid(-g)
        return (slope * up.float() * grad).to(gate.dtype), (g * on * grad).to(up.dtype)


def recomputing_swiglu(gate, up):
    return _SwiGlu.apply(gate, up)


def general_cross_entropy(input, target, weight=None, ignore_index=-100, reduction="mean", label_smoothing=0.0):
    axis = 0 if input.ndim == 1 else 1
    cost = -torch.log_softmax(input.float().movedim(axis, -1), -1)
    classes = cost.shape[-1]
    if weight is not None:
        cost = cost * weight.float()
    if target.is_floating_point():
        mix = target.float().movedim(axis, -1) * (1 - label_smoothing) + label_smoothing / classes
        return _finish((cost * mix).sum(-1), reduction)
    live = target != ignore_index
    label = torch.where(live, target, 0)
    loss = cost.gather(-1, label[..., None])[..., 0]
    if label_smoothing:
        loss = loss * (1 - label_smoothing) + (cost * (label_smoothing / classes)).sum(-1)
    loss = loss.masked_fill(~live, 0.0)
    if reduction != "mean":
        return _finish(loss, reduction)
    return loss.sum() / (live.sum() if weight is None else (weight.float()[label] * live).sum())


class _SplitLogSumExp(torch.autograd.Function):
    """Reduce each segment on its own, and then merge the segments."""

    @staticmethod
    def forward(ctx, x):
        lowest = torch.finfo(torch.float32).min
        peaks, sums = [], []
        for segment in x.split(max(2048, x.shape[-1] // 64), -1):
            segment = segment.float()
            peaks.append(segment.amax(-1, keepdim=True).clamp(min=lowest))
            sums.append((segment - peaks[-1]).exp().sum(-1, keepdim=True))
        peaks, sums = torch.cat(peaks, -1), torch.cat(sums, -1)
        peak = peaks.amax(-1, keepdim=True)
        total = (sums * (peaks - peak).exp()).sum(-1, keepdim=True)
        ctx.save_for_backward(x, peak, total)
        return peak + total.log()

    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        x, peak, total = ctx.saved_tensors
        return ((x.float() - peak).exp() / total * grad).to(x.dtype)


def split_logsumexp(input, dim=-1, keepdim=False):
    out = _SplitLogSumExp.apply(torch.atleast_1d(input).movedim(dim, -1)).movedim(-1, dim)
    return out if keepdim and input.ndim else out.squeeze(dim)


class _StripedRmsNorm(torch.autograd.Function):
    """Give each of a fixed number of workers a stripe of rows and its own partial weight gradient."""

    @staticmethod
    def forward(ctx, x, weight, eps):
        rows = x.reshape(-1, x.shape[-1])
        inverse = (rows.float().pow(2).sum(1, keepdim=True) / rows.shape[1] + eps).rsqrt()
        ctx.save_for_backward(rows, weight, inverse)
        return (rows.float() * inverse * weight.float()).to(x.dtype).reshape(x.shape)

    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        rows, weight, inverse = ctx.saved_tensors
        incoming = grad.reshape(rows.shape)
        workers = 12
        partial = torch.zeros(workers, rows.shape[1], dtype=torch.float32)
        out = torch.empty(rows.shape, dtype=rows.dtype)
        for worker in range(min(workers, rows.shape[0])):
            stripe = slice(worker, None, workers)
            normed, g = rows[stripe].float() * inverse[stripe], incoming[stripe].float()
            partial[worker] = (g * normed).sum(0)
            g = g * weight.float()
            out[stripe] = inverse[stripe] * (g - normed * (g * normed).mean(1, keepdim=True))
        return out.reshape(grad.shape), partial.sum(0).to(weight.dtype), None


def striped_rms_norm(input, weight, eps=None):
    return _StripedRmsNorm.apply(input, weight, torch.finfo(torch.float32).eps if eps is None else eps)


class _MergedLayerNorm(torch.autograd.Function):
    """Merge the count, mean and squared deviation of each block into running statistics."""

    @staticmethod
    def forward(ctx, x, weight, bias, eps):
        shifted = x.float() - x[..., :1].float()
        seen, mean, spread = 0, 0.0, 0.0
        for block in shifted.split(512, -1):
            count = block.shape[-1]
            local = block.mean(-1, keepdim=True)
            step = local - mean
            spread = spread + (block - local).pow(2).sum(-1, keepdim=True) + step**2 * (seen * count / (seen + count))
            seen += count
            mean = mean + step * (count / seen)
        inverse = (spread / seen + eps).rsqrt()
        ctx.save_for_backward(x, weight, mean, inverse)
        return ((shifted - mean) * inverse * weight.float() + bias.float()).to(x.dtype)

    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        x, weight, mean, inverse = ctx.saved_tensors
        normed, grad = (x.float() - x[..., :1].float() - mean) * inverse, grad.float()
        g = grad * weight.float()
        dx = inverse * (g - g.mean(-1, keepdim=True) - normed * (g * normed).mean(-1, keepdim=True))
        dw, db = (grad * normed).sum_to_size(weight.shape), grad.sum_to_size(weight.shape)
        return dx.to(x.dtype), dw.to(x.dtype), db.to(x.dtype), None


def merged_layer_norm(input, weight, bias, eps=1e-5):
    return _MergedLayerNorm.apply(input, weight, bias, eps)


class _VocabTiledHead(torch.autograd.Function):
    """Walk the vocabulary in tiles, and build each tile's logits again in the backward pass."""

    TILE = 2048

    @staticmethod
    def tiles(hidden, weight, target):
        for start in range(0, weight.shape[0], _VocabTiledHead.TILE):
            rows = weight[start : start + _VocabTiledHead.TILE].float()
            yield rows, hidden @ rows.T, torch.arange(start, start + rows.shape[0]) == target[:, None]

    @staticmethod
    def forward(ctx, hidden, weight, target):
        peak = torch.full((hidden.shape[0],), -math.inf, dtype=torch.float32)
        total, chosen = torch.zeros_like(peak), torch.zeros_like(peak)
        for _, logits, hit in _VocabTiledHead.tiles(hidden.float(), weight, target):
            top = torch.maximum(peak, logits.amax(1))
            total = total * (peak - top).exp() + (logits - top[:, None]).exp().sum(1)
            chosen += torch.where(hit, logits, 0.0).sum(1)
            peak = top
        ctx.save_for_backward(hidden, weight, target, peak, total)
        return ((peak - chosen) + total.log())[target != -100].mean()

    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        hidden, weight, target, peak, total = ctx.saved_tensors
        live = target != -100
        scale = torch.where(live, grad / live.sum(), 0.0)[:, None]
        wide = hidden.float()
        dh, dw = torch.zeros_like(wide), []
        for rows, logits, hit in _VocabTiledHead.tiles(wide, weight, target):
            local = ((logits - peak[:, None]).exp() / total[:, None] - hit.float()) * scale
            dh.addmm_(local, rows)
            dw.append((local.T @ wide).to(weight.dtype))
        return dh.to(hidden.dtype), torch.cat(dw), None


def vocab_tiled_head(input, linear_weight, target):
    return _VocabTiledHead.apply(input, linear_weight, target)


class _TeacherKl(torch.autograd.Function):
    @staticmethod
    def forward(ctx, student, teacher, log_target):
        ctx.save_for_backward(teacher)
        ctx.log_target = log_target
        s, t = student.float(), teacher.float()
        mass, log_mass = (t.exp(), t) if log_target else (t, t.log())
        return torch.where(mass == 0, 0.0, mass * (log_mass - s))

    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        (teacher,) = ctx.saved_tensors
        mass = teacher.float().exp() if ctx.log_target else teacher.float()
        return (-mass * grad).to(teacher.dtype), None, None


def teacher_kl(input, target, reduction="mean", log_target=False):
    loss = _TeacherKl.apply(input, target.detach(), log_target)
    return loss.sum() / input.shape[0] if reduction == "batchmean" else _finish(loss, reduction)


def upcast_glu(input, dim=-1):
    half = input.shape[dim] // 2
    wide = input.float()
    return (wide.narrow(dim, 0, half) * torch.sigmoid(wide.narrow(dim, half, half))).to(input.dtype)


class _Huber(torch.autograd.Function):
    @staticmethod
    def forward(ctx, input, target, delta, reduction):
        error = input.float() - target.float()
        clipped = error.clamp(-delta, delta)
        ctx.save_for_backward(clipped)
        ctx.count, ctx.dtype = max(error.numel(), 1) if reduction == "mean" else 1, input.dtype
        return _finish(clipped * (error - 0.5 * clipped), reduction)

    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        out = (ctx.saved_tensors[0] * (grad / ctx.count)).to(ctx.dtype)
        return out, -out, None, None


def clipped_huber(input, target, reduction="mean", delta=1.0):
    return _Huber.apply(*torch.broadcast_tensors(input, target), delta, reduction)


class _Entropy(torch.autograd.Function):
    @staticmethod
    def parts(logits):
        gap = logits.float() - logits.amax(-1, keepdim=True).float()
        mass = gap.exp()
        total = mass.sum(-1, keepdim=True)
        gap = gap.masked_fill(mass == 0, 0.0)
        probs = mass / total
        return probs, gap, (probs * gap).sum(-1, keepdim=True), total

    @staticmethod
    def forward(ctx, logits):
        ctx.save_for_backward(logits)
        _, _, expected, total = _Entropy.parts(logits)
        return (total.log() - expected).squeeze(-1)

    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        (logits,) = ctx.saved_tensors
        probs, gap, expected, _ = _Entropy.parts(logits)
        return (probs * (expected - gap) * grad.unsqueeze(-1)).to(logits.dtype)


def recomputing_entropy(logits):
    return _Entropy.apply(logits)


class _ProbabilityBce(torch.autograd.Function):
    """Floor the logarithms at minus 100 and the divisor at 1e-12, as torch does."""

    @staticmethod
    def forward(ctx, probs, target):
        ctx.save_for_backward(probs, target)
        p, t = probs.float(), target.float()
        return -t * p.log().clamp(min=-100) - (1 - t) * torch.log1p(-p).clamp(min=-100)

    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        probs, target = ctx.saved_tensors
        p = probs.float()
        return (grad * (p - target.float()) / (p * (1 - p)).clamp(min=1e-12)).to(probs.dtype), None


def probability_bce(input, target, weight=None, reduction="mean"):
    loss = _ProbabilityBce.apply(input, target.detach())
    return _finish(loss if weight is None else loss * weight.float(), reduction)


def _sound(kernel, op, dtype, order, limits):
    return {"name": kernel.__name__, "op": op, "dtype": dtype, "order": order, "limits": limits, "sound": kernel}


KERNELS = [
    _sound(recomputing_swiglu, "swiglu", "bfloat16", 1, {}),
    _sound(general_cross_entropy, "cross_entropy", "bfloat16", 2, {}),
    _sound(split_logsumexp, "logsumexp", "bfloat16", 1, {"nonempty": True}),
    _sound(striped_rms_norm, "rms_norm", "bfloat16", 1, {"range": [-1e15, 1e15]}),
    _sound(merged_layer_norm, "layer_norm", "float16", 1, {"nonempty": True}),
    _sound(vocab_tiled_head, "linear_cross_entropy", "bfloat16", 1, {"ndim": 2, "range": [-1e15, 1e15]}),
    _sound(teacher_kl, "kl_div", "bfloat16", 1, {"ndim": [2, 3], "frozen": "target"}),
    _sound(upcast_glu, "glu", "bfloat16", 2, {}),
    _sound(clipped_huber, "huber_loss", "float16", 1, {}),
    _sound(recomputing_entropy, "entropy", "bfloat16", 1, {}),
    _sound(probability_bce, "bce", "bfloat16", 1, {"frozen": "target"}),
]
