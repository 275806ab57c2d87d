"""Losses, activations and normalisation in JAX."""

import functools
import math

import jax
import jax.numpy as jnp

NONEMPTY = {"nonempty": True}


def _reduce(loss, reduction):
    if reduction == "none":
        return loss
    return loss.mean() if reduction == "mean" else loss.sum()


@jax.custom_jvp
def _logistic(x):
    e = jnp.exp(-jnp.abs(x))
    return jnp.where(x >= 0, 1, e) / (1 + e)


@_logistic.defjvp
def _logistic_jvp(primals, tangents):
    y = _logistic(primals[0])
    return y, tangents[0] * (y * _logistic(-primals[0]))


@jax.custom_jvp
def _softplus(x):
    return jnp.maximum(x, 0) + jnp.log1p(jnp.exp(-jnp.abs(x)))


@_softplus.defjvp
def _softplus_jvp(primals, tangents):
    return _softplus(primals[0]), tangents[0] * _logistic(primals[0])


@jax.custom_jvp
def _expm1(x):
    return jnp.expm1(x)


@_expm1.defjvp
def _expm1_jvp(primals, tangents):
    return _expm1(primals[0]), tangents[0] * jnp.exp(primals[0])


def make_cross_entropy(faulty):
    def cross_entropy(input, target, ignore_index=-100, reduction="mean"):
        keep = target != ignore_index
        logits = jnp.where(keep[:, None], input if faulty else input.astype(jnp.float32), 0)
        logp = jax.nn.log_softmax(logits, axis=-1)
        picked = jnp.take_along_axis(logp, jnp.where(keep, target, 0)[:, None], axis=1)[:, 0]
        loss = jnp.where(keep, -picked.astype(jnp.float32), 0)
        return loss.sum() / keep.sum() if reduction == "mean" else _reduce(loss, reduction)

    return cross_entropy


def make_kl_div(faulty):
    def kl_div(input, target, reduction="mean", log_target=False):
        x, t = input.astype(jnp.float32), jax.lax.stop_gradient(target).astype(jnp.float32)
        mass, log_mass = (jnp.exp(t), t) if log_target else (t, jnp.log(t))
        gap = log_mass - x
        terms = mass * (gap if faulty else jnp.where(mass == 0, 0, gap))
        if reduction == "batchmean":
            return terms.sum() / (input.shape[0] if input.ndim else 1)
        return _reduce(terms, reduction)

    return kl_div


def make_layer_norm(faulty):
    def layer_norm(input, weight=None, bias=None, eps=1e-5):
        mean = input.mean(-1, keepdims=True)
        centred = input - jax.lax.stop_gradient(mean)
        centred = centred - centred.mean(-1, keepdims=True)
        if faulty:
            variance = jnp.maximum(jnp.square(input).mean(-1, keepdims=True) - jnp.square(mean), 0)
        else:
            variance = jnp.square(centred).mean(-1, keepdims=True)
        out = centred * jax.lax.rsqrt(variance + eps)
        out = out if weight is None else out * weight
        return out if bias is None else out + bias

    return layer_norm


def make_celu(faulty):
    def celu(input, alpha=1.0):
        low = input if faulty else jnp.where(input > 0, 0, input)
        return jnp.where(input > 0, input, alpha * _expm1(low / alpha))

    return celu


def make_softplus(faulty):
    def softplus(input, beta=1.0, threshold=20.0):
        scaled = input * beta
        curve = _softplus(scaled) / beta
        if faulty:
            return jnp.where(input > threshold, scaled, curve)
        return jnp.where(scaled > threshold, input, curve)

    return softplus


def make_focal(faulty):
    def sigmoid_focal_loss(input, target, alpha=0.25, gamma=2.0, reduction="none"):
        t = jax.lax.stop_gradient(target).astype(input.dtype)
        wrong = input * (1 - 2 * t)
        damping = (1 - _logistic(-wrong)) ** gamma if faulty else jnp.exp(-gamma * _softplus(-wrong))
        loss = _softplus(wrong) * damping
        if alpha >= 0:
            loss = loss * (alpha * t + (1 - alpha) * (1 - t))
        return _reduce(loss, reduction)

    return sigmoid_focal_loss


def _probabilities(x, axis):
    e = jnp.exp(x.astype(jnp.float32) - x.max(axis, keepdims=True).astype(jnp.float32))
    return e / e.sum(axis, keepdims=True)


@functools.partial(jax.custom_vjp, nondiff_argnums=(1,))
def _softmax(x, axis):
    return _probabilities(x, axis).astype(x.dtype)


def _softmax_backward(axis, x, g):
    p, g = _probabilities(x, axis), g.astype(jnp.float32)
    return ((p * (g - (p * g).sum(axis, keepdims=True))).astype(x.dtype),)


