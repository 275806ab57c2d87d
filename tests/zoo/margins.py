"""Margin losses, and losses between embeddings."""

import torch
import torch.nn.functional as F

from tests.zoo.specimen import correct, faulty, in_float32, reduce, with_slope


@correct("soft_margin_loss")
def negative_log_sigmoid(x, y, reduction="mean"):
    return reduce(-F.logsigmoid(x * y), reduction)


@faulty("soft_margin_loss", "overflow", "grad:input")
def slope_as_a_ratio_of_exponentials(x, y):
    return with_slope(lambda x, y: -F.logsigmoid(x * y), lambda x, y: -y * (-x * y).exp() / (1 + (-x * y).exp()))(x, y)


@correct("hinge_embedding_loss")
def selected_by_the_label(x, y, margin=1.0, reduction="mean"):
    return reduce(torch.where(y > 0, x, F.relu(margin - x)), reduction)


@faulty("hinge_embedding_loss", "wrong-number")
def distance_assumed_positive(x, y, margin=1.0):
    return F.relu(torch.where(y > 0, x, margin - x))


@correct("margin_ranking_loss")
def clamped_gap(a, b, y, margin=0.0, reduction="mean"):
    return reduce((margin + y * (b - a)).clamp(min=0), reduction)


@faulty("margin_ranking_loss", "common-offset", strict=True)
def margin_added_before_the_difference(a, b, y, margin=0.0):
    return (margin - y * a + y * b).clamp(min=0)


def score_gaps(x, labels, margin):
    return margin + (x - x.gather(-1, labels[..., None]))


def without_the_label(terms, labels):
    return terms.scatter(-1, labels[..., None], 0)


@correct("multi_margin_loss")
@in_float32
def label_zeroed(x, labels, p=1, margin=1.0, weight=None, reduction="mean"):
    terms = without_the_label(F.relu(score_gaps(x, labels, margin)), labels) ** p / x.shape[-1]
    return reduce(terms.sum(-1) * (1 if weight is None else weight[labels]), reduction)


@faulty("multi_margin_loss", "wrong-number")
def labels_own_term_taken_off_unsquared(x, labels, p=1, margin=1.0):
    return ((F.relu(score_gaps(x, labels, margin)) ** p).sum(-1) - margin) / x.shape[-1]


@faulty("multi_margin_loss", "wrong-number")
def weight_inside_the_power(x, labels, p=1, weight=None):
    terms = without_the_label(F.relu(score_gaps(x, labels, 1)), labels)
    return ((terms if weight is None else terms * weight[labels][..., None]) ** p).mean(-1)


def pairwise_hinges(x, labels, listed):
    chosen = (F.one_hot(labels.clamp(min=0), x.shape[-1]) * listed[..., None]).sum(-2)
    pairs = chosen[..., None] * (chosen[..., None, :] == 0)
    hinges = F.relu(1 + (x[..., None, :] - x[..., None]))
    return (torch.where(pairs > 0, hinges, 0) * pairs / x.shape[-1]).sum((-1, -2))


@correct("multilabel_margin_loss")
@in_float32
def all_pairs_at_once(x, labels, reduction="mean"):
    return reduce(pairwise_hinges(x, labels, (labels >= 0).cumprod(-1)), reduction)


@faulty("multilabel_margin_loss", "wrong-number")
def reads_past_the_end_of_the_list(x, labels):
    return pairwise_hinges(x, labels, labels >= 0)


@correct("multilabel_soft_margin_loss")
@in_float32
def mean_of_binary_losses(x, y, weight=None, reduction="mean"):
    terms = -(y * F.logsigmoid(x) + (1 - y) * F.logsigmoid(-x)) / x.shape[-1]
    return reduce((terms if weight is None else terms * weight).sum(-1), reduction)


@faulty("multilabel_soft_margin_loss", "wrong-number")
def divided_by_the_weights(x, y, weight=None):
    return mean_of_binary_losses(x, y, None if weight is None else weight / weight.mean(), "none")


