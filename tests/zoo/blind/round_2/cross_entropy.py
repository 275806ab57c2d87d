"""Cross-entropy and NLL kernels, emulated in torch. Each factory builds a kernel (bug=True) or its twin."""

import torch
import torch.nn.functional as F
from torch.autograd.function import once_differentiable

NEG_INF = float("-inf")


def _row_stats(x, block):
    """Online softmax over column blocks: the row maximum and the sum of exp(x - maximum), in float32."""
    m = torch.full((x.shape[0],), NEG_INF, dtype=torch.float32)
    d = torch.zeros_like(m)
    for tile in x.split(block, dim=1):
        tile = tile.float()
        m_new = torch.maximum(m, tile.amax(1))
        shift = m_new.masked_fill(m_new == NEG_INF, 0.0)
        d = d * (m - shift).exp() + (tile - shift[:, None]).exp().sum(1)
        m = m_new
    return m, d


def _probs(x, m, d):
    return (x.float() - m[:, None]).exp() / d[:, None]


def _labels(target, ignore_index):
    keep = target != ignore_index
    return keep, target.masked_fill(~keep, 0)


def _pick(x, y):
    return x.gather(1, y[:, None]).squeeze(1).float()


def _add_at(g, y, value):
    g[torch.arange(g.shape[0]), y] += value
    return g


def _reduce(rows, reduction, count):
    if reduction == "none":
        return rows
    return rows.sum() / count if reduction == "mean" else rows.sum()


def _row_scale(grad, keep, reduction, count):
    return torch.where(keep, grad.float() / count if reduction == "mean" else grad.float(), 0.0)


def make_epilogue(bug):
    class Kernel(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, target, ignore_index, reduction):
            keep, y = _labels(target, ignore_index)
            m, d = _row_stats(x, 32768)
            ctx.save_for_backward(x, y, keep, m, d)
            ctx.reduction = reduction
            return _reduce(torch.where(keep, m - _pick(x, y) + d.log(), 0.0), reduction, keep.sum())

        @staticmethod
        @once_differentiable
        def backward(ctx, grad):
            x, y, keep, m, d = ctx.saved_tensors
            scale = _row_scale(grad, keep, ctx.reduction, keep.sum())
            dx = (_probs(x, m, d) * scale[:, None]).to(x.dtype)
            # One lane patches the label's column after the main loop.
            patch = _pick(dx, y) - scale if bug else ((_pick(x, y) - m).exp() / d - 1) * scale
            dx.scatter_(1, y[:, None], patch.to(x.dtype)[:, None])
            return dx, None, None, None

    def cross_entropy(input, target, ignore_index=-100, reduction="mean"):
        return Kernel.apply(input, target, ignore_index, reduction)

    return cross_entropy


def make_precomputed(fault=None, block=32768):
    """The gradient is made in the forward pass; the backward pass only scales it."""

    class Kernel(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, target, ignore_index, reduction, smoothing):
            keep, y = _labels(target, ignore_index)
            m, d = _row_stats(x, block)
            rows = m - _pick(x, y) + d.log()
            g = _probs(x, m, d)
            if smoothing:
                rows = (1 - smoothing) * rows + smoothing * ((m[:, None] - x.float()).mean(1) + d.log())
                g -= smoothing / x.shape[1]
            _add_at(g, y, smoothing - 1.0)
            g *= _row_scale(torch.ones(()), keep, reduction, keep.sum())[:, None]
            if fault == "reuse_input":
                g = x.data.copy_(g)  # a raw store: the version counter does not move
            elif fault == "narrow_buffer":
                g = g.to(x.dtype)
            ctx.save_for_backward(g)
            ctx.dtype = x.dtype
            return _reduce(torch.where(keep, rows, 0.0), reduction, keep.sum())

        @staticmethod
        @once_differentiable
        def backward(ctx, grad):
            (g,) = ctx.saved_tensors
            scale = grad.reshape(-1, 1)
            if fault == "first_upstream":
                scale = scale[:1]
            dx = g.mul_(scale) if fault == "scale_saved" else g.float() * scale
            return dx.to(ctx.dtype), None, None, None, None

    def cross_entropy(input, target, ignore_index=-100, reduction="mean", label_smoothing=0.0):
        return Kernel.apply(input, target, ignore_index, reduction, label_smoothing)

    return cross_entropy


