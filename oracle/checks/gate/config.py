"""The `[tool.oracle]` table: which checks the gate makes."""

import difflib
import tomllib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from oracle.checks.gate.documents import converted, read_text
from oracle.errors import OracleError, unknown

CORE_OPS = ("bce_with_logits", "bce", "cross_entropy")

_NAMES = str | list[str]
#: The keys of a check, with their types. At the top of the table they are defaults for every check.
_CHECK_KEYS: dict[str, Any] = {
    "name": str,
    "op": _NAMES,
    "all": bool,
    "backend": _NAMES,
    "impl": _NAMES,
    "impl_dir": str,
    "example": str,
    "domains": dict[str, str | list[float]],
    "dtype": _NAMES,
    "device": str,
    "strict": bool,
    "like": str,
    "seed": int,
    "set": dict[str, bool | int | float | str],
    "framework": str,
    "rename": dict[str, str],
    "limits": dict,
    "values_only": bool,
    "order": int,
    "huge": bool,
    "budget": int | float,
}
_SPELLINGS = {"ops": "op", "backends": "backend", "impls": "impl", "dtypes": "dtype"}


@dataclass(frozen=True)
class Check:
    """One `[[tool.oracle.check]]`, or one function of a check that lists several."""

    #: Where it is written, for messages.
    place: str
    #: Keyword arguments of `oracle.compare`.
    arguments: Mapping[str, Any]
    name: str | None = None

    def subject(self, backend: str) -> str:
        """What the baseline calls one backend of this check: its name, and the settings that change its results."""
        given = self.arguments
        if self.name:
            return f"{self.name} {backend}" if given.get("backend") or "impl_dir" in given else self.name
        settings = {key: given[key] for key in ("device", "like") if key in given} | dict(given.get("set", {}))
        words = [f"{key}={str(value).lower()}" for key, value in sorted(settings.items())]
        if backend.startswith("impl"):
            backend = f"{given['impl_dir']}:{backend}" if "impl_dir" in given else given.get("impl", backend)
        return " ".join([backend, *(word for word in words if word != "device=cpu")])


@dataclass(frozen=True)
class Config:
    """The checks that the gate makes, and where their baseline is."""

    #: None for the checks that run without a configuration.
    path: Path | None
    baseline: Path
    checks: tuple[Check, ...] = field(default_factory=lambda: (Check("the core losses", {"op": list(CORE_OPS)}),))

    @property
    def root(self) -> Path:
        """The folder where relative paths start."""
        return self.path.parent if self.path else Path.cwd()


def load_config(path: str | Path | None = None, start: Path | None = None) -> Config:
    """The configuration in the file at `path`, or else in the nearest pyproject.toml at or above `start` that has one.

    With neither, it is that of the core losses.
    """
    start = start or Path.cwd()
    for candidate in [Path(path).absolute()] if path else _pyprojects(start):
        if (table := _table(candidate)) is not None:
            return _parse(candidate, table)
    if path:
        raise OracleError(f"{path} has no [tool.oracle] table; start each check with [[tool.oracle.check]]")
    return Config(None, start / "oracle-baseline.json")


def _pyprojects(start: Path) -> Iterator[Path]:
    for folder in (start, *start.parents):
        if (folder / "pyproject.toml").is_file():
            yield folder / "pyproject.toml"
        if (folder / ".git").exists():
            return


def _table(path: Path) -> Any:
    try:
        document = tomllib.loads(read_text(path))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise OracleError(f"{path} is not valid TOML: {error}; mend it") from None
    tools = document["tool"] if isinstance(document.get("tool"), dict) else {}
    if "oracle" not in tools:
        # Otherwise a misspelt table would check the core losses in place of the user's own, and pass.
        others = {key: value for key, value in document.items() if key != "tool" and isinstance(value, dict)}
        near = [f"tool.{key}" for key in tools if difflib.get_close_matches(key.lower(), ["oracle"], cutoff=0.7)]
        near += [key for key in others if key.lower() == "oracle"]
        near += [f"{key}.{each}" for key, value in others.items() for each in value if each.lower() == "oracle"]
        if near:
            raise OracleError(f"{path} has [{near[0]}] and no [tool.oracle]; rename the table")
    return tools.get("oracle")


def _parse(path: Path, table: Any) -> Config:
    place = f"[tool.oracle] in {path.name}"
    top = _checked(table, place, {"check": list, "baseline": str} | _CHECK_KEYS)
    default = "oracle-baseline.json" if path.name == "pyproject.toml" else f"{path.stem}-baseline.json"
    baseline, entries = top.pop("baseline", default), top.pop("check", [])
    if not entries:
        raise OracleError(f"{place} has no check; add a [[tool.oracle.check]] with an op")
    checks = []
    for number, entry in enumerate(entries, 1):
        place = f"check {number} in {path.name}"
        arguments = top | _checked(entry, place, _CHECK_KEYS)
        if not any(arguments.get(key) for key in ("op", "all", "impl_dir")):
            raise OracleError(f'{place} has no op; add one, as in op = "bce_with_logits"')
        name, impls = arguments.pop("name", None), arguments.pop("impl", [])
        for index, impl in enumerate([impls] if isinstance(impls, str) else impls):
            # The named backends run once, beside the first function.
            own = {key: value for key, value in arguments.items() if key != "backend" or not index}
            checks.append(Check(place, own | {"impl": impl}, name))
        if not impls:
            checks.append(Check(place, arguments, name))
    return Config(path, path.parent / baseline, tuple(checks))


def _checked(table: Any, place: str, types: Mapping[str, Any]) -> dict[str, Any]:
    """The `table` with its keys in their one spelling, once each value is known to be of its type."""
    found = {}
    for spelling, value in converted(table, dict[str, Any], place, "correct it", strict=True).items():
        key = _SPELLINGS.get(spelling, spelling.replace("-", "_"))
        if key not in types:
            raise OracleError(f"{place}: {unknown('key', spelling, types)}")
        if key in found:
            raise OracleError(f"{place} gives {key} twice; give it once")
        if key == "check" and isinstance(value, dict):
            raise OracleError(f"{place} has [tool.oracle.check]; write it with double brackets, [[tool.oracle.check]]")
        named = f"each value in {spelling}" if isinstance(value, dict) and key in ("set", "rename") else spelling
        found[key] = converted(value, types[key], f"{place}: {named}", "correct it", strict=True)
        names = [value] if isinstance(value, str) else value
        if (types[key] is _NAMES or isinstance(value, str)) and not (names and all(each.strip() for each in names)):
            raise OracleError(f"{place}: {spelling} cannot be {value!r}; give a name in quotes, or leave the key out")
    return found
