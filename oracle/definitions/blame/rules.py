"""Rewrites of an expression that keep its meaning and are stabler, and how they are found in a function's source."""

import ast
import copy
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from types import ModuleType
from typing import Any

#: A capital letter stands for any expression, and R for any further arguments. The most specific rules come first.
_RULES = [
    ("relu(X) - X * Y + log1p(exp(-abs(X)))", "softplus(X) - X * Y"),
    ("relu(X) + log1p(exp(-abs(X))) - X * Y", "softplus(X) - X * Y"),
    ("relu(X) + log1p(exp(-abs(X)))", "softplus(X)"),
    ("log(sigmoid(X))", "logsigmoid(X)"),
    ("log(1 / (1 + exp(-X)))", "logsigmoid(X)"),
    ("log1p(-sigmoid(X))", "logsigmoid(-X)"),
    ("log1p(exp(X))", "softplus(X)"),
    ("log1p(-exp(X))", "log(-expm1(X))"),
    ("log(softmax(X, *R))", "log_softmax(X, *R)"),
    ("log(sum(exp(X), *R))", "logsumexp(X, *R)"),
    ("log(exp(X) + exp(Y))", "logaddexp(X, Y)"),
    ("exp(X) / sum(exp(X), *R)", "exp(X - logsumexp(X, *R))"),
    ("1 / (1 + exp(-X))", "sigmoid(X)"),
    ("Y / (1 + exp(-X))", "Y * sigmoid(X)"),
    ("1 - sigmoid(X)", "sigmoid(-X)"),
    ("exp(X) - Y - 1", "expm1(X) - Y"),
    ("exp(X) - 1", "expm1(X)"),
    ("1 - exp(X)", "-expm1(X)"),
    ("log(1 + X)", "log1p(X)"),
    ("log(1 - X)", "log1p(-X)"),
    ("mean(X ** 2, *R) - mean(X, *R) ** 2", "mean((X - mean(X, *R)) ** 2, *R)"),
    ("mean(X * X, *R) - mean(X, *R) * mean(X, *R)", "mean((X - mean(X, *R)) ** 2, *R)"),
    ("X * log(Y)", "X * log(where(X == 0, 1, Y))"),
]
#: These fit nearly anywhere, so they are tried only on the step at fault.
_GUARDS = [
    ("sqrt(X)", "where(X > 0, sqrt(where(X > 0, X, 1)), 0)"),
    ("X ** Y", "where(X > 0, where(X > 0, X, 1) ** Y, 0)"),
    ("X * Y", "X * where(X == 0, 0, Y)"),
    ("relu(X)", "(X + abs(X)) / 2"),
    ("abs(X)", "X * sign(X)"),
]
#: For a function whose default differs between torch and JAX, the option that gives the other library's.
_OTHER_DEFAULTS: dict[str, dict[str, tuple[str, bool | int | str]]] = {
    "torch": {"gelu": ("approximate", "tanh"), "var": ("correction", 0), "std": ("correction", 0)},
    "jax": {"gelu": ("approximate", False), "var": ("ddof", 1), "std": ("ddof", 1)},
}
#: Other spellings of an expression, by which it is matched too.
_SPELLINGS = [
    ("log(1 + X)", "log1p(X)"),
    ("log(1 - X)", "log1p(-X)"),
    *(
        (text, "relu(X)")
        for text in ("clamp(X, min=0)", "clip(X, min=0)", "clamp_min(X, 0)", "maximum(X, 0)", "clamp(X, 0)")
    ),
    *((text, "X ** 2") for text in ("square(X)", "pow(X, 2)")),
    ("pow(X, Y)", "X ** Y"),
]
#: Where a function lives, if not in the framework's main namespace.
_HOMES = {
    "torch": {name: f"torch.nn.functional.{name}" for name in ("softplus", "logsigmoid", "relu")},
    "jax": {"logsigmoid": "jax.nn.log_sigmoid"}
    | {name: f"jax.nn.{name}" for name in ("softplus", "sigmoid", "relu", "log_softmax", "logsumexp")},
}
Bindings = dict[str, Any]


@dataclass(frozen=True)
class Rewrite:
    """`new` is source to stand in place of the expression `old`."""

    old: ast.expr
    new: str


