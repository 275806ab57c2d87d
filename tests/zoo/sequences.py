"""CTC, and the losses of language-model training."""

import torch
import torch.nn.functional as F

from tests.zoo.classification import classes_last, picked, rows
from tests.zoo.specimen import correct, faulty, in_float32, reduce

NEVER = -1e305


def with_blanks(targets, blank):
    states = targets.new_full((len(targets), 2 * targets.shape[1] + 1), blank)
    states[:, 1::2] = targets
    return states


def between_different_labels(states):
    return states != states.roll(2, 1)


def alignments(log_probs, targets, input_lengths, target_lengths, blank=0, skips=between_different_labels):
    """The forward algorithm in log space. Impossible targets get an infinite loss."""
    if log_probs.ndim == 2:
        batch = (each[None] for each in (targets, input_lengths, target_lengths))
        return alignments(log_probs[:, None], *batch, blank, skips)[0]

    def add(*terms):
        terms = torch.stack(terms).clamp(min=NEVER)
        top = terms.amax(0).detach()
        return top + (terms - top).exp().sum(0).log()

    states = with_blanks(targets.clamp(0, log_probs.shape[-1] - 1), blank)
    mass = torch.full(states.shape, NEVER, dtype=torch.float64).index_fill(1, torch.tensor(0), 0)
    for time, frame in enumerate(log_probs.double()):
        before = F.pad(mass, (2, 0), value=NEVER)
        moved = add(mass, before[:, 1:-1], before[:, :-2].where(skips(states), NEVER)) + frame.gather(1, states)
        mass = moved.where((time < input_lengths)[:, None], mass)
    ends = F.pad(mass, (1, 0), value=NEVER)
    total = add(picked(ends, 2 * target_lengths), picked(ends, 2 * target_lengths + 1))
    return torch.where(total > NEVER / 2, -total, torch.inf).to(log_probs.dtype)


@correct("ctc_loss")
def forward_algorithm(log_probs, targets, input_lengths, target_lengths, blank=0, reduction="mean"):
    loss = alignments(log_probs.double(), targets, input_lengths, target_lengths, blank)
    return reduce(loss / target_lengths.clamp(min=1) if reduction == "mean" else loss, reduction).to(log_probs.dtype)


@faulty("ctc_loss", "wrong-number")
def skips_between_repeated_labels(log_probs, targets, input_lengths, target_lengths):
    return alignments(log_probs, targets, input_lengths, target_lengths, skips=lambda states: states != 0)


@faulty("ctc_loss", "wrong-number")
def repeats_looked_for_among_all_earlier_labels(log_probs, targets, input_lengths, target_lengths):
    def first_sightings(states):
        return ~(states[:, :, None] == states[:, None]).tril(-1).any(-1)

    return alignments(log_probs, targets, input_lengths, target_lengths, skips=first_sightings)


@faulty("ctc_loss", "wrong-number")
def lengths_counted_from_the_padding(log_probs, targets, input_lengths, target_lengths):
    return alignments(log_probs, targets, input_lengths, (targets > 0).sum(-1))


@faulty("ctc_loss", "denominator")
def mean_over_all_labels(log_probs, targets, input_lengths, target_lengths, reduction="mean"):
    loss = alignments(log_probs, targets, input_lengths, target_lengths)
    return loss.sum() / target_lengths.clamp(min=1).sum() if reduction == "mean" else reduce(loss, reduction)


@faulty("ctc_loss", "denominator")
def impossible_rows_not_counted(log_probs, targets, frames, lengths, reduction="mean", zero_infinity=False):
    loss = alignments(log_probs, targets, frames, lengths)
    kept = loss.isfinite() | (not zero_infinity)
    loss = loss.where(kept, 0)
    return (loss / lengths.clamp(min=1)).sum() / kept.sum() if reduction == "mean" else reduce(loss, reduction)


def projected(x, linear_weight, linear_bias=None):
    return F.linear(x.double(), linear_weight.double(), None if linear_bias is None else linear_bias.double())


