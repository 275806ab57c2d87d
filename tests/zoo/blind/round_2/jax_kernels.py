"""The JAX kernels: every function here takes and returns JAX arrays."""

from functools import partial

import jax
import jax.numpy as jnp

F32 = jnp.float32


def _reduce(loss, reduction, count=None):
    if reduction == "none":
        return loss
    if reduction == "sum":
        return loss.sum()
    return loss.sum() / (loss.size if count is None else count)


def _pick(x, y):
    return jnp.take_along_axis(x, y[:, None], axis=1)[:, 0]


def make_streaming_lce(bug):
    block = 4096

    def logits(x, w):
        return jnp.matmul(x, w.T, preferred_element_type=F32)

    def forward(x, w, y):
        lse = jnp.full(x.shape[:1], -jnp.inf, F32)
        chosen = jnp.zeros(x.shape[:1], F32)
        for start in range(0, w.shape[0], block):
            z = logits(x, w[start : start + block])
            if bug:
                z = z.astype(x.dtype).astype(F32)  # what the product gives without preferred_element_type
            lse = jnp.logaddexp(lse, jax.nn.logsumexp(z, axis=1))
            chosen += jnp.where(y[:, None] == start + jnp.arange(z.shape[1]), z, 0).sum(1)
        return lse - chosen, (x, w, y, lse)

    def backward(saved, grad):
        x, w, y, lse = saved
        dx, dw = jnp.zeros(x.shape, F32), []
        for start in range(0, w.shape[0], block):
            tile = w[start : start + block]
            hot = y[:, None] == start + jnp.arange(tile.shape[0])
            g = (jnp.exp(logits(x, tile) - lse[:, None]) - hot) * grad[:, None]
            dx += g @ tile.astype(F32)
            dw.append((g.T @ x.astype(F32)).astype(w.dtype))
        return dx.astype(x.dtype), jnp.concatenate(dw), None

    @jax.custom_vjp
    def kernel(x, w, y):
        return forward(x, w, y)[0]

    kernel.defvjp(forward, backward)

    def linear_cross_entropy(input, linear_weight, target, reduction="mean", ignore_index=-100):
        keep = target != ignore_index
        return _reduce(jnp.where(keep, kernel(input, linear_weight, target), 0), reduction, keep.sum())

    return linear_cross_entropy


def make_integer_ce(bug):
    def cross_entropy(input, target, ignore_index=-100, reduction="mean"):
        keep = target != ignore_index
        x = input if bug else input.astype(F32)
        x = x - jax.lax.stop_gradient(x.max(1, keepdims=True))
        rows = jnp.log(jnp.exp(x).sum(1)) - _pick(x, jnp.where(keep, target, 0))
        return _reduce(jnp.where(keep, rows.astype(F32), 0), reduction, keep.sum())

    return cross_entropy


def make_weighted_ce(bug):
    def cross_entropy(input, target, weight=None, ignore_index=-100, reduction="mean"):
        keep = target != ignore_index
        y = jnp.where(keep, target, 0)
        w = jnp.ones(y.shape, input.dtype) if weight is None else weight[y]
        rows = jnp.where(keep, -_pick(jax.nn.log_softmax(input, axis=1), y), 0) * w
        return _reduce(rows, reduction, w.sum() if bug else (w * keep).sum())

    return cross_entropy


def make_kl(bug):
    def kl_div(input, target, reduction="mean", log_target=False):
        target = jax.lax.stop_gradient(target)
        if log_target:
            loss = jnp.exp(target) * (target - input)
        else:
            log_t = jnp.log(target if bug else jnp.where(target == 0, 1, target))
            loss = target * (log_t - input)
        return _reduce(loss, reduction, input.shape[0] if reduction == "batchmean" else None)

    return kl_div


def make_cosine(bug):
    def cosine_similarity(x1, x2, dim=1, eps=1e-8):
        floor = eps if bug else eps * eps
        a, b = (x / jnp.sqrt(jnp.maximum((x * x).sum(dim, keepdims=True), floor)) for x in jnp.broadcast_arrays(x1, x2))
        return (a * b).sum(dim)

    return cosine_similarity


def make_silu(bug):
    def silu(input):
        return input / (1 + jnp.exp(-input)) if bug else input * jax.nn.sigmoid(input)

    return silu


@partial(jax.custom_vjp, nondiff_argnums=(1,))
def _log_softmax(x, dim):
    return _log_softmax_forward(x, dim)[0]


def _log_softmax_forward(x, dim):
    shifted = x - x.max(dim, keepdims=True)
    y = shifted - jnp.log(jnp.exp(shifted).sum(dim, keepdims=True))
    return y, y


