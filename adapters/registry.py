"""The built-in backends, and those that other packages add through the `loss_oracle.backends` entry point."""

from functools import cache
from importlib.metadata import EntryPoint, entry_points

from oracle.adapters import jax_bindings, paddle_bindings, pallas_bindings
from oracle.adapters.backend import Backend, BoundBackend, TorchBackend
from oracle.adapters.decomposed import Decomposed
from oracle.errors import OracleError, summary, unknown

DEFAULT = ("torch", "jax")
_PADDLE = (paddle_bindings.IMPORTS, paddle_bindings.BINDINGS, ("paddle", "pip install paddlepaddle"))

BUILT_IN: dict[str, Backend] = {
    backend.name: backend
    for backend in (
        TorchBackend("torch", "torch_eager:TorchAdapter"),
        TorchBackend("torch-compile", "torch_compile:CompiledAdapter"),
        Decomposed(TorchBackend("torch-decomp", "torch_decomp:DecomposedAdapter")),
        BoundBackend("jax", "jax_jit:JaxAdapter", jax_bindings.IMPORTS, jax_bindings.BINDINGS),
        BoundBackend("jax-eager", "jax_jit:EagerJaxAdapter", jax_bindings.IMPORTS, jax_bindings.BINDINGS),
        BoundBackend("paddle", "paddle_eager:PaddleAdapter", *_PADDLE),
        Decomposed(BoundBackend("paddle-prim", "paddle_prim:PrimAdapter", *_PADDLE)),
        BoundBackend("pallas", "pallas:PallasAdapter", pallas_bindings.IMPORTS, pallas_bindings.BINDINGS),
    )
}


@cache
def _plugins() -> dict[str, EntryPoint]:
    return {point.name: point for point in entry_points(group="loss_oracle.backends") if point.name not in BUILT_IN}


def backend_names() -> list[str]:
    return [*BUILT_IN, *sorted(_plugins())]


def find_backend(name: str) -> Backend:
    if backend := BUILT_IN.get(name.strip().lower()):
        return backend
    if name not in _plugins():
        raise unknown("backend", name, backend_names())
    try:
        loaded = _plugins()[name].load()
    except Exception as error:
        raise OracleError(f"the {name} backend does not load: {summary(error)}; mend or uninstall it") from error
    if not isinstance(loaded, Backend):
        raise OracleError(f"the entry point {name} is not a Backend; point it at an oracle.Functions(...) object")
    return loaded
