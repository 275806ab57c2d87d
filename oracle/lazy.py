"""JAX, imported at first use, so that listing ops and judging from the cache never pay for it."""

import importlib
from typing import TYPE_CHECKING, Any

__all__ = ["jax", "jnp"]


class _Module:
    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, attribute: str) -> Any:
        return getattr(importlib.import_module(self._name), attribute)


if TYPE_CHECKING:
    import jax
    import jax.numpy as jnp
else:
    jax, jnp = _Module("jax"), _Module("jax.numpy")
