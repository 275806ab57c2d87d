"""The named constraints that an op's spec puts on its arguments."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from oracle.spec.domains import Classes, Integers, Interval
from oracle.spec.dtypes import Array
from oracle.spec.op import Batching, Option, Options, Overload, Scalar, Shape, Tensor, along_dim, class_axis, invoke
from oracle.spec.units import Units, flatten, split_shape

_BROADCASTING = (Batching.BROADCAST, Batching.USUALLY_FULL)
_VERBS = {**dict.fromkeys(_BROADCASTING, "broadcast to"), Batching.ONE_AXIS: "have, but for one axis of size 1,"}
FLATTEN = "flatten (batch, sequence, vocabulary) logits to (rows, vocabulary), and their labels with them"
_PLACES: dict[object, str] = {class_axis: " at axis 1", along_dim: " at dim"}
_BATCHES = {
    Batching.BROADCAST: "broadcasts to the batch",
    Batching.USUALLY_FULL: "the batch; in your own inputs it may broadcast",
    Batching.ONE_AXIS: "the batch; one axis may be 1, or the last left out",
}


@dataclass(frozen=True)
class Violation:
    #: Such as "target.shape", "weight.domain" or a rule's name.
    constraint: str
    message: str


def option_violations(overload: Overload, options: Options) -> Iterator[Violation]:
    bad = [name for name, value in options.items() if not allows(overload.options[name], value)]
    for name in bad:
        yield Violation(f"{name}.domain", f"{name} must be {describe(overload.options[name])}, not {options[name]!r}")
    for rule in () if bad else overload.rules:
        if not invoke(rule.holds, options):
            yield Violation(rule.name, f"the options must satisfy {rule.name}")


def allows(option: Option, value: Scalar) -> bool:
    if option.domain and isinstance(value, int | float):
        return bool(option.domain.contains(np.asarray(float(value))))
    if _any_float(option):
        return isinstance(value, int | float)
    if isinstance(option.default, tuple):
        return isinstance(value, tuple) and [type(axis) for axis in value] == [int] * len(option.default)
    if _any_integer(option):
        return isinstance(value, int) and not isinstance(value, bool)
    return value in option.values


def describe(option: Option) -> str:
    if option.domain:
        return "a real number" if str(option.domain) == "real" else f"in {option.domain}"
    if _any_float(option):
        return "a real number"
    if isinstance(option.default, tuple):
        return f"{len(option.default)} integers"
    return "an integer" if _any_integer(option) else " or ".join(map(repr, option.values))


def _any_float(option: Option) -> bool:
    return type(option.default) is float and not (option.domain or option.closed)


def _any_integer(option: Option) -> bool:
    return type(option.default) is int and not option.closed


def shape_violations(overload: Overload, tensors: Mapping[str, Any], options: Options) -> Iterator[Violation]:
    """Ranks, shapes and whether each tensor holds integers. The tensors may be traced."""
    batch: Shape | None = None
    sizes = dict(overload.fixed)
    for name in sorted(tensors, key=lambda name: name != overload.main.name):
        tensor, shape = overload.tensors[name], tuple(tensors[name].shape)
        if tensor.real == (np.dtype(tensors[name].dtype).kind in "iub"):
            yield Violation(f"{name}.dtype", f"{name} must hold {'floats' if tensor.real else 'integers'}")
        rank, axes = len(shape) - len(tensor.core), tensor.core_axes(len(shape), options)
        fits = rank >= 0 and all(-len(shape) <= axis < len(shape) for axis in axes)
        fits = fits and len({axis % len(shape) for axis in axes}) == len(axes)
        if not fits or (batch is None and not _rank_allowed(overload, rank)):
            kind = "rank" if batch is None else "shape"
            message = f"{name} must be {layout(overload, tensor)}, not of shape {shape}"
            if rank >= 0 and not fits and tensor.axes is along_dim:
                dim, ends = options["dim"], f"{-len(shape)} to {len(shape) - 1}"
                message = f"{name} of shape {shape} has no dim {dim}; use {ends}{', each once' if axes[1:] else ''}"
            yield Violation(f"{name}.{kind}", message)
            if batch is None:
                return
            continue
        own, core = split_shape(tensor, shape, options)
        if batch is None:
            batch = own
            if 0 in core or (0 in batch and not overload.empty) or _odd_width(overload, core):
                yield Violation(f"{name}.size", f"{name} cannot have the shape {shape}")
                return
        wanted = tuple(sizes.setdefault(letter, size) for letter, size in zip(tensor.core, core, strict=True))
        whole = () if overload.shared(tensor, options) else batch
        if core != wanted or not (own == whole or _broadcasts(tensor.batching, tensor.aligned(own, whole), whole)):
            verb = _VERBS.get(tensor.batching, "have")
            misplaced = overload.main.axes is class_axis and len(batch) > 1
            hint = f", as the classes are on axis 1 of {overload.main.name}; {FLATTEN}" if misplaced else ""
            yield Violation(f"{name}.shape", f"{name} must {verb} the shape {whole + wanted}, not {shape}{hint}")


def _rank_allowed(overload: Overload, rank: int) -> bool:
    return rank in overload.ranks or (rank > 0 and overload.ranks.stop >= Overload.ranks.stop)


def _odd_width(overload: Overload, core: Shape) -> bool:
    return (
        bool(core and overload.output and not overload.whole)
        and overload.core_sizes(core[-1])[overload.main.core[-1]] != core[-1]
    )


def _broadcasts(batching: Batching, shape: Shape, to: Shape) -> bool:
    odd = [a for a, b in zip(shape[::-1], to[::-1], strict=False) if a != b]
    if batching is Batching.ONE_AXIS:
        return len(shape) == len(to) and odd in ([], [1])
    return batching in _BROADCASTING and len(shape) <= len(to) and set(odd) <= {1}


def layout(overload: Overload, tensor: Tensor) -> str:
    """Its axes, in words."""
    core = f"core ({', '.join(tensor.core)})" if tensor.core else ""
    place = _PLACES.get(tensor.axes, "") if tensor.axes else " last"
    if tensor.batching is Batching.SHARED:
        return core or "a scalar"
    if tensor is not overload.main:
        batch = _BATCHES.get(tensor.batching, "the batch")
    elif overload.ranks.stop >= Overload.ranks.stop:
        batch = f"{overload.ranks.start} or more batch axes" if overload.ranks.start else "any batch"
    else:
        batch = f"{' or '.join(map(str, overload.ranks))} batch axes"
    return f"{batch} with {core}{place}" if core else batch


def domain_violations(overload: Overload, tensors: Mapping[str, Array], options: Options) -> Iterator[Violation]:
    """For tensors of valid shapes. NaN and infinite inputs are conventions, not violations."""
    batch, _ = split_shape(overload.main, tensors[overload.main.name].shape, options)
    flat = {name: flatten(overload.tensors[name], array, batch, options) for name, array in tensors.items()}
    sizes = Units(overload, flat, options).sizes
    for name, array in flat.items():
        match domain := overload.tensors[name].domain:
            case Interval():
                values = array.astype(float)
                valid = domain.contains(values) | ~np.isfinite(values)
            case Classes():
                valid = (array >= 0) & (array < sizes[domain.of])
            case Integers():
                valid = invoke(domain.valid, {**options, **sizes, **flat})
        if overload.tensors[name] is overload.labels and (ignored := overload.ignored_label(options)) is not None:
            valid = valid | (array == ignored)
        if not np.all(valid):
            message = f"{name} must be {'in ' * isinstance(domain, Interval)}{domain}"
            if isinstance(domain, Classes):
                message += f" with {domain.of} = {sizes[domain.of]}"
                message += f", or {overload.ignore_option}" if overload.ignore_option else ""
            stray = np.broadcast_to(array, valid.shape)[~valid][0]
            yield Violation(f"{name}.domain", f"{message}, and holds {stray.item()}")


def violations(overload: Overload, tensors: Mapping[str, Array], options: Options) -> list[Violation]:
    """Every constraint that a call breaks. Domains are looked at only once the options and shapes are valid."""
    return (
        list(option_violations(overload, options))
        or list(shape_violations(overload, tensors, options))
        or list(domain_violations(overload, tensors, options))
    )
