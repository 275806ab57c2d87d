"""Faulty kernels whose findings release 0.1.0 accepted in `baseline.json`. That release wrote each JSON file here."""

import numpy as np
import torch


def kinked(input, target):
    return input.clamp(min=0) - input * target + torch.log1p(torch.exp(-input.abs()))


def clamped(input):
    return np.clip(input, 0, 1e4).astype(input.dtype)


def miscounted(input, target):
    return (np.sum((input - target) ** 2) / (input.size + 1)).astype(input.dtype)


def naive(input):
    return np.log(1 + np.exp(input))
