"""The part of an op that one implementation is asked about, and how cases are made to fit it."""

import math
import zlib
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from oracle.spec.case import Case, Variant
from oracle.spec.dtypes import DType
from oracle.spec.limits import Limits
from oracle.spec.op import Options, Overload, Scalar
from oracle.spec.units import per_unit

LAYOUTS = (Variant.STRIDED, Variant.TRANSPOSED, Variant.CHANNELS_LAST, Variant.MISMATCHED, Variant.EXPANDED)
#: A case that is called one unit at a time keeps this many.
_MOST_CALLS = 2048


class _Unbatched(Case):
    def pieces(self) -> list[Case]:
        lone = (self.units.take([row]) for row in range(len(self.units)))
        return [Case.of(units, self.dtype, (), variant=self.variant, modes=self.modes) for units in lone]


@dataclass(frozen=True)
class Scope:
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
        return -(-wanted // self.limits.multiple) * self.limits.multiple if self.overload.main.core else 1

    def excess(self, case: Case) -> str | None:
        """The declared limit that the case is outside of, if any."""
        main, limits = case.arrays[self.overload.main.name], self.limits
        # First, as it is the one limit that costs points, where the others only reshape them.
        if limits.range and not self.in_range(case).all():
            return "range"
        if limits.contiguous and case.variant in LAYOUTS:
            return "contiguous"
        if limits.ndim and main.ndim - len(case.batch) * isinstance(case, _Unbatched) not in limits.ndim:
            return "ndim"
        if limits.dtypes and case.variant.mixed:
            return "dtypes"
        last = case.units.width if self.overload.main.core else case.piece or math.prod(main.shape[-1:])
        return "multiple" if last % limits.multiple else None

    def in_range(self, case: Case) -> np.ndarray:
        inside = np.ones(len(case.units), bool)
        for name, (low, high) in self.limits.range.items():
            if (array := case.units.arrays.get(name)) is not None:
                inside &= per_unit((array >= low) & (array <= high), np.logical_and, True)
        return inside

    def fit(self, case: Case) -> Case | None:
        """The case itself or, where it is outside the limits, its units in a call that is inside them."""
        if self.excess(case) is None:
            return case
        index = np.flatnonzero(self.in_range(case))
        multiple = 1 if self.overload.main.core else self.limits.multiple
        ranks = [ndim - len(self.overload.main.core) for ndim in self.limits.ndim] or [max(len(case.batch), 1)]
        rank = min((rank for rank in ranks if rank in self.overload.ranks), key=lambda rank: rank or 9, default=None)
        if not len(index) or rank is None:
            return None
        if not rank:
            return self._one_by_one(case, index)
        piece = case.piece and case.piece * multiple
        if piece and multiple > 1:
            # A piece is now a sum of copies, which must not overflow.
            index = np.repeat(index[np.abs(case.units.position[index]) < self.dtype.max**0.25], multiple)
        index = np.resize(index, -(-len(index) // multiple) * multiple)
        rows = math.gcd(len(index) // multiple, 6) if rank > 1 and not piece else 1
        batch = (*(rows, *(1,) * rank)[: rank - 1], len(index) // rows)
        fitted = Case.of(case.units.take(index), case.dtype, batch, piece=piece)
        fitted = replace(case, arrays=fitted.arrays, piece=piece)
        return fitted if len(index) and self.excess(fitted) is None else None

    def _one_by_one(self, case: Case, index: np.ndarray) -> Case | None:
        """For an implementation that takes no batch axis."""
        units = case.units.take(index[:_MOST_CALLS])
        fields: dict[str, Any] = {"variant": case.variant, "modes": case.modes, "bulk": case.bulk}
        if len(units) == 1:
            fitted = Case.of(units, case.dtype, (), **fields)
        else:
            fitted = _Unbatched.of(units, case.dtype, (len(units),), piece=1, **fields)
        return fitted if self.excess(fitted) is None else None
