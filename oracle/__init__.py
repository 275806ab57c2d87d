"""Checks losses and activations against exact mathematics, in value and in gradient.

Names are imported at first use, so `import oracle` costs nothing and `oracle.kernels_pallas` needs only JAX.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from oracle.adapters.user import Functions as Functions
    from oracle.api import compare as compare
    from oracle.api import eval as eval
    from oracle.api import list_ops as list_ops
    from oracle.api import show as show
    from oracle.declared import Limits as Limits
    from oracle.declared import limits as limits
    from oracle.errors import OracleError as OracleError
    from oracle.report import Report as Report
    from oracle.user_ops import LOGITS as LOGITS
    from oracle.user_ops import define as define
    from oracle.user_ops import relative_to as relative_to
    from oracle.user_ops import row as row
    from oracle.verdict import Verdict as Verdict

_HOMES = {
    "adapters.user": "Functions",
    "api": "compare eval list_ops show",
    "declared": "Limits limits",
    "domains": "Classes Interval DISTRIBUTION HARD_LABEL LABEL LOG_PROBABILITY NON_NEGATIVE POSITIVE PROBABILITY REAL "
    "SIGN",
    "errors": "OracleError",
    "evaluation": "Evaluation",
    "gating.api": "diff gate",
    "generation.api": "calibrate generate",
    "report": "Report",
    "results": "Finding Result",
    "spec": "Op Option Tensor",
    "sweeping.api": "sweep",
    "user_ops": "LOGITS define relative_to row",
    "verdict": "Verdict",
    "workers": "Isolation",
}
_MODULES = ("exact", "kernels_pallas", "plot", "reference", "testing")
_HOME_OF = {name: home for home, names in _HOMES.items() for name in names.split()}


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return importlib.import_module(f"oracle.{name}")
    if name in _HOME_OF:
        return getattr(importlib.import_module(f"oracle.{_HOME_OF[name]}"), name)
    raise AttributeError(f"module 'oracle' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted([*_HOME_OF, *_MODULES])
