"""A function that implements an op, and how the op's arguments are handed to it."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

from oracle.errors import OracleError
from oracle.spec.case import Case
from oracle.spec.literals import source
from oracle.spec.op import Overload

T = TypeVar("T")

#: What other libraries call the ops' arguments.
_SYNONYMS = {
    "input": (
        "self",
        "logits",
        "logit",
        "predictions",
        "pred",
        "preds",
        "y_pred",
        "inputs",
        "predictor_outputs",
        "log_predictions",
        "prediction",
        "scores",
    ),
    "self": ("input", "x"),
    "target": ("labels", "label", "targets", "y_true"),
    "weight": ("weights", "class_weight", "class_weights"),
    "ignore_index": ("ignore_idx", "ignored_index"),
    "label_smoothing": ("smoothing",),
    "grad_output": ("grad_out", "grad"),
    "grad_out": ("grad_output", "grad"),
}


@dataclass(frozen=True)
class Callee:
    function: Callable[..., Any]
    #: Source that, after `preamble`, evaluates to the function.
    expression: str
    preamble: str
    #: The op's names for its leading parameters, in order.
    positional: tuple[str, ...]
    #: From the op's other names to the function's.
    keywords: Mapping[str, str]
    #: Passed even at the op's default: the function has another default, or none.
    explicit: frozenset[str] = frozenset()
    #: What it cannot be passed None for: tensors that it has no default for, and options with a number of its own.
    always: tuple[str, ...] = ()
    #: Parameters beyond the op's, such as `out`, `inplace` and `axis`.
    extras: frozenset[str] = frozenset()
    #: The keywords that only a `**kwargs` takes, which may hand them to a function that does not.
    unnamed: frozenset[str] = frozenset()
    #: Values for the `extras`, passed in every call.
    constants: Mapping[str, Any] = field(default_factory=dict)
    #: Its author has JAX's 64-bit mode on, so it may widen to float64 inside.
    x64: bool = False

    @property
    def accepts(self) -> frozenset[str]:
        return frozenset((*self.positional, *self.keywords))

    def arrange(
        self, case: Case, tensors: Mapping[str, T], literal: Callable[[Any], T]
    ) -> tuple[list[T], dict[str, T]]:
        values = {name: literal(value) for name, value in {**self.constants, **case.options}.items()} | dict(tensors)
        passed = [name for name in self.keywords if name in case.settings | self.explicit or name in tensors]
        keywords = {self.keywords[name]: values[name] if name in values else literal(None) for name in passed}
        keywords |= {name: literal(value) for name, value in self.constants.items() if name not in self.positional}
        if "axis" in self.extras and case.overload.main.axes and len(case.overload.main.core) == 1:
            (axis,) = case.overload.main.core_axes(case.arrays[case.overload.main.name].ndim, case.options)
            keywords.setdefault("axis", literal(axis))
        return [values[name] if name in values else literal(None) for name in self.positional], keywords

    def bound(self, case: Case) -> Callable[..., Any]:
        """A function of the case's tensors, in order."""

        def call(*tensors: Any, **extras: Any) -> Any:
            args, kwargs = self.arrange(case, dict(zip(case.tensors, tensors, strict=True)), lambda value: value)
            return self.function(*args, **kwargs, **extras)

        return call

    def spelled(self, case: Case, extra: str = "") -> str:
        """The source of `bound`, as `call`, with one more keyword parameter if `extra` names it."""
        args, kwargs = self.arrange(case, {name: name for name in case.tensors}, source)
        parts = [
            *args,
            *(f"{name}={value}" for name, value in kwargs.items()),
            *[f"{extra}={extra}"] * bool(extra),
        ]
        parameters = ", ".join([*case.tensors, *[extra] * bool(extra)])
        return f"def call({parameters}):\n    return {self.expression}({', '.join(parts)})"


