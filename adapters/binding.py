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
        """A function that lacks `reduction` gets a plain mean or sum around it, unless that option is pinned."""
        used = {node.id for node in ast.walk(ast.parse(self.expression)) if isinstance(node, ast.Name)}
        # A binding is for one overload, so it has whichever option chooses that overload.
        used |= set(overload.selectors)
        body = [f"return {self.expression}"]
        if "reduction" in overload.options and "reduction" not in used and "reduction" not in self.pins:
            used.add("reduction")
            means = {"mean": "losses.mean()", "batchmean": "losses.sum() / (losses.shape or (1,))[0]"}
            choices = "".join(
                f'{x} if reduction == "{name}" else '
                for name, x in means.items()
                if name in overload.options["reduction"].values
            )
            body = [
                f"losses = {self.expression}",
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
