"""What the interpreter does not check: alignment, the limit on shared memory, and that it sees races."""

import itertools
import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from oracle.kernels_pallas import ExecutionPath, Settings, long_rows, mosaic
from oracle.kernels_pallas.execution import MAX_BLOCK_BYTES

ON_GPU = Settings(path=ExecutionPath.GPU)


def geometry(rows, classes, dtype, settings=ON_GPU):
    return long_rows.geometry(jax.ShapeDtypeStruct((rows, classes), dtype), settings)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float32])
def test_head_middle_and_tail_cover_a_segment_and_never_leave_it(dtype):
    vocabularies = [*range(2048, 2070), *range(3060, 3090), *range(2100, 262144, 997), 50257, 128256, 262144]
    for classes, block_bytes in itertools.product(vocabularies, [4096, None]):
        shape = geometry(8, classes, dtype, Settings(path=ExecutionPath.GPU, block_bytes=block_bytes))
        assert shape.view[-1] % shape.vector == 0
        assert shape.middle % shape.vector == 0 and shape.middle >= shape.chunk
        assert shape.middle * np.dtype(dtype).itemsize <= MAX_BLOCK_BYTES
        for row, rank in itertools.product(range(8), range(shape.cluster)):
            begin = row * classes + rank * shape.segment
            end = (row + 1) * classes if rank == shape.cluster - 1 else begin + shape.segment
            start = begin + -begin % shape.vector
            assert start - begin <= (long_rows.EDGE if shape.has_head else 0)
            assert 0 <= end - (start + shape.middle) <= (long_rows.EDGE if shape.has_tail else 0)


def test_shapes_beyond_a_bulk_copy_or_shared_memory_go_to_the_other_kernel():
    assert geometry(65536, 50257, jnp.bfloat16) is not None
    assert geometry(65537, 50257, jnp.bfloat16) is None
    assert geometry(8, 2**20, jnp.float32) is None


def test_the_race_detector_sees_a_missing_cluster_barrier():
    if mosaic.largest_cluster(Settings(path=ExecutionPath.INTERPRETER)) == 1:
        pytest.skip("the interpreter of this jax has no clusters")
    # In a process of its own, since a race leaves the interpreter unusable.
    script = """
import numpy as np
from oracle import kernels_pallas as kernels
kernels.mosaic.synchronize_cluster = lambda *_: None
with kernels.configured(detect_races=True, block_bytes=4096):
    print(kernels.cross_entropy(np.zeros(4096, np.float32), 0, implementation="kernel"))
"""
    environment = {**os.environ, "JAX_PLATFORMS": "cpu"}
    result = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True)
    assert "RACE DETECTED" in result.stdout + result.stderr
