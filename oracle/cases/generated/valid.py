"""Valid calls of one overload: first every pair of settings, then as many other calls as are wanted."""

import itertools
import random
from collections.abc import Iterator, Sequence
from typing import Any

from oracle.cases.covering import Row, each_level, pairwise
from oracle.cases.generated.call import GeneratedCall
from oracle.cases.generated.maker import Maker, Presence, Recipe
from oracle.cases.scope import Scope
from oracle.spec.constraints import allows, option_violations
from oracle.spec.dtypes import DType
from oracle.spec.op import Batching, Option, Options, Scalar, Shape, Tensor

_MOST_AXES = 6
#: One sample in this many is empty.
_EMPTY_EVERY = 12
#: The default count is at least this, because an op with few settings still has many shapes.
_FEWEST = 48
#: The largest axis for each number of batch axes, which keeps a sample to a few dozen units.
_LARGEST = (1, 24, 7, 5, 4, 3, 3)
#: Rows have one of the first `_WIDTHS` widths until the signatures run out, and are never wider than `_WIDEST`.
_WIDTHS, _WIDEST = 7, 64
#: After this many repeats in a row, there is taken to be no new signature left.
_EXHAUSTED = 2000


def spellings(option: Option) -> list[Scalar]:
    """The `option`'s values. A real one is also given as an int and a bool, which libraries parse by other paths."""
    found = list(option.values)
    if option.domain:
        whole = [int(each) for each in found if isinstance(each, float) and each.is_integer()] or [1, 2]
        found += [float(each) for each in found if type(each) is int]
        found += [each for each in (max(whole, key=abs), True, False) if allows(option, each)]
    return list({repr(each): each for each in found}.values())


