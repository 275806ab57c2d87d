"""The one adapter for every framework: it makes a case's calls, and says what went wrong with them."""

import warnings
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import numpy as np

from oracle.adapters.callee import Callee
from oracle.adapters.framework import Call, Framework, raising_module
from oracle.adapters.loading import running
from oracle.adapters.measurement import Measurement, all_gradients, measurement_of
from oracle.adapters.snippet import snippet_of
from oracle.errors import OracleError
from oracle.spec import guard
from oracle.spec.case import Case, Variant
from oracle.spec.dtypes import Array
from oracle.spec.observation import Adapter, Failure, Observation, Offer, Reading, Why
from oracle.spec.quantity import VALUE, Mode, Quantity


class FrameworkAdapter(Adapter):
    """Runs a `Callee` on a `Framework`'s arrays and autodiff."""

    def __init__(
        self,
        framework: Framework,
        callee: Callee,
        offer: Offer,
        variants: Mapping[Variant, Callee] | None = None,
        *,
        one_pass: bool = False,
    ) -> None:
        """`variants` holds the callees of the variants that have one of their own.

        `one_pass` says that the function gives the same value whether or not gradients are recorded. An unwatched
        case then takes its value from the gradients' forward pass.
        """
        self.framework, self.callee, self.offer, self.one_pass = framework, callee, offer, one_pass
        self._variants = variants or {}
        self.name = f"{framework.package} {framework.device} {callee.expression}"
        self.differentiates = framework.vjp is not None
        self._follow_framework()
        #: Compiled programs. They hold source and options, and no array of any case.
        self.programs: dict[object, Call] = {}
        #: Whether a watched call was seen to write into its arrays.
        self.seen_to_overwrite = False
        #: Contexts that each call is made in, inside those of the framework.
        self.modes: list[Call] = []

    def _follow_framework(self) -> None:
        """A framework learns these of the function as it calls it."""
        framework = self.framework
        self.cost, self.runs_on, self.skips_optimizing = framework.cost, framework.runs_on, framework.skips_optimizing
        self.is_interpreted = bool(framework.emulated_seconds)

    def clock(self) -> float:
        return self.framework.emulated_seconds or super().clock()

    def callee_for(self, case: Case) -> Callee:
        """The function that the `case`'s variant calls."""
        return self._variants.get(case.variant, self.callee)

    def supports(self, case: Case) -> bool:
        callee = self.callee_for(case)
        if case.variant not in self.framework.variants or (case.variant is Variant.MODULE and callee is self.callee):
            return False
        return callee.has_parameter_for(case.variant) and case.settings <= callee.accepts | set(self.offer.pins)

    def sample(self, case: Case) -> Reading | Failure:
        """The value of the `case`, by a call that only a function of this framework can answer."""
        if self.framework.records_graph:
            # NumPy's functions take such a framework's arrays too, but not those that record gradients.
            recording = self._sample(replace(case, variant=Variant.TRAINING))
            if isinstance(recording, Reading) or "numpy" in recording.message:
                return recording
        return self._sample(case)

    def _sample(self, case: Case) -> Reading | Failure:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return guard.observe(self, case, [VALUE], fatal=True).results[VALUE]

    def observe(self, case: Case, quantities: Sequence[Quantity], make: Call | None = None) -> Observation:
        """If `make` is given, it makes the array under each key on the device, and the results stay there."""
        if reason := self.framework.lacks(case, Mode.VALUE):
            return Observation({VALUE: Failure(Why.REFUSED, reason)})
        offered = [each for each in quantities if not self.framework.lacks(case, each.mode)]
        try:
            seen = (_DeviceCalls(self, case, offered, make) if make else _Calls(self, case, offered)).observe()
        except _Adapted:
            self.programs.clear()
            return self.observe(case, quantities, make)
        self._follow_framework()
        self.seen_to_overwrite |= bool(seen.changed)
        if not isinstance(seen.results.get(VALUE), Failure):
            # Asked again, since the calls may have shown the framework more of the function.
            reasons = {each: self.framework.lacks(case, each.mode) for each in quantities}
            seen.results |= {each: Failure(Why.REFUSED, reason) for each, reason in reasons.items() if reason}
        return seen

    def snippet(self, case: Case, quantity: Quantity) -> tuple[str, str]:
        return snippet_of(self.framework, self.callee_for(case), case, quantity, self.offer.limits.overwrites)


