"""What the GPU benchmark times, the targets, and the one way in which every contender is timed."""

import dataclasses
import json
import math
import statistics
import time
from collections.abc import Callable

#: The contender whose bandwidth some targets are fractions of.
COPY = "copy"
FUSED = "pallas fused"
AUTODIFF = "pallas under value_and_grad"
#: The fused call at block sizes other than the default.
SEARCH = "pallas search"
SMALL = "pallas in a small budget"
OPTAX, BEST_XLA, MATMULS = "optax under jit", "hand-written XLA", "three matmuls"
EAGER, COMPILED, CUT = "torch eager", "torch.compile", "cut-cross-entropy"
LIGER, LIGER_FLOAT32 = "Liger", "Liger, float32 accumulator"

LINEAR = "linear_cross_entropy"


@dataclasses.dataclass(frozen=True)
class Target:
    """`ours` is to be at least `speed_up` times as fast as `against`. Against COPY, that is a share of bandwidth."""

    ours: str
    against: str
    speed_up: float


@dataclasses.dataclass(frozen=True)
class Work:
    """Forward plus backward in bfloat16, with a mean reduction."""

    op: str
    #: The input's shape, or the tokens, features and classes of a linear cross-entropy.
    shape: tuple[int, ...]
    #: The fewest passes over an array of this shape, or None where matmuls set the pace.
    passes: int | None
    contenders: tuple[str, ...]
    targets: tuple[Target, ...]

    @property
    def name(self) -> str:
        return f"{self.op} {' x '.join(map(str, self.shape))}"

    @property
    def bytes_per_pass(self) -> int:
        return 2 * math.prod(self.shape)


def _both_ways(speed_ups: dict[str, float]) -> tuple[Target, ...]:
    return tuple(Target(ours, *target) for ours in (FUSED, AUTODIFF) for target in speed_ups.items())


def works(rehearsal: bool) -> list[Work]:
    """The first one's input is also what the copy is timed on."""
    peers = (OPTAX, BEST_XLA, EAGER, COMPILED, LIGER)
    contenders = (FUSED, SEARCH, AUTODIFF, *peers)
    others = [] if rehearsal else [(4096, 32000), (16384, 50257), (256, 262144)]
    return [
        Work(
            "cross_entropy",
            (2, 2048) if rehearsal else (8192, 128256),
            passes=2,
            contenders=contenders,
            targets=_both_ways({COPY: 0.88, COMPILED: 1.8, LIGER: 2.2}),
        ),
        *(Work("cross_entropy", shape, 2, contenders, _both_ways(dict.fromkeys(peers, 1.5))) for shape in others),
        Work(
            "bce_with_logits",
            (2048,) if rehearsal else (2**26,),
            passes=3,
            contenders=(FUSED, SEARCH, AUTODIFF, OPTAX, EAGER, COMPILED),
            targets=_both_ways({COPY: 0.88}),
        ),
        Work(
            LINEAR,
            (2, 16, 2048) if rehearsal else (8192, 4096, 128256),
            passes=None,
            contenders=(AUTODIFF, SMALL, MATMULS, COMPILED, LIGER, LIGER_FLOAT32, CUT),
            targets=(Target(AUTODIFF, MATMULS, 1 / 1.1), Target(SMALL, LIGER_FLOAT32, 2.0)),
        ),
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
    # A linear cross-entropy takes tens of milliseconds, and the others take about one.
    steps, rounds = (1, 1) if rehearsal else (4, 5) if work.op == LINEAR else (20, 7)
    try:
        contender = prepare()
        _seconds_per_step(contender, steps)
        median = statistics.median(_seconds_per_step(contender, steps) for _ in range(rounds))
        timing = Timing(work.name, name, median, contender.note)
    except Exception as error:  # One peer that is missing or broken must not cost the others their turn.
        timing = Timing(work.name, name, None, f"{type(error).__name__}: {error}".splitlines()[0][:100])
    print(json.dumps(dataclasses.asdict(timing)), flush=True)