class ValidCalls:
    """An iterable of calls within a scope, in the given dtypes. A row is one choice of each of a call's settings."""

    def __init__(self, scope: Scope, dtypes: Sequence[DType]) -> None:
        self._scope, self._overload = scope, scope.overload
        self._rng = random.Random(f"{scope.seed} {scope.overload.label}")
        self._maker = Maker(scope, self._rng)
        overload = self._overload
        ranks = [rank for rank in overload.ranks if rank + len(overload.main.core) <= _MOST_AXES]
        self._options = {
            name: [each for each in spellings(option) if each is not None or name not in scope.always]
            for name, option in overload.options.items()
            if name in scope.free
        }
        self._tensors = {name: self._presences(tensor) for name, tensor in overload.tensors.items()}
        #: The factors that rows choose from, in this order.
        self._levels: list[Sequence[Any]] = [dtypes, ranks, *self._options.values(), *self._tensors.values()]
        self._fixed = {
            name: scope.pins.get(name, option.default)
            for name, option in overload.options.items()
            if name in scope.pins or option.required
        }
        widths = [overload.core_sizes(width) for width in range(1, min(_WIDEST, overload.widest) + 1)]
        self._sizes = [sizes for sizes in widths if 0 not in sizes.values()]
        self._seen: set[object] = set()
        self._rows = list(pairwise([len(each) for each in self._levels], self._allowed, self._rng))
        self._rng.shuffle(self._rows)
        self._empty_rows = each_level([row for row in self._rows if ranks[row[1]]]) if overload.empty else []

    @property
    def covering(self) -> int:
        """The first this many samples hold every pair of settings, and every setting with an empty tensor."""
        rows = len(self._rows)
        return max(rows + rows // (_EMPTY_EVERY - 1), _EMPTY_EVERY * len(self._empty_rows), _FEWEST)

    def __iter__(self) -> Iterator[GeneratedCall]:
        filled = self._samples(self._rows, empty=False)
        empty = self._samples(self._empty_rows, empty=True)
        for place, sample in enumerate(filled, 1):
            yield sample
            if place % (_EMPTY_EVERY - 1) == 0:
                yield from itertools.islice(empty, 1)

    def _presences(self, tensor: Tensor) -> list[Presence]:
        scope = self._scope
        needed = not tensor.optional or tensor.name in (*scope.always, *scope.pins)
        if not needed and tensor.name not in scope.free:
            return [Presence.ABSENT]
        presences = [Presence.WHOLE] if needed else [Presence.ABSENT, Presence.WHOLE]
        if tensor.batching in (Batching.BROADCAST, Batching.ONE_AXIS):
            presences.append(Presence.BROADCAST)
        return presences

    def _passed(self, row: Row) -> Options:
        chosen = zip(self._options.items(), row[2:], strict=False)
        return self._fixed | {name: levels[level] for (name, levels), level in chosen}

    def _allowed(self, row: Row) -> bool:
        """Whether the options go together, and the rank has the axes that they name."""
        overload = self._overload
        if not (overload.rules or overload.main.axes):
            return True
        options = {**overload.defaults, **self._passed(row)}
        if overload.rules and any(option_violations(overload, options)):
            return False
        ndim = self._levels[1][row[1]] + len(overload.main.core)
        return all(-ndim <= axis < ndim for axis in overload.main.core_axes(ndim, options))

    def _samples(self, first: Sequence[Row], *, empty: bool) -> Iterator[GeneratedCall]:
        if not first:
            return
        repeats = 0
        for row in itertools.chain(first, self._random_rows(empty)):
            # Where the small shapes are used up, larger ones are tried.
            for _ in range(4):
                if recipe := self._new_recipe(row, empty, growth=repeats // 4):
                    repeats = 0
                    yield self._maker.sample(recipe)
                    break
                repeats += 1
            if repeats > _EXHAUSTED:
                return

    def _random_rows(self, empty: bool) -> Iterator[Row]:
        uniform, counts = self._rng.random, [len(levels) for levels in self._levels]
        while True:
            row = tuple([int(uniform() * count) for count in counts])
            if self._allowed(row) and (self._levels[1][row[1]] or not empty):
                yield row

    def _new_recipe(self, row: Row, empty: bool, growth: int) -> Recipe | None:
        """The `row` with sizes drawn for it, or None if that signature has been made before."""
        overload, uniform = self._overload, self._rng.random
        rank, passed = self._levels[1][row[1]], self._passed(row)
        largest = _LARGEST[rank] + (growth >> max(rank - 1, 0))
        axes = [1 + int(uniform() * largest) for _ in range(rank)]
        if empty:
            axes[int(uniform() * rank)] = 0
        batch, options = tuple(axes), {**overload.defaults, **passed}
        batches = {
            name: self._batch_of(overload.tensors[name], levels[level], batch, options)
            for (name, levels), level in zip(self._tensors.items(), row[2 + len(self._options) :], strict=True)
            if levels[level] is not Presence.ABSENT
        }
        sizes = self._sizes[int(uniform() * min(len(self._sizes), _WIDTHS + growth))]
        key = (row[0], row[2 : 2 + len(self._options)], *batches.items(), *sizes.values())
        if key in self._seen:
            return None
        self._seen.add(key)
        return Recipe(self._levels[0][row[0]], passed, options, batches, batch, sizes)

    def _batch_of(self, tensor: Tensor, presence: Presence, batch: Shape, options: Options) -> Shape:
        if self._overload.shared(tensor, options):
            return ()
        if presence is Presence.WHOLE or not batch:
            return batch
        uniform = self._rng.random
        if tensor.batching is Batching.ONE_AXIS:
            axis = int(uniform() * len(batch))
            return (*batch[:axis], 1, *batch[axis + 1 :])
        # Where the core axes are placed by the rank, dropping an axis would move them.
        dropped = 0 if tensor.axes else int(uniform() * (len(batch) + 1))
        kept = tuple([size if uniform() < 0.6 else 1 for size in batch[dropped:]])
        return kept if kept != batch else (1,) * len(batch)
