"""Negative log-likelihoods."""

import math
from collections.abc import Mapping
from typing import Any

from oracle.exact import Real, either, exp, frozen, log, pi
from oracle.lazy import jax, jnp
from oracle.ops.backward import backward
from oracle.ops.cross_entropy import CLASS_INDEX, IGNORE_INDEX, kept_weight
from oracle.ops.stable import Floats, pick
from oracle.spec.case import GAP, Regime
from oracle.spec.domains import NON_NEGATIVE, POSITIVE, Interval
from oracle.spec.dtypes import Array
from oracle.spec.op import CLASS_WEIGHT, REDUCTION, Batching, Op, Option, Overload, Role, Tensor, class_axis, selector

FULL = Option("full", False, (True,))


def nll(input: Real, target: int, weight: Real | None, ignore_index: int) -> Real | int:
    """-w[y] x[y]"""
    return 0 if target == ignore_index else -input[target] * (1 if weight is None else weight[target])


def stable_nll(input: Floats, target: Floats, weight: Floats | None, ignore_index: int) -> Floats:
    return jnp.where(target == ignore_index, 0, -pick(input, target) * (1 if weight is None else pick(weight, target)))


def given_total(reduction: str, total_weight: Any) -> Any:
    return total_weight if reduction == "mean" else 1


NLL = Op(
    "nll_loss",
    (
        Overload(
            (
                Tensor("input", core="C", axes=class_axis, masked=True),
                CLASS_INDEX,
                CLASS_WEIGHT,
                IGNORE_INDEX,
                REDUCTION,
            ),
            nll,
            stable_nll,
            divisor=kept_weight,
        ),
    ),
    ("nll_loss_forward",),
)
NLL_BACKWARD, NLL_2D_BACKWARD = (
    backward(
        NLL,
        name,
        "grad_output self target weight reduction ignore_index total_weight",
        extra=(
            Tensor("total_weight", Interval(0, above=True, factor=True), "", Batching.SHARED, grad=False, partial=True),
        ),
        divisor=given_total,
        ranks=ranks,
        # torch's derivative of it recomputes total_weight, which is a free argument here.
        order=0,
    )
    for name, ranks in (("nll_loss_backward", range(2)), ("nll_loss2d_backward", range(3, 4)))
)


def stirling(target: Real, full: bool) -> Real | int:
    return target * log(target) - target + log(2 * pi() * target) / 2 if full and target > 1 else 0


def poisson_of_log(input: Real, target: Real, full: bool) -> Real:
    """exp(x) - y x; or x - y log(x + eps) if not log_input

    `full` adds y log y - y + log(2πy) / 2 where y > 1.
    """
    return exp(input) - target * input + stirling(target, full)


def poisson_of_rate(input: Real, target: Real, full: bool, eps: Real) -> Real:
    return input - target * log(input + eps) + stirling(target, full)


def stable_stirling(target: Floats, full: bool) -> Floats | int:
    safe = jnp.where(target > 1, target, 1)
    return jnp.where(target > 1, safe * (jnp.log(safe) - 1) + jnp.log(2 * math.pi * safe) / 2, 0) if full else 0


def stable_poisson_of_log(input: Floats, target: Floats, full: bool) -> Floats:
    return jnp.exp(input) - target * input + stable_stirling(target, full)


def stable_poisson_of_rate(input: Floats, target: Floats, full: bool, eps: float) -> Floats:
    return input - target * jnp.log(input + eps) + stable_stirling(target, full)


COUNTS = (Tensor("target", NON_NEGATIVE, role=Role.LABEL), FULL, Option("eps", 1e-8, (0.5,), POSITIVE), REDUCTION)
POISSON = Op(
    "poisson_nll_loss",
    (
        Overload(
            (Tensor("input"), COUNTS[0], selector("log_input", True, default=True), *COUNTS[1:]),
            poisson_of_log,
            stable_poisson_of_log,
            label="log rates",
        ),
        Overload(
            (Tensor("input", NON_NEGATIVE), COUNTS[0], selector("log_input", False), *COUNTS[1:]),
            poisson_of_rate,
            stable_poisson_of_rate,
            label="rates",
        ),
    ),
)


def gaussian(input: Real, target: Real, var: Real, full: bool, eps: Real) -> Real:
    """(log v + (x - y)² / v) / 2, with v = max(var, eps); `full` adds log(2π) / 2

    torch documents that its gradient passes straight through the clamp. The clamp's own slope is a convention.
    """
    if var < eps:
        var = either(var + frozen(eps - var), eps)
    return (log(var) + (input - target) ** 2 / var + (log(2 * pi()) if full else 0)) / 2


def stable_gaussian(input: Floats, target: Floats, var: Floats, full: bool, eps: float) -> Floats:
    var = jnp.where(var < eps, eps + (var - jax.lax.stop_gradient(var)), var)
    return (jnp.log(var) + (input - target) ** 2 / var + full * math.log(2 * math.pi)) / 2


def calibrated(sampler: Any, regime: Regime, count: int, drawn: Mapping[str, Array]) -> dict[str, Array]:
    """Means that have come near to their targets. The variances lie above eps, under which their slope is open."""
    mean = drawn["target"] + GAP[regime] * sampler.rng.standard_normal(count)
    return {"input": mean, "var": drawn["var"] + 2 * sampler.options["eps"]}


GAUSSIAN = Op(
    "gaussian_nll_loss",
    (
        Overload(
            (
                Tensor("input", relative_to="target"),
                Tensor("target", batching=Batching.USUALLY_FULL, role=Role.LABEL),
                Tensor("var", NON_NEGATIVE, batching=Batching.ONE_AXIS),
                FULL,
                Option("eps", 1e-6, (0.5,), POSITIVE),
                REDUCTION,
            ),
            gaussian,
            stable_gaussian,
            workload=calibrated,
        ),
    ),
)
