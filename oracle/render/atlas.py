"""The atlas: what each backend of a run gets wrong, and the conventions in which they differ."""

import math
import re
from collections.abc import Iterator, Sequence
from urllib.parse import quote

from oracle.expect.verdict import Verdict, worst
from oracle.ops import OPS
from oracle.render.markdown import code, escaped, fenced, table
from oracle.render.report import lead_landmarks
from oracle.report.report import FindingGroup, Report
from oracle.report.results import LandmarkResult, witness
from oracle.spec.literals import brief

_VERSIONED = ("torch", "jax", "optax", "python", "machine")
_REMAKE = "python -m oracle compare --all --json all.json\npython -m oracle atlas all.json --output {}"


def atlas(report: Report, path: str, snippets: str) -> str:
    """`path` is its own, and `snippets` the name of the page beside it."""
    backends = list(dict.fromkeys(result.backend for result in report.results if result.points))
    causes = report.causes
    packages = (*_VERSIONED, *["paddlepaddle"] * any("paddle" in name for name in backends))
    versions = ", ".join(f"{name} {report.environment[name]}" for name in packages if name in report.environment)
    devices = ", ".join(sorted({result.runs_on for result in report.results if result.points}))
    blocks = [
        "# Atlas",
        f"Where each framework differs from exact mathematics. Measured with {code(versions)}, on {code(devices)}. "
        "This page is generated:",
        fenced(_REMAKE.format(path), "sh"),
        table(["backend", "ops", "with a `wrong` result", "at worst `imprecise`"], _counts(report, backends)),
        "A cause may show in several dtypes and quantities, and has one witness here. Each `wrong` one links to a "
        "snippet that runs without this package. *Extreme* marks a witness with a number beyond 1e±18, or "
        "one whose square leaves the dtype's range.",
    ]
    for backend in backends:
        for verdict in (Verdict.WRONG, Verdict.IMPRECISE):
            own = [each for each in causes if (each.result.backend, each.finding.verdict) == (backend, verdict)]
            rows = [_row(each, f"{quote(snippets)}#{_anchor(report, each)}") for each in sorted(own, key=_place)]
            blocks += [f"## {escaped(backend)}: {verdict}", table(["op", "cause", "witness", "in"], rows)] * bool(rows)
    return "\n\n".join([*blocks, *_conventions(report.landmark_results, backends)]) + "\n"


def snippets_page(report: Report) -> str:
    blocks = ["# The atlas's snippets", "Each prints an observed result beside the exact one. This page is generated."]
    for cause in sorted(_wrong(report), key=lambda each: (each.result.backend, *_place(each))):
        line = f"{escaped(cause.finding.cause)}: {code(witness(cause.result, cause.finding))}"
        blocks += [f"## {code(_anchor(report, cause))}", line, fenced(cause.finding.repro, "py")]
    return "\n\n".join(blocks) + "\n"


def _counts(report: Report, backends: Sequence[str]) -> Iterator[list[str]]:
    for backend in backends:
        ops: dict[str, list[Verdict]] = {}
        for result in report.results:
            if result.backend == backend and result.points:
                ops.setdefault(result.op, []).append(result.verdict)
        worsts = list(map(worst, ops.values()))
        yield [code(backend), *map(str, (len(ops), worsts.count(Verdict.WRONG), worsts.count(Verdict.IMPRECISE)))]


def _wrong(report: Report) -> list[FindingGroup]:
    return [each for each in report.causes if each.finding.verdict is Verdict.WRONG]


def _place(cause: FindingGroup) -> tuple[bool, str]:
    """What happens at ordinary magnitudes comes first."""
    return cause.finding.extreme, cause.result.op


def _anchor(report: Report, cause: FindingGroup) -> str:
    key = cause.result.backend, cause.result.op
    kin = [each.finding for each in report.causes if (each.result.backend, each.result.op) == key]
    number = next(at for at, each in enumerate(kin, 1) if each is cause.finding)
    return quote(f"{key[0]}-{key[1]}-{number}".lower())


def _row(cause: FindingGroup, link: str) -> list[str]:
    finding = cause.finding
    title = finding.cause if isinstance(finding.observed, str) else finding.cause.partition(":")[0]
    needs = finding.cause.rpartition(" (with ")[2] if " (with " in finding.cause.removeprefix(title) else ""
    text = escaped(title + f" (with {needs}" * bool(needs))
    kinds = dict.fromkeys(quantity.partition(":")[0] for quantity in cause.quantities)
    dtypes = "every dtype" if len(cause.dtypes) == 4 else ", ".join(cause.dtypes)
    return [
        code(cause.result.op),
        (f"[{text}]({link})" if finding.verdict is Verdict.WRONG else text) + " *extreme*" * finding.extreme,
        code(witness(cause.result, finding)),
        escaped(f"{', '.join(kinds)}; {dtypes}"),
    ]


def _conventions(landmark_results: Sequence[LandmarkResult], backends: Sequence[str]) -> Iterator[str]:
    points: dict[tuple[str, str, str], dict[str, LandmarkResult]] = {}
    for landmark_result in lead_landmarks(landmark_results):
        forward = landmark_result.op not in OPS or not OPS[landmark_result.op].overloads[0].backward
        if landmark_result.open and forward and not landmark_result.quantity.startswith("hess"):
            points.setdefault((landmark_result.op, landmark_result.quantity, landmark_result.at), {})[
                landmark_result.backend
            ] = landmark_result
    finite: list[list[str]] = []
    others: list[list[str]] = []
    for (op, quantity, at), seen in points.items():
        first, *rest = seen.values()
        differ = any(first.differs(other.observed) for other in rest)
        cells = [brief(seen[name].observed + 0.0) if name in seen else "" for name in backends]
        row = [code(op), code(quantity), code(at), *(f"**{x}**" if differ and x else x for x in cells)]
        if "nan" not in at and "inf" not in at:
            # A point that is open only by an overflow or a rounding is no convention to port.
            at_kink = quantity != "value" and math.isfinite(first.observed) and not re.search(r"\de-?\d", at)
            finite += [row] * (at_kink or differ)
        elif differ:
            others.append(row)
    headers = ["op", "quantity", "at", *map(escaped, backends)]
    if finite:
        yield "## Conventions at kinks"
        yield "Mathematics leaves these open, and a port changes those in bold. `--like` holds you to one backend's."
        yield table(headers, finite)
    if others:
        yield "## Conventions at NaN and infinite inputs"
        yield "Only those in which the backends differ."
        yield table(headers, others)
