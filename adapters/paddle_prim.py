"""Paddle's functions as static programs of its primitive operators. Batch sizes are dynamic, unless asked otherwise."""

import contextlib
import textwrap
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

import paddle

from oracle.adapters.base import assemble, plain_source
from oracle.adapters.callee import defined
from oracle.adapters.paddle_eager import PaddleAdapter
from oracle.spec.case import Case, Variant
from oracle.spec.observation import Cost
from oracle.spec.quantity import Mode, Quantity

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
    """Without the flag, Paddle keeps the fused kernel wherever a shape is dynamic."""
    from paddle.jit.dy2static.utils import prim_guard

    with prim_guard(), paddle.base.framework.flag_guard("FLAGS_prim_enable_dynamic", True):
        yield


def static(call: Any, shapes: Any, tensors: Any) -> Any:
    """Traced as it stands: the call has no control flow of its own to convert."""
    pairs = zip(shapes, tensors, strict=True)
    specs = [paddle.static.InputSpec(shape, x.dtype, stop_gradient=x.stop_gradient) for shape, x in pairs]
    return paddle.jit.to_static(paddle.jit.not_to_static(call), specs, full_graph=True, backend=None)


def declared_shapes(case: Case) -> list[list[int | None]]:
    """None for each batch axis that can vary. Sizes 0 and 1 stay, as they change how tensors broadcast."""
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


class PrimAdapter(PaddleAdapter):
    variants = frozenset({Variant.PLAIN, Variant.STATIC, Variant.TRAINING, Variant.REPEATED})
    lacking: ClassVar[dict[Mode, str]] = {**PaddleAdapter.lacking, Mode.HESS: "static programs have no double backward"}
    cost = Cost.JIT

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.programs: dict[str, Any] = {}

    def call(self, case: Case, tensors: Sequence[Any]) -> Any:
        source, shapes = self.callee.spelled(case), declared_shapes(case)
        key = repr((source, shapes, [(x.dtype, x.stop_gradient) for x in tensors]))
        with primitives():
            if key not in self.programs:
                function = static(defined(f"{self.callee.preamble}\n{source}", "call"), shapes, tensors)
                self._trace(function, case, tensors)
                self.programs[key] = function
            return self.programs[key](*tensors)

    def _trace(self, function: Any, case: Case, tensors: Sequence[Any]) -> None:
        try:
            function.get_concrete_program(*tensors)
        except Exception as error:
            # Paddle puts a traceback before the cause.
            cause = str(error).strip().rpartition("\n\n")[2].strip().partition("\n")[0]
            # A TypeError is how static programs decline a dtype, or a branch on values.
            kind = NotImplementedError if isinstance(error, TypeError) else RuntimeError
            raise kind(f"Paddle cannot make it a static program: {cause}") from error
        if fused := [name for name in operators(function) if name not in _PRIMITIVES.split()]:
            raise NotImplementedError(f"Paddle has no decomposition of {fused[0]}")

    def snippet(self, case: Case, quantity: Quantity) -> tuple[str, str]:
        setup, body = super().snippet(case, quantity)
        wrap = f"call = static(call, {declared_shapes(case)}, [{', '.join(case.tensors)}])"
        setup = assemble(["import contextlib"], setup.strip(), plain_source(primitives), plain_source(static), wrap)
        return setup, f"with primitives():\n{textwrap.indent(body, '    ')}"
