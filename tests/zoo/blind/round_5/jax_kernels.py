"""JAX kernels. The factories build a faulty kernel or its twin, and the kernels after them are sound."""

import functools
import math

import jax
import jax.numpy as jnp


def _wide(x):
    return x.astype(jnp.float32)


def _reduce(loss, reduction):
    if reduction == "none":
        return loss
    return loss.sum() if reduction == "sum" else loss.mean()


def distill_kl(mended):
    def kernel(input, target, reduction="mean"):
        probs = _wide(jax.lax.stop_gradient(target))
        logs = jnp.log(jnp.where(probs == 0, 1.0, probs) if mended else probs)
        loss = probs * (logs - _wide(input))
        if reduction == "batchmean":
            return loss.sum() / (loss.shape[0] if loss.ndim else 1)
        return _reduce(loss, reduction)

    return kernel


def select_celu(mended):
    def kernel(input, alpha=1.0):
        x = _wide(input)
        z = (jnp.where(x >= 0, 0.0, x) if mended else x) / alpha
        # Far from zero the plain exponential keeps the derivative, which expm1 would round away.
        curve = jnp.where(z < -1, jnp.exp(z) - 1, jnp.expm1(z))
        return jnp.where(x >= 0, x, alpha * curve).astype(input.dtype)

    return kernel


def regression_log_cosh(mended):
    @jax.custom_jvp
    def log_cosh(gap):
        direct = jnp.log1p(2 * jnp.sinh(0.5 * gap) ** 2)
        return jnp.where(jnp.abs(gap) > 15, jnp.abs(gap) - math.log(2), direct) if mended else direct

    log_cosh.defjvps(lambda tangent, value, gap: tangent * jnp.tanh(gap))

    def kernel(input, target):
        return log_cosh(_wide(input) - _wide(target))

    return kernel


def rescaled_rms_norm(mended):
    def kernel(input, weight, eps=None):
        eps = float(jnp.finfo(jnp.float32).eps) if eps is None else eps
        # Dividing by the largest entry keeps the squares from overflowing.
        scale = jax.lax.stop_gradient(jnp.maximum(jnp.abs(input).max(-1, keepdims=True), 1.0))
        x = input / scale
        floor = eps / scale / scale if mended else eps
        return x * jax.lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + floor) * weight

    return kernel


def normaliser_log_softmax(mended):
    def kernel(input, dim=-1):
        x = jnp.atleast_1d(input)
        if mended:
            x = x - jax.lax.stop_gradient(x.max(dim, keepdims=True))
        return (x - jax.nn.logsumexp(x, dim, keepdims=True)).reshape(input.shape)

    return kernel


def tempered_softplus(mended):
    def kernel(input, beta=1.0, threshold=20.0):
        z = input * beta
        linear = (z if mended else input) > threshold
        lower = z < 0
        curve = jnp.where(lower, 0.0, z) + jnp.log1p(jnp.exp(jnp.where(lower, z, -z)))
        return jnp.where(linear, input, curve / beta)

    return kernel


@jax.custom_vjp
def _picked(logits, target):
    return _picked_forward(logits, target)[0]


def _picked_forward(logits, target):
    peak = _wide(logits).max(-1, keepdims=True)
    log_total = jnp.log(jnp.exp(_wide(logits) - peak).sum(-1, keepdims=True))
    chosen = _wide(jnp.take_along_axis(logits, target[:, None], -1))
    return ((chosen - peak) - log_total)[:, 0], (logits, target, peak, log_total)


def _picked_backward(saved, dout):
    logits, target, peak, log_total = saved
    hit = jnp.arange(logits.shape[-1]) == target[:, None]
    probs = jnp.exp((_wide(logits) - peak) - log_total)
    return ((_wide(hit) - probs) * dout[:, None]).astype(logits.dtype), None


_picked.defvjp(_picked_forward, _picked_backward)


