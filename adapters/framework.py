"""What an array library must supply so that functions written in it can be checked."""

import dis
import traceback
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any, ClassVar, NamedTuple, TypeAlias

from oracle.spec.case import Case, Variant
from oracle.spec.dtypes import Array
from oracle.spec.observation import Cost, Failure
from oracle.spec.quantity import Mode

Call: TypeAlias = Callable[..., Any]


class Wrapper(NamedTuple):
    """`function(call, *arguments)` stands in for the call. A snippet writes the arguments with `repr`."""

    function: Call
    arguments: tuple[Any, ...] = ()


class Framework(ABC):
    """An array library on one device. Each adapter has an instance of its own.

    Snippets quote the source of `vjp`, `jvp`, `copying`, the layouts, the wrappers and the modes. So each of those is
    a plain function that uses no global name beyond those that `imports` binds.
    """

    #: The top-level package of the library.
    package: ClassVar[str]
    #: Other packages whose errors `declines` knows.
    companions: ClassVar[tuple[str, ...]] = ()
    imports: ClassVar[tuple[str, ...]] = ()

    #: `vjp(function, *inputs)` returns the output and `pull`. `pull(cotangent)` casts the cotangent to the output's
    #: dtype, and returns a gradient for each input. None if the library has values only.
    vjp: Call | None = None
    #: `jvp(function, input, direction)` returns the output's change. None if the library has no forward mode.
    jvp: Call | None = None
    #: `vmap(function)` maps it over the first axis of each argument. None if the library cannot.
    vmap: Call | None = None
    #: Whether it records a graph as it runs. If so, `pull` takes `retain_graph` and `create_graph`.
    records_graph: ClassVar[bool] = False
    #: Whether a function can write into its arrays.
    mutable: ClassVar[bool] = True

    #: The ways of making a call that it has.
    variants: ClassVar[frozenset[Variant]] = frozenset({Variant.PLAIN, Variant.REPEATED, Variant.TILED})
    #: For a variant, the function that lays an array out in that way.
    layouts: ClassVar[Mapping[Variant, Call]] = {}
    #: `copying(call)` makes the call on copies, if autodiff forbids writing into the arrays themselves.
    copying: Call | None = None

    #: The module whose functions work on its arrays as NumPy's do. With one, a sweep is screened on the device.
    xp: ClassVar[Any] = None
    cost = Cost.NOTHING
    #: Source for the decorator that `compile` applies. If there is one, a case's quantities share one program.
    compiler = ""
    #: Whether an `unoptimized` case is any cheaper.
    skips_optimizing = False
    #: What its calls have cost in an interpreter of GPU kernels, by a count of the steps. Unlike a clock's time that is
    #: the same on every run, and so are the cases that fit a budget.
    emulated_seconds = 0.0

    def __init__(self, device: str | None = None) -> None:
        """`device` is "cpu" or "cuda", or None if the user named none. Raises `OracleError` if it is not there."""
        self.device = self.runs_on = device or "cpu"

    @classmethod
    def has_gpu(cls) -> bool:
        """Whether it can run on "cuda"."""
        return False

    @property
    def is_remote(self) -> bool:
        """Whether its arrays lie in other memory than the host's."""
        return self.device != "cpu"

    def computing(self) -> AbstractContextManager[Any]:
        """The context in which `xp` has float64."""
        return nullcontext()

    @abstractmethod
    def from_numpy(self, array: Array) -> Any:
        """The contiguous `array` on the device, bit for bit. The result may share its memory."""

    @abstractmethod
    def to_numpy(self, array: Any) -> Array | None:
        """The library's `array` in its own dtype, or None if it is something else. The result may share its memory."""

    @abstractmethod
    def literal(self, numbers: str, dtype: str) -> str:
        """Source for an array of the `dtype` on the device. `numbers` is source for lists or for a NumPy array."""

    def running(self, case: Case) -> AbstractContextManager[Any]:
        """The context in which the `case`'s arrays are made and used."""
        return nullcontext()

    def setup(self, case: Case) -> list[str]:
        """The statements that do for a new process what `running` does for the `case`."""
        return []

    def modes(self, case: Case) -> list[Call]:
        """The functions that make the contexts in which the `case`'s calls are made, outermost first."""
        return []

    def quoted_modes(self, case: Case) -> list[Call]:
        """Those of the `modes` that can have changed a result. A snippet leaves the others out."""
        return self.modes(case)

    def layout(self, case: Case, key: str) -> Call | None:
        """The function that lays out the `case`'s array under `key`, or None if it stays contiguous."""
        if case.variant is Variant.MISMATCHED and key != case.overload.main.name:
            return None
        return self.layouts.get(case.variant)

    def wrappers(self, case: Case) -> list[Wrapper]:
        """What goes around the `case`'s call, innermost first."""
        return []

    def wrap(self, call: Call, case: Case, source: str) -> Call:
        """The `call` inside the `case`'s wrappers. Calls with the same `source` may share a compilation."""
        for function, arguments in self.wrappers(case):
            call = function(call, *arguments)
        return call

    def compile(self, program: Call, case: Case) -> Call:
        """The `program`, compiled for the `case` and others like it. Only used if there is a `compiler`."""
        return program

    def lacks(self, case: Case, mode: Mode) -> str | None:
        """The reason why it cannot give this `mode` of the `case`, if that is known without trying."""
        return f"{self.package} has no forward mode" if mode is Mode.JVP and self.jvp is None else None

    def declines(self, error: BaseException, case: Case) -> Failure | None:
        """A failure if the library's `error` on the `case` only says that it has no such dtype or derivative.

        Errors that other code raised with a `raise` or an `assert` are never passed here. Recognise messages
        narrowly, since whatever is recognised is not held against the implementation.
        """
        return None

    def adapts(self, error: BaseException) -> bool:
        """Change how calls are made if that avoids the `error`, and return whether anything changed."""
        return False


def raising_module(error: BaseException) -> str | None:
    """The module whose `raise` or `assert` made the `error`. None if compiled code or Python itself raised it."""
    last = error.__traceback__
    while last and last.tb_next:
        last = last.tb_next
    if last is None or dis.opname[last.tb_frame.f_code.co_code[last.tb_lasti]] != "RAISE_VARARGS":
        return None
    return str(last.tb_frame.f_globals.get("__name__"))


def passed_through(error: BaseException, function: str) -> bool:
    """Whether the `error`'s traceback has a frame of a function with this name."""
    return any(frame.f_code.co_name == function for frame, _ in traceback.walk_tb(error.__traceback__))
