"""Spend less on XLA's compiler: skip its optimisations, and keep its programs in this package's store.

JAX names an entry by the program itself, so an edited function is never served from it. JAX's own folder of files has
no checksums, never replaces a damaged entry, and is chosen once for the whole process, so it is not used.
"""

import contextlib
import hashlib
import os
from collections.abc import Iterator
from functools import cache
from typing import Any

import numpy as np

from oracle import store
from oracle.lazy import jax

#: JAX's module keeps its cache in these. If a release has renamed one, programs are simply compiled each time.
_FIELDS = ("_cache", "_cache_initialized", "_cache_checked", "_cache_used")
_SHORTEST_COMPILATION = "jax_persistent_cache_min_compile_time_secs"
#: The same XLA program, whose machine code is built in a sixth of the time. Its last bits may differ.
_UNOPTIMIZED: dict[str, Any] = {
    "xla_backend_optimization_level": 0,
    "xla_cpu_use_fusion_emitters": False,
    "xla_cpu_parallel_codegen_split_count": 1,
}


@cache
def unoptimized_options() -> dict[str, Any]:
    """The compiler options for unoptimized machine code, as far as this version of XLA knows them."""
    nothing, known = jax.jit(lambda: None).lower(), {}
    for name, value in _UNOPTIMIZED.items():
        with contextlib.suppress(jax.errors.JaxRuntimeError):
            nothing.compile({name: value})
            known[name] = value
    return known


class _Executables:
    """What JAX asks of a cache."""

    _path = "loss-oracle"

    def get(self, key: str) -> bytes | None:
        found = store.get(_name(key))
        return None if found is None else bytes(found)

    def put(self, key: str, value: bytes) -> None:
        store.put(_name(key), value)


@contextlib.contextmanager
def remembered() -> Iterator[None]:
    """A context in which compiled programs are read from the store and written to it. A user's own cache is kept."""
    from jax._src import compilation_cache

    fields, settings = vars(compilation_cache), jax.config.values
    is_wanted = settings["jax_enable_compilation_cache"] and not settings["jax_compilation_cache_dir"]
    if not (is_wanted and _is_private() and all(name in fields for name in _FIELDS)):
        yield
        return
    before = {name: fields[name] for name in _FIELDS}
    fields.update(zip(_FIELDS, (_Executables(), True, True, True), strict=True))
    jax.config.update(_SHORTEST_COMPILATION, 0)
    try:
        yield
    finally:
        jax.config.update(_SHORTEST_COMPILATION, settings[_SHORTEST_COMPILATION])
        fields.update(before)


def _is_private() -> bool:
    """An entry is machine code that will be run, so it is never taken from a folder that others can write to."""
    if (root := store.directory()) is None:
        return False
    try:
        root.mkdir(mode=0o700, parents=True, exist_ok=True)
        status = root.stat()
    except OSError:
        return False
    return not hasattr(os, "getuid") or (status.st_uid == os.getuid() and not status.st_mode & 0o002)


def _name(key: str) -> bytes:
    return hashlib.sha256(f"{_processor()} {key}".encode()).digest()


@cache
def _processor() -> str:
    """Machines that share a home folder may lack each other's instructions."""
    return repr(np.show_config(mode="dicts").get("SIMD Extensions"))