def direction(x, dim=-1, eps=0.0):
    """Scaled by its largest element first, so that no square overflows."""
    top = x.abs().amax(dim, keepdim=True).detach().clamp(min=max(eps, 1e-300))
    squares = ((x / top) ** 2).sum(dim, keepdim=True)
    return x / top / torch.maximum(squares, (eps / top) ** 2).sqrt()


@correct("cosine_similarity")
def product_of_directions(a, b, dim=1, eps=1e-8):
    return (direction(a.double(), dim, eps) * direction(b.double(), dim, eps)).sum(dim).to(a.dtype)


@faulty("cosine_similarity", "clamp-or-epsilon", "grad:x2")
def product_of_norms_floored(a, b, dim=1):
    x, y = a.double(), b.double()
    return ((x * y).sum(dim) / (x.norm(dim=dim) * y.norm(dim=dim)).clamp(min=1e-8)).to(a.dtype)


@faulty("cosine_similarity", "wrong-number", "grad:x1")
def norms_held_constant(a, b, dim=1):
    x, y = (each / each.norm(dim=dim, keepdim=True).clamp(min=1e-8).detach() for each in (a.double(), b.double()))
    return (x * y).sum(dim).to(a.dtype)


@correct("cosine_embedding_loss")
def hinge_of_the_cosine(a, b, y, margin=0.0, reduction="mean"):
    cosine = (direction(a.double()) * direction(b.double())).sum(-1)
    return reduce(torch.where(y == 1, 1 - cosine, F.relu(cosine - margin)), reduction).to(a.dtype)


@faulty("cosine_embedding_loss", "wrong-number")
def negative_margin_taken_as_zero(a, b, y, margin=0.0):
    return hinge_of_the_cosine(a, b, y, max(margin, 0), "none")


def distance(x, y, p=2.0, eps=1e-6):
    d = x.double() - y.double() + eps
    top = d.abs().amax(-1, keepdim=True).detach()
    return top[..., 0] * torch.linalg.vector_norm(d.where(top > 0, 1) / top.where(top > 0, 1), p, -1)


@correct("triplet_margin_loss")
@in_float32
def by_vector_norms(anchor, positive, negative, margin=1.0, p=2.0, eps=1e-6, swap=False, reduction="mean"):
    apart = distance(anchor, negative, p, eps)
    apart = torch.minimum(apart, distance(positive, negative, p, eps)) if swap else apart
    return reduce(F.relu(distance(anchor, positive, p, eps) - apart + margin), reduction).to(anchor.dtype)


@faulty("triplet_margin_loss", "wrong-number")
def swap_always_swaps(a, p, n, swap=False):
    return F.relu(distance(a, p) - distance(p if swap else a, n) + 1).to(a.dtype)


@faulty("triplet_margin_loss", "common-offset")
def distances_from_dot_products(anchor, positive, negative):
    def by_gram(x, y):
        return ((x * x).sum(-1) - 2 * (x * y).sum(-1) + (y * y).sum(-1)).clamp(min=1e-12).sqrt()

    return F.relu(by_gram(anchor, positive) - by_gram(anchor, negative) + 1)


def pair_losses(x, labels, temperature):
    units = direction(x.double())
    logits, same = units @ units.T / temperature, labels[:, None] == labels
    negatives = logits.masked_fill(same, -1e9).logsumexp(-1, keepdim=True)
    return -F.logsigmoid(logits - negatives), same & ~torch.eye(len(x), dtype=torch.bool)


@correct("ntxent")
def softplus_of_the_negatives(x, labels, temperature=0.07):
    losses, pairs = pair_losses(x, labels, temperature)
    return losses[pairs].mean().to(x.dtype)


@faulty("ntxent", "wrong-number")
def averaged_per_anchor_first(x, labels, temperature=0.07):
    losses, pairs = pair_losses(x, labels, temperature)
    anchors = pairs.any(-1)
    return ((losses * pairs).sum(-1)[anchors] / pairs.sum(-1)[anchors]).mean().to(x.dtype)
