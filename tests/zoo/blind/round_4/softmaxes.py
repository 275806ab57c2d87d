"""Softmax and its relatives."""

import torch
from torch.autograd.function import once_differentiable

NONEMPTY = {"nonempty": True}


def _axis(x, dim):
    if dim is None:
        return 0 if x.ndim in (0, 1, 3) else 1
    return dim


def _along(function, input, dim):
    """Applies a kernel for matrices along one axis of any tensor."""
    dim = _axis(input, dim)
    moved = torch.atleast_1d(input).movedim(dim, -1)
    out = function(moved.reshape(-1, moved.shape[-1]))
    return out.reshape(moved.shape).movedim(-1, dim).reshape(input.shape)


def _from_pointer(t):
    """What a kernel sees if it walks on from the tensor's data pointer."""
    available = t.untyped_storage().nbytes() // t.element_size() - t.storage_offset()
    flat = t.as_strided((min(available, t.numel()),), (1,))
    return torch.cat([flat, flat.new_zeros(t.numel() - len(flat))]).view(t.shape)


def make_online_softmax(faulty):
    class Online(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            top = torch.full((len(x), 1), -torch.inf, dtype=torch.float32)
            total = torch.zeros_like(top)
            for tile in x.split(1024, 1):
                tile = tile.float()
                new_top = torch.maximum(top, tile.amax(1, keepdim=True))
                update = total * (top - new_top).exp() + (tile - new_top).exp().sum(1, keepdim=True)
                total = update if faulty else torch.where(new_top == -torch.inf, total, update)
                top = new_top
            ctx.save_for_backward(x, top, total)
            return ((x.float() - top).exp() / total).to(x.dtype)

        @staticmethod
        @once_differentiable
        def backward(ctx, g):
            x, top, total = ctx.saved_tensors
            p, g = (x.float() - top).exp() / total, g.float()
            return (p * (g - (p * g).sum(1, keepdim=True))).to(x.dtype)

    def softmax(input, dim=None):
        return _along(Online.apply, input, dim)

    return softmax


def make_packed_softmax(faulty):
    class Packed(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, dim):
            packed = (_from_pointer(x) if faulty else x.contiguous()).float()
            e = (packed - packed.amax(dim, keepdim=True)).exp()
            p = e / e.sum(dim, keepdim=True)
            ctx.save_for_backward(p)
            ctx.dim = dim
            return p.to(x.dtype)

        @staticmethod
        @once_differentiable
        def backward(ctx, g):
            (p,) = ctx.saved_tensors
            wide = g.float()
            return (p * (wide - (wide * p).sum(ctx.dim, keepdim=True))).to(g.dtype), None

    def softmax(input, dim=None):
        return Packed.apply(input, _axis(input, dim))

    return softmax


def make_blocked_log_softmax(faulty):
    class Blocked(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            top = x.amax(1, keepdim=True).float()
            log_total = (x.float() - top).exp().sum(1, keepdim=True).log()
            ctx.save_for_backward(x, top, log_total)
            return (x.float() - top - log_total).to(x.dtype)

        @staticmethod
        @once_differentiable
        def backward(ctx, g):
            x, top, log_total = ctx.saved_tensors
            block = min(1024, x.shape[1])
            lanes = torch.zeros(len(x), block, dtype=torch.float32)
            partial = torch.zeros_like(lanes)
            for tile in g.split(block, 1):
                lanes[:, : tile.shape[1]] = tile
                if not faulty:
                    lanes[:, tile.shape[1] :] = 0
                partial += lanes
            return (g.float() - (x.float() - top - log_total).exp() * partial.sum(1, keepdim=True)).to(x.dtype)

    def log_softmax(input, dim=None):
        return _along(Blocked.apply, input, dim)

    return log_softmax


def make_dispatched_log_softmax(faulty):
    def normalise(x, dim):
        z = x - x.detach().amax(dim, keepdim=True)
        return z - z.exp().sum(dim, keepdim=True).log()

    def log_softmax(input, dim=None):
        x = torch.atleast_1d(input).contiguous()
        dim = _axis(input, dim) % x.ndim
        length = x.shape[dim]
        if length <= 128 and (faulty or x.shape[dim + 1 :].numel() == 1):
            return normalise(x.view(-1, length), 1).view(input.shape)
        return normalise(x, dim).view(input.shape)

    return log_softmax


def make_streaming_logsumexp(faulty):
    floor = -5e4 if faulty else -torch.inf

    class Streaming(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            top, total = x.new_full((len(x), 1), floor), x.new_zeros(len(x), 1)
            for tile in x.split(max(2048, x.shape[1] // 32), 1):
                new_top = torch.maximum(top, tile.amax(1, keepdim=True))
                shift = torch.where(new_top.isinf(), 0, new_top)
                total = total * (top - shift).exp() + (tile - shift).exp().sum(1, keepdim=True)
                top = new_top
            ctx.save_for_backward(x, shift, total)
            return (shift + total.log()).squeeze(1).clone()

        @staticmethod
        @once_differentiable
        def backward(ctx, g):
            x, shift, total = ctx.saved_tensors
            return g[:, None] * ((x - shift).exp() / torch.where(total == 0, 1, total))

    def logsumexp(input, dim, keepdim=False):
        if input.ndim == 0:
            return input.clone()
        dims = sorted(d % input.ndim for d in ([dim] if isinstance(dim, int) else dim))
        rest = [d for d in range(input.ndim) if d not in dims]
        moved = input.permute(rest + dims)
        out = Streaming.apply(moved.reshape(moved.shape[: len(rest)].numel(), -1))
        if keepdim:
            return out.reshape([1 if d in dims else n for d, n in enumerate(input.shape)])
        return out.reshape(moved.shape[: len(rest)])

    return logsumexp


def make_logaddexp(faulty):
    def gap(a, b):
        return torch.where(a.isinf() & (a == b), 0, a - b)

    def share(d):
        return 1 / (1 + torch.exp(-d)) if faulty else torch.sigmoid(d)

    class LogAddExp(torch.autograd.Function):
        @staticmethod
        def forward(ctx, a, b):
            ctx.save_for_backward(a, b)
            return torch.maximum(a, b) + torch.log1p(torch.exp(-gap(a, b).abs()))

        @staticmethod
        def backward(ctx, g):
            a, b = ctx.saved_tensors
            d = gap(a, b)
            return (g * share(d)).sum_to_size(a.shape), (g * share(-d)).sum_to_size(b.shape)

    def logaddexp(input, other):
        return LogAddExp.apply(input, other)

    return logaddexp


def make_token_log_probs(faulty):
    def token_log_probs(logits, index):
        rows, labels = logits.reshape(-1, logits.shape[-1]), index.reshape(-1, 1).long()
        step = max(1, 2**19 // rows.shape[1])
        parts = []
        for chunk, label in zip(rows.split(step), labels.split(step)):
            if faulty:
                parts.append((chunk.gather(1, label) - chunk.logsumexp(1, keepdim=True)).float())
            else:
                parts.append(chunk.float().log_softmax(1).gather(1, label))
        return torch.cat(parts).reshape(index.shape)

    return token_log_probs


def make_entropy(faulty):
    def entropy(logits):
        rows = logits.reshape(-1, logits.shape[-1])
        parts = []
        for chunk in rows.split(max(1, 2**19 // rows.shape[1])):
            z = chunk.float() - chunk.detach().amax(1, keepdim=True).float()
            logp = z - z.exp().sum(1, keepdim=True).log()
            p = logp.exp()
            terms = (p * logp).nan_to_num(nan=0.0) if faulty else p * logp.masked_fill(p == 0, 0)
            parts.append(-terms.sum(1))
        return torch.cat(parts).reshape(logits.shape[:-1])

    return entropy


KERNELS = [
    {
        "name": "softmax_online",
        "op": "softmax",
        "dtype": "bfloat16",
        "faulty": make_online_softmax(True),
        "sound": make_online_softmax(False),
        "limits": NONEMPTY,
        "order": 1,
        "fault": "A row whose first tile is wholly masked with -inf turns the running sum into NaN.",
        "source": "flagos-ai/FlagGems, PR 330",
    },
    {
        "name": "softmax_packed",
        "op": "softmax",
        "dtype": "float16",
        "faulty": make_packed_softmax(True),
        "sound": make_packed_softmax(False),
        "limits": NONEMPTY,
        "order": 1,
        "fault": "The input's strides are ignored, so a transposed or sliced input is read in storage order.",
        "source": "flagos-ai/Torch-FL, issue 171",
    },
    {
        "name": "log_softmax_blocked",
        "op": "log_softmax",
        "dtype": "bfloat16",
        "faulty": make_blocked_log_softmax(True),
        "sound": make_blocked_log_softmax(False),
        "limits": NONEMPTY,
        "order": 1,
        "fault": "Lanes past the end of the last, partial block keep stale values that enter the backward row sum.",
        "source": "flagos-ai/FlagGems, PR 6251",
    },
    {
        "name": "log_softmax_dispatched",
        "op": "log_softmax",
        "dtype": "float32",
        "faulty": make_dispatched_log_softmax(True),
        "sound": make_dispatched_log_softmax(False),
        "limits": NONEMPTY,
        "order": 2,
        "fault": "The path for short axes takes the reduced axis to be the innermost one.",
        "source": "flagos-ai/FlagGems, issue 4995",
    },
    {
        "name": "logsumexp_streaming",
        "op": "logsumexp",
        "dtype": "float32",
        "faulty": make_streaming_logsumexp(True),
        "sound": make_streaming_logsumexp(False),
        "limits": NONEMPTY,
        "order": 1,
        "fault": "The running maximum starts at a finite -5e4, so a row that lies below it underflows altogether.",
        "source": "flashinfer-ai/flashinfer, PR 4401",
    },
    {
        "name": "logaddexp_pairwise",
        "op": "logaddexp",
        "dtype": "float32",
        "faulty": make_logaddexp(True),
        "sound": make_logaddexp(False),
        "limits": {},
        "order": 2,
        "fault": "The backward pass spells the logistic weight with exp, whose overflow makes the second derivative "
        "NaN.",
        "source": "pytorch/pytorch, PR 196787",
    },
    {
        "name": "token_log_probs_chunked",
        "op": "token_log_probs",
        "dtype": "bfloat16",
        "faulty": make_token_log_probs(True),
        "sound": make_token_log_probs(False),
        "limits": NONEMPTY,
        "order": 1,
        "fault": "The log-sum-exp is rounded to bfloat16 before it is taken off the chosen logit.",
        "source": "huggingface/trl, PRs 7084 and 7125",
    },
    {
        "name": "entropy_chunked",
        "op": "entropy",
        "dtype": "bfloat16",
        "faulty": make_entropy(True),
        "sound": make_entropy(False),
        "limits": NONEMPTY,
        "order": 1,
        "fault": "The product 0 * -inf of masked logits is cleaned afterwards, which mends the value and leaves NaN "
        "gradients.",
        "source": "huggingface/trl, PR 7252 (review)",
    },
]
