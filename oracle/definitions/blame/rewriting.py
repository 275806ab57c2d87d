"""Run a function with a part of its source rewritten. No file changes, and the function gets its own code back."""

import ast
import copy
import gc
import importlib
import linecache
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from types import CodeType, FunctionType
from typing import Any
from unittest import mock

from oracle.definitions.blame.rules import Matcher, Rewrite
from oracle.definitions.graph.source import Source, nested

#: So many rewrites are run for one finding.
_MOST_TRIALS = 8
_UPCAST = "_oracle_upcast"
Finder = Callable[[CodeType], list[FunctionType]]


@dataclass(frozen=True)
class Mend:
    """A change that was run, and after which the finding was gone."""

    text: str
    line: int


@lru_cache(maxsize=8)
def _around(text: str, line: int) -> ast.Module:
    """The file's `text`, without the statements and methods that do not hold the `line`."""
    scope = tree = ast.parse(text)
    while isinstance(scope, ast.Module | ast.ClassDef):
        scope.body = [each for each in scope.body if each.lineno <= line <= (each.end_lineno or 0)]
        scope = scope.body[0]  # type: ignore[assignment]
    return tree


def functions_of(code: CodeType) -> list[FunctionType]:
    """The live functions that run the `code`."""
    return [each for each in gc.get_referrers(code) if isinstance(each, FunctionType) and each.__code__ is code]


class Editor:
    """The function in which a `source` lies, as code of the `framework`."""

    def __init__(self, source: Source, framework: str, find: Finder) -> None:
        """`find` is `functions_of`. Raises `LookupError` if the function or its text is not to be found."""
        self._source, self._framework, code = source, framework, source.maker or source.code
        self._functions = find(code)
        try:
            self._tree = _around("".join(linecache.getlines(code.co_filename)), source.span[0])
        except SyntaxError as error:
            raise LookupError(code.co_filename) from error
        self._function = self._definition(self._tree)
        self._matcher = Matcher(self._function, self._functions[0].__globals__, framework)

    def _definition(self, tree: ast.AST) -> ast.FunctionDef | ast.Lambda:
        line, name = self._source.span[0], (self._source.maker or self._source.code).co_name
        found = [
            x
            for x in ast.walk(tree)
            if isinstance(x, ast.FunctionDef | ast.Lambda) and x.lineno <= line <= (x.end_lineno or 0)
        ]
        return [each for each in found if getattr(each, "name", "<lambda>") == name][-1]

    def mend(self, is_gone: Callable[[], bool]) -> Mend | None:
        """The first rewrite of an expression under which the finding `is_gone`."""
        line = self._source.span[0]
        forms = sorted(self._matcher.stable_forms(), key=lambda each: abs(each.old.lineno - line))
        # An expression may need all of its rewrites, as both logarithms of a cross-entropy do.
        outermost = [x for x in forms if not any(x.old in ast.walk(y.old) for y in forms if y is not x)]
        at_fault = self._at_fault()
        guards = [[guard] for expression in at_fault[:1] for guard in self._matcher.guards(expression)]
        stable = [[each] for each in forms[: _MOST_TRIALS // 2]] + ([outermost] if len(outermost) > 1 else [])
        # A branch of a `where` has the form that suits its own side, and only needs keeping from the other.
        is_branch = any(map(self._matcher.is_in_branch, at_fault[:1]))
        trials = [*guards[:_MOST_TRIALS], *stable] if is_branch else [*stable, *guards[:_MOST_TRIALS]]
        return self._first_mend(trials, is_gone)

    def other_default(self, is_gone: Callable[[], bool]) -> Mend | None:
        """The option under which the finding `is_gone`, of a library function whose default differs among libraries."""
        return self._first_mend([[each] for each in self._matcher.other_defaults()][:_MOST_TRIALS], is_gone)

    def _first_mend(self, trials: Sequence[Sequence[Rewrite]], is_gone: Callable[[], bool]) -> Mend | None:
        def mends(rewrites: Sequence[Rewrite]) -> bool:
            with self._running(self._rewritten(rewrites)) as is_running:
                return is_running and is_gone()

        if (needed := next(filter(mends, trials), None)) is None:
            return None
        for spare in needed[:_MOST_TRIALS] if len(needed) > 2 else ():
            fewer = [each for each in needed if each is not spare]
            needed = fewer if mends(fewer) else needed
        changes = (f"`{each.new}` for `{ast.unparse(each.old)}`" for each in needed)
        return Mend(f"write {' and '.join(changes)}", needed[0].old.lineno)

    def upcast(self, is_gone: Callable[[], bool]) -> Mend | None:
        """The cast of the function's 16-bit arguments to float32, if the finding `is_gone` with it."""
        tree, cast = copy.deepcopy(self._tree), dict[str, None]()
        function = self._definition(tree)
        if not isinstance(function, ast.FunctionDef):
            return None
        method = ".float()" if self._framework == "torch" else '.astype("float32")'

        def upcast(name: str, value: Any) -> Any:
            if "float16" not in str(getattr(value, "dtype", "")):
                return value
            cast[name] = None
            return value.float() if self._framework == "torch" else value.astype("float32")

        names = [each.arg for each in (*function.args.args, *function.args.kwonlyargs)]
        function.body[:0] = ast.parse("\n".join(f"{name} = {_UPCAST}({name!r}, {name})" for name in names)).body
        with self._running(tree, **{_UPCAST: upcast}) as is_running:
            if is_running and is_gone() and cast:
                casts = "; ".join(f"{name} = {name}{method}" for name in cast)
                return Mend(f"begin {function.name} with `{casts}`", self._source.span[0])
        return None

    def _at_fault(self) -> list[ast.expr]:
        return [x for x in ast.walk(self._function) if isinstance(x, ast.BinOp | ast.Call) and self._is_at_fault(x)]

    def _is_at_fault(self, expression: ast.expr) -> bool:
        _, last, _, end = self._source.span
        return (expression.end_lineno, expression.end_col_offset) == (last, end) and (
            expression.col_offset == self._source.span[2] or expression.lineno < self._source.span[0]
        )

    def _rewritten(self, rewrites: Sequence[Rewrite]) -> ast.Module:
        # The copy takes whatever its memo holds for a node in place of a copy of that node.
        memo = {id(each.old): ast.parse(each.new, mode="eval").body for each in rewrites}
        return copy.deepcopy(self._tree, memo)

    @contextmanager
    def _running(self, tree: ast.Module, **names: Any) -> Iterator[bool]:
        """Inside, the function runs its code from the `tree`. Yields False if that cannot be."""
        before = self._source.maker or self._source.code
        module = compile(ast.fix_missing_locations(tree), before.co_filename, "exec", dont_inherit=True)
        same = (
            x
            for x in nested(module)
            if (x.co_qualname, x.co_firstlineno) == (before.co_qualname, before.co_firstlineno)
        )
        if (after := next(same, None)) is None or after.co_freevars != before.co_freevars:
            yield False
            return
        names.setdefault(self._framework, importlib.import_module(self._framework))
        with mock.patch.dict(self._functions[0].__globals__, names):
            try:
                for function in self._functions:
                    function.__code__ = after
                yield True
            finally:
                for function in self._functions:
                    function.__code__ = before