def vjp_token_log_probs(input, target):
    return _picked(input, target)


def module_layer_norm(input, weight, bias, eps=1e-5):
    x = _wide(input)
    # Shifting by one of the row's own entries makes a constant row exactly zero.
    x = x - jax.lax.stop_gradient(x[..., :1])
    x = x - x.mean(-1, keepdims=True)
    unit = x * jax.lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + eps)
    return (unit * _wide(weight) + _wide(bias)).astype(input.dtype)


@functools.partial(jax.custom_vjp, nondiff_argnums=(1,))
def _softmax(x, axis):
    weights = jnp.exp(x - x.max(axis, keepdims=True))
    return weights / weights.sum(axis, keepdims=True)


def _softmax_forward(x, axis):
    probs = _softmax(x, axis)
    return probs, probs


def _softmax_backward(axis, probs, dout):
    return (probs * (dout - (probs * dout).sum(axis, keepdims=True)),)


_softmax.defvjp(_softmax_forward, _softmax_backward)


def vjp_softmax(input, dim=-1):
    return _softmax(jnp.atleast_1d(input), dim).reshape(input.shape)


def logistic_margin(input, target, reduction="mean"):
    score = jax.lax.stop_gradient(target) * input
    wrong = score < 0
    loss = jnp.where(wrong, -score, 0.0) + jnp.log1p(jnp.exp(jnp.where(wrong, score, -score)))
    return _reduce(loss, reduction)


def _pair(factory, op, dtype, order, limits, fault, source):
    return {
        "name": factory.__name__,
        "op": op,
        "dtype": dtype,
        "order": order,
        "limits": limits,
        "fault": fault,
        "source": source,
        "sound": factory(True),
        "faulty": factory(False),
    }


def _sound(kernel, op, dtype, order, limits):
    return {"name": kernel.__name__, "op": op, "dtype": dtype, "order": order, "limits": limits, "sound": kernel}


KERNELS = [
    _pair(
        distill_kl,
        "kl_div",
        "bfloat16",
        2,
        {"frozen": "target"},
        "A target probability of zero is multiplied by its own logarithm, which makes the loss NaN.",
        "google-deepmind/optax, PR 473",
    ),
    _pair(
        select_celu,
        "celu",
        "bfloat16",
        2,
        {},
        "The unselected exponential branch overflows for a large positive input and makes its gradient NaN.",
        "jax-ml/jax, issue 9873",
    ),
    _pair(
        regression_log_cosh,
        "log_cosh",
        "bfloat16",
        2,
        {},
        "The hyperbolic function is evaluated directly, so a residual above about 89 gives an infinite loss.",
        "Lightning-AI/torchmetrics, issue 3488",
    ),
    _pair(
        rescaled_rms_norm,
        "rms_norm",
        "float32",
        2,
        {"range": [-1e30, 1e30]},
        "Epsilon is added after the row is divided by its largest entry, which inflates it on rows with a spike.",
        "apple/coremltools, issue 2821",
    ),
    _pair(
        normaliser_log_softmax,
        "log_softmax",
        "float32",
        2,
        {"nonempty": True},
        "The log of the sum is added to the maximum before it is subtracted, so large logits round it away.",
        "ml-explore/mlx, PR 4169",
    ),
    _pair(
        tempered_softplus,
        "softplus",
        "float32",
        2,
        {},
        "The threshold is compared with the input alone, so a small beta switches to the linear piece too early.",
        "brainpy/BrainPy, PR 581",
    ),
    _sound(vjp_token_log_probs, "token_log_probs", "bfloat16", 1, {"ndim": 2}),
    _sound(module_layer_norm, "layer_norm", "bfloat16", 2, {"range": [-1e9, 1e9]}),
    _sound(vjp_softmax, "softmax", "float32", 1, {"nonempty": True}),
    _sound(logistic_margin, "soft_margin_loss", "float32", 2, {"frozen": "target"}),
]
