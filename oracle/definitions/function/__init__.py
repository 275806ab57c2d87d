"""A plain torch or JAX function and an example of its arguments, turned into an op."""
