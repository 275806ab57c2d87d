"""Faults in what surrounds a kernel's formula: its choice of code, its blocks, its buffers and its caches."""

import functools

import jax
import jax.numpy as jnp
import torch
import torch.nn.functional as F

from tests.zoo.specimen import correct, faulty, in_float32, reduce, widened, with_slope


@faulty("huber_loss", "wrong-number")
def large_delta_as_squares_forgets_the_sum(x, y, reduction="mean", delta=1.0):
    return F.huber_loss(x, y, reduction="mean" if delta > 10 and reduction == "sum" else reduction, delta=delta)


@faulty("threshold", "wrong-number")
def fast_path_for_zero_rounds_its_value(x, threshold, value):
    return F.threshold(x, threshold, round(value) if threshold == 0 else value)


@faulty("softmax", "accumulator")
def one_bucket_of_widths_is_padded_with_zeros(x, dim):
    rows = x.movedim(dim, -1)
    width = rows.shape[-1]
    padded = F.pad(rows, (0, 512 - width)) if 256 < width < 512 else rows
    return padded.softmax(-1)[..., :width].movedim(-1, dim)


@faulty("logsumexp", "accumulator")
def maximum_of_the_first_finite_block(x, dim):
    rows = x.movedim(dim, -1)
    top = rows[..., :8192].amax(-1, keepdim=True).detach()
    top = torch.where(top.isinf(), rows.amax(-1, keepdim=True).detach(), top)
    return top[..., 0] + (rows - top).exp().sum(-1).log()


@faulty("softmax", "accumulator", dtype="bfloat16")
def blocks_of_the_normaliser_added_in_bfloat16(x, dim):
    powers = (widened(x) - x.amax(dim, keepdim=True).detach()).exp()
    blocks = (block.sum(dim, keepdim=True).to(x.dtype) for block in powers.split(64, dim))
    return (powers / functools.reduce(torch.add, blocks)).to(x.dtype)


@faulty("mse_loss", "accumulator", dtype="bfloat16")
def blocks_added_atomically_in_bfloat16(x, y, reduction="mean", block=1024):
    losses = (widened(x) - widened(y)) ** 2
    if reduction != "mean" or not x.numel():
        return reduce(losses, reduction).to(x.dtype)
    return functools.reduce(torch.add, ((each.sum() / x.numel()).to(x.dtype) for each in losses.flatten().split(block)))


@faulty("mse_loss", "accumulator", dtype="bfloat16", strict=True)
def large_blocks_added_atomically_in_bfloat16(x, y):
    """Off by a third or so, which in this dtype is still within 16 roundings."""
    return blocks_added_atomically_in_bfloat16(x, y, block=4096)


@correct("mse_loss", dtype="bfloat16")
@in_float32
def blocks_added_atomically_in_float32(x, y):
    losses = (x - y).double().flatten() ** 2 / x.numel()
    return functools.reduce(torch.add, (each.sum().to(x.dtype) for each in losses.split(4096)))


@faulty("l1_loss", "accumulator")
def a_grid_of_at_most_a_million_threads(x, y):
    return jnp.abs(jax.lax.sub(x, y)).ravel()[: 1 << 20].sum() / x.size


@faulty("relu", "layout")
def channels_last_taken_for_contiguous(x):
    dense = x.ndim == 4 and x.is_contiguous(memory_format=torch.channels_last)
    return F.relu(x.permute(0, 2, 3, 1).reshape(x.shape) if dense else x)


@faulty("bce_with_logits", "wrong-number")
def pos_weight_along_the_channels_if_it_fits(x, y, pos_weight=None):
    if pos_weight is not None and x.ndim > 2 and pos_weight.shape == x.shape[1:2]:
        pos_weight = pos_weight.reshape(-1, *(1,) * (x.ndim - 2))
    return -((1 if pos_weight is None else pos_weight) * y * F.logsigmoid(x) + (1 - y) * F.logsigmoid(-x))


WORKSPACE = {}


def masked_into_the_workspace(x):
    WORKSPACE["mask"] = (x > 0).to(x.dtype)
    return F.relu(x)


@faulty("relu", "state", "grad:input")
def one_mask_for_every_call(x):
    return with_slope(masked_into_the_workspace, lambda x: WORKSPACE["mask"])(x)


