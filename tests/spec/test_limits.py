import pytest
import torch.nn.functional as F

import oracle
from oracle.cases.plan import Plan
from oracle.cases.scope import Scope
from oracle.cli.options import declared_limits
from oracle.ops import find
from oracle.spec.dtypes import DType


def picky(input, target):
    assert input.ndim == 2 and input.is_contiguous() and input.shape[-1] % 128 == 0 and input.abs().max() <= 30
    losses = F.binary_cross_entropy_with_logits(input, target, reduction="none")
    if not losses.requires_grad:
        input.zero_()
    return losses


LIMITS = {"ndim": 2, "contiguous": True, "multiple": 128, "range": [-30, 30], "overwrites": True, "dtypes": "float32"}


def test_a_kernel_passes_within_its_limits_and_the_report_shows_them():
    report = oracle.compare("bce_with_logits", picky, limits=LIMITS, dtype="float32,float16")
    assert report.passed
    assert report.result(dtype="float16").reason == "outside the declared dtypes"
    left_out = " ".join(report.result(dtype="float32").uncovered)
    assert all(name in left_out for name in ("ndim=2", "contiguous", "multiple=128", "range"))
    assert report.result(dtype="float32").points > 10_000


def test_without_its_limits_it_fails():
    assert oracle.compare("bce_with_logits", picky, dtype="float32").exit_code == 1


def test_limits_do_not_hide_a_fault_within_them(run_snippet):
    @oracle.limits(ndim=2, multiple=128, dtypes="bfloat16")
    def kinked(input, target):
        assert input.ndim == 2 and input.shape[-1] % 128 == 0
        return input.clamp(min=0) - input * target + (-input.abs()).exp().log1p()

    finding = oracle.compare("bce_with_logits", kinked).result("grad:input", dtype="bfloat16").findings[0]
    assert (finding.sign, finding.args["input"]) == ("false-kink", {"shape": [1, 128], "fill": 0})
    assert run_snippet(finding.repro)["observed"] == finding.observed


@pytest.mark.parametrize("op", ["bce_with_logits", "cross_entropy"])
@pytest.mark.parametrize("limits", [{"ndim": 1}, {"ndim": 3}, {"ndim": 2, "multiple": 16}, {"range": [-9, 9]}], ids=str)
def test_a_fitted_case_is_inside_the_limits_and_the_edge_cases_survive(op, limits):
    scope = Scope(find(op).overloads[0], DType.FLOAT32, free=("reduction",), limits=oracle.Limits(**limits))
    edges = next(Plan(scope).numerics())
    fitted = scope.fit(edges)
    assert all(scope.excess(call) is None for call in (fitted.pieces() if fitted.piece else [fitted]))
    assert len(fitted.units) >= scope.in_range(edges).sum()


@pytest.mark.parametrize("limits", [{"ndim": 1}, {"ndim": 2, "multiple": 8, "range": [-50, 50]}], ids=str)
def test_a_mean_of_rows_is_judged_within_its_limits(limits):
    def mean_only(input, target):
        assert input.ndim == limits["ndim"] and input.shape[-1] % limits.get("multiple", 1) == 0
        return F.cross_entropy(input, target)

    report = oracle.compare(
        "cross_entropy", mean_only, dtype="float32", limits=limits | {"form": "indices"}, values_only=True
    )
    assert report.passed
    assert report.result().points > 200
    assert "class probabilities" in report.result().uncovered


def test_flags_spell_the_same_limits():
    flags = ["ndim=2", "contiguous", "multiple=128", "range=[-30,30]", "overwrites", "dtypes=fp32"]
    assert oracle.Limits.parse(declared_limits(flags)) == oracle.Limits(**LIMITS)


@pytest.mark.parametrize(
    ("limits", "message"),
    [
        ({"contigous": True}, "did you mean 'contiguous'"),
        ({"multiple": 0}, "multiple cannot be 0"),
        ({"multiple": 1 << 20}, "up to 16384"),
        ({"range": [3, -3]}, "range cannot be"),
        ({"range": {"logits": [0, 1]}}, "no tensor 'logits'"),
        ({"dtypes": "int8"}, "no dtype 'int8'"),
    ],
)
def test_a_bad_limit_is_refused(limits, message):
    with pytest.raises(oracle.OracleError, match=message):
        oracle.compare("bce_with_logits", picky, limits=limits)


def test_a_kernel_that_needs_a_limit_is_told_which():
    def only_matrices(input):
        rows, columns = input.shape
        return input.relu().reshape(rows, columns)

    report = oracle.compare("relu", only_matrices, dtype="float32")
    assert not report.passed and "--limit ndim=2" in " ".join(str(report).split())


def test_a_given_limit_adds_to_those_on_the_function():
    @oracle.limits(ndim=2)
    def flat(input):
        assert input.ndim == 2
        assert input.is_contiguous()
        return input.relu()

    assert oracle.compare("relu", flat, dtype="float32", values_only=True, limits={"contiguous": True}).passed
