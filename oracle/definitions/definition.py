"""A user's definition as a request names it. It travels to workers, each of which builds its op once."""

import contextlib
import sys
import uuid
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from oracle.adapters import state
from oracle.adapters.callables import plain
from oracle.adapters.loading import Loaded, anchored, load
from oracle.adapters.quoting import file_source
from oracle.adapters.tensor_files import read_tensors
from oracle.definitions.function.calling import OUTPUT
from oracle.definitions.function.example import Example, by_name, typed_in
from oracle.definitions.function.op import function_op
from oracle.errors import OracleError, summary
from oracle.spec.domains import REAL
from oracle.spec.op import Op, Options
from oracle.spec.quantity import COTANGENT, direction

#: The ops that this process has built, the latest last.
_built: dict[str, Op] = {}
_MOST_BUILT = 8


@dataclass(frozen=True, eq=False)
class Definition:
    """A function with its example, or the FILE.py:NAME of a function or of an op."""

    function: Callable[..., Any] | str
    #: Arguments by name or in order, a function that returns them, a FILE.py:NAME of either, or a batch file.
    example: Any = None
    domains: Mapping[str, Any] = field(default_factory=dict)
    #: Values that take the place of the example's constants.
    pins: Options = field(default_factory=dict)
    #: Where relative paths start.
    root: Path = field(default_factory=Path.cwd)
    _token: str = field(default_factory=lambda: uuid.uuid4().hex, repr=False)

    def __str__(self) -> str:
        return self.function if isinstance(self.function, str) else self.op.name

    @property
    def op(self) -> Op:
        """The op that it defines."""
        if self._token not in _built:
            _built[self._token] = self._build()
            for token in list(_built)[:-_MOST_BUILT]:
                del _built[token]
        return _built[self._token]

    def of_call(self, arguments: Mapping[str, Any]) -> tuple[Op, dict[str, Any]]:
        """The op for one call, whose `arguments` are numbers, lists or tensors; and that call in the op's own terms.

        A function's call is its own example.
        """
        loaded = self._loaded()
        if isinstance(loaded.value, Op):
            return self._build(), dict(arguments)
        seeds = {key: x for key, x in arguments.items() if key == COTANGENT or key.startswith(direction(""))}
        pins = {key: x for key, x in arguments.items() if key == OUTPUT}
        signature, own = plain(loaded).signature, {k: x for k, x in arguments.items() if k not in (*seeds, *pins)}
        given = typed_in(signature, {**by_name(signature, self._arguments() or {}), **own})
        tensors = Example.of(loaded.value, signature, given, {}).tensors
        reals = {name: REAL for name, each in tensors.items() if each.array.dtype.kind == "f"}
        op = function_op(loaded, self.function, given, reals, pins, as_given=True)
        return op, {**{name: each.array for name, each in tensors.items()}, **seeds}

    def _loaded(self) -> Loaded:
        if isinstance(self.function, str):
            return load(self.function, self.root)
        return Loaded(self.function, "", "", state.chosen_in(file_source(self.function)))

    def _build(self) -> Op:
        loaded = self._loaded()
        if not isinstance(loaded.value, Op):
            return function_op(loaded, self.function, self._arguments(), self.domains, self.pins)
        if self.example is not None or self.domains:
            raise OracleError(f"{self.function} declares its own arguments; drop the example and the domains")
        return loaded.value

    def _arguments(self) -> Any:
        given = self.example
        if isinstance(given, str) and ":" in given and not (self.root / given).exists():
            given = load(given, self.root).value
        if isinstance(given, str | Path):
            content = read_tensors(self.root / Path(given).expanduser())
            # NumPy's files hold a number or a word as an array with no axes.
            return {key: x.item() if isinstance(x, np.ndarray) and not x.ndim else x for key, x in content.items()}
        try:
            with _seeded():
                return given() if callable(given) else given
        except Exception as error:
            raise OracleError(
                f"the example raised {summary(error)}; make it return the function's arguments"
            ) from error

    def anchored(self) -> "Definition":
        """The same definition with its file's whole path, which is checked. Nothing is imported."""
        return replace(self, function=anchored(self.function, self.root)) if isinstance(self.function, str) else self


@contextlib.contextmanager
def _seeded() -> Iterator[None]:
    """A random example is the same in every run and worker, and the program's own generators stay as they are."""
    torch, before = sys.modules.get("torch"), np.random.get_state()
    with torch.random.fork_rng([]) if torch else contextlib.nullcontext():
        np.random.seed(0)
        if torch:
            torch.default_generator.manual_seed(0)
        try:
            yield
        finally:
            np.random.set_state(before)
