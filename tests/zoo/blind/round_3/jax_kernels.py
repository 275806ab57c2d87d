"""Losses, norms and activations in JAX."""

import math
from functools import partial

import jax
import jax.numpy as jnp
from jax import lax

F32 = jnp.float32


def _reduce(terms, reduction):
    if reduction == "none":
        return terms
    return terms.mean() if reduction == "mean" else terms.sum()


@jax.custom_jvp
def _sigmoid(x):
    e = jnp.exp(-jnp.abs(x))
    return jnp.where(x >= 0, 1.0, e) / (1 + e)


@_sigmoid.defjvp
def _sigmoid_jvp(primals, tangents):
    s = _sigmoid(primals[0])
    return s, tangents[0] * (s * _sigmoid(-primals[0]))


def make_smoothed_cross_entropy(faulty):
    def cross_entropy(input, target, ignore_index=-100, reduction="mean", label_smoothing=0.0):
        valid = target != ignore_index
        shifted = input - lax.stop_gradient(input.max(1, keepdims=True))
        surprise = jnp.log(jnp.exp(shifted).sum(1, keepdims=True)) - shifted
        picked = jnp.take_along_axis(surprise, jnp.where(valid, target, 0)[:, None], 1)[:, 0]
        rows = (1 - label_smoothing) * jnp.where(valid, picked, 0.0)
        if label_smoothing:
            uniform = (surprise * (label_smoothing / input.shape[1])).sum(1)
            rows = rows + (uniform if faulty else jnp.where(valid, uniform, 0.0))
        return rows.sum() / valid.sum().astype(rows.dtype) if reduction == "mean" else _reduce(rows, reduction)

    return cross_entropy


def make_kl_div(faulty):
    def kl_div(input, target, reduction="mean", log_target=False):
        teacher = lax.stop_gradient(target).astype(F32)
        probs, log_probs = (jnp.exp(teacher), teacher) if log_target else (teacher, jnp.log(teacher))
        terms = probs * (log_probs - input.astype(F32))
        if not faulty:
            terms = jnp.where(jnp.abs(probs) < jnp.finfo(F32).tiny, 0.0, terms)
        if reduction == "batchmean":
            return terms.sum() / (input.shape[0] if input.ndim else 1)
        return _reduce(terms, reduction)

    return kl_div


def make_logaddexp(faulty):
    def gap(a, b):
        return jnp.where(jnp.isinf(a) & (a == b), 0.0, a - b)

    def stable(a, b):
        delta = gap(a, b)
        return jnp.where(delta >= 0, a, b) + jnp.log1p(jnp.exp(-jnp.sign(delta) * delta))

    smooth = jax.custom_jvp(stable)

    @smooth.defjvp
    def rule(primals, tangents):
        delta = gap(*primals)
        return smooth(*primals), tangents[0] * _sigmoid(delta) + tangents[1] * _sigmoid(-delta)

    def logaddexp(input, other):
        return (stable if faulty else smooth)(*jnp.broadcast_arrays(input, other))

    return logaddexp


def make_layer_norm(faulty):
    def layer_norm(input, weight=None, bias=None, eps=1e-5):
        mean = input.mean(-1, keepdims=True)
        centred = input - mean
        centred = centred - centred.mean(-1, keepdims=True)
        if faulty:
            variance = jnp.square(input).mean(-1, keepdims=True) - jnp.square(mean)
        else:
            variance = jnp.square(centred).mean(-1, keepdims=True)
        out = centred * lax.rsqrt(variance + eps)
        out = out if weight is None else out * weight
        return out if bias is None else out + bias

    return layer_norm


def make_celu(faulty):
    def celu(input, alpha=1.0):
        z = (input if faulty else jnp.where(input >= 0, 0.0, input)) / alpha
        return jnp.where(input >= 0, input, alpha * jnp.where(z < -1, jnp.exp(z) - 1, jnp.expm1(z)))

    return celu


def make_softplus(faulty):
    def softplus(input, beta=1.0, threshold=20.0):
        x = input.astype(F32)
        curved = jnp.logaddexp(beta * x, 0.0) / beta
        out = jnp.where(x > threshold, beta * x, curved) if faulty else jnp.where(beta * x > threshold, x, curved)
        return out.astype(input.dtype)

    return softplus


@partial(jax.custom_vjp, nondiff_argnums=(1,))
def _softmax(x, axis):
    return _softmax_forward(x, axis)[0]


def _softmax_forward(x, axis):
    wide = x.astype(F32)
    e = jnp.exp(wide - wide.max(axis, keepdims=True))
    probs = e / e.sum(axis, keepdims=True)
    return probs.astype(x.dtype), probs


def _softmax_backward(axis, probs, grad):
    weighted = probs * grad.astype(F32)
    return ((weighted - probs * weighted.sum(axis, keepdims=True)).astype(grad.dtype),)


_softmax.defvjp(_softmax_forward, _softmax_backward)


def softmax(input, dim=-1):
    return _softmax(jnp.atleast_1d(input), dim).reshape(input.shape)


