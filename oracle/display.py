"""How the records that users get show themselves.

A record knows no view. `oracle.render.records` fills the table of views, and the public names import it.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from enum import Enum, auto
from typing import Any


class View(Enum):
    TEXT = auto()
    NOTEBOOK = auto()
    PAGE = auto()
    DATAFRAME = auto()
    JUNIT = auto()
    MARKDOWN = auto()


#: For each view, the function that makes it from a record.
VIEWS: dict[View, Callable[[Any], Any]] = {}


def view(record: object, kind: View) -> Any:
    """The `record` as that `kind` of view."""
    return VIEWS[kind](record)


class Displayed:
    """A record that a notebook shows as HTML."""

    def _repr_html_(self) -> str:
        return str(view(self, View.NOTEBOOK))


class Printed(Displayed):
    """A record that prints as its command shows it."""

    def __repr__(self) -> str:
        return str(view(self, View.TEXT))


class Judged(Printed, ABC):
    """What a command ends with. It is true if it passed."""

    @property
    @abstractmethod
    def exit_code(self) -> int:
        """0 if it passed, 1 if it failed, and 2 if the check could not be made."""

    @property
    def passed(self) -> bool:
        """Whether the exit code is 0."""
        return self.exit_code == 0

    def __bool__(self) -> bool:
        return self.passed


class Reported(Judged):
    """A report, or a record that holds one."""

    def to_html(self) -> str:
        """One self-contained page."""
        return str(view(self, View.PAGE))

    def to_dataframe(self) -> Any:
        """A pandas DataFrame with a row per result."""
        return view(self, View.DATAFRAME)
