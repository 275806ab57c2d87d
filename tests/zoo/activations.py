"""The softmax family, the activations, and ATen's backward ops."""

import math

import torch
import torch.nn.functional as F

from tests.zoo.specimen import correct, faulty, in_float32, with_slope


def shifted(x, dim):
    return x - x.amax(dim, keepdim=True).detach()


@correct("softmax")
@in_float32
def base_two_and_a_reciprocal(x, dim):
    powers = torch.exp2(shifted(x, dim) * math.log2(math.e))
    return powers * powers.sum(dim, keepdim=True).reciprocal()


@faulty("softmax", "overflow")
def maximum_starts_at_zero(x, dim):
    powers = (x - x.amax(dim, keepdim=True).detach().clamp(min=0)).exp()
    return powers / powers.sum(dim, keepdim=True)


@faulty("softmax", "common-offset", strict=True)
def scaled_before_the_shift(x, dim):
    powers = torch.exp2(shifted(x.clamp(-1e38, 1e38) * math.log2(math.e), dim))
    return powers / powers.sum(dim, keepdim=True)


@faulty("softmax", "common-offset")
def padded_with_minus_ten_thousand(x, dim):
    row = x.movedim(dim, -1)
    return F.pad(row, (0, -row.shape[-1] % 8), value=-1e4).softmax(-1)[..., : row.shape[-1]].movedim(-1, dim)


@faulty("softmax", "wrong-number")
def inner_axes_not_strided_over(x, dim):
    if 0 < dim < x.ndim - 1 and x.numel():
        return x.reshape(-1, x.shape[dim]).softmax(-1).view(x.shape)
    return x.softmax(dim)


@correct("log_softmax")
@in_float32
def two_passes(x, dim):
    return shifted(x, dim) - shifted(x, dim).exp().sum(dim, keepdim=True).log()


@faulty("log_softmax", "overflow")
def log_of_softmax(x, dim):
    return x.softmax(dim).log()


@faulty("log_softmax", "non-finite")
def one_maximum_for_the_whole_batch(x, dim):
    x = x - x.max().detach() if x.numel() else x
    return x - x.exp().sum(dim, keepdim=True).log()


@correct("logsumexp")
@in_float32
def maximum_taken_out(x, dim, keepdim=False):
    return x.amax(dim, keepdim).detach() + shifted(x, dim).exp().sum(dim, keepdim).log()


@faulty("logsumexp", "boundary")
def every_maximum_left_out_of_log1p(x, dim):
    rest = x - x.amax(dim, keepdim=True)
    return x.amax(dim) + torch.where(rest == 0, 0, rest.exp()).sum(dim).log1p()


@correct("logaddexp")
@in_float32
def larger_chosen_by_where(x, y):
    high, low = torch.where(x > y, x, y), torch.where(x > y, y, x)
    return high + torch.where(low == -torch.inf, -torch.inf, low - high).exp().log1p()


@faulty("logaddexp", "false-kink", "hess:input")
def maximum_and_abs(x, y):
    return torch.maximum(x, y) + (-(x - y).abs()).exp().log1p()


@correct("sigmoid")
@in_float32
def by_tanh(x):
    return 0.5 + 0.5 * torch.tanh(x / 2)


@faulty("sigmoid", "overflow", "grad:input")
def reciprocal_of_one_plus_exp(x):
    return 1 / (1 + torch.exp(-x))


@correct("tanh")
@in_float32
def by_sigmoid(x):
    return 2 * torch.sigmoid(2 * x) - 1


@faulty("tanh", "false-kink", "grad:input")
def sign_times_magnitude(x):
    decay = torch.exp(-2 * x.abs())
    return x.sign() * (1 - decay) / (1 + decay)


@faulty("tanh", "slightly-off")
def saturates_from_five(x):
    return torch.where(x.abs() > 5, x.sign(), torch.tanh(x))


@correct("softplus")
@in_float32
def both_branches_guarded(x, beta=1.0, threshold=20.0):
    linear = x * beta > threshold
    return torch.where(linear, x, torch.log1p(torch.exp(torch.where(linear, 0, x) * beta)) / beta)


@faulty("softplus", "wrong-number")
def threshold_without_beta(x, beta=1.0, threshold=20.0):
    return torch.where(x > threshold, x, -F.logsigmoid(-x * beta) / beta)


@correct("gelu")
@in_float32
def with_a_backward_of_its_own(x):
    def cdf(x):
        return 0.5 * (1 + torch.erf(x * math.sqrt(0.5)))

    return with_slope(lambda x: x * cdf(x), lambda x: cdf(x) + x * torch.exp(-x * x / 2) / math.sqrt(2 * math.pi))(x)


@faulty("gelu", "slightly-off")
def always_the_tanh_overload(x, approximate="none"):
    return F.gelu(x, approximate="tanh")


@faulty("gelu", "slightly-off")
def root_of_two_to_five_digits(x):
    return 0.5 * x * (1 + torch.erf(x / 1.4142))


@correct("silu")
@in_float32
def division_with_a_backward_of_its_own(x):
    return with_slope(lambda x: x / (1 + (-x).exp()), lambda x: x.sigmoid() * (1 + x * (1 - x.sigmoid())))(x)


