"""Paddle's functions. A key is an op's name, with the label of an overload after a colon.

Three of them mean something else than the ops of their names, and are left out: `ctc_loss` takes logits, `dice_loss`
pools the classes, and `cosine_similarity` floors the product of the norms.
"""

from dataclasses import replace

from oracle.adapters.backend import BoundBackend
from oracle.adapters.binding import Binding
from oracle.spec.limits import Limits
from oracle.spec.observation import Adapter
from oracle.spec.op import Op, Overload

IMPORTS = "import paddle\nimport paddle.nn.functional as F"

_RAW = "paddle._C_ops.sigmoid_cross_entropy_with_logits(input, target, pos_weight, normalize, ignore_index)"
_INPUT, _TARGET = (f"paddle.moveaxis({name}, min(1, {name}.ndim - 1), -1)" for name in ("input", "target"))
_TRIPLET = "anchor, positive, negative, margin=margin, swap=swap, reduction=reduction"

BINDINGS = {
    "bce": Binding("F.binary_cross_entropy(input, target, weight, reduction)"),
    "bce_with_logits": Binding("F.binary_cross_entropy_with_logits(input, target, weight, reduction, pos_weight)"),
    "celu": Binding("F.celu(input, alpha)"),
    "cosine_embedding_loss": Binding("F.cosine_embedding_loss(input1, input2, target, margin, reduction)"),
    # Paddle weighs a smoothed or soft row as a whole, where torch weighs each of its classes.
    "cross_entropy:class indices": Binding(f"F.cross_entropy({_INPUT}, target, weight, ignore_index, reduction)"),
    "cross_entropy:class probabilities": Binding(
        f"F.cross_entropy({_INPUT}, {_TARGET}, reduction=reduction, soft_label=True, label_smoothing=label_smoothing)"
        f'.reshape({_INPUT}.shape[:-1] if reduction == "none" else [])'
    ),
    "elu": Binding("F.elu(input, alpha)"),
    "gaussian_nll_loss": Binding("F.gaussian_nll_loss(input, target, var, full, eps, reduction)"),
    "gelu": Binding('F.gelu(input, approximate == "tanh")'),
    "glu": Binding("F.glu(input, dim)"),
    "hardshrink": Binding("F.hardshrink(input, lambd)"),
    "hardsigmoid": Binding("F.hardsigmoid(input, 1 / 6)"),
    "hardswish": Binding("F.hardswish(input)"),
    "hardtanh": Binding("F.hardtanh(input, min_val, max_val)"),
    "hinge_embedding_loss": Binding("F.hinge_embedding_loss(input, target, margin, reduction)"),
    "huber_loss": Binding("F.smooth_l1_loss(input, target, reduction, delta)"),
    "kl_div": Binding("F.kl_div(input, target, reduction, log_target)"),
    "l1_loss": Binding("F.l1_loss(input, target, reduction)"),
    "leaky_relu": Binding("F.leaky_relu(input, negative_slope)"),
    "log_softmax": Binding("F.log_softmax(input, dim)"),
    "logaddexp": Binding("paddle.logaddexp(input, other)"),
    "logit": Binding("paddle.logit(input, eps)"),
    "logsigmoid": Binding("F.log_sigmoid(input)"),
    "logsumexp": Binding("paddle.logsumexp(input, dim, keepdim)"),
    "margin_ranking_loss": Binding("F.margin_ranking_loss(input1, input2, target, margin, reduction)"),
    "mish": Binding("F.mish(input)"),
    "mse_loss": Binding("F.mse_loss(input, target, reduction)"),
    "multi_margin_loss": Binding("F.multi_margin_loss(input, target, p, margin, weight, reduction)"),
    "multilabel_margin_loss": Binding("F.multi_label_margin_loss(input, target, reduction)"),
    "multilabel_soft_margin_loss": Binding("F.multi_label_soft_margin_loss(input, target, weight, reduction)"),
    "nll_loss": Binding("F.nll_loss(input, target, weight, ignore_index, reduction)"),
    "poisson_nll_loss": Binding("F.poisson_nll_loss(input, target, log_input, full, eps, reduction)"),
    "relu": Binding("F.relu(input)"),
    "relu6": Binding("F.relu6(input)"),
    "selu": Binding("F.selu(input)"),
    "sigmoid": Binding("F.sigmoid(input)"),
    "sigmoid_cross_entropy_with_logits": Binding(
        '{"none": lambda losses: losses, "sum": paddle.sum, "mean": paddle._C_ops.mean_all, '
        f'"mean_all": paddle._C_ops.mean_all}}[reduction]({_RAW})'
    ),
    # Paddle always balances the classes, so alpha cannot be None.
    "sigmoid_focal_loss": Binding(
        "F.sigmoid_focal_loss(input, target, alpha=0.25, gamma=gamma, reduction=reduction)", pins={"alpha": 0.25}
    ),
    "silu": Binding("F.silu(input)"),
    "smooth_l1_loss": Binding("F.smooth_l1_loss(input, target, reduction, beta, is_huber=False)"),
    "soft_margin_loss": Binding("F.soft_margin_loss(input, target, reduction)"),
    "softmax": Binding("F.softmax(input, dim)"),
    "softplus": Binding("F.softplus(input, beta, threshold)"),
    "softshrink": Binding("F.softshrink(input, lambd)"),
    "softsign": Binding("F.softsign(input)"),
    "tanh": Binding("F.tanh(input)"),
    "tanhshrink": Binding("F.tanhshrink(input)"),
    "threshold": Binding("F.thresholded_relu(input, threshold, value)"),
    "triplet_margin_loss": Binding(f"F.triplet_margin_loss({_TRIPLET}, p=p, epsilon=eps)"),
    "triplet_margin_with_distance_loss": Binding(f"F.triplet_margin_with_distance_loss({_TRIPLET})"),
}

#: The ranks that Paddle takes, where torch takes more.
RANKS = {
    "cosine_embedding_loss": (2,),
    "multi_margin_loss": (2,),
    "multilabel_margin_loss": (2,),
    "nll_loss": (2, 3, 4, 5, 6, 7),
    # It raises on every 1-d input, which would leave none of its numbers checked.
    "sigmoid_focal_loss": (0, 2, 3, 4, 5, 6),
}


class PaddleBackend(BoundBackend):
    """Paddle's own functions, within the ranks that they take."""

    def __init__(self, name: str, framework: str) -> None:
        super().__init__(name, framework, IMPORTS, BINDINGS, ("paddle", "pip install paddlepaddle"))

    def adapter(self, op: Op, overload: Overload, device: str | None) -> Adapter | None:
        adapter = super().adapter(op, overload, device)
        if adapter and op.name in RANKS:
            adapter.offer = replace(adapter.offer, limits=Limits(ndim=RANKS[op.name]))
        return adapter
