"""Derive ATen's backward op from a forward op."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from oracle.exact import Real, gradient
from oracle.exact.number import real
from oracle.lazy import jax
from oracle.spec.domains import COTANGENT
from oracle.spec.op import REDUCTION_CODES, Batching, Op, Option, Overload, Tensor, invoke

REDUCTION_CODE = Option("reduction", REDUCTION_CODES.index("mean"), (0, 2), required=True, closed=True)
GRAD_OUTPUT = Tensor("grad_output", COTANGENT)


def backward(
    forward: Op | Overload,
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
    overloads = forward.overloads if isinstance(forward, Op) else (forward,)
    derived = [replace(_derived(overload, signature.split(), input, extra), **changes) for overload in overloads]
    return aten(name, *derived)


def aten(name: str, *overloads: Overload) -> Op:
    return Op(name, tuple(overloads), (f"{name}.default",))


def of_output(output: Tensor, definition: Callable[..., Any], stable: Callable[..., Any], *options: Option) -> Overload:
    """A backward op that is handed the forward op's output, and so has a formula of its own."""
    seed = replace(GRAD_OUTPUT, core=output.core, axes=output.axes)
    parameters: tuple[Tensor | Option, ...] = (seed, output, *options)
    return Overload(parameters, definition, stable, output=output.core, order=1, backward=True)


def _derived(overload: Overload, names: list[str], input: str, extra: tuple[Tensor | Option, ...]) -> Overload:
    seed, main = names[0], overload.main.name

    def forward_arguments(given: Mapping[str, Any], at: Any = None) -> dict[str, Any]:
        return {
            **dict.fromkeys(overload.tensors),
            **overload.defaults,
            **given,
            main: given.get(input) if at is None else at,
        }

    def renamed(function: Callable[..., Any]) -> Callable[..., Any]:
        return lambda **given: invoke(function, forward_arguments(given))

    def definition(**given: Any) -> Real:
        value = real(overload.apply(overload.definition, forward_arguments(given)))
        return gradient(value, [given[input]], given[seed])[0]

    def stable(**given: Any) -> Any:
        function = overload.stable
        assert function
        _, pull = jax.vjp(lambda x: overload.apply(function, forward_arguments(given, x)), given[input])
        return pull(given[seed])[0]

    definition.__doc__ = f"{seed} · d/d({input}) of {(overload.definition.__doc__ or '').splitlines()[0]}"
    declared: dict[str, Tensor | Option] = {
        **{key: replace(tensor, grad=False) for key, tensor in overload.tensors.items()},
        **{key: replace(option, required=True) for key, option in overload.options.items()},
        seed: replace(overload.result, name=seed, domain=COTANGENT, batching=Batching.OUTPUT),
        input: replace(overload.main, name=input),
        "reduction": REDUCTION_CODE,
        **{each.name: each for each in extra},
    }
    return replace(
        overload,
        parameters=tuple(declared[key] for key in names),
        definition=definition,
        stable=stable,
        landmarks=renamed(overload.landmarks),
        divisor=renamed(overload.divisor),
        output=overload.main.core,
        order=1,
        backward=True,
    )
