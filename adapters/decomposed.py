"""A backend that runs a library's decompositions, which may cover an op's forward pass and not its backward pass."""

from oracle import guard
from oracle.adapters.backend import Backend
from oracle.cases.plan import Plan
from oracle.cases.scope import Scope
from oracle.dtypes import DType
from oracle.observation import Adapter, Failure, Why
from oracle.probe import VALUE, Kind, Probe
from oracle.spec import Form, Op


class Decomposed(Backend):
    """Where the backward pass has no decomposition, only values are checked: the gradient is not missing, but fused."""

    def __init__(self, inner: Backend) -> None:
        self._inner, self.name, self.requires = inner, inner.name, inner.requires

    def offers(self, op: Op) -> bool:
        return self._inner.offers(op)

    def adapter(self, op: Op, form: Form, device: str | None) -> Adapter | None:
        adapter = self._inner.adapter(op, form, device)
        if adapter is not None:
            case = Plan(Scope(form, DType.FLOAT32, pins=adapter.offer.pins)).plain()
            if (gradient := Probe(Kind.GRAD, form.main.name)) in case.probes and not form.backward:
                result = guard.observe(adapter, case, [VALUE, gradient]).results.get(gradient)
                adapter.differentiates = not (isinstance(result, Failure) and result.why is Why.REFUSED)
        return adapter
