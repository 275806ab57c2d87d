"""What the gate notes while a run is judged: where the errors lie, which calls gave no numbers, and what it ran on.

A finding groups points under a guessed cause and keeps only their largest error. These notes need no guess, and they
change whenever any of those points does.
"""

import hashlib
import math
import os
import platform
import zlib
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cache

import numpy as np

from oracle.expect.verdict import ACCURATE, IMPRECISE, WRONG
from oracle.judge.graded import Graded, Numbers
from oracle.report.report import environment
from oracle.spec.case import Case, Variant
from oracle.spec.dtypes import Array
from oracle.spec.quantity import VALUE

#: Errors are measured in bounds, where the bound is the largest error that is not `wrong`. Smaller ones than this
#: are not noted: to become `wrong`, they would have to double.
FLOOR = 0.5
#: A larger result is sampled evenly.
_MOST_ELEMENTS = 1 << 17
#: Inputs are divided into regions by their sign and at these sizes.
_SIZES = (1e-20, 1e-8, 1e-4, 1e-2, 0.125, 0.5, 1, 2, 4, 8, 16, 32, 128, 1e3, 1e4, 1e5, 1e8, 1e20)
_EDGES = np.array([-math.inf, *(-size for size in reversed(_SIZES)), 0, *_SIZES, math.inf])
#: The accurate results are digested in this many interleaved parts, to one hexadecimal digit each.
_PARTS = 32
#: Fewer accurate results than this say nothing about the arithmetic behind them.
_TELLING = 1000
#: The variables that choose a library's kernels or its threads.
_DISPATCH = ("ATEN_", "DNNL_", "MKL_", "NPY_", "OMP_NUM", "ONEDNN_", "XLA_FLAGS")


@dataclass(frozen=True)
class Errors:
    """The errors of one quantity in one region that are over `FLOOR`."""

    #: The input of each, or NaN for a result of a whole call.
    positions: Array
    #: In bounds. Positive where the result is too large in size, negative where it is too small or has the wrong sign,
    #: and infinite where it is NaN or infinite.
    sizes: Array


@dataclass(frozen=True)
class Replayed:
    """The result of a witness's call, made again. The arrays are flat."""

    observed: Array
    exact: Array
    bound: Array
    wrong: Array


@dataclass(frozen=True)
class Evidence:
    """The notes on one run."""

    #: How many numbers were graded.
    graded: int
    #: A digest of the cases. Errors by region can be compared only between runs of the same cases.
    cases: str
    #: A digest of the CPU, its threads and the libraries.
    machine: str
    #: A digest of the last bits of the accurate results, or "" if there were too few.
    bits: str
    #: By quantity and region.
    errors: Mapping[str, Mapping[str, Errors]]
    #: By quantity, how many calls of each kind gave no numbers.
    refused: Mapping[str, Mapping[str, int]]
    #: By quantity and call, as `witnesses.name_of` writes them.
    replays: Mapping[str, Replayed] = field(default_factory=dict)


