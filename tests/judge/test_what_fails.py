"""Only what matters fails, and the report names the flag or the limit that would settle a finding."""

import math

import pytest
import torch
import torch.nn.functional as F

import oracle


def check(op, function, **settings):
    order = {} if settings.get("values_only") else {"order": 1}
    return oracle.compare(op, function, **{"dtype": "float32", **order, **settings})


def findings(report):
    return [each for result in report.results for each in result.findings]


def failing(report):
    return [each for each in findings(report) if each.fails]


def test_a_lossy_kernel_fails_with_its_figures_and_its_twin_passes():
    def in_bfloat16(input, target):
        return (1 - target) * input - F.logsigmoid(input)

    def in_float32(input, target):
        return in_bfloat16(input.float(), target.float())

    settings = {"dtype": "bfloat16", "set": {"reduction": "none"}}
    finding = failing(check("bce_with_logits", in_bfloat16, **settings))[0]
    assert (finding.verdict, finding.regime, finding.allowed) == ("lossy", "converged", 2**-7)
    assert finding.error > 0.1
    assert ".float()" in finding.remedy
    assert len(finding.args["input"]) == 1
    assert check("bce_with_logits", in_float32, **settings).exit_code == 0


def test_an_extreme_finding_has_its_onset_and_fails_only_when_strict_or_asked_for():
    def squared(input):
        return input / (1 + (input * input).sqrt())

    report = check("softsign", squared, values_only=True)
    (finding,) = (each for each in findings(report) if each.verdict == "wrong")
    assert report.exit_code == 0
    assert finding.extreme
    assert 1e19 < finding.onset < 1e21
    assert check("softsign", squared, values_only=True, strict=True).exit_code == 1
    assert check("softsign", squared, values_only=True, limits={"range": [-1e30, 1e30]}).exit_code == 1


def test_order_1_settles_a_wrong_second_derivative():
    class Silu(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x, torch.sigmoid(x))
            return F.silu(x)

        @staticmethod
        def backward(ctx, grad):
            x, gate = ctx.saved_tensors
            return grad * gate * (1 + x * (1 - gate))

    assert {each.settled_by for each in failing(check("silu", Silu, order=2))} == {("--order 1",)}
    assert check("silu", Silu).exit_code == 0


def hard_only(input, target):
    return torch.where(target > 0.5, F.softplus(-input), F.softplus(input)).mean()


def never_empty(input):
    assert input.numel()
    return F.softplus(input)


def narrow(input, dim=-1):
    assert input.shape[dim] <= 1024
    return F.softmax(input, dim)


def small(input):
    if input.numel() > 32:
        raise NotImplementedError
    return F.relu(input)


@pytest.mark.parametrize(
    ("op", "function", "limit", "limits"),
    [
        ("bce_with_logits", hard_only, "hard_labels", {"hard_labels": True}),
        ("softplus", never_empty, "nonempty", {"nonempty": True}),
        ("softmax", narrow, "max_width", {"max_width": 1024}),
        ("relu", small, "max_size", {"max_size": 32}),
    ],
)
def test_a_finding_names_the_limit_that_settles_it(op, function, limit, limits):
    found = failing(check(op, function, values_only=True))
    assert any(f"--limit {limit}" in " ".join(each.settled_by) for each in found), found
    settled = check(op, function, values_only=True, limits=limits)
    assert settled.exit_code == 0, settled


def test_a_trained_argument_must_get_a_gradient_unless_it_is_frozen():
    def detached(input1, input2, target):
        return F.margin_ranking_loss(input1, input2.detach(), target)

    (finding,) = failing(check("margin_ranking_loss", detached))
    assert (finding.quantity, finding.settled_by) == ("grad:input2", ("--limit frozen=input2",))
    assert check("margin_ranking_loss", detached, limits={"frozen": "input2"}).exit_code == 0


def test_a_mean_must_leave_out_the_rows_that_it_ignores():
    def counts_them(input, target):
        return F.nll_loss(input, target, reduction="none").mean()

    assert check("nll_loss", counts_them, limits={"ndim": 2}).exit_code == 1
    assert check("nll_loss", lambda input, target: F.nll_loss(input, target), limits={"ndim": 2}).exit_code == 0


def test_an_option_is_tried_over_its_whole_domain():
    (finding, *_) = failing(check("elu", lambda input, alpha=1.0: F.elu(input, abs(alpha)), values_only=True))
    assert finding.args["alpha"] < 0


def test_an_activation_gets_a_large_tensor():
    def first_blocks(input):
        result = F.silu(input).contiguous()
        result.view(-1)[1 << 21 :] = 0
        return result

    assert [each.sign for each in failing(check("silu", first_blocks, values_only=True))] == ["large-tensor"]


def test_a_backward_stable_result_is_not_wrong():
    def unshifted(input, target):
        return (torch.logsumexp(input, -1) - input.gather(-1, target[..., None])[..., 0]).mean()

    report = check("cross_entropy", unshifted, inputs={"input": [[1e4, 1e4 + 1]], "target": [1]})
    assert report.exit_code == 0
    assert [each.verdict for each in findings(report) if each.quantity == "value"] == ["imprecise"]


def test_a_biased_gradient_is_lossy():
    class Tanh(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.x = x
            return torch.tanh(x)

        @staticmethod
        def backward(ctx, grad):
            exact = grad.float() / torch.cosh(ctx.x.float()) ** 2
            return (exact.view(torch.int32) & -(1 << 16)).view(torch.float32).to(grad.dtype)

    (finding,) = failing(check("tanh", lambda input: Tanh.apply(input), dtype="bfloat16"))
    assert (finding.verdict, finding.sign) == ("lossy", "bias")
    assert finding.bias == pytest.approx(-(2**-7) / 3, rel=0.3)


def test_inputs_that_are_all_nan_do_not_pass():
    with pytest.raises(oracle.OracleError, match="nothing is left to judge"):
        check("silu", F.silu, inputs={"input": [math.nan] * 8})


@pytest.mark.parametrize(("factor", "is_named"), [(1, True), (1.001, False)])
def test_a_function_that_computes_in_float32_is_told_the_limit_that_leaves_out_float64(factor, is_named):
    report = oracle.compare("silu", lambda x: factor * F.silu(x.float()).double(), dtype="float64", values_only=True)
    assert report.exit_code == 1
    assert failing(report)[0].settled_by == (("--limit dtypes=[float16,bfloat16,float32]",) if is_named else ())
