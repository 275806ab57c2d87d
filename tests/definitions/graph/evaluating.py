"""Evaluates a recorded function and its gradient, for comparison with its framework in float64."""

import numpy as np

from oracle.definitions.graph.primitives import floats, number
from oracle.definitions.graph.recorded import Recorded
from oracle.exact.arithmetic import Doubles, balls
from oracle.exact.number import Real, gradient
from oracle.exact.state import PassState, current
from oracle.spec.dtypes import DType


def cotangent_for(shape):
    return np.random.default_rng(1).uniform(0.5, 1.5, shape)


def evaluated(function, framework, arrays, *, exact):
    """The value, the gradient of each real array, and whether a comparison was tied."""
    with balls(192) as arithmetic, np.errstate(all="ignore"):
        run = PassState(arithmetic if exact else Doubles(), 1, DType.FLOAT64, ())
        token = current.set(run)
        try:
            tensors = [number(x[..., None]) if x.dtype.kind == "f" else x[..., None] for x in map(np.asarray, arrays)]
            reals = [x for x in tensors if isinstance(x, Real)]
            for bit, x in enumerate(reals):
                x.sources = 1 << bit
            output = Recorded(function, framework).evaluate(tensors, DType.FLOAT64).output
            real = isinstance(output, Real)
            slopes = gradient(output, reals, number(cotangent_for(output.shape)[..., None])) if real else []
            return floats(output)[..., 0], [floats(slope)[..., 0] for slope in slopes], run.tied.any()
        finally:
            current.reset(token)
