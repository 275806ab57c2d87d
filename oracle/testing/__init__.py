"""Assertions for test suites, and the pytest plugin.

Every pytest run imports this package for the plugin, so `assert_matches` is imported only when it is asked for.
"""

from typing import Any


def __getattr__(name: str) -> Any:
    if name == "assert_matches":
        from oracle.testing.assertions import assert_matches

        return assert_matches
    raise AttributeError(f"module 'oracle.testing' has no attribute {name!r}")
