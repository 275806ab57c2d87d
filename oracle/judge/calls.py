"""Make a case's call, in one go or in pieces."""

import warnings
from collections.abc import Sequence

import numpy as np

from oracle import guard
from oracle.case import Case
from oracle.expected import arrange
from oracle.observation import Adapter, Failure, Observation, Reading
from oracle.probe import Probe
from oracle.units import unflatten


def call(adapter: Adapter, case: Case, probes: Sequence[Probe]) -> Observation:
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        if case.piece is None:
            return guard.observe(adapter, case, probes)
        pieces = case.pieces()
        parts = [guard.observe(adapter, piece, probes) for piece in pieces]
        joined = Observation(changed=list(dict.fromkeys(name for part in parts for name in part.changed)))
        for probe in parts[0].results:
            results = [part.results[probe] for part in parts if probe in part.results]
            if len(results) == len(parts):
                joined.results[probe] = _join(case, probe, pieces, results)
        return joined


def _join(case: Case, probe: Probe, pieces: Sequence[Case], results: Sequence[Reading | Failure]) -> Reading | Failure:
    readings = []
    for piece, result in zip(pieces, results, strict=True):
        if isinstance(result, Failure):
            return result
        if result.values.shape != piece.shape(probe):
            # No shape is right for the whole case if a piece has the wrong one.
            return Reading(np.empty((*case.shape(probe), 0)), result.dtype)
        readings.append(result)
    if not case.separable(probe):
        return Reading(np.sum([each.values for each in readings], axis=0), readings[0].dtype)
    # A piece that is reduced holds copies of one unit, each of which gets its share.
    rows = [
        arrange(piece, probe, each.values)
        if piece.separable(probe)
        else np.full(len(piece.units), each.values / len(piece.units))
        for piece, each in zip(pieces, readings, strict=True)
    ]
    tensor = case.form.result if probe.like_output else case.form.tensors[probe.arg]
    return Reading(unflatten(tensor, np.concatenate(rows), case.batch, case.options), readings[0].dtype)
