"""The things that are measured on a call: its value and its derivatives."""

from collections.abc import Collection
from dataclasses import dataclass
from enum import StrEnum

from oracle.spec import Form


class Kind(StrEnum):
    VALUE = "value"
    GRAD = "grad"
    JVP = "jvp"
    HESS = "hess"

    @property
    def order(self) -> int:
        return {Kind.VALUE: 0, Kind.HESS: 2}.get(self, 1)


@dataclass(frozen=True)
class Probe:
    """With L = sum(cotangent * output), and a direction v for each argument:

    grad is dL/d`arg`; jvp is the output's change along v[`arg`]; hess is d/d`arg` of (dL/d`along` . v[`along`]).
    """

    kind: Kind
    arg: str = ""
    along: str = ""

    @property
    def quantity(self) -> str:
        """The name in reports. A mixed second derivative counts towards `hess:<arg>`."""
        return f"{self.kind}:{self.arg}" if self.arg else str(self.kind)

    @property
    def like_output(self) -> bool:
        """Whether it has the output's shape, not an argument's."""
        return self.kind in (Kind.VALUE, Kind.JVP)

    @property
    def direction(self) -> str:
        """The argument whose direction it uses, if any."""
        return self.arg if self.kind is Kind.JVP else self.along


VALUE = Probe(Kind.VALUE)


def probes_of(form: Form, given: Collection[str], kinds: Collection[Kind] = tuple(Kind)) -> tuple[Probe, ...]:
    """Every probe of a call that passes the tensors in `given`."""
    names = [name for name in form.differentiable if name in given]
    every = [
        VALUE,
        *(Probe(kind, name) for kind in (Kind.GRAD, Kind.JVP) for name in names),
        *(Probe(Kind.HESS, name, along) for name in names for along in dict.fromkeys((name, names[0]))),
    ]
    return tuple(probe for probe in every if probe.kind in kinds and probe.kind.order <= form.order)
