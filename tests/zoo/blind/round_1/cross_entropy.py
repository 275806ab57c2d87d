"""Cross-entropy, z-loss and NLL kernels: one program per row, emulated with all rows at once."""

import torch
from torch.autograd import Function
from torch.autograd.function import once_differentiable

NEG_INF = float("-inf")


def _online(blocks, rows):
    """Running maximum and sum of exponentials over float32 column blocks."""
    m, s = torch.full((rows,), NEG_INF, dtype=torch.float32), torch.zeros(rows, dtype=torch.float32)
    for b in blocks:
        new = torch.maximum(m, b.amax(1))
        shift = torch.where(new == NEG_INF, 0.0, new)
        s = s * (m - shift).exp() + (b - shift[:, None]).exp().sum(1)
        m = new
    return m, s


def _stats(x, block):
    return _online((b.float() for b in x.split(block, 1)), len(x))


def _labels(target, ignore_index):
    valid = target != ignore_index
    return valid, torch.where(valid, target, 0)


def _pick(x, y):
    return x.gather(1, y[:, None])[:, 0].float()


def _probs(x, m, s):
    return (x.float() - m[:, None]).exp_().div_(s[:, None])


def _reduce(loss, denom, reduction):
    if reduction == "none":
        return loss
    return loss.sum() / denom if reduction == "mean" else loss.sum()


def _row_scale(grad, valid, denom, reduction):
    return torch.where(valid, grad / denom if reduction == "mean" else grad, 0.0)[:, None]


def _rows_loss(x, y, m, s, smoothing):
    loss = s.log() - (1 - smoothing) * (_pick(x, y) - m)
    if smoothing:
        loss -= smoothing * (x.float() - m[:, None]).mean(1)
    return loss


def _rows_grad(x, y, m, s, smoothing):
    d = _probs(x, m, s)
    d[torch.arange(len(y)), y] -= 1 - smoothing
    return d.sub_(smoothing / x.shape[1]) if smoothing else d


def make_single_pass(patch_stored=False, narrow_buffer=True):
    """The gradient is written during the forward pass; backward only rescales it."""

    class Kernel(Function):
        @staticmethod
        def forward(ctx, x, target, ignore_index, reduction):
            valid, y = _labels(target, ignore_index)
            m, s = _stats(x, 32768)
            n = valid.sum()
            scale = _row_scale(torch.tensor(1.0), valid, n, reduction)
            buf = (_probs(x, m, s) * scale).to(x.dtype if narrow_buffer else torch.float32)
            if patch_stored:
                true_class = _pick(buf, y) - scale[:, 0]
            else:
                true_class = ((_pick(x, y) - m).exp() / s - 1) * scale[:, 0]
            buf.scatter_(1, y[:, None], true_class[:, None].to(buf.dtype))
            ctx.save_for_backward(buf)
            ctx.dtype = x.dtype
            return _reduce(torch.where(valid, _rows_loss(x, y, m, s, 0.0), 0.0), n, reduction)

        @staticmethod
        @once_differentiable
        def backward(ctx, grad):
            (buf,) = ctx.saved_tensors
            return (buf.float() * grad.reshape(-1, 1)).to(ctx.dtype), None, None, None

    def cross_entropy(input, target, ignore_index=-100, reduction="mean"):
        return Kernel.apply(input, target, ignore_index, reduction)

    return cross_entropy


