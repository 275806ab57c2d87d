"""What one sweep covers, checked before anything runs, and how it is cut into blocks and shards."""

import itertools
import math
import uuid
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

import numpy as np

from oracle.adapters.user import Implementation
from oracle.cases.values import anchors
from oracle.checks.sweep.ordinals import Ordinals, overlap
from oracle.errors import OracleError
from oracle.run.pins import check_pins
from oracle.run.request import Job, resolve_op
from oracle.spec.domains import Interval
from oracle.spec.dtypes import Array, DType
from oracle.spec.op import Overload, Tensor

#: A range of ordinals for each swept tensor. It stands for every combination of them, the first changing fastest.
Block: TypeAlias = tuple[range, ...]
#: An array of ordinals for each swept tensor, with one entry per point.
Patterns: TypeAlias = tuple[Array, ...]

#: Points in one call: few enough to stay in the processor's cache. It divides a float32 binade.
BLOCK = 1 << 19
#: Points in one job, which is also the most that a kill loses on each worker.
SHARD = 1 << 24


@dataclass(frozen=True)
class SweepPlan:
    """One op on one backend in one dtype."""

    job: Job
    #: The main tensor and, for pairs, a second one.
    swept: tuple[str, ...]
    #: The ordinals that were asked for, of each swept tensor.
    asked: Block
    #: Tells this run from others, so that a process never reuses an implementation that an earlier one loaded.
    token: str = field(default_factory=lambda: uuid.uuid4().hex)

    @property
    def overload(self) -> Overload:
        return pointwise_overload(self.job)

    @property
    def patterns(self) -> int:
        return size(self.asked)

    def valid(self) -> Block:
        """The finite ordinals that were asked for and lie in the op's domain."""
        ordinals, found = Ordinals(self.job.dtype), []
        for name, asked in zip(self.swept, self.asked, strict=True):
            domain = self.overload.tensors[name].domain
            assert isinstance(domain, Interval)
            inside = ordinals.between(domain.low, domain.high, above=domain.above)
            found.append(overlap(overlap(inside, ordinals.finite), asked))
        return tuple(found)

    def blocks(self) -> Iterator[Block]:
        """Infinities and NaNs get blocks of their own, so that a call that rejects them masks nothing."""
        ordinals = Ordinals(self.job.dtype)
        every, numbers, finite = ordinals.every, ordinals.numbers, ordinals.finite
        odd = [
            range(every.start, numbers.start),
            range(numbers.start, finite.start),
            range(finite.stop, numbers.stop),
            range(numbers.stop, every.stop),
        ]
        axes = [
            [span for span in (valid, *(overlap(each, asked) for each in odd)) if span]
            for valid, asked in zip(self.valid(), self.asked, strict=True)
        ]
        for first, *others in itertools.product(*axes):
            for second in others:
                rows = BLOCK // len(first)
                yield from ((first, second[start : start + rows]) for start in range(0, len(second), rows))
            if not others:
                yield from ((part,) for part in (_aligned(first) if self.dense else [first]))

    @property
    def dense(self) -> bool:
        """Whether each block lies in one binade, so that its inputs are evenly spaced."""
        return self.job.dtype is DType.FLOAT32

    def shards(self) -> list[list[Block]]:
        """The same whatever the number of workers."""
        groups: list[list[Block]] = [[]]
        points = 0
        for block in self.blocks():
            if points and points + size(block) > SHARD:
                groups.append([])
                points = 0
            groups[-1].append(block)
            points += size(block)
        return groups


def size(block: Block) -> int:
    return math.prod(map(len, block))


def points_of(block: Block) -> Patterns:
    first, *others = (np.arange(span.start, span.stop, dtype=np.int32) for span in block)
    return (np.tile(first, len(others[0])), np.repeat(others[0], len(first))) if others else (first,)


