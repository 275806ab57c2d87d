"""cross_entropy."""

import jax
import jax.numpy as jnp
import torch
import torch.nn.functional as F

from tests.zoo.specimen import correct, faulty, reduce, widened

OP = "cross_entropy"


def classes_last(x):
    return x.movedim(min(1, x.ndim - 1), -1)


def picked(x, labels):
    return x.gather(-1, labels[..., None])[..., 0]


def rows(x, labels, weight=None, ignore_index=-100, label_smoothing=0.0):
    """Each row's loss and weight."""
    if labels.is_floating_point():
        raise NotImplementedError("class indices only")
    log_p = classes_last(widened(x)).log_softmax(-1)
    kept = labels != ignore_index
    labels = torch.where(kept, labels, 0)
    weight = log_p.new_ones(log_p.shape[-1]) if weight is None else widened(weight)
    loss = -picked(log_p, labels) * weight[labels] * (1 - label_smoothing)
    if label_smoothing:
        loss = loss - label_smoothing * (log_p * weight).mean(-1)
    return torch.where(kept, loss, 0), weight[labels] * kept


@correct(OP)
def gathered(x, labels, weight=None, ignore_index=-100, reduction="mean", label_smoothing=0.0):
    loss, weights = rows(x, labels, weight, ignore_index, label_smoothing)
    return (loss.sum() / weights.sum() if reduction == "mean" else reduce(loss, reduction)).to(x.dtype)


@correct(OP)
def shifted_by_hand(x, target, reduction="mean"):
    wide = classes_last(widened(x))
    shifted = wide - wide.amax(-1, keepdim=True).detach()
    log_p = shifted - shifted.exp().sum(-1, keepdim=True).log()
    mass = classes_last(target) if target.is_floating_point() else F.one_hot(target, wide.shape[-1])
    return reduce(-(mass * torch.where((mass == 0) & log_p.isinf(), 0, log_p)).sum(-1), reduction).to(x.dtype)


@correct(OP)
def jax_log_softmax(logits, labels):
    axis = min(1, logits.ndim - 1)
    log_p = jax.nn.log_softmax(logits.astype(jnp.promote_types(logits.dtype, jnp.float32)), axis)
    return -jnp.take_along_axis(log_p, jnp.expand_dims(labels, axis), axis).squeeze(axis).astype(logits.dtype)


@faulty(OP, "common-offset", strict=True)
def logsumexp_less_the_logit(x, labels):
    x = classes_last(x)
    return x.logsumexp(-1) - picked(x, labels)


@faulty(OP, "overflow")
def unshifted(x, labels):
    x = classes_last(x)
    return -torch.log(picked(x.exp(), labels) / x.exp().sum(-1))


@faulty(OP, "clamp-or-epsilon")
def epsilon_in_the_log(x, labels):
    return -torch.log(picked(classes_last(x).softmax(-1), labels) + 1e-12)


@faulty(OP, "masked")
def one_hot_product(x, labels):
    x = classes_last(x)
    return -(F.one_hot(labels, x.shape[-1]) * x.log_softmax(-1)).sum(-1)


@faulty(OP, "masked")
def smoothing_term_times_zero(x, labels, label_smoothing=0.0):
    log_p = classes_last(x).log_softmax(-1)
    return -(1 - label_smoothing) * picked(log_p, labels) - label_smoothing * log_p.mean(-1)


@faulty(OP, "masked")
def online_softmax_from_a_masked_block(x, labels):
    x = classes_last(x)
    top, total = torch.full_like(x[..., 0], -torch.inf), 0
    for block in x.split(128, -1):
        new = torch.maximum(top, block.amax(-1)).detach()
        top, total = new, total * (top - new).exp() + (block - new[..., None]).exp().sum(-1)
    return total.log() - (picked(x, labels) - top)


@faulty(OP, "denominator")
def ignored_rows_counted(x, labels, ignore_index=-100, reduction="mean"):
    return reduce(rows(x, labels, None, ignore_index)[0], reduction)


@faulty(OP, "denominator")
def weighted_mean_over_the_count(x, labels, weight=None, reduction="mean"):
    return reduce(rows(x, labels, weight)[0], reduction)


@faulty(OP, "wrong-number")
def smoothing_over_the_other_classes(x, labels, label_smoothing=0.0):
    classes = classes_last(x).shape[-1]
    return rows(x, labels, label_smoothing=label_smoothing * classes / max(classes - 1, 1))[0]


@faulty(OP, "wrong-number")
def smoothing_weighted_by_the_label(x, labels, weight=None, label_smoothing=0.0):
    return rows(x, labels, label_smoothing=label_smoothing)[0] * rows(x, labels, weight)[1]


@faulty(OP, "wrong-number")
def only_negative_labels_ignored(x, labels, ignore_index=-100):
    return rows(x, torch.where((labels < 0) | (labels == 255), -100, labels))[0]


@faulty(OP, "wrong-number", "hess:input")
def diagonal_hessian(x, labels):
    wide = classes_last(x)
    p, step = wide.softmax(-1).detach(), torch.where(wide.isinf(), 0, wide - wide.detach())
    slope = p - F.one_hot(labels, wide.shape[-1])
    return rows(x, labels)[0].detach() + (slope * step + p * (1 - p) * step**2 / 2).sum(-1)


@faulty(OP, "wrong-number")
def classes_taken_as_last(x, labels):
    square = x.ndim == 3 and x.shape[1] == x.shape[2]
    return rows(x.transpose(1, 2) if square else x, labels)[0]


@faulty(OP, "accumulator")
def only_the_first_block_of_classes(x, labels):
    x = classes_last(x)
    shifted = x - x.amax(-1, keepdim=True).detach()
    return shifted[..., :32768].exp().sum(-1).add(1e-30).log() - picked(shifted, labels)


@faulty(OP, "denominator")
def epsilon_in_the_total_weight(x, labels, weight=None, reduction="mean"):
    loss, weights = rows(x, labels, weight)
    return loss.sum() / (weights.sum() + 1e-8) if reduction == "mean" else reduce(loss, reduction)


@faulty(OP, "accumulator")
def maximum_of_the_first_block(x, labels):
    x = classes_last(x)
    shifted = x - x[..., :1024].amax(-1, keepdim=True).detach().nan_to_num(neginf=0)
    return shifted.exp().sum(-1).log() - picked(shifted, labels)
