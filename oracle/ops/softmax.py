"""softmax and the other functions of a sum of exponentials."""

from dataclasses import replace

from oracle import exact
from oracle.exact import Real, exp, fsum, log
from oracle.lazy import jnp
from oracle.ops import stable
from oracle.ops.backward import aten, of_output
from oracle.ops.stable import Floats
from oracle.spec.domains import LOG_PROBABILITY, PROBABILITY
from oracle.spec.op import Batching, Op, Option, Overload, Shape, Tensor, along_dim, selector

LOGITS = Tensor("input", core="C", axes=along_dim, relative_to="max", masked=True)
DIM = Option("dim", -1, (0, 1, -2), required=True)


def softmax(input: Real) -> Real:
    """exp(x) / Σ exp(x)"""
    return exp(input) / fsum(exp(input))


def stable_softmax(input: Floats) -> Floats:
    return jnp.exp(stable.log_softmax(input))


def softmax_backward(grad_output: Real, output: Real) -> Real:
    """y (grad_output - Σ y grad_output)"""
    return output * (grad_output - fsum(output * grad_output))


def stable_softmax_backward(grad_output: Floats, output: Floats) -> Floats:
    return output * (grad_output - (output * grad_output).sum(axis=-1, keepdims=True))


SOFTMAX = Op("softmax", (Overload((LOGITS, DIM), softmax, stable_softmax, output="C"),), ("_softmax",))
SOFTMAX_BACKWARD = aten(
    "_softmax_backward_data",
    of_output(Tensor("output", PROBABILITY, "C", axes=along_dim), softmax_backward, stable_softmax_backward, DIM),
)


def log_softmax(input: Real) -> Real:
    """x - log Σ exp(x)"""
    return exact.log_softmax(input)


def log_softmax_backward(grad_output: Real, output: Real) -> Real:
    """grad_output - exp(y) Σ grad_output"""
    return grad_output - exp(output) * fsum(grad_output)


def stable_log_softmax_backward(grad_output: Floats, output: Floats) -> Floats:
    return grad_output - jnp.exp(output) * grad_output.sum(axis=-1, keepdims=True)


LOG_SOFTMAX = Op(
    "log_softmax",
    (Overload((LOGITS, DIM), log_softmax, lambda input: stable.log_softmax(input), output="C"),),
    ("_log_softmax",),
)
LOG_SOFTMAX_BACKWARD = aten(
    "_log_softmax_backward_data",
    of_output(
        Tensor("output", LOG_PROBABILITY, "C", axes=along_dim, masked=True),
        log_softmax_backward,
        stable_log_softmax_backward,
        DIM,
    ),
)


def logsumexp(input: Real) -> Real:
    """log Σ exp(x)"""
    return exact.logsumexp(input)


def stable_logsumexp(input: Floats) -> Floats:
    top, _, rest = stable.split_logsumexp(input)
    return (top + rest)[..., 0]


def logaddexp(input: Real, other: Real) -> Real:
    """log(exp(x) + exp(y))"""
    return log(exp(input) + exp(other))


def stable_logaddexp(input: Floats, other: Floats) -> Floats:
    return stable.logaddexp(input, other)


_LOGSUMEXP = Overload((LOGITS, DIM, selector("keepdim", False, default=True)), logsumexp, stable_logsumexp)
_KEPT = replace(
    _LOGSUMEXP,
    parameters=(LOGITS, DIM, selector("keepdim", True)),
    definition=lambda input: [logsumexp(input)],
    stable=lambda input: stable_logsumexp(input)[..., None],
    output="K",
    sizes=lambda width: {"K": 1},
    widest=17,
    label="keepdim",
)


def over_axes(core: str, dims: tuple[Shape, ...], keepdim: bool) -> Overload:
    """logsumexp over a tuple of axes, with one letter of `core` for each. `dims` are the tuples to try."""
    kept = (None,) * len(core) if keepdim else ()
    return Overload(
        (
            Tensor("input", core=core, axes=along_dim),
            Option("dim", dims[0], dims[1:], required=True),
            selector("keepdim", keepdim, default=not keepdim),
        ),
        lambda input: logsumexp(input)[kept],
        lambda input: stable_logsumexp(input.reshape(len(input), -1))[(..., *kept)],
        output="K" * len(kept),
        sizes=lambda width: {**dict.fromkeys(core[:-1], 2), "K": 1},
        widest=5,
        label=f"{len(core)} axes{', keepdim' if keepdim else ''}",
    )


_AXES = {"BC": ((-2, -1), (0, 1)), "ABC": ((-3, -2, -1),)}
LOGSUMEXP = Op(
    "logsumexp",
    (_LOGSUMEXP, _KEPT, *(over_axes(core, dims, keepdim) for core, dims in _AXES.items() for keepdim in (False, True))),
)
LOGADDEXP = Op(
    "logaddexp",
    (
        Overload(
            (
                Tensor("input", relative_to="other", masked=True),
                Tensor("other", batching=Batching.BROADCAST, masked=True),
            ),
            logaddexp,
            stable_logaddexp,
        ),
    ),
)