def make_smoothed(bug):
    class Kernel(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, target, ignore_index, reduction, smoothing):
            keep, y = _labels(target, ignore_index)
            m, d = _row_stats(x, 4096)
            live = torch.ones_like(keep) if bug else keep
            rows = torch.where(keep, m - _pick(x, y) + d.log(), 0.0) * (1 - smoothing)
            if smoothing:
                rows = rows + smoothing * torch.where(live, (m[:, None] - x).mean(1) + d.log(), 0.0)
            ctx.save_for_backward(x, y, keep, live, m, d)
            ctx.options = reduction, smoothing
            return _reduce(rows, reduction, keep.sum())

        @staticmethod
        @once_differentiable
        def backward(ctx, grad):
            x, y, keep, live, m, d = ctx.saved_tensors
            reduction, smoothing = ctx.options
            hard = _row_scale(grad, keep, reduction, keep.sum()) * (1 - smoothing)
            soft = _row_scale(grad, live, reduction, keep.sum()) * smoothing
            dx = _probs(x, m, d) * (hard + soft)[:, None] - soft[:, None] / x.shape[1]
            return _add_at(dx, y, -hard), None, None, None, None

    def cross_entropy(input, target, ignore_index=-100, reduction="mean", label_smoothing=0.0):
        return Kernel.apply(input, target, ignore_index, reduction, label_smoothing)

    return cross_entropy


def make_chunked(bug):
    def cross_entropy(input, target, ignore_index=-100):
        sums, counts = [], []
        for x, t in zip(input.split(1024), target.split(1024), strict=False):
            keep, y = _labels(t, ignore_index)
            sums.append(torch.where(keep, -_pick(x.log_softmax(1), y), 0.0).sum())
            counts.append(keep.sum())
        sums, counts = torch.stack(sums), torch.stack(counts)
        if bug:
            return (sums / counts.clamp(min=1)).mean()
        return sums.sum() / counts.sum()

    return cross_entropy


def make_soft(bug):
    class Kernel(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, p, reduction):
            m, d = _row_stats(x, 8192)
            nll = m[:, None] - x + d.log()[:, None]
            ctx.save_for_backward(x, p, m, d)
            ctx.reduction = reduction
            return _reduce(torch.where(p != 0, p * nll, 0.0).sum(1), reduction, x.shape[0])

        @staticmethod
        @once_differentiable
        def backward(ctx, grad):
            x, p, m, d = ctx.saved_tensors
            scale = grad / x.shape[0] if ctx.reduction == "mean" else grad
            mass = 1.0 if bug else p.sum(1, keepdim=True)
            return (_probs(x, m, d) * mass - p) * scale.reshape(-1, 1), None, None

    def cross_entropy(input, target, reduction="mean"):
        return Kernel.apply(input, target, reduction)

    return cross_entropy


def make_capped_lanes(bug):
    def load(x, softcap):
        width = x.shape[1]
        block = min(32768, max(1024, 1 << (width - 1).bit_length()))
        u = F.pad(x.float(), (0, -width % block), value=NEG_INF)
        if softcap:
            u = softcap * torch.tanh(u / softcap)
            if not bug:
                u[:, width:] = NEG_INF
        return u, block

    class Kernel(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, target, ignore_index, reduction, z_loss, softcap):
            keep, y = _labels(target, ignore_index)
            parts = []
            for xs, ys in zip(x.split(512), y.split(512), strict=False):
                u, block = load(xs, softcap)
                parts.append(torch.stack([*_row_stats(u, block), _pick(u, ys)]))
            m, d, chosen = torch.cat(parts, 1)
            rows = m - chosen + d.log() + z_loss * (m + d.log()).square()
            ctx.save_for_backward(x, y, keep, m, d)
            ctx.options = reduction, z_loss, softcap
            return _reduce(torch.where(keep, rows, 0.0), reduction, keep.sum())

        @staticmethod
        @once_differentiable
        def backward(ctx, grad):
            x, y, keep, m, d = ctx.saved_tensors
            reduction, z_loss, softcap = ctx.options
            u = x.float()
            if softcap:
                t = torch.tanh(u / softcap)
                u = softcap * t
            g = _add_at(_probs(u, m, d) * (1 + 2 * z_loss * (m + d.log()))[:, None], y, -1.0)
            if softcap:
                g *= 1 - t * t
            g *= _row_scale(grad, keep, reduction, keep.sum())[:, None]
            return g.to(x.dtype), None, None, None, None, None

    def cross_entropy_z_loss(input, target, ignore_index=-100, reduction="mean", z_loss=0.0, softcap=None):
        return Kernel.apply(input, target, ignore_index, reduction, z_loss, softcap)

    return cross_entropy_z_loss


