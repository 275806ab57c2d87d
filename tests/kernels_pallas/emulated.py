"""A stand-in for `mosaic.launch` that compiles the kernel for an H100 and executes its PTX in NumPy."""

import os
import re
import tempfile
from pathlib import Path
from unittest import mock

import jax
import numpy as np

from oracle.kernels_pallas import mosaic

from . import h100, ptx

real_launch = mosaic.launch


def launch_arguments(log):
    """The buffer that each kernel parameter points to, and the bytes of shared memory, from the host code."""
    host = re.search(r"Before GpuModuleToAssemblyPass.*?gpu.launch_func[^\n]*", log, re.DOTALL)[0]
    slots = dict(re.findall(r"(%\w+) = llvm.getelementptr %\w+\[(\d+)\]", host))
    loads = dict(re.findall(r"(%\w+) = llvm.load (%\w+)", host))
    size, pointers = re.search(r"dynamic_shared_memory_size (%\w+) args\((.*?)\)", host).groups()
    buffers = [int(slots.get(loads[name], 0)) for name in re.findall(r"%\w+", pointers)]
    return buffers, int(re.search(rf"{size} = llvm.mlir.constant\((\d+)", host)[1])


def launch(body, inputs, outputs, **options):
    with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ, MOSAIC_GPU_DUMP_TO=folder):
        arrays = [(array.shape, array.dtype) for array in inputs]
        program = h100.build(lambda *args: real_launch(body, args, outputs, **options), arrays, Path(folder))
        (log,) = Path(folder).glob("*.mlir-passes.log")
        parameters, shared_bytes = launch_arguments(log.read_text())
    (kernel,) = program.kernels
    cluster, overwrite = options.get("cluster", 1), options["overwrite"]

    def run(*arrays):
        sources = [np.array(array).reshape(-1).view(np.uint8) for array in arrays]
        # All ones is a NaN, so an entry that is never written shows.
        fresh = [np.full(out.size * out.dtype.itemsize, 0xFF, np.uint8) for out in outputs[overwrite:]]
        blocks = options["blocks"] * cluster
        ptx.Machine(parameters, sources + fresh, blocks, cluster, shared_bytes).run(kernel.ptx)
        results = sources[:overwrite] + fresh
        return [raw.view(out.dtype).reshape(out.shape) for raw, out in zip(results, outputs, strict=True)]

    return jax.pure_callback(run, list(outputs), *inputs)
