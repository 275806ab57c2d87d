"""Holds an implementation's results against the expected ones, and turns the differences into findings."""
