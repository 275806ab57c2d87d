"""Liger's kernels under the names of the oracle's ops, for gpu.py to check with `compare --impl`."""

from liger_kernel.transformers import functional as liger
from torch import Tensor

import oracle


@oracle.limits(ndim=2, form="indices")
def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    return liger.liger_cross_entropy(
        input, target, weight, ignore_index=ignore_index, reduction=reduction, label_smoothing=label_smoothing
    )


@oracle.limits(ndim=2, form="indices")
def linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    linear_bias: Tensor | None = None,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
) -> Tensor:
    return liger.liger_fused_linear_cross_entropy(
        input, linear_weight, target, linear_bias, ignore_index=ignore_index, label_smoothing=label_smoothing
    )


@oracle.limits(ndim=2)
def kl_div(input: Tensor, target: Tensor, reduction: str = "mean", log_target: bool = False) -> Tensor:
    return liger.liger_kl_div(input, target, reduction=reduction, log_target=log_target)


def softmax(input: Tensor) -> Tensor:
    return liger.liger_softmax(input)