def make_two_pass(block, smooth_ignored=False, unit_strides=False, inplace=False):
    """Per-row losses from the kernel, reduced by the wrapper; backward recomputes the softmax."""

    class Kernel(Function):
        @staticmethod
        def forward(ctx, x, target, ignore_index, smoothing):
            if not unit_strides:
                x, target = x.contiguous(), target.contiguous()
            x, target = x.as_strided(x.shape, (x.stride(0), 1)), target.as_strided(target.shape, (1,))
            valid, y = _labels(target, ignore_index)
            m, s = _stats(x, block)
            loss = torch.where(valid, (1 - smoothing) * (s.log() - (_pick(x, y) - m)), 0.0)
            smoothed = torch.ones_like(valid) if smooth_ignored else valid
            if smoothing:
                loss += torch.where(smoothed, smoothing * (s.log() - (x.float() - m[:, None]).mean(1)), 0.0)
            ctx.save_for_backward(x, y, valid, smoothed, m, s)
            ctx.smoothing = smoothing
            return loss

        @staticmethod
        @once_differentiable
        def backward(ctx, grad):
            x, y, valid, smoothed, m, s = ctx.saved_tensors
            hard, soft = valid.float() * (1 - ctx.smoothing), smoothed.float() * ctx.smoothing
            grad = torch.where(smoothed, grad, 0.0)
            dx = x.data if inplace else torch.empty(x.shape, dtype=x.dtype)
            for lo in range(0, x.shape[1], block):
                d = _probs(x[:, lo : lo + block], m, s).mul_((hard + soft)[:, None])
                d -= torch.where(torch.arange(lo, lo + d.shape[1]) == y[:, None], hard[:, None], 0.0)
                d -= soft[:, None] / x.shape[1]
                dx[:, lo : lo + block] = d.mul_(grad[:, None])
            return dx, None, None, None

    def cross_entropy(input, target, ignore_index=-100, reduction="mean", label_smoothing=0.0):
        loss = Kernel.apply(input, target, ignore_index, label_smoothing)
        return _reduce(loss, (target != ignore_index).sum(), reduction)

    return cross_entropy


