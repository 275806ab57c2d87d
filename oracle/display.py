"""What the records that users get have in common. Views are imported only when a record is shown."""

import importlib
from abc import ABC, abstractmethod
from typing import Any


class Displayed:
    def _repr_html_(self) -> str:
        return str(importlib.import_module("oracle.render.notebook").html_of(self))


class Judged(Displayed, ABC):
    """What a command ends with. It is true if it passed."""

    @property
    @abstractmethod
    def exit_code(self) -> int: ...

    @property
    def passed(self) -> bool:
        return self.exit_code == 0

    def __bool__(self) -> bool:
        return self.passed


class Reported(Judged):
    """A report, or a record that holds one."""

    def to_html(self) -> str:
        """One self-contained page."""
        return str(importlib.import_module("oracle.render.html").page(self))

    def to_dataframe(self) -> Any:
        """A pandas DataFrame with a row per result."""
        return importlib.import_module("oracle.render.notebook").dataframe(self)
