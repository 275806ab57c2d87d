"""A sweep that stays on its device gives what the host gives. Without a GPU, the CPU's memory stands in for one's."""

import jax
import pytest
import torch
import torch.nn.functional as F

import oracle
from oracle.adapters.framework import Framework
from oracle.checks.sweep import shard
from oracle.checks.sweep.plan import BLOCK

DEVICE = "cuda" if torch.cuda.is_available() and jax.default_backend() == "gpu" else None
#: Three blocks of one binade, and the first input of a fourth.
RANGE = (-1.4375, -1.25)


@pytest.fixture
def on_the_host(monkeypatch):
    """The sizes of the blocks that the host has swept."""
    sizes, attempt = [], shard._ShardSweeper._attempt
    monkeypatch.setattr(Framework, "is_remote", True)
    monkeypatch.setattr(shard._ShardSweeper, "_attempt", lambda self, x: sizes.append(len(x[0])) or attempt(self, x))
    return sizes


@pytest.mark.parametrize("backend", ["torch", "jax"])
def test_the_tallies_are_those_of_the_host(backend, on_the_host, monkeypatch):
    settings = {"backend": backend, "dtype": "float32", "range": RANGE, "set": {"target": 0.25}, "device": DEVICE}
    there = oracle.sweep("bce_with_logits", **settings)
    assert on_the_host == [1]
    monkeypatch.setattr(Framework, "is_remote", False)
    here = oracle.sweep("bce_with_logits", **settings)
    assert on_the_host.count(BLOCK) == 3
    for quantity in ("value", "grad:input"):
        ours, theirs = there.result(quantity), here.result(quantity)
        assert ours.counts == theirs.counts and ours.points == 3 * BLOCK + 1
        assert ours.max_ulp == pytest.approx(theirs.max_ulp, abs=1e-3)
        counts = [[bin.points for bin in each.profile(quantity).histogram] for each in (there, here)]
        assert counts[0] == pytest.approx(counts[1], abs=BLOCK / 1000)


def test_one_wrong_input_makes_its_block_a_suspect(on_the_host):
    def softplus(input):
        return F.softplus(input) + 0.01 * (input == -1.3456789)

    swept = oracle.sweep("softplus", softplus, dtype="float32", range=RANGE, device=DEVICE)
    assert sorted(on_the_host) == [1, BLOCK]
    assert swept.result("value").counts["wrong"] == 1 and not swept.passed


def test_a_call_that_raises_on_the_device_is_made_again_by_the_host(on_the_host):
    def softplus(input):
        assert input.numel() <= BLOCK
        return F.softplus(input)

    assert oracle.sweep("softplus", softplus, dtype="float32", range=RANGE, device=DEVICE).passed
    assert on_the_host.count(BLOCK) == 3


def test_results_that_rightly_overflow_are_cleared(on_the_host):
    huge = (2.0**100, 1.0625 * 2.0**100)
    swept = oracle.sweep("mse_loss", backend="torch", dtype="float32", range=huge, set={"target": 0}, device=DEVICE)
    assert on_the_host == [1] and swept.result("value").counts["accurate"] == BLOCK + 1
