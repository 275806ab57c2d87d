"""Lets a record display itself in a notebook, without importing the views until it does."""

import importlib


class Displayed:
    def _repr_html_(self) -> str:
        return str(importlib.import_module("oracle.render.notebook").html_of(self))
