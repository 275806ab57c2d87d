"""JAX, imported at first use, so that listing ops and judging from the cache never pay for it."""

import importlib
import os
import sys
from typing import TYPE_CHECKING, Any

__all__ = ["jax", "jnp", "x64_is_on"]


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


def x64_is_on() -> bool:
    return ("jax" in sys.modules or "JAX_ENABLE_X64" in os.environ) and bool(jax.config.read("jax_enable_x64"))
