"""Each definition against torch in float64, on the samples that torch's own OpInfo and ModuleInfo hold."""

import inspect
import warnings
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch

from oracle.adapters.registry import find_backend
from oracle.arguments import case_from
from oracle.cases.plan import Plan
from oracle.cases.scope import Scope
from oracle.dtypes import DType
from oracle.errors import OracleError
from oracle.expected import Expectations, arrange
from oracle.judge.calls import call
from oracle.observation import Reading
from oracle.ops import OPS
from oracle.probe import VALUE, Kind, Probe

TORCH, JAX = find_backend("torch"), find_backend("jax")
FORWARD = [op for op in OPS.values() if TORCH.offers(op) and not op.forms[0].backward]
OTHERS = [op for op in OPS.values() if op not in FORWARD and (TORCH.offers(op) or JAX.offers(op))]
MOST_ELEMENTS = 700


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
    function = TORCH.adapter(op, op.forms[0], "cpu").callee.function
    order = [each.name for each in op.forms[0].parameters]
    if inspect.isfunction(function):
        order = list(inspect.signature(function).parameters)
    for info in databases()[0]:
        if info.name.removeprefix("nn.functional.").replace("_", "") in names(op):
            for sample in info.sample_inputs("cpu", torch.float64):
                yield {**dict(zip(order, (sample.input, *sample.args), strict=False)), **sample.kwargs}


def moduleinfo_samples(op):
    wanted = names(op) | {f"{name}loss" for name in names(op)}
    for info in databases()[1]:
        if info.module_cls.__name__.lower() in wanted:
            for sample in info.module_inputs_func(info, "cpu", torch.float64, False, False):
                made = sample.constructor_input
                options = inspect.signature(info.module_cls).bind(*made.args, **made.kwargs).arguments
                yield {**dict(zip(op.forms[0].required, sample.forward_input.args, strict=False)), **options}


def assert_agrees(backend, op, case):
    case, probes = replace(case, kinds=(Kind.VALUE, Kind.GRAD)), [VALUE]
    # torch's gradient of ctc_loss is not that of its value.
    if case.form.order and op.name != "ctc_loss":
        probes.append(Probe(Kind.GRAD, case.form.main.name))
    results = call(backend.adapter(op, case.form, "cpu"), case, probes).results
    assert isinstance(results[VALUE], Reading), results[VALUE]
    expectations = Expectations(case)
    for probe in (each for each in probes if isinstance(results[each], Reading)):
        expected, observed = expectations[probe], arrange(case, probe, results[probe].values)
        settled = expected.reach == 0
        # Loose enough for the float32 constants inside a few of torch's float64 kernels.
        np.testing.assert_allclose(observed[settled], expected.exact[settled], rtol=1e-7, atol=1e-8, err_msg=str(probe))


@pytest.mark.parametrize("op", FORWARD, ids=lambda op: op.name)
def test_definition_matches_torch_on_torchs_samples(op):
    checked = 0
    for sample in (*opinfo_samples(op), *moduleinfo_samples(op)):
        arguments = {name: x for name, x in sample.items() if x is not None and name != "inplace"}
        try:
            case = case_from(op, arguments, DType.FLOAT64)
        except OracleError:
            # Outside the spec: a deprecated flag, or a label outside its documented domain.
            continue
        if sum(array.size for array in case.tensors.values()) <= MOST_ELEMENTS:
            assert_agrees(TORCH, op, case)
            checked += 1
    assert checked


@pytest.mark.parametrize("op", OTHERS, ids=lambda op: op.name)
def test_definition_matches_aten_or_optax_where_torch_has_no_samples(op):
    backend = TORCH if TORCH.offers(op) else JAX
    for form in op.forms:
        free = tuple(name for name in form.optional if name not in form.selectors)
        plan = Plan(Scope(form, DType.FLOAT64, free=free))
        cases = [plan.plain(), *plan.combinations()]
        for case in cases[:: 1 + len(cases) // 3]:
            assert_agrees(backend, op, case)
