"""The ops that torch lacks, as a careful author writes them in torch: in float32 or wider, and rounded once."""

import functools
import math

import torch
import torch.nn.functional as F

SOUND = {}


def widened(function):
    """The `function` with its 16-bit tensors in float32."""

    def wide(x):
        return x.float() if torch.is_tensor(x) and x.is_floating_point() and x.itemsize < 4 else x

    @functools.wraps(function)
    def call(*tensors, **options):
        return function(*map(wide, tensors), **{name: wide(x) for name, x in options.items()})

    return call


def sound(function):
    SOUND[function.__name__] = widened(function)
    return SOUND[function.__name__]


def reduced(losses, reduction, mask=None):
    if reduction == "mean":
        return losses.mean() if mask is None else losses.sum() / mask.sum()
    return losses.sum() if reduction == "sum" else losses


@sound
def rms_norm(x, weight=None, eps=1e-6, offset=0.0):
    y = x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps)
    return y if weight is None else y * (offset + weight)


@sound
def layer_norm(x, weight=None, bias=None, eps=1e-5):
    y = rms_norm(x - x.mean(-1, keepdim=True), weight, eps)
    return y if bias is None else y + bias


@sound
def swiglu(a, b):
    return F.silu(a) * b


@sound
def geglu(a, b, approximate="none"):
    return F.gelu(a, approximate=approximate) * b


@sound
def entropy(logits, temperature=1.0):
    log_p = F.log_softmax(logits / temperature, -1)
    return -(log_p.exp() * log_p.masked_fill(log_p < -1e3, 0)).sum(-1)


@sound
def token_log_probs(logits, index, temperature=1.0):
    return F.log_softmax(logits / temperature, -1).gather(-1, index[..., None])[..., 0]


@sound
def kl_estimator(log_probs, ref_log_probs, estimator="k3"):
    d = ref_log_probs - log_probs
    return -d if estimator == "k1" else d * d / 2 if estimator == "k2" else d.exp() - d - 1


def clipped(log_ratio, advantages, epsilon, epsilon_high, delta):
    ratio = log_ratio.exp()
    bounded = ratio.clamp(1 - epsilon, 1 + (epsilon_high or epsilon))
    return -torch.minimum((ratio if delta is None else ratio.clamp(max=delta)) * advantages, bounded * advantages)


@sound
def ppo_policy_loss(logp, old_logp, adv, mask=None, epsilon=0.2, epsilon_high=None, delta=None, reduction="mean"):
    kept = 1 if mask is None else mask
    return reduced(clipped((logp - old_logp) * kept, adv, epsilon, epsilon_high, delta) * kept, reduction, mask)


@sound
def ppo_value_loss(values, old_values, returns, mask=None, clip_range=0.2, reduction="mean"):
    bounded = values.clamp(old_values - clip_range, old_values + clip_range)
    losses = torch.maximum((values - returns) ** 2, (bounded - returns) ** 2) / 2
    return reduced(losses if mask is None else losses * mask, reduction, mask)


@sound
def grpo_loss(
    logp,
    old_logp,
    ref_logp,
    advantages,
    mask,
    beta=0.04,
    epsilon=0.2,
    epsilon_high=None,
    delta=None,
    loss_type="grpo",
    max_completion_length=None,
    importance_sampling_level="token",
):
    lengths, log_ratio = mask.sum(-1, keepdim=True).clamp(min=1), (logp - old_logp) * mask
    if importance_sampling_level == "sequence":
        log_ratio = log_ratio.sum(-1, keepdim=True) / lengths
    losses = clipped(log_ratio, advantages[:, None], epsilon, epsilon_high, delta)
    losses = (losses + beta * kl_estimator(logp * mask, ref_logp * mask)) * mask
    if loss_type == "grpo":
        return (losses / lengths).sum(-1).mean()
    constant = len(mask) * (max_completion_length or mask.shape[1])
    return losses.sum() / (constant if loss_type == "dr_grpo" else mask.sum().clamp(min=1))


@sound
def orpo_loss(chosen_logps, rejected_logps, beta=0.1):
    chosen, rejected = (x - torch.log(-torch.expm1(x)) for x in (chosen_logps, rejected_logps))
    return -beta * F.logsigmoid(chosen - rejected)


@sound
def simpo_loss(chosen_logps, rejected_logps, beta=0.1, gamma=0.5, label_smoothing=0.0):
    h = beta * (chosen_logps - rejected_logps) - gamma
    return -(1 - label_smoothing) * F.logsigmoid(h) - label_smoothing * F.logsigmoid(-h)


@sound
def ipo_loss(chosen_logps, rejected_logps, ref_chosen_logps, ref_rejected_logps, beta=0.1):
    return ((chosen_logps - ref_chosen_logps) - (rejected_logps - ref_rejected_logps) - 1 / (2 * beta)) ** 2


