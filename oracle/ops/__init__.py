"""The registry. Every `Op` that a module of this package defines is found here, so adding one is one file."""

import importlib
import pkgutil

from oracle.errors import unknown
from oracle.spec.op import Op

#: An op's family is the name of its module, except where one family fills several modules.
_SHARED_FAMILIES = {
    "bce": "binary_cross_entropy",
    "bce_with_logits": "binary_cross_entropy",
    "ctc_backward": "ctc",
    "paddle_sigmoid_cross_entropy": "binary_cross_entropy",
}
_FOUND = [
    (each, module.name)
    for module in pkgutil.iter_modules(__path__)
    for each in vars(importlib.import_module(f"{__name__}.{module.name}")).values()
    if isinstance(each, Op)
]
OPS: dict[str, Op] = dict(sorted({op.name: op for op, _ in _FOUND}.items()))
#: By an op's name. Of the modules that hold an op, the one that holds its definition too comes last and counts.
FAMILIES = {
    op.name: _SHARED_FAMILIES.get(module, module).replace("_", " ")
    for op, module in sorted(_FOUND, key=lambda pair: pair[0].overloads[0].definition.__module__.endswith(pair[1]))
}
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
