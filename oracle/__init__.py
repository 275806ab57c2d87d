"""Checks losses and activations against exact mathematics, in value and in gradient.

The public names are listed in `oracle.api`. They are imported at first use, so `import oracle` costs nothing and
`oracle.kernels_pallas` needs only JAX.
"""

import importlib
import importlib.util
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from oracle.api import *  # noqa: F403

_PUBLIC_MODULES = ("exact", "kernels_pallas", "plot", "reference", "testing")


def __getattr__(name: str) -> Any:
    if name in _PUBLIC_MODULES:
        return importlib.import_module(f"oracle.{name}")
    # `from oracle import errors` asks for the attribute before it imports the module.
    if name.isidentifier() and not name.startswith("_") and not importlib.util.find_spec(f"oracle.{name}"):
        import oracle.api

        if name in oracle.api.__all__:
            return getattr(oracle.api, name)
    raise AttributeError(f"module 'oracle' has no attribute {name!r}")


def __dir__() -> list[str]:
    import oracle.api

    return sorted([*oracle.api.__all__, *_PUBLIC_MODULES])
