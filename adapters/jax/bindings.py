"""The functions of jax.nn and optax. A key is an op's name, with the label of an overload after a colon."""

from oracle.adapters.binding import Binding

IMPORTS = "import jax\nimport jax.numpy as jnp\nimport optax"

_CLASS_AXIS = "axis=min(1, input.ndim - 1)"

BINDINGS = {
    "bce_with_logits": Binding("optax.losses.sigmoid_binary_cross_entropy(input, target)"),
    "cross_entropy:class indices": Binding(
        f"optax.losses.softmax_cross_entropy_with_integer_labels(input, target, {_CLASS_AXIS})"
    ),
    "cross_entropy:class probabilities": Binding(f"optax.losses.softmax_cross_entropy(input, target, {_CLASS_AXIS})"),
    "celu": Binding("jax.nn.celu(input, alpha)"),
    # optax floors the squared norms. The square of the usual eps is 0 in float16, which would be no floor at all.
    "cosine_similarity": Binding(
        "optax.losses.cosine_similarity("
        "x1, x2, epsilon=max(eps**2, float(jnp.finfo(x1.dtype).smallest_subnormal)), axis=dim)"
    ),
    "dice_loss": Binding(
        "optax.losses.dice_loss(input, target, class_weights=weight, smooth=smooth, alpha=alpha, beta=beta,"
        " ignore_background=ignore_background)"
    ),
    "elu": Binding("jax.nn.elu(input, alpha)"),
    "gelu": Binding('jax.nn.gelu(input, approximate=approximate == "tanh")'),
    "glu": Binding("jax.nn.glu(input, axis=dim)"),
    "hardsigmoid": Binding("jax.nn.hard_sigmoid(input)"),
    "hardswish": Binding("jax.nn.hard_swish(input)"),
    "hardtanh": Binding("jax.nn.hard_tanh(input)"),
    "hinge_loss": Binding("optax.losses.hinge_loss(input, target)"),
    "huber_loss": Binding("optax.losses.huber_loss(input, target, delta=delta)"),
    # optax sums over an axis, and an empty tuple of axes leaves the terms.
    "kl_div:probabilities": Binding("optax.losses.kl_divergence(input, target, axis=())"),
    "kl_div:log-probabilities": Binding("optax.losses.kl_divergence_with_log_targets(input, target, axis=())"),
    "layer_norm": Binding("jax.nn.standardize(input, epsilon=eps)"),
    "leaky_relu": Binding("jax.nn.leaky_relu(input, negative_slope)"),
    "log_cosh": Binding("optax.losses.log_cosh(input, target)"),
    "log_softmax": Binding("jax.nn.log_softmax(input, axis=dim)"),
    "logaddexp": Binding("jnp.logaddexp(input, other)"),
    "logit": Binding("jax.scipy.special.logit(input)"),
    "logsigmoid": Binding("jax.nn.log_sigmoid(input)"),
    "logsumexp": Binding("jax.nn.logsumexp(input, axis=dim, keepdims=keepdim)"),
    "mish": Binding("jax.nn.mish(input)"),
    "mse_loss": Binding("optax.losses.squared_error(input, target)"),
    "ntxent": Binding("optax.losses.ntxent(input, target, temperature)"),
    "poly_loss_cross_entropy": Binding(
        f"optax.losses.poly_loss_cross_entropy(input, target, epsilon=epsilon, {_CLASS_AXIS})"
    ),
    "relu": Binding("jax.nn.relu(input)"),
    "relu6": Binding("jax.nn.relu6(input)"),
    "selu": Binding("jax.nn.selu(input)"),
    "sigmoid": Binding("jax.nn.sigmoid(input)"),
    "sigmoid_focal_loss": Binding("optax.losses.sigmoid_focal_loss(input, target, alpha=alpha, gamma=gamma)"),
    "silu": Binding("jax.nn.silu(input)"),
    "softmax": Binding("jax.nn.softmax(input, axis=dim)"),
    "softplus": Binding("jax.nn.softplus(input)", pins={"threshold": float("inf")}),
    "softsign": Binding("jax.nn.soft_sign(input)"),
    "tanh": Binding("jax.nn.tanh(input)"),
}