class _Adapted(Exception):
    """The framework has changed how it makes calls, so the case starts again."""


class _Calls:
    """The calls that one case takes."""

    def __init__(self, adapter: FrameworkAdapter, case: Case, quantities: Sequence[Quantity]) -> None:
        self._adapter, self._framework, self._case, self._quantities = adapter, adapter.framework, case, quantities
        self._callee = adapter.callee_for(case)
        self._measurements = {x: measurement_of(case, x, self._framework.records_graph) for x in (VALUE, *quantities)}
        # Cast before the implementation runs, since it may make the processor flush subnormal numbers.
        keys = dict.fromkeys(key for each in self._measurements.values() for key in each.variables)
        self._arrays = {key: case.typed(key) for key in keys}
        overwrites = adapter.offer.limits.overwrites
        self._copying = self._framework.copying if overwrites else None
        exposed = (overwrites or adapter.seen_to_overwrite) and not self._copying
        self._copies = self._framework.mutable and (case.watched or exposed)
        self._handed: list[tuple[str, Any]] = []

    def observe(self) -> Observation:
        framework, case = self._framework, self._case
        with running(self._callee), framework.running(case):
            self._source, call = self._callee.bound(case)
            call = framework.wrap(call, case, self._source)
            self._call = self._copying(call) if self._copying else call
            results = self._together() or self._one_by_one()
            changed = [key for key, array in self._handed if self._differs(key, array)]
        return Observation(results, list(dict.fromkeys(changed)))

    def _together(self) -> dict[Quantity, Reading | Failure] | None:
        """All results from one program or one backward pass. None if the case is not run so, or if that fails."""
        gradients = [each for each in self._quantities if each.mode is Mode.GRAD]
        shared = not self._case.watched and gradients and self._case.variant is not Variant.SECOND_BACKWARD
        if not shared and not (self._framework.compiler and set(self._quantities) - {VALUE}):
            return None
        steps: list[tuple[Measurement, list[Quantity | None]]] = []
        if shared:
            value = VALUE if self._adapter.one_pass and self._case.variant is Variant.PLAIN else None
            arguments = tuple(each.arg for each in gradients)
            steps.append((all_gradients(tuple(self._case.tensors), arguments), [value, *gradients]))
        rest = [x for x in self._quantities if not any(x in given for _, given in steps)]
        try:
            outputs = self._run([*(self._measurements[x] for x in rest), *(each for each, _ in steps)])
            found = dict(zip(rest, outputs, strict=False))
            for _, given in steps:
                found |= {x: output for x, output in zip(given, outputs[-1], strict=True) if x}
            return {quantity: self._read(quantity, found[quantity]) for quantity in self._quantities}
        except (Exception, SystemExit) as error:
            self._failure(error)
            return None

    def _one_by_one(self) -> dict[Quantity, Reading | Failure]:
        results = {VALUE: (value := self._attempt(VALUE))}
        derivatives = [each for each in self._quantities if each != VALUE]
        # A value that failed or has the wrong shape would fail its derivatives too.
        if derivatives and isinstance(value, Reading) and value.array.shape == self._case.shape(VALUE):
            results |= {quantity: self._attempt(quantity) for quantity in derivatives}
        return results

    def _attempt(self, quantity: Quantity) -> Reading | Failure:
        try:
            return self._read(quantity, self._run([self._measurements[quantity]])[0])
        # An implementation that calls sys.exit() must not end the run.
        except (Exception, SystemExit) as error:
            failure = self._failure(error)
        return _absent(quantity) if failure.why is Why.ABSENT else failure

    def _run(self, measurements: Sequence[Measurement]) -> list[Any]:
        framework, programs = self._framework, self._adapter.programs
        functions = [each.function(self._call, framework.vjp, framework.jvp) for each in measurements]
        keys = [list(each.variables) for each in measurements]
        if not framework.compiler:
            outputs = []
            for function, own in zip(functions, keys, strict=True):
                outputs.append(self._in_modes(function, *map(self._fresh, own)))
                if function is not functions[-1]:
                    outputs[-1] = self._kept(outputs[-1])
            return outputs
        name = (self._source, self._case.variant, self._case.unoptimized, *(each.definition for each in measurements))
        if name not in programs:
            programs[name] = framework.compile(_joined(functions, keys), self._case)
        return list(self._in_modes(programs[name], {key: self._fresh(key) for key in set().union(*keys)}))

    def _kept(self, output: Any) -> Any:
        """A copy of the `output`, since the next call may write to the same buffer."""
        array = self._framework.to_numpy(output)
        return output if array is None else self._framework.from_numpy(array.copy())

    def _in_modes(self, function: Call, *arguments: Any) -> Any:
        guard.progressed()
        with ExitStack() as stack:
            for mode in (*self._framework.modes(self._case), *self._adapter.modes):
                stack.enter_context(mode())
            return function(*arguments)

    def _fresh(self, key: str) -> Any:
        """The array under `key` as the function gets it."""
        array = self._arrays[key]
        handed = self._framework.from_numpy(
            array.copy() if self._copies else np.require(array, requirements=("C", "W"))
        )
        if layout := self._framework.layout(self._case, key):
            handed = layout(handed)
        if self._case.watched and self._framework.mutable:
            self._handed.append((key, handed))
        return handed

    def _differs(self, key: str, handed: Any) -> bool:
        now, before = self._framework.to_numpy(handed), self._arrays[key]
        return now is None or now.shape != before.shape or now.tobytes() != before.tobytes()

    def _read(self, quantity: Quantity, output: Any) -> Reading | Failure:
        if output is None and quantity != VALUE:
            return _absent(quantity)
        if (array := self._framework.to_numpy(output)) is None:
            message = f"returned {type(output).__name__}, not a {self._framework.package} array"
            if isinstance(output, tuple | list | dict):
                message += "; wrap it in a function that returns the loss alone"
            return Failure(Why.RAISED, message)
        # A later call may write to the same buffer.
        kept = array.copy() if self._case.watched and self._framework.mutable else array
        return Reading(kept, _dtype_name(array))

    def _failure(self, error: BaseException) -> Failure:
        framework = self._framework
        if isinstance(error, OracleError) and (raising_module(error) or "").startswith("oracle.adapters"):
            raise error
        if framework.adapts(error):
            raise _Adapted
        module = raising_module(error)
        own = module is None or module.partition(".")[0] in (framework.package, *framework.companions, "oracle")
        return (own and framework.declines(error, self._case)) or Failure.of(error)


