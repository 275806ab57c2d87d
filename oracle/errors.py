"""The one error that means "the check could not be made"."""

import difflib
from collections.abc import Iterable


class OracleError(Exception):
    """Its message is one line that gives the cause and the remedy."""


def unknown(kind: str, name: str, known: Iterable[str], remedy: str = "") -> OracleError:
    """The error for a misspelt name."""
    names = list(known)
    if close := difflib.get_close_matches(name.lower(), names, n=1):
        remedy = f"did you mean {close[0]!r}?"
    return OracleError(f"no {kind} {name!r}; {remedy or 'choose from ' + ', '.join(names)}")


def summary(error: BaseException) -> str:
    """Someone else's exception, as one bounded line."""
    lines = str(error).strip().splitlines()
    return f"{type(error).__name__}: {lines[0][:300]}" if lines else type(error).__name__
