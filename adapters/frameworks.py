"""The built-in frameworks, those that other packages register, and which of them a function seems to use."""

import contextlib
import importlib.util
import inspect
import pkgutil
import sys
from functools import cache
from importlib.metadata import entry_points
from types import ModuleType
from typing import Any

from oracle.adapters.framework import Framework
from oracle.errors import OracleError, summary, unknown

_BUILT_IN = {
    "torch": "oracle.adapters.torch.kernels:KernelTorch",
    "jax": "oracle.adapters.jax.jit:Jax",
    "paddle": "oracle.adapters.paddle.eager:Paddle",
    "numpy": "oracle.adapters.numpy_values:Numpy",
}
_DISTRIBUTIONS = {"paddle": "paddlepaddle"}
#: Packages whose use shows which framework a function is written in.
_BUILT_ON = {"optax": "jax", "jaxlib": "jax", "flax": "jax", "triton": "torch", "scipy": "numpy"}


@cache
def registered() -> dict[str, str]:
    """The "module:Class" of each framework, by its name. Nothing is imported."""
    points = entry_points(group="loss_oracle.frameworks")
    return _BUILT_IN | {each.name.lower(): each.value for each in points if each.name.lower() not in _BUILT_IN}


def check_framework(name: str) -> None:
    """Raise `OracleError` unless the framework of this `name` is known and installed."""
    if name not in registered():
        raise unknown("framework", name, registered())
    if name in _BUILT_IN and not _installed(name):
        raise OracleError(f"{name} is not installed; install it: pip install {_DISTRIBUTIONS.get(name, name)}")


def find_framework(name: str) -> type[Framework]:
    """The class of the framework with this `name`. This imports the library."""
    check_framework(name)
    try:
        found = pkgutil.resolve_name(registered()[name])
    except Exception as error:
        raise OracleError(f"the {name} framework does not load: {summary(error)}; mend or reinstall it") from error
    if not (isinstance(found, type) and issubclass(found, Framework)):
        raise OracleError(f"the entry point {name} is not a Framework; point it at a subclass of oracle.Framework")
    return found


def likely_frameworks(function: Any) -> list[str]:
    """The frameworks to try for the `function`: those that it names, those that its module names, then the rest.

    The order does not depend on what else the process has imported, so neither does a verdict.
    """
    while hasattr(function, "func"):
        function = function.func
    owner = getattr(function, "__self__", function)
    used = [function, *(owner if isinstance(owner, type) else type(owner)).__mro__[:-1]]
    module = sys.modules.get(getattr(function, "__module__", None) or "")
    if inspect.isfunction(function := inspect.unwrap(function)):
        with contextlib.suppress(ValueError):
            scope = inspect.getclosurevars(function)
            used += [*scope.globals.values(), *scope.nonlocals.values()]
    own, around = _frameworks_among(used), _frameworks_among(list(vars(module).values()) if module else [])
    # Code of any framework uses NumPy for its constants, so NumPy counts only where it stands alone.
    own, around = (each - {"numpy"} or each for each in (own, around))
    usual = ("torch", "jax", "numpy")
    names = [name for name in registered() if name in (*own, *around, *usual) or name in sys.modules]
    names.sort(key=lambda name: (name not in own, name not in around, name not in usual))
    return [name for name in names if name not in _BUILT_IN or _installed(name)]


def is_a(value: Any, path: str) -> bool:
    """Whether the `value` is an instance of the class at the dotted `path`. Its library is never imported for this."""
    return path.rpartition(".")[0] in sys.modules and isinstance(value, pkgutil.resolve_name(path))


def _frameworks_among(values: list[Any]) -> set[str]:
    modules = (each.__name__ if isinstance(each, ModuleType) else getattr(each, "__module__", None) for each in values)
    packages = {module.partition(".")[0] for module in modules if isinstance(module, str)}
    return {_BUILT_ON.get(package, package) for package in packages} & set(registered())


def _installed(package: str) -> bool:
    return importlib.util.find_spec(package) is not None
