"""Source that recreates a live function in a snippet."""

import ast
import contextlib
import functools
import inspect
import linecache
import re
import sys
import textwrap
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from oracle.adapters.frameworks import is_a
from oracle.adapters.loading import Loaded, file_preamble, is_installed, module_preamble
from oracle.spec.literals import source

#: A larger constant is not written out.
_MOST_ELEMENTS = 4096


def quote(function: Any) -> Loaded:
    """The live `function`, with source that recreates it.

    The source imports it if that needs neither this package nor pytest. Otherwise, as for a function in a test or in a
    notebook's cell, it holds the function's definition and that of all it uses.
    """
    if isinstance(owner := getattr(function, "__self__", None), type):
        inner = quote(owner)
        return Loaded(function, f"{inner.expression}.{function.__name__}", inner.preamble)
    located = _importable(function)
    if not (located and _stands_alone(_module_of(function))):
        script = _Script()
        try:
            script.define("implementation", function)
            ast.parse("\n\n".join(script.blocks))
        except (RecursionError, SyntaxError):
            # An object's state may lead on through all of its library, or hold a name that is no identifier.
            script.blocks, script.complete = ["implementation = ...  # It cannot be quoted: define it here."], False
        if script.complete or not located:
            return Loaded(function, "implementation", "\n\n".join(script.blocks))
    return Loaded(function, f"module.{located[1]}", located[0])


def standalone(loaded: Loaded) -> Loaded:
    """The `loaded` function, quoted by its source if its file imports this package, as for `@oracle.limits`."""
    with loaded.modules.active() if loaded.modules else contextlib.nullcontext():
        quoted = loaded if _stands_alone(_module_of(loaded.value)) else quote(loaded.value)
    return replace(loaded, expression=quoted.expression, preamble=quoted.preamble)


def file_source(function: Any) -> str | None:
    """The text of the file that defines the `function`, or None if it has none, as in a notebook."""
    path = getattr(_module_of(getattr(function, "func", function)), "__file__", None)
    return "".join(linecache.getlines(path)) if path else None


def _module_of(value: Any) -> ModuleType | None:
    origin = getattr(value, "_init_fn", None) or value
    return sys.modules.get(getattr(origin, "__module__", None) or "")


def _package_of(value: Any) -> str:
    name = value.__name__ if isinstance(value, ModuleType) else getattr(value, "__module__", None)
    return name.partition(".")[0] if isinstance(name, str) else ""


def _stands_alone(module: ModuleType | None) -> bool:
    if module is None or is_installed(module) or _package_of(module) == "oracle":
        return True
    return not any(_package_of(value) in ("oracle", "pytest") for value in list(vars(module).values()))


def _importable(value: Any) -> tuple[str, str] | None:
    """The preamble that imports its module, and its name there."""
    module, name = _module_of(value), getattr(getattr(value, "_init_fn", value), "__name__", "")
    if module is None or module.__name__ == "__main__" or getattr(module, str(name), None) is not value:
        return None
    path = getattr(module, "__file__", None)
    if path and path.endswith(".py") and Path(path).stem not in (module.__name__.rpartition(".")[2], "__init__"):
        return file_preamble(Path(path)), name
    return module_preamble(module), name


def _is_plain(value: object) -> bool:
    return value is None or type(value) in (bool, int, float, str)


