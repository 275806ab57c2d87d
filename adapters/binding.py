"""A library's function for an op, as one line of source."""

import ast
from dataclasses import dataclass, field

from oracle.adapters.callee import Callee, callee_of, defined, signature_of
from oracle.spec.op import Options, Overload


@dataclass(frozen=True)
class Binding:
    """The expression uses the op's argument names; an option that it does not mention is `uncovered`."""

    expression: str
    #: The values at which the op means the same as the library's function.
    pins: Options = field(default_factory=dict)

    def callee(self, overload: Overload, imports: str) -> Callee:
        """The expression as a function of the `overload`'s arguments. `imports` is the source that it needs first.

        A function that lacks `reduction` gets a plain mean or sum around it, unless that option is pinned.
        """
        expression = _as_installed(self.expression, imports)
        used = {node.id for node in ast.walk(ast.parse(expression)) if isinstance(node, ast.Name)}
        # A binding is for one overload, so it has whichever option chooses that overload.
        used |= set(overload.selectors)
        body = [f"return {expression}"]
        if "reduction" in overload.options and "reduction" not in used and "reduction" not in self.pins:
            used.add("reduction")
            means = {"mean": "losses.mean()", "batchmean": "losses.sum() / (losses.shape or (1,))[0]"}
            choices = "".join(
                f'{x} if reduction == "{name}" else '
                for name, x in means.items()
                if name in overload.options["reduction"].values
            )
            body = [
                f"losses = {expression}",
                f'return losses if reduction == "none" else {choices}losses.sum()',
            ]
        parameters = [
            *overload.required,
            *(f"{name}={overload.defaults.get(name)!r}" for name in overload.optional if name in used),
        ]
        header = f"def function({', '.join(parameters)}):"
        preamble = "\n    ".join([f"{imports}\n\n{header}", *body])
        function = defined(preamble, "function")
        return callee_of(overload, function, "function", preamble, signature=signature_of(function))


def _as_installed(expression: str, imports: str) -> str:
    """The `expression` without the options that the installed release of its library does not have yet."""
    call = ast.parse(expression, mode="eval").body
    if not isinstance(call, ast.Call) or not isinstance(call.func, ast.Attribute) or not call.keywords:
        return expression
    if any(isinstance(node, ast.Call) for node in ast.walk(call.func)):
        return expression
    signature = signature_of(defined(f"{imports}\nfound = {ast.unparse(call.func)}", "found"))
    if signature is None or any(each.kind is each.VAR_KEYWORD for each in signature.parameters.values()):
        return expression
    call.keywords = [x for x in call.keywords if x.arg in signature.parameters or not isinstance(x.value, ast.Name)]
    return ast.unparse(call)
