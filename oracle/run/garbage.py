"""Python's cycle collector and the C library's allocator, kept from taking a third of a run."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

#: Exact arithmetic and the frameworks' imports make millions of objects, and next to none of them die in cycles.
_ALLOCATIONS = 200_000


@contextmanager
def rare_collections() -> Iterator[None]:
    before = gc.get_threshold()
    gc.set_threshold(before[0] and max(before[0], _ALLOCATIONS), *before[1:])
    try:
        yield
    finally:
        gc.set_threshold(*before)


def keep_freed_memory() -> None:
    """Once glibc has freed a buffer this large, it keeps smaller ones instead of faulting in new pages for each."""
    import numpy as np

    np.empty(31 << 20, np.uint8)
