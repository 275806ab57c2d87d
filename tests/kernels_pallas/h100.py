"""Compiles for an H100 that is not attached, and reads the result. `.ci/kernels` provides what this needs."""

import functools
import importlib.util
import math
import os
import re
import tempfile
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import jax
import pytest
from jax.experimental import topologies

from oracle import kernels_pallas as kernels

needs_compiler = pytest.mark.skipif(
    not (importlib.util.find_spec("jax_cuda13_plugin") and "CUDA_ROOT" in os.environ),
    reason="compiling for sm_90 needs JAX's CUDA plugin and a toolkit at CUDA_ROOT; run .ci/kernels",
)

TARGET = """
gpu_device_info {
  threads_per_block_limit: 1024  threads_per_warp: 32  threads_per_core_limit: 2048
  shared_memory_per_block: 49152  shared_memory_per_block_optin: 232448  shared_memory_per_core: 233472
  core_count: 132  fpus_per_core: 128  clock_rate_ghz: 1.98
  block_dim_limit_x: 2147483647  block_dim_limit_y: 65535  block_dim_limit_z: 65535
  memory_bandwidth: 3352320000000  l2_cache_size: 52428800  device_memory_size: 84942979072
  registers_per_core_limit: 65536  registers_per_block_limit: 65536
  cuda_compute_capability { major: 9  minor: 0  feature_extension: ACCELERATED_FEATURES }
}
platform_name: "CUDA"
dnn_version_info { major: 9  minor: 10 }
device_description_str: "NVIDIA H100 80GB HBM3"
"""


class Kernel(NamedTuple):
    ptx: str
    report: str
    #: The machine code, as nvdisasm prints it.
    sass: str

    @property
    def registers(self):
        return int(re.search(r"Used (\d+) registers", self.report)[1])

    @property
    def local_bytes(self):
        """Spills, and registers that were moved to the stack."""
        counts = re.search(r"(\d+) bytes stack frame, (\d+) bytes spill stores, (\d+) bytes spill", self.report)
        return sum(map(int, counts.groups()))

    @property
    def bulk_bytes(self):
        """The size of each bulk copy to shared memory."""
        sizes = re.findall(r"cp\.async\.bulk\.shared\S+ \[\S+\], \[\S+\], (\S+),", self.ptx)
        return [int(re.search(rf"mov\.\w+\s+{size}, (\d+);", self.ptx)[1]) for size in sizes]

    @property
    def loops(self):
        """The text from each label to a later branch back to it."""
        return "".join(body for _, body in re.findall(r"(\$L__\w+):(.*?)bra(?:\.uni)?\s+\1;", self.ptx, re.DOTALL))

    @property
    def sweeps(self):
        """The machine instructions of each innermost loop that reads shared memory."""
        lines = re.findall(r"^(\.L_\w+):|/\*[0-9a-f]{4,}\*/\s+(.*)", self.sass, re.MULTILINE)
        loops, since = [], {}
        for label, instruction in lines:
            if label:
                since[label] = []
                continue
            for body in since.values():
                body.append(instruction)
            if branch := re.search(r"\bBRA\b.*\((\.L_\w+)\)", instruction):
                loops.append(since.get(branch[1], []))
                since = {}
        return [body for body in loops if any("LDS" in instruction for instruction in body)]

    def instructions_per_entry(self, itemsize):
        """Summed over the sweeps. Each is divided by the entries that it reads, in case it has been unrolled."""
        return sum(len(body) / (sum("LDS.128" in line for line in body) * 16 / itemsize) for body in self.sweeps)


class Instruction(NamedTuple):
    """A line of HLO, how often it runs, and the entries of its largest result and of each operand."""

    text: str
    runs: int
    entries: int
    operand_entries: list[int]


def _entries(result):
    return max((math.prod(map(int, shape.split(","))) for shape in re.findall(r"\[([\d,]+)\]", result)), default=1)


