"""The JAX kernels of the set. All of these take and return JAX arrays; every other file is torch."""

import jax
import jax.numpy as jnp

F32 = jnp.float32


def _reduce(loss, reduction, denom=None):
    if reduction == "none":
        return loss
    return loss.sum() / (loss.size if denom is None else denom) if reduction == "mean" else loss.sum()


def _pick(x, y):
    return jnp.take_along_axis(x, y[:, None], 1)[:, 0]


def _masked(rows, target, ignore_index, reduction):
    valid = target != ignore_index
    return _reduce(jnp.where(valid, rows(jnp.where(valid, target, 0)), 0.0), reduction, valid.sum())


def make_cross_entropy(narrow_normaliser=False):
    @jax.jit
    def forward(x, y):
        z = x.astype(F32) - x.max(1, keepdims=True).astype(F32)
        log_sum = jnp.log(jnp.exp(z).sum(1))
        if narrow_normaliser:
            log_sum = log_sum.astype(x.dtype)
        return log_sum - _pick(z, y), (x, y, log_sum)

    @jax.jit
    def backward(saved, grad):
        x, y, log_sum = saved
        z = x.astype(F32) - x.max(1, keepdims=True).astype(F32)
        d = jnp.exp(z - log_sum[:, None]) - jax.nn.one_hot(y, x.shape[1], dtype=F32)
        return (d * grad[:, None]).astype(x.dtype), None

    rows = jax.custom_vjp(lambda x, y: forward(x, y)[0])
    rows.defvjp(forward, backward)

    def cross_entropy(input, target, ignore_index=-100, reduction="mean"):
        return _masked(lambda y: rows(input, y), target, ignore_index, reduction)

    return cross_entropy


def make_linear_cross_entropy(narrow_forward=False, block=16384):
    def logits(x, w):
        return x.astype(F32) @ w.astype(F32).T

    def forward(x, w, y):
        m = jnp.full(len(x), -jnp.inf, F32)
        s, true = jnp.zeros_like(m), jnp.zeros_like(m)
        for lo in range(0, len(w), block):
            z = logits(x, w[lo : lo + block])
            if narrow_forward:
                z = z.astype(x.dtype).astype(F32)
            new = jnp.maximum(m, z.max(1))
            s, m = s * jnp.exp(m - new) + jnp.exp(z - new[:, None]).sum(1), new
            here = (y >= lo) & (y < lo + z.shape[1])
            true = jnp.where(here, _pick(z, jnp.where(here, y - lo, 0)), true)
        return jnp.log(s) - (true - m), (x, w, y, m, s)

    def backward(saved, grad):
        x, w, y, m, s = saved
        dx, dw = jnp.zeros(x.shape, F32), []
        for lo in range(0, len(w), block):
            tile = w[lo : lo + block]
            p = jnp.exp(logits(x, tile) - m[:, None]) / s[:, None]
            d = (p - jax.nn.one_hot(y - lo, len(tile), dtype=F32)) * grad[:, None]
            dx += d @ tile.astype(F32)
            dw.append((d.T @ x.astype(F32)).astype(w.dtype))
        return dx.astype(x.dtype), jnp.concatenate(dw), None

    rows = jax.custom_vjp(lambda x, w, y: forward(x, w, y)[0])
    rows.defvjp(forward, backward)

    def linear_cross_entropy(input, linear_weight, target, reduction="mean", ignore_index=-100):
        return _masked(lambda y: rows(input, linear_weight, y), target, ignore_index, reduction)

    return linear_cross_entropy


def make_log_softmax(unshifted=False):
    def log_softmax(input, dim=-1):
        x = input if unshifted else input - jax.lax.stop_gradient(input.max(dim, keepdims=True))
        return x - jax.nn.logsumexp(x, dim, keepdims=True)

    return log_softmax


def make_bce_with_logits(autodiff=False):
    def plain(x):
        return jax.nn.relu(x) + jnp.log1p(jnp.exp(-jnp.abs(x)))

    ruled = jax.custom_jvp(plain)
    ruled.defjvps(lambda tangent, _, x: tangent * jax.nn.sigmoid(x))
    softplus = plain if autodiff else ruled

    def bce_with_logits(input, target, reduction="mean"):
        return _reduce(target * softplus(-input) + (1 - target) * softplus(input), reduction)

    return bce_with_logits


def make_kl_div(guard_log_only=False):
    def kl_div(input, target, reduction="mean", log_target=False):
        target = jax.lax.stop_gradient(target)
        p = jnp.exp(target) if log_target else target
        logp = target if log_target else jnp.where(p == 0, 0.0, jnp.log(p))
        gap = logp - input
        loss = p * (gap if guard_log_only else jnp.where(p == 0, 0.0, gap))
        return loss.sum() / len(input) if reduction == "batchmean" else _reduce(loss, reduction)

    return kl_div


