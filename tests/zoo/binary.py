"""bce_with_logits, bce and hardshrink."""

import jax
import jax.numpy as jnp
import numpy as np
import torch
import torch.nn.functional as F

from tests.zoo.specimen import correct, faulty, in_float32, reduce, widened

LOGITS = "bce_with_logits"


def softplus(x):
    return torch.where(x > 0, x, 0) + torch.log1p(torch.exp(torch.where(x > 0, -x, x)))


def losses(x, y):
    return y * softplus(-x) + (1 - y) * softplus(x)


@correct(LOGITS)
def two_softplus_terms(x, y, weight=None, reduction="mean", pos_weight=None):
    wide, y = widened(x), widened(y)
    loss = (1 if pos_weight is None else pos_weight) * y * softplus(-wide) + (1 - y) * softplus(wide)
    return reduce(loss if weight is None else loss * weight, reduction).to(x.dtype)


@correct(LOGITS)
def log_sigmoids(x, y, reduction="mean"):
    return reduce(-(y * F.logsigmoid(x) + (1 - y) * F.logsigmoid(-x)), reduction)


@correct(LOGITS)
@in_float32
def branch_on_the_sign(x, y):
    negative = x < 0
    return torch.where(negative, -x * y, x - x * y) + torch.log1p(torch.exp(torch.where(negative, x, -x)))


@correct(LOGITS)
def only_a_mean(x, y):
    return losses(x.double(), y.double()).mean().to(x.dtype)


class Fused(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, y):
        ctx.save_for_backward(x, y)
        return (x.clamp(min=0) - x * y + torch.log1p(torch.exp(-x.abs()))).to(x.dtype)

    @staticmethod
    def backward(ctx, grad):
        x, y = ctx.saved_tensors
        return grad * (torch.sigmoid(x) - y), None


@correct(LOGITS)
@in_float32
def abs_form_with_its_own_backward(x, y):
    return Fused.apply(x, y)


@correct(LOGITS)
def jax_logaddexp(logits, labels):
    logits = logits.astype(jnp.promote_types(logits.dtype, jnp.float32))
    return jnp.logaddexp(0, logits) - logits * labels


@correct(LOGITS)
def numpy_logaddexp(x, y):
    return y * np.logaddexp(0, -x) + (1 - y) * np.logaddexp(0, x)


@faulty(LOGITS, "false-kink", "grad:input")
def abs_form(x, y):
    return x.clamp(min=0) - x * y + torch.log1p(torch.exp(-x.abs()))


@faulty(LOGITS, "false-kink", "grad:input")
def jax_abs_form(x, y):
    return jnp.maximum(x, 0) - x * y + jnp.log1p(jnp.exp(-jnp.abs(x)))


@faulty(LOGITS, "false-kink", "hess:input")
def kinks_that_cancel_only_once(x, y):
    return (x + x.abs()) / 2 - x * y + torch.log1p(torch.exp(-x.abs()))


@faulty(LOGITS, "overflow")
def textbook_softplus(x, y):
    return torch.log1p(torch.exp(x)) - x * y


@faulty(LOGITS, "overflow", "grad:input")
def nan_through_where(x, y):
    return torch.where(x > 20, x + torch.exp(-x), torch.log1p(torch.exp(x))) - x * y


@faulty(LOGITS, "false-kink overflow", "grad:input")
def two_faults_at_once(x, y):
    return torch.where(x < -50, torch.log1p(torch.exp(-x)) + x - x * y, abs_form(x, y))


@faulty(LOGITS, "cancellation", strict=True)
def lost_tail(x, y):
    return (1 - y) * x + softplus(-x)


@faulty(LOGITS, "clamp-or-epsilon")
def clamped_logits(x, y):
    return losses(x.clamp(-30, 30), y)


@faulty(LOGITS, "slightly-off", dtype="float64")
def float32_inside(x, y):
    return losses(x.clamp(-1e30, 1e30).float(), y.float()).to(x.dtype)


@faulty(LOGITS, "wrong-number")
def labels_rounded(x, y):
    return losses(x, y.round())


@faulty(LOGITS, "wrong-number")
def pos_weight_on_both_terms(x, y, pos_weight=None):
    return losses(x, y) * (1 if pos_weight is None else 1 + (pos_weight - 1) * y)


