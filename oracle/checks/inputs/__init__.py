"""Judging a user's own tensors."""
