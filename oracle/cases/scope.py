"""The part of an op that one implementation is asked about, and how cases are made to fit it."""

import math
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from oracle.case import Case, Manner
from oracle.declared import Limits
from oracle.dtypes import DType
from oracle.spec import Form, Options, Scalar
from oracle.units import per_unit

LAYOUTS = (Manner.STRIDED, Manner.TRANSPOSED, Manner.MISMATCHED, Manner.EXPANDED)


@dataclass(frozen=True)
class Scope:
    form: Form
    dtype: DType
    seed: int = 0
    #: The options and optional tensors that cases may vary.
    free: tuple[str, ...] = ()
    #: Options held at a value, and tensors filled with one.
    pins: Mapping[str, Scalar] = field(default_factory=dict)
    #: The optional tensors that every call passes.
    always: tuple[str, ...] = ()
    limits: Limits = field(default_factory=Limits)

    def rng(self, purpose: object) -> np.random.Generator:
        """A stream of its own for each purpose, so that one case does not change when another is left out."""
        return np.random.default_rng([self.seed, zlib.crc32(f"{self.dtype} {purpose}".encode())])

    def options(self, **changes: Scalar) -> Options:
        """The defaults, with the changes that this scope allows."""
        allowed = {name: value for name, value in changes.items() if name in self.free}
        return {name: {**allowed, **self.pins}.get(name, value) for name, value in self.form.defaults.items()}

    def reduced(self, reduction: str) -> dict[str, Scalar]:
        """The option that asks for a reduction, in the op's own spelling."""
        values = self.form.options["reduction"].values if "reduction" in self.form.options else ()
        return {"reduction": each for each in values if self.form.reduction({"reduction": each}) == reduction}

    def width(self, wanted: int) -> int:
        return -(-wanted // self.limits.multiple) * self.limits.multiple if self.form.main.core else 1

    def excess(self, case: Case) -> str | None:
        """The declared limit that the case is outside of, if any."""
        main, limits = case.arrays[self.form.main.name], self.limits
        if limits.contiguous and case.manner in LAYOUTS:
            return "contiguous"
        if limits.ndim and main.ndim not in limits.ndim:
            return "ndim"
        if limits.dtypes and case.manner.mixed:
            return "dtypes"
        last = case.units.width if self.form.main.core else math.prod(main.shape[-1:])
        if last % limits.multiple:
            return "multiple"
        return None if self.in_range(case).all() else "range"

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
        multiple = 1 if self.form.main.core else self.limits.multiple
        ranks = [ndim - len(self.form.main.core) for ndim in self.limits.ndim] or [max(len(case.batch), 1)]
        rank = min((rank for rank in ranks if rank in self.form.ranks), key=lambda rank: rank or 9, default=None)
        if not len(index) or rank is None:
            return None
        piece = case.piece and case.piece * multiple
        if piece and multiple > 1:
            # A piece is now a sum of copies, which must not overflow.
            index = np.repeat(index[np.abs(case.units.position[index]) < self.dtype.max**0.25], multiple)
        index = np.resize(index, -(-len(index) // multiple) * multiple) if rank else index[:1]
        rows = math.gcd(len(index) // multiple, 6) if rank > 1 and not piece else 1
        batch = (*(rows, *(1,) * rank)[: rank - 1], len(index) // rows) if rank else ()
        fitted = Case.of(case.units.take(index), case.dtype, batch, piece=piece)
        fitted = replace(case, arrays=fitted.arrays, piece=piece)
        return fitted if len(index) and self.excess(fitted) is None else None
