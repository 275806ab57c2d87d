"""Compiles for an H100 that is not attached, and reads the result. `.ci/kernels` provides what this needs."""

import functools
import math
import re
from typing import NamedTuple

import jax
from jax.experimental import topologies

from oracle import kernels_pallas as kernels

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


@functools.cache
def mesh():
    topology = topologies.get_topology_desc(platform="cuda", target_config=TARGET, topology="1x1x1")
    return jax.sharding.Mesh(topology.devices, ("device",))


def build(function, arrays, dump, donate=()):
    """`arrays` are (shape, dtype) pairs, and `dump` is the folder that MOSAIC_GPU_DUMP_TO names."""
    sharding = jax.sharding.NamedSharding(mesh(), jax.P())
    arguments = [jax.ShapeDtypeStruct(shape, dtype, sharding=sharding) for shape, dtype in arrays]
    with (
        jax.sharding.use_abstract_mesh(mesh().abstract_mesh),
        kernels.configured(path=kernels.ExecutionPath.GPU),
    ):
        compiled = jax.jit(lambda *args: function(*args), donate_argnums=donate).lower(*arguments).compile()
    built = [Kernel(path.read_text(), path.with_suffix(".ptxas").read_text()) for path in sorted(dump.glob("*.ptx"))]
    memory = compiled.memory_analysis()
    return Program(compiled.as_text(), memory.temp_size_in_bytes, memory.alias_size_in_bytes, built)