def make_row_chunks(chunk, mean_of_means=False, unscaled_chunks=False):
    """Only one chunk of rows is widened to float32 at a time."""

    class Kernel(Function):
        @staticmethod
        def forward(ctx, x, target, ignore_index, reduction, smoothing):
            valid, y = _labels(target, ignore_index)
            n, chunks = valid.sum(), -(-len(x) // chunk)
            loss, m, s, denom = (torch.empty(len(x), dtype=torch.float32) for _ in range(4))
            for lo in range(0, len(x), chunk):
                r = slice(lo, lo + chunk)
                m[r], s[r] = _stats(x[r], 16384)
                loss[r] = torch.where(valid[r], _rows_loss(x[r], y[r], m[r], s[r], smoothing), 0.0)
                denom[r] = valid[r].sum().clamp(min=1) * chunks if mean_of_means else n
            ctx.save_for_backward(x, y, valid, m, s, denom)
            ctx.options = "sum" if unscaled_chunks and chunks > 1 else reduction, smoothing
            if reduction == "none":
                return loss
            return (loss / denom).sum() if reduction == "mean" else loss.sum()

        @staticmethod
        @once_differentiable
        def backward(ctx, grad):
            x, y, valid, m, s, denom = ctx.saved_tensors
            reduction, smoothing = ctx.options
            scale, dx = _row_scale(grad, valid, denom, reduction), torch.empty_like(x)
            for lo in range(0, len(x), chunk):
                r = slice(lo, lo + chunk)
                dx[r] = _rows_grad(x[r], y[r], m[r], s[r], smoothing).mul_(scale[r])
            return dx, None, None, None, None

    def cross_entropy(input, target, ignore_index=-100, reduction="mean", label_smoothing=0.0):
        return Kernel.apply(input, target, ignore_index, reduction, label_smoothing)

    return cross_entropy


def make_weighted(count_ignored=False):
    class Kernel(Function):
        @staticmethod
        def forward(ctx, x, target, weight, ignore_index, reduction, smoothing):
            valid, y = _labels(target, ignore_index)
            w = torch.ones(x.shape[1], dtype=torch.float32) if weight is None else weight.float()
            m, s = _stats(x, 8192)
            loss = (1 - smoothing) * w[y] * (s.log() - (_pick(x, y) - m))
            if smoothing:
                loss += smoothing * ((s.log()[:, None] - (x.float() - m[:, None])) * w).mean(1)
            total = w[y].sum() if count_ignored and weight is not None else (w[y] * valid).sum()
            ctx.save_for_backward(x, y, valid, w, m, s, total)
            ctx.options = reduction, smoothing
            return _reduce(torch.where(valid, loss, 0.0), total, reduction)

        @staticmethod
        @once_differentiable
        def backward(ctx, grad):
            x, y, valid, w, m, s, total = ctx.saved_tensors
            reduction, smoothing = ctx.options
            hard = (1 - smoothing) * w[y]
            d = _probs(x, m, s).mul_((hard + smoothing * w.mean())[:, None])
            d[torch.arange(len(y)), y] -= hard
            d -= smoothing / len(w) * w
            return d.mul_(_row_scale(grad, valid, total, reduction)).to(x.dtype), None, None, None, None, None

    def cross_entropy(input, target, weight=None, ignore_index=-100, reduction="mean", label_smoothing=0.0):
        return Kernel.apply(input, target, weight, ignore_index, reduction, label_smoothing)

    return cross_entropy


def make_sharded(local_smoothing=False, shard=16384):
    """Vocabulary-parallel form: each shard works alone, and the loops stand for the all-reduces."""

    class Kernel(Function):
        @staticmethod
        def forward(ctx, x, target, ignore_index, smoothing):
            valid, y = _labels(target, ignore_index)
            parts = x.split(shard, 1)
            m = torch.stack([p.amax(1) for p in parts]).amax(0).float()
            s, picked, shifted = torch.zeros_like(m), torch.zeros_like(m), []
            for rank, p in enumerate(parts):
                z, local = p.float() - m[:, None], y - rank * shard
                here = (local >= 0) & (local < p.shape[1])
                picked += torch.where(here, _pick(z, local * here), 0.0)
                shifted.append(z.sum(1))
                s += z.exp_().sum(1)
            loss = s.log() - (1 - smoothing) * picked
            ctx.vocab = parts[0].shape[1] if local_smoothing else x.shape[1]
            if smoothing:
                loss -= smoothing * (shifted[0] if local_smoothing else sum(shifted)) / ctx.vocab
            ctx.save_for_backward(x, y, valid, m, s)
            ctx.smoothing = smoothing
            return torch.where(valid, loss, 0.0)

        @staticmethod
        @once_differentiable
        def backward(ctx, grad):
            x, y, valid, m, s = ctx.saved_tensors
            d = _probs(x, m, s)
            d[torch.arange(len(y)), y] -= 1 - ctx.smoothing
            d -= ctx.smoothing / ctx.vocab
            return d.mul_(torch.where(valid, grad, 0.0)[:, None]).to(x.dtype), None, None, None

    def cross_entropy(input, target, ignore_index=-100, reduction="mean", label_smoothing=0.0):
        loss = Kernel.apply(input, target, ignore_index, label_smoothing)
        return _reduce(loss, (target != ignore_index).sum(), reduction)

    return cross_entropy


def make_soft(assume_unit_mass=False):
    class Kernel(Function):
        @staticmethod
        def forward(ctx, x, p):
            m, s = _stats(x, 4096)
            dot, mass = torch.zeros_like(m), torch.zeros_like(m)
            for xb, pb in zip(x.split(4096, 1), p.split(4096, 1), strict=True):
                pb = pb.float()
                dot += torch.where(pb == 0, 0.0, pb * (xb.float() - m[:, None])).sum(1)
                mass += pb.sum(1)
            ctx.save_for_backward(x, p, m, s, mass)
            return mass * s.log() - dot

        @staticmethod
        @once_differentiable
        def backward(ctx, grad):
            x, p, m, s, mass = ctx.saved_tensors
            d = _probs(x, m, s)
            if not assume_unit_mass:
                d *= mass[:, None]
            return d.sub_(p.float()).mul_(grad[:, None]).to(x.dtype), None

    def cross_entropy(input, target, reduction="mean"):
        return _reduce(Kernel.apply(input, target), len(input), reduction)

    return cross_entropy


def make_z_loss(block, cap_padding=False, unscaled_penalty=False):
    def cap(x, softcap):
        return x.float() if softcap is None else softcap * torch.tanh(x.float() / softcap)

    def tiles(x, softcap):
        lanes = min(block, 1 << (x.shape[1] - 1).bit_length())
        for b in x.split(lanes, 1):
            u = cap(torch.nn.functional.pad(b, (0, lanes - b.shape[1]), value=NEG_INF), softcap)
            if not cap_padding:
                u[:, b.shape[1] :] = NEG_INF
            yield u

    class Kernel(Function):
        @staticmethod
        def forward(ctx, x, target, ignore_index, reduction, smoothing, z_loss, softcap):
            valid, y = _labels(target, ignore_index)
            m, s = _online(tiles(x, softcap), len(x))
            loss = _rows_loss(cap(x, softcap), y, m, s, smoothing)
            if z_loss:
                loss += z_loss * (m + s.log()).square()
            ctx.save_for_backward(x, y, valid, m, s)
            ctx.options = reduction, smoothing, z_loss, softcap
            return _reduce(torch.where(valid, loss, 0.0), valid.sum(), reduction)

        @staticmethod
        @once_differentiable
        def backward(ctx, grad):
            x, y, valid, m, s = ctx.saved_tensors
            reduction, smoothing, z_loss, softcap = ctx.options
            u = cap(x, softcap)
            d = _rows_grad(u, y, m, s, smoothing).mul_(_row_scale(grad, valid, valid.sum(), reduction))
            if z_loss:
                scale = _row_scale(torch.ones_like(grad) if unscaled_penalty else grad, valid, valid.sum(), reduction)
                d += _probs(u, m, s).mul_(2 * z_loss * (m + s.log())[:, None] * scale)
            if softcap is not None:
                d *= 1 - (u / softcap).square()
            return d.to(x.dtype), None, None, None, None, None, None

    def cross_entropy_z_loss(
        input, target, ignore_index=-100, reduction="mean", label_smoothing=0.0, z_loss=0.0, softcap=None
    ):
        return Kernel.apply(input, target, ignore_index, reduction, label_smoothing, z_loss, softcap)

    return cross_entropy_z_loss


def make_nll(narrow_totals=False):
    class Kernel(Function):
        @staticmethod
        def forward(ctx, x, target, weight, ignore_index, reduction):
            valid, y = _labels(target, ignore_index)
            w = valid.float() if weight is None else weight.float()[y] * valid
            loss = torch.where(valid, -w * _pick(x, y), 0.0)
            totals = torch.zeros(2, dtype=torch.float32)
            for part in torch.stack([loss, w]).split(1024, 1):
                totals += part.sum(1)
            if narrow_totals:
                totals = totals.to(x.dtype).float()
            ctx.save_for_backward(y, valid, w, totals[1].clone())
            ctx.options = x.shape, x.dtype, reduction
            if reduction == "none":
                return loss
            return totals[0] / totals[1] if reduction == "mean" else totals[0].clone()

        @staticmethod
        @once_differentiable
        def backward(ctx, grad):
            y, valid, w, total = ctx.saved_tensors
            shape, dtype, reduction = ctx.options
            value = -w[:, None] * _row_scale(grad, valid, total, reduction)
            return torch.zeros(shape, dtype=dtype).scatter_(1, y[:, None], value.to(dtype)), None, None, None, None

    def nll_loss(input, target, weight=None, ignore_index=-100, reduction="mean"):
        return Kernel.apply(input, target, weight, ignore_index, reduction)

    return nll_loss


INDICES = {"ndim": 2, "form": "indices"}
SOFT = {"ndim": 2, "form": "probabilities", "frozen": ["target"]}

# fmt: off
KERNELS = [
    {"name": "ce_single_pass_bf16", "op": "cross_entropy", "dtype": "bfloat16", "limits": INDICES, "order": 1,
         "faulty": make_single_pass(patch_stored=True), "sound": make_single_pass(),
         "fault": "The true class's probability is rounded to bfloat16 before one is subtracted, "
               "so the gradient of confident rows is mostly rounding error.",
         "source": "Liger-Kernel, PR 1329"},
    {"name": "ce_single_pass_fp16", "op": "cross_entropy", "dtype": "float16", "limits": INDICES, "order": 1,
         "faulty": make_single_pass(), "sound": make_single_pass(narrow_buffer=False),
         "fault": "The gradient is parked in the input's 16-bit type before the upstream gradient is applied, "
               "so small entries underflow whatever the loss scale.",
         "source": "TransformerEngine, PRs 2325 and 3193 (reported for bfloat16)"},
    {"name": "ce_smoothing_bf16", "op": "cross_entropy", "dtype": "bfloat16", "limits": INDICES, "order": 1,
         "faulty": make_two_pass(4096, smooth_ignored=True), "sound": make_two_pass(4096),
         "fault": "Ignored rows still contribute the uniform part of the label-smoothed loss and its gradient.",
         "source": "PyTorch, issue 73205"},
    {"name": "ce_row_chunks_bf16", "op": "cross_entropy", "dtype": "bfloat16", "order": 1,
         "limits": dict(INDICES, nonempty=True),
         "faulty": make_row_chunks(4096, unscaled_chunks=True), "sound": make_row_chunks(4096),
         "fault": "Once the rows need more than one chunk, the mean's gradient is not divided by the token count.",
         "source": "ROCm aiter, PR 5165 (review)"},
    {"name": "ce_two_pass_fp32", "op": "cross_entropy", "dtype": "float32", "limits": INDICES, "order": 1,
         "faulty": make_two_pass(16384, unit_strides=True), "sound": make_two_pass(16384),
         "fault": "Labels and vocabulary columns are read with unit stride, so strided views give wrong results.",
         "source": "unsloth, PR 10713"},
    {"name": "ce_row_chunks_fp32", "op": "cross_entropy", "dtype": "float32", "order": 1,
         "limits": dict(INDICES, nonempty=True),
         "faulty": make_row_chunks(1024, mean_of_means=True), "sound": make_row_chunks(1024),
         "fault": "The mean is a mean of chunk means, which misweights short or heavily padded chunks.",
         "source": "torchtune, issue 1865"},
    {"name": "ce_weighted_fp32", "op": "cross_entropy", "dtype": "float32", "limits": INDICES, "order": 1,
         "faulty": make_weighted(count_ignored=True), "sound": make_weighted(),
         "fault": "With class weights, the mean's denominator sums the gathered weights before ignored rows are masked.",
         "source": "burn, issue 5568"},
    {"name": "ce_sharded_fp32", "op": "cross_entropy", "dtype": "float32", "limits": INDICES, "order": 1,
         "faulty": make_sharded(local_smoothing=True), "sound": make_sharded(),
         "fault": "Label smoothing uses one shard's size and mean log-probability in place of the whole vocabulary's.",
         "source": "Megatron-LM, issues 737 and 7464"},
    {"name": "ce_soft_fp32", "op": "cross_entropy", "dtype": "float32", "limits": SOFT, "order": 1,
         "faulty": make_soft(assume_unit_mass=True), "sound": make_soft(),
         "fault": "Backward drops the sum(target) factor that forward has, so truncated or zeroed target rows "
               "get a wrong gradient.",
         "source": "NVIDIA-NeMo Automodel, PR 2428 (review)"},
    {"name": "zloss_bf16", "op": "cross_entropy_z_loss", "dtype": "bfloat16", "limits": {"ndim": 2}, "order": 1,
         "faulty": make_z_loss(32768, cap_padding=True), "sound": make_z_loss(32768),
         "fault": "The soft cap turns the -inf padding lanes into -softcap, and they take part in the normaliser.",
         "source": "unsloth, PR 10616"},
    {"name": "zloss_fp32", "op": "cross_entropy_z_loss", "dtype": "float32", "limits": {"ndim": 2}, "order": 1,
         "faulty": make_z_loss(8192, unscaled_penalty=True), "sound": make_z_loss(8192),
         "fault": "The logit penalty's gradient is not multiplied by the upstream gradient.",
         "source": "flash-linear-attention, PR 963 (there an L2 logit penalty)"},
    {"name": "nll_fp16", "op": "nll_loss", "dtype": "float16", "limits": {"ndim": 2}, "order": 1,
         "faulty": make_nll(narrow_totals=True), "sound": make_nll(),
         "fault": "The summed loss and total weight are stored in float16 before dividing, and overflow on big batches.",
         "source": "PyTorch, issues 85791 and 61523"},
    {"name": "ce_inplace_backward_bf16", "op": "cross_entropy", "dtype": "bfloat16", "order": 1,
         "limits": dict(INDICES, contiguous=True, overwrites=True, single_backward=True),
         "sound": make_two_pass(8192, inplace=True)},
    {"name": "ce_weighted_fp16", "op": "cross_entropy", "dtype": "float16", "limits": INDICES, "order": 1,
         "sound": make_weighted()},
    {"name": "ce_soft_bf16", "op": "cross_entropy", "dtype": "bfloat16", "limits": SOFT, "order": 1, "sound": make_soft()},
    {"name": "nll_fp32", "op": "nll_loss", "dtype": "float32", "limits": {"ndim": 2}, "order": 1, "sound": make_nll()},
]
# fmt: on
