"""A disk cache of reference results. Nothing in it depends on an implementation under test.

An entry is named by a hash of its inputs and of the code that computed it, so it is never stale.
"""

import hashlib
import platform
import re
import time
from collections.abc import Callable, Iterable
from functools import cache
from importlib.metadata import version
from pathlib import Path

import numpy as np

from oracle import store
from oracle.spec.dtypes import Array

#: Results that took less time than this are not worth an entry.
_WORTH_SECONDS = 0.002
_PACKAGE = Path(__file__).parents[1]
_LIBRARIES = ("jax", "jaxlib", "ml_dtypes", "mpmath", "numpy", "python-flint")
_IMPORT = re.compile(rb"(?:from|import) oracle\.(\w+)|from oracle import ([\w, ]+)")


def remember(key: str, inputs: Iterable[Array], compute: Callable[[], Array], *, always: bool = False) -> Array:
    """The float64 array that `compute` returns, flattened, and from the cache if it is there.

    `key` and `inputs` must hold all the data that it depends on. The code is accounted for here: that of the
    subpackage in which `compute` is written, and of every one that is imported from there.
    A quick result is kept only with `always`, which is for one whose library is slow to load.
    """
    if store.directory() is None:
        return compute().ravel()
    digest = hashlib.sha256(_fingerprint(compute.__module__) + key.encode())
    for array in inputs:
        digest.update(f"{array.dtype}{array.shape}".encode())
        digest.update(np.ascontiguousarray(array).data)
    name = digest.digest()
    if (stored := store.get(name)) is not None:
        return np.frombuffer(stored)
    started = time.perf_counter()
    result = np.asarray(compute(), float).ravel()
    if always or time.perf_counter() - started > _WORTH_SECONDS:
        store.put(name, result.tobytes())
    return result


@cache
def _fingerprint(module: str) -> bytes:
    digest = hashlib.sha256(" ".join([platform.machine(), *map(version, _LIBRARIES)]).encode())
    for path, content in sorted(sources_of(module, _PACKAGE).items()):
        digest.update(bytes(path.relative_to(_PACKAGE)) + content)
    return digest.digest()


def sources_of(module: str, package: Path) -> dict[Path, bytes]:
    """The files under `package` that `module` can reach by imports, with their contents; all, if it lies outside.

    A subpackage counts as a whole, because some of them find their own modules without naming them.
    """
    inside = module.startswith("oracle.")
    waiting = {module.split(".")[1]} if inside else {path.stem for path in package.iterdir()}
    seen, found = set[str](), dict[Path, bytes]()
    while waiting:
        seen.add(part := waiting.pop())
        for path in (*package.glob(f"{part}.py"), *(package / part).rglob("*.py")):
            found[path] = path.read_bytes()
            for names in _IMPORT.findall(found[path]):
                waiting |= set(b"".join(names).decode().replace(",", " ").split()) - seen
    return found
