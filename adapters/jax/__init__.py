"""JAX: under jit or op by op, and the functions of jax.nn and optax."""
