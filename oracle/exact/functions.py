"""Elementary functions of `Real`s, each with its derivative, and the textbook compounds that ops share."""

from collections.abc import Iterable

import numpy as np

from oracle.exact.marks import INFINITE, UNDEFINED
from oracle.exact.number import Operand, Real, decide, linear, real, select
from oracle.exact.state import anywhere, current


def pi() -> Real:
    return Real(np.array([current.get().arithmetic.pi()]))


def exp(x: Operand) -> Real:
    at = real(x)
    if at.marks is not None and (masked := at.has(INFINITE) & ~at.has(UNDEFINED) & (at.value < 0)).any():
        return select(masked, 0, exp(select(masked, 0, at)))
    return at.map("exp", lambda g, out: g * out)


def log(x: Operand) -> Real:
    return real(x).log()


def erfc(x: Operand) -> Real:
    at = real(x)
    return at.map("erfc", lambda g, _: g * exp(-(at**2)) * (-2 / sqrt(pi())))


def erf(x: Operand) -> Real:
    at = real(x)
    return at.map("erf", lambda g, _: g * exp(-(at**2)) * (2 / sqrt(pi())))


def sqrt(x: Operand) -> Real:
    return real(x) ** 0.5


def log1p(x: Operand) -> Real:
    """Keeps the relative accuracy of a tiny result, which a negative power of it would need."""
    at = real(x)
    inside = np.asarray(at.value > -0.5) & ~at.has(INFINITE)
    if inside.all():
        return at.map("log1p", lambda g, _: g / (1 + at))
    return select(inside, log1p(select(inside, at, 0)), log(1 + at))


def expm1(x: Operand) -> Real:
    at = real(x)
    return at.map("expm1", lambda g, _: g * exp(at))


def sinh(x: Operand) -> Real:
    return (exp(x) - exp(-x)) / 2


def cosh(x: Operand) -> Real:
    return (exp(x) + exp(-x)) / 2


def tanh(x: Operand) -> Real:
    return real(x).map("tanh", lambda g, out: g * (1 - out**2))


def sigmoid(x: Operand) -> Real:
    return 1 / (1 + exp(-x))


def maximum(a: Operand, b: Operand) -> Real:
    """Element by element. A tie goes to `b`."""
    return select(real(a).sign(b) > 0, a, b)


def minimum(a: Operand, b: Operand) -> Real:
    """Element by element. A tie goes to `b`."""
    return select(real(a).sign(b) < 0, a, b)


def fsum(terms: Real | Iterable[Operand]) -> Real:
    return terms.sum() if isinstance(terms, Real) else real(sum(terms, real(0)))


def logsumexp(x: Real) -> Real:
    return log(fsum(exp(x)))


def log_softmax(x: Real) -> Real:
    return x - logsumexp(x)


def norm(x: Real) -> Real:
    return sqrt(fsum(x**2))


def either(documented: Operand, other: Operand) -> Real:
    """Two readings that are both defensible. The first is the exact one, and the second a `convention`."""
    run = current.get()
    run.near[:] = np.maximum(run.near, 1)
    # Leaning up is what takes a `>` into the branch that holds this, and there it must reach the documented one.
    return real(other if run.forced_branches[:1] == (-1,) else documented)


def with_epsilon(x: Real, epsilon: float) -> Real:
    """A positive `x` to which a library adds the `epsilon` by design. Doing so is a `convention`."""
    is_lost = (x.value.astype(float) * current.get().dtype.eps > 16 * epsilon).reshape(-1, x.value.shape[-1]).all(0)
    return x if decide(is_lost) else either(x, x + epsilon)


def anything() -> Real:
    """The result where mathematics has none, such as the angle of a zero vector."""
    current.get().open[:] = True
    return real(0)


def stored(x: Real) -> Real:
    """An intermediate that implementations hold in the dtype, such as logits. If it overflows, anything may follow."""
    run = current.get()
    run.open |= anywhere(np.abs(x.value.astype(float)) > run.dtype.max)
    return x


def frozen(x: Operand) -> Real:
    """The same number, as a constant that no derivative passes through."""
    at = real(x)
    constant = linear(lambda value: value, [(at, lambda g, _: real(0))])
    constant.sources = 0
    return constant
