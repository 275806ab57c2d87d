"""The scale of a result: the size that it typically has, which is that of the terms that cancel where it is small."""

from collections.abc import Iterator, Sequence
from functools import lru_cache

import numpy as np

from oracle.cases.regimes import training_units
from oracle.cases.sampler import Sampler
from oracle.cases.scope import Scope
from oracle.expect.exact_truth import exact_truth
from oracle.expect.screen import formula_options, screened_truth
from oracle.expect.solution import EXACT_SIZE, essentials, is_of_shared, solved
from oracle.expect.tolerance import working_eps
from oracle.spec.case import Case, Regime
from oracle.spec.domains import REAL
from oracle.spec.dtypes import Array, DType
from oracle.spec.op import Options, Overload, Scalar, invoke
from oracle.spec.quantity import Mode, Quantity, quantities_of
from oracle.spec.units import Units, per_unit

#: A scale is measured on about this many numbers, in no fewer units than the second number.
_SAMPLE_SIZE, _FEWEST_UNITS = 48, 2
#: Rows are measured at the next of these widths, so that few measurements serve all calls.
_WIDTHS = (4, 16, 64, 256)
_SMALL = 0.5


def unit_gain(units: Units, quantity: Quantity | None = None) -> Array:
    """The product of each unit's weights and small norms, as it scales the `quantity`.

    A derivative by a weight does not grow with that weight. One that weighs only a part of the result counts as at
    least 1. A derivative by a tensor that the op normalises grows as its norm falls below 1.
    """
    gain = np.ones(len(units))
    for name in units.reals:
        tensor = units.overload.tensors[name]
        if tensor.factor and not (quantity and name in (quantity.arg, quantity.along)):
            gain = gain * np.maximum(per_unit(np.abs(units.once(name)), np.maximum, 0), tensor.partial)
        if tensor.norm and quantity:
            gain = gain / small_norms(units, name) ** _times_by(quantity, name)
    return gain


def small_norms(units: Units, name: str) -> Array:
    """For each of the `units`, the norm that the op divides the tensor `name` by, if that is below 1. Otherwise 1."""
    norm = units.overload.tensors[name].norm
    least = per_unit(norm(units.once(name), units.options), np.fmin, 1) if norm else np.ones(1)
    return np.where(least > 0, least, 1)


def _times_by(quantity: Quantity, name: str) -> int:
    """How often the `quantity` is differentiated by the tensor `name`."""
    return (quantity.arg == name) + (quantity.mode is Mode.HESS and quantity.along == name)


def scales(units: Units, quantities: Sequence[Quantity], dtype: DType) -> dict[Quantity, float]:
    """The scale of each of the `quantities` in calls like that of the `units` in the `dtype`, before any weights.

    It is the root mean square, over a fresh workload with the same options and rows about as wide, of each unit's
    largest element. So it depends on no input. A forward or second derivative is made from the gradient, and has at
    least that scale.
    """
    overload = units.overload
    width = min(overload.widest, next((each for each in _WIDTHS if each >= units.width), _WIDTHS[-1]))
    sizes = overload.whole.typical_sizes(units.sizes) if overload.whole else overload.core_sizes(width)
    order = max(quantity.mode.order + (quantity.mode is Mode.JVP) for quantity in quantities)
    modes = (Mode.VALUE, Mode.GRAD)[: order + 1] if order < 2 else tuple(Mode)
    options, sample = formula_options(units), (tuple(sizes.items()), tuple(units.tensors), modes)
    measured = [_scales(overload, options, *sample, zoom) for zoom in _zooms(overload, dict(options))]
    largest = {each: max(found[each] for found in measured) for each in measured[0]}
    if _changed(overload, dict(options)):
        # A temperature or a mixing weight makes a divergence small, but not the log-probabilities that cancel in it.
        # A sound kernel holds those in its working precision.
        defaults = tuple((name, overload.defaults[name]) for name, _ in options)
        usual, share = _scales(overload, defaults, *sample, 1.0), working_eps(dtype) / dtype.eps
        largest = {each: max(scale, share * usual[each]) for each, scale in largest.items()}
    return largest


def _changed(overload: Overload, options: Options) -> list[float]:
    """The values of those real `options` that are not at their defaults."""
    return [value for name, value in options.items() if isinstance(value, float) and value != overload.defaults[name]]


def _zooms(overload: Overload, options: Options) -> Iterator[float]:
    """The factors on the workload's inputs at which a scale is measured."""
    yield 1.0
    if overload.main.domain != REAL:
        return
    # A small option, such as a soft cap or a temperature, may saturate the workload. The op is then steep only at
    # inputs as small as the option.
    if (least := min((value for value in _changed(overload, options) if value > 0), default=1)) < _SMALL:
        yield least
    # A bare formula has no stable form, and the terms of its plain one have the size that it has at its landmarks.
    if overload.stable is None and not overload.main.core:
        marks = [abs(mark) for mark in invoke(overload.landmarks, options) if np.isfinite(mark)]
        if (furthest := max(marks, default=0)) > 1 / _SMALL:
            yield furthest


@lru_cache(maxsize=1024)
def _scales(
    overload: Overload,
    options: tuple[tuple[str, Scalar], ...],
    sizes: tuple[tuple[str, int], ...],
    tensors: tuple[str, ...],
    modes: tuple[Mode, ...],
    zoom: float,
) -> dict[Quantity, float]:
    scope, quantities = Scope(overload, DType.BFLOAT16), quantities_of(overload, tensors, modes)
    sampler = Sampler(scope, scope.rng("scale"), dict(options), tensors, chosen_sizes=dict(sizes))
    count = max(_FEWEST_UNITS, _SAMPLE_SIZE // max(sampler.sizes.values(), default=1))
    units = training_units(sampler, Regime.FRESH, count)
    zoomed = {each.name: zoom * units.tensors[each.name] for each in sampler.data if each.domain == REAL}
    units = _with_by_products(units.updated(zoomed))
    screened = overload.screens_itself or (overload.stable is not None and units.unit_size > EXACT_SIZE // 2)
    measured = tuple(each for each in quantities if not (screened and is_of_shared(units, each)))
    method = screened_truth if screened else exact_truth
    truth = solved(method, essentials(units, measured), measured, DType.FLOAT64, sensitive=False)
    found = {}
    for quantity in measured:
        sizes_of_units = per_unit(np.abs(truth[quantity].value), np.maximum, 0) / unit_gain(units, quantity)
        finite = sizes_of_units[np.isfinite(sizes_of_units)]
        found[quantity] = float(np.sqrt(np.mean(finite**2))) if len(finite) else 0.0
    return {each: max(found.get(each, 0), found.get(Quantity(Mode.GRAD, each.arg), 0)) for each in quantities}


def _with_by_products(units: Units) -> Units:
    """The `units`, with the tensors that a backward op is handed worked out from the others."""
    has_any = any(tensor.derived for tensor in units.overload.tensors.values())
    return Case.of(units, DType.FLOAT64, (len(units),), piece=1).units if has_any else units