class Program(NamedTuple):
    hlo: str
    temporary_bytes: int
    aliased_bytes: int
    kernels: list[Kernel]

    def passes(self, entries):
        """How many times an array of at least this many entries enters or leaves a launch."""
        large, count = set(), 0
        pattern = r"(%\S+) = (\(.*?\)|\S+) ([\w-]+)\((.*?)\)"
        for name, result, operation, operands in re.findall(pattern, self.hlo.partition("\nENTRY")[2]):
            shapes = re.findall(r"\[([\d,]+)\]", result)
            written = sum(math.prod(map(int, shape.split(","))) >= entries for shape in shapes)
            if written:
                large.add(name)
            if operation not in ("parameter", "bitcast", "tuple", "get-tuple-element"):
                count += written + len(large.intersection(re.findall(r"%[\w.-]+", operands)))
        return count

    def instructions(self, computation="ENTRY", runs=1):
        """Those that launch work, with loops followed inside. Fusions count as one, but for a wrapped library call."""
        body = re.search(rf"^{re.escape(computation)} [^\n]*\n(.*?)^\}}", self.hlo, re.DOTALL | re.MULTILINE)[1]
        lines = re.findall(r"(%\S+) = (\(.*?\)|\S+) ([\w-]+)\((.*?)\)(.*)", body)
        # A library call's second result is its workspace.
        entries = {name: _entries(re.sub(r"s8\[\d+\]", "", result)) for name, result, *_ in lines}
        for name, _, operation, operands, rest in lines:
            if operation == "while":
                trips = int(re.search(r'"known_trip_count":\{"n":"(\d+)"', rest)[1])
                yield from self.instructions(re.search(r"body=(%[\w.-]+)", rest)[1], runs * trips)
            elif wrapped := re.search(r"calls=(%dynamic-slice-fusion[\w.]*)", rest):
                yield from self.instructions(wrapped[1], runs)
            elif operation in ("fusion", "fusion-start", "custom-call", "copy", "transpose"):
                sizes = [entries[operand] for operand in re.findall(r"%[\w.-]+", operands)]
                yield Instruction(operation + rest, runs, entries[name], sizes)

    @property
    def multiplications(self):
        """Those in matmuls. The sizes of an m × k, a k × n and an m × n matrix multiply to (m k n)²."""
        matmuls = (step for step in self.instructions() if "__cublas" in step.text)
        return sum(step.runs * math.isqrt(step.entries * math.prod(step.operand_entries[:2])) for step in matmuls)


@functools.cache
def mesh():
    topology = topologies.get_topology_desc(platform="cuda", target_config=TARGET, topology="1x1x1")
    return jax.sharding.Mesh(topology.devices, ("device",))


def executable(function, arrays, donate=()):
    """Compiles `function` for `arrays`, which are (shape, dtype) pairs."""
    sharding = jax.sharding.NamedSharding(mesh(), jax.P())
    arguments = [jax.ShapeDtypeStruct(shape, dtype, sharding=sharding) for shape, dtype in arrays]
    with (
        jax.sharding.use_abstract_mesh(mesh().abstract_mesh),
        kernels.configured(path=kernels.ExecutionPath.GPU),
    ):
        lowered = jax.jit(lambda *args: function(*args), donate_argnums=donate).lower(*arguments)
    # With no GPU to time them on, XLA would give every matmul to Triton, untuned. cuBLAS is the other choice it has.
    return lowered.compile({"xla_gpu_enable_triton_gemm": False})


def build(function, arrays, dump, donate=()):
    """`executable`, with the code of its kernels. `dump` is the folder that MOSAIC_GPU_DUMP_TO names."""
    compiled = executable(function, arrays, donate)
    built = [
        Kernel(*(path.with_suffix(suffix).read_text() for suffix in (".ptx", ".ptxas", ".sass_ctrl")))
        for path in sorted(dump.glob("*.ptx"))
    ]
    memory = compiled.memory_analysis()
    return Program(compiled.as_text(), memory.temp_size_in_bytes, memory.alias_size_in_bytes, built)


def checked(function, *arrays, donate=()):
    """`build`, with what must hold of every kernel."""
    with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ, MOSAIC_GPU_DUMP_TO=folder):
        program = build(function, arrays, Path(folder), donate)
    assert program.kernels
    for kernel in program.kernels:
        assert ".target sm_90" in kernel.ptx
        assert kernel.local_bytes == 0
        assert not re.search(r"\b(atom|red)\.", kernel.ptx), "atomics would make the sums vary between runs"
    return program
