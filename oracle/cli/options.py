"""The flags that commands share."""

import functools
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Annotated, Any

from typer import Argument, Option

from oracle.errors import OracleError


def option(name: str, metavar: str, text: str) -> Any:
    """A flag with this `name` that takes a value, shown as `metavar` beside its help `text`."""
    return Option(name, metavar=metavar, help=text, show_default=False)


Ops = Annotated[
    list[str] | None, Argument(metavar="OP...", help="Names from `list`, or FILE.py:NAME of your function or op.")
]
Json = Annotated[str | None, option("--json", "PATH|-", "Write JSON there; with -, print nothing else.")]
Html = Annotated[str | None, option("--html", "PATH", "Write a page with plots there.")]
Verbose = Annotated[bool, Option("--verbose", "-v", help="Show everything.")]


def assignments(texts: Sequence[str] | None) -> dict[str, Any]:
    """The values of `texts` that read NAME=VALUE, by name."""
    from oracle.spec.literals import parse_assignment

    return _once_each([parse_assignment(text) for text in texts or ()])


def renamings(texts: Sequence[str] | None, example: str = "weight=class_weights") -> dict[str, str]:
    """The pairs in `texts` that read OURS=YOURS, with their case kept. An error shows the `example`."""
    pairs = [text.partition("=") for text in texts or ()]
    for ours, equals, theirs in pairs:
        if not (ours.strip() and theirs.strip()):
            raise OracleError(f"{ours + equals + theirs!r} is not OURS=YOURS; write it like {example}")
    return _once_each([(ours.strip(), theirs.strip()) for ours, _, theirs in pairs])


def _once_each(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    for index, (name, _) in enumerate(pairs):
        if name in dict(pairs[:index]):
            raise OracleError(f"{name} is given twice; give it once")
    return dict(pairs)


def declared_limits(texts: Sequence[str] | None) -> dict[str, Any]:
    """The limits that `texts` declare. A bare name means true, and range.NAME=[a,b] bounds one tensor."""
    limits = assignments([text if "=" in text else f"{text}=true" for text in texts or ()])
    ranges = {name.removeprefix("range."): limits.pop(name) for name in list(limits) if name.startswith("range.")}
    if ranges:
        limits["range"] = ranges | ({"*": limits["range"]} if "range" in limits else {})
    return limits


@dataclass(frozen=True)
class _Flag:
    kind: Any
    option: Any
    default: Any = None
    #: From what was typed to the value of the Python keyword.
    parse: Callable[[Any], Any] = lambda value: value


_Text, _Texts = str | None, list[str] | None
#: By the keyword that each stands for in Python. Every command lists them in this order.
_SHARED = {
    "all": _Flag(bool, Option("--all", help="Every op that the backends offer."), False),
    "backend": _Flag(_Texts, option("--backend", "A,B", "The backends to run; `list` shows them.")),
    "impl": _Flag(
        _Texts,
        option("--impl", "FILE.py:FUNC", "Your own function; MODULE:FUNC works too. Repeat it for several."),
        parse=lambda texts: texts or None,
    ),
    "example": _Flag(
        _Text,
        option(
            "--example",
            "FILE|FILE.py:FUNC",
            "The definition's arguments: saved tensors, or a function that returns a dict or a tuple.",
        ),
    ),
    "domains": _Flag(
        _Texts,
        option("--domain", "NAME=DOMAIN", "In place of the example's, as in p=probability or x=[0,9]."),
        parse=assignments,
    ),
    "impl_dir": _Flag(_Text, option("--impl-dir", "FOLDER", "ATen kernels in BackendBench's layout.")),
    "inputs": _Flag(_Text, option("--inputs", "FILE", "Judge this batch: .npz, .safetensors or .pt.")),
    "keys": _Flag(
        _Texts,
        option("--key", "OURS=YOURS", "The batch's name for an argument."),
        parse=lambda texts: renamings(texts, "input=logits"),
    ),
    "framework": _Flag(_Text, option("--framework", "NAME", "Your function's framework. Inferred if left out.")),
    "dtype": _Flag(_Texts, option("--dtype", "A,B", "Of float16, bfloat16, float32 and float64.")),
    "device": _Flag(_Text, option("--device", "cpu|cuda", "Where the backends run.")),
    "strict": _Flag(bool, Option("--strict", help="Fail on every finding, `imprecise` ones too."), False),
    "like": _Flag(_Text, option("--like", "BACKEND|FILE.py:FUNC", "Require its conventions.")),
    "seed": _Flag(int, option("--seed", "N", "Chooses the random cases."), 0),
    "set": _Flag(_Texts, option("--set", "NAME=VALUE", "Pin an option, or fill a tensor."), parse=assignments),
    "rename": _Flag(_Texts, option("--rename", "OURS=YOURS", "Your function's name for an argument."), parse=renamings),
    "limits": _Flag(
        _Texts,
        option("--limit", "NAME=VALUE", "Declare what your function does not handle, as in ndim=2 or contiguous."),
        parse=declared_limits,
    ),
    "values_only": _Flag(bool, Option("--values-only", help="Check no derivatives."), False),
    "order": _Flag(int, option("--order", "1|2", "1 checks values and first derivatives only. Default: 2."), 2),
    "huge": _Flag(bool, Option("--huge", help="Add one call of over 2^31 elements, for offsets that wrap."), False),
    "budget": _Flag(
        float | None,
        option(
            "--budget", "SECONDS", "Scale the cases down to fit about this time. A very slow function has one anyway."
        ),
    ),
    "scheduler": _Flag(_Text, option("--scheduler", "ADDRESS", "Run on this Dask cluster.")),
    "workers": _Flag(int | None, option("--workers", "N", "Worker processes. Default: one per core, up to 8.")),
    "timeout": _Flag(float, option("--timeout", "SECONDS", "The longest that one call may take. Default: 60."), 60),
    "memory": _Flag(float | None, option("--max-memory", "GB", "For each worker. Default: a third of the machine's.")),
}
#: The flags that say which implementations run, and how they are called.
SUBJECT = ("backend", "impl", "framework", "device", "set", "rename", "limits", "example", "domains")
#: The flags that together make the keyword `isolation`.
ISOLATION = ("workers", "timeout", "memory")
EVERY = tuple(_SHARED)


def shared(*names: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Give a command the shared flags with these `names`. It gets them parsed, as its `**settings`."""

    def decorate(command: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(command)
        def with_settings(**given: Any) -> Any:
            given |= {name: _SHARED[name].parse(given[name]) for name in names}
            if "workers" in names:
                from oracle.run.workers import Isolation

                given["isolation"] = Isolation(**{name: given.pop(name) for name in ISOLATION})
            return command(**given)

        keyword = functools.partial(inspect.Parameter, kind=inspect.Parameter.KEYWORD_ONLY)
        own = [each for each in inspect.signature(command).parameters.values() if each.kind is not each.VAR_KEYWORD]
        added = [
            keyword(name, default=flag.default, annotation=Annotated[flag.kind, flag.option])
            for name, flag in _SHARED.items()
            if name in names
        ]
        # Typer reads a command's flags from its signature.
        with_settings.__signature__ = inspect.Signature([*own, *added])  # type: ignore[attr-defined]
        with_settings.__annotations__ = {each.name: each.annotation for each in (*own, *added)}
        return with_settings

    return decorate
