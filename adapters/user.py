"""Users' own functions as a backend."""

import contextlib
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from oracle.adapters import state
from oracle.adapters.adapter import FrameworkAdapter
from oracle.adapters.backend import Backend
from oracle.adapters.callables import named, plain
from oracle.adapters.callee import Callee, callee_of
from oracle.adapters.frameworks import check_framework, find_framework, likely_frameworks
from oracle.adapters.hints import refuse_classes_last, refuse_missing_gpu
from oracle.adapters.loading import Loaded, load
from oracle.adapters.overloads import Trial, lacks_overload
from oracle.adapters.quoting import file_source, quote, standalone
from oracle.cases.plan import Plan
from oracle.cases.scope import Scope
from oracle.errors import OracleError, unknown
from oracle.spec.dtypes import STANDARD, DType
from oracle.spec.limits import Limits, declared_on
from oracle.spec.observation import Adapter, Failure, Offer, Reading
from oracle.spec.op import Op, Overload, Scalar


@dataclass(frozen=True)
class Implementation(Backend):
    """A function, or a FILE.py:FUNC or MODULE:FUNC that names one."""

    function: Callable[..., Any] | str
    name: str = "impl"
    framework: str | None = None
    #: From the op's argument names to the function's, where they cannot be guessed.
    rename: Mapping[str, str] = field(default_factory=dict)
    limits: Limits | None = None
    #: Pinned values: of the op's options, and of the function's own further parameters.
    pins: Mapping[str, Scalar] = field(default_factory=dict)
    #: Where a module is looked for first. The default is the current folder.
    root: Path | None = None
    #: If the function is a wrapper that this package wrote: the user's own, which shows its framework.
    original: Any = None

    def __post_init__(self) -> None:
        if self.framework is not None:
            check_framework(self.framework)

    def offers(self, op: Op) -> bool:
        return True

    def adapter(self, op: Op, overload: Overload, device: str | None) -> Adapter | None:
        if isinstance(self.function, str):
            loaded = standalone(load(self.function, self.root, isolated=True))
        else:
            loaded = replace(quote(self.function), state=state.chosen_in(file_source(self.function)))
        with loaded.modules.active() if loaded.modules else contextlib.nullcontext():
            return self.adapter_of(loaded, op, overload, device)

    def adapter_of(self, loaded: Loaded, op: Op, overload: Overload, device: str | None) -> Adapter | None:
        """As `adapter`, for a function that is already `loaded`."""
        declared = declared_on(loaded.value).updated(self.limits or Limits())
        overloads = declared.overloads_of(op)
        if overload not in overloads:
            return None
        if op.adapt:
            adapted, known = op.adapt(loaded, overload, self.rename, self.pins), {*overload.tensors, *overload.options}
            pins = {name: value for name, value in self.pins.items() if name in known}
            direct = replace(self, rename={}, pins=pins, limits=declared, original=loaded.value)
            return direct.adapter_of(adapted, replace(op, adapt=None), overload, device)

        def trial_of(overload: Overload) -> Trial:
            def by(callee: Callee) -> Trial:
                offer = Offer(callee.accepts, callee.always, {}, declared.for_overload(overload))
                return self._infer(overload, callee, offer, device, self.original or loaded.value)

            return by(_without_unknown_keywords(self._callee(op, overload, loaded), by))

        own, is_first = trial_of(overload), overload is overloads[0]
        is_chosen = len(overloads) == 1 or any(name in self.pins for name in overload.selectors)
        if not is_chosen and not (is_first and own.fits):
            others = [trial_of(each) for each in overloads if each is not overload]
            if lacks_overload(own, others, is_first=is_first):
                return None
        adapter, result = own.adapter, own.result
        if is_first and not own.fits:
            refuse_missing_gpu(own)
            refuse_classes_last(own, Plan(Scope(overload, own.case.dtype, always=adapter.offer.always)).plain())
        if "reduction" in overload.options and "reduction" not in (*adapter.offer.accepts, *self.pins):
            # One number is taken for a mean and never for a sum, since a mean that lacks its division is a fault.
            is_reduced = isinstance(result, Reading) and not result.array.ndim
            pins = Scope(overload, DType.FLOAT32).reduced("mean" if is_reduced else "none")
            adapter.offer = replace(adapter.offer, pins=pins)
        return adapter

    def _callee(self, op: Op, overload: Overload, given: Loaded) -> Callee:
        if not callable(given.value):
            raise OracleError(f"{self.function} is a {type(given.value).__name__}, not a function; name a function")
        for name in self.rename:
            if name not in (
                names := [each.name for each_overload in op.overloads for each in each_overload.parameters]
            ):
                raise unknown(f"{op.name} argument", name, names)
        found = plain(given)
        loaded, parameters = found.loaded, named(found.signature)
        matching: dict[str, Any] = {"signature": found.signature, "rename": self.rename}
        callee = callee_of(
            overload, loaded.value, loaded.expression, loaded.preamble, **matching, by_position=found.by_position
        )
        callee = replace(
            callee,
            constants=self._constants(op, overload, callee, parameters),
            state=given.state,
            modules=given.modules,
        )
        return _all_by_position(callee, parameters) if found.by_position else callee

    def _constants(
        self, op: Op, overload: Overload, callee: Callee, parameters: list[inspect.Parameter]
    ) -> dict[str, Any]:
        """The values of the function's parameters that the overload lacks."""
        ours = {each.name for each_overload in op.overloads for each in each_overload.parameters}
        takes_any = not parameters or not set(callee.keywords.values()) <= {each.name for each in parameters}
        for name in self.pins:
            if name not in ours and name not in callee.extras and not takes_any:
                raise unknown("option", name, [*op.optional, *sorted(callee.extras - ours)])
        constants = {name: value for name, value in self.pins.items() if name in callee.extras or name not in ours}
        # An option of another overload, such as ignore_index beside probabilities, stays at its default.
        others = {name: value for each in op.overloads for name, value in each.defaults.items()}
        theirs = {self.rename.get(name, name): value for name, value in others.items()}
        for each in parameters:
            if each.name in callee.extras - set(constants) and each.default is each.empty and each.name != "axis":
                if each.name in theirs:
                    constants[each.name] = theirs[each.name]
                elif overload is op.overloads[0]:
                    raise OracleError(
                        f"the function needs {each.name}, which {op.name} lacks; "
                        f"pass --set {each.name}=VALUE, or --rename ARGUMENT={each.name}"
                    )
        return constants

    def _infer(self, overload: Overload, callee: Callee, offer: Offer, device: str | None, original: Any) -> Trial:
        """A trial in the first framework whose arrays the function takes and returns, or else in the likeliest."""
        first: Trial | None = None
        for name in [self.framework] if self.framework else likely_frameworks(original):
            framework = find_framework(name)
            if first and device == "cuda" and not framework.has_gpu():
                continue
            trial = self._trial(overload, FrameworkAdapter(framework(device), callee, offer))
            if device is None and (trial.raised or trial.adapter.framework.emulated_seconds) and framework.has_gpu():
                # It may take only arrays that are on a GPU.
                on_gpu = self._trial(overload, FrameworkAdapter(framework("cuda"), callee, offer))
                trial = on_gpu if not on_gpu.raised or trial.adapter.framework.emulated_seconds else trial
            if not trial.raised:
                return trial
            first = first or trial
        assert first is not None
        return first

    def _trial(self, overload: Overload, adapter: FrameworkAdapter) -> Trial:
        """In the first dtype that does not raise, or else in the first."""
        offer, trials = adapter.offer, []
        pins = {name: value for name, value in self.pins.items() if name in overload.options}
        for dtype in offer.limits.dtypes or dict.fromkeys((DType.FLOAT32, *STANDARD)):
            scope = Scope(overload, dtype, pins=pins, always=offer.always, limits=offer.limits)
            if case := scope.fit(Plan(scope).plain()):
                trials.append(Trial(adapter, case, adapter.sample(case)))
                if not trials[-1].raised:
                    return trials[-1]
        if not trials:
            raise OracleError("no call of the op fits the declared limits; widen them")
        return trials[0]


