"""Losses of a difference, divergences and likelihoods."""

import math

import torch
import torch.nn.functional as F

from tests.zoo.specimen import correct, faulty, in_float32, reduce, with_slope


@correct("l1_loss")
def larger_of_two_differences(x, y, reduction="mean"):
    return reduce(torch.maximum(x - y, y - x), reduction)


@faulty("l1_loss", "clamp-or-epsilon")
def smoothed_by_an_epsilon(x, y):
    return torch.hypot(x - y, torch.full_like(x, 1e-4))


@faulty("l1_loss", "singularity", "grad:input")
def slope_by_division(x, y):
    return with_slope(lambda x, y: (x - y).abs(), lambda x, y: (x - y) / (x - y).abs())(x, y)


@correct("mse_loss")
@in_float32
def product_of_differences(x, y, reduction="mean"):
    return reduce((x - y) * (x - y), reduction)


@faulty("mse_loss", "common-offset")
def expanded_square(x, y):
    return x * x - 2 * x * y + y * y


@faulty("mse_loss", "wrong-number", "grad:target")
def target_gets_the_inputs_gradient(x, y):
    return (x - (2 * y.detach() - y)) ** 2


@faulty("mse_loss", "accumulator")
def mean_of_block_means(x, y, reduction="mean"):
    loss = (x - y) ** 2
    if reduction != "mean" or not x.numel():
        return reduce(loss, reduction)
    return torch.stack([block.mean() for block in loss.flatten().split(1024)]).mean()


@correct("huber_loss")
@in_float32
def quadratic_part_plus_linear_part(x, y, reduction="mean", delta=1.0):
    d = x - y
    inner = d.clamp(-delta, delta)
    return reduce(inner * (d - inner / 2), reduction)


@faulty("huber_loss", "wrong-number")
def smooth_l1_in_its_place(x, y, delta=1.0):
    return F.smooth_l1_loss(x, y, reduction="none", beta=delta)


@faulty("huber_loss", "false-kink", "grad:input")
def both_masks_hold_at_delta(x, y, delta=1.0):
    def slope(x, y):
        d = x - y
        return (d.abs() <= delta) * d + (d.abs() >= delta) * delta * d.sign()

    return with_slope(lambda x, y: F.huber_loss(x, y, "none", delta), slope)(x, y)


@faulty("huber_loss", "overflow", strict=True)
def branches_blended_by_masks(x, y, delta=1.0):
    d = x - y
    return (d.abs() < delta) * (d * d / 2) + (d.abs() >= delta) * (delta * (d.abs() - delta / 2))


@correct("smooth_l1_loss")
@in_float32
def as_in_fvcore(x, y, beta=1.0, reduction="mean"):
    d = x - y
    if beta == 0:
        return reduce(d.abs(), reduction)
    inside = d.abs() < beta
    return reduce(torch.where(inside, torch.where(inside, d, 0) ** 2 / (2 * beta), d.abs() - beta / 2), reduction)


@faulty("smooth_l1_loss", "non-finite", "grad:input")
def unused_branch_divides_by_beta(x, y, beta=1.0):
    d = x - y
    return torch.where(d.abs() < beta, 0.5 * d * d / beta, d.abs() - 0.5 * beta)


@correct("log_cosh")
@in_float32
def as_in_keras(x, y):
    d = x - y
    d = torch.where(d < 0, -d, d)
    return d + F.softplus(-2 * d) - math.log(2)


@faulty("log_cosh", "overflow")
def log_of_cosh(x, y):
    return torch.log(torch.cosh(x - y))


@correct("kl_div")
@in_float32
def zero_targets_skipped(x, y, reduction="mean", log_target=False):
    empty = y == (-torch.inf if log_target else 0)
    safe = torch.where(empty, 0 if log_target else 1, y)
    loss = (y.exp() if log_target else y) * torch.where(empty, 0, (safe if log_target else safe.log()) - x)
    return loss.sum() / (len(x) if x.ndim else 1) if reduction == "batchmean" else reduce(loss, reduction)


@faulty("kl_div", "singularity")
def log_of_a_zero_target(x, y):
    return y * (y.log() - x)


@faulty("kl_div", "wrong-number", "grad:input")
def gradient_through_a_stand_in_for_zero(x, y):
    stand_in = torch.where(y == 0, 1, y).detach()
    finite = torch.where(x.isinf(), 0, x)
    return zero_targets_skipped(x.detach(), y, "none") - stand_in * (finite - finite.detach())


@faulty("kl_div", "denominator")
def batchmean_over_every_row(x, y, reduction="mean"):
    if reduction == "batchmean" and x.ndim > 1:
        return zero_targets_skipped(x, y, "sum") / math.prod(x.shape[:-1])
    return zero_targets_skipped(x, y, reduction)


@faulty("kl_div", "clamp-or-epsilon", "grad:target")
def target_floored_in_the_log(x, y):
    return y * torch.where(y == 0, 0, y.clamp(min=1e-10).log() - x)


