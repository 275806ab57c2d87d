"""The part of an op that one implementation is asked about, and how cases are made to fit it."""

import math
import zlib
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from oracle.spec.case import LAYOUTS, Case, Variant
from oracle.spec.domains import Interval
from oracle.spec.dtypes import Array, DType
from oracle.spec.limits import Limits
from oracle.spec.op import Options, Overload, Scalar
from oracle.spec.units import Units, per_unit

#: A case that is called in pieces keeps this many of them.
_MOST_CALLS = 2048
_NO_LIMITS = Limits()


@dataclass(frozen=True)
class Scope:
    """One overload in one dtype, with what the implementation takes and what the user has pinned."""

    overload: Overload
    dtype: DType
    seed: int = 0
    #: The options and optional tensors that cases may vary.
    free: tuple[str, ...] = ()
    #: Options held at a value, and tensors filled with one.
    pins: Mapping[str, Scalar] = field(default_factory=dict)
    #: The optional tensors and the options that are never None.
    always: tuple[str, ...] = ()
    limits: Limits = field(default_factory=Limits)
    #: By tensor, a range of numbers that the user has asked about, and which are therefore never extreme.
    asked: Mapping[str, Sequence[float]] = field(default_factory=dict)
    #: The widest row that there is time for. 0 leaves it free.
    widest: int = 0

    @property
    def ordinary_ranges(self) -> dict[str, Sequence[float]]:
        """By tensor, the numbers that count as ordinary because the user has named them."""
        pinned = {name: (-math.inf, math.inf) for name in self.pins if name in self.overload.tensors}
        return {**self.limits.range, **self.asked, **pinned}

    def rng(self, purpose: object) -> np.random.Generator:
        """A stream of its own for each purpose, so that one case does not change when another is left out."""
        return np.random.default_rng([self.seed, zlib.crc32(f"{self.dtype} {purpose}".encode())])

    def options(self, **changes: Scalar) -> Options:
        """The defaults, with the changes that this scope allows."""
        allowed = {name: value for name, value in changes.items() if name in self.free}
        stand_ins = {
            name: self.overload.options[name].tries[0] for name in self.always if name in self.overload.options
        }
        chosen = {**stand_ins, **allowed, **self.pins}
        return {name: chosen.get(name, value) for name, value in self.overload.defaults.items()}

    def gaps(self, pinned: Collection[str]) -> dict[str, str]:
        """What is never tried, and why, beside that which the user has `pinned`."""
        found: dict[str, str] = {}
        for name in (name for name in self.overload.optional if name not in (*pinned, *self.overload.selectors)):
            if name in self.always:
                found |= {f"{name}=None": "not its default"} if name in self.overload.options else {}
            elif name not in self.free:
                found[name] = f"held at {self.pins[name]!r}" if name in self.pins else f"takes no {name}"
        return found

    def reduced(self, reduction: str) -> dict[str, Scalar]:
        """The option that asks for a reduction, in the op's own spelling."""
        values = self.overload.options["reduction"].values if "reduction" in self.overload.options else ()
        spelled = [{"reduction": each} for each in values]
        return next((each for each in spelled if self.overload.reduction(each) == reduction), {})

    def width(self, wanted: int) -> int:
        """The nearest width to the `wanted` one that a row may have."""
        limits = self.limits
        if not self.overload.main.core:
            return 1
        rounded = -(-wanted // limits.multiple) * limits.multiple
        affordable = max(self.widest or rounded, limits.multiple)
        largest = min(limits.max_width or rounded, limits.max_size or rounded, affordable)
        return limits.width or min(rounded, largest // limits.multiple * limits.multiple)

    def excess(self, case: Case) -> str | None:
        """The name of a declared limit that the `case` is outside of, or None."""
        limits, main = self.limits, self.overload.main
        if limits == _NO_LIMITS:
            return None
        shape = case.passed_shape(main.name)
        last = case.units.width if main.core else case.piece or math.prod(shape[-1:])
        size = case.size * (case.piece or 1) // case.count if case.piece else case.size
        broken = {
            # The range comes first, as it is the one limit that costs points. The others only reshape them.
            "range": not self.in_range(case).all(),
            "contiguous": case.variant in LAYOUTS,
            "single_backward": case.variant is Variant.SECOND_BACKWARD,
            "dtypes": case.variant.mixed,
            "nonempty": not case.size,
            "ndim": (len(main.core) if case.unbatched else len(shape)) not in limits.ndim,
            "hard_labels": limits.hard_labels and has_soft_labels(case.units),
            "multiple": last % limits.multiple,
            "width": last != limits.width,
            "max_width": last > limits.max_width,
            "max_size": size > limits.max_size,
        }
        return next((name for name, is_broken in broken.items() if is_broken and getattr(limits, name)), None)

    def in_range(self, case: Case) -> Array:
        """Which of the `case`'s units have all their numbers in the declared ranges."""
        units = case.units
        inside = np.ones(len(units), bool)
        for name, (low, high) in self.limits.range.items():
            if name in units.arrays:
                inside &= per_unit((units.once(name) >= low) & (units.once(name) <= high), np.logical_and, True)
        return inside

    def fit(self, case: Case) -> Case | None:
        """The `case` itself or, if it is outside the limits, its units in a call that is inside them, or None."""
        if self.excess(case) is None:
            return case
        units = case.units.take(self.in_range(case))
        if not len(units) or (rank := self._rank_for(case)) is None:
            return None
        units = with_hard_labels(units) if self.limits.hard_labels else units
        fitted = self._laid_out(case, units, rank) if rank else self._one_by_one(case, units)
        return fitted if fitted and self.excess(fitted) is None else None

    def _rank_for(self, case: Case) -> int | None:
        """The number of batch axes to fit the case to. None at all is the last choice."""
        main, limits = self.overload.main, self.limits
        ranks = [ndim - len(main.core) for ndim in limits.ndim]
        if not ranks:
            needs_rows = not main.core and (limits.width or limits.max_width)
            ranks = [max(len(case.batch), 2 if needs_rows else 1), 1, 0]
            return next((rank for rank in ranks if rank in self.overload.ranks), None)
        return min((rank for rank in ranks if rank in self.overload.ranks), key=lambda rank: rank or 9, default=None)

    def _laid_out(self, case: Case, units: Units, rank: int) -> Case | None:
        """The units with `rank` batch axes, some of them repeated to fill the last."""
        limits, is_pointwise = self.limits, not self.overload.main.core
        # The last batch axis is a multiple of `step`, and no longer than `longest`.
        step = (limits.width or limits.multiple) if is_pointwise else 1
        longest = (limits.width or limits.max_width // step * step) if is_pointwise else 0
        per_call = limits.max_size // (case.size // case.count) // step * step if limits.max_size else math.inf
        if rank == 1 and longest:
            per_call = min(per_call, longest)
        index, piece = np.arange(len(units)), case.piece and case.piece * step
        if piece and step > 1:
            # A piece is now a sum of copies, which must not overflow.
            index = np.repeat(index[np.abs(units.position) < self.dtype.max**0.25], step)
        elif not piece and len(index) > per_call:
            if per_call and self.overload.reduction(case.options) == "none":
                piece = int(min(per_call, longest or per_call))
            index = index[: piece * _MOST_CALLS // 8 if piece else int(per_call)]
        if not len(index):
            return None
        columns = piece or (longest if len(index) > longest > 0 else step)
        index = np.resize(index, -(-len(index) // columns) * columns)
        rows = 1 if piece or rank == 1 else math.gcd(len(index) // step, 6) if not longest else 1
        if not piece and len(index) > longest > 0:
            rows = len(index) // longest
        batch = (*(rows, *(1,) * rank)[: rank - 1], len(index) // rows)
        copies = (
            1 if piece or case.copies == 1 else max(1, int(min(-(-case.count // len(index)), per_call / len(index))))
        )
        arrays = Case.of(units.take(index), case.dtype, batch, piece=piece).arrays
        return replace(case, arrays=arrays, piece=piece, copies=copies)

    def _one_by_one(self, case: Case, units: Units) -> Case:
        """For an implementation that takes no batch axis."""
        units = units.take(slice(_MOST_CALLS))
        if len(units) == 1:
            return case.with_units(units, ())
        arrays = Case.of(units, case.dtype, (len(units),), piece=1).arrays
        return replace(case, arrays=arrays, piece=1, unbatched=True, copies=1)


def _hard_label_domain(units: Units) -> tuple[str, Interval] | None:
    """The name and the domain of the labels, if they may be soft."""
    labels = units.overload.labels
    if labels and labels.name in units.arrays and isinstance(labels.domain, Interval) and labels.domain.hard:
        return labels.name, labels.domain
    return None


def with_hard_labels(units: Units) -> Units:
    """The `units`, with each soft label replaced by the nearest hard one."""
    if (found := _hard_label_domain(units)) is None:
        return units
    name, domain = found
    labels = units.arrays[name]
    if domain.simplex:
        return units.updated({name: (np.arange(labels.shape[-1]) == labels.argmax(axis=-1)[..., None]).astype(float)})
    nearest = np.take(np.array(domain.hard, float), np.abs(labels[..., None] - domain.hard).argmin(axis=-1))
    return units.updated({name: np.where(labels == units.overload.ignored_label(units.options), labels, nearest)})


def has_soft_labels(units: Units) -> bool:
    """Whether any of the `units` has a label that is not a hard one."""
    found = _hard_label_domain(units)
    if found is None:
        return False
    (name, domain), ignored = found, units.overload.ignored_label(units.options)
    return not np.isin(units.arrays[name], domain.hard if ignored is None else [*domain.hard, ignored]).all()
