"""Liger's Triton kernels for losses, norms and activations, each with what it should compute.

A kernel that the catalogue lacks is held to a plain function. A wrapper only arranges arguments and picks results.
"""

import pkgutil
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from released_functions import labels, log_probs, logits, mask

#: What Liger's authors intend of every kernel.
LIMITS = {"overwrites": True, "nonempty": True, "single_backward": True, "max_width": 65536}


class Kernel(NamedTuple):
    """A kernel by its "MODULE:NAME" in `liger_kernel`, and the catalogue's op or the function that defines it."""

    name: str
    op: str | Callable[..., Any]
    example: Callable[[], Any] | None = None
    #: Stands in for the kernel, and calls it.
    wrapper: Callable[..., Any] | None = None
    #: Further keywords of `oracle.compare`. Limits are added to `LIMITS`.
    keywords: Mapping[str, Any] = {}

    @property
    def reference(self) -> str:
        """Its whole "MODULE:NAME"."""
        return f"liger_kernel.{self.name}"


def liger(name: str) -> Any:
    """Liger's function `liger_NAME`."""
    return pkgutil.resolve_name(f"liger_kernel.transformers.functional:liger_{name}")


def normalised(x, eps=1e-6):
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps)


def relu_squared(x):
    return x.relu().square()


def gate_up(y):
    gate, up = y.chunk(2, -1)
    return F.silu(gate) * up


def sparsemax(input):
    ordered = input.sort(-1, descending=True).values
    thresholds = (ordered.cumsum(-1) - 1) / torch.arange(1, input.shape[-1] + 1)
    return (input - thresholds.amax(-1, keepdim=True)).relu()


def dyt(x, alpha, gamma, beta):
    return gamma * torch.tanh(alpha * x) + beta


def liger_dyt(x, alpha, gamma, beta):
    # Its backward pass knows the size of its grid only on an accelerator.
    pkgutil.resolve_name("liger_kernel.ops.dyt").infer_device = lambda: "cuda"
    return liger("dyt")(x, alpha, gamma, beta)


def poly_norm(X, W, B):
    return W[0] * normalised(X**3) + W[1] * normalised(X**2) + W[2] * normalised(X) + B


def add_rms_norm(X, R, W, eps=1e-6):
    return normalised(X + R, eps) * W, X + R


def modulated_rms_norm(X, W, scale, shift):
    return (1 + scale) * normalised(X) * W + shift


def group_norm(x, weight, bias):
    return F.group_norm(x, 2, weight, bias, 1e-5)


def liger_group_norm(x, weight, bias):
    return liger("group_norm")(x, weight, bias, len(weight), 2, 1e-5)


def linear_kl_div(student_input, student_weight, target):
    return F.kl_div((student_input @ student_weight.T).log_softmax(-1), target, reduction="batchmean")


def ce_and_tvd(student_logits, teacher_logits, target):
    distance = (student_logits.softmax(-1) - teacher_logits.softmax(-1)).abs().sum(-1) / 2
    return F.cross_entropy(student_logits, target, reduction="none"), distance


def vocab_parallel(input, target, ignore_index=-100, label_smoothing=0.0):
    from liger_kernel.transformers import LigerVocabParallelCrossEntropy

    loss = LigerVocabParallelCrossEntropy(ignore_index=ignore_index, label_smoothing=label_smoothing)
    return loss(input[:, None], target[:, None])[:, 0]


def selective_log_softmax(input, target, temperature=1.0):
    from liger_kernel.ops.grpo_loss import fused_selective_log_softmax

    return fused_selective_log_softmax(F.pad(input, (0, 0, 0, 1))[None].contiguous(), target[None], temperature)[0]


def grpo(logits, old_logp, ref_logp, completion_ids, advantages, completion_mask):
    logp = logits.log_softmax(-1).gather(-1, completion_ids[..., None])[..., 0]
    ratio, gap = (logp - old_logp).exp(), ref_logp - logp
    losses = -torch.min(ratio * advantages[:, None], ratio.clamp(0.8, 1.4) * advantages[:, None])
    return torch.where(completion_mask > 0, losses + 0.04 * (gap.expm1() - gap), 0)


def liger_grpo(logits, old_logp, ref_logp, completion_ids, advantages, completion_mask):
    from liger_kernel.transformers.grpo_loss import triton_grpo_loss

    others = (each.contiguous() for each in (old_logp, ref_logp, completion_ids, advantages, completion_mask))
    return triton_grpo_loss(F.pad(logits, (0, 0, 0, 1)).contiguous(), *others, temperature=1.0)[0]


def completions() -> dict[str, torch.Tensor]:
    now, tokens = logits(3, 5, 11), labels(11, 3, 5)
    logp = now.log_softmax(-1).gather(-1, tokens[..., None])[..., 0]
    old, reference = ((logp + 0.1 * torch.randn(3, 5)).clamp(max=-0.01) for _ in range(2))
    given = {"logits": now, "old_logp": old, "ref_logp": reference, "completion_ids": tokens}
    return given | {"advantages": torch.randn(3), "completion_mask": mask(3, 5).long()}


