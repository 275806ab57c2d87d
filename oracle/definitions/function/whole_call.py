"""The cases of a function whose unit is the whole call, and smaller versions of them for the shrinker."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from oracle.cases.plan import FIRST_ORDER, Plan, Setting
from oracle.cases.sampler import Sampler
from oracle.cases.variants import MODES
from oracle.cases.workloads import LOSS_SCALE
from oracle.definitions.function import stress
from oracle.definitions.function.axes import Axes
from oracle.definitions.function.draws import Call, Sizes, plain_calls, resized, training_call
from oracle.definitions.function.edges import Edges
from oracle.definitions.function.guesses import Guess
from oracle.definitions.function.meaning import Meaning
from oracle.definitions.graph.graph import Graph
from oracle.definitions.graph.recorded import Refused
from oracle.spec.case import TRAINING, Case, Regime, Variant
from oracle.spec.domains import Classes
from oracle.spec.dtypes import Array, DType
from oracle.spec.op import Options
from oracle.spec.quantity import COTANGENT, Mode, direction

#: The letters of the output's axes, whose sizes follow from the others.
OUTPUT_LETTERS = "αβγδεζηθ"
#: The work of all the calls that lie on an edge, which exact arithmetic judges; and their fewest and most.
_EXACT_WORK, _FEWEST_EXACT, _MOST_EXACT = 12_000, 6, 32
#: The work of all the other small calls, which float64 screens.
_SCREENED_WORK = 1_000_000
#: The work and the elements of one workload, and of one call that tries a length.
_WORKLOAD, _LENGTH = (1 << 21, 1 << 17), (1 << 16, 1 << 12)
#: The longest sum in a product of two of its tensors that a workload takes over from the example.
_WIDEST_PRODUCT = 64
#: An example of more elements than this is not judged itself.
_LARGEST_EXAMPLE = 1 << 20
#: One, an odd number, and one past the usual block sizes.
_LENGTHS = (1, 5, 33, 129, 1025)
_VARIANTS = (
    *(Variant.TRAINING, Variant.STRIDED, Variant.TRANSPOSED, Variant.MISMATCHED, Variant.OFFSET),
    *(Variant.REPEATED, Variant.AMONG_OTHERS, Variant.SECOND_BACKWARD, Variant.ALL_GRADIENTS, Variant.DOUBLE_BACKWARD),
)


@dataclass(frozen=True, eq=False)
class FunctionCalls:
    """Calls of one output of a function."""

    meaning: Meaning
    guesses: Sequence[Guess]
    example: Call
    #: The defaults of the function's own options.
    options: Options
    axes: Axes

    def output_sizes(self, sizes: Sizes) -> dict[str, int]:
        """The sizes of the output's axes, where the tensors' axes have these `sizes`."""
        return dict(zip(OUTPUT_LETTERS, self.axes.figures(sizes).output, strict=False))

    def workload(self, sampler: Sampler, regime: Regime, count: int, _: object = None) -> dict[str, Array]:
        """`count` calls in the `regime`, at the `sampler`'s sizes."""
        draw = (self.guesses, self.example, sampler.sizes, self.axes.free, regime, sampler.rng)
        return _stacked([training_call(*draw) for _ in range(count)])

    @cached_property
    def masked(self) -> list[str]:
        """The tensors that act as logits: a shift changes nothing, and -inf takes an element out."""
        call, found = plain_calls(self.guesses, self.example, self.axes.small)[1], []
        for guess in (each for each in self.guesses if each.interval and each.interval.low == -np.inf and each.core):
            shifted = {**call, guess.name: call[guess.name] - 1}
            try:
                results = [
                    self.meaning.at(each, self.options)[1]
                    for each in (call, shifted, stress.with_element(guess, call, 0, -np.inf))
                ]
            except Refused:
                continue
            is_shift_free = guess.normalized is not None or np.allclose(results[0], results[1], 1e-9, 0)
            if is_shift_free and np.isfinite(results[2]).all() and not np.array_equal(results[0], results[2]):
                found.append(guess.name)
        return found

    def plain(self, plan: Plan) -> Case:
        """An ordinary call in the `plan`'s scope."""
        return self._case(
            plan, "plain", self._drawn(plan, self._fitted(plan, self.axes.small), Regime.FRESH), modes=self._modes
        )

    def cases(self, plan: Plan, *, every_shape: bool, is_definition: bool) -> Iterator[Case]:
        """Those of the `plan`'s scope, the simplest first, as `WholeCall` describes them."""
        sizes = self._fitted(plan, self.axes.small)
        plain = plain_calls(self.guesses, self.example, sizes)
        yield self._packed(plan, "plain", plain, modes=self._modes)
        yield from self._numerics(plan, {}, plain)
        for name in plan.toggles:
            for value in plan.tries(name):
                yield from self._numerics(plan, {name: value}, plain[:2])
        yield from self._lengths(plan, sizes, _LENGTHS if every_shape else _LENGTHS[2:3])
        # How a plain function lays out its memory and keeps its state is its framework's business.
        if not is_definition or any(step.custom for step in self._graph.steps):
            yield from self._variants(plan, sizes)

    def _variants(self, plan: Plan, sizes: Sizes) -> Iterator[Case]:
        case = self._case(plan, "variants", self._drawn(plan, sizes, Regime.FRESH), modes=FIRST_ORDER)
        for variant in _VARIANTS:
            # The other calls are made on other numbers, which a function that checks its arguments may refuse.
            if variant is not Variant.AMONG_OTHERS or not self._graph.guards:
                yield replace(case, variant=variant, modes=MODES.get(variant, FIRST_ORDER))
        ones = case.updated({COTANGENT: np.ones(case.cotangent.shape)})
        yield replace(ones, variant=Variant.EXPANDED) if case.cotangent.ndim else ones

    @cached_property
    def _graph(self) -> Graph:
        return self.meaning.at(plain_calls(self.guesses, self.example, self.axes.small)[0], self.options)[0]

    @property
    def unchecked(self) -> dict[str, str]:
        """The modes that are left out, with the reason."""
        return {Mode.JVP: "no_grad does not stop forward mode"} if self._graph.has_no_grad else {}

    @property
    def _modes(self) -> tuple[Mode, ...]:
        return tuple(mode for mode in Mode if mode not in self.unchecked)

    def typical_sizes(self, sizes: Sizes) -> dict[str, int]:
        """The `sizes`, but none so small that results are trivial, as with one class."""
        larger = {letter: max(sizes[letter], size) for letter, size in self.axes.small.items()}
        return larger if self.axes.accepts(larger) else {letter: sizes[letter] for letter in larger}

    def workloads(self, plan: Plan, divisor: int = 1) -> Iterator[Case]:
        """The example itself, and in each regime a batch like it that is long and one that is wide."""
        if (
            self._elements(self.axes.given) <= _LARGEST_EXAMPLE
            and self._fitted(plan, self.axes.given) == self.axes.given
        ):
            given = {x.name: x.example for x in self.guesses if np.isfinite(plan.scope.dtype.round(x.example)).all()}
            yield self._workload(plan, {**self.example, **given}, Regime.GIVEN)
        # A wider product of two tensors has larger results, unless their numbers shrink as a model's would.
        last = Counter(guess.core[-1:] for guess in self.guesses if guess.interval)
        has_products = self.axes.figures(self.axes.small).products > 0
        free = [letter for letter in self.axes.free if not (has_products and last[letter] > 1)]
        small = self.axes.small | {x: min(self.axes.given[x], _WIDEST_PRODUCT) for x in self.axes.free if x not in free}
        work, elements = (each // divisor for each in _WORKLOAD)
        long = self.axes.grown(free, small, work, elements)
        wide = self.axes.grown(
            [letter for letter in self.guesses[0].core[-1:] if letter in free], small, work, elements
        )
        for sizes, regimes in ((long, TRAINING), (wide, TRAINING[1:2] if wide not in (long, small) else ())):
            if self.axes.accepts(sizes := self._fitted(plan, sizes)):
                yield from (self._workload(plan, self._drawn(plan, sizes, regime), regime) for regime in regimes)

    def smaller(self, case: Case) -> Iterator[Case]:
        """The `case` with a part of one axis: its first place, its last, or either half."""
        sizes = {letter: case.units.sizes[letter] for letter in self.axes.given}
        classes = {guess.domain.of for guess in self.guesses if isinstance(guess.domain, Classes)}
        small = {letter: min(size, self.axes.small[letter]) for letter, size in sizes.items()}
        parts = [{letter: np.arange(size) for letter, size in small.items()}] if small != sizes else []
        for letter in sorted(self.axes.free, key=lambda letter: -sizes[letter]):
            places, fewest = np.arange(sizes[letter]), 2 if letter in classes else 1
            cuts = (
                places[:fewest],
                places[-fewest:],
                places[: len(places) // 8],
                *np.array_split(places, 2),
                places[1:3],
            )
            unique = {each.tobytes(): each for each in cuts if fewest <= len(each) < len(places)}
            parts += [{letter: each} for each in unique.values()]
        for kept in parts:
            if self.axes.accepts(fewer := sizes | {letter: len(places) for letter, places in kept.items()}):
                yield self._cut(case, fewer, kept)

    def _cut(self, case: Case, sizes: Sizes, kept: Mapping[str, Array]) -> Case:
        arrays = resized(self.guesses, case.tensors, sizes, kept)
        moved = [replace(guess, normalized=None) for guess in self.guesses if direction(guess.name) in case.arrays]
        directions = resized(moved, {guess.name: case.direction(guess.name) for guess in moved}, sizes, kept)
        arrays |= {direction(name): array for name, array in directions.items()}
        cotangent, shape = case.cotangent, self.axes.figures(sizes).output
        for axis, (before, after) in enumerate(zip(cotangent.shape, shape, strict=True)):
            same = (
                places for letter, places in kept.items() if (case.units.sizes[letter], len(places)) == (before, after)
            )
            cotangent = cotangent.take(next(same, np.arange(after) % before), axis)
        rounded = {key: case.dtype.round(x) if x.dtype.kind == "f" else x for key, x in arrays.items()}
        return replace(case, arrays=rounded | {COTANGENT: cotangent})

    def stressed(self, calls: Sequence[Call], options: Options, dtype: DType) -> tuple[list[Call], list[Call]]:
        """From plain `calls`: those that lie on an edge of the graph in a way of their own, and all the others."""
        found: list[Call] = []
        graph = self.meaning.at(calls[0], options, dtype)[0]
        edges = Edges(self.meaning, graph, dtype)
        for call in calls:
            found += stress.on_edges(self.guesses, call, edges.roots(self.guesses, call), dtype)
            found += stress.relations(self.guesses, call, dtype) if call is not calls[-1] or len(calls) < 3 else ()
        for call in calls:
            found += stress.magnitudes(
                self.guesses if options == self.options else self.guesses[:1], call, dtype, self.masked
            )
        found = [{name: dtype.round(x) if x.dtype.kind == "f" else x for name, x in call.items()} for call in found]
        found = list({b"".join(x.tobytes() for x in call.values()): call for call in found}.values())
        if graph.guards:
            found = [call for call in found if self._takes(call, options, dtype)]
        work = self.axes.figures(_sizes_of(self.guesses, calls[0])).work
        most, seen = min(max(_EXACT_WORK // work, _FEWEST_EXACT), _MOST_EXACT), Counter[object]()
        tied, others = list[Call](), list[Call]()
        for call, touched in zip(found, edges.touched(found), strict=True):
            seen[touched] += 1
            (tied if any(touched) and seen[touched] <= 2 and len(tied) < most else others).append(call)
        return tied, others[:: math.ceil(len(others) * work / _SCREENED_WORK) or 1]

    def _takes(self, call: Call, options: Options, dtype: DType) -> bool:
        """A function may check its arguments itself, and what it refuses is no valid input."""
        try:
            self.meaning.at(call, options, dtype)
        except Refused:
            return False
        return True

    def _numerics(self, plan: Plan, setting: Setting, plain: Sequence[Call]) -> Iterator[Case]:
        options = {name: plan.scope.options(**setting)[name] for name in self.options}
        tied, others = self.stressed(plain, options, plan.scope.dtype)
        for calls, is_screened in ((tied[: len(tied) // 2 + 1] if setting else tied, False), (others, True)):
            if calls:
                yield self._packed(plan, "numerics", calls, setting, modes=FIRST_ORDER, bulk=is_screened)

    def _lengths(self, plan: Plan, small: Sizes, lengths: Sequence[int]) -> Iterator[Case]:
        tried = [small]
        for letter in self.axes.free:
            longest = self.axes.grown([letter], small, *_LENGTH)[letter]
            for length in lengths:
                sizes = self._fitted(plan, {**small, letter: length})
                if length < 2 * longest and sizes not in tried and self.axes.accepts(sizes):
                    tried.append(sizes)
                    modes = self._modes if length == _LENGTHS[1] else FIRST_ORDER
                    yield self._case(
                        plan, (letter, length), self._drawn(plan, sizes, Regime.FRESH), modes=modes, bulk=True
                    )

    def _fitted(self, plan: Plan, sizes: Sizes) -> dict[str, int]:
        """The `sizes`, with the width that the implementation's limits ask for."""
        last = self.guesses[0].core[-1:]
        fitted = {**sizes, **({last: plan.scope.width(sizes[last])} if last else {})}
        return fitted if fitted == sizes or self.axes.accepts(fitted) else dict(sizes)

    def _elements(self, sizes: Sizes) -> int:
        return sum(math.prod(guess.shape(sizes)) for guess in self.guesses)

    def _drawn(self, plan: Plan, sizes: Sizes, regime: Regime) -> Call:
        rng = plan.scope.rng((regime.value, *sizes.values()))
        return training_call(self.guesses, self.example, sizes, self.axes.free, regime, rng)

    def _sampler(self, plan: Plan, purpose: object, call: Call, setting: Setting | None = None) -> Sampler:
        return replace(plan.sampler(purpose, setting), chosen_sizes=_sizes_of(self.guesses, call))

    def _packed(
        self, plan: Plan, purpose: object, calls: Sequence[Call], setting: Setting | None = None, **fields: object
    ) -> Case:
        return plan.packed(self._sampler(plan, purpose, calls[0], setting).units(len(calls), _stacked(calls)), **fields)

    def _case(self, plan: Plan, purpose: object, call: Call, **fields: object) -> Case:
        return plan.case(self._sampler(plan, purpose, call).units(1, _stacked([call])), (), **fields)

    def _workload(self, plan: Plan, call: Call, regime: Regime) -> Case:
        case = self._case(plan, regime.value, call, modes=FIRST_ORDER, bulk=True, regime=regime)
        if case.cotangent.ndim:
            return case
        is_scaled = plan.scope.dtype is DType.FLOAT16 and regime is not Regime.GIVEN
        return case.updated({COTANGENT: np.array(LOSS_SCALE if is_scaled else 1.0)})


def _stacked(calls: Sequence[Call]) -> dict[str, Array]:
    return {name: np.stack([call[name] for call in calls]) for name in calls[0]}


def _sizes_of(guesses: Sequence[Guess], call: Call) -> dict[str, int]:
    return {letter: n for guess in guesses for letter, n in zip(guess.core, call[guess.name].shape, strict=True)}