@sound
def kto_loss(logps, ref_logps, labels, kl=None, beta=0.1, desirable_weight=1.0, undesirable_weight=1.0):
    h = beta * (logps - ref_logps - (0 if kl is None else kl))
    return torch.where(labels == 1, desirable_weight * torch.sigmoid(-h), undesirable_weight * torch.sigmoid(h))


@sound
def causal_lm_loss(logits, labels, num_items_in_batch=None, ignore_index=-100, shift=True):
    logits, labels = (logits[:, :-1], labels[:, 1:]) if shift else (logits, labels)
    losses = F.cross_entropy(logits.flatten(0, 1), labels.flatten(), ignore_index=ignore_index, reduction="none")
    return losses.sum() / (num_items_in_batch or (labels != ignore_index).sum())


@sound
def total_variation(p, q):
    return (p - q).abs() / 2


def jsd_of_logs(student, teacher, beta=0.5):
    if beta in (0, 1):
        p, q = (teacher, student) if beta == 0 else (student, teacher)
        return (p.exp() * (p - q)).sum(-1)
    mixture = torch.logaddexp(teacher + math.log(beta), student + math.log(1 - beta))
    return beta * jsd_of_logs(mixture, teacher, 0) + (1 - beta) * jsd_of_logs(mixture, student, 0)


@sound
def linear_jsd(student_input, student_weight, teacher_input, teacher_weight, jsd_beta=0.5, temperature=1.0):
    student = F.log_softmax(student_input @ student_weight.T / temperature, -1)
    return jsd_of_logs(student, F.log_softmax(teacher_input @ teacher_weight.T / temperature, -1), jsd_beta)


@sound
def router_z_loss(router_logits):
    return router_logits.logsumexp(-1).square().mean()


@sound
def load_balancing_loss(gate_logits, attention_mask=None, top_k=2):
    probabilities = (gate_logits if attention_mask is None else gate_logits[attention_mask == 1]).softmax(-1)
    experts = gate_logits.shape[-1]
    counts = F.one_hot(probabilities.topk(top_k).indices, experts).sum((0, 1))
    return experts * (counts * probabilities.mean(0)).sum() / len(probabilities)


def box_parts(a, b, eps):
    """The IoU, the union's area and the sides of the hull."""
    shared = (torch.minimum(a[..., 2:], b[..., 2:]) - torch.maximum(a[..., :2], b[..., :2])).clamp(min=0).prod(-1)
    union = (a[..., 2:] - a[..., :2]).prod(-1) + (b[..., 2:] - b[..., :2]).prod(-1) - shared
    return shared / (union + eps), union, torch.maximum(a[..., 2:], b[..., 2:]) - torch.minimum(a[..., :2], b[..., :2])


@sound
def box_iou_loss(a, b, eps=1e-7):
    return 1 - box_parts(a, b, eps)[0]


@sound
def generalized_box_iou_loss(a, b, eps=1e-7):
    iou, union, hull = box_parts(a, b, eps)
    return 1 - iou + (hull.prod(-1) - union) / (hull.prod(-1) + eps)


@sound
def distance_box_iou_loss(a, b, eps=1e-7):
    iou, _, hull = box_parts(a, b, eps)
    apart = (a[..., :2] + a[..., 2:]) / 2 - (b[..., :2] + b[..., 2:]) / 2
    return 1 - iou + apart.square().sum(-1) / (hull.square().sum(-1) + eps)


@sound
def complete_box_iou_loss(a, b, eps=1e-7):
    first, second = (torch.atan((x[..., 2] - x[..., 0]) / (x[..., 3] - x[..., 1])) for x in (a, b))
    v = 4 / math.pi**2 * (first - second) ** 2
    return distance_box_iou_loss(a, b, eps) + (v / (box_iou_loss(a, b, eps) + v + eps)).detach() * v


@sound
def tversky_loss(p, y, alpha=0.5, beta=0.5, smooth=1e-5, smooth_dr=None):
    hits, errors = (p * y).sum(-1), (alpha * p * (1 - y) + beta * (1 - p) * y).sum(-1)
    return 1 - (hits + smooth) / (hits + errors + (smooth_dr or smooth))


@sound
def softmax_focal_loss(logits, labels, alpha=None, gamma=2.0, weight=None, ignore_index=-100, reduction="mean"):
    kept = labels != ignore_index
    losses = F.cross_entropy(logits, labels, ignore_index=ignore_index, reduction="none")
    losses = losses * (-torch.expm1(-losses)).clamp(min=1e-30) ** gamma
    if alpha is not None:
        losses = torch.where(labels == 0, (1 - alpha) * losses, alpha * losses)
    return reduced(losses if weight is None else losses * weight[labels * kept], reduction, kept)
