"""Seeded cases that follow from an op's spec and a dtype."""
