"""The CI gate: configuration, baselines, and what is new or worse."""
