"""The JAX references, called like their torch functions: `oracle.reference.bce_with_logits(x, y)`.

They compute in the inputs' dtype and are meant for float64. They are differentiable, and can be jitted with the
options held static.
"""

import inspect
from collections.abc import Callable
from typing import Any

from oracle.arguments import bind
from oracle.errors import OracleError
from oracle.lazy import jnp
from oracle.ops import OPS, find
from oracle.spec import Op, Option, Tensor
from oracle.units import column, divisor, flatten, split_shape, unflatten


def __getattr__(name: str) -> Callable[..., Any]:
    try:
        return _reference(find(name))
    except OracleError as error:
        raise AttributeError(str(error)) from None


def __dir__() -> list[str]:
    return sorted(OPS)


def _reference(op: Op) -> Callable[..., Any]:
    parameters = {each.name: _parameter(each) for form in reversed(op.forms) for each in form.parameters}
    order = dict.fromkeys(each.name for form in op.forms for each in form.parameters)
    signature = inspect.Signature([parameters[name] for name in order])

    def reference(*args: Any, **kwargs: Any) -> Any:
        form, tensors, options = bind(op, signature.bind(*args, **kwargs).arguments, jnp.asarray)
        assert form.stable
        batch, _ = split_shape(form.main, tensors[form.main.name].shape, options)
        arrays = {name: flatten(form.tensors[name], x, batch, options, jnp) for name, x in tensors.items()}
        results = form.apply(form.stable, {**options, **arrays})
        results = results / column(jnp.asarray(divisor(form, arrays, options, batch, jnp)), results)
        if form.summed(options):
            return (
                results.sum() if results.size else results.sum() / jnp.sum(divisor(form, arrays, options, batch, jnp))
            )
        return unflatten(form.result, results, batch, options, jnp)

    reference.__name__ = reference.__qualname__ = op.name
    reference.__doc__ = op.formula
    reference.__signature__ = signature  # type: ignore[attr-defined]
    return reference


def _parameter(spec: Tensor | Option) -> inspect.Parameter:
    absent = None if isinstance(spec, Tensor) and spec.optional else inspect.Parameter.empty
    default = spec.default if isinstance(spec, Option) else absent
    return inspect.Parameter(spec.name, inspect.Parameter.POSITIONAL_OR_KEYWORD, default=default)
