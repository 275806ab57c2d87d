"""Losses of language-model training."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from oracle.exact import Real, fsum, logsumexp, stored, tanh
from oracle.lazy import jnp
from oracle.ops import cross_entropy as plain
from oracle.ops import divergences, stable
from oracle.ops.cross_entropy import CLASS_INDEX, IGNORE_INDEX, LABEL_SMOOTHING, LOGITS, kept_weight
from oracle.ops.stable import Floats
from oracle.spec.case import GAP, Regime
from oracle.spec.domains import DISTRIBUTION, NON_NEGATIVE, POSITIVE
from oracle.spec.dtypes import Array
from oracle.spec.op import CLASS_WEIGHT, REDUCTION, Batching, Op, Option, Overload, Role, Tensor, invoke, plain_divisor

#: Over 2^17 classes, and no whole number of blocks.
VOCABULARY = (1 << 17) + 131


def of_projection(function: Any) -> Any:
    """The exact cross-entropy `function`, of logits W x + b in place of its input."""

    def projected(input: Real, linear_weight: Real, linear_bias: Real | None, **others: Any) -> Any:
        """cross_entropy(linear_weight @ x + linear_bias, y)"""
        logits = (linear_weight * input[None]).sum(-1)
        return invoke(function, {**others, "input": stored(logits if linear_bias is None else logits + linear_bias)})

    return projected


def of_stable_projection(function: Any) -> Any:
    """The stable cross-entropy `function`, of logits W x + b in place of its input."""

    def projected(input: Floats, linear_weight: Floats, linear_bias: Floats | None, **others: Any) -> Any:
        logits = input @ linear_weight[0].T
        logits = logits if linear_bias is None else logits + linear_bias
        return invoke(function, {**others, "input": stable.stored(logits)})

    return projected


def trained_head(sampler: Any, regime: Regime, count: int, drawn: Mapping[str, Array]) -> dict[str, Array]:
    """Hidden states that lean towards their labels' rows of the weight, and rows that have a part in common."""
    rows, target = drawn["linear_weight"][0], drawn["target"]
    own = rows[target] if target.ndim == 1 else target @ rows
    learnt = {Regime.FRESH: 0, Regime.MID_TRAINING: 6, Regime.CONVERGED: 12}[regime]
    hidden = sampler.rng.standard_normal(own.shape) + learnt * own / np.linalg.norm(own, axis=-1, keepdims=True)
    return {"input": hidden, "linear_weight": (rows + rows[0] / 2)[None]}


FEATURES = (Tensor("input", core="D"), Tensor("linear_weight", core="CD", batching=Batching.SHARED))
BIAS = Tensor("linear_bias", core="C", batching=Batching.SHARED, optional=True)
_LINEAR = Overload(
    (*FEATURES, CLASS_INDEX, BIAS, CLASS_WEIGHT, REDUCTION, IGNORE_INDEX, LABEL_SMOOTHING),
    of_projection(plain.with_indices),
    of_stable_projection(plain.stable_indices),
    divisor=kept_weight,
    # Either many features or many classes: both at once are too expensive.
    sizes=lambda width: {"C": 3} if width < 1000 else {"C": width, "D": 2},
    ranks=range(2),
    widest=1031,
    workload=trained_head,
    workload_sizes=({"C": 129, "D": 32}, {"C": VOCABULARY, "D": 8}),
    stores=True,
    label="class indices",
)
LINEAR_CROSS_ENTROPY = Op(
    "linear_cross_entropy",
    (
        _LINEAR,
        replace(
            _LINEAR,
            parameters=(
                *FEATURES,
                Tensor("target", DISTRIBUTION, "C", role=Role.LABEL),
                BIAS,
                CLASS_WEIGHT,
                REDUCTION,
                LABEL_SMOOTHING,
            ),
            definition=of_projection(plain.with_probabilities),
            stable=of_stable_projection(plain.stable_probabilities),
            divisor=plain_divisor,
            label="class probabilities",
        ),
    ),
    ("fused_linear_cross_entropy",),
)


def z_loss(
    input: Real, target: int, ignore_index: int, label_smoothing: Real, z_loss: Real, softcap: Real | None
) -> Real | int:
    """cross_entropy(u, y) + z_loss · logsumexp(u)², with u = softcap · tanh(x / softcap), or x without a cap"""
    if target == ignore_index:
        return 0
    capped = input if softcap is None else softcap * tanh(input / softcap)
    return plain.with_indices(capped, target, None, ignore_index, label_smoothing) + z_loss * logsumexp(capped) ** 2


def stable_z_loss(
    input: Floats, target: Floats, ignore_index: int, label_smoothing: float, z_loss: float, softcap: float | None
) -> Floats:
    capped = input if softcap is None else softcap * stable.tanh(input / softcap)
    top, _, rest = stable.split_logsumexp(capped)
    penalty = jnp.where(target == ignore_index, 0, z_loss * (top + rest)[..., 0] ** 2) if z_loss else 0
    return plain.stable_indices(capped, target, None, ignore_index, label_smoothing) + penalty


Z_LOSS = Op(
    "cross_entropy_z_loss",
    (
        Overload(
            (
                replace(LOGITS, relative_to=None),
                CLASS_INDEX,
                IGNORE_INDEX,
                REDUCTION,
                LABEL_SMOOTHING,
                Option("z_loss", 0.0, (0.25, 1e-4), NON_NEGATIVE),
                Option("softcap", None, (30.0, 2.0), POSITIVE),
            ),
            z_loss,
            stable_z_loss,
            divisor=lambda reduction, target, ignore_index, xp: kept_weight(reduction, target, None, ignore_index, xp),
        ),
    ),
    ("z_loss", "softcap_cross_entropy"),
)