@cache
def _pattern(text: str) -> ast.expr:
    """As `_parsed`, for a tree that is only read."""
    return _parsed(text)


def _parsed(text: str) -> ast.expr:
    return ast.parse(text, mode="eval").body


class Matcher:
    """Finds the rewrites of one `function`, whose global names are in `scope`, for code of the `framework`."""

    def __init__(self, function: ast.AST, scope: Mapping[str, Any], framework: str) -> None:
        self._function, self._scope, self._framework = function, scope, framework
        stores = [x.id for x in ast.walk(function) if isinstance(x, ast.Name) and isinstance(x.ctx, ast.Store)]
        stores += [each.arg for each in ast.walk(function) if isinstance(each, ast.arg)]
        assignments = [
            x for x in ast.walk(function) if isinstance(x, ast.Assign) and isinstance(x.targets[0], ast.Name)
        ]
        #: The variables that are assigned once, and so can stand for their expressions.
        self._variables = {name: x.value for x in assignments if stores.count(name := ast.unparse(x.targets[0])) == 1}

    def stable_forms(self) -> Iterator[Rewrite]:
        """For each expression of the function that has a stabler form, the first such form."""
        for expression in self._expressions():
            yield from list(self._applied(_RULES, expression))[:1]

    def guards(self, expression: ast.expr) -> Iterator[Rewrite]:
        """Ways to keep the `expression`'s operand away from its pole, or from where it overflows."""
        name, arguments = self._call(expression) or ("", [])
        if isinstance(expression, ast.BinOp):
            arguments = [expression.right if isinstance(expression.op, ast.Div) else expression.left]
        safe = 0 if name.startswith(("exp", "log1p")) else 1
        for condition in self._conditions() if arguments else ():
            for template in (f"where(C, X, {safe})", f"where(C, {safe}, X)"):
                guarded = _parsed(self._filled(template, {"C": condition, "X": arguments[0]}))
                yield Rewrite(expression, ast.unparse(copy.deepcopy(expression, {id(arguments[0]): guarded})))
        yield from self._applied(_GUARDS, expression)

    def other_defaults(self) -> Iterator[Rewrite]:
        """Each call that leaves such an option at its default, with the other library's default."""
        for call in (each for each in self._expressions() if isinstance(each, ast.Call)):
            name, value = _OTHER_DEFAULTS[self._framework].get((self._call(call) or [""])[0], ("", 0))
            if name and name not in (each.arg for each in call.keywords):
                keywords = [*call.keywords, ast.keyword(name, ast.Constant(value))]
                yield Rewrite(call, ast.unparse(ast.Call(call.func, call.args, keywords)))

    def is_in_branch(self, expression: ast.expr) -> bool:
        """Whether the `expression` lies within a call of `where`."""
        calls = (each for each in self._expressions() if (self._call(each) or [""])[0] == "where")
        return any(expression in ast.walk(call) for call in calls)

    def _conditions(self) -> list[ast.expr]:
        """Those under which the function throws a result away: the conditions of `where`, and masks."""
        calls = (self._call(each) for each in self._expressions())
        found = [call[1][0] for call in calls if call and call[0] == "where" and isinstance(call[1][0], ast.expr)]
        names = (each.arg for each in ast.walk(self._function) if isinstance(each, ast.arg))
        return [*found, *(_parsed(f"{name} != 0") for name in names if re.search("mask", name))]

    def _expressions(self) -> list[ast.expr]:
        return [each for each in ast.walk(self._function) if isinstance(each, ast.BinOp | ast.Call)]

    def _applied(self, rules: Sequence[tuple[str, str]], expression: ast.expr) -> Iterator[Rewrite]:
        for pattern, template in rules:
            for bindings in self._matches(_pattern(pattern), expression, {}, spellings=pattern not in dict(_SPELLINGS)):
                yield Rewrite(expression, self._filled(template, bindings))

    def _call(self, expression: ast.AST) -> tuple[str, list[ast.AST]] | None:
        """The name and the arguments of a call, whether of a function or of a method."""
        if not isinstance(expression, ast.Call):
            return None
        function, arguments = expression.func, [*expression.args, *expression.keywords]
        if not isinstance(function, ast.Attribute):
            return ast.unparse(function), arguments
        is_module = isinstance(self._scope.get(ast.unparse(function).partition(".")[0]), ModuleType)
        is_plain = is_module and re.fullmatch(r"[\w.]+", ast.unparse(function))
        return function.attr, arguments if is_plain else [function.value, *arguments]

    def _matches(
        self, pattern: ast.AST, code: ast.AST, bound: Bindings, *, spellings: bool = True
    ) -> Iterator[Bindings]:
        if isinstance(pattern, ast.Name):
            if pattern.id not in bound or ast.dump(bound[pattern.id]) == ast.dump(code):
                yield {pattern.id: code, **bound}
            return
        while isinstance(code, ast.Name) and code.id in self._variables:
            code = self._variables[code.id]
        yield from self._same_kind(pattern, code, bound)
        for spelling, meaning in _SPELLINGS if spellings and isinstance(code, ast.Call) else ():
            for found in self._same_kind(_pattern(spelling), code, {}):
                yield from self._same_kind(pattern, _substituted(_parsed(meaning), found), bound)

    def _same_kind(self, pattern: ast.AST, code: ast.AST, bound: Bindings) -> Iterator[Bindings]:
        match pattern, code:
            case ast.Constant(value=wanted), ast.Constant(value=value) if wanted == value:
                yield bound
            case ast.keyword(), ast.keyword() if pattern.arg == code.arg:
                yield from self._matches(pattern.value, code.value, bound)
            case ast.UnaryOp(), ast.UnaryOp() if type(pattern.op) is type(code.op):
                yield from self._matches(pattern.operand, code.operand, bound)
            case ast.BinOp(), ast.BinOp() if type(pattern.op) is type(code.op):
                yield from self._all([pattern.left, pattern.right], [code.left, code.right], bound)
                if isinstance(code.op, ast.Add | ast.Mult):
                    yield from self._all([pattern.left, pattern.right], [code.right, code.left], bound)
            case ast.Call(), ast.Call():
                wanted_call, call = self._call(pattern), self._call(code)
                if wanted_call and call and wanted_call[0] == call[0]:
                    yield from self._all(wanted_call[1], call[1], bound)

    def _all(self, patterns: Sequence[ast.AST], codes: Sequence[ast.AST], bound: Bindings) -> Iterator[Bindings]:
        if patterns and isinstance(patterns[0], ast.Starred):
            yield {"R": codes, **bound}
        elif patterns and codes:
            for found in self._matches(patterns[0], codes[0], bound):
                yield from self._all(patterns[1:], codes[1:], found)
        elif not patterns and not codes:
            yield bound

    def _filled(self, template: str, bindings: Bindings) -> str:
        """The `template` with the `bindings`, and with its functions spelt as the file would spell them."""
        spelt = re.sub(r"\b[a-z]\w*(?=\()", lambda found: self._spelling(found[0]), template)
        return ast.unparse(_substituted(_parsed(spelt), bindings))

    def _spelling(self, name: str) -> str:
        path = _HOMES[self._framework].get(name) or f"{'torch' if self._framework == 'torch' else 'jax.numpy'}.{name}"
        home = path.rpartition(".")[0]
        alias = (key for key, value in self._scope.items() if isinstance(value, ModuleType) and value.__name__ == home)
        return f"{next(alias, home)}.{path.rpartition('.')[2]}"


def _substituted(template: ast.expr, bindings: Bindings) -> ast.expr:
    class Substitution(ast.NodeTransformer):
        def visit_Name(self, node: ast.Name) -> Any:
            return bindings.get(node.id, node)

        def visit_Call(self, node: ast.Call) -> ast.Call:
            rest = bindings["R"] if any(isinstance(each, ast.Starred) for each in node.args) else []
            own = [self.visit(each) for each in node.args if not isinstance(each, ast.Starred)]
            node.args = [*own, *(each for each in rest if not isinstance(each, ast.keyword))]
            node.keywords = [each for each in rest if isinstance(each, ast.keyword)]
            return node

    return Substitution().visit(template)  # type: ignore[no-any-return]