@correct("linear_cross_entropy")
def in_chunks_of_rows(x, linear_weight, target, linear_bias=None, ignore_index=-100, reduction="mean"):
    chunks = zip(x.reshape(-1, x.shape[-1]).split(4096), target.reshape(-1).split(4096), strict=True)
    parts = [rows(projected(part, linear_weight, linear_bias), labels, None, ignore_index) for part, labels in chunks]
    loss, kept = (torch.cat(each) for each in zip(*parts, strict=True))
    return (loss.sum() / kept.sum() if reduction == "mean" else reduce(loss.view(target.shape), reduction)).to(x.dtype)


@faulty("linear_cross_entropy", "accumulator", "grad:linear_weight")
def weight_gradient_overwritten_by_each_chunk(x, linear_weight, target):
    *firsts, last = x.reshape(-1, x.shape[-1]).split(32)
    logits = torch.cat([*(projected(part, linear_weight.detach()) for part in firsts), projected(last, linear_weight)])
    return rows(logits, target.reshape(-1))[0].view(target.shape).to(x.dtype)


@faulty("linear_cross_entropy", "accumulator")
def vocabulary_chunks_not_rescaled(x, linear_weight, target):
    logits = projected(x, linear_weight)
    total = sum((part - part.amax(-1, keepdim=True)).exp().sum(-1) for part in logits.split(1024, -1))
    return (total.log() - (picked(logits, target) - logits.amax(-1))).to(x.dtype)


def penalised(capped, raw, labels, ignore_index, z_loss):
    penalty = z_loss * classes_last(raw).logsumexp(-1) ** 2 * (labels != ignore_index) if z_loss else 0
    return rows(capped, labels, None, ignore_index)[0] + penalty


def cap(x, softcap):
    return x if softcap is None else softcap * torch.tanh(x / softcap)


@correct("cross_entropy_z_loss")
@in_float32
def capped_then_penalised(x, labels, ignore_index=-100, z_loss=0.0, softcap=None):
    return penalised(cap(x, softcap), cap(x, softcap), labels, ignore_index, z_loss)


@faulty("cross_entropy_z_loss", "wrong-number")
def penalty_of_the_uncapped_logits(x, labels, z_loss=0.0, softcap=None):
    return penalised(cap(x, softcap), x, labels, -100, z_loss)


@faulty("cross_entropy_z_loss", "wrong-number", "grad:input")
def cap_left_out_of_the_backward_pass(x, labels, softcap=None):
    finite = x.nan_to_num(neginf=0)
    return rows(cap(x, softcap).detach() + (finite - finite.detach()), labels)[0]


@faulty("cross_entropy_z_loss", "wrong-number")
def ignored_rows_penalised(x, labels, ignore_index=-100, z_loss=0.0):
    return rows(x, labels, None, ignore_index)[0] + (z_loss * classes_last(x).logsumexp(-1) ** 2 if z_loss else 0)


@correct("dpo_loss")
@in_float32
def as_in_trl(chosen, rejected, reference_chosen, reference_rejected, beta=0.1, label_smoothing=0.0):
    h = beta * ((chosen - rejected) - (reference_chosen - reference_rejected))
    return -F.logsigmoid(h) * (1 - label_smoothing) - F.logsigmoid(-h) * label_smoothing


@faulty("dpo_loss", "overflow")
def log_of_the_sigmoid(chosen, rejected, reference_chosen, reference_rejected):
    return -torch.sigmoid(0.1 * ((chosen - reference_chosen) - (rejected - reference_rejected))).log()


@correct("sigmoid_focal_loss")
@in_float32
def focus_from_both_sigmoids(x, y, alpha=None):
    gate = x.clamp(-800, 800)
    miss = y * torch.sigmoid(-gate) + (1 - y) * torch.sigmoid(gate)
    loss = -(y * F.logsigmoid(x) + (1 - y) * F.logsigmoid(-x)) * miss * miss
    return loss if alpha is None else (alpha * y + (1 - alpha) * (1 - y)) * loss


@faulty("sigmoid_focal_loss", "wrong-number")
def probability_from_the_loss(x, y):
    loss = -(y * F.logsigmoid(x) + (1 - y) * F.logsigmoid(-x))
    return (1 - torch.exp(-loss)) ** 2 * loss


@faulty("sigmoid_focal_loss", "wrong-number")
def zero_alpha_means_none(x, y, alpha=None):
    return focus_from_both_sigmoids(x, y, alpha or None)
