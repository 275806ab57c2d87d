"""What a gate accepts: the project's baseline, or else the shipped record."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from oracle.checks.gate.baseline import SHIPPED, Baseline, read_baseline
from oracle.checks.gate.changes import Change, ChangeKind
from oracle.checks.gate.config import Config
from oracle.checks.gate.rules import changes_in
from oracle.checks.gate.runs import Run
from oracle.report.report import environment

_VERSIONED = ("loss-oracle", "torch", "jax", "optax", "paddlepaddle")
#: The libraries that the shipped record is of.
_CORE = ("torch", "jax", "optax")


def versions() -> dict[str, str]:
    """The installed versions that a baseline names, without their builds: 2.13.0 for 2.13.0+cpu."""
    return {name: text.partition("+")[0] for name, text in environment().items() if name in _VERSIONED}


@dataclass(frozen=True)
class Standard:
    """A baseline, and how strictly runs are held to it."""

    baseline: Baseline = field(default_factory=Baseline)
    #: Sentences that say which baseline it is.
    notes: tuple[str, ...] = ()
    #: The shipped record is of other versions than those installed, so only new faults fail.
    lenient: bool = False

    @classmethod
    def of(cls, config: Config) -> "Standard":
        """The standard for the checks in `config`."""
        path, now = config.baseline, versions()
        if path.exists() or path.is_symlink():
            baseline = read_baseline(path)
            notes = [f"Baseline: {shown(path)}."]
            if moved := [name for name, was in baseline.versions.items() if now.get(name, was) != was]:
                notes[0] += f" It was written with {_listed(baseline.versions, moved)}; this is {_listed(now, moved)}."
            if cls(baseline).other_release:
                notes.append("It is from another release, and so is held to loosely until `gate --update` renews it.")
            return cls(baseline, tuple(notes))
        if config.path:
            return cls(notes=(f"There is no baseline yet; `gate --update` writes {shown(path)}.",))
        baseline = read_baseline(SHIPPED)
        notes = [
            "No [tool.oracle] table: checking torch and jax on the core losses against the shipped record, "
            f"which covers {_listed(baseline.versions, _CORE)}."
        ]
        if moved := [name for name in _CORE if now.get(name) != baseline.versions.get(name)]:
            notes.append(
                f"It does not cover {_listed(now, moved)}, so only new `wrong` findings fail; "
                "`gate --update` records your own versions."
            )
        return cls(baseline, tuple(notes), lenient=bool(moved))

    @property
    def other_release(self) -> bool:
        """Whether the baseline was written under another release's rule and cases."""
        first_schema = any(not record.cases for record in self.baseline.records.values())
        return first_schema or self.baseline.versions.get("loss-oracle") not in (None, versions().get("loss-oracle"))

    def changes(self, run: Run) -> list[Change]:
        """How the `run` differs from what is accepted."""
        found = changes_in(run, self.baseline.records.get(run.key), other_release=self.other_release)
        return [each.tolerated("the record is of other versions") if self._excuses(each) else each for each in found]

    def _excuses(self, change: Change) -> bool:
        new_fault = change.kind in (ChangeKind.NEW, ChangeKind.WORSE) and change.finding and change.finding.fails
        return self.lenient and change.fails and not new_fault


def _listed(found: Mapping[str, str], names: Iterable[str]) -> str:
    return ", ".join(f"{name} {found.get(name, '(none)')}" for name in names)


def shown(path: Path) -> Path:
    """The `path` from the current folder, if it lies under that."""
    return path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path
