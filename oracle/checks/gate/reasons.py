"""Carry the reasons that people wrote from one baseline to the next."""

from collections.abc import Iterator, Mapping

from msgspec.structs import replace

from oracle.checks.gate.finding_rules import carries, family, meets, resembles
from oracle.checks.gate.records import Entry, Record
from oracle.checks.gate.runs import Key
from oracle.report.results import Finding


def with_reasons(new: Mapping[Key, Record], old: Mapping[Key, Record], *, other_release: bool) -> dict[Key, Record]:
    """The `new` records, each with the reasons of the `old` one of its key.

    A new key takes them from a key of the same op and dtype that has gone, since that is a check which was renamed.
    """
    found = {}
    for key, record in new.items():
        renamed = [each for each in old if each not in new and each._replace(subject=key.subject) == key]
        for source in [key] if key in old else renamed:
            record = _carried(record, old[source], other_release, renamed=source != key)
        found[key] = record
    return found


def reason_for(finding: Finding, record: Record) -> str | None:
    """The reason for which the `record` accepts the `finding`. It is "" if none is given, and None if no entry fits."""
    entries = [each for each in record.entries(finding.quantity) if meets(each, finding.ranges)]
    twins = [each for each in entries if (each.sign, each.needs) == (finding.sign, finding.needs)]
    kin = [each for each in entries if family(each.sign) == family(finding.sign)]
    # Another release may have named the same fault otherwise.
    alike = twins or kin or [each for each in entries if carries(each, finding)]
    return " ".join(dict.fromkeys(each.reason for each in alike if each.reason)) if alike else None


def lost_reasons(new: Mapping[Key, Record], old: Mapping[Key, Record]) -> Iterator[str]:
    """A sentence for each reason in the `old` records that the `new` ones lack, with the reason in full."""
    lost: dict[str, list[str]] = {}
    for key, record in old.items():
        heirs = [key] if key in new else [each for each in new if each not in old]
        kept = [entry.reason for heir in heirs for entry in new[heir].findings]
        for entry in record.findings:
            if entry.reason.strip() and not any(entry.reason in each for each in kept):
                lost.setdefault(entry.reason, []).append(f"{entry.quantity} of {key}")
    for reason, places in lost.items():
        others = f" and {len(places) - 1} more" if len(places) > 1 else ""
        yield f'Dropped the reason "{reason}": its finding has gone from {places[0]}{others}.'


def _carried(new: Record, old: Record, other_release: bool, *, renamed: bool) -> Record:
    """Each reason goes to the finding that is most like its own, and none goes to a finding that is new."""
    findings = list(new.findings)
    for entry in (each for each in old.findings if each.reason):
        twins = [at for at, each in enumerate(findings) if _cause(each) == _cause(entry) and meets(entry, each.ranges)]
        alike = [
            at
            for at, each in enumerate(findings)
            if resembles(entry, each, other_release=other_release) and _cause(each) not in map(_cause, old.findings)
        ]
        # Another release may make several findings of one fault. Another name may be another function.
        heirs = twins if renamed else [*twins, *alike] if other_release else (twins or alike)[:1]
        for at in heirs:
            if entry.reason not in findings[at].reason:
                findings[at] = replace(findings[at], reason=" ".join(filter(None, [findings[at].reason, entry.reason])))
    return replace(new, findings=tuple(findings))


def _cause(entry: Entry) -> tuple[object, ...]:
    return entry.quantity, entry.sign, entry.needs