@faulty(LOGITS, "wrong-number")
def weight_dropped_beside_pos_weight(x, y, weight=None, pos_weight=None):
    return two_softplus_terms(x, y, weight if pos_weight is None else None, "none", pos_weight)


@faulty(LOGITS, "wrong-number")
def weight_broadcast_down_the_rows(x, y, weight=None):
    if weight is not None and weight.ndim == 1 and x.ndim == 2:
        weight = weight[:, None]
    return two_softplus_terms(x, y, weight, "none")


@faulty(LOGITS, "denominator")
def mean_over_the_weights(x, y, weight=None, reduction="mean"):
    if weight is None or reduction != "mean":
        return two_softplus_terms(x, y, weight, reduction)
    return two_softplus_terms(x, y, weight, "sum") / weight.expand_as(x).sum()


@faulty(LOGITS, "denominator")
def mean_over_the_first_axis(x, y, reduction="mean"):
    loss = losses(x, y)
    return loss.sum() / len(x) if reduction == "mean" and x.ndim > 1 else reduce(loss, reduction)


@faulty(LOGITS, "accumulator", dtype="float16")
def sum_in_half(x, y, reduction="mean"):
    loss = losses(widened(x), widened(y)).to(x.dtype)
    return loss.sum() / loss.numel() if reduction == "mean" else reduce(loss, reduction)


@faulty(LOGITS, "accumulator", dtype="bfloat16")
def blocks_added_in_bfloat16(x, y, reduction="mean"):
    loss = losses(widened(x), widened(y))
    if reduction != "mean" or not x.numel():
        return reduce(loss, reduction).to(x.dtype)
    total = x.new_zeros(())
    for block in F.pad(loss.flatten(), (0, -x.numel() % 256)).view(-1, 256).sum(1):
        total = total + block.to(x.dtype)
    return total / x.numel()


@faulty(LOGITS, "accumulator")
def full_last_block_taken_as_empty(x, y, reduction="mean"):
    if reduction == "none" or not x.numel():
        return reduce(losses(x, y), reduction)
    *blocks, last = losses(x, y).flatten().split(256)
    return torch.cat([*blocks, last[: x.numel() % 256]]).sum() / (x.numel() if reduction == "mean" else 1)


@faulty(LOGITS, "wrong-number")
def ragged_tail_left_unwritten(x, y):
    whole = x.numel() if x.numel() < 512 else x.numel() // 32 * 32
    return losses(x, y) * (torch.arange(x.numel()) < whole).view(x.shape)


@faulty(LOGITS, "layout")
def assumes_contiguity(x, y):
    dense = x.numel() and 0 not in x.stride()
    return losses(x.as_strided(x.shape, x.contiguous().stride()) if dense else x, y)


class IgnoresCotangent(Fused):
    @staticmethod
    def backward(ctx, grad):
        x, y = ctx.saved_tensors
        return torch.sigmoid(x) - y, None


@faulty(LOGITS, "cotangent", "grad:input")
def cotangent_ignored(x, y):
    return IgnoresCotangent.apply(x, y)


class OverwritesSaved(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, y):
        ctx.slope = torch.sigmoid(x) - y
        return losses(x, y)

    @staticmethod
    def backward(ctx, grad):
        return ctx.slope.mul_(grad).clone(), None


@faulty(LOGITS, "wrong-number", "grad:input")
def saved_gradient_scaled_in_place(x, y):
    return OverwritesSaved.apply(x, y)


@faulty(LOGITS, "mutation")
def overwrites_its_target(x, y):
    loss = losses(x, y.clone())
    y.data.mul_(0.5)
    return loss


@correct(LOGITS)
@in_float32
def stochastic_rounding(x, y):
    return losses(x, y) * (1 - torch.finfo(x.dtype).eps * torch.from_numpy(NOISE.integers(0, 2, x.shape)).to(x.dtype))


NOISE = np.random.default_rng(0)


@faulty(LOGITS, "no-gradient", "grad:input")
def detached(x, y):
    return losses(x.detach(), y)


@correct(LOGITS, dtype="bfloat16")
def returns_float32(x, y):
    return losses(widened(x), widened(y))