def make_capped_chunks(bug):
    def cross_entropy_z_loss(
        input, target, ignore_index=-100, reduction="mean", label_smoothing=0.0, z_loss=0.0, softcap=None
    ):
        keep, labels = _labels(target, ignore_index)
        out = []
        for u, y in zip(input.split(2048), labels.split(2048), strict=False):
            if softcap:
                u = (u if bug else softcap) * torch.tanh(u / softcap)
            logp = u.log_softmax(1)
            rows = -_pick(logp, y)
            if label_smoothing:
                rows = (1 - label_smoothing) * rows - label_smoothing * logp.mean(1)
            if z_loss:
                rows = rows + z_loss * u.logsumexp(1).square()
            out.append(rows)
        return _reduce(torch.where(keep, torch.cat(out), 0.0), reduction, keep.sum())

    return cross_entropy_z_loss


def make_nll(fault=None):
    class Kernel(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, target, weight, ignore_index, reduction):
            keep, y = _labels(target, ignore_index)
            w = keep.float() if weight is None else weight.float()[y] * keep
            rows = torch.where(keep, -_pick(x, y) * w, 0.0)
            ctx.save_for_backward(target, keep, w)
            ctx.options = x.shape, x.dtype, reduction
            if reduction == "none":
                return rows.to(x.dtype)
            total = torch.zeros((), dtype=x.dtype if fault == "narrow_total" else torch.float32)
            for part in rows.split(256):  # one atomic add per program
                total += part.sum().to(total.dtype)
            return (total.float() / w.sum() if reduction == "mean" else total).to(x.dtype)

        @staticmethod
        @once_differentiable
        def backward(ctx, grad):
            target, keep, w = ctx.saved_tensors
            (n, c), dtype, reduction = ctx.options
            value = (-w * _row_scale(grad, keep, reduction, w.sum())).to(dtype)
            address = torch.arange(n) * c + target
            dx = torch.zeros(n * c, dtype=dtype)
            dx[address[keep]] = value[keep]
            if fault == "unmasked_store":  # ignored lanes store their zero too; those outside the buffer are lost
                stray = ~keep & (address >= 0) & (address < n * c)
                dx[address[stray]] = value[stray]
            return dx.view(n, c), None, None, None, None

    def nll_loss(input, target, weight=None, ignore_index=-100, reduction="mean"):
        return Kernel.apply(input, target, weight, ignore_index, reduction)

    return nll_loss


class _Weighted(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, target, weight, ignore_index, reduction, smoothing):
        keep, y = _labels(target, ignore_index)
        w = torch.ones(x.shape[1], dtype=torch.float32) if weight is None else weight.float()
        m, d = _row_stats(x, 16384)
        rows = (1 - smoothing) * w[y] * (m - _pick(x, y) + d.log())
        if smoothing:
            rows = rows + smoothing * ((m[:, None] - x.float() + d.log()[:, None]) * w).mean(1)
        total = (w[y] * keep).sum()
        ctx.save_for_backward(x, y, keep, w, m, d, total)
        ctx.options = reduction, smoothing
        return _reduce(torch.where(keep, rows, 0.0), reduction, total)

    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        x, y, keep, w, m, d, total = ctx.saved_tensors
        reduction, smoothing = ctx.options
        hard = (1 - smoothing) * w[y]
        g = _probs(x, m, d) * (hard + smoothing * w.mean())[:, None] - w * (smoothing / x.shape[1])
        g = _add_at(g, y, -hard) * _row_scale(grad, keep, reduction, total)[:, None]
        return g.to(x.dtype), None, None, None, None, None


