"""A named source of implementations."""

import importlib
import importlib.util
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from oracle.adapters import torch_bindings
from oracle.adapters.base import FrameworkAdapter
from oracle.adapters.binding import Binding
from oracle.errors import OracleError
from oracle.spec.observation import Adapter, Offer
from oracle.spec.op import Op, Overload


class Backend(ABC):
    name: str
    #: The module that it cannot run without, and the command that installs it.
    requires: tuple[str, str] | None = None

    @abstractmethod
    def offers(self, op: Op) -> bool:
        """Without importing its framework."""

    @abstractmethod
    def adapter(self, op: Op, overload: Overload, device: str | None) -> Adapter | None:
        """None if it lacks the overload. `device` is "cpu" or "cuda", or None if the user named none."""

    def check_installed(self) -> None:
        if self.requires and importlib.util.find_spec(self.requires[0]) is None:
            raise OracleError(f"the {self.name} backend needs {self.requires[0]}; install it: {self.requires[1]}")


def adapter_class(path: str) -> type[FrameworkAdapter]:
    """From "module:Class" in this package. Frameworks are imported only here."""
    module, _, name = path.partition(":")
    found: Any = getattr(importlib.import_module(f"oracle.adapters.{module}"), name)
    assert issubclass(found, FrameworkAdapter)
    return found  # type: ignore[no-any-return]


@dataclass(frozen=True)
class TorchBackend(Backend):
    name: str
    runner: str
    requires = ("torch", "pip install torch")

    def offers(self, op: Op) -> bool:
        return torch_bindings.offers(op)

    def adapter(self, op: Op, overload: Overload, device: str | None) -> Adapter | None:
        if (callee := torch_bindings.callee(op, overload)) is None:
            return None
        variants = torch_bindings.variants(op, overload)
        return adapter_class(self.runner)(callee, Offer(callee.accepts), device or "cpu", variants)


@dataclass(frozen=True)
class BoundBackend(Backend):
    """A library whose functions are listed in a table, by an op's name or by "name:label" for one of its overloads."""

    name: str
    runner: str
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
        runner = adapter_class(self.runner)
        callee = binding.callee(overload, self.imports)
        return runner(callee, Offer(callee.accepts, pins=binding.pins), device or runner.default_device())
