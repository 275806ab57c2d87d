"""Tell from a worker's stack what its time goes to, so that the time limit is charged only for a user's own code."""

import itertools
import traceback
from collections.abc import Sequence
from types import FrameType

from oracle.adapters.modules import is_users_file

#: The modules in which libraries compile a kernel, or try out its configurations.
_COMPILERS = (
    "cupy.cuda.compiler",
    "jax._src.compiler",
    "jax._src.interpreters.mlir",
    "numba.core",
    "paddle.jit",
    "torch._dynamo.convert_frame",
    "torch._inductor.compile_fx",
    "torch.utils.cpp_extension",
    "triton.compiler",
    "triton.runtime.build",
    "triton.testing",
)


def stack_above(top: FrameType, base: FrameType) -> list[FrameType]:
    """The frames from the `top` of a stack down to its `base`, which is left out."""
    frames = (frame for frame, _ in traceback.walk_stack(top))
    return list(itertools.takewhile(lambda frame: frame is not base, frames))


def is_preparing(stack: Sequence[FrameType]) -> bool:
    """Whether the `stack`, innermost frame first, is importing or compiling."""
    if any(frame.f_code.co_name == "<module>" or "importlib._bootstrap" in frame.f_code.co_filename for frame in stack):
        return True
    # A compiler that traces calls the user's function, and a loop in there is the user's.
    inner = itertools.takewhile(lambda frame: not is_users_file(frame.f_code.co_filename), stack)
    return any(str(frame.f_globals.get("__name__")).startswith(_COMPILERS) for frame in inner)


def users_frame(stack: Sequence[FrameType]) -> FrameType | None:
    """The outermost frame of a user's file in the `stack`, which stays the same for as long as their function runs."""
    return next((frame for frame in reversed(stack) if is_users_file(frame.f_code.co_filename)), None)
