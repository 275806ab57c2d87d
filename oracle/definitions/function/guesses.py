"""What each tensor of an example seems to be: its axes, its domain and its role in training."""

import itertools
import re
import string
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from oracle.definitions.function.example import Example, Given
from oracle.definitions.roles import role_of
from oracle.errors import OracleError, unknown
from oracle.spec import domains
from oracle.spec.domains import Classes, Interval
from oracle.spec.dtypes import Array
from oracle.spec.op import Role

#: A mask that is added to scores.
ADDITIVE_MASK = Interval(high=0, hard=(0, -np.inf), discrete=True)
_MASK_NAMES = re.compile("mask|valid|keep|pad|done")
#: Tensors that take both signs, even if the few numbers of an example do not.
_SIGNED_NAMES = re.compile("logit|advantage|reward|return|hidden|embed")
#: A row of 16-bit probabilities sums to 1 within this.
_SUM_TOLERANCE = 2e-2
#: The domains that a command line or a configuration file can name.
_NAMED = {
    name.lower(): getattr(domains, name)
    for name in "REAL POSITIVE NON_NEGATIVE PROBABILITY LOG_PROBABILITY LABEL HARD_LABEL SIGN DISTRIBUTION".split()  # noqa: SIM905
}


@dataclass(frozen=True, eq=False)
class Guess:
    """One tensor of the call."""

    name: str
    example: Array
    #: One letter for each axis. Axes of equal sizes in the example keep equal sizes.
    core: str
    #: An integer tensor takes the `hard` values of a discrete interval, unless it holds classes.
    domain: Interval | Classes
    role: Role
    #: The axis along which it sums to 1, or its exponentials do if its domain is that of log-probabilities.
    normalized: int | None = None
    #: A label outside the classes that marks an ignored position.
    ignored: int | None = None

    @property
    def is_real(self) -> bool:
        return self.example.dtype.kind == "f"

    @property
    def interval(self) -> Interval | None:
        """Its domain, if it may take any number of one."""
        return self.domain if isinstance(self.domain, Interval) and not self.domain.discrete else None

    def shape(self, sizes: Mapping[str, int]) -> tuple[int, ...]:
        """Its shape where the axes have these `sizes`."""
        return tuple(sizes[letter] for letter in self.core)

    def __str__(self) -> str:
        text = str(self.domain)
        if isinstance(self.domain, Interval) and len(self.domain.hard) > 4:
            text = f"{len(self.domain.hard)} whole numbers from {self.domain.low:g} to {self.domain.high:g}"
        if self.normalized is not None:
            text += f", {'exp ' if self.is_logarithmic else ''}sums to 1 over {self.core[self.normalized]}"
        return text if self.ignored is None else f"{text} or {self.ignored}"

    @property
    def is_logarithmic(self) -> bool:
        return self.interval is not None and self.interval.high == 0


def guesses_of(example: Example, declared: Mapping[str, Any], ignored: int | None) -> list[Guess]:
    """A guess for each of the `example`'s tensors, a trained one first. The `declared` domains take precedence.

    `ignored` is the label that the function says it ignores.
    """
    for name in declared:
        if name not in example.tensors:
            raise unknown("tensor", name, example.tensors)
    unused = (letter for letter in string.ascii_uppercase if letter not in (*example.tensors, *example.options))
    sizes = dict.fromkeys(size for each in example.tensors.values() for size in each.array.shape)
    letters = dict(zip(sizes, unused, strict=False))
    reals = [name for name, each in example.tensors.items() if each.array.dtype.kind == "f"]
    marked = [name for name in reals if example.tensors[name].requires_grad]
    inputs = [name for name in reals if not example.tensors[name].parameter]
    # A module's parameters come marked, which says nothing about its inputs.
    is_marked = not set(marked).isdisjoint(inputs)
    first = next((name for name in inputs if name in marked or not is_marked), reals[0])
    found = []
    for name, given in example.tensors.items():
        core = "".join(letters[size] for size in given.array.shape)
        guess = Guess(name, given.array, core, domains.REAL, Role.TRAINED)
        if name in reals:
            guess = _real(guess, given, is_trained=name == first or name in marked)
        else:
            guess = _integer(
                guess, given, [example.tensors[each].array.shape for each in (first, *reals)], letters, ignored
            )
        guess = _declared(guess, declared[name]) if name in declared else guess
        role = Role.TRAINED if name == first or name in marked else role_of(name, guess.domain)
        if role is Role.TRAINED and name not in (first, *marked) and (is_marked or given.parameter):
            role = Role.CONSTANT
        is_mask = guess.interval is None and (_MASK_NAMES.search(name) or given.dtype == "bool")
        found.append(replace(guess, role=Role.MASK if is_mask or guess.domain == ADDITIVE_MASK else role))
    if found[list(example.tensors).index(first)].interval is None:
        raise OracleError(f"{first} is the function's input; give it a domain of reals")
    return sorted(found, key=lambda guess: guess.name != first)