class _DeviceCalls(_Calls):
    """Calls on arrays that `make` makes on the device. Each reading holds the framework's own array."""

    def __init__(self, adapter: FrameworkAdapter, case: Case, quantities: Sequence[Quantity], make: Call) -> None:
        super().__init__(adapter, case, quantities)
        self._make = make

    def _fresh(self, key: str) -> Any:
        return self._make(key)

    def _kept(self, output: Any) -> Any:
        return output * 1 if self._framework.mutable else output

    def _read(self, quantity: Quantity, output: Any) -> Reading | Failure:
        first = super()._read(quantity, output.reshape(-1)[:1])
        if isinstance(first, Failure):
            return first
        return Reading(output.detach() if self._framework.records_graph else output, first.dtype)


def _joined(functions: Sequence[Call], keys: Sequence[Sequence[str]]) -> Call:
    """One function of a dict of arrays, which returns what each of the `functions` gives for its `keys`."""
    return lambda arrays: [each(*(arrays[key] for key in own)) for each, own in zip(functions, keys, strict=True)]


def _absent(quantity: Quantity) -> Failure:
    messages = {Mode.JVP: "no forward-mode derivative", Mode.HESS: "its gradient cannot be differentiated"}
    return Failure(Why.ABSENT, messages.get(quantity.mode, f"no gradient flows to {quantity.arg}"))


def _dtype_name(array: Array) -> str:
    """Through the scalar type, since `dtype.name` takes longer than a small call does."""
    return str(array.dtype.type.__name__)