class _Script:
    """Statements, each after those that it needs."""

    def __init__(self) -> None:
        self.blocks: list[str] = []
        #: False once something had no source.
        self.complete = True
        self._names: dict[str, Any] = {}

    def define(self, name: str, value: Any) -> None:
        """Add the statements that bind the `name` to the `value`, unless it is bound already."""
        if name not in self._names:
            self._names[name] = value
            self._define(name, value)

    def _define(self, name: str, value: Any) -> None:
        wrapped = getattr(value, "_init_fn", None) or getattr(value, "fun", value)
        if isinstance(value, ModuleType):
            self.blocks.append(f"import {name}" if name == value.__name__ else f"import {value.__name__} as {name}")
        elif (located := _importable(value)) and _stands_alone(_module_of(value)):
            self.blocks.append(f"{located[0]}\n{name} = module.{located[1]}")
        elif literal := self._literal(name, value):
            self.blocks.append(f"{name} = {literal}")
        elif isinstance(value, type):
            self._class(name, value)
        elif is_a(value, "triton.KernelInterface"):
            self._kernel(name, value)
        elif inspect.isfunction(original := inspect.unwrap(wrapped)):
            self._function(name, value, original)
        elif callable(value) and hasattr(value, "__dict__") and not inspect.isroutine(value):
            self._instance(name, value)
        else:
            self._missing(name)

    def _missing(self, name: str) -> None:
        self.complete = False
        self.blocks.append(f"{name} = ...  # Its source is not available: define it here.")

    def _expression(self, name: str, value: Any) -> str:
        """Source for the `value`: a literal, or else a name like `name` that is defined first."""
        if literal := self._literal(name, value):
            return literal
        while self._names.get(name, value) is not value:
            name += "_"
        self.define(name, value)
        return name

    def _literal(self, name: str, value: Any) -> str:
        if _is_plain(value):
            return source(value)
        if type(value) in (tuple, list):
            items = "".join(f"{self._expression(f'{name}_{at}', each)}, " for at, each in enumerate(value))
            return f"[{items}]" if type(value) is list else f"({items})"
        if type(value) is dict and all(map(_is_plain, value)):
            values = (self._expression(f"{name}_{at}", each) for at, each in enumerate(value.values()))
            return f"{{{', '.join(f'{source(key)}: {each}' for key, each in zip(value, values, strict=True))}}}"
        if isinstance(value, functools.partial):
            self.define("functools", functools)
            parts = [self._expression(f"{name}_{at}", each) for at, each in enumerate((value.func, *value.args))]
            parts += [f"{key}={self._expression(f'{name}_{key}', each)}" for key, each in value.keywords.items()]
            return f"functools.partial({', '.join(parts)})"
        if inspect.ismethod(value) or isinstance(getattr(value, "__self__", None), type):
            return f"{self._expression(f'{name}_owner', value.__self__)}.{value.__name__}"
        return self._framework_value(value)

    def _framework_value(self, value: Any) -> str:
        if is_a(value, "torch.dtype"):
            return self._from("torch", str(value))
        if is_a(value, "torch._ops.OpOverload") or is_a(value, "torch._ops.OpOverloadPacket"):
            return self._from("torch", f"torch.ops.{value}")
        if is_a(value, "triton.language.constexpr") and _is_plain(value.value):
            return self._from("triton.language", f"triton.language.constexpr({source(value.value)})")
        if isinstance(value, type) or not hasattr(value, "tolist") or not hasattr(value, "shape"):
            return ""
        if functools.reduce(int.__mul__, value.shape, 1) > _MOST_ELEMENTS:
            return ""
        if is_a(value, "torch.Tensor"):
            return self._from("torch", f"torch.tensor({source(value.tolist())}, dtype={value.dtype})")
        return self._from("numpy", f'numpy.array({source(value.tolist())}, "{value.dtype}")')

    def _from(self, package: str, expression: str) -> str:
        self.define(package, sys.modules[package])
        return expression

    def _function(self, name: str, value: Any, original: Any) -> None:
        if not (text := _source(original)):
            return self._missing(name)
        own = name if original.__name__ == "<lambda>" else original.__name__
        self._names.setdefault(own, value)
        self._define_used(original, text)
        self.blocks.append(f"{name} = {text}" if original.__name__ == "<lambda>" else text)
        if name != own:
            self.blocks.append(f"{name} = {own}")
        if not text.startswith("@"):
            self._wrap(name, value)
        self._rules(name, value)

    def _kernel(self, name: str, kernel: Any) -> None:
        """A Triton kernel, from the source of the function under its decorators."""
        function, layers = kernel, 0
        while is_a(function, "triton.KernelInterface"):
            function, layers = function.fn, layers + 1
        if len(re.findall("^@", _source(function), re.MULTILINE)) != layers:
            return self._missing(name)
        self._function(name, kernel, function)

    def _wrap(self, name: str, value: Any) -> None:
        """A wrapper that was applied by a call is not in the function's source."""
        if kind := next((each for each in ("custom_vjp", "custom_jvp") if is_a(value, f"jax.{each}")), None):
            self.blocks.append(self._from("jax", f"{name} = jax.{kind}({name}, {tuple(value.nondiff_argnums)})"))
        elif is_a(value, "torch.library.CustomOpDef"):
            call = f"torch.library.custom_op({value._qualname!r}, {name}, mutates_args=())"
            self.blocks.append(self._from("torch", f"{name} = {call}"))

    def _rules(self, name: str, value: Any) -> None:
        """The derivatives that were registered after the definition."""
        registrations = {
            ("fwd", "bwd"): "defvjp({}, {})",
            ("jvp",): "defjvp({})",
            ("_backward_fn", "_setup_context_fn"): "register_autograd({}, setup_context={})",
        }
        for attributes, call in registrations.items():
            if getattr(value, attributes[0], None):
                rules = [self._expression(f"{name}_{each.strip('_')}", getattr(value, each)) for each in attributes]
                self.blocks.append(f"{name}.{call.format(*rules)}")

    def _class(self, name: str, cls: type) -> None:
        own = cls.__name__
        self._names.setdefault(own, cls)
        bases = [self._expression(f"{own}_base{at}", base) for at, base in enumerate(cls.__bases__)]
        body = []
        for key, member in vars(cls).items():
            if inspect.isfunction(method := inspect.unwrap(getattr(member, "fget", member))):
                if not (text := _source(method)):
                    return self._missing(name)
                self._define_used(method, text)
                body.append(_member(key, member, method.__name__, text))
            elif _is_plain(member) and not key.startswith("__"):
                body.append(f"{key} = {source(member)}")
        members = textwrap.indent("\n\n".join(body) or "pass", "    ")
        self.blocks.append(f"class {own}({', '.join(bases)}):\n{members}")
        if name != own:
            self.blocks.append(f"{name} = {own}")

    def _instance(self, name: str, value: Any) -> None:
        """From its state, as the arguments of its constructor are not known."""
        cls = self._expression(type(value).__name__, type(value))
        lines = [f"{name} = {cls}.__new__({cls})"]
        state = dict(vars(value))
        if "_modules" in state and "torch" in sys.modules:
            lines.append(self._from("torch", f"torch.nn.Module.__init__({name})"))
            blank = vars(sys.modules["torch"].nn.Module())
            state = {key: each for key, each in state.items() if key not in blank}
            state |= {**value._parameters, **value._buffers, **value._modules}
        state.pop("oracle_limits", None)
        lines += [f"setattr({name}, {key!r}, {self._expression(f'{name}_{key}', x)})" for key, x in state.items()]
        self.blocks.append("\n".join(lines))

    def _define_used(self, function: Any, text: str) -> None:
        # A decorator's module may have been imported inside the enclosing function.
        scope: dict[str, Any] = {
            name: sys.modules[name] for name in ("torch", "jax", "functools") if name in sys.modules
        }
        scope |= {**function.__globals__, **dict(_closure(function))}
        tree, local = ast.parse(text), function.__code__.co_varnames
        for node in ast.walk(tree):
            if isinstance(node, ast.arguments) and node is _own_arguments(tree):
                # A default such as eps=eps names something outside, which may be gone by now.
                defaults = zip(node.defaults, function.__defaults__ or (), strict=False)
                for default, value in (each for each in defaults if isinstance(each[0], ast.Name)):
                    self.define(ast.unparse(default), value)
            elif isinstance(node, ast.Name) and node.id in scope and node.id not in {*local, "__class__"}:
                self.define(node.id, scope[node.id])