def weighted_ce(input, target, weight=None, ignore_index=-100, reduction="mean", label_smoothing=0.0):
    return _Weighted.apply(input, target, weight, ignore_index, reduction, label_smoothing)


class _SplitVocab(torch.autograd.Function):
    """One logsumexp per vocabulary split, merged on the host; the backward pass writes over the logits."""

    @staticmethod
    def forward(ctx, x, target, ignore_index):
        keep, y = _labels(target, ignore_index)
        lse = torch.stack([part.float().logsumexp(1) for part in x.split(32768, 1)], 1).logsumexp(1)
        ctx.save_for_backward(x, y, keep, lse)
        return torch.where(keep, lse - _pick(x, y), 0.0)

    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        x, y, keep, lse = ctx.saved_tensors
        g = _add_at((x.float() - lse[:, None]).exp(), y, -1.0) * torch.where(keep, grad, 0.0)[:, None]
        return x.data.copy_(g), None, None


def split_vocab_ce(input, target, ignore_index=-100):
    return _SplitVocab.apply(input, target, ignore_index)


def mixup_ce(input, target, reduction="mean", label_smoothing=0.0):
    p = target * (1 - label_smoothing) + label_smoothing / input.shape[1]
    rows = -(p * input.log_softmax(1)).sum(1)
    return _reduce(rows, reduction, rows.numel())


def spatial_nll(input, target, weight=None, ignore_index=-100, reduction="mean"):
    keep, y = _labels(target, ignore_index)
    w = keep.to(input.dtype) if weight is None else weight[y] * keep
    axis = min(1, input.ndim - 1)
    chosen = input.gather(axis, y.unsqueeze(axis)).squeeze(axis)
    return _reduce(torch.where(keep, -chosen, 0.0) * w, reduction, w.sum())


ROWS = {"ndim": 2, "nonempty": True}
INDICES = {**ROWS, "form": "indices"}
CLASS_WEIGHT = {"frozen": ["weight"]}

