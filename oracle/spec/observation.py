"""What the judge needs from an implementation, and what it gets back."""

import time
import traceback
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import cached_property

import numpy as np

from oracle.errors import summary
from oracle.spec.case import Case
from oracle.spec.dtypes import Array
from oracle.spec.limits import Limits
from oracle.spec.op import Options
from oracle.spec.quantity import Quantity


class Why(Enum):
    """Why a call gave no result."""

    #: It raised an exception that is not a refusal, or returned something that is not an array.
    RAISED = auto()
    #: The framework has no such dtype or derivative, or a built-in backend does not offer the call.
    REFUSED = auto()
    #: Autodiff has no path to the argument.
    ABSENT = auto()
    #: It took its process down, or had to be stopped.
    CRASHED = auto()


class Refusal(Exception):
    """A built-in backend does not offer this call. The message says why."""


@dataclass(frozen=True)
class Failure:
    """A quantity that a call did not give."""

    why: Why
    message: str

    @classmethod
    def of(cls, error: BaseException) -> "Failure":
        """The failure for an `error` that no framework claims as its own refusal."""
        if isinstance(error, Refusal):
            return cls(Why.REFUSED, str(error))
        # A bare assert says nothing, but its line does.
        frames = (
            [] if str(error) or not isinstance(error, AssertionError) else traceback.extract_tb(error.__traceback__)
        )
        return cls(Why.RAISED, f"{summary(error)}: {frames[-1].line}" if frames and frames[-1].line else summary(error))


@dataclass(frozen=True)
class Reading:
    """A quantity that a call gave."""

    #: The result in its own dtype.
    array: Array
    #: The name of the dtype that it came in.
    dtype: str

    @cached_property
    def values(self) -> Array:
        """The result as float64."""
        # Casting a signalling NaN sets the invalid flag.
        with np.errstate(invalid="ignore"):
            return self.array.astype(np.float64, copy=False)


@dataclass
class Observation:
    """A derivative may be left out if the value failed or has the wrong shape."""

    results: dict[Quantity, Reading | Failure] = field(default_factory=dict)
    #: The arrays that the call changed.
    changed: list[str] = field(default_factory=list)


class Cost(Enum):
    """What a call with a new shape or new options costs."""

    NOTHING = auto()
    #: About a tenth of a second, as under `jax.jit`.
    JIT = auto()
    #: Seconds, as under a C++ compiler.
    BUILD = auto()


@dataclass(frozen=True)
class Offer:
    """The part of an op's overload that an implementation takes."""

    #: Options and optional tensors.
    accepts: frozenset[str]
    #: The optional tensors and the options that it cannot be passed None for.
    always: tuple[str, ...] = ()
    #: The values that options must be taken to have for it to mean the same as the op.
    pins: Options = field(default_factory=dict)
    limits: Limits = field(default_factory=Limits)


class Adapter(ABC):
    """One implementation of one overload of an op: arrays in, values and derivatives out."""

    offer: Offer
    #: Tells it from the other adapters of one job.
    name = ""
    cost = Cost.NOTHING
    #: Where it runs, for the report.
    runs_on = "cpu"
    #: Whether an interpreter runs its GPU kernels, and counts their steps for `clock`.
    is_interpreted = False
    #: False if it has values only, by its nature.
    differentiates = True
    #: Whether an `unoptimized` case is any cheaper.
    skips_optimizing = False

    def clock(self) -> float:
        """A time in seconds. The difference across a call is what the call costs."""
        return time.perf_counter()

    @abstractmethod
    def supports(self, case: Case) -> bool:
        """Whether it has the case's variant, with the case's options."""

    @abstractmethod
    def observe(self, case: Case, quantities: Sequence[Quantity]) -> Observation:
        """Never raises on the implementation's behalf."""

    @abstractmethod
    def snippet(self, case: Case, quantity: Quantity) -> tuple[str, str]:
        """Standalone source in two parts: the set-up, and the lines that leave the result in `observed`."""
