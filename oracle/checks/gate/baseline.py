"""The baseline file. It is JSON because a JSON file that was cut off is never valid, as a TOML file can be."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec

from oracle.checks.gate.documents import converted, read_json
from oracle.checks.gate.records import Entry, Record, Region
from oracle.checks.gate.runs import Key
from oracle.errors import OracleError
from oracle.spec.literals import strict

SCHEMA = 2
#: The record of torch and jax on the core losses.
SHIPPED = Path(__file__).with_name("core.json")
_REMEDY = "correct it or restore it from version control; or delete it, with its reasons, and run `gate --update`"
#: The tables under these keys, and the regions in `errors`, take one line each.
_ONE_LINE = ("settings", "call")


class _Document(msgspec.Struct, forbid_unknown_fields=True):
    schema: int
    versions: dict[str, str]
    runs: list[Record]


@dataclass(frozen=True)
class Baseline:
    """What is accepted of each run."""

    records: Mapping[Key, Record] = field(default_factory=dict)
    #: Of the packages that it was written with.
    versions: Mapping[str, str] = field(default_factory=dict)

    def to_json(self) -> str:
        """The file's text: sorted, with one fact a line."""
        runs = [msgspec.to_builtins(self.records[key]) for key in sorted(self.records)]
        for entry in (entry for run in runs for entry in run.get("findings", ())):
            # An empty reason is written too, to show where one belongs.
            entry.setdefault("reason", "")
        return _laid_out(strict({"schema": SCHEMA, "versions": dict(self.versions), "runs": runs})) + "\n"


def _laid_out(value: Any, indent: str = "", key: str = "") -> str:
    inner = indent + "  "
    if isinstance(value, dict) and key not in _ONE_LINE and not value.keys() <= set(Region.__struct_fields__):
        lines = [f"{inner}{_laid_out(name)}: {_laid_out(item, inner, name)}" for name, item in value.items()]
        return "{\n" + ",\n".join(lines) + f"\n{indent}}}"
    if isinstance(value, list) and value and isinstance(value[0], dict):
        return "[\n" + ",\n".join(inner + _laid_out(item, inner) for item in value) + f"\n{indent}]"
    return json.dumps(value, ensure_ascii=False, allow_nan=False)


def read_baseline(path: Path) -> Baseline:
    """The baseline at `path`, of any schema up to `SCHEMA`."""
    keys = [name for kind in (_Document, Record, Entry, Region) for name in kind.__struct_fields__]
    document = converted(read_json(path, SCHEMA, _REMEDY), _Document, f"{path} is damaged", _REMEDY, keys=keys)
    records = {}
    for record in document.runs:
        if (key := Key(record.op, record.subject, record.dtype)) in records:
            raise OracleError(f"{path} is damaged: {key} is listed twice; {_REMEDY}")
        records[key] = record
    return Baseline(records, document.versions)
