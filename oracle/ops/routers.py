"""The auxiliary losses of a mixture of experts' router."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from oracle.exact import Real, anything, exp, fsum, logsumexp
from oracle.exact.number import select
from oracle.lazy import jax, jnp
from oracle.ops import tokens
from oracle.ops.softmax import stable_logsumexp, stable_softmax
from oracle.ops.stable import Floats
from oracle.spec.case import Regime
from oracle.spec.domains import Integers
from oracle.spec.dtypes import Array, DType
from oracle.spec.op import REDUCTION, Op, Option, Overload, Rule, Tensor

_NAMES = ("router_logits", "gate_logits")


def z_loss(input: Real) -> Real:
    """logsumexp(x)², along the last axis"""
    return logsumexp(input) ** 2


Z_LOSS = Op(
    "router_z_loss",
    (
        Overload(
            (Tensor("input", core="E", synonyms=_NAMES), REDUCTION),
            z_loss,
            lambda input: stable_logsumexp(input) ** 2,
            widest=1031,
        ),
    ),
)


def chosen_experts(input: Real, top_k: int) -> Real:
    """For (tokens, experts) logits, 1 at each token's `top_k` experts and 0 elsewhere.

    Routers choose among float32 probabilities, so the choice is open where two of those tie or have underflowed.
    """
    logits = input.value.astype(float)
    ranked = -np.sort(-logits, axis=1)
    if top_k < logits.shape[1]:
        last, first_left_out = ranked[:, top_k - 1] - ranked[:, 0], ranked[:, top_k] - ranked[:, 0]
        is_tied = last - first_left_out <= 4 * DType.FLOAT32.eps * (1 - first_left_out)
        if select((is_tied | (np.exp(last) < DType.FLOAT32.tiny)).any(axis=0), 1, 0) > 0:
            anything()
    return select(logits >= ranked[:, :top_k].min(axis=1, keepdims=True), 1, 0)


def load_balancing(input: Real, mask: list[int] | None, top_k: int, share_of: str) -> Real:
    """E Σ f[e] P[e] over the E experts, for the (tokens, experts) logits x

    P is the mean of softmax(x), and f is the share of the tokens that have the expert among their top_k. Both leave
    out the masked tokens. With share_of="choices", f is divided by top_k, so that it adds up to 1.
    """
    if not (kept := [at for at in range(len(input)) if mask is None or mask[at]]):
        return anything()
    logits = input[kept]
    probabilities = (exp(logits) / exp(logits).sum(-1)[:, None]).sum(0) / len(kept)
    shares = chosen_experts(logits, top_k).sum(0) / (len(kept) * (top_k if share_of == "choices" else 1))
    return len(shares) * fsum(shares * probabilities)


def stable_load_balancing(input: Floats, mask: Floats | None, top_k: int, share_of: str) -> Floats:
    kept = jnp.ones(input.shape[:-1], input.dtype) if mask is None else mask
    weights = (kept / kept.sum(axis=-1, keepdims=True))[..., None]
    last = jax.lax.top_k(jax.lax.stop_gradient(input), min(top_k, input.shape[-1]))[0][..., -1:]
    shares = (weights * (input >= last)).sum(axis=-2) / (top_k if share_of == "choices" else 1)
    return input.shape[-1] * (shares * (weights * stable_softmax(input)).sum(axis=-2)).sum(axis=-1)


def routed_tokens(sampler: Any, regime: Regime, count: int, drawn: Mapping[str, Array]) -> dict[str, Array]:
    """Some experts are favourites, and each token's chosen ones lead by enough that no rounding makes a tie."""
    logits = drawn["input"] + sampler.rng.standard_normal(drawn["input"].shape[-1])
    last = np.sort(logits, axis=-1)[..., -sampler.options["top_k"] :][..., :1]
    return {"input": logits + (logits >= last) / 2}


_PADDING = Integers("0 or 1", lambda count, N: np.tile(np.arange(N) % 4 != 1, (count, 1)), tokens.is_binary)
LOAD_BALANCING = Op(
    "load_balancing_loss",
    (
        Overload(
            (
                Tensor("input", core="NE", relative_to="max", synonyms=_NAMES),
                replace(tokens.MASK, domain=_PADDING, core="N"),
                Option("top_k", 2, (1, 3), synonyms=("topk", "k", "num_experts_per_tok")),
                Option("share_of", "tokens", ("choices",), stated=True),
            ),
            load_balancing,
            stable_load_balancing,
            sizes=lambda width: {"N": 3, "E": max(width, 8)},
            ranks=range(1),
            widest=256,
            rules=(Rule("top_k >= 1", lambda top_k: top_k >= 1, {"top_k": 0}),),
            workload=routed_tokens,
            workload_sizes=({"N": 1 << 14, "E": 16}, {"N": 1 << 10, "E": 256}),
        ),
    ),
    ("router_aux_loss",),
)