@faulty("silu", "singularity", "grad:input")
def gate_recovered_from_the_output(x):
    return with_slope(F.silu, lambda x: F.silu(x) + F.silu(x) / x * (1 - F.silu(x)))(x)


@correct("mish")
@in_float32
def one_exponential(x):
    e = x.clamp(-800, 20).exp()
    return x * (1 - 2 / (e * (e + 2) + 2))


@faulty("mish", "overflow")
def one_exponential_unguarded(x):
    n = x.exp() * (x.exp() + 2)
    return x * n / (n + 2)


@correct("elu")
def expm1_of_the_negative_part(x, alpha=1.0):
    return torch.where(x > 0, x, alpha * torch.expm1(x.clamp(max=0)))


@faulty("elu", "false-kink", "grad:input")
def sum_of_two_clamps(x):
    return x.clamp(min=0) + torch.expm1(x.clamp(max=0))


@faulty("celu", "wrong-number", "grad:input")
def slope_of_elu(x, alpha=1.0):
    return with_slope(lambda x: F.celu(x, alpha), lambda x: torch.where(x > 0, 1, F.celu(x, alpha) + alpha))(x)


@faulty("selu", "slightly-off", dtype="float64")
def float32_constants(x):
    return 1.0507009873554805 * torch.where(x > 0, x, 1.6732632 * torch.expm1(x.clamp(max=0)))


@correct("leaky_relu")
def slope_one_at_zero(x, negative_slope=0.01):
    return torch.where(x >= 0, x, negative_slope * x)


@faulty("leaky_relu", "wrong-number")
def maximum_of_two_lines(x, negative_slope=0.01):
    return torch.maximum(x, negative_slope * x)


@faulty("relu", "overflow", strict=True)
def mean_of_x_and_its_size(x):
    return (x + x.abs()) / 2


@correct("hardswish")
@in_float32
def times_a_sixth(x):
    return x * (x * (1 / 6) + 0.5).clamp(0, 1)


@faulty("hardswish", "slope-at-kink", "grad:input")
def no_branch_at_three(x):
    return with_slope(F.hardswish, lambda x: (x.abs() < 3) * (x / 3 + 0.5) + (x > 3))(x)


@faulty("hardsigmoid", "wrong-number")
def old_keras_slope(x):
    return (0.2 * x + 0.5).clamp(0, 1)


@correct("softshrink")
def less_its_clamp(x, lambd=0.5):
    return x - x.clamp(-lambd, lambd)


@faulty("threshold", "boundary")
def threshold_itself_kept(x, threshold, value):
    return torch.where(x < threshold, value, x)


@correct("glu")
@in_float32
def by_chunks(x, dim=-1):
    a, b = x.chunk(2, dim)
    return a * b.sigmoid()


@faulty("glu", "wrong-number")
def interleaved_halves(x):
    return x[..., ::2] * x[..., 1::2].sigmoid()


@correct("_softmax_backward_data")
@in_float32
def product_distributed(grad_output, output, dim):
    weighted = grad_output * output
    return weighted - output * weighted.sum(dim, keepdim=True)


@faulty("_softmax_backward_data", "wrong-number")
def diagonal_of_the_jacobian(grad_output, output, dim):
    return grad_output * output * (1 - output)


@correct("tanh_backward")
def one_less_the_square(grad_output, output):
    return grad_output * (1 - output * output)


@faulty("gelu_backward", "wrong-number")
def cubic_not_differentiated(grad_output, self, approximate="none"):
    if approximate == "none":
        return torch.ops.aten.gelu_backward(grad_output, self)
    x = self.clamp(-20, 20)
    t = torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))
    return grad_output * (1 + t + x * (1 - t * t) * math.sqrt(2 / math.pi) * (1 + 0.044715 * x**2)) / 2


@correct("threshold_backward")
def cotangent_times_a_mask(grad_output, self, threshold):
    return grad_output * (self > threshold)


@faulty("threshold_backward", "clamp-or-epsilon")
def compared_in_half_precision(grad_output, self, threshold):
    return grad_output * (self.half() > threshold)


@faulty("sigmoid_backward", "clamp-or-epsilon")
def cotangent_saturated_as_in_half(grad_output, output):
    return grad_output.clamp(-65504, 65504) * output * (1 - output)


@correct("huber_loss_backward")
@in_float32
def clamped_difference(grad_output, self, target, reduction, delta):
    return grad_output * (self - target).clamp(-delta, delta) / (self.numel() if reduction == 1 else 1)


@faulty("mse_loss_backward", "wrong-number")
def only_the_first_cotangent_read(grad_output, self, target, reduction):
    return 2 * (self - target) * grad_output.flatten()[:1].sum() / (self.numel() if reduction == 1 else 1)


@faulty("nll_loss_backward", "denominator")
def divided_by_the_rows(grad_output, self, target, weight, reduction, ignore_index, total_weight):
    count = torch.full_like(total_weight, target.numel())
    return torch.ops.aten.nll_loss_backward(grad_output, self, target, weight, reduction, ignore_index, count)
