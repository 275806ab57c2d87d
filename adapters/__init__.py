"""Calls implementations: arrays in, values and derivatives out. No mathematics and no verdicts."""