def callee_of(
    overload: Overload,
    function: Callable[..., Any],
    expression: str,
    preamble: str,
    *,
    signature: inspect.Signature | None = None,
    rename: Mapping[str, str] | None = None,
    by_position: bool = False,
) -> Callee:
    """Match the function's parameters to the op's: by `rename`, by name, by a common synonym, then by position.

    A function without a signature, or with `**kwargs`, takes every option. `by_position` is for one that takes
    no keywords.
    """
    rename = rename or {}
    if odd := [name for name in rename.values() if not name.isidentifier()]:
        raise OracleError(f"{odd[0]!r} cannot be a parameter's name; write it like weight=class_weights")
    parameters = list(signature.parameters.values()) if signature else []
    named = {each.name: each for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)}
    takes_any = signature is None or any(each.kind is each.VAR_KEYWORD for each in parameters)
    names = [each.name for each in overload.parameters]
    if missing := [
        theirs for ours, theirs in rename.items() if ours in names and theirs not in named and not takes_any
    ]:
        raise OracleError(f"{expression} has no parameter {missing[0]!r}; its parameters are {', '.join(named)}")
    matched: dict[str, str] = {}
    for spellings in (lambda ours: [rename.get(ours, ours)], lambda ours: _SYNONYMS.get(ours, ())):
        for ours in (name for name in names if name not in matched):
            if theirs := next((x for x in spellings(ours) if x in named and x not in matched.values()), None):
                matched[ours] = theirs
    slots = [name for name, each in named.items() if each.kind is not each.KEYWORD_ONLY]
    unplaced = [name for name in overload.required if name not in matched]
    if len(unplaced) > len(set(slots) - set(matched.values())):
        # In triplet(a, p, n), p is the positive and not the norm's order.
        data = {name for name in slots[: len(overload.required)] if named[name].default is inspect.Parameter.empty}
        matched = {ours: theirs for ours, theirs in matched.items() if ours in overload.required or theirs not in data}
    spare = [name for name in slots if name not in matched.values()]
    matched |= dict(zip(unplaced, spare, strict=False))
    # Further parameters without defaults can only be meant as the op's next ones, as in ATen's signatures.
    needed = [name for name in spare[len(unplaced) :] if named[name].default is inspect.Parameter.empty]
    if by_position or overload.backward or len(overload.optional) == 1:
        matched |= dict(zip([name for name in overload.optional if name not in matched], needed, strict=False))
    owners = {theirs: ours for ours, theirs in matched.items()}
    overflow = unplaced[len(spare) :]
    if overflow and signature and not any(each.kind is each.VAR_POSITIONAL for each in parameters):
        raise OracleError(
            f"{expression} has no parameter for {overflow[0]}; it must take {', '.join(overload.required)}"
        )
    in_order = [
        name
        for name in slots
        if name in owners
        and (by_position or owners[name] in overload.required or named[name].kind is named[name].POSITIONAL_ONLY)
    ]
    leading = next((at for at, name in enumerate(slots) if name not in in_order), len(slots))
    positional = (*(owners[name] for name in slots[:leading]), *overflow)
    keywords = {ours: theirs for ours, theirs in matched.items() if ours not in positional}
    if takes_any and not by_position:
        keywords |= {name: rename.get(name, name) for name in overload.optional if name not in matched}
    defaults = {ours: named[theirs].default for ours, theirs in matched.items()}
    return Callee(
        function,
        expression,
        preamble,
        positional,
        keywords,
        explicit=frozenset(
            name
            for name in keywords
            if (name in defaults and not _same(defaults[name], overload.defaults.get(name)))
            or (
                name not in defaults
                and name in overload.options
                and (overload.options[name].required or name == "reduction")
            )
        ),
        always=tuple(
            name
            for name in overload.optional
            if (name in overload.tensors and defaults.get(name) is inspect.Parameter.empty and not overload.backward)
            or (overload.defaults.get(name, 0) is None and isinstance(defaults.get(name), int | float))
        ),
        unnamed=frozenset(keywords) - set(matched),
        extras=frozenset(named) - set(matched.values()),
    )


def _same(theirs: object, ours: object) -> bool:
    return theirs is ours or (isinstance(theirs, int | float | str) and theirs == ours)


def defined(source_text: str, name: str) -> Callable[..., Any]:
    """Run one of this package's own bindings. Snippets quote the same text, so they do just what was checked."""
    namespace: dict[str, Any] = {}
    exec(source_text, namespace)
    function: Callable[..., Any] = namespace[name]
    return function


def signature_of(function: Callable[..., Any]) -> inspect.Signature | None:
    try:
        return inspect.signature(function)
    except (ValueError, TypeError):
        return None
