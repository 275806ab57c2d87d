"""The kinds of callables that users have, each made a plain function with a signature."""

import dis
import inspect
from dataclasses import dataclass
from inspect import Parameter, Signature
from typing import Any

from oracle.adapters.callee import defined, signature_of
from oracle.adapters.frameworks import is_a
from oracle.adapters.loading import Loaded

_CONSTRUCT = """def construct(cls, names):
    def call(*tensors, **options):
        instance = cls(**{name: options.pop(name) for name in names if name in options})
        return instance(*tensors, **options)

    return call"""


@dataclass(frozen=True)
class Plain:
    """A callable as a function of an op's arguments."""

    loaded: Loaded
    #: None if it has none, and then it is taken to be the torch function's.
    signature: Signature | None
    #: It takes no keywords.
    by_position: bool = False


def named(signature: Signature | None) -> list[Parameter]:
    """The parameters of the `signature`, without *args and **kwargs."""
    parameters = signature.parameters.values() if signature else ()
    return [each for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]


def plain(loaded: Loaded) -> Plain:
    """The `loaded` function, class, module or operator as a plain function."""
    function = loaded.value
    owner: Any = function if isinstance(function, type) else getattr(function, "__self__", None)
    if isinstance(owner, type) and hasattr(owner, "apply") and hasattr(owner, "backward"):
        return _autograd_function(loaded, owner)
    if isinstance(function, type):
        return _module_class(loaded)
    if schema := _schema(function):
        return Plain(loaded, Signature([_parameter(each) for each in schema.arguments]))
    # A torch.library.custom_op, a module, or neither.
    inner = getattr(function, "_init_fn", None) or getattr(function, "forward", None) or function
    return Plain(loaded, _without_unread_keywords(inner, signature_of(inner)))


def _without_unread_keywords(function: Any, signature: Signature | None) -> Signature | None:
    """A `**kwargs` that is never read only swallows options, and does not offer them."""
    code = getattr(inspect.unwrap(function), "__code__", None)
    if code is None or signature is None:
        return signature
    used = (step.argval for step in dis.get_instructions(code) if "FAST" in step.opname)
    # One instruction may name two variables.
    read = {*code.co_cellvars, *(name for each in used for name in (each if isinstance(each, tuple) else [each]))}
    parameters = signature.parameters.values()
    return signature.replace(parameters=[x for x in parameters if x.kind is not x.VAR_KEYWORD or x.name in read])


def _autograd_function(loaded: Loaded, cls: Any) -> Plain:
    """The class, or its apply(). Its forward() takes a context unless it has its own setup_context()."""
    has_context = not hasattr(cls, "setup_context") or cls.setup_context.__module__.startswith("torch.autograd")
    signature = Signature(list(inspect.signature(cls.forward).parameters.values())[has_context:])
    expression = f"{loaded.expression}.apply" if loaded.value is cls else loaded.expression
    return Plain(Loaded(cls.apply, expression, loaded.preamble), signature, by_position=True)


def _module_class(loaded: Loaded) -> Plain:
    """A function that builds the class and calls it. An option goes to the constructor if that names it."""
    cls = loaded.value
    options = {each.name: each.replace(kind=each.KEYWORD_ONLY) for each in named(signature_of(cls))}
    call = list(inspect.signature(getattr(cls, "forward", cls.__call__)).parameters.values())[1:]
    own = [each for each in call if each.kind is not each.VAR_KEYWORD and each.name not in options]
    wrapped = Loaded(
        defined(_CONSTRUCT, "construct")(cls, list(options)),
        f"construct({loaded.expression}, {list(options)})",
        f"{loaded.preamble}\n\n{_CONSTRUCT}",
    )
    return Plain(wrapped, Signature([*own, *options.values()]))


def _schema(function: Any) -> Any:
    """The schema of an operator under torch.ops or of a scripted function, whose signature says nothing."""
    if is_a(function, "torch.jit.ScriptFunction"):
        return function.schema
    if is_a(function, "torch._ops.OpOverloadPacket"):
        function = getattr(function, "default", None)
    return function._schema if is_a(function, "torch._ops.OpOverload") else None


def _parameter(argument: Any) -> Parameter:
    kind = Parameter.KEYWORD_ONLY if argument.kwarg_only else Parameter.POSITIONAL_OR_KEYWORD
    default = argument.default_value if argument.has_default_value() else Parameter.empty
    return Parameter(argument.name, kind, default=default)
