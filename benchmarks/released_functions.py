"""Functions of released libraries, each with an example of its arguments."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch


class Subject(NamedTuple):
    """A function by its "MODULE:NAME", and its example. A class is first called with the `settings`."""

    reference: str
    example: Callable[[], Any]
    settings: dict[str, Any] | None = None


def logits(*shape: int) -> torch.Tensor:
    return 2 * torch.randn(shape)


def labels(classes: int, *shape: int, padded: bool = False) -> torch.Tensor:
    drawn = torch.randint(classes, shape)
    if padded:
        drawn[0, ..., -1:] = -100
    return drawn


def binary(*shape: int) -> torch.Tensor:
    return (torch.rand(shape) < 0.4).float()


def mask(rows: int, length: int) -> torch.Tensor:
    return torch.arange(length) < torch.randint(2, length, (rows, 1))


def log_probs(*shape: int, size: float = 3) -> torch.Tensor:
    return -size * torch.rand(shape)


def boxes(count: int) -> torch.Tensor:
    corners = 20 * torch.rand(count, 2)
    return torch.cat([corners, corners + 5 + 30 * torch.rand(count, 2)], 1)


def segmentation() -> tuple[torch.Tensor, torch.Tensor]:
    return logits(2, 3, 6, 6), torch.nn.functional.one_hot(labels(3, 2, 6, 6), 3).movedim(-1, 1).float()


def grpo() -> dict[str, Any]:
    now, kept = log_probs(4, 12), mask(4, 12).long()
    old, reference = ((now + 0.1 * torch.randn(4, 12)).clamp(max=-0.01) for _ in range(2))
    tensors = {"per_token_logps": now, "attention_mask": kept, "advantages": torch.randn(4)}
    others = {"full_attention_mask": kept, "ref_per_token_logps": reference, "old_per_token_logps": old}
    return {**tensors, **others, "loss_type": "grpo"}


def ppo() -> dict[str, Any]:
    now, values = log_probs(4, 12), torch.randn(4, 12)
    policy = {"pi_old_logprobs": (now + 0.1 * torch.randn(4, 12)).clamp(max=-0.01), "pi_logprobs": now.requires_grad_()}
    critic = {"phi_old_values": values + 0.2 * torch.randn(4, 12), "phi_values": values.requires_grad_()}
    return {
        **policy,
        **critic,
        "advantages": torch.randn(4, 12),
        "returns": torch.randn(4, 12),
        "padding_masks": mask(4, 12),
    }


def causal_attention() -> dict[str, Any]:
    query, key, value = torch.randn(3, 2, 4, 12, 8)
    hidden = torch.full((12, 12), torch.finfo(torch.float32).min).triu(1).expand(2, 1, 12, 12)
    module = SimpleNamespace(num_key_value_groups=1, training=False)
    return {"module": module, "query": query, "key": key, "value": value, "attention_mask": hidden, "scaling": 8**-0.5}


def preferences() -> tuple[torch.Tensor, ...]:
    return log_probs(6, size=2), log_probs(6, size=2), labels(50, 12, 5)


def arrays(*tensors: torch.Tensor) -> tuple[np.ndarray, ...]:
    return tuple(tensor.numpy() for tensor in tensors)


LIGER = "liger_kernel.chunked_loss"
FUNCTIONS = [
    Subject("trl.trainer.utils:selective_log_softmax", lambda: (logits(2, 5, 11), labels(11, 2, 5))),
    Subject("trl.trainer.utils:entropy_from_logits", lambda: (logits(2, 5, 11),)),
    Subject("trl.trainer.utils:nanstd", lambda: (torch.randn(12),)),
    Subject("trl.experimental.orpo.orpo_trainer:log1mexp", lambda: (log_probs(8),)),
    Subject(
        "trl.experimental.gkd.gkd_trainer:GKDTrainer.generalized_jsd_loss",
        lambda: (logits(2, 5, 11), logits(2, 5, 11), labels(11, 2, 5, padded=True)),
    ),
    Subject("trl.experimental.sdpo.loss_utils:add_tail_bucket", lambda: (logits(2, 5, 11).log_softmax(-1)[..., :4],)),
    Subject(
        "transformers.loss.loss_utils:ForCausalLMLoss", lambda: (logits(2, 5, 11), labels(11, 2, 5, padded=True), 11)
    ),
    Subject("transformers.loss.loss_for_object_detection:dice_loss", lambda: (logits(3, 16), binary(3, 16), 3)),
    Subject("transformers.loss.loss_for_object_detection:generalized_box_iou", lambda: (boxes(5), boxes(6))),
    Subject(
        "transformers.models.mixtral.modeling_mixtral:load_balancing_loss_func",
        lambda: ((logits(10, 4), logits(10, 4)), 4, 2),
    ),
    Subject(
        "transformers.models.switch_transformers.modeling_switch_transformers:router_z_loss_func",
        lambda: (logits(2, 5, 8),),
    ),
    Subject(
        "transformers.models.llama.modeling_llama:LlamaRMSNorm", lambda: (torch.randn(2, 5, 16),), {"hidden_size": 16}
    ),
    Subject("transformers.models.llama.modeling_llama:eager_attention_forward", causal_attention),
    Subject("transformers.activations:NewGELUActivation", lambda: (logits(4, 8),), {}),
    Subject("transformers.activations:QuickGELUActivation", lambda: (logits(4, 8),), {}),
    Subject("torchtune.rlhf.loss.dpo:DPOLoss", lambda: tuple(log_probs(4, 6, size=200)), {}),
    Subject("torchtune.rlhf.loss.ppo:PPOLoss", ppo, {}),
    Subject("torchtune.rlhf.rewards:whiten", lambda: (torch.randn(4, 12), mask(4, 12))),
    Subject(
        "torchtune.modules.loss.kd_losses:ForwardKLLoss", lambda: (logits(6, 11), logits(6, 11), labels(11, 6)), {}
    ),
    Subject(
        "torchtune.modules.loss.kd_losses:ReverseKLLoss", lambda: (logits(6, 11), logits(6, 11), labels(11, 6)), {}
    ),
    Subject("timm.loss.cross_entropy:LabelSmoothingCrossEntropy", lambda: (logits(6, 11), labels(11, 6)), {}),
    Subject("timm.loss.cross_entropy:SoftTargetCrossEntropy", lambda: (logits(6, 11), logits(6, 11).softmax(-1)), {}),
    Subject("timm.loss.asymmetric_loss:AsymmetricLossMultiLabel", lambda: (logits(6, 11), binary(6, 11)), {}),
    Subject("timm.loss.jsd:JsdCrossEntropy", lambda: (logits(6, 11), labels(11, 6)), {"num_splits": 3}),
    Subject("timm.loss.zlpr_loss:ZlprLoss", lambda: (logits(6, 11), binary(6, 11)), {}),
    Subject("kornia.losses.focal:focal_loss", lambda: (logits(2, 3, 6, 6), labels(3, 2, 6, 6), 0.25, 2.0, "mean")),
    Subject("kornia.losses.dice:dice_loss", lambda: (logits(2, 3, 6, 6), labels(3, 2, 6, 6))),
    Subject("kornia.losses.lovasz_hinge:lovasz_hinge_loss", lambda: (logits(2, 1, 4, 4), labels(2, 2, 4, 4))),
    Subject("kornia.losses.charbonnier:charbonnier_loss", lambda: (torch.randn(2, 3, 6), torch.randn(2, 3, 6))),
    Subject("kornia.losses.psnr:psnr_loss", lambda: (torch.rand(2, 3, 6), torch.rand(2, 3, 6), 1.0)),
    Subject("monai.losses.dice:GeneralizedDiceLoss", segmentation, {"softmax": True}),
    Subject("monai.losses.tversky:TverskyLoss", segmentation, {"sigmoid": True}),
    Subject("monai.losses.focal_loss:FocalLoss", segmentation, {}),
    Subject("monai.losses.contrastive:ContrastiveLoss", lambda: (torch.randn(4, 8), torch.randn(4, 8)), {}),
    Subject("torchvision.ops.focal_loss:sigmoid_focal_loss", lambda: (logits(6, 11), binary(6, 11))),
    Subject("torchvision.ops.giou_loss:generalized_box_iou_loss", lambda: (boxes(6), boxes(6))),
    Subject("torchvision.ops.ciou_loss:complete_box_iou_loss", lambda: (boxes(6), boxes(6))),
    Subject("optax:softmax_cross_entropy_with_integer_labels", lambda: arrays(logits(6, 11), labels(11, 6))),
    Subject("optax:sigmoid_focal_loss", lambda: arrays(logits(6, 11), binary(6, 11))),
    Subject("optax:log_cosh", lambda: arrays(logits(6, 11), logits(6, 11))),
    Subject("optax:cosine_similarity", lambda: arrays(logits(6, 11), logits(6, 11))),
    Subject(f"{LIGER}.grpo_loss:LigerFusedLinearGRPOFunction.ppo_loss_fn", grpo),
    Subject(f"{LIGER}.orpo_loss:LigerFusedLinearORPOFunction.preference_loss_fn", preferences),
    Subject(f"{LIGER}.simpo_loss:LigerFusedLinearSimPOFunction.preference_loss_fn", preferences),
    Subject(
        f"{LIGER}.jsd_loss:LigerFusedLinearJSDFunction.distillation_loss_fn", lambda: (logits(6, 11), logits(6, 11))
    ),
    *(
        Subject(f"timm.layers.activations_me:{name}_me", lambda: (logits(4, 8),))
        for name in ("swish", "mish", "hard_sigmoid", "hard_swish", "hard_mish")
    ),
    *(
        Subject(f"transformers.activations:{name}Activation", lambda: (logits(4, 8),), {})
        for name in ("FastGELU", "Laplace", "ReLUSquared", "SqrtSoftplus")
    ),
    *(
        Subject(f"kornia.losses.{name}:{name}_loss", lambda: (torch.randn(2, 3, 6), torch.randn(2, 3, 6)))
        for name in ("cauchy", "welsch", "geman_mcclure")
    ),
    Subject("timm.loss.binary_cross_entropy:BinaryCrossEntropy", lambda: (logits(6, 11), binary(6, 11)), {}),
    Subject("monai.losses.dice:DiceLoss", segmentation, {"sigmoid": True}),
    Subject("torchvision.ops.diou_loss:distance_box_iou_loss", lambda: (boxes(6), boxes(6))),
]
