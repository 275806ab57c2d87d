"""Times the peers in torch. Run by gpu.py."""

import functools
import sys
from collections.abc import Callable

import torch
from gpu_work import COMPILED, COPY, CUT, EAGER, LIGER, LIGER_FLOAT32, LINEAR, Contender, Work, report, works
from torch import Tensor
from torch.nn import functional

Loss = Callable[..., Tensor]


def inputs(work: Work, device: str) -> tuple[Tensor, ...]:
    """The trained tensors, and then the target."""
    normal = functools.partial(torch.randn, dtype=torch.bfloat16, device=device)
    if work.op == LINEAR:
        tokens, features, classes = work.shape
        weight = normal(classes, features) * features**-0.5
        labels = torch.randint(classes, (tokens,), device=device)
        return normal(tokens, features).requires_grad_(), weight.requires_grad_(), labels
    logits = normal(work.shape).requires_grad_()
    if work.op == "cross_entropy":
        return logits, torch.randint(work.shape[1], work.shape[:1], device=device)
    return logits, torch.randint(2, work.shape, device=device).to(torch.bfloat16)


def linear_cross_entropy(features: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
    return functional.cross_entropy(functional.linear(features, weight).float(), labels)


PLAIN_LOSSES: dict[str, Loss] = {
    "cross_entropy": functional.cross_entropy,
    "bce_with_logits": functional.binary_cross_entropy_with_logits,
    LINEAR: linear_cross_entropy,
}


def loss_of(work: Work, peer: str) -> Loss:
    # The libraries are imported here, so that one that is missing costs only its own rows.
    if peer == CUT:
        import cut_cross_entropy

        return cut_cross_entropy.linear_cross_entropy
    if peer in (LIGER, LIGER_FLOAT32):
        from liger_kernel.transformers import LigerCrossEntropyLoss
        from liger_kernel.transformers.functional import liger_fused_linear_cross_entropy

        if work.op != LINEAR:
            return LigerCrossEntropyLoss()
        accumulator = torch.float32 if peer == LIGER_FLOAT32 else None
        return functools.partial(liger_fused_linear_cross_entropy, accum_dtype=accumulator)
    return torch.compile(PLAIN_LOSSES[work.op], dynamic=False) if peer == COMPILED else PLAIN_LOSSES[work.op]


def waiting(launch: Callable[[], object], device: str, note: str = "") -> Contender:
    return Contender(launch, lambda _: torch.cuda.synchronize() if device == "cuda" else None, note)


def peak_memory(launch: Callable[[], object]) -> str:
    # The first call compiles and tunes, with buffers of its own.
    launch()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    launch()
    return f"{(torch.cuda.max_memory_allocated() - before) / 2**30:.2f} GiB with its results"


def contender(work: Work, peer: str, device: str) -> Contender:
    loss, (*trained, target) = loss_of(work, peer), inputs(work, device)

    def launch() -> object:
        return torch.autograd.grad(loss(*trained, target), trained)

    return waiting(launch, device, peak_memory(launch) if device == "cuda" else "")


def copy(work: Work, device: str) -> Contender:
    source = inputs(work, device)[0].detach()
    return waiting(functools.partial(torch.empty_like(source).copy_, source), device)


def main(rehearsal: bool) -> None:
    device, every = "cpu" if rehearsal else "cuda", works(rehearsal)
    report(every[0], COPY, functools.partial(copy, every[0], device), rehearsal)
    # torch.compile comes last, since it is the slowest to start.
    for peer in (EAGER, LIGER, LIGER_FLOAT32, CUT, COMPILED):
        for work in every:
            if peer in work.contenders:
                report(work, peer, functools.partial(contender, work, peer, device), rehearsal)


if __name__ == "__main__":
    main("--rehearse" in sys.argv)
