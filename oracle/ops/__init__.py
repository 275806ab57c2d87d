"""The registry. Every `Op` that a module of this package defines is found here, so adding one is one file."""

import importlib
import pkgutil

from oracle.errors import unknown
from oracle.spec.op import Op

OPS: dict[str, Op] = {
    each.name: each
    for module in pkgutil.iter_modules(__path__)
    for each in vars(importlib.import_module(f"{__name__}.{module.name}")).values()
    if isinstance(each, Op)
}
OPS = dict(sorted(OPS.items()))
_NAMES = {name: op for op in OPS.values() for name in (*op.aliases, op.name)}


def find(name: str | Op) -> Op:
    """By its short name, its torch name or its ATen name."""
    if isinstance(name, Op):
        return name
    key = name.strip().lower().replace("::", ".")
    for prefix in ("torch.", "nn.", "functional.", "f.", "ops.", "aten."):
        key = key.removeprefix(prefix)
    if op := _NAMES.get(key) or _NAMES.get(key.removesuffix(".default")):
        return op
    raise unknown("op", name, _NAMES, "`python -m oracle list` shows them all")