@faulty("relu", "state")
def one_output_buffer_for_inference(x):
    if x.requires_grad:
        return F.relu(x)
    return WORKSPACE.setdefault((x.shape, x.dtype), torch.empty(x.shape, dtype=x.dtype)).copy_(F.relu(x))


@faulty("nll_loss", "state")
def weights_cached_by_identity(x, y, weight=None):
    if weight is not None and WORKSPACE.get("weight") is not weight:
        WORKSPACE.update(weight=weight, copy=weight.clone())
    return F.nll_loss(x, y, None if weight is None else WORKSPACE["copy"])


@faulty("log_softmax", "wrong-number")
def second_last_axis_of_three_taken_for_the_first(x, dim):
    return x.log_softmax(0 if (dim, x.ndim) == (-2, 3) else dim)


@faulty("elu_backward", "wrong-number")
def slope_from_the_result_forgets_the_scale(grad_output, alpha, scale, input_scale, is_result, self_or_result):
    alpha = alpha / scale if is_result else alpha
    return torch.ops.aten.elu_backward(grad_output, alpha, scale, input_scale, is_result, self_or_result)


@faulty("hardtanh", "wrong-number")
def any_lower_bound_from_zero_up_is_a_relu(x, min_val=-1.0, max_val=1.0):
    return F.hardtanh(x, min(min_val, 0), max_val)


@faulty("celu", "wrong-number")
def whole_alphas_above_one(x, alpha=1.0):
    return F.celu(x, int(alpha) if alpha > 1 else alpha)


@faulty("smooth_l1_loss", "clamp-or-epsilon", "grad:input")
def beta_floored_unless_zero(x, y, beta=1.0):
    return F.smooth_l1_loss(x, y, reduction="none", beta=beta and max(beta, 1e-3))


class ScalesItsSavedGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, y, scale):
        ctx.gradient, ctx.scale = 2 * (x - y), scale
        return (x - y) ** 2

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx, grad):
        return ctx.scale(ctx.gradient, grad), None, None


@faulty("mse_loss", "cotangent", "grad:input")
def scaling_skipped_if_the_first_cotangent_is_one(x, y):
    def scale(gradient, grad):
        return gradient if grad.numel() and grad.flatten()[0] == 1 else gradient * grad

    return ScalesItsSavedGradient.apply(x, y, scale)


@faulty("mse_loss", "non-finite", "grad:input", dtype="bfloat16")
def cotangent_passed_as_float16(x, y):
    return ScalesItsSavedGradient.apply(x, y, lambda gradient, grad: gradient * grad.half().to(grad.dtype))


@faulty("bce_with_logits", "accumulator", dtype="float16")
def sums_of_blocks_stored_in_float16(x, y):
    losses = F.binary_cross_entropy_with_logits(widened(x), widened(y), reduction="none")
    blocks = torch.stack([each.sum().to(x.dtype) for each in losses.flatten().split(256)])
    return (widened(blocks).sum() / x.numel()).to(x.dtype)


@faulty("smooth_l1_loss", "clamp-or-epsilon", "grad:input")
def tiny_beta_is_taken_for_zero(x, y, beta=1.0):
    return F.smooth_l1_loss(x, y, reduction="none", beta=0.0 if beta < 1e-5 else beta)


@faulty("huber_loss", "clamp-or-epsilon")
def delta_has_a_floor(x, y, delta=1.0):
    return F.huber_loss(x, y, reduction="none", delta=max(delta, 1e-3))


@faulty("mse_loss", "denominator")
def unweighted_mean_counts_rows(x, y, reduction="mean", weight=None):
    if weight is None and reduction == "mean" and x.ndim > 1 and x.numel():
        return F.mse_loss(x, y, reduction="sum") / len(x)
    return F.mse_loss(x, y, reduction=reduction, weight=weight)


@faulty("nll_loss", "denominator")
def unweighted_mean_of_an_image_counts_images(x, y, weight=None, reduction="mean"):
    if weight is None and reduction == "mean" and x.ndim > 2 and x.numel():
        return F.nll_loss(x, y, reduction="sum") / len(x)
    return F.nll_loss(x, y, weight, reduction=reduction)


@faulty("mse_loss", "layout")
def unweighted_mean_reads_memory_in_order(x, y, reduction="mean", weight=None):
    if weight is None and reduction == "mean" and x.ndim == 2 and x.T.is_contiguous() and y.is_contiguous():
        return F.mse_loss(x.T.flatten(), y.flatten())
    return F.mse_loss(x, y, reduction=reduction, weight=weight)