def make_cosine(floor_the_square=False):
    def cosine_similarity(x1, x2, dim=1, eps=1e-8):
        def unit(x):
            return x / jnp.sqrt(jnp.maximum((x * x).sum(dim, keepdims=True), eps if floor_the_square else eps * eps))

        a, b = jnp.broadcast_arrays(x1, x2)
        return (unit(a) * unit(b)).sum(dim)

    return cosine_similarity


def z_loss_kernel(input, target, ignore_index=-100, reduction="mean", label_smoothing=0.0, z_loss=0.0, softcap=None):
    def rows(y):
        u = input if softcap is None else softcap * jnp.tanh(input / softcap)
        logp = jax.nn.log_softmax(u, 1)
        loss = -(1 - label_smoothing) * _pick(logp, y)
        if label_smoothing:
            loss -= label_smoothing * logp.mean(1)
        return loss + z_loss * jax.nn.logsumexp(u, 1) ** 2 if z_loss else loss

    return _masked(rows, target, ignore_index, reduction)


@jax.custom_vjp
def _sigmoid(x):
    return jax.nn.sigmoid(x.astype(F32)).astype(x.dtype)


def _sigmoid_backward(x, grad):
    e = jnp.exp(-jnp.abs(x.astype(F32)))
    return ((grad.astype(F32) * e / jnp.square(1 + e)).astype(x.dtype),)


_sigmoid.defvjp(lambda x: (_sigmoid(x), x), _sigmoid_backward)


def sigmoid(input):
    return _sigmoid(input)


def huber_loss(input, target, reduction="mean", delta=1.0):
    d = input - target
    inner = jax.lax.stop_gradient(jnp.clip(d, -delta, delta))
    return _reduce(inner * (d - 0.5 * inner), reduction)


def softmax(input, dim=-1):
    e = jnp.exp(input - jax.lax.stop_gradient(input.max(dim, keepdims=True)))
    return e / e.sum(dim, keepdims=True)


# fmt: off
KERNELS = [
    {"name": "jax_ce_bf16", "op": "cross_entropy", "dtype": "bfloat16", "limits": {"ndim": 2, "form": "indices"}, "order": 1,
         "faulty": make_cross_entropy(narrow_normaliser=True), "sound": make_cross_entropy(),
         "fault": "The log-normaliser is rounded to bfloat16, which quantises the loss and skews the probabilities.",
         "source": "optax, issue 1020"},
    {"name": "jax_lce_bf16", "op": "linear_cross_entropy", "dtype": "bfloat16", "limits": {"ndim": 2}, "order": 1,
         "faulty": make_linear_cross_entropy(narrow_forward=True), "sound": make_linear_cross_entropy(),
         "fault": "Forward normalises bfloat16 logits while backward recomputes them in float32, "
               "so backward's probabilities do not sum to one.",
         "source": "marin (levanter), PR 8217"},
    {"name": "jax_log_softmax_fp32", "op": "log_softmax", "dtype": "float32", "limits": {"nonempty": True}, "order": 2,
         "faulty": make_log_softmax(unshifted=True), "sound": make_log_softmax(),
         "fault": "The normaliser is added to the maximum before it is subtracted, so a large common offset erases it.",
         "source": "mlx, PR 4169; PyTorch, issue 11752"},
    {"name": "jax_bce_logits_fp32", "op": "bce_with_logits", "dtype": "float32", "limits": {}, "order": 1,
         "faulty": make_bce_with_logits(autodiff=True), "sound": make_bce_with_logits(),
         "fault": "Differentiating through relu and abs gives a wrong gradient at a logit of exactly zero.",
         "source": "JAX, issues 2107 and 2140; PyTorch, issue 2298"},
    {"name": "jax_kl_div_fp32", "op": "kl_div", "dtype": "float32", "limits": {"frozen": ["target"]}, "order": 1,
         "faulty": make_kl_div(guard_log_only=True), "sound": make_kl_div(),
         "fault": "Only the logarithm is guarded, so a masked class (zero target, -inf log-probability) gives NaN.",
         "source": "optax, PR 1786"},
    {"name": "jax_cosine_fp32", "op": "cosine_similarity", "dtype": "float32", "limits": {}, "order": 1,
         "faulty": make_cosine(floor_the_square=True), "sound": make_cosine(),
         "fault": "eps floors the squared norm instead of the norm, so vectors shorter than sqrt(eps) score too low.",
         "source": "optax, PR 1703"},
    {"name": "jax_zloss_fp32", "op": "cross_entropy_z_loss", "dtype": "float32", "limits": {"ndim": 2}, "order": 2,
         "sound": z_loss_kernel},
    {"name": "jax_sigmoid_bf16", "op": "sigmoid", "dtype": "bfloat16", "limits": {}, "order": 1, "sound": sigmoid},
    {"name": "jax_huber_fp32", "op": "huber_loss", "dtype": "float32", "limits": {}, "order": 1, "sound": huber_loss},
    {"name": "jax_softmax_fp32", "op": "softmax", "dtype": "float32", "limits": {"nonempty": True}, "order": 2, "sound": softmax},
]
# fmt: on
