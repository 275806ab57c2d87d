"""Lets a record display and export itself, without importing the views until it does."""

import importlib
from typing import Any


class Displayed:
    def _repr_html_(self) -> str:
        return str(importlib.import_module("oracle.render.notebook").html_of(self))


class Reported(Displayed):
    """A report, or a record that holds one."""

    def to_html(self) -> str:
        """One self-contained page."""
        return str(importlib.import_module("oracle.render.html").page(self))

    def to_dataframe(self) -> Any:
        """A pandas DataFrame with a row per result."""
        return importlib.import_module("oracle.render.notebook").dataframe(self)
