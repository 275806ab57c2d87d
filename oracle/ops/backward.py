"""Derive ATen's backward op from a forward op."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from oracle.domains import COTANGENT
from oracle.exact import Real, gradient
from oracle.exact.number import real
from oracle.lazy import jax
from oracle.spec import REDUCTION_CODES, Batching, Form, Op, Option, Tensor, bounded, invoke

REDUCTION_CODE = Option("reduction", REDUCTION_CODES.index("mean"), (0, 2), required=True, closed=True)
GRAD_OUTPUT = Tensor("grad_output", COTANGENT)


def backward(
    forward: Op | Form,
    name: str,
    signature: str,
    *,
    input: str = "self",
    extra: tuple[Tensor | Option, ...] = (),
    **changes: Any,
) -> Op:
    """`signature` lists ATen's arguments in order: the cotangent first, and `input` for the forward op's input.

    The result is the cotangent times the derivative of the branch that the forward definition takes, so at a kink
    it is ATen's choice of slope. Forward options that are not listed keep their defaults. `extra` declares
    arguments that the forward op lacks, and `changes` replaces fields of each derived form.
    """
    forms = forward.forms if isinstance(forward, Op) else (forward,)
    derived = [replace(_derived(form, signature.split(), input, extra), **changes) for form in forms]
    return aten(name, *derived)


def aten(name: str, *forms: Form) -> Op:
    return Op(name, tuple(forms), (f"{name}.default",))


def of_output(output: Tensor, definition: Callable[..., Any], stable: Callable[..., Any], *options: Option) -> Form:
    """A backward op that is handed the forward op's output, and so has a formula of its own."""
    seed = replace(GRAD_OUTPUT, core=output.core, axes=output.axes)
    parameters: tuple[Tensor | Option, ...] = (seed, output, *options)
    return Form(parameters, definition, stable, scale=bounded, output=output.core, order=1, backward=True)


def _derived(form: Form, names: list[str], input: str, extra: tuple[Tensor | Option, ...]) -> Form:
    seed, main = names[0], form.main.name

    def forward_arguments(given: Mapping[str, Any], at: Any = None) -> dict[str, Any]:
        return {**dict.fromkeys(form.tensors), **form.defaults, **given, main: given.get(input) if at is None else at}

    def renamed(function: Callable[..., Any]) -> Callable[..., Any]:
        return lambda **given: invoke(function, forward_arguments(given))

    def definition(**given: Any) -> Real:
        value = real(form.apply(form.definition, forward_arguments(given)))
        return gradient(value, [given[input]], given[seed])[0]

    def stable(**given: Any) -> Any:
        function = form.stable
        assert function
        _, pull = jax.vjp(lambda x: form.apply(function, forward_arguments(given, x)), given[input])
        return pull(given[seed])[0]

    def scale(order: int, **given: Any) -> Any:
        return renamed(form.scale)(order=order + 1, **given) if form.scale else 1

    definition.__doc__ = f"{seed} · d/d({input}) of {(form.definition.__doc__ or '').splitlines()[0]}"
    declared: dict[str, Tensor | Option] = {
        **{key: replace(tensor, grad=False) for key, tensor in form.tensors.items()},
        **{key: replace(option, required=True) for key, option in form.options.items()},
        seed: replace(form.result, name=seed, domain=COTANGENT, batching=Batching.OUTPUT),
        input: replace(form.main, name=input),
        "reduction": REDUCTION_CODE,
        **{each.name: each for each in extra},
    }
    return replace(
        form,
        parameters=tuple(declared[key] for key in names),
        definition=definition,
        stable=stable,
        landmarks=renamed(form.landmarks),
        divisor=renamed(form.divisor),
        scale=scale,
        output=form.main.core,
        order=1,
        backward=True,
    )