def predictions(target: Any, shift: bool) -> Any:
    """The labels that the first positions of each sequence predict."""
    return target[..., int(shift) :]


def causal(input: Real, target: list[int], ignore_index: int, shift: bool) -> Real:
    """The mean of cross_entropy(x[t], y[t + 1]) over the labels that are not ignored

    With num_items_in_batch, the sum is divided by that. Without shift, x[t] predicts y[t].
    """
    labels = target[int(shift) :]
    return fsum(logsumexp(input[at]) - input[at, label] for at, label in enumerate(labels) if label != ignore_index)


def stable_causal(input: Floats, target: Floats, ignore_index: int, shift: bool) -> Floats:
    labels = predictions(target, shift)
    return plain.stable_indices(input[..., : labels.shape[-1], :], labels, None, ignore_index, 0.0).sum(axis=-1)


def predicted_tokens(
    reduction: str, target: Any, ignore_index: int, shift: bool, num_items_in_batch: float | None
) -> Any:
    """What the mean of the causal loss divides by."""
    if reduction != "mean":
        return 1
    return num_items_in_batch or (predictions(target, shift) != ignore_index).sum()


def next_tokens(sampler: Any, regime: Regime, count: int, drawn: Mapping[str, Array]) -> dict[str, Array]:
    """Logits that favour the next token, in sequences of which some start with an ignored prompt."""
    logits, labels = drawn["input"], drawn["target"]
    learnt = {Regime.FRESH: 0.0, Regime.MID_TRAINING: 0.5, Regime.CONVERGED: 1.0}[regime]
    confident = np.logaddexp.reduce(logits, axis=-1) + sampler.rng.uniform(4, 8, labels.shape)
    is_next = np.arange(logits.shape[-1]) == np.roll(labels, -int(sampler.options["shift"]), axis=-1)[..., None]
    is_learnt = sampler.rng.random(labels.shape) < learnt
    prompts = (np.arange(count) % 3 * sampler.ignores)[:, None]
    return {
        "input": np.where(is_next & is_learnt[..., None], confident[..., None], logits),
        "target": np.where(np.arange(labels.shape[-1]) < prompts, sampler.options["ignore_index"], labels),
    }


CAUSAL = Op(
    "causal_lm_loss",
    (
        Overload(
            (
                Tensor("input", core="TC", relative_to="max"),
                replace(CLASS_INDEX, core="T"),
                Option("num_items_in_batch", None, (7, 1000), POSITIVE, explored=False),
                IGNORE_INDEX,
                Option("shift", True, (False,)),
                # Libraries differ on the shape of the unreduced losses, which are those of cross_entropy.
                replace(REDUCTION, tries=("sum",)),
            ),
            causal,
            stable_causal,
            divisor=predicted_tokens,
            sizes=lambda width: {"T": 3 if width < 100 else 2},
            ranks=range(1, 2),
            workload=next_tokens,
            workload_sizes=({"T": 5, "C": 65}, {"T": 2, "C": VOCABULARY}),
        ),
    ),
    ("causal_lm", "forcausallmloss"),
)


def linear_jsd(
    student_input: Real, student_weight: Real, teacher_input: Real, teacher_weight: Real, beta: Real, temperature: Real
) -> Real:
    """jsd_loss(student_weight @ student_input, teacher_weight @ teacher_input)"""
    student = stored((student_weight * student_input[None]).sum(-1))
    teacher = stored((teacher_weight * teacher_input[None]).sum(-1))
    return divergences.jensen_shannon(student, teacher, beta, temperature)


def stable_linear_jsd(
    student_input: Floats,
    student_weight: Floats,
    teacher_input: Floats,
    teacher_weight: Floats,
    beta: float,
    temperature: float,
) -> Floats:
    student = stable.stored(student_input @ student_weight[0].T)
    teacher = stable.stored(teacher_input @ teacher_weight[0].T)
    return divergences.stable_jensen_shannon(student, teacher, beta, temperature)


def distilled_head(sampler: Any, regime: Regime, count: int, drawn: Mapping[str, Array]) -> dict[str, Array]:
    """A student that has come near to the teacher's first features, which are those that carry its logits."""
    student, weight = drawn["student_input"].copy(), drawn["student_weight"].copy()
    teacher = drawn["teacher_input"].copy()
    common = min(student.shape[-1], teacher.shape[-1])
    teacher[:, common:] /= 8
    student[:, :common] = teacher[:, :common] + GAP[regime] * sampler.rng.standard_normal((count, common))
    weight[..., :common] = drawn["teacher_weight"][..., :common]
    return {"student_input": student, "student_weight": weight, "teacher_input": teacher}


LINEAR_JSD = Op(
    "linear_jsd",
    (
        Overload(
            (
                Tensor("student_input", core="D"),
                Tensor("student_weight", core="CD", batching=Batching.SHARED),
                Tensor("teacher_input", core="E", grad=False, role=Role.CONSTANT),
                Tensor("teacher_weight", core="CE", batching=Batching.SHARED, grad=False, role=Role.CONSTANT),
                *divergences.DISTILLATION,
                REDUCTION,
            ),
            linear_jsd,
            stable_linear_jsd,
            sizes=lambda width: {"C": 3, "E": 2} if width < 100 else {"C": width, "D": 2, "E": 3},
            ranks=range(2),
            widest=129,
            workload=distilled_head,
            workload_sizes=({"C": 129, "D": 32, "E": 40}, {"C": VOCABULARY, "D": 4, "E": 5}),
            stores=True,
        ),
    ),
    ("fused_linear_jsd",),
)
