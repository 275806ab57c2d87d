"""Calls that stress a function's numerics. Each is a plain call with one thing changed."""

import itertools
import math
from collections.abc import Collection, Iterator, Sequence

import numpy as np

from oracle.cases import values
from oracle.definitions.function.draws import Call, normalized
from oracle.definitions.function.edges import Root
from oracle.definitions.function.guesses import Guess
from oracle.spec.domains import Classes, Interval
from oracle.spec.dtypes import Array, DType
from oracle.spec.op import Role

#: The sizes that one element takes: in each dtype, sigmoids saturate at some, and powers overflow at others.
_SIZES = (0, 1, 3, 7, 12, 20, 40, 100, 300, 1000, 1e4, 2.0**-4, 2.0**-10, 2.0**-14, 2.0**-26)
#: The factors that a whole tensor takes.
_GAINS = (2.0**-14, 2.0**-7, 16, 512)


def with_element(guess: Guess, call: Call, element: int, value: float) -> Call:
    """The `call` with one `element` of the tensor of the `guess` set to the `value`."""
    array = np.array(call[guess.name])
    array.flat[element] = value
    return {**call, guess.name: normalized(guess, array)}


def on_edges(guesses: Sequence[Guess], call: Call, roots: Sequence[Root], dtype: DType) -> Iterator[Call]:
    """The `call` on each of its `roots`, and one rounding to each side of those that are no pole."""
    by_name = {guess.name: guess for guess in guesses}
    for root in roots:
        guess = by_name[root.name]
        assert guess.interval is not None
        # Beside 0 lie the subnormal numbers, which are extreme.
        near = [root.value] if root.is_pole or not root.value else dtype.neighbours(root.value)
        yield from (with_element(guess, call, root.element, x) for x in values.within(guess.interval, dtype, near))


def magnitudes(guesses: Sequence[Guess], call: Call, dtype: DType, masked: Collection[str]) -> Iterator[Call]:
    """The first element of each real tensor of the `call` at every size, and at -inf if that tensor may be `masked`."""
    for guess in guesses:
        if domain := guess.interval:
            signed = np.array([sign * size for size in _SIZES for sign in (1, -1)]) + 0.0
            ends = [end + signed for end in (domain.low, domain.high) if 0 < abs(end) < math.inf]
            pool = [*values.within(domain, dtype, np.concatenate([signed, *ends]))]
            if guess.name in masked:
                pool.append(-np.inf)
            yield from (with_element(guess, call, 0, value) for value in pool)


def relations(guesses: Sequence[Guess], call: Call, dtype: DType) -> Iterator[Call]:
    """The `call` with whole tensors constant, scaled or shifted, with two of them alike, and with all of it masked."""
    reals = [guess for guess in guesses if guess.interval]
    changes: list[dict[str, Array]] = []
    for group in [*([guess] for guess in reals), *([reals] if len(reals) > 1 else [])]:
        arrays = {guess.name: call[guess.name] for guess in group}
        changes += [{name: np.full(x.shape, level) for name, x in arrays.items()} for level in (0.0, 1.0, -1.0)]
        changes += [{name: np.where(_first_row(x), 0, x) for name, x in arrays.items()}]
        changes += [{name: x * gain for name, x in arrays.items()} for gain in _GAINS]
        offsets = (20, -20, -200, min(1e4, 1 / 16 / dtype.eps))
        changes += [{name: x + offset for name, x in arrays.items()} for offset in offsets]
    for first, second in itertools.combinations(guesses, 2):
        if first.core == second.core and first.interval and second.is_real:
            own, other = call[first.name], call[second.name]
            changes += [{first.name: other}, {first.name: -other}, {first.name: np.where(_first_row(own), other, own)}]
            changes += [{first.name: other + (own - other) / 2**bits} for bits in (5, 10)]
    for guess in guesses:
        changes += [{guess.name: array} for array in _emptied(guess, call[guess.name])]
    by_name = {guess.name: guess for guess in guesses}
    for change in changes:
        if all(_is_inside(by_name[name], dtype.round(array)) for name, array in change.items()):
            yield call | {name: normalized(by_name[name], array) for name, array in change.items()}


def _first_row(array: Array) -> Array:
    return np.arange(array.size).reshape(array.shape) < (array.shape[-1] if array.ndim > 1 else 1)


def _emptied(guess: Guess, array: Array) -> list[Array]:
    """A mask or labels with nothing in the first row, and with nothing at all. A distribution with one class."""
    if isinstance(guess.domain, Classes):
        nothing = guess.ignored
    elif guess.domain.discrete:
        nothing = min(guess.domain.hard) if len(guess.domain.hard) == 2 or guess.role is Role.MASK else None  # type: ignore[assignment]
    elif guess.normalized is not None and not guess.is_logarithmic:
        return [(array == array.max(guess.normalized, keepdims=True)).astype(float)]
    else:
        nothing = None
    if nothing is None:
        return []
    return [np.where(mask, nothing, array).astype(array.dtype) for mask in (_first_row(array), True)]


def _is_inside(guess: Guess, array: Array) -> bool:
    domain = guess.domain
    return (
        not isinstance(domain, Interval) or domain.discrete or bool((domain.contains(array) & np.isfinite(array)).all())
    )
