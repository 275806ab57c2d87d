"""Implementations for the plots and the views to show."""

import torch

HOSTILE = '</script><img src="https://example.invalid/x" onerror="window.ran=1"><script>window.ran=1</script> $x^$'


def abs_form(input, target):
    return input.clamp(min=0) - input * target + torch.log1p(torch.exp(-input.abs()))


def raises_above_three(input):
    if (input > 3).any():
        raise ValueError(HOSTILE)
    return torch.nn.functional.silu(input)
