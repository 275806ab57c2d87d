"""A standalone program that makes one call as the adapter made it, by quoting the code that ran."""

import ast
import inspect
import re
import textwrap
from collections.abc import Iterator
from dataclasses import replace
from functools import cache

from oracle.adapters import state
from oracle.adapters.callee import Callee
from oracle.adapters.framework import Call, Framework, Wrapper
from oracle.adapters.measurement import measurement_of
from oracle.adapters.names import OWN
from oracle.spec.case import Case
from oracle.spec.quantity import Quantity

_COMMON_IMPORTS = {"contextlib": "import contextlib", "np": "import numpy as np"}


def snippet_of(
    framework: Framework, callee: Callee, case: Case, quantity: Quantity, overwrites: bool
) -> tuple[str, str]:
    """The set-up, and the lines that leave the `quantity` of the `case` in `observed`.

    `overwrites` says whether the `callee` declares that it writes into its arrays.
    """
    measurement = measurement_of(case, quantity, framework.records_graph)
    helpers = {
        name: function
        for name, function in (("vjp", framework.vjp), ("jvp", framework.jvp))
        if function and re.search(rf"\b{name}\(", measurement.definition)
    }
    wrappers = framework.wrappers(case)
    if overwrites and framework.copying:
        wrappers = [*wrappers, Wrapper(framework.copying)]
    lines = [*state.statements(callee.state), *framework.setup(case)]
    for function, arguments in wrappers:
        helpers[function.__name__] = function
        lines.append(f"call = {function.__name__}({', '.join(['call', *map(repr, arguments)])})")
    for key, name in measurement.variables.items():
        integer = case.arrays[key].dtype.kind in "iub"
        text = framework.literal(case.source(key), case.arrays[key].dtype.name if integer else case.dtype_of(key))
        if layout := framework.layout(case, key):
            helpers[layout.__name__], text = layout, f"{layout.__name__}({text})"
        lines.append(f"{name} = {text}")
    program, body = "", "\n".join([*measurement.statements, f"observed = {measurement.result}"])
    if framework.compiler:
        program = f"@{framework.compiler}\n{measurement.definition}"
        body = f"observed = measure({', '.join(measurement.variables.values())})"
    if modes := {mode.__name__: mode for mode in framework.quoted_modes(case)}:
        helpers |= modes
        body = f"with {', '.join(f'{name}()' for name in modes)}:\n{textwrap.indent(body, '    ')}"
    callee = _apart_from(callee, {*OWN, *helpers, *measurement.variables.values()})
    quoted = (_definition(function, name) for name, function in helpers.items())
    blocks = [callee.preamble, callee.spelled(case), *quoted, program, "\n".join(dict.fromkeys(lines))]
    text = "\n\n".join(block for block in blocks if block)
    imports = [line for name, line in _COMMON_IMPORTS.items() if re.search(rf"\b{name}\.", text)]
    imports += [*framework.imports, *(f"import {setting.package}" for setting in callee.state)]
    return "\n".join([*(line for line in dict.fromkeys(imports) if line not in text.splitlines()), text, ""]), body


def _apart_from(callee: Callee, names: set[str]) -> Callee:
    """The `callee` with its preamble inside a function, if it defines any of the `names` that the snippet needs."""
    if names.isdisjoint(_defined(ast.parse(callee.preamble))):
        return callee
    body = textwrap.indent(f"{callee.preamble}\n\nreturn {callee.expression}", "    ")
    return replace(callee, expression="function", preamble=f"def load():\n{body}\n\nfunction = load()")


def _defined(module: ast.Module) -> Iterator[str]:
    for node in module.body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(node, ast.Import | ast.ImportFrom):
            yield from (alias.asname or alias.name for alias in node.names)
        elif isinstance(node, ast.Assign):
            yield from (target.id for target in node.targets if isinstance(target, ast.Name))


@cache
def _definition(function: Call, name: str) -> str:
    """The source of a framework's `function` under this `name`, without the annotations, which need imports."""
    (definition,) = ast.parse(textwrap.dedent(inspect.getsource(function))).body
    assert isinstance(definition, ast.FunctionDef)
    definition.name = name
    definition.decorator_list = [each for each in definition.decorator_list if ast.unparse(each) != "staticmethod"]
    for node in ast.walk(definition):
        if isinstance(node, ast.FunctionDef):
            node.returns = None
        elif isinstance(node, ast.arg):
            node.annotation = None
    return ast.unparse(definition)
