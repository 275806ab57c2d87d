"""Recognise a sound function that is being called in a way that it does not expect, and say how to call it."""

import re
from dataclasses import replace

import numpy as np

from oracle.adapters.overloads import Trial
from oracle.errors import OracleError
from oracle.spec.case import Case
from oracle.spec.observation import Failure, Reading, Why
from oracle.spec.op import class_axis
from oracle.spec.units import COTANGENT

_NEEDS_GPU = re.compile(
    r"(?<![a-z])(cuda|gpus?|nvidia)(?![a-z])|active drivers|interpret mode is supported", re.IGNORECASE
)


def refuse_missing_gpu(trial: Trial) -> None:
    """Raise `OracleError` if the `trial` failed only because the function needs a GPU and is not given one."""
    result, framework = trial.result, trial.adapter.framework
    if isinstance(result, Failure) and trial.raised and _NEEDS_GPU.search(result.message) and not framework.has_gpu():
        raise OracleError(
            f"the function needs a GPU ({result.message}); run it on one, or let it use its input's device"
        )


def refuse_classes_last(trial: Trial, plain: Case) -> None:
    """Raise `OracleError` if the `trial` failed only because the function takes (batch, sequence, classes) logits.

    `plain` is an ordinary call on (rows, classes).
    """
    overload = plain.overload
    if overload.main.axes is not class_axis or not isinstance(trial.result, Failure) or len(plain.batch) != 1:
        return
    if trial.result.why is not Why.RAISED or plain.batch[0] == plain.units.width:
        return
    batched = {key: x[None] for key, x in plain.tensors.items() if not plain.shared(key)}
    case = replace(plain, arrays={**plain.tensors, **batched, COTANGENT: np.ones(())}, as_written=True)
    result = trial.adapter.sample(case)
    if isinstance(result, Reading) and result.array.shape in ((), plain.batch, (1, *plain.batch)):
        raise OracleError(
            "the function takes (batch, sequence, vocabulary) logits, and this op has its classes on axis 1; "
            "if it shifts the labels, its op is causal_lm_loss; otherwise check "
            "`lambda logits, labels: f(logits[None], labels[None])` with --limit ndim=2"
        )