def _member(key: str, member: Any, name: str, text: str) -> str:
    """Source that binds the `key` in a class to the `member`, which wraps the function of this `name` and `text`."""
    kind = type(member).__name__ if isinstance(member, staticmethod | classmethod | property) else ""
    value = text if name == "<lambda>" else name
    value = f"{kind}({value})" if kind and not re.search(f"^@{kind}$", text, re.MULTILINE) else value
    return "\n".join([*([] if name == "<lambda>" else [text]), *([] if value == key else [f"{key} = {value}"])])


def _own_arguments(tree: ast.Module) -> ast.arguments | None:
    return next((node for node in ast.walk(tree) if isinstance(node, ast.arguments)), None)


def _closure(function: Any) -> Iterator[tuple[str, Any]]:
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):
            yield name, cell.cell_contents


def _source(function: Any) -> str:
    """Empty if Python kept none, as for code typed into `python -c`."""
    try:
        if function.__name__ == "<lambda>":
            return _lambda_source(function.__code__, "".join(inspect.findsource(function)[0]))
        # Under a header and not dedented, which a string that starts in column 0 would prevent.
        text = inspect.getsource(function)
        tree: Any = ast.parse(f"if 1:\n{text}").body[0] if text[0].isspace() else ast.parse(text)
        (node,) = tree.body
    except (OSError, SyntaxError, ValueError):
        return ""
    node.decorator_list = [each for each in node.decorator_list if not _declares_limits(each)]
    return ast.unparse(node)


def _declares_limits(decorator: ast.expr) -> bool:
    return isinstance(decorator, ast.Call) and ast.unparse(decorator.func) in ("oracle.limits", "limits")


def _lambda_source(code: CodeType, text: str) -> str:
    spots = [(line, column) for line, _, column, end in code.co_positions() if line and column is not None and end]
    candidates = [
        node
        for node in ast.walk(ast.parse(text))
        if isinstance(node, ast.Lambda) and node.lineno == code.co_firstlineno
    ]
    # Several lambdas can share a line: take the last that starts before this one's code.
    before = [node for node in candidates if not spots or (node.body.lineno, node.body.col_offset) <= min(spots)]
    return ast.unparse(max(before or candidates, key=lambda node: node.col_offset)) if candidates else ""
