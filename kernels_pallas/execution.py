"""Which code runs: the compiled kernel, the interpreted kernel or plain JAX; and with what block sizes."""

import contextlib
import contextvars
import dataclasses
import enum
from collections.abc import Iterator
from typing import Any, Literal

import jax

Implementation = Literal["auto", "kernel", "xla"]

# Hopper and data-centre Blackwell: long rows need bulk copies, clusters and 227 KiB of shared memory.
_SUPPORTED_GENERATIONS = ("9", "10")
MAX_BLOCK_BYTES = 220 * 1024


class ExecutionPath(enum.StrEnum):
    GPU = "gpu"
    INTERPRETER = "interpreter"
    XLA = "xla"


@dataclasses.dataclass(frozen=True)
class Settings:
    """How the kernels are built. No field changes a result by more than rounding."""

    #: The path that runs. Set it in `configured` to compile for a GPU that is not attached.
    path: ExecutionPath | None = None
    #: Have the interpreter look for data races. It cannot under `shard_map`.
    detect_races: bool = False
    #: Elements, or classes of a long row, that a block handles in one step of its loop. None is the kernel's own.
    chunk: int | None = None
    #: The shared memory that a block aims to fill with input. Less lets more blocks share a multiprocessor.
    block_bytes: int | None = None

    def __post_init__(self) -> None:
        if self.chunk is not None and (self.chunk <= 0 or self.chunk % 1024):
            raise ValueError(f"chunk={self.chunk} cannot be dealt out in vectors; use a multiple of 1024")
        if self.block_bytes is not None and not 0 < self.block_bytes <= MAX_BLOCK_BYTES:
            raise ValueError(f"block_bytes={self.block_bytes} does not fit a block; use 1 to {MAX_BLOCK_BYTES}")

    @property
    def interpreted(self) -> bool:
        return self.path is ExecutionPath.INTERPRETER


_overrides: contextvars.ContextVar[Settings | None] = contextvars.ContextVar("settings", default=None)


def _current() -> Settings:
    return _overrides.get() or Settings()


@contextlib.contextmanager
def configured(**changes: Any) -> Iterator[None]:
    """Changes fields of `Settings` for the calls that are traced inside the block.

    A function that `jax.jit` has already traced keeps the settings that it was traced with.
    """
    token = _overrides.set(dataclasses.replace(_current(), **changes))
    try:
        yield
    finally:
        _overrides.reset(token)


def _default_device_is_supported() -> bool:
    device = jax.default_device.value
    if device is None or isinstance(device, str):
        device = jax.local_devices(backend=device)[0]
    return str(getattr(device, "compute_capability", "")).split(".")[0] in _SUPPORTED_GENERATIONS


def execution_path(implementation: Implementation = "auto") -> ExecutionPath:
    """The path that a call with this `implementation` takes on JAX's default device."""
    if implementation not in ("auto", "kernel", "xla"):
        raise ValueError(f"no implementation {implementation!r}; use 'auto', 'kernel' or 'xla'")
    if implementation == "xla":
        return ExecutionPath.XLA
    if (forced := _current().path) is not None:
        return ExecutionPath(forced)
    if _default_device_is_supported():
        return ExecutionPath.GPU
    return ExecutionPath.INTERPRETER if implementation == "kernel" else ExecutionPath.XLA


def settings_for(implementation: Implementation) -> Settings:
    return dataclasses.replace(_current(), path=execution_path(implementation))
