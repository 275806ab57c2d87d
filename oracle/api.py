"""The names that `import oracle` offers."""

import oracle.render.records  # noqa: F401  (It lets records display themselves.)
from oracle.adapters.framework import Framework
from oracle.adapters.user import Functions
from oracle.checks.calibrate import calibrate
from oracle.checks.compare import compare, eval, list_ops, show
from oracle.checks.evaluation import Evaluation
from oracle.checks.gate.api import diff, gate
from oracle.checks.generate import generate
from oracle.checks.sweep.api import sweep
from oracle.definitions.formula import LOGITS, define, relative_to, row, shared
from oracle.errors import OracleError
from oracle.expect.verdict import Verdict
from oracle.report.report import Report
from oracle.report.results import Finding, Result
from oracle.run.workers import Isolation
from oracle.spec.domains import (
    DISTRIBUTION,
    HARD_LABEL,
    LABEL,
    LOG_PROBABILITY,
    NON_NEGATIVE,
    POSITIVE,
    PROBABILITY,
    REAL,
    SIGN,
    Classes,
    Interval,
)
from oracle.spec.limits import Limits, limits
from oracle.spec.op import Op, Option, Tensor

__all__ = [
    "DISTRIBUTION",
    "HARD_LABEL",
    "LABEL",
    "LOGITS",
    "LOG_PROBABILITY",
    "NON_NEGATIVE",
    "POSITIVE",
    "PROBABILITY",
    "REAL",
    "SIGN",
    "Classes",
    "Evaluation",
    "Finding",
    "Framework",
    "Functions",
    "Interval",
    "Isolation",
    "Limits",
    "Op",
    "Option",
    "OracleError",
    "Report",
    "Result",
    "Tensor",
    "Verdict",
    "calibrate",
    "compare",
    "define",
    "diff",
    "eval",
    "gate",
    "generate",
    "limits",
    "list_ops",
    "relative_to",
    "row",
    "shared",
    "show",
    "sweep",
]
