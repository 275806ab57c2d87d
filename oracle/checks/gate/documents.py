"""Read the files that people edit, with errors that name the place and the remedy."""

import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from oracle.errors import OracleError, unknown

T = TypeVar("T")

_MOST_BYTES = 1 << 28
#: msgspec's names for types, in the words of someone who edits a file.
_WORDS = {
    "str": "text",
    "array": "a list",
    "object": "a table",
    "bool": "true or false",
    "int": "a whole number",
    "float": "a number",
    "null": "null",
}


def read_text(path: Path) -> str:
    """The text of the UTF-8 file at `path`."""
    try:
        if path.stat().st_size > _MOST_BYTES:
            raise OracleError(f"{path} is over {_MOST_BYTES >> 20} MB; name the right file")
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise OracleError(f"cannot read {path}: {error.strerror}; check the path") from None
    except UnicodeDecodeError:
        raise OracleError(f"{path} is not UTF-8 text; save it as UTF-8") from None


def read_json(path: Path, newest: int, remedy: str) -> dict[str, Any]:
    """The JSON object at `path`, whose schema must be from 1 to `newest`. An error ends with the `remedy`."""
    try:
        # msgspec would keep the last of two equal keys, and so lose a reason that was written twice.
        document = json.loads(read_text(path), object_pairs_hook=_without_repeats)
    except (ValueError, RecursionError) as error:
        raise OracleError(f"{path} is damaged: {error}; {remedy}") from None
    schema = converted(document, _Versioned, f"{path} is damaged", remedy).schema
    if schema > newest:
        raise OracleError(
            f"{path} is of a newer version: schema {schema}, where this release reads {newest}; upgrade loss-oracle"
        )
    if schema < 1:
        raise OracleError(f"{path} is damaged: there is no schema {schema}; {remedy}")
    return dict(document)


class _Versioned(msgspec.Struct):
    schema: int


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(found := dict(pairs)) < len(pairs):
        keys = [key for key, _ in pairs]
        raise ValueError(f"the key {max(keys, key=keys.count)!r} occurs twice in one object")
    return found


def converted(
    value: Any, kind: type[T], place: str, remedy: str, *, keys: Iterable[str] = (), strict: bool = False
) -> T:
    """The parsed `value` as a `kind`, or an error that starts with the `place` and ends with the `remedy`.

    A misspelt key is matched to the nearest of `keys`. Unless `strict`, a number may be text, as "inf" is in JSON.
    """
    try:
        return msgspec.convert(value, kind, strict=strict)
    except msgspec.ValidationError as error:
        cause, _, path = str(error).partition(" - at `$")
    steps = re.findall(r"(\w+)(?:\[(\d+)\])?", re.sub(r"(?<=\])\[\d+\]", "", path))
    named = (f"{name.removesuffix('s')} {int(index) + 1}" if index else name for name, index in steps)
    where = ": ".join([place, *named])
    if found := re.fullmatch(r"Object contains unknown field `(.*)`", cause, re.S):
        raise OracleError(f"{where}: {unknown('key', found[1], keys)}")
    if found := re.fullmatch(r"Object missing required field `(.*)`", cause):
        raise OracleError(f"{where}: {found[1]!r} is missing; {remedy}")
    if found := re.fullmatch(r"Expected `([\w |]*)`, got `(\w*)`", cause):
        wanted, got = (" or ".join(_WORDS.get(each, each) for each in text.split(" | ")) for text in found.groups())
        raise OracleError(f"{where} must be {wanted}, not {got}; {remedy}")
    if cause.startswith("Invalid enum value"):
        raise OracleError(f"{where} cannot be {cause.removeprefix('Invalid enum value ')[:40]}; {remedy}")
    raise OracleError(f"{where} is not valid ({cause}); {remedy}")
