"""Divergences between distributions."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from oracle.exact import Real, exp, fsum, log, log_softmax
from oracle.lazy import jnp
from oracle.ops import stable
from oracle.ops.regression import stable_l1
from oracle.ops.stable import Floats
from oracle.spec.case import GAP, Regime
from oracle.spec.domains import LABEL, LOG_PROBABILITY, POSITIVE, PROBABILITY
from oracle.spec.dtypes import Array
from oracle.spec.op import REDUCTION, Op, Option, Overload, Role, Shape, Tensor, selector


def kl(input: Real, target: Real) -> Real:
    """y (log y - x); or exp(y) (y - x) with log_target"""
    return target * (log(target) - input)


def stable_kl(input: Floats, target: Floats) -> Floats:
    return stable.times(target, jnp.log(jnp.where(target == 0, 1, target)) - input)


def kl_of_logs(input: Real, target: Real) -> Real:
    return exp(target) * (target - input)


def stable_kl_of_logs(input: Floats, target: Floats) -> Floats:
    return jnp.exp(target) * jnp.where(target == -jnp.inf, 0, target - input)


def kl_divisor(reduction: str, count: int, batch: Shape) -> int:
    return {"mean": count, "batchmean": batch[0] if batch else 1}.get(reduction, 1)


LOG_P = Tensor("input", LOG_PROBABILITY, masked=True)
KL_REDUCTION = replace(REDUCTION, tries=(*REDUCTION.tries, "batchmean"))
KL_DIV = Op(
    "kl_div",
    (
        Overload(
            (
                LOG_P,
                Tensor("target", LABEL, role=Role.LABEL),
                KL_REDUCTION,
                selector("log_target", False, default=True),
            ),
            kl,
            stable_kl,
            divisor=kl_divisor,
            label="probabilities",
        ),
        Overload(
            (LOG_P, replace(LOG_P, name="target"), KL_REDUCTION, selector("log_target", True)),
            kl_of_logs,
            stable_kl_of_logs,
            divisor=kl_divisor,
            label="log-probabilities",
        ),
    ),
    ("kl_divergence",),
)


def jensen_shannon(input: Real, target: Real, beta: Real, temperature: Real) -> Real:
    """β KL(P‖M) + (1 - β) KL(Q‖M), with M = βP + (1 - β) Q

    Q and P are the softmax of the student's logits (input) and of the teacher's (target), over the temperature.
    As in distillation libraries, β = 0 means KL(P‖Q) and β = 1 means KL(Q‖P).
    With log_input, the two tensors are log Q and log P themselves.
    """
    return jensen_shannon_of_logs(log_softmax(input / temperature), log_softmax(target / temperature), beta)


def jensen_shannon_of_logs(input: Real, target: Real, beta: Real) -> Real:
    student, teacher = input, target
    if beta == 0 or beta == 1:
        return fsum(kl_of_logs(student, teacher) if beta == 0 else kl_of_logs(teacher, student))
    mixture = log(beta * exp(teacher) + (1 - beta) * exp(student))
    return fsum(beta * kl_of_logs(mixture, teacher) + (1 - beta) * kl_of_logs(mixture, student))


def stable_jensen_shannon(input: Floats, target: Floats, beta: float, temperature: float) -> Floats:
    student, teacher = (stable.tempered_log_softmax(x, temperature) for x in (input, target))
    return stable_jensen_shannon_of_logs(student, teacher, beta)


def stable_jensen_shannon_of_logs(input: Floats, target: Floats, beta: float) -> Floats:
    student, teacher = input, target
    if beta in (0, 1):
        return (stable_kl_of_logs(student, teacher) if beta == 0 else stable_kl_of_logs(teacher, student)).sum(axis=-1)
    mixture = stable.logaddexp(jnp.log(beta) + teacher, jnp.log1p(-beta) + student)
    return (beta * stable_kl_of_logs(mixture, teacher) + (1 - beta) * stable_kl_of_logs(mixture, student)).sum(axis=-1)


def log_distributions(sampler: Any, regime: Regime, count: int, drawn: Mapping[str, Array]) -> dict[str, Array]:
    """The log-probabilities of a teacher, and those of a student that has come near to it."""
    gap = GAP[regime]
    student = drawn["target"] + gap * sampler.rng.standard_normal(drawn["target"].shape)
    return {"input": student - np.logaddexp.reduce(student, axis=-1, keepdims=True)}


DISTILLATION = (
    Option("beta", 0.5, (0.25, 0.0, 1.0, 0.9), PROBABILITY, synonyms=("jsd_beta",)),
    Option("temperature", 1.0, (2.0, 0.5), POSITIVE),
)
JSD = Op(
    "jsd_loss",
    (
        Overload(
            (
                Tensor("input", core="C", relative_to="max"),
                Tensor("target", core="C", relative_to="max", role=Role.LABEL),
                *DISTILLATION,
                REDUCTION,
                selector("log_input", False, default=True),
            ),
            jensen_shannon,
            stable_jensen_shannon,
        ),
        Overload(
            (
                Tensor("input", LOG_PROBABILITY, "C"),
                Tensor("target", LOG_PROBABILITY, "C", role=Role.LABEL),
                DISTILLATION[0],
                REDUCTION,
                selector("log_input", True),
            ),
            jensen_shannon_of_logs,
            stable_jensen_shannon_of_logs,
            workload=log_distributions,
            label="log-probabilities",
        ),
    ),
    ("jsd", "jensen_shannon"),
)


def total_variation(input: Real, target: Real) -> Real:
    """|p - q| / 2, for each element of the two distributions"""
    return abs(input - target) / 2


def nearby_probabilities(sampler: Any, regime: Regime, count: int, drawn: Mapping[str, Array]) -> dict[str, Array]:
    """The probabilities of a teacher, which are mostly small, and those of a student that has come near to it."""
    gap = GAP[regime]
    teacher = np.exp(-sampler.rng.uniform(0.5, 8, count))
    return {"input": teacher * np.exp(gap * sampler.rng.standard_normal(count)), "target": teacher}


TOTAL_VARIATION = Op(
    "total_variation",
    (
        Overload(
            (
                Tensor("input", PROBABILITY, relative_to="target"),
                Tensor("target", PROBABILITY, role=Role.LABEL),
                KL_REDUCTION,
            ),
            total_variation,
            lambda input, target: stable_l1(input, target) / 2,
            divisor=kl_divisor,
            workload=nearby_probabilities,
        ),
    ),
    ("tvd", "tvd_loss"),
)