def kl_rows(log_p, log_q):
    return (log_p.exp() * (log_p - log_q)).sum(-1)


def tempered(logits, temperature):
    return ((logits - logits.amax(-1, keepdim=True).detach()).clamp(min=-1e300) / temperature).log_softmax(-1)


@correct("jsd_loss")
def mixture_in_log_space(student, teacher, beta=0.5, temperature=1.0, reduction="mean"):
    q, p = (tempered(x.double(), temperature) for x in (student, teacher))
    if beta in (0, 1):
        return reduce(kl_rows(q, p) if beta else kl_rows(p, q), reduction).to(student.dtype)
    m = torch.stack([p + math.log(beta), q + math.log1p(-beta)]).logsumexp(0)
    return reduce(beta * kl_rows(p, m) + (1 - beta) * kl_rows(q, m), reduction).to(student.dtype)


@faulty("jsd_loss", "wrong-number")
def beta_weighs_the_student(student, teacher, beta=0.5):
    return mixture_in_log_space(student, teacher, 1 - beta if 0 < beta < 1 else beta, reduction="none")


@faulty("jsd_loss", "overflow")
def mixture_of_probabilities(student, teacher):
    q, p = student.log_softmax(-1), teacher.log_softmax(-1)
    m = ((p.exp() + q.exp()) / 2).log()
    return (kl_rows(p, m) + kl_rows(q, m)) / 2


def nll_terms(x, labels, weight, ignore_index):
    x, kept = x.movedim(min(1, x.ndim - 1), -1), labels != ignore_index
    labels = labels * kept
    weights = kept * (x.new_ones(()) if weight is None else weight[labels])
    return torch.where(kept, -x.gather(-1, labels[..., None])[..., 0], 0) * weights, weights


@correct("nll_loss")
@in_float32
def gathered_and_masked(x, labels, weight=None, ignore_index=-100, reduction="mean"):
    loss, weights = nll_terms(x, labels, weight, ignore_index)
    return loss.sum() / weights.sum() if reduction == "mean" else reduce(loss, reduction)


@faulty("nll_loss", "denominator")
def total_weight_at_least_one(x, labels, weight=None, reduction="mean"):
    loss, weights = nll_terms(x, labels, weight, -100)
    return loss.sum() / weights.sum().clamp(min=1) if reduction == "mean" else reduce(loss, reduction)


@faulty("nll_loss", "masked")
def ignored_rows_times_zero(x, labels, ignore_index=-100):
    kept = labels != ignore_index
    return nll_terms(x, labels * kept, None, -100)[0] * kept


@faulty("nll_loss", "accumulator")
def labels_stored_as_bytes(x, labels):
    return nll_terms(x, labels.to(torch.uint8).long(), None, -100)[0]


def stirling(y, above):
    safe = torch.where(above, y, 1)
    return torch.where(above, safe * (safe.log() - 1) + (safe.log() + math.log(2 * math.pi)) / 2, 0)


@correct("poisson_nll_loss")
def in_double(x, y, log_input=True, full=False, eps=1e-8, reduction="mean"):
    wide, y = x.double(), y.double()
    loss = wide.exp() - y * wide if log_input else wide - y * (wide + eps).log()
    return reduce(loss + stirling(y, y > 1) if full else loss, reduction).to(x.dtype)


@faulty("poisson_nll_loss", "wrong-number")
def stirling_from_one_up(x, y, full=False):
    return x.exp() - y * x + (stirling(y, y >= 1) if full else 0)


@faulty("poisson_nll_loss", "clamp-or-epsilon")
def rate_floored_not_shifted(x, y, log_input=True, eps=1e-8):
    return x.exp() - y * x if log_input else x - y * x.clamp(min=eps).log()


@correct("gaussian_nll_loss")
def standardised_first(x, y, var, full=False, eps=1e-6, reduction="mean"):
    deviation = var.double().clamp(min=eps).sqrt()
    z = (x.double() - y.double()) / deviation
    loss = deviation.log() + z / 2 * z + full * math.log(2 * math.pi) / 2
    return reduce(loss, reduction).to(x.dtype)


@faulty("gaussian_nll_loss", "clamp-or-epsilon")
def epsilon_added_to_the_variance(x, y, var):
    return standardised_first(x, y, var + 1e-6, eps=0, reduction="none")


@faulty("gaussian_nll_loss", "wrong-number")
def variance_of_a_row_tiled_flat(x, y, var):
    tiled = var.flatten().repeat(x.numel() // max(var.numel(), 1)).view(x.shape)
    return standardised_first(x, y, tiled, reduction="none")


@faulty("gaussian_nll_loss", "wrong-number")
def constant_not_halved(x, y, var, full=False):
    return standardised_first(x, y, var, reduction="none") + full * math.log(2 * math.pi)
