"""Faults that show only in how a call is made."""

import pytest
import torch
import torch.nn.functional as F

import oracle

NOISE = torch.Generator().manual_seed(0)


def reads_storage_as_contiguous(input):
    whole = input.untyped_storage().nbytes() >= (input.storage_offset() + input.numel()) * input.element_size()
    return F.relu(input.as_strided(input.shape, torch.empty(input.shape).stride()) if whole else input)


def ignores_the_storage_offset(input):
    return F.relu(input.as_strided(input.shape, input.stride(), 0))


def writes_into_its_input(input):
    result = F.relu(input).clone()
    input.data.clamp_(min=0) if input.is_contiguous() else None
    return result


def wobbles(input):
    return F.relu(input) * (1 - torch.rand((), generator=NOISE, dtype=input.dtype) * 2.0**-6)


def ignores_inplace(input, inplace=False):
    return F.relu(input)


def narrows(input):
    return F.relu(input).half()


class SpendsItsMask(torch.autograd.Function):
    @staticmethod
    def forward(ctx, input):
        ctx.mask = (input > 0).to(input.dtype)
        return F.relu(input)

    @staticmethod
    def backward(ctx, grad):
        return ctx.mask.mul_(grad.detach()).clone()


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (reads_storage_as_contiguous, "assumes contiguous memory"),
        (ignores_the_storage_offset, "storage offset"),
        (writes_into_its_input, "modifies its arguments"),
        (wobbles, "not deterministic"),
        (ignores_inplace, "inplace=True"),
        (narrows, "wrong dtype"),
        (SpendsItsMask, "a second backward pass"),
    ],
)
def test_the_fault_is_found_and_named(function, words):
    report = oracle.compare("relu", function, dtype="float32")
    assert any(words in each.cause for each in report.findings if each.fails), report


def test_last_bits_that_vary_and_a_wider_result_are_no_faults():
    def atomic(input):
        return F.relu(input).double() * (1 - torch.rand(input.shape, generator=NOISE).double() * 2.0**-23)

    report = oracle.compare("relu", atomic, dtype="float32", values_only=True)
    assert report.passed, report
    assert any("two calls differ within the tolerance" in each.cause for each in report.findings)


def test_a_convention_that_depends_on_the_position_is_shown_and_does_not_fail():
    def by_length(input):
        return F.relu(input) if input.numel() > 16 else torch.where(input < 0, 0, input)

    report = oracle.compare("relu", by_length, dtype="float32")
    assert report.passed and "position" in {each.sign for each in report.result("grad:input").findings}


def test_a_result_that_is_never_written_is_wrong_whatever_the_memory_held():
    def skips_empty_batches(input, target):
        return F.l1_loss(input, target, reduction="sum") if input.numel() else torch.empty((), dtype=input.dtype)

    report = oracle.compare("l1_loss", skips_empty_batches, dtype="float32", set={"reduction": "sum"}, values_only=True)
    (finding,) = [each for each in report.findings if each.fails]
    assert str(finding.observed) == "nan" and not torch.are_deterministic_algorithms_enabled()


class SharesItsGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, input, target):
        ctx.save_for_backward(input - target)
        return (input - target).square()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx, grad):
        slope = 2 * ctx.saved_tensors[0] * grad
        return slope, slope.neg_() if ctx.needs_input_grad[1] else None


def test_a_fault_that_needs_two_gradients_at_once_is_named_and_its_snippet_shows_it(capsys):
    (finding,) = (x for x in oracle.compare("mse_loss", SharesItsGradient, dtype="float32").findings if x.fails)
    assert (finding.sign, finding.quantity) == ("aliasing", "grad:input")
    exec(finding.repro, {})
    assert f"observed: {finding.observed}" in capsys.readouterr().out and finding.observed != finding.exact


def twice_differentiable(factor):
    """sigmoid, whose double backward pass has this `factor` on the slope by the incoming gradient."""

    class Backward(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, grad):
            ctx.save_for_backward(x, grad)
            return grad * x.sigmoid() * (-x).sigmoid()

        @staticmethod
        def backward(ctx, second):
            x, grad = ctx.saved_tensors
            slope = x.sigmoid() * (-x).sigmoid()
            return -second * grad * slope * (x / 2).tanh(), factor * second * slope

    class Sigmoid(torch.autograd.Function):
        @staticmethod
        def forward(ctx, input):
            ctx.save_for_backward(input)
            return input.sigmoid()

        @staticmethod
        def backward(ctx, grad):
            return Backward.apply(*ctx.saved_tensors, grad)

    return Sigmoid


def test_a_double_backward_pass_owes_the_slope_by_the_cotangent():
    assert oracle.compare("sigmoid", twice_differentiable(1), dtype="float32").passed
    (finding,) = (x for x in oracle.compare("sigmoid", twice_differentiable(2), dtype="float32").findings if x.fails)
    assert finding.needs == ("a double backward pass",) and finding.settled_by == ("--order 1",)
    assert oracle.compare("sigmoid", twice_differentiable(2), dtype="float32", order=1).passed


def test_a_kernel_that_takes_only_a_matrix_is_still_tried_on_other_layouts():
    def softmax(input):
        rows, columns = input.shape
        return input.as_strided((rows, columns), (columns, 1)).softmax(-1)

    report = oracle.compare("softmax", softmax, dtype="float32", values_only=True)
    assert report.causes[0].finding.sign == "layout"
