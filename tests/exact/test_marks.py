"""Undefined points have no exact value, and poles keep their meaning."""

import numpy as np
import pytest

from oracle.exact import exp, fsum, log, sqrt
from oracle.exact.arithmetic import Balls
from oracle.exact.evaluate import ExactPoints, settle
from oracle.exact.number import select
from oracle.spec.arguments import case_from
from oracle.spec.dtypes import DType
from oracle.spec.op import Op, Overload, Tensor
from oracle.spec.quantity import VALUE, Mode, Quantity

GRAD = Quantity(Mode.GRAD, "p")


def results_of(definition, p, q):
    core = "C" if np.ndim(p) else ""
    op = Op("test", (Overload((Tensor("p", core=core), Tensor("q", core=core)), definition),))
    units = case_from(op, {"p": p, "q": q}, DType.FLOAT32).units
    return settle(ExactPoints.of(units, Balls()), [VALUE, GRAD], DType.FLOAT32)


@pytest.mark.parametrize(
    ("definition", "p", "q"),
    [
        (lambda p, q: p / q, 0, 0),
        (lambda p, q: log(p) - log(q), 0, 0),
        (lambda p, q: exp(2 * log(p) + 1 / q), 0, 0),
        (lambda p, q: log(p) / log(q), 0, 0),
        (lambda p, q: fsum(log(p) * q), [0, 0], [1, -1]),
        (lambda p, q: 1 if p / q > 1 else 2, 0, 0),
    ],
)
def test_an_indeterminate_form_is_open(definition, p, q):
    results = results_of(definition, p, q)
    assert results.open.all()
    assert np.isnan(results.floats(VALUE)).all()


@pytest.mark.parametrize(
    ("definition", "p", "q", "value"),
    [
        (lambda p, q: p * log(q), 0, 0, 0),
        (lambda p, q: p * (log(p) - log(q)), 0, 0, 0),
        (lambda p, q: exp(p) * (p - q), -np.inf, -np.inf, 0),
        (lambda p, q: log(p) + log(q), 0, 0, -np.inf),
        (lambda p, q: log(p / q), 1, 0, np.inf),
        (lambda p, q: exp(log(p)), 0, 0, 0),
    ],
)
def test_poles_and_masks_keep_their_meaning(definition, p, q, value):
    assert results_of(definition, p, q).floats(VALUE).item() == value


@pytest.mark.parametrize("undefined", [lambda p, q: (p + 1) / q, lambda p, q: log(p), lambda p, q: sqrt(p)])
def test_a_branch_that_is_not_selected_may_be_undefined(undefined):
    results = results_of(lambda p, q: select(np.asarray(p.value > 0), undefined(p, q), 3 * p), -1, 0)
    assert (results.floats(VALUE).item(), results.floats(GRAD).item()) == (-3, 3)
