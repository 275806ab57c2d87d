"""The fault zoo's register: implementations that are known to be faulty, and known to be correct."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Specimen:
    op: str
    function: Callable
    #: For a faulty one, the causes that its failing findings must name, and a quantity that must fail.
    signs: tuple[str, ...] = ()
    quantity: str = "value"
    dtype: str = "float32"
    strict: bool = False

    def __str__(self):
        return f"{self.op}-{self.function.__name__}-{self.dtype}"


FAULTY: list[Specimen] = []
CORRECT: list[Specimen] = []


def faulty(op, signs, quantity="value", **settings):
    def register(function):
        FAULTY.append(Specimen(op, function, tuple(signs.split()), quantity, **settings))
        return function

    return register


def correct(op, **settings):
    def register(function):
        CORRECT.append(Specimen(op, function, **settings))
        return function

    return register


def reduce(losses, reduction):
    return losses if reduction == "none" else losses.mean() if reduction == "mean" else losses.sum()


def widened(x):
    """Half precision is computed in float32, as kernels do."""
    return x.float() if x.element_size() < 4 else x


def in_float32(function):
    """The function as a kernel runs it: half precision is widened on loading, and rounded once on storing."""

    @functools.wraps(function)
    def kernel(*args, **kwargs):
        def load(x):
            return widened(x) if torch.is_tensor(x) and x.is_floating_point() else x

        return function(*map(load, args), **{name: load(x) for name, x in kwargs.items()}).to(args[0].dtype)

    return kernel


def with_slope(value, slope):
    """A pointwise function with a backward pass written by hand, as a fused kernel has."""

    class Fused(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, *others):
            ctx.x, ctx.others = x, others
            return value(x, *others)

        @staticmethod
        @torch.autograd.function.once_differentiable
        def backward(ctx, grad):
            return grad * slope(ctx.x, *ctx.others), *[None] * len(ctx.others)

    return Fused.apply
