"""The JAX references, called like their torch functions: `oracle.reference.bce_with_logits(x, y)`.

They compute in the inputs' dtype and are meant for float64. They are differentiable, and can be jitted with the
options held static.
"""

from collections.abc import Callable
from typing import Any

from oracle.errors import OracleError
from oracle.lazy import jnp
from oracle.ops import OPS, find
from oracle.spec.arguments import bind
from oracle.spec.op import Op
from oracle.spec.units import column, divisor, flatten, split_shape, unflatten


def __getattr__(name: str) -> Callable[..., Any]:
    try:
        return _reference(find(name))
    except OracleError as error:
        raise AttributeError(str(error)) from None


def __dir__() -> list[str]:
    return sorted(OPS)


def _reference(op: Op) -> Callable[..., Any]:
    names = list(dict.fromkeys(each.name for overload in op.overloads for each in overload.parameters))

    def reference(*args: Any, **kwargs: Any) -> Any:
        if len(args) > len(names) or set(names[: len(args)]) & set(kwargs):
            raise TypeError(f"{op.name} takes each of {', '.join(names)} once")
        overload, tensors, options = bind(op, {**dict(zip(names, args, strict=False)), **kwargs}, jnp.asarray)
        assert overload.stable
        batch, _ = split_shape(overload.main, tensors[overload.main.name].shape, options)
        arrays = {name: flatten(overload.tensors[name], x, batch, options, jnp) for name, x in tensors.items()}
        results = overload.apply(overload.stable, {**options, **arrays})
        divisors = jnp.asarray(divisor(overload, arrays, options, batch, jnp), results.dtype)
        if overload.summed(options):
            return (results / divisors).sum() if divisors.ndim else results.sum() / divisors
        return unflatten(overload.result, results / column(divisors, results), batch, options, jnp)

    reference.__name__ = reference.__qualname__ = op.name
    reference.__doc__ = f"{op.name}({', '.join(names)})\n\n{op.formula}"
    return reference
