"""Derive ATen's backward op from a forward op."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from oracle.domains import COTANGENT
from oracle.exact import Real, gradient
from oracle.exact.number import real
from oracle.lazy import jax
from oracle.spec import REDUCTION_CODES, Batching, Form, Op, Option, Tensor, invoke

REDUCTION_CODE = Option("reduction", REDUCTION_CODES.index("mean"), (0, 2), required=True, closed=True)


def backward(
    forward: Op,
    name: str,
    signature: str,
    *,
    fixed: Mapping[str, Any] | None = None,
    extra: tuple[Tensor | Option, ...] = (),
    **changes: Any,
) -> Op:
    """`signature` lists ATen's arguments in order: the cotangent first, and `self` for the forward op's input.

    The result is the cotangent times the derivative of the branch that the forward definition takes, so at a kink
    it is ATen's choice of slope. Forward options that are not listed keep their defaults, or the values in `fixed`.
    `extra` declares arguments that the forward op lacks, and `changes` replaces fields of the form.
    """
    form = forward.forms[0]
    seed, *names = signature.split()
    main = form.main.name
    constants = {name: value for name, value in form.defaults.items() if name not in names} | dict(fixed or {})

    def renamed(function: Callable[..., Any]) -> Callable[..., Any]:
        return lambda **given: invoke(function, {**constants, **given, main: given.get("self")})

    def definition(**given: Any) -> Real:
        value = form.apply(form.definition, {**constants, **given, main: given["self"]})
        return gradient(real(value), [given["self"]], given[seed])[0]

    def stable(**given: Any) -> Any:
        assert form.stable
        function = form.stable
        _, pull = jax.vjp(lambda x: form.apply(function, {**constants, **given, main: x}), given["self"])
        return pull(given[seed])[0]

    def scale(order: int, **given: Any) -> Any:
        return renamed(form.scale)(order=order + 1, **given) if form.scale else 1

    definition.__doc__ = f"{seed} · d/d(self) of {forward.name}"
    declared: dict[str, Tensor | Option] = {
        **{key: replace(tensor, grad=False) for key, tensor in form.tensors.items()},
        **{key: replace(option, required=True) for key, option in form.options.items()},
        seed: replace(form.result, name=seed, domain=COTANGENT, batching=Batching.OUTPUT),
        "self": replace(form.main, name="self"),
        "reduction": REDUCTION_CODE,
        **{each.name: each for each in extra},
    }
    derived: Form = replace(
        form,
        parameters=tuple(declared[key] for key in (seed, *names)),
        definition=definition,
        stable=stable,
        landmarks=renamed(form.landmarks),
        divisor=renamed(form.divisor),
        scale=scale,
        output=form.main.core,
        order=1,
        backward=True,
        label="",
    )
    return Op(name, (replace(derived, **changes),), (f"{name}.default",))
