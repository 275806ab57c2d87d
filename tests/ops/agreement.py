"""Hold a definition against a backend's float64 result."""

from dataclasses import replace

import numpy as np

from oracle.expect.expectations import Expectations, arrange
from oracle.judge.calls import call
from oracle.spec.observation import Reading
from oracle.spec.quantity import VALUE, Mode, Quantity


def assert_agrees(backend, op, case):
    case, quantities = replace(case, modes=(Mode.VALUE, Mode.GRAD)), [VALUE]
    if case.overload.order:
        quantities.append(Quantity(Mode.GRAD, case.overload.main.name))
    results = call(backend.adapter(op, case.overload, "cpu"), case, quantities).results
    assert isinstance(results[VALUE], Reading), results[VALUE]
    expectations = Expectations(case)
    for quantity in (each for each in quantities if isinstance(results[each], Reading)):
        expected, observed = expectations[quantity], arrange(case, quantity, results[quantity].values)
        settled = expected.open_radius == 0
        if op.name == "ctc_loss" and quantity != VALUE:
            # torch's gradient is that by the logits of a log_softmax before the loss.
            observed = observed + np.exp(case.units.arrays["log_probs"]) * expected.exact.sum(axis=-1, keepdims=True)
        # Loose enough for the float32 constants inside a few of torch's float64 kernels.
        np.testing.assert_allclose(
            observed[settled], expected.exact[settled], rtol=1e-7, atol=1e-8, err_msg=str(quantity)
        )
