"""The line that rounds to 16 bits is named, in a custom backward pass or a loop too."""

import pytest
import torch
import torch.nn.functional as F

import oracle


def soft_margin(fault):
    class SoftMargin(torch.autograd.Function):
        @staticmethod
        def forward(ctx, input, target):
            margin = input.float() * target.float()
            right = margin.sigmoid()
            right = right.to(input.dtype) if fault == "saved" else right
            ctx.save_for_backward(right, target)
            return F.softplus(-margin)

        @staticmethod
        def backward(ctx, grad):
            right, target = ctx.saved_tensors
            return (right.float() - 1) * target.float() * (grad.abs() if fault == "sign" else grad), None

    return SoftMargin


def chunked_l1(input, target):
    total = input.new_zeros(())
    for part in (input.float() - target.float()).abs().flatten().split(1 << 11):
        total += part.sum()
    return total.float() / input.numel()


def first_fault(op, function):
    return oracle.compare(op, function, dtype="bfloat16", order=1).causes[0].finding


def test_a_tensor_that_is_saved_in_bfloat16_is_named_and_its_twin_passes():
    finding = first_fault("soft_margin_loss", soft_margin("saved"))
    assert finding.verdict == "lossy" and "right.to(input.dtype)" in finding.source
    assert finding.remedy.startswith("this line rounds to bfloat16")
    assert oracle.compare("soft_margin_loss", soft_margin(None), dtype="bfloat16", order=1).passed


def test_a_narrow_accumulator_is_named():
    assert first_fault("l1_loss", chunked_l1).source.endswith("total = input.new_zeros(())")


def test_a_wrong_backward_pass_is_not_put_down_to_rounding():
    finding = first_fault("soft_margin_loss", soft_margin("sign"))
    assert "return (right.float() - 1)" in finding.source and "rounds" not in finding.remedy


@pytest.mark.parametrize(("slope", "flags"), [(1, ("--like torch",)), (1.1, ())])
def test_like_is_offered_only_for_what_the_library_does_too(slope, flags):
    def bce(input, target):
        return slope * F.binary_cross_entropy_with_logits(
            input.float() if slope > 1 else input, target, reduction="none"
        )

    assert first_fault("bce_with_logits", bce).settled_by == flags


def test_a_fault_in_forward_mode_is_not_run_under_the_dispatch_mode():
    def slope(grad_output, alpha, scale, input_scale, is_result, self_or_result):
        return torch.ops.aten.elu_backward(grad_output, alpha, 1.0, input_scale, is_result, self_or_result)

    report = oracle.compare("elu_backward", slope, dtype="float32", limits={"max_size": 64})
    assert any(each.fails and each.quantity.startswith("jvp") for each in report.findings)
