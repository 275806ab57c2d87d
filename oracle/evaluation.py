"""One call, evaluated exactly and on any backends."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from oracle.adapters.backend import Backend
from oracle.case import Case
from oracle.display import Displayed
from oracle.dtypes import Array, DType
from oracle.errors import OracleError
from oracle.expected import exact_result
from oracle.judge.calls import call
from oracle.observation import Adapter, Failure
from oracle.probe import Kind, Probe
from oracle.report import SCHEMA, to_json
from oracle.spec import Op
from oracle.units import direction, flatten, split_shape, unflatten

#: A Hessian's diagonal takes one pass per element of a row, so the work is (elements × row size).
_MOST_WORK = 1 << 17


@dataclass(frozen=True)
class Evaluation(Mapping[str, Array], Displayed):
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

    def __str__(self) -> str:
        from oracle.render.console import as_text
        from oracle.render.evaluation import render

        return as_text(render(self))

    __repr__ = __str__


class _Missing(Exception):
    pass


def evaluate(op: Op, case: Case, backends: Sequence[Backend], device: str | None = None) -> Evaluation:
    """`grad` is the gradient of the output's sum, and `hess` the diagonal of that sum's Hessian."""
    probes = [probe for probe in case.probes if probe.kind is not Kind.JVP and probe.along in ("", probe.arg)]
    row = max(math.prod(case.units.core(probe)) for probe in probes)
    if (work := len(case.units.distinct()[0]) * row * row) > _MOST_WORK:
        raise OracleError(
            f"this call is too large to evaluate exactly ({work:,} steps; the limit is {_MOST_WORK:,}); "
            "use compare --inputs, or oracle.reference"
        )
    reference = {probe.quantity: _quantity(case, probe, exact_result) for probe in probes}
    found: dict[str, dict[str, Array]] = {}
    uncovered: dict[str, dict[str, str]] = {}
    for backend in backends:
        adapter = backend.adapter(op, case.form, device) if backend.offers(op) else None
        found[backend.name] = {}
        for probe in probes:
            try:
                if adapter is None:
                    raise _Missing(f"{backend.name} has no {op.name}")
                found[backend.name][probe.quantity] = _quantity(case, probe, _observer(adapter))
            except _Missing as reason:
                uncovered.setdefault(backend.name, {})[probe.quantity] = str(reason)
    return Evaluation(op.name, case.dtype, reference, found, uncovered)


def _observer(adapter: Adapter) -> Callable[[Case, Probe], Array]:
    def observe(case: Case, probe: Probe) -> Array:
        offer = adapter.offer
        if lacking := sorted(case.settings - offer.accepts - set(offer.pins)):
            raise _Missing(f"takes no {lacking[0]}")
        for name, value in offer.pins.items():
            if case.options.get(name) != value and (name == "reduction" or name in case.settings):
                raise _Missing(f"it computes only {name}={value}; pass that")
        results = call(adapter, case, [probe]).results
        result = results.get(probe, next(iter(results.values())))
        if isinstance(result, Failure) or probe not in results:
            raise _Missing(result.message if isinstance(result, Failure) else "no such derivative")
        return result.values

    return observe


def _quantity(case: Case, probe: Probe, measure: Callable[[Case, Probe], Array]) -> Array:
    tensor = case.form.tensors.get(probe.arg)
    if probe.kind is not Kind.HESS or tensor is None or not tensor.core:
        return measure(case, probe)
    # Units do not interact, so one product with a basis direction gives one diagonal element of every unit.
    batch, core = split_shape(tensor, case.shape(probe), case.options)
    diagonal = np.empty((math.prod(batch), *core))
    for place in np.ndindex(core):
        basis = np.zeros(diagonal.shape)
        basis[(..., *place)] = 1
        arrays = {**case.arrays, direction(probe.arg): unflatten(tensor, basis, batch, case.options)}
        product = measure(replace(case, arrays=arrays), probe)
        diagonal[(..., *place)] = flatten(tensor, product, batch, case.options)[(..., *place)]
    return np.asarray(unflatten(tensor, diagonal, batch, case.options))
