"""Assertions for test suites. The pytest plugin is in `plugin/`."""

from oracle.testing.assertions import assert_matches

__all__ = ["assert_matches"]
