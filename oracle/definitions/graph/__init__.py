"""A torch or JAX function, recorded as a graph of primitives that runs on exact numbers and in float64."""
