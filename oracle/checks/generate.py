"""`oracle.generate`."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from oracle.cases.generated.call import GeneratedCall
from oracle.cases.generated.invalid import broken
from oracle.cases.generated.valid import ValidCalls
from oracle.cases.scope import Scope
from oracle.checks.sample import Sample, converter, require_x64, sample_of
from oracle.errors import OracleError, unknown
from oracle.lazy import x64_is_on
from oracle.run.pins import check_pins
from oracle.run.request import Names, listed, resolve_op
from oracle.spec.dtypes import STANDARD, DType
from oracle.spec.op import Op, Overload, Scalar

#: Without a count, each way of breaking a constraint is tried on this many valid calls.
_EACH_WAY = 4


def generate(
    op: Op | str,
    count: int | None = None,
    *,
    valid: bool = True,
    dtype: Names = None,
    framework: str = "numpy",
    seed: int = 0,
    set: Mapping[str, Scalar] | None = None,
    omit: Names = None,
) -> Iterator[Sample]:
    """Generate argument tuples for your own tests, each with a signature of its own.

    Args:
        op: A name from `list_ops`, "FILE.py:NAME", or an `Op`.
        count: How many. The default is enough to cover every pair of settings or, if not `valid`, every constraint.
        valid: False gives calls that each break exactly one constraint.
        dtype: One or several. The default is float16, bfloat16, float32 and float64.
        framework: Whose arrays the samples hold: "numpy", "torch" or "jax".
        seed: One seed gives one stream.
        set: Options to hold at one value, as in {"reduction": "sum"}.
        omit: Options and optional tensors that are never passed.

    Returns:
        An iterator of samples, to be used as `function(*sample.args, **sample.kwargs)`.
    """
    found, pins, omitted = resolve_op(op), dict(set or {}), listed(omit)
    converter(framework)
    if count is not None and (not isinstance(count, int) or count < 0):
        raise OracleError(f"the count cannot be {count!r}; give a whole number, 0 or more")
    dtypes, streams = _dtypes(dtype, framework), []
    for overload in _overloads(found, pins, omitted):
        free = tuple(name for name in overload.optional if name not in (*pins, *omitted, *overload.selectors))
        streams.append(ValidCalls(Scope(overload, dtypes[0], seed, free, pins), dtypes))
    samples = _in_turn(each if count is not None else itertools.islice(each, each.covering) for each in streams)
    if not valid:
        samples = broken(found, samples, _EACH_WAY if count is None else None)
    return (sample_of(each, framework) for each in itertools.islice(samples, count))


def _overloads(op: Op, pins: Mapping[str, Scalar], omitted: Sequence[str]) -> tuple[Overload, ...]:
    for name in omitted:
        if name not in op.optional:
            raise unknown(f"optional {op.name} argument", name, op.optional)
    overloads = tuple(overload for overload in op.overloads if _has_settings(overload, pins, omitted))
    check_pins([replace(op, overloads=overloads or op.overloads)], pins)
    if not overloads:
        raise OracleError(f"no call of {op.name} has those settings; pin or omit fewer of its arguments")
    return overloads


def _has_settings(overload: Overload, pins: Mapping[str, Scalar], omitted: Sequence[str]) -> bool:
    """Whether the overload takes what is pinned, and can do without what is omitted."""
    options = overload.options
    chosen = all(pins.get(name, options[name].default) == options[name].default for name in overload.selectors)
    needed = any(options[name].required for name in omitted if name in options)
    return chosen and not needed and all(name in options or name in overload.tensors for name in pins)


def _dtypes(names: Names, framework: str) -> list[DType]:
    dtypes, jax = list(dict.fromkeys(map(DType.parse, listed(names)))), framework.strip().lower() == "jax"
    if jax and DType.FLOAT64 in dtypes:
        require_x64()
    return dtypes or [each for each in STANDARD if each is not DType.FLOAT64 or not jax or x64_is_on()]


def _in_turn(streams: Iterable[Iterable[GeneratedCall]]) -> Iterator[GeneratedCall]:
    return (sample for turn in itertools.zip_longest(*streams) for sample in turn if sample is not None)
