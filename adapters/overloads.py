"""Whether a user's function has an overload at all, such as cross-entropy with probabilities in place of indices.

A function that lacks one is not at fault. A function that has code for one, and fails in that code, is.
"""

import contextlib
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from types import CodeType, FrameType
from typing import Any

import numpy as np

from oracle.adapters.adapter import FrameworkAdapter
from oracle.adapters.framework import raising_module
from oracle.adapters.frameworks import registered
from oracle.spec.case import Case
from oracle.spec.observation import Failure, Reading, Why
from oracle.spec.quantity import VALUE

#: What Python raises for a slip of the pen, and a framework does not raise for a tensor of the wrong kind.
_SLIPS = (NameError, AttributeError)


@dataclass(frozen=True)
class Trial:
    """An ordinary call of one overload, and its result."""

    adapter: FrameworkAdapter
    case: Case
    result: Reading | Failure

    @property
    def raised(self) -> bool:
        """Whether it failed, and another dtype, device or framework is worth trying. After a crash none is."""
        return isinstance(self.result, Failure) and self.result.why is not Why.CRASHED

    @property
    def fits(self) -> bool:
        """Whether it returned per-element losses or one number."""
        shapes = ((), self.case.batch, self.case.shape(VALUE))
        return isinstance(self.result, Reading) and self.result.array.shape in shapes


@dataclass
class _Path:
    """The instructions of the implementation's own code that a call ran."""

    ran: set[tuple[CodeType, int]] = field(default_factory=set)
    #: The last exception in that code, and the instructions that it passed through.
    error: BaseException | None = None
    failed: set[tuple[CodeType, int]] = field(default_factory=set)

    def trace(self, frame: FrameType, event: str, argument: Any) -> Any:
        if event == "call":
            if not _is_own_code(frame.f_globals.get("__name__")):
                return None
            # Python 3.13 traces a frame's instructions only if it has its trace function first.
            frame.f_trace = self.trace
            frame.f_trace_opcodes = True
        if event == "exception" and not isinstance(argument[1], StopIteration | GeneratorExit):
            if argument[1] is not self.error:
                self.error, self.failed = argument[1], set()
            self.failed.add((frame.f_code, frame.f_lasti))
        elif event == "opcode":
            self.ran.add((frame.f_code, frame.f_lasti))
        return self.trace


def lacks_overload(trial: Trial, others: Sequence[Trial], *, is_first: bool) -> bool:
    """Whether the function simply does not have the `trial`'s overload, given the trials of the op's `others`.

    `is_first` says whether it is the op's usual overload, which a function is taken to have unless another works.
    """
    result, overload = trial.result, trial.case.overload
    if isinstance(result, Failure) and result.why is not Why.RAISED:
        return False
    working = next((each for each in others if each.fits), None)
    if working is None:
        # It fails on every overload, and the first will say so.
        return not is_first and not trial.fits
    if is_first:
        own_options = set(overload.optional).difference(*(each.case.overload.optional for each in others))
        if overload.selectors or isinstance(result, Reading) or own_options & trial.adapter.offer.accepts:
            return False
    if trial.fits and not _misreads_probabilities(trial, working):
        return False
    path, usual = _path_of(trial), _path_of(working).ran
    if isinstance(result, Reading):
        return path.ran <= usual
    if path.error is None or _is_own_code(raising_module(path.error)):
        return True
    # Other code alone is no proof: a branch that flattens (batch, sequence) labels is taken for probabilities too.
    return _places(path.failed) <= _places(usual) and (path.ran <= usual or not isinstance(path.error, _SLIPS))


def _places(instructions: set[tuple[CodeType, int]]) -> set[object]:
    """Where the `instructions` are in the source. Python may trace a call at one instruction and raise at the next."""
    positions = {code: list(code.co_positions()) for code, _ in instructions}
    return {(code, positions[code][offset // 2]) for code, offset in instructions}


def _misreads_probabilities(trial: Trial, working: Trial) -> bool:
    """Whether one-hot probabilities give another result than the class indices that they stand for.

    A function for indices that is handed probabilities may cast them, or read their memory as labels, with no error.
    """
    soft, hard = trial.case, working.case
    name = soft.overload.labels.name if soft.overload.labels else ""
    if name not in hard.tensors or hard.overload.tensors[name].real or soft.batch != hard.batch:
        return False
    probabilities = soft.units.arrays[name]
    labels = np.arange(len(probabilities)) % probabilities.shape[-1]
    one_hot = soft.units.updated({name: np.eye(probabilities.shape[-1])[labels]})
    indices = hard.units.updated({**{x: y for x, y in soft.units.tensors.items() if x in hard.tensors}, name: labels})
    first = trial.adapter.sample(soft.with_units(one_hot, soft.batch))
    second = working.adapter.sample(hard.with_units(indices, hard.batch))
    if not (isinstance(first, Reading) and isinstance(second, Reading)):
        return False
    # The margin is for 16 bits.
    return first.array.shape != second.array.shape or not np.allclose(first.values, second.values, 0.03, 0.01)


def _is_own_code(module: str | None) -> bool:
    package = (module or "oracle").partition(".")[0]
    return package not in (*registered(), "jaxlib", "ml_dtypes", "oracle", "triton", *sys.stdlib_module_names)


def _path_of(trial: Trial) -> _Path:
    adapter, path, before = trial.adapter, _Path(), sys.gettrace()
    # A new adapter has no compiled program that would skip the function's Python.
    fresh = FrameworkAdapter(adapter.framework, adapter.callee, adapter.offer)
    with _uncompiled():
        # Python 3.12 traces instructions only if some frame has asked for that beforehand.
        sys._getframe().f_trace_opcodes = True
        sys.settrace(path.trace)
        try:
            fresh.sample(trial.case)
        finally:
            sys.settrace(before)
    return path


@contextlib.contextmanager
def _uncompiled() -> Iterator[None]:
    """The function's own `jax.jit` or `torch.compile` would skip its Python too."""
    with contextlib.ExitStack() as stack:
        if "jax" in sys.modules:
            stack.enter_context(sys.modules["jax"].disable_jit())
        if "torch._dynamo" in sys.modules:
            stack.enter_context(sys.modules["torch"].compiler.set_stance("force_eager"))
        yield