def halves(block: Block) -> list[Block]:
    """Whole rows are parted first."""
    axis = max(at for at, span in enumerate(block) if len(span) > 1)
    span = block[axis]
    return [(*block[:axis], half, *block[axis + 1 :]) for half in (span[: len(span) // 2], span[len(span) // 2 :])]


def _aligned(span: range) -> Iterator[range]:
    starts = range(span.start - span.start % BLOCK, span.stop, BLOCK)
    return (overlap(span, range(start, start + BLOCK)) for start in starts)


def pointwise_overload(job: Job) -> Overload:
    """The first that the pins select."""
    op = resolve_op(job.op)
    overloads = [overload for overload in op.overloads if _is_pointwise(overload, job)]
    if not overloads:
        raise OracleError(f"{op.name} works on rows, and only a pointwise op can be swept; check it with `compare`")
    for overload in overloads:
        options = [overload.options[name] for name in overload.selectors]
        if all(job.pins[x.name] == x.default if x.name in job.pins else not x.required for x in options):
            return overload
    return overloads[0]


def _is_pointwise(overload: Overload, job: Job) -> bool:
    passed = [each for name, each in overload.tensors.items() if name in (*overload.required, *job.pins)]
    return overload.main.continuous and not overload.output and not any(each.core for each in passed)


def plan_sweep(job: Job, ranges: Sequence[Any], *, pairs: bool) -> SweepPlan:
    if job.dtype is DType.FLOAT64:
        raise OracleError("float64 has 2^64 values, too many to sweep; check it with `compare`")
    overload = pointwise_overload(job)
    _check_pins(job, overload)
    given = (
        overload.main.name,
        *job.pins,
        *(name for name, each in overload.tensors.items() if each.factor or each.derived),
    )
    free = [name for name in overload.required if name not in given]
    swept = [overload.main.name]
    if pairs:
        if job.dtype is DType.FLOAT32:
            raise OracleError("float32 has 2^64 pairs, too many to sweep; use float16, bfloat16 or a float8")
        if not (second := next((name for name in free if overload.tensors[name].continuous), None)):
            raise OracleError(f"{job.op_name} has no second real tensor that is free to sweep; drop --pairs or --set")
        swept.append(second)
    if unpinned := [name for name in free if name not in swept]:
        paired = "" if pairs or not overload.tensors[unpinned[0]].continuous else ", or sweep it too with --pairs"
        examples = " ".join(f"--set {name}={_example(overload.tensors[name])}" for name in unpinned)
        raise OracleError(f"no value for {' or '.join(unpinned)}; pin it with {examples}{paired}")
    if len(ranges) > len(swept):
        raise OracleError(f"{len(ranges)} ranges for {' and '.join(swept)}; give one for each swept tensor at most")
    ordinals = Ordinals(job.dtype)
    asked = [*(_span(ordinals, each) for each in ranges), *[ordinals.every] * (len(swept) - len(ranges))]
    sweep_plan = SweepPlan(job, tuple(swept), tuple(asked))
    for name, valid in zip(swept, sweep_plan.valid(), strict=True):
        if not valid:
            raise OracleError(
                f"the range holds no finite {job.dtype} of {name}'s domain, {overload.tensors[name].domain}; widen it"
            )
    return sweep_plan


def _example(tensor: Tensor) -> str:
    domain = tensor.domain
    return f"{anchors(domain)[-1]:g}" if isinstance(domain, Interval) and not domain.contains(np.ones(())) else "1"


def _check_pins(job: Job, overload: Overload) -> None:
    # Against this overload alone: another may take the same tensor in another domain.
    alone = replace(resolve_op(job.op), overloads=(overload,))
    check_pins([alone], job.pins, own_parameters=isinstance(job.backend, Implementation))
    if overload.main.name in job.pins:
        raise OracleError(f"{overload.main.name} is what is swept; narrow it with --range LOW,HIGH instead of --set")
    for name, value in job.pins.items():
        if name in overload.tensors and not np.isfinite(job.dtype.round(value)):  # type: ignore[arg-type]
            raise OracleError(f"{name}={value} is not a finite {job.dtype}; pin it within ±{job.dtype.max:g}")


def _span(ordinals: Ordinals, ends: Any) -> range:
    try:
        low, high = map(float, ends.strip("[]() ").split(",") if isinstance(ends, str) else ends)
    except (TypeError, ValueError):
        low = high = math.nan
    if not low <= high:
        raise OracleError(f"{str(ends)[:60]!r} is not a range; write its lowest and highest input, like -20,20")
    # Rounded like any input, so that 0.1,0.1 is the number that 0.1 becomes.
    dtype = ordinals.dtype
    return ordinals.between(*(float(dtype.round(end)) if abs(end) <= dtype.max else end for end in (low, high)))