def _without_unknown_keywords(callee: Callee, sample: Callable[[Callee], Trial]) -> Callee:
    """A decorator's `**kwargs` offers only the options that the function behind it takes."""
    if not callee.unnamed:
        return callee
    result = sample(replace(callee, explicit=callee.explicit | callee.unnamed)).result
    message = result.message if isinstance(result, Failure) else ""
    refused = {name for name in callee.unnamed if f"unexpected keyword argument '{callee.keywords[name]}'" in message}
    keywords = {ours: theirs for ours, theirs in callee.keywords.items() if ours not in refused}
    fewer = replace(callee, keywords=keywords, unnamed=callee.unnamed - refused)
    return _without_unknown_keywords(fewer, sample) if refused else callee


def _all_by_position(callee: Callee, parameters: list[inspect.Parameter]) -> Callee:
    """For a function that takes no keywords: parameters that are skipped over get their own defaults."""
    owners = {theirs: ours for ours, theirs in callee.keywords.items()}
    rest = parameters[len(callee.positional) :]
    rest = rest[: max((at for at, x in enumerate(rest, 1) if x.name in (*owners, *callee.constants)), default=0)]
    skipped = {each.name: each.default for each in rest if each.name not in owners and each.default is not each.empty}
    positional = (*callee.positional, *(owners.get(each.name, each.name) for each in rest))
    return replace(callee, positional=positional, keywords={}, constants={**skipped, **callee.constants})


@dataclass(frozen=True)
class Functions(Backend):
    """A backend made of one function per op, as another package offers it through an entry point."""

    name: str
    #: By the ops' short names. A value may be a MODULE:FUNC, which is imported only when it is run.
    functions: Mapping[str, Callable[..., Any] | str]
    framework: str | None = None
    limits: Limits | None = None

    def offers(self, op: Op) -> bool:
        return op.name in self.functions

    def adapter(self, op: Op, overload: Overload, device: str | None) -> Adapter | None:
        own = Implementation(self.functions[op.name], self.name, self.framework, limits=self.limits)
        return own.adapter(op, overload, device)
