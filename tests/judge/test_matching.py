"""A function that follows another definition is told which one, and a faulty one is not."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import oracle
from tests.ops.sound import jsd_of_logs


def smoothed_over_the_others(logits, labels, label_smoothing=0.0):
    log_p, classes = F.log_softmax(logits, -1), logits.shape[-1]
    own = log_p.gather(-1, labels[:, None])[:, 0]
    return -(1 - label_smoothing) * own - label_smoothing * (log_p.sum(-1) - own) / max(classes - 1, 1)


def focal_of_each_label(x, y):
    return -y * torch.sigmoid(-x) ** 2 * F.logsigmoid(x) - (1 - y) * torch.sigmoid(x) ** 2 * F.logsigmoid(-x)


def failing(report):
    return [finding for finding in report.findings if finding.fails]


ROWS = np.random.default_rng(0).uniform(0.05, 0.95, (2, 3, 4)).astype(np.float32)
PAIR = {"input": np.log(ROWS[0]), "target": ROWS[1]}
LOGS = {"input": np.log(ROWS[0]), "target": np.log(ROWS[1])}
SMOOTHED = {"input": 4 * ROWS[0], "target": np.arange(3), "label_smoothing": 0.25}


@pytest.mark.parametrize(
    ("op", "function", "inputs", "name", "value"),
    [
        ("mse_loss", lambda x, y: ((x - y) ** 2).sum(), PAIR, "reduction", "sum"),
        ("kl_div", lambda x, y: F.kl_div(x, y, reduction="batchmean"), PAIR, "reduction", "batchmean"),
        ("gelu", lambda x: F.gelu(x, approximate="tanh"), {"input": PAIR["input"]}, "approximate", "tanh"),
        ("sigmoid_focal_loss", focal_of_each_label, PAIR, "soft_labels", "mixed"),
        ("cross_entropy", smoothed_over_the_others, SMOOTHED, "smooth_over", "others"),
        ("jsd_loss", lambda x, y: jsd_of_logs(x, y), LOGS, "log_input", True),
    ],
)
def test_the_finding_names_the_option_and_the_flag_settles_it(op, function, inputs, name, value):
    first = failing(oracle.compare(op, function, inputs=inputs, values_only=True))[0]
    assert first.cause.endswith(f"matches this op with {name}={value}")
    assert first.settled_by == (f"--set {name}={value}",)
    assert (report := oracle.compare(op, function, inputs=inputs, values_only=True, set={name: value})).passed, report


def test_a_fault_that_fits_an_option_only_on_its_witness_matches_nothing():
    # On two elements, twice the mean is the sum.
    report = oracle.compare("mse_loss", lambda x, y: ((x - y) ** 2).mean() * min(x.numel(), 2), inputs=PAIR)
    assert failing(report) and not any("matches" in finding.cause for finding in report.findings)