KERNELS = [
    {
        "name": "ce_epilogue",
        "op": "cross_entropy",
        "dtype": "bfloat16",
        "faulty": make_epilogue(True),
        "sound": make_epilogue(False),
        "limits": INDICES,
        "order": 1,
        "fault": "The label's gradient is patched from the already rounded probability, so confident rows get noise.",
        "source": "linkedin/Liger-Kernel, PR 1419",
    },
    {
        "name": "ce_token_losses",
        "op": "cross_entropy",
        "dtype": "bfloat16",
        "faulty": make_precomputed("first_upstream", 16384),
        "sound": make_precomputed(None, 16384),
        "limits": INDICES,
        "order": 1,
        "fault": "With reduction none every row is scaled by the first row's upstream gradient.",
        "source": "NVIDIA/TransformerEngine, PR 2139",
    },
    {
        "name": "ce_low_memory",
        "op": "cross_entropy",
        "dtype": "bfloat16",
        "faulty": make_precomputed("reuse_input"),
        "sound": make_precomputed("narrow_buffer"),
        "limits": {**INDICES, "contiguous": True},
        "order": 1,
        "fault": "The forward pass silently stores the gradient over the caller's logits.",
        "source": "linkedin/Liger-Kernel, PR 1251",
    },
    {
        "name": "ce_amp",
        "op": "cross_entropy",
        "dtype": "float16",
        "faulty": make_precomputed("narrow_buffer", 8192),
        "sound": make_precomputed(None, 8192),
        "limits": INDICES,
        "order": 1,
        "fault": "The intermediate gradient is kept in float16, so it underflows before the loss scale reaches it.",
        "source": "NVIDIA/TransformerEngine, PR 3193 (adapted to float16)",
    },
    {
        "name": "ce_one_pass",
        "op": "cross_entropy",
        "dtype": "float32",
        "faulty": make_precomputed("scale_saved", 4096),
        "sound": make_precomputed(None, 4096),
        "limits": INDICES,
        "order": 1,
        "fault": "The backward pass scales the saved gradient in place, so a second pass over a retained graph fails.",
        "source": "Dao-AILab/quack, PR 209 (adapted from linear cross-entropy)",
    },
    {
        "name": "ce_smoothed",
        "op": "cross_entropy",
        "dtype": "float32",
        "faulty": make_smoothed(True),
        "sound": make_smoothed(False),
        "limits": INDICES,
        "order": 1,
        "fault": "The uniform part of label smoothing also counts ignored rows.",
        "source": "pytorch/pytorch, issue 73205",
    },
    {
        "name": "ce_chunked",
        "op": "cross_entropy",
        "dtype": "float32",
        "faulty": make_chunked(True),
        "sound": make_chunked(False),
        "limits": INDICES,
        "order": 2,
        "fault": "The loss is averaged over chunks, not over all kept tokens.",
        "source": "meta-pytorch/torchtune, issue 1865 (adapted from the distillation loss)",
    },
    {
        "name": "ce_soft",
        "op": "cross_entropy",
        "dtype": "float32",
        "faulty": make_soft(True),
        "sound": make_soft(False),
        "limits": {**ROWS, "form": "probabilities", "frozen": ["target"]},
        "order": 1,
        "fault": "The backward pass assumes each target row sums to 1, though the forward pass does not.",
        "source": "NVIDIA-NeMo/Automodel, PR 2428 (review)",
    },
    {
        "name": "z_loss_lanes",
        "op": "cross_entropy_z_loss",
        "dtype": "bfloat16",
        "faulty": make_capped_lanes(True),
        "sound": make_capped_lanes(False),
        "limits": ROWS,
        "order": 1,
        "fault": "The softcap turns padding lanes from -inf into -softcap, and they join the normaliser.",
        "source": "unslothai/unsloth, PR 10616",
    },
    {
        "name": "z_loss_chunks",
        "op": "cross_entropy_z_loss",
        "dtype": "float32",
        "faulty": make_capped_chunks(True),
        "sound": make_capped_chunks(False),
        "limits": ROWS,
        "order": 2,
        "fault": "The softcap multiplies the tanh by the logits instead of by the cap.",
        "source": "unslothai/unsloth-zoo, PR 593",
    },
    {
        "name": "nll_atomic",
        "op": "nll_loss",
        "dtype": "bfloat16",
        "faulty": make_nll("narrow_total"),
        "sound": make_nll(),
        "limits": {**ROWS, **CLASS_WEIGHT},
        "order": 1,
        "fault": "The running total over row blocks is held in bfloat16.",
        "source": "pytorch/pytorch, PR 24457",
    },
    {
        "name": "nll_scatter",
        "op": "nll_loss",
        "dtype": "float32",
        "faulty": make_nll("unmasked_store"),
        "sound": make_nll(),
        "limits": {**ROWS, **CLASS_WEIGHT},
        "order": 1,
        "fault": "Ignored rows store a zero at an address built from ignore_index, wiping another row's gradient.",
        "source": "flagos-ai/FlagGems, issue 5025",
    },
    {
        "name": "ce_weighted",
        "op": "cross_entropy",
        "dtype": "bfloat16",
        "sound": weighted_ce,
        "limits": {**INDICES, **CLASS_WEIGHT},
        "order": 1,
    },
    {
        "name": "ce_split_vocab",
        "op": "cross_entropy",
        "dtype": "bfloat16",
        "sound": split_vocab_ce,
        "limits": {**INDICES, "contiguous": True, "overwrites": True, "single_backward": True},
        "order": 1,
    },
    {
        "name": "ce_mixup",
        "op": "cross_entropy",
        "dtype": "float32",
        "sound": mixup_ce,
        "limits": {**ROWS, "form": "probabilities"},
        "order": 2,
    },
    {
        "name": "nll_spatial",
        "op": "nll_loss",
        "dtype": "float32",
        "sound": spatial_nll,
        "limits": CLASS_WEIGHT,
        "order": 2,
    },
]
