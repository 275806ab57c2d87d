import gc
import random

import jax
import mpmath
import numpy as np
import torch
import torch.nn.functional as F

import oracle


def failing(report):
    return {finding.sign for finding in report.findings if finding.fails}


def test_a_comparison_changes_no_global_state():
    def state():
        torchs = torch.get_default_dtype(), torch.get_num_threads(), torch.get_rng_state().tolist()
        randoms = random.getstate(), np.random.get_state()[1].tolist()
        return jax.config.jax_enable_x64, mpmath.mp.prec, np.geterr(), gc.get_threshold(), torchs, randoms

    with torch.no_grad(), mpmath.workprec(20):
        before = state()
        assert oracle.compare("relu", dtype="float64").passed
        assert state() == before and not torch.is_grad_enabled()


def test_strict_fails_a_lost_tail():
    settings = {"backend": "torch", "dtype": "float32", "values_only": True}
    assert oracle.compare("bce_with_logits", **settings).passed
    assert failing(oracle.compare("bce_with_logits", strict=True, **settings)) == {"cancellation"}


def test_like_fails_another_convention_and_only_that():
    def slope_one_at_zero(input):
        return torch.where(input < 0, 0, input)

    assert oracle.compare("relu", slope_one_at_zero, dtype="float32").passed
    assert failing(oracle.compare("relu", slope_one_at_zero, dtype="float32", like="torch")) == {"unlike"}
    assert oracle.compare("relu", lambda input: F.relu(input), dtype="float32", like="torch").passed


def test_like_excuses_a_shared_fault_but_shows_it():
    def copy(input, target):
        return F.soft_margin_loss(input, target, reduction="none")

    assert failing(oracle.compare("soft_margin_loss", copy, dtype="float32")) == {"overflow"}
    report = oracle.compare("soft_margin_loss", copy, dtype="float32", like="torch")
    assert report.passed and any(each.shared and each.verdict == "wrong" for each in report.findings)


def test_a_pin_chooses_one_form_of_an_op():
    def tanh_overload(input):
        return F.gelu(input, approximate="tanh")

    settings = {"dtype": "float32", "values_only": True}
    assert not oracle.compare("gelu", tanh_overload, **settings).passed
    assert oracle.compare("gelu", tanh_overload, set={"approximate": "tanh"}, **settings).passed


def test_a_function_with_a_number_for_its_default_is_not_handed_none():
    def focal(inputs, targets, alpha=0.25):
        miss = targets * torch.sigmoid(-inputs) + (1 - targets) * torch.sigmoid(inputs)
        losses = F.binary_cross_entropy_with_logits(inputs, targets, reduction="none")
        return (alpha * targets + (1 - alpha) * (1 - targets)) * miss**2 * losses

    report = oracle.compare("sigmoid_focal_loss", focal, dtype="float32", values_only=True)
    assert report.passed and "alpha=None" in report.result().uncovered
