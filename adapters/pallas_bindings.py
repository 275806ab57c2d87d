"""The kernels of `oracle.kernels_pallas`."""

from oracle.adapters.binding import Binding

IMPORTS = "from oracle import kernels_pallas as kernels"


def _kernel(name: str, tensors: str, *options: str) -> Binding:
    keywords = "".join(f"{option}={option}, " for option in options)
    return Binding(f'kernels.{name}({tensors}, {keywords}implementation="kernel")')


BINDINGS = {
    "bce": _kernel("bce", "input, target, weight", "reduction"),
    "bce_with_logits": _kernel("bce_with_logits", "input, target, weight", "pos_weight", "reduction"),
    "cross_entropy:class indices": _kernel(
        "cross_entropy", "input, target, weight", "ignore_index", "reduction", "label_smoothing"
    ),
    "hardshrink": _kernel("hardshrink", "input, lambd"),
    "linear_cross_entropy:class indices": _kernel(
        "linear_cross_entropy",
        "input, linear_weight, target",
        "linear_bias",
        "weight",
        "ignore_index",
        "reduction",
        "label_smoothing",
    ),
}