def _log_softmax_backward(dim, y, grad):
    return (grad - jnp.exp(y) * grad.sum(dim, keepdims=True),)


_log_softmax.defvjp(_log_softmax_forward, _log_softmax_backward)


def log_softmax(input, dim=-1):
    return _log_softmax(input, dim)


def softplus(input, beta=1.0, threshold=20.0):
    x = input.astype(F32)
    return jnp.where(beta * x > threshold, x, jnp.logaddexp(beta * x, 0) / beta).astype(input.dtype)


def bce_with_logits(input, target, weight=None, reduction="mean", pos_weight=None):
    positive = target if pos_weight is None else target * pos_weight
    loss = -positive * jax.nn.log_sigmoid(input) - (1 - target) * jax.nn.log_sigmoid(-input)
    return _reduce(loss if weight is None else loss * weight, reduction)


def log_space_focal(input, target, alpha=None, gamma=2.0, reduction="mean"):
    z = input * (2 * target - 1)
    loss = -jnp.exp(gamma * jax.nn.log_sigmoid(-z)) * jax.nn.log_sigmoid(z)
    if alpha is not None:
        loss = loss * (alpha * target + (1 - alpha) * (1 - target))
    return _reduce(loss, reduction)


ROWS = {"ndim": 2, "nonempty": True}

KERNELS = [
    {
        "name": "jax_lce_streaming",
        "op": "linear_cross_entropy",
        "dtype": "bfloat16",
        "faulty": make_streaming_lce(True),
        "sound": make_streaming_lce(False),
        "limits": ROWS,
        "order": 1,
        "fault": "The forward pass rounds the logits to bfloat16 while the backward pass recomputes them in float32.",
        "source": "marin-community/marin, PR 8217",
    },
    {
        "name": "jax_ce_integer",
        "op": "cross_entropy",
        "dtype": "bfloat16",
        "faulty": make_integer_ce(True),
        "sound": make_integer_ce(False),
        "limits": {**ROWS, "form": "indices"},
        "order": 2,
        "fault": "The log-normaliser is computed in bfloat16, so losses are quantised and small ones vanish.",
        "source": "google-deepmind/optax, issue 1020",
    },
    {
        "name": "jax_ce_weighted",
        "op": "cross_entropy",
        "dtype": "float32",
        "faulty": make_weighted_ce(True),
        "sound": make_weighted_ce(False),
        "limits": {**ROWS, "form": "indices"},
        "order": 2,
        "fault": "The mean's denominator includes ignored rows.",
        "source": "tracel-ai/burn, issue 5568",
    },
    {
        "name": "jax_kl",
        "op": "kl_div",
        "dtype": "float32",
        "faulty": make_kl(True),
        "sound": make_kl(False),
        "limits": {"frozen": ["target"]},
        "order": 2,
        "fault": "A target probability of zero gives a NaN loss.",
        "source": "google-deepmind/optax, PR 473",
    },
    {
        "name": "jax_cosine",
        "op": "cosine_similarity",
        "dtype": "float32",
        "faulty": make_cosine(True),
        "sound": make_cosine(False),
        "limits": {},
        "order": 2,
        "fault": "eps floors the squared norm rather than the norm, so short vectors get too small a similarity.",
        "source": "google-deepmind/optax, PR 1703 (upstream changed its docs instead)",
    },
    {
        "name": "jax_silu",
        "op": "silu",
        "dtype": "float32",
        "faulty": make_silu(True),
        "sound": make_silu(False),
        "limits": {},
        "order": 2,
        "fault": "exp(-x) overflows for very negative inputs, and the gradient is NaN though the value is finite.",
        "source": "trymirai/lalamo, PR 328",
    },
    {
        "name": "jax_log_softmax",
        "op": "log_softmax",
        "dtype": "float32",
        "sound": log_softmax,
        "limits": {"nonempty": True},
        "order": 1,
    },
    {"name": "jax_softplus", "op": "softplus", "dtype": "bfloat16", "sound": softplus, "limits": {}, "order": 2},
    {
        "name": "jax_bce_logits",
        "op": "bce_with_logits",
        "dtype": "float32",
        "sound": bce_with_logits,
        "limits": {},
        "order": 2,
    },
    {
        "name": "jax_focal",
        "op": "sigmoid_focal_loss",
        "dtype": "float32",
        "sound": log_space_focal,
        "limits": {"hard_labels": True, "frozen": ["target"]},
        "order": 2,
    },
]
