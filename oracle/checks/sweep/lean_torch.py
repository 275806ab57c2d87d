"""Eager torch without the copies and comparisons that `TorchAdapter` spends on each call, which outweigh the call.

That an implementation leaves its arguments alone is checked when the sweep's points are replayed.
"""

import contextlib
from collections.abc import Sequence

import torch

from oracle.adapters.torch_eager import TorchAdapter
from oracle.spec.case import Case
from oracle.spec.observation import Observation, Reading
from oracle.spec.quantity import Quantity
from oracle.spec.units import COTANGENT


class LeanTorchAdapter(TorchAdapter):
    #: Take the value from the gradient's forward pass. A user's function may do otherwise when none is recorded.
    one_pass = False

    def observe(self, case: Case, quantities: Sequence[Quantity]) -> Observation:
        """`quantities` are the value and then gradients."""
        with contextlib.suppress(Exception, SystemExit), torch.inference_mode(False), torch.enable_grad():
            return Observation(
                dict(zip(quantities, self._readings(case, [each.arg for each in quantities[1:]]), strict=True))
            )
        # The full adapter says what went wrong.
        return super().observe(case, quantities)

    def _readings(self, case: Case, names: Sequence[str]) -> list[Reading]:
        def forward(tracked: Sequence[str]) -> tuple[torch.Tensor, list[torch.Tensor]]:
            tensors = {name: self.tensor(case, name).requires_grad_(name in tracked) for name in case.tensors}
            return self.function(case)(*tensors.values()), [tensors[name] for name in tracked]

        if not names:
            return [_read(forward(())[0])]
        # Copied, as the second call may write to the same buffer.
        value = None if self.one_pass else forward(())[0].clone()
        output, inputs = forward(names)
        grads = torch.autograd.grad(output, inputs, self.tensor(case, COTANGENT).to(output.dtype))
        return [_read(each) for each in (output if value is None else value, *grads)]


def _read(result: torch.Tensor) -> Reading:
    """In float32 if that holds it exactly."""
    wide = torch.float32 if result.is_floating_point() and result.element_size() <= 4 else torch.float64
    return Reading(result.detach().to("cpu", wide).numpy(), str(result.dtype).removeprefix("torch."))
