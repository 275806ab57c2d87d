"""One fault is reported as one cause, under its own name, with a witness that a person can read."""

import pytest
import torch
import torch.nn.functional as F

import oracle
from oracle.spec.literals import expand
from tests.render.subjects import abs_form
from tests.zoo.specimen import in_float32, reduce


def failing(report):
    return [cause.finding for cause in report.causes if cause.finding.fails]


@in_float32
def weights_squared(input, target, p=1, weight=None):
    rest = (1 + (input - input.gather(-1, target[..., None]))).scatter(-1, target[..., None], 0)
    return (F.relu(rest) ** p / input.shape[-1]).sum(-1) * (1 if weight is None else weight[target] ** p)


def test_a_wrong_formula_is_no_offset_and_no_clamp_in_half_precision():
    report = oracle.compare("multi_margin_loss", weights_squared, dtype=["bfloat16", "float32"], values_only=True)
    assert [(each.sign, set(each.needs)) for each in failing(report)] == [("wrong-number", {"p", "weight"})]


def test_a_kink_at_a_tie_is_one_cause_at_any_offset():
    def ties_lose_one_side(input, other):
        high, low = torch.where(input > other, input, other), torch.where(input < other, input, other)
        return high + F.softplus(low - high)

    report = oracle.compare("logaddexp", ties_lose_one_side, dtype="float32", limits={"range": [-1e6, 1e6]})
    assert {each.sign for each in failing(report)} == {"false-kink"}


def test_a_kink_that_is_slight_at_some_targets_is_shown_where_it_is_gross():
    def kinked_for_positives(input, target):
        negative = F.relu(-input) + torch.log1p(torch.exp(-input.abs()))
        return target * negative - (1 - target) * F.logsigmoid(-input)

    (finding,) = failing(oracle.compare("bce_with_logits", kinked_for_positives, dtype="float32"))
    assert (finding.sign, finding.args["input"], finding.args["target"]) == ("false-kink", [0], [1])


def test_a_tie_away_from_every_landmark_is_isolated():
    def guarded(input):
        return torch.where(input > 50, input, F.silu(torch.minimum(input, torch.tensor(50.0))))

    (finding,) = failing(oracle.compare("silu", guarded, dtype="float32"))
    assert (finding.sign, finding.args["input"]) == ("isolated", [50])


def test_a_slight_fault_everywhere_does_not_hide_a_clamp():
    report = oracle.compare("silu", lambda x: F.silu(x.clamp(max=1e3)) * 1.0001, dtype="float32", values_only=True)
    assert {each.sign for each in failing(report)} == {"slightly-off", "clamp-or-epsilon"}


def test_a_wrong_mean_does_not_hide_a_wrong_formula():
    def both(input, target, reduction="mean", delta=1.0):
        losses = F.huber_loss(input, target, reduction="none", delta=delta)
        losses = torch.where((input - target).abs() < delta, losses, losses + delta * (delta - 1) / 2)
        return losses.sum() / (losses.numel() + 1) if reduction == "mean" else reduce(losses, reduction)

    found = failing(oracle.compare("huber_loss", both, dtype="float32", values_only=True))
    assert [(each.sign, "delta" in each.needs) for each in found[:2]] == [
        ("denominator", False),
        ("wrong-number", True),
    ]


def test_each_form_has_its_own_slightly_wrong_constant():
    def both(input, approximate="none"):
        return F.gelu(input, approximate=approximate) * (1.0001 if approximate == "tanh" else 0.9999)

    found = failing(oracle.compare("gelu", both, dtype="float32", values_only=True, limits={"range": [-9, 9]}))
    assert {each.needs for each in found if each.sign == "slightly-off"} == {(), ("approximate=tanh",)}


def test_a_flushed_subnormal_makes_no_true_kink():
    found = failing(oracle.compare("bce_with_logits", abs_form, dtype="float16"))
    assert {each.sign for each in found if each.verdict == "wrong"} == {"false-kink"}


def test_a_floor_just_under_the_end_of_the_domain_is_a_clamp():
    report = oracle.compare("bce", backend="torch", dtype="float64")
    assert {each.sign for each in report.result("grad:input").findings if each.fails} == {"clamp-or-epsilon"}


def test_a_declared_width_is_not_blamed():
    def doubled(input, target):
        return 2 * F.cross_entropy(input, target, reduction="none")

    limits = {"multiple": 32, "form": "indices"}
    report = oracle.compare("cross_entropy", doubled, dtype="float32", limits=limits, values_only=True)
    assert failing(report)[0].sign == "wrong-number"


def test_a_row_that_has_to_stay_wide_is_written_as_runs(run_snippet):
    def first_block_gives_the_maximum(input, dim):
        rows = input.movedim(dim, -1)
        spoilt = rows[..., :16384].amax(-1).isinf()
        return torch.where(spoilt, torch.nan, rows.logsumexp(-1))

    (finding,) = failing(oracle.compare("logsumexp", first_block_gives_the_maximum, dtype="float32", values_only=True))
    assert len(finding.repro) < 2000 and expand(finding.args["input"]).shape == (1, 50257)
    assert run_snippet(finding.repro)["observed"] == pytest.approx([float("nan")], nan_ok=True)
