"""Each catalogue op's torch function, taken as a definition, means what the catalogue says."""

import numpy as np
import pytest

from oracle.adapters.registry import find_backend
from oracle.cases.plan import Plan
from oracle.cases.scope import Scope
from oracle.definitions.definition import Definition
from oracle.expect.expectations import exact_result
from oracle.ops import OPS
from oracle.spec.arguments import case_from
from oracle.spec.dtypes import DType
from oracle.spec.quantity import VALUE, Mode, Quantity

TORCH = find_backend("torch")
FORWARD = [op for op in OPS.values() if TORCH.offers(op) and not op.overloads[0].backward]
#: ATen adds 1e-12 to each squared length.
ERRORS = {"cosine_embedding_loss": 1e-11}


def calls(overload, accepted):
    """One with every option on, and one at the landmarks."""
    plan = Plan(
        Scope(overload, DType.FLOAT64, free=tuple(sorted(accepted & set(overload.optional) - set(overload.selectors))))
    )
    sampler = plan.sampler("options", {**plan.on(plan.toggles, 0), **plan.default_reduction()})
    yield plan.shaped(sampler if plan.valid(sampler) else plan.sampler("plain"), overload.batch(2))
    marks = plan.landmark_cases()
    marks = marks.take(np.flatnonzero(~marks.non_finite)[:5])
    yield plan.case(marks, overload.batch(len(marks)))


@pytest.mark.parametrize("op", FORWARD, ids=lambda op: op.name)
def test_torchs_function_has_the_catalogues_exact_value_and_gradient(op):
    for overload in op.overloads:
        adapter = TORCH.adapter(op, overload, "cpu")
        for case in calls(overload, adapter.offer.accepts) if adapter else ():
            arguments = {**case.tensors, "cotangent": case.cotangent}
            function_op, arguments = Definition(adapter.callee.bound(case)[1]).of_call(arguments)
            recorded = case_from(function_op, arguments, DType.FLOAT64)
            for quantity in (VALUE, Quantity(Mode.GRAD, overload.main.name)):
                ours, theirs = exact_result(case, quantity), exact_result(recorded, quantity)
                # The catalogue leaves the angle of a zero vector open.
                theirs = np.where(np.isnan(ours), np.nan, theirs)
                relative, absolute = ERRORS.get(op.name, 1e-14), ERRORS.get(op.name, 1e-40)
                np.testing.assert_allclose(theirs, ours, relative, absolute, err_msg=f"{quantity} {case.tensors}")
