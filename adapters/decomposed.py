"""A backend that runs a library's decompositions, which may cover an op's forward pass and not its backward pass."""

from oracle.adapters.backend import Backend
from oracle.cases.plan import Plan
from oracle.cases.scope import Scope
from oracle.spec import guard
from oracle.spec.dtypes import DType
from oracle.spec.observation import Adapter, Failure, Why
from oracle.spec.op import Op, Overload
from oracle.spec.quantity import VALUE, Mode, Quantity


class Decomposed(Backend):
    """Where the backward pass has no decomposition, only values are checked: the gradient is not missing, but fused."""

    def __init__(self, inner: Backend) -> None:
        self._inner, self.name, self.requires = inner, inner.name, inner.requires

    def offers(self, op: Op) -> bool:
        return self._inner.offers(op)

    def adapter(self, op: Op, overload: Overload, device: str | None) -> Adapter | None:
        adapter = self._inner.adapter(op, overload, device)
        if adapter is not None:
            case = Plan(Scope(overload, DType.FLOAT32, pins=adapter.offer.pins)).plain()
            if (gradient := Quantity(Mode.GRAD, overload.main.name)) in case.quantities and not overload.backward:
                result = guard.observe(adapter, case, [VALUE, gradient]).results.get(gradient)
                adapter.differentiates = not (isinstance(result, Failure) and result.why is Why.REFUSED)
        return adapter
