"""The built-in backends, and those that other packages add through the `loss_oracle.backends` entry point."""

from functools import cache
from importlib.metadata import EntryPoint, entry_points

from oracle.adapters import pallas_bindings
from oracle.adapters.backend import Backend, BoundBackend
from oracle.adapters.decomposed import Decomposed
from oracle.adapters.jax import bindings as jax_bindings
from oracle.adapters.paddle.bindings import PaddleBackend
from oracle.adapters.torch.bindings import TorchBackend
from oracle.errors import OracleError, summary, unknown
from oracle.spec.observation import Adapter
from oracle.spec.op import Op, Overload

DEFAULT = ("torch", "jax")

BUILT_IN: dict[str, Backend] = {
    backend.name: backend
    for backend in (
        TorchBackend("torch", "torch.eager:Torch"),
        TorchBackend("torch-compile", "torch.compiled:CompiledTorch"),
        Decomposed(TorchBackend("torch-decomp", "torch.decomposed:DecomposedTorch")),
        BoundBackend("jax", "jax.jit:Jax", jax_bindings.IMPORTS, jax_bindings.BINDINGS),
        BoundBackend("jax-eager", "jax.jit:EagerJax", jax_bindings.IMPORTS, jax_bindings.BINDINGS),
        PaddleBackend("paddle", "paddle.eager:Paddle"),
        Decomposed(PaddleBackend("paddle-prim", "paddle.primitives:PrimitivePaddle")),
        BoundBackend("pallas", "jax.pallas:Pallas", pallas_bindings.IMPORTS, pallas_bindings.BINDINGS),
    )
}


class _Plugin(Backend):
    """Loaded at first use. One that is broken offers nothing, and is an error only for those who name it."""

    def __init__(self, point: EntryPoint) -> None:
        self.name, self._point = point.name.lower(), point

    def _loaded(self) -> Backend:
        try:
            loaded = self._point.load()
        except Exception as error:
            message = f"the {self.name} backend does not load: {summary(error)}; mend or uninstall it"
            raise OracleError(message) from error
        if not isinstance(loaded, Backend):
            raise OracleError(f"the entry point {self.name} is not a Backend; point it at an oracle.Functions(...)")
        return loaded

    def check_installed(self) -> None:
        self._loaded().check_installed()

    def offers(self, op: Op) -> bool:
        try:
            return self._loaded().offers(op)
        except OracleError:
            return False

    def adapter(self, op: Op, overload: Overload, device: str | None) -> Adapter | None:
        return self._loaded().adapter(op, overload, device)


@cache
def _plugins() -> dict[str, Backend]:
    found = map(_Plugin, entry_points(group="loss_oracle.backends"))
    return {plugin.name: plugin for plugin in found if plugin.name not in BUILT_IN}


def backend_names() -> list[str]:
    """The names of the built-in backends, and then those of other packages."""
    return [*BUILT_IN, *sorted(_plugins())]


def find_backend(name: str) -> Backend:
    """The backend with this `name`, in any letter case."""
    key = name.strip().lower()
    if backend := BUILT_IN.get(key) or _plugins().get(key):
        return backend
    raise unknown("backend", name, backend_names())
