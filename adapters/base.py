"""What every framework's adapter shares."""

import inspect
import re
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

from oracle.adapters.callee import Callee
from oracle.spec import guard
from oracle.spec.case import Case, Variant
from oracle.spec.literals import compact, source
from oracle.spec.observation import Adapter, Failure, Offer, Reading
from oracle.spec.quantity import VALUE, Quantity
from oracle.spec.units import COTANGENT, direction


class FrameworkAdapter(Adapter):
    """Runs a `Callee` on one framework's arrays and autodiff."""

    variants: ClassVar[frozenset[Variant]]

    def __init__(
        self, callee: Callee, offer: Offer, device: str, variants: Mapping[Variant, Callee] | None = None
    ) -> None:
        """`variants` holds the callees of the variants that have one of their own."""
        self.callee, self.offer, self.device, self.variant_callees = callee, offer, device, variants or {}
        self.runs_on = device

    @classmethod
    def default_device(cls) -> str:
        return "cpu"

    def sample(self, case: Case) -> Reading | Failure:
        """The value, by a call that only a function of this framework can answer."""
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return guard.observe(self, case, [VALUE], fatal=True).results[VALUE]

    def callee_for(self, case: Case) -> Callee:
        return self.variant_callees.get(case.variant, self.callee)

    def supports(self, case: Case) -> bool:
        callee = self.callee_for(case)
        if case.variant not in self.variants or (case.variant is Variant.MODULE and callee is self.callee):
            return False
        extra = {Variant.OUT: "out", Variant.INPLACE: "inplace"}.get(case.variant)
        return (extra is None or extra in callee.extras) and case.settings <= callee.accepts | set(self.offer.pins)


def attempt(compute: Callable[[], Reading | Failure]) -> Reading | Failure:
    try:
        return compute()
    # An implementation that calls sys.exit() must not end the run.
    except (Exception, SystemExit) as error:
        return Failure.of(error)


def variables(case: Case, quantity: Quantity) -> dict[str, str]:
    """The snippet's name for each array that the quantity uses."""
    names = {name: name for name in case.tensors}
    if not quantity.like_output:
        names[COTANGENT] = "cotangent"
    if quantity.direction:
        names[direction(quantity.direction)] = "direction"
    return names


def literal(case: Case, key: str) -> str:
    return source(compact(case.passed(key)))


def plain_source(function: Callable[..., Any]) -> str:
    """A helper's source without its annotations, whose names a snippet does not import."""
    text = inspect.getsource(function)
    text = re.sub(r"(def \w+)\((.*)\) -> .*:", lambda m: f"{m[1]}({re.sub(r': [^,=]+', '', m[2])}):", text)
    return text.strip()


def assemble(imports: Sequence[str], *blocks: str) -> str:
    """The set-up of a snippet: each import once, then the blocks."""
    text = "\n\n".join(block for block in blocks if block)
    lines = [*["import numpy as np"] * ("np." in text), *imports]
    return "\n".join([*(line for line in dict.fromkeys(lines) if line not in text.splitlines()), text, ""])
