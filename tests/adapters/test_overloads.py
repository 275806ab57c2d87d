"""A function may lack an overload, but a slip in code that it has for one is a fault."""

import jax
import jax.numpy as jnp
import optax
import pytest
import torch
import torch.nn.functional as F

import oracle
from oracle.adapters.user import Implementation
from oracle.ops import find


def picked(x, y):
    return -x.log_softmax(1).gather(1, y[:, None])[:, 0]


def asserts(x, y):
    assert y.dtype == torch.int64
    return picked(x, y)


def raises(x, y):
    if y.is_floating_point():
        raise NotImplementedError("soft labels")
    return picked(x, y)


def flattens(x, y):
    if y.ndim > 1:
        y = y.reshape(-1)
    return F.nll_loss(x.log_softmax(1), y)


def falls_through(x, y):
    if y.ndim == 1:
        loss = picked(x, y)
    return loss


def truncates(x, y):
    return picked(x, y.reshape(-1)[: len(x)].long())


def reads_memory(x, y):
    return -(x.log_softmax(1) * (torch.arange(x.shape[1]) == y.reshape(-1)[: len(x), None])).sum(1)


def mistyped(x, y):
    if y.is_floating_point():
        return -(y * x.logsoftmax(1)).sum(1)
    return picked(x, y)


def wrong_axis(x, y):
    return -(y * x.log_softmax(1)).sum(2) if y.is_floating_point() else picked(x, y)


def unsummed(x, y):
    return -(y * x.log_softmax(1)) if y.is_floating_point() else picked(x, y)


def unassigned(x, y):
    if y.is_floating_point():
        los = -(y * x.log_softmax(1)).sum(1)  # noqa: F841
    else:
        loss = picked(x, y)
    return loss


def mistyped_for_indices(x, y):
    return -(y * x.log_softmax(1)).sum(1) if y.is_floating_point() else picked(x, y.lng())


@jax.jit
def jitted(x, y):
    return -jnp.take_along_axis(jax.nn.log_softmax(x), y[:, None], 1)[:, 0]


@jax.jit
def jitted_and_mistyped(x, y):
    return -(y * jax.nn.logsoftmax(x)).sum(1) if y.ndim == 2 else jitted(x, y)


def offered(function, op="cross_entropy"):
    op = find(op)
    return [Implementation(function).adapter(op, overload, None) is not None for overload in op.overloads]


@pytest.mark.parametrize(
    "function",
    [
        *(picked, asserts, raises, flattens, falls_through, truncates, reads_memory, jitted),
        optax.softmax_cross_entropy_with_integer_labels,
    ],
)
def test_a_function_for_indices_alone_is_not_asked_for_probabilities(function):
    assert offered(function) == offered(function) == [True, False]


def test_a_function_for_probabilities_alone_is_not_asked_for_indices():
    assert offered(lambda x, y: -(y * x.log_softmax(1)).sum(1)) == [False, True]


@pytest.mark.parametrize(
    "function", [F.cross_entropy, mistyped, wrong_axis, unsummed, unassigned, mistyped_for_indices, jitted_and_mistyped]
)
def test_a_function_with_code_for_both_is_asked_for_both(function):
    assert offered(function) == offered(function) == [True, True]


def test_an_option_that_chooses_an_overload_may_be_declined_but_not_mistyped():
    def declines(x, approximate="none"):
        assert approximate == "none"
        return F.gelu(x)

    def slips(x, approximate="none"):
        return F.gelu(x) if approximate == "none" else x * x.tahn()

    assert (offered(declines, "gelu"), offered(slips, "gelu")) == ([True, False], [True, True])


def test_a_function_of_batch_sequence_vocabulary_logits_is_told_how_to_be_checked():
    def causal(logits, labels):
        _, _, vocabulary = logits.shape
        return F.cross_entropy(logits.reshape(-1, vocabulary), labels.reshape(-1))

    with pytest.raises(oracle.OracleError, match=r"logits\[None\]"):
        oracle.compare("cross_entropy", causal, dtype="float32")


def test_a_tuple_result_gets_the_remedy():
    (finding,) = oracle.compare("relu", lambda x: (x.relu(), None), dtype="float32").findings
    assert "returns the loss alone" in finding.cause


def test_a_finding_names_the_reduction_to_declare():
    report = oracle.compare(
        "mse_loss", lambda x, y: ((x - y) ** 2).sum(), dtype="float32", values_only=True, budget=0.1
    )
    assert report.findings[0].settled_by == ("--set reduction=sum",)


def test_a_slip_on_the_path_for_probabilities_fails():
    batch = {"input": torch.zeros(1, 2), "target": torch.ones(1, 2) / 2}
    report = oracle.compare("cross_entropy", mistyped, inputs=batch)
    assert any(each.fails and "logsoftmax" in each.cause for each in report.findings)


@pytest.mark.parametrize("vocabulary", [4, 5])
def test_a_batch_of_batch_sequence_vocabulary_logits_is_told_how_to_be_checked(vocabulary):
    batch = {"input": torch.zeros(2, 4, vocabulary), "target": torch.zeros(2, 4, dtype=torch.int64)}
    with pytest.raises(oracle.OracleError, match=r"flatten \(batch, sequence, vocabulary\)"):
        oracle.compare("cross_entropy", backend="torch", inputs=batch)
