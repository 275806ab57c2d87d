"""Results and findings as data. Nothing here imports a view."""
