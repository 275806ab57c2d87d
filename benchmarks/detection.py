"""The fault zoo under OpInfo's samples and gradcheck, and under the oracle: python benchmarks/detection.py

The peer holds each torch specimen against torch's own function on OpInfo's samples, with `assert_close` at its
default tolerances, and runs `gradcheck` and `gradgradcheck` in float64, in fast mode as torch's own tests do. It
leaves out samples with options that the specimen does not take, and derivatives that it does not offer. Specimens that
are left no sample are not counted.
"""

import contextlib
import importlib
import inspect
import sys
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from measuring import header, row
from torch.autograd import gradcheck, gradgradcheck
from torch.autograd.gradcheck import GradcheckError
from torch.testing._internal.common_methods_invocations import op_db

import oracle
from oracle.spec.arguments import case_from
from oracle.spec.dtypes import DType

sys.path.insert(0, str(Path(__file__).parents[1]))
zoo = importlib.import_module("tests.zoo.test_zoo")


def samples(specimen: Any, dtype: torch.dtype) -> Iterator[tuple[Callable[..., Any], Callable[..., Any], Any]]:
    """The specimen and torch's function, each as a function of the sample's first tensor; and that tensor."""
    op = oracle.show(specimen.op)
    parameters = inspect.signature(specimen.function).parameters
    names = [each.name for each in op.overloads[0].parameters]
    for info in op_db:
        if info.name.removeprefix("nn.functional.") not in (op.name, *op.aliases):
            continue
        for sample in info.sample_inputs("cpu", dtype) if dtype in info.supported_dtypes("cpu") else ():
            given = dict(zip(names, (sample.input, *sample.args), strict=False)) | sample.kwargs
            try:
                case = case_from(op, given, DType.FLOAT64)
            except oracle.OracleError:
                continue
            if case.overload is not op.overloads[0] or case.settings - {"reduction"} - set(parameters):
                continue
            tensors = [torch.as_tensor(given[name]) for name in case.overload.required[1:]]
            options = {name: value for name, value in given.items() if name in parameters and name in op.optional}
            unreduced = "reduction" in op.optional and "reduction" not in parameters

            def ours(input: Any, tensors: Any = tensors, options: Any = options) -> Any:
                return specimen.function(input, *tensors, **options)

            def theirs(input: Any, info: Any = info, sample: Any = sample, unreduced: bool = unreduced) -> Any:
                reduction = {"reduction": "none" if ours(input).ndim else "mean"} if unreduced else {}
                return info.op(input, *sample.args, **sample.kwargs | reduction)

            yield ours, theirs, sample.input


def peer_fails(specimen: Any) -> bool | None:
    tried = False
    for dtype in dict.fromkeys([getattr(torch, specimen.dtype), torch.float64]):
        for ours, theirs, input in samples(specimen, dtype):
            tried = True
            try:
                torch.testing.assert_close(ours(input.clone()), theirs(input.clone()), equal_nan=True)
                # A mismatch is explained with the whole Jacobian, which takes minutes for CTC's samples.
                if dtype is torch.float64 and 0 < input.numel() < 4096:
                    for check in (gradcheck, gradgradcheck):
                        if passes(check, theirs, input) and passes(check, ours, input) is False:
                            return True
            except Exception:
                return True
    return False if tried else None


def passes(check: Callable[..., bool], function: Callable[..., Any], input: Any) -> bool | None:
    """None if the derivative is not offered."""
    with contextlib.suppress(RuntimeError):
        input = input.detach().clone().requires_grad_()
        if (
            check is gradgradcheck
            and not torch.autograd.grad(function(input).sum(), input, create_graph=True)[0].grad_fn
        ):
            return None
        try:
            return check(function, input, fast_mode=True)
        except GradcheckError:
            return False
    return None


def in_torch(specimen: Any) -> bool:
    function = specimen.function
    return inspect.isfunction(function) and not {"jax", "jnp", "np", "optax"} & set(function.__code__.co_names)


def main() -> None:
    warnings.simplefilter("ignore")
    header("implementations", "number", "flagged by OpInfo and gradcheck", "flagged by the oracle")
    for kind, specimens in (("faulty", zoo.FAULTY), ("correct", zoo.CORRECT)):
        verdicts = [(each, fails) for each in filter(in_torch, specimens) if (fails := peer_fails(each)) is not None]
        flagged = sum(zoo.compare(each, 0, each.dtype).exit_code == 1 for each, _ in verdicts)
        row(kind, len(verdicts), sum(fails for _, fails in verdicts), flagged)


if __name__ == "__main__":
    main()
