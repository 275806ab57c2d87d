"""Calls of any size that resemble the example. They reuse its elements, so that relations between tensors survive."""

from collections.abc import Mapping, Sequence
from typing import TypeAlias

import numpy as np

from oracle.cases.regimes import margins
from oracle.definitions.function.guesses import ADDITIVE_MASK, Guess
from oracle.spec.case import GAP, Regime
from oracle.spec.domains import REAL, Classes, Interval
from oracle.spec.dtypes import Array
from oracle.spec.op import Role

Sizes: TypeAlias = Mapping[str, int]
#: The tensors of one call.
Call: TypeAlias = dict[str, Array]

#: As shares of a tensor's spread: the noise that tensors of one shape have in common, and each element's own.
_COMMON_NOISE, _OWN_NOISE = 0.3, 0.03
#: How far a fresh model is from the example, in logits.
_FRESH_NOISE = 0.5
#: The numbers nearest to the ends of a domain that are still drawn.
_INSET = 2.0**-8


def resized(guesses: Sequence[Guess], call: Call, sizes: Sizes, kept: Mapping[str, Array] | None = None) -> Call:
    """The `call` at other `sizes`. An axis is cut short or has its places repeated, unless `kept` lists them."""
    before = {letter: n for guess in guesses for letter, n in zip(guess.core, call[guess.name].shape, strict=True)}
    places = {letter: np.arange(n) * min(before[letter], n) // n for letter, n in sizes.items() if letter in before}
    places |= kept or {}
    found = {}
    for guess in guesses:
        array = call[guess.name][np.ix_(*(places[letter] for letter in guess.core))] if guess.core else call[guess.name]
        if isinstance(guess.domain, Classes):
            classes = places[guess.domain.of]
            array = np.where(array == guess.ignored, array, np.searchsorted(classes, array).clip(max=len(classes) - 1))
        found[guess.name] = normalized(guess, np.array(array))
    return found


def normalized(guess: Guess, array: Array) -> Array:
    """The `array` with the sums that the `guess` asks for."""
    axis = guess.normalized
    if axis is None:
        return array
    if guess.interval is None:
        return np.asarray(
            np.moveaxis(np.arange(array.shape[axis]) == array.argmax(axis)[..., None], -1, axis).astype(array.dtype)
        )
    if guess.is_logarithmic:
        array = np.where(np.isinf(array).all(axis, keepdims=True), 0, array)
        return np.asarray(np.minimum(array - np.logaddexp.reduce(array, axis, keepdims=True), 0))
    array = np.where(array.any(axis, keepdims=True), array, 1)
    return np.asarray(array / array.sum(axis, keepdims=True))


def _unbounded(domain: Interval, array: Array) -> Array:
    """The numbers of the `domain` on the whole real line, where noise can be added."""
    width = domain.high - domain.low
    if np.isfinite(width):
        share = np.clip((array - domain.low) / width, _INSET, 1 - _INSET)
        return np.asarray(np.log(share / (1 - share)))
    if np.isfinite(domain.low) or np.isfinite(domain.high):
        return np.log(np.clip(array - domain.low if np.isfinite(domain.low) else domain.high - array, 2.0**-20, 1e30))
    return array


def _bounded(domain: Interval, array: Array) -> Array:
    if np.isfinite(domain.high - domain.low):
        share = np.minimum(1 / (1 + np.exp(-array)), 1 - _INSET)
        return np.asarray(domain.low + (domain.high - domain.low) * share)
    if np.isfinite(domain.low) or np.isfinite(domain.high):
        return np.asarray(domain.low + np.exp(array) if np.isfinite(domain.low) else domain.high - np.exp(array))
    return array


def _spread(array: Array) -> float:
    ordinary = array[np.abs(array) < 1e4]
    return float(ordinary.std()) if ordinary.size else 0.0


def example_call(guesses: Sequence[Guess], rng: np.random.Generator) -> Call:
    """The example, with noise on each constant tensor, and with other numbers where it is outside a declared domain."""
    call = {}
    for guess in guesses:
        array, domain = guess.example, guess.domain
        if isinstance(domain, Interval) and domain.discrete:
            hard = np.array(domain.hard)
            array = np.where(array <= -1e4, -np.inf, array) if domain == ADDITIVE_MASK else array
            array = np.where(domain.contains(array), array, rng.choice(hard, array.shape)).astype(array.dtype)
        elif isinstance(domain, Interval):
            noise = rng.standard_normal(array.shape)
            array = np.where(domain.contains(array), array, _bounded(domain, noise))
            if array.size > 1 and (array == array.flat[0]).all():
                array = _bounded(domain, _unbounded(domain, array) + noise * (0.25 if array.flat[0] else 1))
        call[guess.name] = array
    return call


def training_call(
    guesses: Sequence[Guess], example: Call, sizes: Sizes, free: Sequence[str], regime: Regime, rng: np.random.Generator
) -> Call:
    """A batch of the `sizes` that resembles the `example`, whose first tensor has learnt what the `regime` has.

    Most of the noise varies only along the `free` axes, so that the corners of a box stay in their order.
    """
    call, common = resized(guesses, example, sizes), dict[str, Array]()

    shuffles: dict[str, tuple[Array, ...]] = {}

    def shuffled(guess: Guess) -> Array:
        """Each element comes from any place on the free axes, the same for all tensors of one shape."""
        if guess.core not in shuffles:
            shape = [sizes[letter] if letter in free else 1 for letter in guess.core]
            drawn = [rng.integers(0, n, shape) for n in guess.example.shape]
            own = np.indices(guess.shape(sizes), sparse=True)
            shuffles[guess.core] = tuple(
                x if letter in free else y % n
                for letter, x, y, n in zip(guess.core, drawn, own, guess.example.shape, strict=True)
            )
        return np.asarray(example[guess.name][shuffles[guess.core]])

    def noise_for(guess: Guess) -> Array:
        return rng.standard_normal([sizes[letter] if letter in free or not free else 1 for letter in guess.core])

    for guess in guesses:
        array = call[guess.name]
        if isinstance(guess.domain, Classes):
            labels = rng.integers(0, sizes[guess.domain.of], array.shape)
            call[guess.name] = np.where(array == guess.ignored, array, labels)
        elif domain := guess.interval:
            # Places that were only repeated would make rows far more alike than the example's are.
            array = shuffled(guess) if domain == REAL and np.isfinite(array).all() else array
            noise = _COMMON_NOISE * common.setdefault(guess.core, noise_for(guess))
            noise = noise + _OWN_NOISE * rng.standard_normal(array.shape)
            spread = min(_spread(_unbounded(domain, example[guess.name])) or 1.0, np.inf if domain == REAL else 1)
            call[guess.name] = _bounded(domain, _unbounded(domain, array) + spread * noise)
    main, own = guesses[0], call[guesses[0].name]
    if regime is Regime.FRESH:
        # The example may be of a model that has converged.
        domain = main.interval or REAL
        step = (
            _FRESH_NOISE * noise_for(main) * min(_spread(own) or 1, 1)
            if domain == REAL
            else _FRESH_NOISE * noise_for(main)
        )
        call[main.name] = (
            -np.abs(own + step) if main.is_logarithmic else _bounded(domain, _unbounded(domain, own) + step)
        )
    else:
        call[main.name] = _learnt(guesses, call, regime, rng)
    return {guess.name: normalized(guess, np.asarray(call[guess.name])) for guess in guesses}


def _learnt(guesses: Sequence[Guess], call: Call, regime: Regime, rng: np.random.Generator) -> Array:
    main, own = guesses[0], call[guesses[0].name]
    domain = main.interval or REAL
    for other in (each for each in guesses[1:] if each.role is not Role.MASK):
        target = call[other.name]
        if isinstance(other.domain, Classes) and main.core.replace(other.domain.of, "", 1) == other.core:
            axis = main.core.rindex(other.domain.of)
            is_label = np.moveaxis(np.arange(own.shape[axis]) == target[..., None], -1, axis)
            return _confident(main, own, is_label, axis, regime, rng)
        if other.core != main.core or other.role is Role.TRAINED:
            continue
        if other.interval is None and other.normalized is not None:
            return _confident(main, own, target > 0, other.normalized, regime, rng)
        if other.interval is None and domain.high > 0 and len(np.unique(target)) == 2:
            margin = margins(regime, rng, own.shape) * np.where(target > 0, 1, -1)
            return np.where(np.isnan(margin), own, _bounded(domain, margin))
        if other.interval == domain:
            goal = _unbounded(domain, target)
            return _bounded(domain, goal + GAP[regime] * (_unbounded(domain, own) - goal))
    return own


def _confident(main: Guess, own: Array, is_label: Array, axis: int, regime: Regime, rng: np.random.Generator) -> Array:
    is_probability = main.interval is not None and main.interval.low == 0
    logits = np.log(own) if is_probability else own
    others = np.logaddexp.reduce(np.where(is_label, -np.inf, logits), axis, keepdims=True)
    margin = margins(regime, rng, others.shape)
    logits = np.where(is_label & np.isfinite(margin + others), others + margin, logits)
    logs = logits - np.logaddexp.reduce(logits, axis, keepdims=True)
    if is_probability:
        return np.asarray(np.minimum(np.exp(logs), 1 - _INSET))
    return np.asarray(logs if main.is_logarithmic else logits)


def plain_calls(guesses: Sequence[Guess], example: Call, sizes: Sizes) -> list[Call]:
    """Three calls on short numbers, in which the first element meets each kind of label, sign and mask.

    In the first it counts and is its label's class. In the second it counts and is not. In the third it is masked.
    """
    call, found = resized(guesses, example, sizes), []
    for turn in range(3):
        found.append(
            {guess.name: _plain(guess, call[guess.name], sizes, turn, guess is guesses[0]) for guess in guesses}
        )
    return found


def _plain(guess: Guess, array: Array, sizes: Sizes, turn: int, is_main: bool) -> Array:
    domain, first = guess.domain, np.arange(array.size).reshape(array.shape) == 0
    if isinstance(domain, Classes):
        labels = np.full(array.shape, sizes[domain.of] - 1 if turn == 1 else 0)
        return np.where(first, guess.ignored, labels) if turn == 2 and guess.ignored is not None else labels
    if domain.discrete:
        if len(domain.hard) > 2:
            return array
        on, off = max(domain.hard), min(domain.hard)
        if guess.role is Role.MASK:
            array = np.where([first & False, np.flip(first) & ~first, first][turn], off, on).astype(array.dtype)
        else:
            array = np.where(first, off if turn == 1 else on, array).astype(array.dtype)
        return normalized(guess, array)
    step = 2.0 ** np.floor(np.log2(_spread(array) or 1)) / 8
    short = np.where(np.isfinite(array), np.round(array / step) * step, 0) + 0.0
    array = np.where(domain.contains(short) & (short != 0) & (short != domain.high), short, array)
    array = np.where(np.isfinite(array), array, -1.0)
    if domain == REAL and not is_main and array.flat[0] * (-1 if turn == 1 else 1) < 0:
        array = -array
    return normalized(guess, np.asarray(array))
