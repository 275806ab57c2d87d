"""Source that recreates a live function in a snippet."""

import ast
import functools
import inspect
import sys
import textwrap
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from oracle.literals import source
from oracle.loading import Loaded, file_preamble, module_preamble


def quote(function: Any) -> Loaded:
    """By import if it can be imported; else, as for a notebook's cell, by its source and that of all it uses."""
    if isinstance(function, functools.partial) and all(map(_is_plain, (*function.args, *function.keywords.values()))):
        inner = quote(function.func)
        parts = [
            inner.expression,
            *map(source, function.args),
            *(f"{k}={source(v)}" for k, v in function.keywords.items()),
        ]
        return Loaded(function, f"functools.partial({', '.join(parts)})", f"import functools\n{inner.preamble}")
    if isinstance(owner := getattr(function, "__self__", None), type):
        inner = quote(owner)
        return Loaded(function, f"{inner.expression}.{function.__name__}", inner.preamble)
    if located := _importable(function):
        return Loaded(function, f"module.{located[1]}", located[0])
    blocks: dict[str, str] = {}
    _define("implementation", function, blocks)
    return Loaded(function, "implementation", "\n\n".join(filter(None, blocks.values())))


def _is_plain(value: object) -> bool:
    if type(value) in (tuple, list):
        return all(map(_is_plain, value))  # type: ignore[call-overload]
    return value is None or type(value) in (bool, int, float, str)


def _importable(value: Any) -> tuple[str, str] | None:
    """The preamble that imports its module, and its name there."""
    origin = getattr(value, "_init_fn", value)
    module, name = sys.modules.get(getattr(origin, "__module__", None) or ""), getattr(origin, "__name__", "")
    if module is None or module.__name__ == "__main__" or getattr(module, name, None) is not value:
        return None
    path = getattr(module, "__file__", None)
    if path and Path(path).stem not in (module.__name__.rpartition(".")[2], "__init__") and path.endswith(".py"):
        return file_preamble(Path(path)), name
    return module_preamble(module), name


def _define(name: str, value: Any, blocks: dict[str, str]) -> None:
    """Add source that binds `name` to the value, after whatever that source uses."""
    if name in blocks:
        return
    blocks[name] = ""
    text = _statement(name, value, blocks)
    del blocks[name]
    blocks[name] = text


def _statement(name: str, value: Any, blocks: dict[str, str]) -> str:
    if isinstance(value, ModuleType):
        return f"import {value.__name__}" + f" as {name}" * (name != value.__name__)
    if _is_plain(value):
        return f"{name} = {source(value)}"
    if located := _importable(value):
        return f"{located[0]}\n{name} = module.{located[1]}"
    original = inspect.unwrap(getattr(value, "_init_fn", None) or getattr(value, "fun", value))
    if inspect.isfunction(original) and (text := _source(original)):
        _define_used(original, text, blocks)
        own = original.__name__
        lines = [f"{name} = {text}"] if own == "<lambda>" else [text, *[f"{name} = {own}"] * (name != own)]
        if hasattr(value, "defvjp") and value.fwd:
            blocks[own] = ""
            _define(f"{own}_forward", value.fwd, blocks)
            _define(f"{own}_backward", value.bwd, blocks)
            lines.append(f"{name}.defvjp({own}_forward, {own}_backward)")
        return "\n".join(lines)
    cls = value if isinstance(value, type) else type(value)
    methods = [inspect.unwrap(getattr(each, "__func__", each)) for each in vars(cls).values()]
    texts = {each: _source(each) for each in methods if inspect.isfunction(each)}
    if texts and all(texts.values()) and not _importable(cls):
        bases = []
        for base in cls.__bases__:
            bases.append(f"{cls.__name__}_base{len(bases)}")
            _define(bases[-1], base, blocks)
        blocks.setdefault(cls.__name__, "")
        for method, text in texts.items():
            _define_used(method, text, blocks)
        body = textwrap.indent("\n\n".join(texts.values()), "    ")
        return (
            f"class {cls.__name__}({', '.join(bases)}):\n{body}\n\n{name} = {cls.__name__}{'()' * (cls is not value)}"
        )
    return f"{name} = ...  # Its source is not available: define it here."


def _define_used(function: Any, text: str, blocks: dict[str, str]) -> None:
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
    scope = {**function.__globals__, **{name: cell.cell_contents for name, cell in cells.items()}}
    local = set(function.__code__.co_varnames)
    for node in ast.walk(ast.parse(text)):
        if isinstance(node, ast.Name) and node.id in scope and node.id not in local | {function.__name__}:
            _define(node.id, scope[node.id], blocks)


def _source(function: Any) -> str:
    """Empty if Python kept none, as for code typed into `python -c`."""
    try:
        if function.__name__ != "<lambda>":
            return textwrap.dedent(inspect.getsource(function)).strip()
        lines, _ = inspect.findsource(function)
    except OSError:
        return ""
    code: CodeType = function.__code__
    spots = [(line, column) for line, _, column, end in code.co_positions() if line and column is not None and end]
    candidates = [
        node
        for node in ast.walk(ast.parse("".join(lines)))
        if isinstance(node, ast.Lambda) and node.lineno == code.co_firstlineno
    ]
    # Several lambdas can share a line: take the last that starts before this one's code.
    before = [node for node in candidates if not spots or (node.body.lineno, node.body.col_offset) <= min(spots)]
    return ast.unparse(max(before or candidates, key=lambda node: node.col_offset)) if candidates else ""
