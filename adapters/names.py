"""The names of variables in the source that adapters run and that snippets quote."""

import keyword
import re
from functools import cache

#: What a snippet defines for itself.
OWN = frozenset(
    {"call", "vjp", "jvp", "pull", "measure", "gradient", "result", "cotangent", "direction", "observed", "before"}
)
#: What a snippet imports, or takes from Python.
_USED = frozenset(
    {"function", "implementation", "module", "np", "F", "torch", "jax", "jnp", "paddle", "float", "print", "tuple"}
)


@cache
def variable(argument: str) -> str:
    """The variable for the tensor `argument`: its own name, unless that would hide another."""
    name = re.sub(r"\W|^(?=\d)", "_", argument)
    return f"{name}_" if name in OWN | _USED or keyword.iskeyword(name) else name
