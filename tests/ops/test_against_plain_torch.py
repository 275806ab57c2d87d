"""The definitions of the ops that torch lacks, against the same formulas as they are usually written in torch."""

import numpy as np
import pytest
import torch

import oracle
from oracle.adapters.user import Implementation
from oracle.cases.plan import Plan
from oracle.ops import find
from oracle.run.job import scope_of
from oracle.spec.dtypes import DType
from tests.ops.agreement import assert_agrees
from tests.ops.sound import SOUND


@pytest.mark.parametrize("name", SOUND)
def test_definition_matches_plain_torch_under_its_options(name):
    op, backend = find(name), Implementation(SOUND[name], framework="torch")
    adapter = backend.adapter(op, op.overloads[0], "cpu")
    plan = Plan(scope_of(op.overloads[0], adapter, DType.FLOAT64, {}))
    everything = (plan.sampler(turn, plan.on(plan.toggles, turn)) for turn in range(2))
    for case in (plan.plain(), *(plan.shaped(sampler, plan.overload.batch(4)) for sampler in everything)):
        assert_agrees(backend, op, case)


@pytest.mark.parametrize(
    ("op", "shapes", "options"),
    [
        ("logsumexp", {"input": (2, 3, 4)}, {"dim": (0, 2)}),
        ("logsumexp", {"input": (2, 3, 1, 2)}, {"dim": [3, 0, 1], "keepdim": True}),
        ("mse_loss", {"input": (3, 3), "target": (3,)}, {}),
        ("huber_loss", {"input": (3, 2), "target": (3, 1)}, {"reduction": "none"}),
        ("gaussian_nll_loss", {"input": (3, 3), "target": (3, 3), "var": (3,)}, {}),
    ],
)
@pytest.mark.filterwarnings("ignore:Using a target size")
def test_several_axes_and_broadcast_tensors_mean_what_they_do_in_torch(op, shapes, options):
    rng = np.random.default_rng(0)
    arrays = {name: rng.uniform(0.5, 3, shape) for name, shape in shapes.items()}
    tensors = {name: torch.tensor(array, requires_grad=True) for name, array in arrays.items()}
    value = getattr(torch if op == "logsumexp" else torch.nn.functional, op)(**tensors, **options)
    value.sum().backward()
    exact = oracle.eval(op, dtype="float64", backend="torch", **arrays, **options).reference
    np.testing.assert_allclose(exact["value"], value.detach(), rtol=1e-12)
    for name, tensor in tensors.items():
        np.testing.assert_allclose(exact[f"grad:{name}"], tensor.grad, rtol=1e-12)
    assert oracle.compare(op, backend="torch", inputs=arrays, set=options).passed


def test_an_axis_that_is_named_twice_is_refused():
    with pytest.raises(oracle.OracleError, match="each once"):
        oracle.eval("logsumexp", input=[[0, 1]], dim=(1, -1))
