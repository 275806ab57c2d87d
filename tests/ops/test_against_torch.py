"""Each definition against torch in float64, on the samples that torch's own OpInfo and ModuleInfo hold."""

import contextlib
import inspect
import warnings
from functools import cache

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pad_sequence

from oracle.adapters.registry import find_backend
from oracle.adapters.torch.bindings import BINDINGS
from oracle.cases.options import combinations
from oracle.cases.plan import Plan
from oracle.cases.scope import Scope
from oracle.errors import OracleError
from oracle.ops import OPS
from oracle.run.job import scope_of
from oracle.spec.arguments import case_from
from oracle.spec.dtypes import DType
from tests.ops.agreement import assert_agrees

TORCH, JAX = find_backend("torch"), find_backend("jax")
FORWARD = [op for op in OPS.values() if TORCH.offers(op) and not op.overloads[0].backward and op.name not in BINDINGS]
OTHERS = [op for op in OPS.values() if op not in FORWARD and (TORCH.offers(op) or JAX.offers(op))]
MOST_ELEMENTS, MOST_SAMPLES = 700, 24
NOT_MATHEMATICS = ("inplace", "dtype", "options", "distance_function")


@cache
def databases():
    # Importing them seeds torch's generator.
    with torch.random.fork_rng(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        from torch.testing._internal.common_methods_invocations import op_db
        from torch.testing._internal.common_modules import module_db
    return op_db, module_db


def names(op):
    return {name.replace("_", "") for name in (op.name, *op.aliases)}


def opinfo_samples(op):
    function = TORCH.adapter(op, op.overloads[0], "cpu").callee.function
    order = [each.name for each in op.overloads[0].parameters]
    if inspect.isfunction(function):
        order = list(inspect.signature(function).parameters)
    for info in databases()[0]:
        if info.name.removeprefix("nn.functional.").replace("_", "") in names(op):
            for sample in info.sample_inputs("cpu", torch.float64):
                yield {**dict(zip(order, (sample.input, *sample.args), strict=False)), **sample.kwargs}


def moduleinfo_samples(op):
    wanted = names(op) | {f"{name}loss" for name in names(op)}
    for info in databases()[1]:
        # That module makes its own weights, so its samples hold none.
        if info.module_cls.__name__.lower() in wanted - {"linearcrossentropyloss"}:
            for sample in info.module_inputs_func(info, "cpu", torch.float64, False, False):
                made = sample.constructor_input
                options = inspect.signature(info.module_cls).bind(*made.args, **made.kwargs).arguments
                yield {**dict(zip(op.overloads[0].required, sample.forward_input.args, strict=False)), **options}


def short_sequences(sample):
    """The first frames and labels of the first sequences, with concatenated targets set out as padded rows."""
    log_probs, targets = sample["log_probs"], sample["targets"]
    frames, labels = (torch.as_tensor(sample[name]) for name in ("input_lengths", "target_lengths"))
    if targets.ndim == 1:
        targets = pad_sequence(targets.split(labels.tolist()), batch_first=True)
    lengths = {"input_lengths": 8 - frames[:3] % 2, "target_lengths": labels[:3].clamp(max=3)}
    return {**sample, "log_probs": log_probs[:8, :3], "targets": targets[:3, :3], **lengths}


def into_domain(tensor, values):
    """torch's samples put any number where its documents ask for a sign, a weight or a probability."""
    domain = tensor.domain
    if not tensor.real or domain.contains(values.detach().numpy()).all():
        return values
    if domain.discrete:
        return torch.where(values > 0, max(domain.hard), min(domain.hard))
    return -values.abs() if domain.high <= 0 else values.abs() if domain.high == np.inf else values.sigmoid()


def adapted(op, sample):
    """The same call as far as the spec can say it: no broadcasting of data, and documented domains."""
    sample = {name: x for name, x in sample.items() if x is not None and name not in NOT_MATHEMATICS}
    overload = op.overloads[bool(sample.get("log_target"))]
    if sample.get("dim") == ():
        sample["dim"] = 0
    if op.name == "ctc_loss":
        return short_sequences(sample)
    if op.name == "linear_cross_entropy" and (outputs := sample["linear_weight"].ndim - 2):
        # The first of several outputs.
        sample["linear_weight"] = sample["linear_weight"][(slice(None), *(0,) * outputs)]
        sample |= {name: sample[name][(..., *(0,) * outputs)] for name in {"target", "linear_bias"} & set(sample)}
    alike = [
        name
        for name in overload.required
        if overload.tensors[name].core == overload.main.core and overload.tensors[name].real and name != "var"
    ]
    sample |= dict(zip(alike, torch.broadcast_tensors(*(torch.as_tensor(sample[x]) for x in alike)), strict=True))
    if overload.main.core and not sample[overload.main.name].ndim:
        # torch takes one number as a row of one.
        sample |= {name: sample[name].reshape((1,) * (overload.ranks.start + 1)) for name in alike}
    return {
        name: into_domain(overload.tensors[name], x) if name in overload.tensors else x for name, x in sample.items()
    }


@pytest.mark.parametrize("op", FORWARD, ids=lambda op: op.name)
def test_definition_matches_torch_on_torchs_samples(op):
    samples, cases = [*opinfo_samples(op), *moduleinfo_samples(op)], []
    for sample in samples:
        # What is left outside the spec: an empty row, one weight for all classes.
        with contextlib.suppress(OracleError):
            cases.append(case_from(op, adapted(op, sample), DType.FLOAT64))
    cases = [case for case in cases if sum(array.size for array in case.tensors.values()) <= MOST_ELEMENTS]
    assert len(cases) >= max(3, 0.7 * len(samples))
    for index in np.random.default_rng(0).permutation(len(cases))[:MOST_SAMPLES]:
        assert_agrees(TORCH, op, cases[index])


@pytest.mark.parametrize("op", OTHERS, ids=lambda op: op.name)
def test_definition_matches_aten_or_optax_where_torch_has_no_samples(op):
    backend = TORCH if TORCH.offers(op) else JAX
    for overload in op.overloads:
        plan = Plan(scope_of(overload, backend.adapter(op, overload, "cpu"), DType.FLOAT64, {}))
        cases = [plan.plain(), *combinations(plan)]
        for case in cases[:: 1 + len(cases) // 3]:
            assert_agrees(backend, op, case)


@pytest.mark.parametrize("op", [op for op in FORWARD if op.overloads[0].options], ids=lambda op: op.name)
def test_torch_takes_every_value_of_an_option_that_is_tried(op):
    overload = op.overloads[0]
    plan = Plan(Scope(overload, DType.FLOAT64, free=tuple(set(overload.optional) - set(overload.selectors))))
    for name, option in overload.options.items():
        for sampler in (plan.sampler("further", {name: value}) for value in option.further[:1] + option.further[-1:]):
            if plan.valid(sampler):
                assert_agrees(TORCH, op, plan.shaped(sampler, overload.batch(2)))
