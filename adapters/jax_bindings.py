"""The functions of jax.nn and optax. A key is an op's name, with the label of a form after a colon."""

from oracle.adapters.binding import Binding

IMPORTS = "import jax\nimport jax.numpy as jnp\nimport optax"

_CLASS_AXIS = "axis=min(1, input.ndim - 1)"

BINDINGS = {
    "bce_with_logits": Binding("optax.losses.sigmoid_binary_cross_entropy(input, target)"),
    "cross_entropy:class indices": Binding(
        f"optax.losses.softmax_cross_entropy_with_integer_labels(input, target, {_CLASS_AXIS})"
    ),
    "cross_entropy:class probabilities": Binding(f"optax.losses.softmax_cross_entropy(input, target, {_CLASS_AXIS})"),
}
