"""Workloads: calls like those of training, at real sizes, in each regime."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np

from oracle.cases.plan import FIRST_ORDER, Plan
from oracle.cases.regimes import training_units
from oracle.cases.sampler import Sampler
from oracle.spec.case import TRAINING, Case, Regime
from oracle.spec.domains import Classes
from oracle.spec.dtypes import Array, DType
from oracle.spec.op import Role
from oracle.spec.quantity import Mode
from oracle.spec.units import Units

#: The units in one step of training. A batch repeats fewer distinct ones, which the reference can afford.
TOKENS = 1 << 14
#: The distinct numbers of a batch, for the float64 reference and for exact arithmetic.
_SCREENED, _EXACT = 1 << 18, 1 << 12
_MOST_POINTS = 1 << 13
#: The width of many rows, and that of a vocabulary. Neither is a whole number of blocks.
_NARROW, _WIDE = 129, (1 << 17) + 131
_WIDE_ROWS = 7
#: The longest masked run, which is a whole tile of any kernel.
_TILE = 1 << 15
#: In this regime, the numeric options and the optional tensors are switched on.
_WITH_OPTIONS = Regime.MID_TRAINING
#: The cotangent of a reduced float16 loss.
LOSS_SCALE = 1024.0


def workloads(plan: Plan) -> Iterator[Case]:
    """The `plan`'s workloads: in each regime, a batch of many units, and for a row op one of very wide rows."""
    overload = plan.overload
    many, wide = overload.workload_sizes or ({}, {})
    for turn, regime in enumerate(TRAINING):
        sampler = _sampler(plan, regime, min(_NARROW, overload.widest), many)
        yield from _many_units(plan, sampler, regime)
        if overload.stable and (wide or (overload.main.core and overload.widest > _WIDE)):
            yield _wide_rows(plan, _sampler(plan, regime, _WIDE, wide), regime, turn)


def _sampler(plan: Plan, regime: Regime, width: int, sizes: Mapping[str, int]) -> Sampler:
    chosen = dict(sizes)
    if (last := plan.overload.main.core[-1:]) in chosen:
        chosen[last] = plan.scope.width(chosen[last])
    # Training has a layer's weights and a mask, even where a call may go without them.
    usual = [name for name, each in plan.overload.tensors.items() if each.role in (Role.TRAINED, Role.MASK)]
    passed = {name: True for name in usual if name in plan.toggles}
    sampler = plan.sampler(f"{regime} {width}", passed, width)
    if regime is _WITH_OPTIONS:
        options = plan.overload.options
        numeric = plan.on([name for name in plan.toggles if name not in options or options[name].domain], 0)
        with_options = plan.sampler(f"{regime} {width}", numeric, width)
        sampler = with_options if plan.valid(with_options) else sampler
    return replace(sampler, chosen_sizes=chosen)


def _many_units(plan: Plan, sampler: Sampler, regime: Regime) -> Iterator[Case]:
    """The batch unreduced, so that no unit hides another, and then with the op's default reduction."""
    overload = plan.overload
    drawn = sampler.units(1)
    numbers = sum(array.size for name, array in drawn.reals.items() if not drawn.is_shared(name))
    cost = max(numbers, *drawn.sizes.values(), 1) if overload.stable else drawn.unit_size
    affordable = min((_SCREENED if overload.stable else _EXACT) // cost, _MOST_POINTS)
    # A power of two, so that a sound kernel divides by it without a rounding.
    count = 1 << max(affordable, 2).bit_length() - 1 if overload.ranks.stop > 1 else 1
    units = _padded(sampler, training_units(sampler, regime, count))
    reductions = [overload.reduction(options) for options in (sampler.options, plan.scope.options())]
    is_reducible = reductions[0] != reductions[1]
    if is_reducible:
        # The reference's gradients of many rows are expensive, so they are asked for only once.
        yield replace(_workload(plan, units, regime), modes=(Mode.VALUE,) if overload.main.core else FIRST_ORDER)
    reduced = {name: value for name, value in plan.scope.options().items() if name == "reduction"}
    case = _workload(plan, replace(units, options={**units.options, **reduced}), regime)
    sums = overload.ranks.stop > 1 and any(map(case.is_summed, case.quantities))
    yield replace(case, copies=min(TOKENS, 16 * overload.widest) // count or 1) if sums else case


def _padded(sampler: Sampler, units: Units) -> Units:
    """With an eighth more units, which are ignored, at the end of the batch where padding goes."""
    overload = units.overload
    if not sampler.ignores or overload.labels is None or len(units) < 8:
        return units
    padded = units.take(np.arange(len(units) * 9 // 8) % len(units))
    labels = padded.arrays[overload.labels.name]
    labels[len(units) :] = overload.ignored_label(units.options)
    return padded


def _wide_rows(plan: Plan, sampler: Sampler, regime: Regime, turn: int) -> Case:
    units = training_units(sampler, regime, _WIDE_ROWS, _labels_at_block_edges(sampler, turn))
    main = plan.overload.main
    if main.masked and len(main.core) == 1 and main.name not in plan.scope.pins and regime is not _WITH_OPTIONS:
        units = _with_masked_tiles(units)
    return _workload(plan, units, regime)


def _labels_at_block_edges(sampler: Sampler, turn: int) -> Array | None:
    """The last class, and those on each side of a power of two. The regimes take turns at them."""
    labels = sampler.scope.overload.labels
    if labels is None or not isinstance(labels.domain, Classes) or labels.core:
        return None
    classes = sampler.sizes[labels.domain.of]
    edges = [classes - 1, *((1 << bit) - side for bit in range(classes.bit_length())[::-1] for side in (0, 1))]
    edges = [edge for edge in edges if edge < classes]
    return np.resize(edges[turn % len(edges) :: len(TRAINING)], _WIDE_ROWS)


def _with_masked_tiles(units: Units) -> Units:
    """The second row is masked from its start and the last up to its end, wherever no label has its weight."""
    overload, run = units.overload, min(_TILE, units.width // 2)
    logits = np.array(units.arrays[overload.main.name])
    masked = np.zeros(logits.shape, bool)
    masked[1, :run] = masked[-1, -run:] = True
    arrays = {}
    if overload.labels and (labels := units.arrays.get(overload.labels.name)) is not None:
        if labels.shape == logits.shape:
            # The two rows trade their soft labels for the likeliest class that is left.
            hard = np.arange(units.width) == np.where(masked, -np.inf, logits).argmax(axis=-1)[:, None]
            arrays[overload.labels.name] = np.where(masked.any(axis=-1, keepdims=True), hard, labels)
        elif labels.ndim == 1 and not overload.labels.real:
            masked[np.arange(len(labels)), labels] = False
    return units.updated({**arrays, overload.main.name: np.where(masked, -np.inf, logits)})


def _workload(plan: Plan, units: Units, regime: Regime) -> Case:
    overload = plan.overload
    batch = overload.batch(len(units))
    case = plan.case(units, batch, modes=FIRST_ORDER, bulk=True, regime=regime, frozen=plan.untrained)
    if overload.reduction(units.options) == "none" or plan.cotangent in plan.scope.pins:
        return case
    is_scaled = plan.scope.dtype is DType.FLOAT16 and overload.reduction(units.options) != "sum"
    key = plan.cotangent
    return case.updated({key: np.full(case.arrays[key].shape, LOSS_SCALE if is_scaled else 1.0)})