def _real(guess: Guess, given: Given, *, is_trained: bool) -> Guess:
    array = guess.example
    values = np.unique(array)
    if np.isnan(array).any():
        raise OracleError(f"the example's {guess.name} holds NaN; give it numbers")
    if given.parameter or _SIGNED_NAMES.search(guess.name) or not values.any():
        return guess
    is_varied = len(values) > 1 or _MASK_NAMES.search(guess.name)
    if not is_trained and is_varied:
        for domain in (domains.HARD_LABEL, domains.SIGN):
            if domain.contains(values).all():
                return replace(guess, domain=domain, normalized=_unit_axis(array))
        if ((values == 0) | (values <= -1e4)).all():
            return replace(guess, domain=ADDITIVE_MASK)
        if role_of(guess.name, domains.REAL) is Role.LABEL and array.size > 2 * len(values) and not (values % 1).any():
            return replace(guess, domain=_discrete(values))
    if values[0] >= 0 and values[-1] <= 1 and values[0] < 1:
        return replace(guess, domain=domains.PROBABILITY, normalized=_unit_axis(array))
    if values[0] >= 0:
        return replace(guess, domain=domains.POSITIVE if values[0] else domains.NON_NEGATIVE)
    if values[-1] <= 0:
        return replace(guess, domain=domains.LOG_PROBABILITY, normalized=_unit_axis(np.exp(array)))
    return guess


def _unit_axis(array: Array) -> int | None:
    axes = (axis for axis in range(array.ndim)[::-1] if array.shape[axis] > 1)
    return next((axis for axis in axes if np.allclose(array.sum(axis), 1, 0, _SUM_TOLERANCE)), None)


def _discrete(values: Array) -> Interval:
    return Interval(float(values[0]), float(values[-1]), hard=tuple(values.tolist()), discrete=True)


def _integer(
    guess: Guess, given: Given, shapes: list[tuple[int, ...]], letters: Mapping[int, str], ignored: int | None
) -> Guess:
    """Classes count along the first axis of a real tensor, from its end, that the labels lack and would fit."""
    values = np.unique(guess.example)
    is_binary = bool(np.isin(values, (0, 1)).all())
    if given.dtype == "bool" or (is_binary and _MASK_NAMES.search(guess.name)):
        return replace(guess, domain=domains.HARD_LABEL)
    if len(stray := values[values < 0]) == 1:
        ignored = int(stray[0])
    top = values[values != ignored].max(initial=1)
    spare = (
        size
        for shape in shapes
        for size in shape[::-1]
        if size > top and shape.count(size) > guess.example.shape.count(size)
    )
    is_counted = len(stray) <= 1 and not re.search("len|size|count|num_|position", guess.name)
    if is_counted and not np.array_equal(values, [-1, 1]) and (size := next(spare, None)):
        return replace(guess, domain=Classes(letters[size]), ignored=ignored)
    return replace(guess, domain=domains.HARD_LABEL if is_binary else _discrete(values))


def _declared(guess: Guess, given: Any) -> Guess:
    domain = parsed_domain(guess.name, given)
    if isinstance(domain, Classes):
        if not isinstance(guess.domain, Classes):
            raise OracleError(f"no axis of the example fits {guess.name} as its classes; give it an interval")
        return guess
    if not guess.is_real and not domain.discrete:
        if not np.isfinite(domain.high - domain.low) or domain.high - domain.low > 1 << 20:
            raise OracleError(f"{guess.name} holds integers; give it a short interval, such as [0, 9]")
        domain = _discrete(np.arange(np.ceil(domain.low), np.floor(domain.high) + 1))
    axis = guess.normalized if guess.normalized is not None else len(guess.core) - 1
    return replace(
        guess, domain=replace(domain, simplex=False), normalized=axis if domain.simplex else None, ignored=None
    )


def parsed_domain(name: str, given: Any) -> Interval | Classes:
    """The domain `given` for the tensor `name`: itself, a word such as "positive", or a pair of ends."""
    if isinstance(given, Interval | Classes):
        return given
    if isinstance(given, str):
        word = given.strip().lower().replace("-", "_")
        if word not in _NAMED:
            raise unknown("domain", given, _NAMED)
        return _NAMED[word]  # type: ignore[no-any-return]
    ends = list(given) if isinstance(given, tuple | list) else []
    if (
        len(ends) != 2
        or not all(isinstance(end, int | float) for end in ends)
        or not all(a < b for a, b in itertools.pairwise(ends))
    ):
        raise OracleError(f"the domain of {name} cannot be {given!r}; write it like positive, or like [0, 1]")
    return Interval(float(ends[0]), float(ends[1]))