@partial(jax.custom_vjp, nondiff_argnums=(2,))
def _rms_norm(x, gain, eps):
    return _rms_norm_forward(x, gain, eps)[0]


def _rms_norm_forward(x, gain, eps):
    wide = x.astype(F32)
    rstd = lax.rsqrt(jnp.square(wide).mean(-1, keepdims=True) + eps)
    return (wide * rstd * gain.astype(F32)).astype(x.dtype), (x, gain, rstd)


def _rms_norm_backward(eps, saved, grad):
    x, gain, rstd = saved
    normed, dy = x.astype(F32) * rstd, grad.astype(F32)
    scaled = dy * gain.astype(F32)
    dx = rstd * (scaled - normed * (scaled * normed).mean(-1, keepdims=True))
    return dx.astype(x.dtype), (dy * normed).reshape(-1, x.shape[-1]).sum(0).astype(gain.dtype)


_rms_norm.defvjp(_rms_norm_forward, _rms_norm_backward)


def rms_norm(input, weight=None, eps=None):
    gain = jnp.ones(input.shape[-1], input.dtype) if weight is None else weight
    return _rms_norm(input, gain, float(jnp.finfo(F32).eps) if eps is None else eps)


@jax.custom_jvp
def _logsigmoid(x):
    return jnp.minimum(x, 0) - jnp.log1p(jnp.exp(-jnp.abs(x)))


@_logsigmoid.defjvp
def _logsigmoid_jvp(primals, tangents):
    return _logsigmoid(primals[0]), tangents[0] * _sigmoid(-primals[0])


def logsigmoid(input):
    return _logsigmoid(input)


def poisson_nll_loss(input, target, log_input=True, full=False, eps=1e-8, reduction="mean"):
    terms = jnp.exp(input) - target * input if log_input else input - target * jnp.log(input + eps)
    if full:
        count = jnp.where(target > 1, target, 2.0)
        stirling = count * (jnp.log(count) - 1) + 0.5 * jnp.log(2 * math.pi * count)
        terms = terms + jnp.where(target > 1, stirling, 0.0)
    return _reduce(terms, reduction)


KERNELS = [
    {
        "name": "jax_ce_smoothed",
        "op": "cross_entropy",
        "dtype": "float32",
        "faulty": make_smoothed_cross_entropy(True),
        "sound": make_smoothed_cross_entropy(False),
        "limits": {"ndim": 2, "form": "indices", "nonempty": True},
        "order": 2,
        "fault": "The uniform part of label smoothing also counts the ignored rows.",
        "source": "pytorch/pytorch, issue 73205",
    },
    {
        "name": "jax_kl_div",
        "op": "kl_div",
        "dtype": "bfloat16",
        "faulty": make_kl_div(True),
        "sound": make_kl_div(False),
        "limits": {"frozen": "target"},
        "order": 1,
        "fault": "A target of 0 contributes 0 * log(0), which makes the loss NaN.",
        "source": "google-deepmind/optax, PR 473",
    },
    {
        "name": "jax_logaddexp",
        "op": "logaddexp",
        "dtype": "float32",
        "faulty": make_logaddexp(True),
        "sound": make_logaddexp(False),
        "limits": {},
        "order": 2,
        "fault": "Autodiff through the maximum and the absolute value gives slopes of 1 and 0 at equal inputs.",
        "source": "tensorflow/tensorflow, issue 127232; jax-ml/jax, issue 2107",
    },
    {
        "name": "jax_layer_norm",
        "op": "layer_norm",
        "dtype": "float32",
        "faulty": make_layer_norm(True),
        "sound": make_layer_norm(False),
        "limits": {"nonempty": True},
        "order": 2,
        "fault": "The variance is E[x^2] - E[x]^2, which cancels on rows whose mean is large against their spread.",
        "source": "tracel-ai/burn, issue 5607",
    },
    {
        "name": "jax_celu",
        "op": "celu",
        "dtype": "float32",
        "faulty": make_celu(True),
        "sound": make_celu(False),
        "limits": {},
        "order": 2,
        "fault": "The discarded exponential branch overflows above about 88 and makes the gradient NaN.",
        "source": "tinygrad/tinygrad, PR 17852",
    },
    {
        "name": "jax_softplus",
        "op": "softplus",
        "dtype": "bfloat16",
        "faulty": make_softplus(True),
        "sound": make_softplus(False),
        "limits": {},
        "order": 1,
        "fault": "beta multiplies the value of the linear branch instead of the test that selects it.",
        "source": "brainpy/BrainPy, issue 580",
    },
    {
        "name": "jax_softmax",
        "op": "softmax",
        "dtype": "bfloat16",
        "sound": softmax,
        "limits": {"nonempty": True},
        "order": 1,
    },
    {
        "name": "jax_rms_norm",
        "op": "rms_norm",
        "dtype": "bfloat16",
        "sound": rms_norm,
        "limits": {"nonempty": True},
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
        "name": "jax_poisson_nll",
        "op": "poisson_nll_loss",
        "dtype": "float32",
        "sound": poisson_nll_loss,
        "limits": {},
        "order": 1,
    },
]