@faulty(LOGITS, "dtype")
def returns_bfloat16(x, y):
    return losses(x, y).bfloat16()


@faulty(LOGITS, "shape")
def squeezes(x, y):
    return losses(x, y).squeeze()


@faulty(LOGITS, "exception")
def rejects_soft_labels(x, y):
    if ((y > 0) & (y < 0.01)).any():
        raise ValueError("a label is too small")
    return losses(x, y)


@jax.custom_jvp
def frozen_slope(x, y):
    return jnp.logaddexp(0, x) - x * y


frozen_slope.defjvps(lambda dx, _, x, y: dx * (jax.lax.stop_gradient(jax.nn.sigmoid(x)) - y), None)


@faulty(LOGITS, "wrong-number", "hess:input")
def jax_slope_without_curvature(x, y):
    return frozen_slope(x, y)


def clamped_log(log, outside):
    return torch.where(outside, -100, log).clamp(min=-100)


@correct("bce")
def guarded_logs(p, y, weight=None, reduction="mean"):
    wide, y = p.double(), y.double()
    low, high = wide < 3.7e-44, wide == 1
    log_p = clamped_log(torch.log(torch.where(low, 1, wide)), low)
    log_q = clamped_log(torch.log1p(-torch.where(high, 0, wide)), high)
    loss = -(y * log_p + (1 - y) * log_q)
    return reduce(loss if weight is None else loss * weight, reduction).to(p.dtype)


@faulty("bce", "clamp-or-epsilon")
def epsilon_in_the_logs(p, y):
    return -(y * torch.log(p + 1e-12) + (1 - y) * torch.log(1 - p + 1e-12))


@faulty("bce", "singularity")
def no_clamp(p, y):
    return -(y * torch.log(p) + (1 - y) * torch.log1p(-p))


@faulty("bce", "singularity", "grad:input")
def clamp_after_the_log(p, y):
    return -(y * torch.log(p).clamp(min=-100) + (1 - y) * torch.log1p(-p).clamp(min=-100))


@correct("hardshrink", strict=True)
def by_where(x, lambd=0.5):
    return torch.where(x.abs() <= lambd, 0, x)


@correct("hardshrink", strict=True)
def by_mask_in_double(x, lambd=0.5):
    return x * ((x.double() > lambd) | (x.double() < -lambd))


@correct("hardshrink", strict=True)
def jax_by_where(x, lambd=0.5):
    return jnp.where(jnp.abs(x) > lambd, x, 0)


@faulty("hardshrink", "boundary")
def keeps_the_threshold(x, lambd=0.5):
    return torch.where(x.abs() < lambd, 0, x)


@faulty("hardshrink", "boundary")
def keeps_the_lower_threshold(x, lambd=0.5):
    return torch.where((x > -lambd) & (x <= lambd), 0, x)


@faulty("hardshrink", "wrong-number")
def zero_means_default(x, lambd=0.5):
    return torch.where(x.abs() <= (lambd or 0.5), 0, x)


@faulty("hardshrink", "wrong-number", "grad:input")
def straight_through(x, lambd=0.5):
    return by_where(x, lambd).detach() + (x - x.detach())


@correct("hardshrink_backward", strict=True)
def masked_cotangent(grad_out, self, lambd):
    return torch.where((self >= -lambd) & (self <= lambd), 0, grad_out)


@faulty("hardshrink_backward", "boundary")
def open_interval(grad_out, self, lambd):
    return torch.where((self > -lambd) & (self < lambd), 0, grad_out)


@correct("binary_cross_entropy_backward")
@correct("binary_cross_entropy_backward", dtype="float64")
def floored_variance(grad_output, self, target, weight=None, reduction=1):
    p = widened(self)
    grad = grad_output * (p - target) / (p * (1 - p)).clamp(min=1e-12) * (1 if weight is None else weight)
    return (grad / p.numel() if reduction == 1 else grad).to(self.dtype)


@faulty("binary_cross_entropy_backward", "denominator")
def mean_and_sum_swapped(grad_output, self, target, weight=None, reduction=1):
    return floored_variance(grad_output, self, target, weight, 2 if reduction == 1 else reduction)