def score_centering(hidden, weight, tokens, advantages, old_head_logp):
    """With a head of the first class alone, and no importance sampling."""
    logp = (hidden @ weight.T).log_softmax(-1)
    p, q = logp[..., 0].exp().detach(), old_head_logp.exp()
    tail, entropy = (1 - q) / (1 - p).clamp(min=1e-6), -(logp.exp() * logp).sum(-1).detach()
    score = logp.gather(-1, tokens[..., None])[..., 0] - (q - tail * p) * logp[..., 0] + tail * entropy
    return -(advantages * score).mean()


def liger_score_centering(hidden, weight, tokens, advantages, old_head_logp):
    head = torch.zeros_like(tokens)[..., None], old_head_logp[..., None]
    kept, unused = torch.ones_like(tokens), torch.zeros_like(advantages)
    return liger("fused_linear_score_centering")(hidden, weight, tokens, kept, advantages, unused, *head)[0]


def samples() -> tuple[torch.Tensor, ...]:
    return torch.randn(2, 3, 4), torch.randn(7, 4) / 2, labels(7, 2, 3), torch.randn(2, 3), log_probs(2, 3)


def tensors(*shapes: tuple[int, ...]) -> Callable[[], tuple[torch.Tensor, ...]]:
    return lambda: tuple(torch.randn(shape) for shape in shapes)


def _of(name: str, *fields: Any, **keywords: Any) -> Kernel:
    return Kernel(f"transformers.functional:liger_{name}", *fields, keywords=keywords)


_MATRIX = {"ndim": 2, "max_width": 0}
_BY_STUDENT = {"ndim": 2, "frozen": "target", "max_width": 0}
KERNELS = [
    _of("cross_entropy", "cross_entropy", limits=_MATRIX),
    _of(
        "fused_linear_cross_entropy",
        "linear_cross_entropy",
        limits=_MATRIX,
        rename={"linear_weight": "weight", "linear_bias": "bias", "weight": "ce_weight"},
    ),
    _of("kl_div", "kl_div", limits=_BY_STUDENT),
    _of("tvd", "total_variation", limits=_BY_STUDENT),
    _of("jsd", "jsd_loss", limits=_BY_STUDENT, set={"log_input": True}),
    _of("fused_linear_jsd", "linear_jsd", limits=_MATRIX, rename={"beta": "jsd_beta"}),
    _of("fused_linear_kl_div", linear_kl_div, lambda: (*tensors((5, 4), (7, 4))(), logits(5, 7).softmax(-1))),
    _of("fused_linear_score_centering", score_centering, samples, liger_score_centering),
    Kernel("ops.fused_ce_tvd:LigerFusedCETVDFunction", ce_and_tvd, lambda: (logits(5, 7), logits(5, 7), labels(7, 5))),
    Kernel(
        "transformers:LigerVocabParallelCrossEntropy",
        "cross_entropy",
        wrapper=vocab_parallel,
        keywords={"limits": _MATRIX | {"form": "indices"}},
    ),
    Kernel("transformers.grpo_loss:triton_grpo_loss", grpo, completions, liger_grpo),
    Kernel(
        "ops.grpo_loss:fused_selective_log_softmax",
        "token_log_probs",
        wrapper=selective_log_softmax,
        keywords={"limits": _MATRIX, "values_only": True},
    ),
    _of("rms_norm", "rms_norm", limits={"ndim": [2, 3]}),
    _of("layer_norm", "layer_norm", limits={"ndim": [2, 3]}),
    _of("group_norm", group_norm, tensors((3, 4, 5), (4,), (4,)), liger_group_norm),
    _of("poly_norm", poly_norm, tensors((4, 6), (3,), ())),
    _of("dyt", dyt, tensors((4, 6), (1,), (6,), (6,)), liger_dyt),
    _of("fused_add_rms_norm", add_rms_norm, lambda: (*tensors((4, 6), (4, 6), (6,))(), 1e-6)),
    _of("modulated_rms_norm", modulated_rms_norm, tensors((4, 6), (6,), (6,), (6,))),
    _of("swiglu", "swiglu", limits={"ndim": [2, 3]}),
    _of("geglu", "geglu", limits={"ndim": [2, 3]}, set={"approximate": "tanh"}),
    Kernel("ops.swiglu:LigerFusedGateUpSiLUMulFunction", gate_up, tensors((3, 8))),
    _of("relu_squared", relu_squared, tensors((4, 6)), limits={"ndim": [2, 3]}),
    _of("softmax", "softmax", limits={"max_width": 0}),
    _of("sparsemax", sparsemax, tensors((4, 6))),
]
