"""One self-contained page. It is drawn from the report alone, and runs no implementation."""

import base64
import hashlib
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from oracle.expect.tolerance import allowed_bias
from oracle.expect.verdict import Verdict
from oracle.render.facts import Standing
from oracle.render.summary import Ending, summary_of
from oracle.render.templates import asset, templates
from oracle.render.views import VerdictTables
from oracle.report.error_profile import EXPONENTS, LEVELS, CloseUp, ErrorProfile, ErrorProfiler, Places, bins_of
from oracle.report.report import Report
from oracle.report.results import Result
from oracle.report.sweep import Profile, Sweep
from oracle.report.wording import quantity_words, subject_of
from oracle.spec.dtypes import DType
from oracle.spec.literals import strict

#: Errors are written as whole steps of log2(1 + ULPs), so many to a doubling, and -1 for an infinite one.
_STEPS = 4
#: Over more ops than this, the tables of landmarks would be most of the page.
_MOST_WITH_LANDMARKS = 12


def page(ending: Ending, command: str = "") -> str:
    """The HTML page of a comparison, a sweep or a gate. `command` is the command line that made the `ending`."""
    summary = summary_of(ending)
    report, ops = summary.report, summary.report.by_op()
    profiles = map(_swept, ending.profiles) if isinstance(ending, Sweep) else (x.error_profile for x in report.results)
    profile_of = dict(zip(map(id, report.results), profiles, strict=True))
    names = {result.backend: subject_of(result) for result in report.results}
    data = {
        "exponents": EXPONENTS,
        "levels": LEVELS,
        "steps": _STEPS,
        "backends": list(names.items()),
        "ops": [
            {
                "name": name,
                "runs": _verdicts(own),
                "curves": list(_curves(own.results, profile_of)),
                "workloads": list(_workloads(own.results)),
            }
            for name, own in ops.items()
        ],
    }
    standings = {each.standing for each in summary.facts}
    script = asset("plots.js") + asset("page.js")
    return (
        templates()
        .get_template("page.jinja")
        .render(
            summary=summary,
            ops=ops,
            with_landmarks=len(ops) <= _MOST_WITH_LANDMARKS,
            command=command,
            tables=VerdictTables(summary.facts, linked=True),
            filters={
                "verdict": {each: each for each in Verdict},
                "standing": {each: each for each in Standing if each in standings},
                "backend": names,
                "dtype": {result.dtype: result.dtype for result in report.results},
            },
            data=strict(data),
            script=script,
            digest=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        )
    )


def _swept(profile: Profile) -> ErrorProfile:
    """The error profile from every binade of the sweep, and not only the points that the judge looked at again."""
    profiler = ErrorProfiler()
    rows = [(x.at[profile.swept[0]], x.max_ulp, x.verdict.rank) for x in profile.binades]
    positions, ulps, ranks = np.array(rows, float).reshape(-1, 3).T
    profiler.add(Places(bins_of(positions)), ulps, ranks)
    return profiler.error_profile()


def _verdicts(report: Report) -> list[tuple[str, str, list[Verdict]]]:
    """The verdicts of each run's results and findings, for the filters."""
    runs: dict[tuple[str, str], set[Verdict]] = {}
    for result in report.results:
        own = runs.setdefault((result.backend, result.dtype), set())
        own |= {result.verdict, *(finding.verdict for finding in result.findings)}
    return [(*run, sorted(verdicts)) for run, verdicts in runs.items()]


def _curves(results: Sequence[Result], profile_of: dict[int, ErrorProfile | None]) -> Iterator[dict[str, Any]]:
    """The curves of the value, the first gradient and second derivative, and whatever is wrong where those are not."""
    first: dict[str, str] = {}
    for result in results:
        first.setdefault(result.quantity.partition(":")[0], result.quantity)
    drawn = {first.get(kind) for kind in ("value", "grad", "hess")}
    wrong = [result for result in results if result.verdict is Verdict.WRONG]
    told = {(result.backend, result.dtype) for result in wrong if result.quantity in drawn}
    drawn |= {result.quantity for result in wrong if (result.backend, result.dtype) not in told}
    dtypes = [result.dtype for result in results if result.points]
    lead = DType.FLOAT32 if DType.FLOAT32 in dtypes else next(iter(dtypes), None)
    for result in results:
        profile = profile_of[id(result)]
        if result.quantity in drawn and profile and max(profile.ranks) >= 0:
            rows = profile.rows if result.dtype == lead else ()
            yield {
                "run": (result.backend, result.dtype, quantity_words(result.quantity)),
                **_binned(profile),
                "near": profile.close_up and _near(profile.close_up),
                "against": profile.against,
                "rows": [_binned(row) if max(row.ranks) >= 0 else None for row in rows],
            }


def _workloads(results: Sequence[Result]) -> Iterator[dict[str, Any]]:
    """For each of the `results`, the figures of each of its workloads."""
    for result in (each for each in results if each.workloads):
        batches = [
            [
                x.regime,
                "×".join(map(str, x.shape)),
                *(float(f"{number:.3g}") for number in (x.error, x.allowed, x.bias)),
            ]
            for x in result.workloads
        ]
        run = (result.backend, result.dtype, quantity_words(result.quantity))
        yield {"run": run, "batches": batches, "allowedBias": allowed_bias(result.dtype)}


def _binned(profile: ErrorProfile) -> dict[str, Any]:
    errors = [round(_STEPS * math.log2(1 + x)) if math.isfinite(x) else -1 for x in profile.ulps]
    return {"errors": errors, "ranks": _digits(profile.ranks)}


def _digits(ranks: Sequence[int]) -> str:
    return "".join(str(rank) if rank >= 0 else " " for rank in ranks)


def _near(close_up: CloseUp) -> dict[str, Any]:
    inputs, exact, observed = (
        [float(f"{number:.4g}") for number in numbers]
        for numbers in (close_up.inputs, close_up.exact, close_up.observed)
    )
    # Most results agree to these digits, and are written once.
    differing = {at: seen for at, (seen, right) in enumerate(zip(observed, exact, strict=True)) if seen != right}
    shown = {"inputs": inputs, "exact": exact, "differing": differing, "ranks": _digits(close_up.ranks)}
    return {"axis": close_up.axis, "held": close_up.held, **shown}
