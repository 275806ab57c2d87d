"""JUnit XML: one test case per op, subject and dtype."""

from xml.etree import ElementTree

from oracle.checks.gate.report import GateReport
from oracle.checks.gate.runs import runs_of
from oracle.render.console import abridged, printable
from oracle.render.gate import accepted_faults, details, topics


def _legal(text: str) -> str:
    """XML has no way to write control characters, or these two."""
    return printable(text).replace("\ufffe", r"\ufffe").replace("\uffff", r"\uffff")


def _add(parent: ElementTree.Element, tag: str, text: str = "", **attributes: str) -> ElementTree.Element:
    element = ElementTree.SubElement(parent, tag, {name: _legal(value) for name, value in attributes.items()})
    element.text = _legal(abridged(text)) or None
    return element


def junit(outcome: GateReport) -> str:
    """The `outcome` as JUnit XML."""
    accepted = accepted_faults(outcome)
    root = ElementTree.Element("testsuites")
    suite = _add(root, "testsuite", name=f"oracle {outcome.command}")
    runs, failures = {run.key: run for run in runs_of(outcome.report)}, outcome.failures
    for key in dict.fromkeys([*runs, *(change.key for change in outcome.changes)]):
        case = _add(suite, "testcase", classname=f"oracle.{key.op}", name=f"{key.op}[{key.subject}-{key.dtype}]")
        if failing := [change for change in failures if change.key == key]:
            first = failing[0]
            message = "; ".join([f"{first.kind}: {first.text}", *topics([first])[0].lines[:1]])
            _add(case, "failure", details(failing), message=message, type=first.kind)
        elif key in runs and not any(result.points for result in runs[key].results):
            _add(case, "skipped", message=runs[key].results[0].reason)
        others = [change for change in outcome.changes if change.key == key and change not in failing]
        notes = [details(others)] if others else []
        for facts in accepted:
            if any((result.op, result.backend, result.dtype) == key for result, _ in facts.group.members):
                notes.append(f"accepted, {facts.finding.verdict}: {facts.title}; {facts.why}")
        if notes:
            _add(case, "system-out", "\n".join(notes))
    if outcome.problem:
        case = _add(suite, "testcase", classname="oracle", name="every check can be made")
        _add(case, "error", message=outcome.problem)
    counts = {"tests": "testcase", "failures": "*/failure", "errors": "*/error", "skipped": "*/skipped"}
    for element in (root, suite):
        element.attrib |= {name: str(len(suite.findall(path))) for name, path in counts.items()}
    ElementTree.indent(root)
    return f'<?xml version="1.0" encoding="utf-8"?>\n{ElementTree.tostring(root, encoding="unicode")}\n'
