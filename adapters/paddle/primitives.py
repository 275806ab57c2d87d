"""Paddle's functions as static programs of its primitive operators. Batch sizes are dynamic, unless asked otherwise."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import paddle

from oracle.adapters.framework import Call, Wrapper
from oracle.adapters.paddle.eager import Paddle
from oracle.spec.case import Case, Variant
from oracle.spec.observation import Cost, Refusal
from oracle.spec.quantity import Mode

#: What a decomposed program is made of. Any other operator is a fused kernel that Paddle left in place.
_PRIMITIVES = """
    abs add add_n all amax amin any arange argmax assert assign assign_value bitwise_and bitwise_not bitwise_or
    broadcast_shape cast ceil combine concat cos cumsum data divide elementwise_pow equal erf exp expand expm1 floor
    full full_int_array full_like full_with_tensor gather gather_nd greater_equal greater_than isinf isnan less_equal
    less_than log log1p logical_and logical_not logical_or matmul max maximum min minimum multiply not_equal pad pow
    prod put_along_axis reduce_as reshape rsqrt scale scatter scatter_nd_add shadow_output shape shape64 sigmoid sign
    sin slice split split_with_num sqrt square squeeze stack subtract sum take_along_axis tanh tile transpose unsqueeze
    where
"""


@contextlib.contextmanager
def primitives() -> Iterator[None]:
    """A context that decomposes operators. Without the flag, Paddle keeps a fused kernel under a dynamic shape."""
    from paddle.jit.dy2static.utils import prim_guard

    with prim_guard(), paddle.base.framework.flag_guard("FLAGS_prim_enable_dynamic", True):
        yield


def static(call: Call, shapes: Any, prepare: Call = lambda program, tensors: program) -> Call:
    """The `call` as a static program for tensors of the `shapes`. `prepare` may swap in one that is traced."""

    def run(*tensors: Any) -> Any:
        pairs = zip(shapes, tensors, strict=True)
        specs = [paddle.static.InputSpec(shape, x.dtype, stop_gradient=x.stop_gradient) for shape, x in pairs]
        program = paddle.jit.to_static(paddle.jit.not_to_static(call), specs, full_graph=True, backend=None)
        return prepare(program, tensors)(*tensors)

    return run


def declared_shapes(case: Case) -> list[list[int | None]]:
    """The shapes of the `case`'s tensors, with None for each axis that can vary. Sizes 0 and 1 affect broadcasting."""
    shapes = []
    for name, array in case.tensors.items():
        core = [axis % array.ndim for axis in case.overload.tensors[name].core_axes(array.ndim, case.options)]
        fixed = range(array.ndim) if case.variant is Variant.STATIC else core
        shapes.append([size if axis in fixed or size < 2 else None for axis, size in enumerate(array.shape)])
    return shapes


def operators(function: Any) -> list[str]:
    """The operators of the programs that a traced function runs."""
    layer = function.program_cache.last()[1][1]
    programs = (layer.train_program.forward_program, layer.train_program.backward_program)
    names = (op.name().partition(".")[2].rstrip("_") for program in programs for op in program.global_block().ops)
    return list(dict.fromkeys(names))


class PrimitivePaddle(Paddle):
    """Paddle as static programs of primitive operators."""

    variants = frozenset({Variant.PLAIN, Variant.STATIC, Variant.TRAINING, Variant.REPEATED})
    cost = Cost.JIT

    def __init__(self, device: str | None = None) -> None:
        super().__init__(device)
        self.programs: dict[str, Any] = {}

    def lacks(self, case: Case, mode: Mode) -> str | None:
        return "static programs have no double backward" if mode is Mode.HESS else super().lacks(case, mode)

    def modes(self, case: Case) -> list[Call]:
        return [primitives]

    def wrappers(self, case: Case) -> list[Wrapper]:
        return [Wrapper(static, (declared_shapes(case),))]

    def wrap(self, call: Call, case: Case, source: str) -> Call:
        shapes = declared_shapes(case)

        def cached(program: Any, tensors: Sequence[Any]) -> Any:
            key = repr((source, shapes, [(x.dtype, x.stop_gradient) for x in tensors]))
            if key not in self.programs:
                _trace(program, tensors)
                self.programs[key] = program
            return self.programs[key]

        return static(call, shapes, cached)


def _trace(program: Any, tensors: Sequence[Any]) -> None:
    try:
        program.get_concrete_program(*tensors)
    except Exception as error:
        # Paddle puts a traceback before the cause.
        cause = str(error).strip().rpartition("\n\n")[2].strip().partition("\n")[0]
        # A TypeError is how static programs decline a dtype, or a branch on values.
        kind = Refusal if isinstance(error, TypeError) else RuntimeError
        raise kind(f"Paddle cannot make it a static program: {cause}") from error
    if fused := [name for name in operators(program) if name not in _PRIMITIVES.split()]:
        raise Refusal(f"Paddle has no decomposition of {fused[0]}")
