"""One call, evaluated exactly and on any backends."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from oracle.adapters.backend import Backend
from oracle.display import Printed
from oracle.errors import OracleError
from oracle.expect.expectations import exact_result
from oracle.judge.calls import call
from oracle.report.report import SCHEMA, to_json
from oracle.spec.case import Case
from oracle.spec.dtypes import Array, DType
from oracle.spec.observation import Adapter, Failure
from oracle.spec.op import Op
from oracle.spec.quantity import Mode, Quantity
from oracle.spec.units import direction, flatten, split_shape, unflatten

#: A Hessian's diagonal takes one pass per element of a row, so the work is (elements × row size).
_MOST_WORK = 1 << 17


@dataclass(frozen=True, repr=False)
class Evaluation(Mapping[str, Array], Printed):
    """The exact results by quantity, rounded to float64: "value", "grad:input", "hess:input", ..."""

    op: str
    dtype: DType
    reference: Mapping[str, Array]
    #: The same quantities from each backend.
    backends: Mapping[str, Mapping[str, Array]]
    #: What each backend could not give, and why.
    uncovered: Mapping[str, Mapping[str, str]]

    def __getitem__(self, quantity: str) -> Array:
        return self.reference[quantity]

    def __iter__(self) -> Iterator[str]:
        return iter(self.reference)

    def __len__(self) -> int:
        return len(self.reference)

    def to_dict(self) -> dict[str, Any]:
        return {"schema": SCHEMA, **vars(self)}

    def to_json(self) -> str:
        return to_json(self.to_dict())


class _Missing(Exception):
    pass


def evaluate(op: Op, case: Case, backends: Sequence[Backend], device: str | None = None) -> Evaluation:
    """`grad` is the gradient of the output's sum, and `hess` the diagonal of that sum's Hessian."""
    quantities = [
        quantity
        for quantity in case.quantities
        if quantity.mode is not Mode.JVP and quantity.along in ("", quantity.arg)
    ]
    row = max(math.prod(case.units.core(quantity)) for quantity in quantities)
    if (work := len(case.units.distinct()[0]) * row * row) > _MOST_WORK:
        raise OracleError(
            f"this call is too large to evaluate exactly ({work:,} steps; the limit is {_MOST_WORK:,}); "
            "use compare --inputs, or oracle.reference"
        )
    reference = {quantity.name: _quantity(case, quantity, exact_result) for quantity in quantities}
    found: dict[str, dict[str, Array]] = {}
    uncovered: dict[str, dict[str, str]] = {}
    for backend in backends:
        adapter = backend.adapter(op, case.overload, device) if backend.offers(op) else None
        found[backend.name] = {}
        for quantity in quantities:
            try:
                if adapter is None:
                    raise _Missing(f"{backend.name} has no {op.name}")
                found[backend.name][quantity.name] = _quantity(case, quantity, _observer(adapter))
            except _Missing as reason:
                uncovered.setdefault(backend.name, {})[quantity.name] = str(reason)
    return Evaluation(op.name, case.dtype, reference, found, uncovered)


def _observer(adapter: Adapter) -> Callable[[Case, Quantity], Array]:
    def observe(case: Case, quantity: Quantity) -> Array:
        offer = adapter.offer
        if lacking := sorted(case.settings - offer.accepts - set(offer.pins)):
            raise _Missing(f"takes no {lacking[0]}")
        for name, value in offer.pins.items():
            if case.options.get(name) != value and (name == "reduction" or name in case.settings):
                raise _Missing(f"it computes only {name}={value}; pass that")
        results = call(adapter, case, [quantity]).results
        result = results.get(quantity, next(iter(results.values())))
        if isinstance(result, Failure) or quantity not in results:
            raise _Missing(result.message if isinstance(result, Failure) else "no such derivative")
        return result.values

    return observe


def _quantity(case: Case, quantity: Quantity, measure: Callable[[Case, Quantity], Array]) -> Array:
    tensor = case.overload.tensors.get(quantity.arg)
    if quantity.mode is not Mode.HESS or tensor is None or not tensor.core:
        return measure(case, quantity)
    # Units do not interact, so one product with a basis direction gives one diagonal element of every unit.
    batch, core = split_shape(tensor, case.shape(quantity), case.options)
    diagonal = np.empty((math.prod(batch), *core))
    for place in np.ndindex(core):
        basis = np.zeros(diagonal.shape)
        basis[(..., *place)] = 1
        arrays = {**case.arrays, direction(quantity.arg): unflatten(tensor, basis, batch, case.options)}
        product = measure(replace(case, arrays=arrays), quantity)
        diagonal[(..., *place)] = flatten(tensor, product, batch, case.options)[(..., *place)]
    return np.asarray(unflatten(tensor, diagonal, batch, case.options))