_softmax.defvjp(lambda x, axis: (_softmax(x, axis), x), _softmax_backward)


def softmax(input, dim=None):
    if dim is None:
        dim = 0 if input.ndim in (0, 1, 3) else 1
    return _softmax(jnp.atleast_1d(input), dim).reshape(input.shape)


def gelu(input, approximate="none"):
    x = input.astype(jnp.float32)
    bounded = jnp.clip(x, -20, 20)
    if approximate == "tanh":
        gate = _logistic(math.sqrt(8 / math.pi) * bounded * (1 + 0.044715 * bounded * bounded))
    else:
        gate = 0.5 * jax.lax.erfc(-bounded * math.sqrt(0.5))
    return jnp.where(x > 15, x, bounded * gate).astype(input.dtype)


def logsigmoid(input):
    return -_softplus(-input)


@jax.custom_vjp
def _chosen(logits, index):
    return _chosen_forward(logits, index)[0]


def _chosen_forward(logits, index):
    z = logits - logits.max(-1, keepdims=True)
    total = jnp.exp(z).sum(-1, keepdims=True)
    return (jnp.take_along_axis(z, index[..., None], axis=-1) - jnp.log(total))[..., 0], (z, total, index)


def _chosen_backward(saved, g):
    z, total, index = saved
    hit = jnp.arange(z.shape[-1]) == index[..., None]
    others = jnp.where(hit, 0, jnp.exp(z) / total)
    return g[..., None] * jnp.where(hit, others.sum(-1, keepdims=True), -others), None


_chosen.defvjp(_chosen_forward, _chosen_backward)


def token_log_probs(logits, index):
    return _chosen(logits, index)


KERNELS = [
    {
        "name": "jax_ce",
        "op": "cross_entropy",
        "dtype": "bfloat16",
        "faulty": make_cross_entropy(True),
        "sound": make_cross_entropy(False),
        "limits": {"ndim": 2, "form": "indices", "nonempty": True},
        "order": 1,
        "fault": "The log-softmax runs in bfloat16, which loses the loss and the gradient of confident rows.",
        "source": "google/flax, issue 677",
    },
    {
        "name": "jax_kl_div",
        "op": "kl_div",
        "dtype": "bfloat16",
        "faulty": make_kl_div(True),
        "sound": make_kl_div(False),
        "limits": {"frozen": "target"},
        "order": 1,
        "fault": "A target probability of zero gives 0 * -inf, a NaN loss.",
        "source": "google-deepmind/optax, PR 473",
    },
    {
        "name": "jax_layer_norm",
        "op": "layer_norm",
        "dtype": "float32",
        "faulty": make_layer_norm(True),
        "sound": make_layer_norm(False),
        "limits": NONEMPTY,
        "order": 1,
        "fault": "The variance is the mean square less the squared mean, which cancels for rows with a large mean.",
        "source": "tracel-ai/burn, issue 5607",
    },
    {
        "name": "jax_celu",
        "op": "celu",
        "dtype": "float32",
        "faulty": make_celu(True),
        "sound": make_celu(False),
        "limits": {},
        "order": 1,
        "fault": "The branch not taken overflows for large positive inputs and makes the gradient NaN.",
        "source": "jax-ml/jax, issue 9873",
    },
    {
        "name": "jax_softplus",
        "op": "softplus",
        "dtype": "float32",
        "faulty": make_softplus(True),
        "sound": make_softplus(False),
        "limits": {},
        "order": 2,
        "fault": "Beta is applied to the linear branch instead of to the threshold test.",
        "source": "brainpy/BrainPy, issue 580",
    },
    {
        "name": "jax_focal",
        "op": "sigmoid_focal_loss",
        "dtype": "float32",
        "faulty": make_focal(True),
        "sound": make_focal(False),
        "limits": {"hard_labels": True, "frozen": "target"},
        "order": 1,
        "fault": "The power of 1 - p has no finite derivative once p rounds to 1, so confident logits get NaN for "
        "gamma below 1.",
        "source": "google-deepmind/optax, PR 1346",
    },
    {
        "name": "jax_softmax",
        "op": "softmax",
        "dtype": "bfloat16",
        "sound": softmax,
        "limits": NONEMPTY,
        "order": 1,
    },
    {
        "name": "jax_gelu",
        "op": "gelu",
        "dtype": "bfloat16",
        "sound": gelu,
        "limits": {},
        "order": 1,
    },
    {
        "name": "jax_logsigmoid",
        "op": "logsigmoid",
        "dtype": "float32",
        "sound": logsigmoid,
        "limits": {},
        "order": 2,
    },
    {
        "name": "jax_token_log_probs",
        "op": "token_log_probs",
        "dtype": "float32",
        "sound": token_log_probs,
        "limits": NONEMPTY,
        "order": 1,
    },
]
