"""torch: eager, compiled and decomposed, and its own functions for the ops."""
