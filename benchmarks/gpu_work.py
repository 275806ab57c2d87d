"""What the GPU benchmark times, the targets, and the one way in which every contender is timed."""

import dataclasses
import json
import math
import statistics
import time
from collections.abc import Callable

#: The contender whose bandwidth the targets are fractions of.
COPY = "copy"
FUSED = "pallas fused"
AUTODIFF = "pallas under value_and_grad"
#: The fused call at block sizes other than the default.
SEARCH = "pallas search"
OPTAX, BEST_XLA = "optax under jit", "hand-written XLA"
EAGER, COMPILED, LIGER = "torch eager", "torch.compile", "Liger"


@dataclasses.dataclass(frozen=True)
class Work:
    """Forward plus backward in bfloat16, with a mean reduction."""

    op: str
    shape: tuple[int, ...]
    #: The fewest passes over an array of this shape, and the share of copy bandwidth to reach at that many.
    passes: int
    bandwidth_target: float | None
    #: Each peer, and the speed-up wanted over it. None is shown without a target.
    peers: tuple[tuple[str, float | None], ...]

    @property
    def name(self) -> str:
        return f"{self.op} {' x '.join(map(str, self.shape))}"

    @property
    def bytes_per_pass(self) -> int:
        return 2 * math.prod(self.shape)


_AHEAD = ((OPTAX, 1.0), (BEST_XLA, 1.0), (EAGER, 1.0), (COMPILED, 1.0), (LIGER, 1.0))
_WELL_AHEAD = ((OPTAX, 2.0), (BEST_XLA, 1.5), (EAGER, 2.0), (COMPILED, 1.0), (LIGER, 1.0))
_POINTWISE = ((OPTAX, None), (EAGER, 2.0), (COMPILED, None))


def works(rehearsal: bool) -> list[Work]:
    """The first one's input is also what the copy is timed on."""
    if rehearsal:
        return [
            Work("cross_entropy", (2, 2048), 2, 0.85, _WELL_AHEAD),
            Work("bce_with_logits", (2048,), 3, 0.9, _POINTWISE),
        ]
    return [
        Work("cross_entropy", (8192, 128256), 2, 0.85, _WELL_AHEAD),
        Work("cross_entropy", (4096, 32000), 2, None, _AHEAD),
        Work("cross_entropy", (16384, 50257), 2, None, _AHEAD),
        Work("cross_entropy", (256, 262144), 2, None, _AHEAD),
        Work("bce_with_logits", (2**26,), 3, 0.9, _POINTWISE),
    ]


@dataclasses.dataclass(frozen=True)
class Timing:
    work: str
    contender: str
    #: None if it could not be timed, and then the note says why.
    seconds: float | None
    note: str = ""


@dataclasses.dataclass(frozen=True)
class Contender:
    """`launch` starts one step without waiting, and `wait` blocks until the step it is given has finished."""

    launch: Callable[[], object]
    wait: Callable[[object], object]
    note: str = ""


def _seconds_per_step(contender: Contender, steps: int) -> float:
    start = time.perf_counter()
    for _ in range(steps - 1):
        contender.launch()
    contender.wait(contender.launch())
    return (time.perf_counter() - start) / steps


def report(work: Work, name: str, prepare: Callable[[], Contender], rehearsal: bool) -> None:
    """Prints one timing as a line of JSON, at once, in case the deadline cuts the worker off."""
    steps, rounds = (2, 1) if rehearsal else (20, 7)
    try:
        contender = prepare()
        _seconds_per_step(contender, steps)
        median = statistics.median(_seconds_per_step(contender, steps) for _ in range(rounds))
        timing = Timing(work.name, name, median, contender.note)
    except Exception as error:  # One peer that is missing or broken must not cost the others their turn.
        timing = Timing(work.name, name, None, f"{type(error).__name__}: {error}".splitlines()[0][:100])
    print(json.dumps(dataclasses.asdict(timing)), flush=True)
