"""The step at fault in a replay, for each way in which a step can be at fault."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from oracle.definitions.blame.replay import Override, Replay
from oracle.definitions.graph.graph import Step, ancestors
from oracle.definitions.graph.node import Kind, Node
from oracle.definitions.graph.primitives import floats, number
from oracle.exact.number import Real
from oracle.report.causes import Cause
from oracle.spec.dtypes import Array, DType
from oracle.spec.quantity import Mode, Quantity

#: For a step with a pole: the operand, and the sizes of it at which the slope is infinite.
_POLES = {
    **dict.fromkeys(("log", "log2", "log10", "sqrt", "rsqrt", "reciprocal", "pow", "integer_pow", "cbrt"), (0, 0)),
    **dict.fromkeys(("acos", "asin", "acosh", "atanh", "erfinv", "erf_inv"), (0, 1)),
    **dict.fromkeys(("div", "xlogy"), (1, 0)),
}
_TIES = ("maximum", "minimum", "abs", "lt", "le", "eq", "ne")
#: A step is named for an error if it alone gives this share of it.
_SHARE = 0.125
#: A step that multiplies its operands' relative error by this much cancels their digits.
_AMPLIFIES = 8
#: A constant under this size that is added to a number is an epsilon.
_EPSILON = 1e-2
#: So many steps are tried one by one.
_MOST_TRIED = 64
#: A longer expression is named by its last step.
_LONGEST_QUOTED = 48


@dataclass(frozen=True)
class Suspect:
    """A step, and what it does wrong."""

    step: Step
    #: What happens there, with its numbers.
    account: str
    cause: Cause | None = None


def _numbers(replay: Replay, node: Node, where: Array) -> str:
    """The observed and the exact number of the `node`, at the largest element of `where`."""
    at = int(np.argmax(where))
    observed, exact = (float(each(node).flat[at]) + 0.0 for each in (replay.observed, replay.exact))
    digits = next((n for n in range(4, 17) if f"{observed:.{n}g}" != f"{exact:.{n}g}"), None)
    return f"{observed:g}" if np.isnan(exact) or not digits else f"{observed:.{digits}g} (exact {exact:.{digits}g})"


def _gives(replay: Replay, step: Step, where: Array) -> str:
    return f"{step.name} gives {_numbers(replay, step.result, where)}"


def _reals(replay: Replay) -> list[Step]:
    return [step for step in replay.steps if step.result.kind is Kind.REAL and step.observed is not None]


def not_finite(replay: Replay, quantity: Quantity) -> Iterator[Suspect]:
    """The steps that first give inf or NaN and, for a derivative, those that sit on a pole."""
    steps = [x for x in _reals(replay) if not quantity.arg or not x.custom]
    fresh, poles = [], []
    for step in steps:
        observed = replay.observed(step.result)
        operands = [replay.observed(each) for each in step.operands]
        made_nan = np.isnan(observed).any() and not any(np.isnan(x).any() for x in operands)
        made_inf = np.isinf(observed).any() and all(np.isfinite(x).all() for x in operands)
        if made_inf or made_nan:
            bad = np.isnan(observed) if made_nan else np.isinf(observed)
            is_harmless = not made_nan and replay.is_infinite(step.result)[bad].all()
            fresh.append((is_harmless, _not_finite(replay, step, bad, operands)))
        elif quantity.arg and replay.moves_with(step.result, quantity.arg) and (pole := _pole(replay, step, operands)):
            poles.append(pole)
    # A mask or log 0 is meant to be infinite, so the step that turns it into NaN is the one to name.
    yield from (suspect for is_harmless, suspect in fresh if not is_harmless)
    yield from poles
    yield from (suspect for is_harmless, suspect in fresh if is_harmless)


def _not_finite(replay: Replay, step: Step, bad: Array, operands: list[Array]) -> Suspect:
    account, exact = _gives(replay, step, bad), replay.exact(step.result)[bad]
    if any(np.isinf(x).any() for x in operands):
        is_masked = any(np.isinf(x).any() for x in replay.case.tensors.values())
        return Suspect(step, f"{account} from an infinite operand", Cause.MASKED if is_masked else Cause.SINGULAR)
    if (
        not np.isnan(exact).any()
        and not _pole(replay, step, operands)
        and np.isinf(replay.observed(step.result)[bad]).all()
    ):
        return Suspect(step, account, Cause.OVERFLOW)
    place = min(_POLES.get(step.name, (0, 0))[0], len(operands) - 1)
    at = f" at {_numbers(replay, step.operands[place], bad)}" if operands[place].shape == bad.shape else ""
    return Suspect(step, account + at, Cause.SINGULAR)


def _pole(replay: Replay, step: Step, operands: list[Array]) -> Suspect | None:
    place, size = _POLES.get(step.name, (0, -1))
    place = min(place, len(operands) - 1)
    if step.name in ("linalg_vector_norm", "std") and not replay.observed(step.result).all():
        return Suspect(step, f"{step.name} gives 0, where its slope is 0 / 0", Cause.SINGULAR)
    if step.name == "mul" and any(np.isinf(x).any() for x in operands):
        return Suspect(step, "mul has an infinite factor, which its gradient multiplies by 0", Cause.MASKED)
    at = operands[place] == -1 if step.name == "log1p" else np.abs(operands[place]) == size
    powers = [x.operands[1] for x in ancestors([step.result], dict.fromkeys(step.operands)) if x.primitive == "pow"]
    if not at.any() or (powers and (replay.exact(powers[0]) >= 1).all() and step.name == "pow"):
        return None
    if step.name == "integer_pow" and step.result.primitive == "pow":
        return None
    return Suspect(
        step, f"{step.name} has an infinite slope at {_numbers(replay, step.operands[place], at)}", Cause.SINGULAR
    )


def ties(replay: Replay, quantity: Quantity) -> Iterator[Suspect]:
    """The steps that compare two equal numbers, of which one moves with the argument of the `quantity`."""
    for step in (each for each in replay.steps if not each.custom):
        for node in ancestors([step.result], dict.fromkeys(step.operands)):
            moves = node.primitive in _TIES and any(replay.moves_with(each, quantity.arg) for each in node.operands)
            if moves and (tied := _is_tied(replay, node)).any():
                at = np.broadcast_to(replay.exact(node.operands[0]), tied.shape)[tied][0] + 0
                yield Suspect(step, f"{step.name} is at a tie at {at:g}, where autodiff picks a slope of its own")
                break


def _is_tied(replay: Replay, node: Node) -> Array:
    return np.asarray(replay.exact(node.operands[0]) == (replay.exact(node.operands[1]) if node.operands[1:] else 0))


def roundings(replay: Replay, quantity: Quantity, error: float) -> Iterator[Suspect]:
    """The step whose own rounding accounts for the `error` of the `quantity`, and the step that lays that bare."""
    steps = [each for each in _reals(replay) if not (quantity.arg and each.custom)][:_MOST_TRIED]
    exact, effects = replay.result(quantity), []
    for step in steps:
        effect = np.abs(replay.result(quantity, {step.result: _rounded(step)}) - exact)
        effects.append(np.nan_to_num(effect, nan=np.inf).max(initial=0))
    if not steps:
        return
    if max(effects) < _SHARE * error:
        # The error may arise inside one step, as in a long sum.
        is_own = np.abs(replay.observed(steps[-1].result) - replay.exact(steps[-1].result)).max() >= _SHARE * error
        yield from _amplifying(replay, steps) if quantity.mode is Mode.VALUE and is_own else ()
        return
    rounding = steps[int(np.argmax(effects))]
    later = [step for step in steps if rounding.result in ancestors(step.operands)]
    yield from _amplifying(replay, later)
    account = _gives(replay, rounding, _relative_error(replay, rounding.result))
    yield Suspect(rounding, f"{account}, and the result hangs on the digits that {rounding.dtype} drops")


def _rounded(step: Step) -> Override:
    def rounded(values: dict[Node, Real]) -> Real:
        value = values[step.result]
        held = DType.parse(step.dtype).round(floats(value))
        return Real(np.where(np.isfinite(held), number(held).value, value.value), [(value, lambda g, _: g)])

    return rounded


def _relative_error(replay: Replay, node: Node) -> Array:
    exact = replay.exact(node)
    return np.asarray(np.nan_to_num(np.abs(replay.observed(node) - exact) / np.abs(exact), nan=0, posinf=0))


def _amplifying(replay: Replay, steps: list[Step]) -> Iterator[Suspect]:
    for step in steps:
        given = [_relative_error(replay, x).max(initial=0) for x in step.operands if x.kind is Kind.REAL]
        own = _relative_error(replay, step.result)
        if own.max(initial=0) > _AMPLIFIES * max([DType.parse(step.dtype).eps / 2, *given]):
            yield Suspect(step, _gives(replay, step, own), Cause.CANCELLATION if max(given, default=0) else None)
            return


def additions(replay: Replay, quantity: Quantity, is_right: Callable[[Array], bool]) -> Iterator[Suspect]:
    """The epsilon or the clamp without which the `quantity` `is_right`."""
    for step in _reals(replay)[:_MOST_TRIED]:
        for node in ancestors([step.result], dict.fromkeys(step.operands)):
            if not (kept := _without(node)) or (node.primitive != "add" and _is_tied(replay, node).any()):
                continue
            if is_right(replay.result(quantity, {node: _bypass(node, kept)})):
                account = f"without this {'epsilon' if node.primitive == 'add' else 'clamp'} the result is right"
                yield Suspect(step, account, Cause.SATURATION)
                return


def _without(node: Node) -> Node | None:
    """The operand that is left if the node only adds an epsilon or clamps."""
    for kept, other in (node.operands, node.operands[::-1]) if node.primitive in ("add", "maximum", "minimum") else ():
        is_constant = other.primitive == "constant" and kept.primitive != "constant"
        if is_constant and (node.primitive != "add" or np.abs(other.parameters["value"]).max() < _EPSILON):
            return kept
    return None


def _bypass(node: Node, kept: Node) -> Override:
    return lambda values: values[kept].fitted(node.shape) if node.kind is Kind.REAL else values[node]


def departure(replay: Replay, definition: Replay, alike: float) -> Iterator[Suspect]:
    """The first step whose numbers the `definition` never computes, and after which the two never meet again.

    Numbers count as the same within the share `alike`.
    """
    theirs = [np.abs(definition.exact(node)).ravel() for node in definition.graph.nodes if node.kind is Kind.REAL]
    known = np.unique(np.concatenate(theirs))

    def is_shared(step: Step) -> bool:
        own = np.abs(replay.exact(step.result)).reshape(-1, 1)
        return bool(np.isclose(own, known, alike, 0, equal_nan=True).any(axis=1).all())

    steps = _reals(replay)
    settled = set(ancestors(step.result for step in steps if is_shared(step) and replay.exact(step.result).any()))
    for step in (each for each in steps if each.result not in settled and not is_shared(each)):
        text = step.source.expression if step.source else ""
        name = f"`{text}`" if 0 < len(text) <= _LONGEST_QUOTED else f"this {step.name}"
        yield Suspect(step, f"from {name} on, its numbers are not the definition's")
        return
