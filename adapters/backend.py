"""A named source of implementations."""

import importlib.util
import pkgutil
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass

from oracle.adapters.adapter import FrameworkAdapter
from oracle.adapters.binding import Binding
from oracle.adapters.framework import Framework
from oracle.errors import OracleError
from oracle.spec.observation import Adapter, Offer
from oracle.spec.op import Op, Overload


class Backend(ABC):
    """A library, or a user's function, that implements some of the ops."""

    name: str
    #: The module that it cannot run without, and the command that installs it.
    requires: tuple[str, str] | None = None

    @abstractmethod
    def offers(self, op: Op) -> bool:
        """Whether it implements the `op`. This must not import its framework."""

    @abstractmethod
    def adapter(self, op: Op, overload: Overload, device: str | None) -> Adapter | None:
        """The adapter for one `overload` of the `op`, or None if it lacks that overload.

        `device` is "cpu" or "cuda", or None if the user named none.
        """

    def check_installed(self) -> None:
        """Raise `OracleError` with the install command if the module that it `requires` is missing."""
        if self.requires and importlib.util.find_spec(self.requires[0]) is None:
            raise OracleError(f"the {self.name} backend needs {self.requires[0]}; install it: {self.requires[1]}")


def framework_at(path: str, device: str | None) -> Framework:
    """An instance on the `device` of the class at `path`, a "module:Class" in this package."""
    framework: Framework = pkgutil.resolve_name(f"oracle.adapters.{path}")(device)
    return framework


@dataclass(frozen=True)
class BoundBackend(Backend):
    """A library whose functions are listed in a table, by an op's name or by "name:label" for one of its overloads."""

    name: str
    #: The "module:Class" of its framework.
    framework: str
    imports: str
    bindings: Mapping[str, Binding]
    requires: tuple[str, str] | None = None

    def offers(self, op: Op) -> bool:
        return any(self._binding(op, overload) for overload in op.overloads)

    def _binding(self, op: Op, overload: Overload) -> Binding | None:
        return self.bindings.get(f"{op.name}:{overload.label}") or self.bindings.get(op.name)

    def adapter(self, op: Op, overload: Overload, device: str | None) -> Adapter | None:
        if (binding := self._binding(op, overload)) is None:
            return None
        callee = binding.callee(overload, self.imports)
        return FrameworkAdapter(framework_at(self.framework, device), callee, Offer(callee.accepts, pins=binding.pins))
