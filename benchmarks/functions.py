"""The time to check a plain function against its own exact meaning, in one dtype.

    python benchmarks/functions.py

The first table has whole commands, imports included. The second has the CPU time of one float64 evaluation of the
value and the gradient, at growing sizes.
"""

import time

import torch
import torch.nn.functional as F


def grpo(logits, tokens, old_logp, ref_logp, advantage, mask, clip=0.2, beta=0.04):
    logp = torch.log_softmax(logits.float(), -1).gather(-1, tokens[..., None])[..., 0]
    ratio = torch.exp((logp - old_logp).clamp(-20, 20))
    gain = torch.min(ratio * advantage[:, None], ratio.clamp(1 - clip, 1 + clip) * advantage[:, None])
    gap = (ref_logp - logp).clamp(-20, 20)
    losses = beta * (torch.expm1(gap) - gap) - gain
    return ((losses * mask).sum(-1) / mask.sum(-1).clamp(min=1)).mean()


def grpo_example():
    logits, tokens = torch.randn(4, 12, 50), torch.randint(50, (4, 12))
    logp = -F.cross_entropy(logits.movedim(-1, 1), tokens, reduction="none")
    return logits, tokens, logp - 0.1 * torch.rand(4, 12), logp - 0.1, torch.randn(4), torch.rand(4, 12) < 0.8


def attention(query, key, value):
    scores = query @ key.transpose(-1, -2) / query.shape[-1] ** 0.5
    future = torch.ones(scores.shape[-2:], dtype=torch.bool).triu(1)
    return torch.softmax(scores.masked_fill(future, -torch.inf), -1) @ value


def attention_example():
    return tuple(torch.randn(3, 2, 4, 16, 8))


def commands() -> None:
    from measuring import python

    import oracle

    for function, example in ((grpo, grpo_example), (attention, attention_example)):
        calls = oracle.show(function, example=example).overloads[0].whole
        graph = calls.meaning.at(calls.example, calls.options)[0]
        count = sum(node.primitive not in ("input", "constant") for node in graph.nodes)
        names = (f"{__file__}:{each.__name__}" for each in (function, example))
        cost = python("-m", "oracle", "compare", next(names), "--example", next(names), "--dtype", "float32")
        print(f"{function.__name__:10} {count:3} primitives {cost.seconds:5.1f} s")


def growth() -> None:
    import oracle
    from oracle.cases.plan import FIRST_ORDER, Plan
    from oracle.cases.sampler import Sampler
    from oracle.cases.scope import Scope
    from oracle.expect.doubles import truth_in_float64
    from oracle.spec.dtypes import DType
    from oracle.spec.quantity import quantities_of

    overload = oracle.show(grpo, example=grpo_example).overloads[0]
    plan = Plan(Scope(overload, DType.FLOAT32))
    for classes in (1 << 12, 1 << 15, 1 << 18):
        units = Sampler(plan.scope, plan.scope.rng(classes), overload.defaults, width=classes).units(1)
        started = time.process_time()
        truth_in_float64(units, quantities_of(overload, units.tensors, FIRST_ORDER), DType.FLOAT32, sensitive=False)
        print(f"{units.unit_size:9,} numbers {time.process_time() - started:5.2f} s")


if __name__ == "__main__":
    commands()
    growth()
