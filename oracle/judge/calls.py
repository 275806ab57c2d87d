"""Make a case's call, in one go or in pieces."""

import warnings
from collections.abc import Sequence

import numpy as np

from oracle.expect.expectations import arrange
from oracle.spec import guard
from oracle.spec.case import Case
from oracle.spec.observation import Adapter, Failure, Observation, Reading, Why
from oracle.spec.quantity import Quantity
from oracle.spec.units import unflatten


def call(adapter: Adapter, case: Case, quantities: Sequence[Quantity]) -> Observation:
    """What the `adapter` gives for the `quantities` of the `case`, with all its copies or joined from its pieces."""
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        if case.piece is None:
            return guard.observe(adapter, case.tiled(), quantities)
        pieces = case.pieces()
        parts = [guard.observe(adapter, piece, quantities) for piece in pieces]
        joined = Observation(changed=list(dict.fromkeys(name for part in parts for name in part.changed)))
        for quantity in parts[0].results:
            results = [part.results[quantity] for part in parts if quantity in part.results]
            if len(results) == len(parts):
                joined.results[quantity] = _join(case, quantity, pieces, results)
        return joined


def _join(
    case: Case, quantity: Quantity, pieces: Sequence[Case], results: Sequence[Reading | Failure]
) -> Reading | Failure:
    readings = []
    for piece, result in zip(pieces, results, strict=True):
        if isinstance(result, Failure) and result.why is Why.ABSENT and case.overload.whole:
            # A function may return a constant for one call, as for a batch that is all padding.
            result = Reading(np.zeros(piece.shape(quantity)), case.dtype)
        if isinstance(result, Failure):
            return result
        if result.values.shape != piece.shape(quantity):
            # No shape is right for the whole case if a piece has the wrong one.
            return Reading(np.empty((*case.shape(quantity), 0)), result.dtype)
        readings.append(result)
    if not case.separable(quantity):
        return Reading(np.sum([each.values for each in readings], axis=0), readings[0].dtype)
    # A piece that is reduced holds copies of one unit, each of which gets its share.
    rows = [
        arrange(piece, quantity, each.values)
        if piece.separable(quantity)
        else np.full(len(piece.units), each.values / len(piece.units))
        for piece, each in zip(pieces, readings, strict=True)
    ]
    tensor = case.overload.result if quantity.like_output else case.overload.tensors[quantity.arg]
    return Reading(unflatten(tensor, np.concatenate(rows), case.batch, case.options), readings[0].dtype)