class Recorder:
    """Takes notes on each result that the judge grades."""

    def __init__(self, *, strict: bool) -> None:
        """Errors at extreme inputs are noted only if the run is `strict`, since only then do they fail."""
        self._strict = strict
        self._graded = self._accurate = 0
        self._cases = hashlib.sha256()
        self._bits = np.zeros(_PARTS, np.uint64)
        self._errors: dict[str, dict[str, list[Errors]]] = defaultdict(lambda: defaultdict(list))
        self._refused: dict[str, Counter[str]] = defaultdict(Counter)

    def add(self, outcome: Graded) -> None:
        """Note one `outcome`."""
        case, numbers, quantity = outcome.case, outcome.numbers, outcome.quantity.name
        if outcome.quantity == VALUE:
            self._cases.update(repr((case.options, case.variant.value)).encode())
            for array in case.arrays.values():
                self._cases.update(repr(array.shape).encode() + array.flat[:64].tobytes())
        if numbers is None:
            self._refused[quantity].update([*_settings(case), *_structure(case)])
        elif numbers.observed.size:
            self._graded += numbers.observed.size
            # An odd step does not fall in with rows whose width is a power of two.
            index = np.arange(0, numbers.observed.size, numbers.observed.size // _MOST_ELEMENTS | 1)
            grades = _sampled(numbers.grades, numbers, index)
            self._digest(np.where(grades == ACCURATE, _sampled(numbers.observed, numbers, index), 0))
            errors = _errors(outcome, numbers, index[grades >= IMPRECISE], self._strict)
            for region, part in _by_region(errors, case) if len(errors.sizes) else ():
                self._errors[quantity][region].append(part)

    def _digest(self, accurate: Array) -> None:
        self._accurate += int(np.count_nonzero(accurate))
        bits = np.pad(np.nan_to_num(accurate.astype(float)), (0, -len(accurate) % _PARTS)).view(np.uint64)
        # The bits are mixed, so that one result rounded up does not cancel another rounded down.
        mixed = (bits ^ (bits >> np.uint64(29))) * np.uint64(0x9E3779B97F4A7C15)
        self._bits += (mixed ^ (mixed >> np.uint64(32))).reshape(-1, _PARTS).sum(axis=0, dtype=np.uint64)

    def evidence(self, replays: Mapping[str, Replayed], runs_on: str) -> Evidence:
        """All that was noted, with the `replays` of witnesses, for a run on the device `runs_on`."""
        bits = "".join(f"{zlib.crc32(part.tobytes()) % 16:x}" for part in self._bits)
        errors = {
            quantity: {name: _joined(regions[name]) for name in sorted(regions, key=_order)}
            for quantity, regions in sorted(self._errors.items())
        }
        return Evidence(
            self._graded,
            self._cases.hexdigest()[:12],
            _machine() if runs_on == "cpu" else "",
            bits if self._accurate >= _TELLING else "",
            errors,
            {quantity: dict(sorted(counts.items())) for quantity, counts in sorted(self._refused.items())},
            replays,
        )


def _sampled(array: Array, numbers: Numbers, index: Array) -> Array:
    return np.asarray(np.broadcast_to(array, numbers.observed.shape).flat[index])


def _errors(outcome: Graded, numbers: Numbers, index: Array, strict: bool) -> Errors:
    """Of the elements at `index`, which are all `imprecise` or `wrong`."""
    width = numbers.observed.size // len(numbers.observed)
    if outcome.shared is not None:
        index = index[~outcome.shared[index // width]]
    observed, exact, bound, grades = (
        _sampled(each, numbers, index)
        for each in (numbers.observed, numbers.expected.exact, numbers.expected.imprecise_tolerance, numbers.grades)
    )
    sizes = np.where(np.isfinite(observed), np.fmin(np.abs(observed - exact) / bound, 1e300), np.inf)
    # At a kink the grade goes by the distance to the nearest admissible slope, and it has the last word.
    sizes = np.where(grades == WRONG, np.maximum(sizes, 1.01), np.minimum(sizes, 1))
    too_small = np.isfinite(sizes) & ((observed < exact) != (exact < 0))
    noted, rows, positions = sizes > FLOOR, index // width, np.full(len(index), np.nan)
    if noted.any() and outcome.by_unit:
        positions = outcome.case.units.position[rows]
    if noted.any() and not strict:
        noted &= outcome.extremes[rows] == 1 if outcome.by_unit else (outcome.extremes == 1).all()
    return Errors(positions[noted], np.where(too_small, -sizes, sizes)[noted])


def _by_region(errors: Errors, case: Case) -> Iterator[tuple[str, Errors]]:
    """Each error lies in one range of inputs, and counts again for each setting of its call."""
    # Each edge is a region of its own, since a landmark is likely to lie on one.
    places = np.searchsorted(_EDGES, errors.positions) + np.searchsorted(_EDGES, errors.positions, side="right")
    for place in np.unique(places):
        yield _region(place), Errors(errors.positions[places == place], errors.sizes[places == place])
    for setting in _settings(case):
        yield setting, errors


def _region(place: int) -> str:
    if place >= 2 * len(_EDGES):
        return "in whole calls"
    return f"at {_EDGES[place // 2]:g}" if place % 2 else f"from {_EDGES[place // 2 - 1]:g} to {_EDGES[place // 2]:g}"


def _order(region: str) -> tuple[int, str]:
    names = [_region(place) for place in range(1, 2 * len(_EDGES) + 1)]
    return names.index(region) if region in names else len(names), region


def _joined(parts: list[Errors]) -> Errors:
    return Errors(np.concatenate([each.positions for each in parts]), np.concatenate([each.sizes for each in parts]))


def _settings(case: Case) -> list[str]:
    """How the call differs from the plainest one."""
    found = [name for name in case.settings if name != "reduction"]
    if case.overload.summed(case.options):
        found.append(f"reduction={case.overload.reduction(case.options)}")
    if case.variant is not Variant.PLAIN:
        found.append(case.variant.value)
    return [f"with {each}" for each in found]


def _structure(case: Case) -> list[str]:
    shape = case.passed_shape(case.overload.main.name)
    most = 8 ** math.ceil(math.log2(math.prod(shape)) / 3) if all(shape) else 0
    return [f"with {len(shape)} axes", f"with up to {most} elements"]


@cache
def _machine() -> str:
    features = np.show_config(mode="dicts").get("SIMD Extensions")
    variables = sorted(item for item in os.environ.items() if item[0].startswith(_DISPATCH))
    described = (platform.machine(), features, os.cpu_count(), variables, environment())
    return hashlib.sha256(repr(described).encode()).hexdigest()[:8]
