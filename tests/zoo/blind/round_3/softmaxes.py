"""The softmax family: softmax, log-softmax, logsumexp, entropy and per-token log-probabilities."""

import torch
import torch.nn.functional as F
from torch.autograd.function import once_differentiable

LANES = 1024
CHUNK_ELEMENTS = 1 << 18


def _along(kernel, tensor, dim):
    """Runs a kernel on rows along one axis of a tensor."""
    moved = torch.atleast_1d(tensor).movedim(dim, -1)
    rows = kernel(moved.reshape(-1, moved.shape[-1]))
    return rows.reshape(moved.shape).movedim(-1, dim).reshape(tensor.shape)


def _rows_per_chunk(width):
    return max(1, CHUNK_ELEMENTS // width)


def make_online_softmax(faulty):
    def statistics(x):
        if x.shape[1] <= LANES:
            top = x.amax(1, keepdim=True)
            return top, (x - top).exp().sum(1, keepdim=True)
        top = x.new_full((x.shape[0], LANES), -torch.inf)
        total = torch.zeros_like(top)
        for tile in F.pad(x, (0, -x.shape[1] % LANES), value=-torch.inf).split(LANES, 1):
            new_top = torch.maximum(top, tile)
            update = total * (top - new_top).exp() + (tile - new_top).exp()
            total = update if faulty else torch.where(new_top == -torch.inf, total, update)
            top = new_top
        row_top = top.amax(1, keepdim=True)
        return row_top, (total * (top - row_top).exp()).sum(1, keepdim=True)

    class OnlineSoftmax(torch.autograd.Function):
        """One pass for short rows; on long rows each lane keeps a running maximum and sum."""

        @staticmethod
        def forward(ctx, rows):
            x = rows.float()
            top, total = statistics(x)
            ctx.save_for_backward(rows, top, total)
            return ((x - top).exp() / total).to(rows.dtype)

        @staticmethod
        @once_differentiable
        def backward(ctx, grad):
            rows, top, total = ctx.saved_tensors
            probs, grad = (rows.float() - top).exp() / total, grad.float()
            return (probs * (grad - (grad * probs).sum(1, keepdim=True))).to(rows.dtype)

    def softmax(input, dim=-1):
        return _along(OnlineSoftmax.apply, input, dim)

    return softmax


def make_tiled_log_softmax(faulty):
    class TiledLogSoftmax(torch.autograd.Function):
        @staticmethod
        def forward(ctx, rows):
            shifted = rows - rows.amax(1, keepdim=True)
            out = shifted - shifted.exp().sum(1, keepdim=True).log()
            ctx.save_for_backward(out)
            return out

        @staticmethod
        @once_differentiable
        def backward(ctx, grad):
            (out,) = ctx.saved_tensors
            registers = grad.new_zeros(grad.shape[0], min(LANES, grad.shape[1]))
            partials = []
            for tile in grad.split(LANES, 1):
                registers[:, : tile.shape[1]] = tile
                if not faulty:
                    registers[:, tile.shape[1] :] = 0.0
                partials.append(registers.sum(1))
            return grad - out.exp() * torch.stack(partials, 1).sum(1, keepdim=True)

    def log_softmax(input, dim=-1):
        return _along(TiledLogSoftmax.apply, input, dim)

    return log_softmax


def make_entropy(faulty):
    def distribution(chunk):
        shifted = chunk.float() - chunk.amax(1, keepdim=True).float()
        log_probs = shifted - shifted.exp().sum(1, keepdim=True).log()
        probs = log_probs.exp()
        return probs, log_probs if faulty else log_probs.masked_fill(probs == 0, 0.0)

    class Entropy(torch.autograd.Function):
        @staticmethod
        def forward(ctx, rows):
            parts = (distribution(chunk) for chunk in rows.split(_rows_per_chunk(rows.shape[1])))
            out = torch.cat([-(probs * log_probs).sum(1) for probs, log_probs in parts])
            ctx.save_for_backward(rows, out)
            return out

        @staticmethod
        @once_differentiable
        def backward(ctx, grad):
            rows, out = ctx.saved_tensors
            step, pieces = _rows_per_chunk(rows.shape[1]), []
            for chunk, value, upstream in zip(rows.split(step), out.split(step), grad.split(step)):
                probs, log_probs = distribution(chunk)
                pieces.append((-probs * (log_probs + value[:, None]) * upstream[:, None]).to(rows.dtype))
            return torch.cat(pieces)

    def entropy(logits):
        return Entropy.apply(logits.reshape(-1, logits.shape[-1])).reshape(logits.shape[:-1])

    return entropy


def make_selective(faulty):
    def token_log_probs(logits, index):
        rows, step, pieces = logits.reshape(-1, logits.shape[-1]), _rows_per_chunk(logits.shape[-1]), []
        for chunk, ids in zip(rows.split(step), index.reshape(-1, 1).split(step)):
            x = chunk.float()
            top = x.detach().amax(1, keepdim=True)
            rest = (x - top).exp().sum(1, keepdim=True).log()
            if faulty:
                pieces.append(x.gather(1, ids) - (top + rest).to(logits.dtype).float())
            else:
                pieces.append((x.gather(1, ids) - top) - rest)
        return torch.cat(pieces).reshape(index.shape)

    return token_log_probs


class _SplitLogSumExp(torch.autograd.Function):
    """Each block of a row reduces on its own; a second stage merges the blocks."""

    @staticmethod
    def forward(ctx, rows):
        block = min(LANES, rows.shape[1])
        x = F.pad(rows.float(), (0, -rows.shape[1] % block), value=-torch.inf).reshape(rows.shape[0], -1, block)
        tops = x.amax(2)
        sums = (x - tops.masked_fill(tops.isinf(), 0.0)[:, :, None]).exp().sum(2)
        top = tops.amax(1, keepdim=True)
        top = top.masked_fill(top.isinf(), 0.0)
        total = (sums * (tops - top).clamp(max=0).exp()).sum(1, keepdim=True)
        ctx.save_for_backward(rows, top, total)
        return (top + total.log())[:, 0].to(rows.dtype)

    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        rows, top, total = ctx.saved_tensors
        probs = (rows.float() - top).exp() / total.masked_fill(total == 0, 1.0)
        return (probs * grad.float()[:, None]).to(rows.dtype)


def split_logsumexp(input, dim, keepdim=False):
    x = torch.atleast_1d(input)
    axes = sorted(axis % x.dim() for axis in ([dim] if isinstance(dim, int) else dim))
    kept = [axis for axis in range(x.dim()) if axis not in axes]
    out = _SplitLogSumExp.apply(x.permute(kept + axes).flatten(len(kept)).unsqueeze(0).flatten(0, -2))
    shape = [1 if axis in axes else size for axis, size in enumerate(input.shape) if keepdim or axis in kept]
    return out.reshape(shape)


class _PolicyLogProbs(torch.autograd.Function):
    """Sums the other tokens apart from the chosen one, which keeps a confident token's gradient accurate."""

    @staticmethod
    def forward(ctx, logits, index):
        top = logits.amax(-1, keepdim=True)
        chosen = logits.gather(-1, index) - top
        others = (logits - top).exp().scatter_(-1, index, 0.0).sum(-1, keepdim=True)
        ctx.save_for_backward(logits, index, top, chosen, others)
        return chosen - torch.where(chosen == 0, others.log1p(), (others + chosen.exp()).log())

    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        logits, index, top, chosen, others = ctx.saved_tensors
        slope = (logits - top).exp().neg_().scatter_(-1, index, others)
        return slope * (grad / (others + chosen.exp())), None


def policy_log_probs(logits, index):
    return _PolicyLogProbs.apply(logits, index.unsqueeze(-1)).squeeze(-1)


KERNELS = [
    {
        "name": "softmax_online",
        "op": "softmax",
        "dtype": "bfloat16",
        "faulty": make_online_softmax(True),
        "sound": make_online_softmax(False),
        "limits": {"nonempty": True},
        "order": 1,
        "fault": "On long rows a lane that has seen only -inf computes -inf minus -inf, and the row becomes NaN.",
        "source": "flagos-ai/FlagGems, PR 330",
    },
    {
        "name": "log_softmax_tiled",
        "op": "log_softmax",
        "dtype": "float32",
        "faulty": make_tiled_log_softmax(True),
        "sound": make_tiled_log_softmax(False),
        "limits": {"nonempty": True},
        "order": 1,
        "fault": "The masked lanes of a partial last tile keep stale values, which enter the row sum of the gradient.",
        "source": "flagos-ai/FlagGems, PR 6251",
    },
    {
        "name": "entropy_chunked",
        "op": "entropy",
        "dtype": "bfloat16",
        "faulty": make_entropy(True),
        "sound": make_entropy(False),
        "limits": {"nonempty": True},
        "order": 1,
        "fault": "A masked token contributes 0 * -inf, which makes the entropy NaN.",
        "source": "huggingface/trl, issue 7221",
    },
    {
        "name": "log_probs_selective",
        "op": "token_log_probs",
        "dtype": "bfloat16",
        "faulty": make_selective(True),
        "sound": make_selective(False),
        "limits": {"nonempty": True},
        "order": 1,
        "fault": "The logsumexp is held in bfloat16 when it is subtracted from the chosen logit.",
        "source": "huggingface/trl, PR 7084 (review) and PR 7125",
    },
    {
        "name": "logsumexp_split",
        "op": "logsumexp",
        "dtype": "bfloat16",
        "sound": split_logsumexp,
        "limits": {"nonempty": True},
        "order": 1,
    },
    {
        "name": "log_probs_policy",
        "op": "token_log_probs",
        "dtype": "float32",
        "sound": policy_log_probs,
        "limits": {"nonempty": True},
        "order": 1,
    },
]
