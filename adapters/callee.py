"""A function that implements an op, and how the op's arguments are handed to it."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from types import CodeType
from typing import Any

from oracle.adapters.modules import OwnModules
from oracle.adapters.names import variable
from oracle.adapters.state import State
from oracle.errors import OracleError
from oracle.spec.case import Case, Variant
from oracle.spec.literals import source
from oracle.spec.op import Overload, Role

_EXTRA_PARAMETERS = {Variant.OUT: "out", Variant.INPLACE: "inplace"}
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
    """A function, and which of its parameters takes each of an op's arguments."""

    function: Callable[..., Any]
    #: Source that, after `preamble`, evaluates to the function.
    expression: str
    preamble: str
    #: The op's names for its leading parameters, in order.
    positional: tuple[str, ...]
    #: From the op's other names to the function's.
    keywords: Mapping[str, str]
    #: The options that are passed even at the op's default, because the function has another default or none.
    explicit: frozenset[str] = frozenset()
    #: The arguments that must never be None: tensors that it has no default for, and options that default to a number.
    always: tuple[str, ...] = ()
    #: Parameters beyond the op's, such as `out`, `inplace` and `axis`.
    extras: frozenset[str] = frozenset()
    #: The keywords that only a `**kwargs` takes, which may hand them to a function that does not.
    unnamed: frozenset[str] = frozenset()
    #: Values for the `extras`, passed in every call.
    constants: Mapping[str, Any] = field(default_factory=dict)
    #: The frameworks' settings that it runs under.
    state: State = field(default_factory=dict)
    #: The modules that its imports give, if it was loaded from a file.
    modules: OwnModules | None = None

    @property
    def accepts(self) -> frozenset[str]:
        """The op's names of the arguments that it takes."""
        return frozenset((*self.positional, *self.keywords))

    def has_parameter_for(self, variant: Variant) -> bool:
        """Whether it has the further parameter that the `variant` passes, if that passes any."""
        return variant not in _EXTRA_PARAMETERS or _EXTRA_PARAMETERS[variant] in self.extras

    def bound(self, case: Case) -> tuple[str, Callable[..., Any]]:
        """The source of the `case`'s call, and that source as a function of the case's tensors, in order."""
        namespace: dict[str, Any] = {"function": self.function}

        def literal(value: Any) -> str:
            if value is None or type(value) in (bool, int, float, str, tuple):
                return source(value)
            namespace[name := f"constant_{len(namespace)}"] = value
            return name

        text = self._definition(case, "function", literal)
        constants = [value for name, value in namespace.items() if name != "function"]
        exec(_compiled(text), namespace)
        return (f"{text}  # {constants}" if constants else text), namespace["call"]

    def spelled(self, case: Case) -> str:
        """The definition of `call` for the `case`'s snippet."""
        return self._definition(case, self.expression, source)

    def _definition(self, case: Case, function: str, literal: Callable[[Any], str]) -> str:
        tensors = {name: variable(name) for name in case.tensors}
        values = {**self.constants, **case.options}

        def argument(name: str) -> str:
            return tensors.get(name) or literal(values.get(name))

        passed = [name for name in self.keywords if name in case.settings or name in self.explicit or name in tensors]
        keywords = {self.keywords[name]: argument(name) for name in passed}
        keywords |= {name: literal(value) for name, value in self.constants.items() if name not in self.positional}
        main, parameters = case.overload.main, list(tensors.values())
        if "axis" in self.extras and main.axes and len(main.core) == 1:
            (axis,) = main.core_axes(case.arrays[main.name].ndim, case.options)
            keywords.setdefault("axis", literal(axis))
        if extra := _EXTRA_PARAMETERS.get(case.variant):
            keywords[extra] = extra
            parameters.append(extra)
        arguments = [*map(argument, self.positional), *(f"{name}={value}" for name, value in keywords.items())]
        return f"def call({', '.join(parameters)}):\n    return {function}({', '.join(arguments)})"


@lru_cache(maxsize=4096)
def _compiled(text: str) -> CodeType:
    return compile(text, "<call>", "exec")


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
    synonyms = {each.name: (*each.synonyms, *_SYNONYMS.get(each.name, ())) for each in overload.parameters}
    for spellings in (lambda ours: [rename.get(ours, ours)], lambda ours: synonyms[ours]):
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
        always=tuple(x for x in overload.optional if x in defaults and _is_never_none(overload, x, defaults[x])),
        unnamed=frozenset(keywords) - set(matched),
        extras=frozenset(named) - set(matched.values()),
    )


def _is_never_none(overload: Overload, name: str, default: object) -> bool:
    """Whether the argument `name`, for which the function has this `default`, always gets a tensor or a number."""
    is_needed = default is inspect.Parameter.empty and not overload.backward
    if name in overload.tensors:
        # A function may need a reference model's output whenever the option that weighs it is on.
        return is_needed or overload.tensors[name].role is Role.CONSTANT
    return overload.defaults[name] is None and (is_needed or isinstance(default, int | float))


def _same(theirs: object, ours: object) -> bool:
    return theirs is ours or (isinstance(theirs, int | float | str) and theirs == ours)


def defined(source_text: str, name: str) -> Callable[..., Any]:
    """What the `source_text`, which this package wrote, binds to the `name`. Snippets quote the same text."""
    namespace: dict[str, Any] = {}
    exec(source_text, namespace)
    function: Callable[..., Any] = namespace[name]
    return function


def signature_of(function: Callable[..., Any]) -> inspect.Signature | None:
    """The `function`'s signature, or None if Python cannot tell it, as for some built-in functions."""
    try:
        return inspect.signature(function)
    except (ValueError, TypeError):
        return None
