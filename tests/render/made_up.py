"""Reports that are written down and not run, for views that need findings of many kinds."""

import oracle.api
from oracle.expect.verdict import Verdict, worst
from oracle.report.causes import Cause
from oracle.report.results import Finding, Result
from oracle.spec.dtypes import DType


def found(cause, quantity="value", dtype="float32", op="silu", backend="impl", verdict="wrong", **fields):
    """A result with one finding of the cause, which fails unless it says otherwise."""
    cause, verdict = Cause(cause), Verdict(verdict)
    text = f"{cause.text}: {fields['observed']}" if isinstance(fields.get("observed"), str) else cause.text
    usual = {"cause": text, "needs": (), "args": {"input": [2.0]}, "exact": [1.0], "observed": [3.0], "fails": True}
    usual |= {"repro": f"print({dtype!r})\n", "remedy": cause.remedy, "quantity": quantity}
    finding = Finding(verdict, sign=cause.value, **usual | fields)
    return Result(op, backend, DType(dtype), quantity, worst([verdict]), 100, findings=(finding,), function="fused")


def report(*results, **environment):
    return oracle.Report(results, environment=environment)
