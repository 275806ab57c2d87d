"""The baseline file. It is JSON because a cut-off JSON file is never valid, as a cut-off TOML file can be."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any

from oracle.checks.gate.documents import Fields, read_json
from oracle.checks.gate.runs import Entry, Key, Record
from oracle.expect.verdict import Verdict
from oracle.spec.literals import strict

SCHEMA = 1
#: The record of torch and jax on the core losses.
SHIPPED = Path(__file__).with_name("core.json")
_REMEDY = "restore it from version control, or delete it and run `gate --update`"


@dataclass(frozen=True)
class Baseline:
    records: Mapping[Key, Record] = field(default_factory=dict)
    #: Of the packages that it was written with.
    versions: Mapping[str, str] = field(default_factory=dict)

    def to_json(self) -> str:
        runs = [{**key._asdict(), **_written(self.records[key])} for key in sorted(self.records)]
        return _laid_out(strict({"schema": SCHEMA, "versions": dict(self.versions), "runs": runs})) + "\n"


def _written(record: Record) -> dict[str, Any]:
    return {
        "verdicts": dict(sorted(record.verdicts.items())),
        "unchecked": {what: sorted(quantities) for what, quantities in sorted(record.unchecked.items())},
        "conventions": dict(sorted(record.conventions.items())),
        "findings": [asdict(entry) for entry in record.findings],
    }


def _laid_out(value: Any, indent: str = "") -> str:
    """One fact a line: tables are opened up, and lists of plain values are not."""
    inner = indent + "  "
    if isinstance(value, dict) and value:
        lines = [f"{inner}{_laid_out(key)}: {_laid_out(item, inner)}" for key, item in value.items()]
        return "{\n" + ",\n".join(lines) + f"\n{indent}}}"
    if isinstance(value, list) and value and isinstance(value[0], dict):
        return "[\n" + ",\n".join(inner + _laid_out(item, inner) for item in value) + f"\n{indent}]"
    return json.dumps(value, ensure_ascii=False, allow_nan=False).encode(errors="backslashreplace").decode()


def read_baseline(path: Path) -> Baseline:
    document = read_json(path, SCHEMA, _REMEDY)
    document.allow(("schema", "versions", "runs"))
    records = {}
    for number, table in enumerate(document.get("runs", list), 1):
        run = document.within(table, f"run {number}")
        run.allow([*Key._fields, *(each.name for each in fields(Record))])
        key = Key(*(run.get(name, str) for name in Key._fields))
        if key in records:
            raise document.error(f"{key} is listed twice")
        records[key] = _record(run)
    versions = document.within(document.get("versions", dict), "versions")
    return Baseline(records, {package: versions.get(package, str) for package in versions.table})


def _record(run: Fields) -> Record:
    verdicts, conventions, unchecked = (
        run.within(run.get(name, dict), name) for name in ("verdicts", "conventions", "unchecked")
    )
    return Record(
        {quantity: verdicts.choice(quantity, Verdict) for quantity in verdicts.table},
        tuple(_entry(run.within(table, f"finding {at}")) for at, table in enumerate(run.get("findings", list), 1)),
        {point: conventions.number(point) for point in conventions.table},
        {what: unchecked.texts(what) for what in unchecked.table},
    )


def _entry(entry: Fields) -> Entry:
    entry.allow(each.name for each in fields(Entry))
    # A NaN would compare as false with everything, and so accept any error.
    if not (excess := entry.number("excess")) >= 0:
        raise entry.error(f"excess cannot be {excess}")
    return Entry(
        entry.get("quantity", str),
        entry.choice("verdict", Verdict),
        entry.get("sign", str),
        entry.texts("needs"),
        entry.ranges("ranges"),
        entry.get("points", int),
        excess,
        entry.get("witness", str, ""),
        entry.get("reason", str, ""),
    )
