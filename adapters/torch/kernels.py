"""torch for a user's function, which may launch kernels of its own: in Triton, or through raw pointers."""

import contextlib
import functools
import inspect
import re
import sys
import traceback
from collections.abc import Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

from oracle.adapters.framework import Call, Wrapper
from oracle.adapters.torch import triton_interpreter as interpreting
from oracle.adapters.torch import variants as ways
from oracle.adapters.torch.eager import Torch
from oracle.spec import guard
from oracle.spec.case import Case, Variant
from oracle.spec.dtypes import DType
from oracle.spec.observation import Cost, Failure, Why

#: What the interpreter takes on one core: to start a call, for each step of a kernel, and for each element.
_START_SECONDS, _STEP_SECONDS, _ELEMENT_SECONDS = 4e-3, 3e-5, 2e-9
#: Each check of a kernel's memory accesses, with the message that it raises.
_MEMORY_CHECKS: dict[Call, re.Pattern[str]] = {
    interpreting.bounds_checked: re.compile(r"a Triton kernel \w+ out of bounds[\w; ]+"),
    interpreting.races_checked: re.compile(r"a Triton kernel has a race[\w:;,. ]+"),
}
_NOT_INTERPRETED = re.compile(r"[\w. ]+ not supported in interpreter mode|Unsupported data type")


class KernelTorch(Torch):
    """With fresh memory poisoned, and with Triton kernels interpreted unless they run on a GPU."""

    variants = Torch.variants | {Variant.GUARDED}
    companions = ("triton",)

    def __init__(self, device: str | None = None) -> None:
        super().__init__(device)
        #: The Python functions of the kernels that the interpreter has run.
        self._kernels: set[Call] = set()
        self._failed_checks: set[Call] = set()
        self._was_interpreting = False

    def poisons(self, case: Case) -> bool:
        # On a GPU the same setting also swaps some of torch's kernels, so there it is left to the guarded calls.
        return self.device == "cpu" or super().poisons(case)

    def wrappers(self, case: Case) -> list[Wrapper]:
        return [Wrapper(ways.on_copies)] if case.variant is Variant.GUARDED else super().wrappers(case)

    def _interprets(self) -> bool:
        triton = sys.modules.get("triton")
        # Triton has kept its settings in `knobs` since release 3.4.
        return (
            triton is not None and hasattr(triton, "knobs") and (self.device == "cpu" or triton.knobs.runtime.interpret)
        )

    def modes(self, case: Case) -> list[Call]:
        self._was_interpreting = self._interprets()
        mends = [interpreting.true_bfloat16, interpreting.interpreted_libdevice, *_MEMORY_CHECKS]
        triton = [interpreting.triton_interpreter, *mends, self._observed] if self._was_interpreting else []
        if not triton and "triton" in sys.modules:
            triton = [self._compilations_noted]
        return [*triton, ways.guard_values] if case.variant is Variant.GUARDED else triton

    def quoted_modes(self, case: Case) -> list[Call]:
        text = "".join(inspect.getsource(inspect.getmodule(each) or each) for each in self._kernels)
        is_needed = {
            interpreting.triton_interpreter: self._kernels,
            interpreting.true_bfloat16: case.dtype in (DType.FLOAT16, DType.BFLOAT16) or "tl.bfloat16" in text,
            interpreting.interpreted_libdevice: "libdevice" in text,
            **{check: check in self._failed_checks for check in _MEMORY_CHECKS},
        }
        triton: list[Call] = [mode for mode, needed in is_needed.items() if needed and self._kernels]
        return [*triton, ways.guard_values] if case.variant is Variant.GUARDED else triton

    @contextlib.contextmanager
    def _compilations_noted(self) -> Iterator[None]:
        """On a GPU, each new shape may cost a compilation or an autotuning run, so the cases should share shapes."""
        import triton

        def noted(kernel: Any, *args: Any, run: Call = triton.JITFunction.run, **kwargs: Any) -> Any:
            self.cost = Cost.JIT
            return run(kernel, *args, **kwargs)

        with patch.object(triton.JITFunction, "run", noted):
            yield

    @contextlib.contextmanager
    def _observed(self) -> Iterator[None]:
        """Note each kernel and each finished program, and spare the interpreter work that it repeats."""
        import triton.language as tl
        from triton.runtime import interpreter

        rewrite, set_index = interpreter.InterpretedFunction.rewrite, interpreter.InterpreterBuilder.set_grid_idx
        patch_language, unpatched = interpreter._patch_lang, SimpleNamespace(restore=lambda: None)

        def noted(kernel: Any) -> Any:
            if not kernel.fn.__module__.startswith("triton."):
                self._kernels.add(kernel.fn)
                self.runs_on = "Triton interpreter"
            return rewrite(kernel)

        def next_program(*args: Any) -> None:
            guard.progressed()
            set_index(*args)

        def counted(
            handle: Any, data: Any, *args: Any, make: Call = interpreter.TensorHandle.__init__, **kwargs: Any
        ) -> None:
            self.emulated_seconds += _STEP_SECONDS + data.size * _ELEMENT_SECONDS
            make(handle, data, *args, **kwargs)

        @functools.cache
        def patch_once() -> Any:
            # The interpreter would swap the whole language again for each call of tl.sum, which is most of its time.
            self.emulated_seconds += _START_SECONDS
            scope = patch_language(SimpleNamespace(__globals__={"tl": tl, "core": tl.core}))
            stack.callback((scope or unpatched).restore)
            return unpatched

        with (
            contextlib.ExitStack() as stack,
            patch.object(interpreter.InterpretedFunction, "rewrite", noted),
            patch.object(interpreter.InterpreterBuilder, "set_grid_idx", next_program),
            patch.object(interpreter.TensorHandle, "__init__", counted),
            patch.object(interpreter, "_patch_lang", lambda kernel: patch_once()),
        ):
            yield

    def declines(self, error: BaseException, case: Case) -> Failure | None:
        message = str(error)
        for check, pattern in _MEMORY_CHECKS.items():
            if found := pattern.search(message):
                self._failed_checks.add(check)
                return Failure(Why.RAISED, self._place_of(error) + found[0])
        if self._kernels and (found := _NOT_INTERPRETED.search(message)):
            return Failure(Why.REFUSED, f"Triton's interpreter cannot run it ({found[0].strip()})")
        if case.variant is Variant.GUARDED and "resize storage that is not resizable" in message:
            return Failure(Why.REFUSED, "it resizes a tensor, which leaves no place for guard values")
        return super().declines(error, case)

    def _place_of(self, error: BaseException) -> str:
        """The innermost line of a kernel that the `error` came through, as "in FILE:LINE, "."""
        while error.__cause__:
            error = error.__cause__
        files = {each.__code__.co_filename for each in self._kernels}
        frames = [each for each in traceback.extract_tb(error.__traceback__) if each.filename in files]
        return f"in {Path(frames[-1].filename).name}:{frames[-1].lineno}, " if frames else ""

    def adapts(self, error: BaseException) -> bool:
        """A function may import Triton only when it is called."""
        return (self._interprets() and not self._was_interpreting) or super().adapts(error)
