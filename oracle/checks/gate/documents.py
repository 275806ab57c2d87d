"""Read the files that people edit, with errors that name the place."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from oracle.errors import OracleError, unknown

_MOST_BYTES = 1 << 28
_REQUIRED: Any = object()
_WORDS = {str: "text", list: "a list", dict: "a table", bool: "true or false", int: "a whole number"}


def read_text(path: Path) -> str:
    try:
        if path.stat().st_size > _MOST_BYTES:
            raise OracleError(f"{path} is over {_MOST_BYTES >> 20} MB; name the right file")
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise OracleError(f"cannot read {path}: {error.strerror}; check the path") from None
    except UnicodeDecodeError:
        raise OracleError(f"{path} is not UTF-8 text; save it as UTF-8") from None


def read_json(path: Path, schema: int, remedy: str) -> "Fields":
    """A JSON object of the given schema."""

    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(found := dict(pairs)) < len(pairs):
            keys = [key for key, _ in pairs]
            raise ValueError(f"the key {max(keys, key=keys.count)!r} occurs twice in one object")
        return found

    try:
        fields = Fields(json.loads(read_text(path), object_pairs_hook=unique), f"{path} is damaged", remedy)
    except (ValueError, RecursionError) as error:
        raise OracleError(f"{path} is damaged: {error}; {remedy}") from None
    if (version := fields.get("schema", int)) > schema:
        raise OracleError(
            f"{path} is of a newer version: schema {version}, where this release reads {schema}; upgrade loss-oracle"
        )
    if version < 1:
        raise fields.error(f"there is no schema {version}")
    return fields


class Fields:
    """A table whose values are checked as they are taken."""

    def __init__(self, table: Any, place: str, remedy: str = "correct it") -> None:
        self._place, self._remedy = place, remedy
        if not isinstance(table, dict):
            raise self.error(f"{str(table)[:40]!r} is not a table")
        self.table: dict[str, Any] = table

    def error(self, cause: str) -> OracleError:
        return OracleError(f"{self._place}: {cause}; {self._remedy}")

    def within(self, table: Any, place: str) -> "Fields":
        return Fields(table, f"{self._place}: {place}", self._remedy)

    def allow(self, keys: Iterable[str]) -> None:
        known = list(keys)
        for key in self.table:
            if key not in known:
                raise OracleError(f"{self._place}: {unknown('key', key, known)}")

    def get(self, key: str, kinds: type | tuple[type, ...], default: Any = _REQUIRED) -> Any:
        if key not in self.table:
            if default is _REQUIRED:
                raise self.error(f"{key!r} is missing")
            return default
        kinds = kinds if isinstance(kinds, tuple) else (kinds,)
        if type(value := self.table[key]) not in kinds:
            raise self.error(f"{key} must be {' or '.join(_WORDS[kind] for kind in kinds)}, not {str(value)[:40]!r}")
        return value

    def texts(self, key: str) -> tuple[str, ...]:
        if not all(isinstance(each, str) for each in self.get(key, list, [])):
            raise self.error(f"{key} must be a list of texts")
        return tuple(self.table.get(key, ()))

    def choice(self, key: str, choices: Any) -> Any:
        """A member of the enum `choices`."""
        try:
            return choices(self.get(key, str))
        except ValueError:
            raise self.error(f"{key} cannot be {self.table[key][:40]!r}") from None

    def number(self, key: str, default: Any = _REQUIRED) -> float:
        return self._float(key, self.table[key] if key in self.table else self.get(key, int, default))

    def ranges(self, key: str) -> tuple[tuple[float, float], ...]:
        pairs = self.get(key, list, [])
        if not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
            raise self.error(f"{key} must be a list of [low, high]")
        return tuple((self._float(key, low), self._float(key, high)) for low, high in pairs)

    def _float(self, key: str, value: Any) -> float:
        if type(value) is float or (type(value) is int and abs(value) < 1e308) or value in ("nan", "inf", "-inf"):
            return float(value)
        raise self.error(f"{key} must hold numbers, not {str(value)[:40]!r}")
