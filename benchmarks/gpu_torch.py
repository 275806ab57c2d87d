"""Times the peers in torch. Run by gpu.py."""

import functools
import sys
from collections.abc import Callable

import torch
from gpu_work import COMPILED, COPY, EAGER, LIGER, Contender, Work, report, works
from torch import Tensor
from torch.nn import functional

Loss = Callable[[Tensor, Tensor], Tensor]


def inputs(work: Work, device: str) -> tuple[Tensor, Tensor]:
    logits = torch.randn(work.shape, dtype=torch.bfloat16, device=device, requires_grad=True)
    if work.op == "cross_entropy":
        return logits, torch.randint(work.shape[1], work.shape[:1], device=device)
    return logits, torch.randint(2, work.shape, device=device).to(torch.bfloat16)


def loss_of(work: Work, peer: str) -> Loss:
    loss: Loss = functional.cross_entropy if work.op == "cross_entropy" else functional.binary_cross_entropy_with_logits
    if peer == LIGER:
        from liger_kernel.transformers import LigerCrossEntropyLoss

        loss = LigerCrossEntropyLoss()
    return torch.compile(loss, dynamic=False) if peer == COMPILED else loss


def waiting(launch: Callable[[], object], device: str) -> Contender:
    return Contender(launch, lambda _: torch.cuda.synchronize() if device == "cuda" else None)


def contender(work: Work, peer: str, device: str) -> Contender:
    loss, (logits, target) = loss_of(work, peer), inputs(work, device)
    return waiting(lambda: torch.autograd.grad(loss(logits, target), logits), device)


def copy(work: Work, device: str) -> Contender:
    source = inputs(work, device)[0].detach()
    return waiting(functools.partial(torch.empty_like(source).copy_, source), device)


def main(rehearsal: bool) -> None:
    device, every = "cpu" if rehearsal else "cuda", works(rehearsal)
    report(every[0], COPY, functools.partial(copy, every[0], device), rehearsal)
    # torch.compile comes last, since it is the slowest to start.
    for peer in (EAGER, LIGER, COMPILED):
        for work in every:
            if peer in dict(work.peers):
                report(work, peer, functools.partial(contender, work, peer, device), rehearsal)


if __name__ == "__main__":
    main("--rehearse" in sys.argv)
