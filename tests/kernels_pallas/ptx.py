"""Executes the PTX of a kernel in NumPy, with all threads of the grid in lockstep.

The interpreter runs a kernel before it has layouts, vector accesses or addresses. This runs it after, and
refuses an access that is misaligned or out of bounds. Lockstep makes barriers needless, so it finds no races.
The hardware's approximate instructions are taken as correctly rounded.
"""

import functools
import operator
import re

import ml_dtypes
import numpy as np

THREADS = 128
# Buffer k starts at (k + 1) · 2^40. Shared memory starts at 0.
BUFFER_BITS = 40

TYPES = {"f32": np.float32, "f16": np.float16, "bf16": ml_dtypes.bfloat16, "pred": np.uint8}
TYPES |= {f"{kind}{bits}": f"{'i' if kind == 's' else 'u'}{bits // 8}" for kind in "bsu" for bits in (16, 32, 64)}

ARITHMETIC = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "abs", "xor")},
    **{"and": operator.and_, "or": operator.or_, "shl": operator.lshift, "shr": operator.rshift},
    **{"min": np.minimum, "max": np.maximum, "div": np.divide, "ex2": np.exp2, "lg2": np.log2},
    "mad": lambda a, b, c: a * b + c,
    "fma": lambda a, b, c: a * b + c,
    "rcp": lambda a: 1 / a,
    "rsqrt": lambda a: 1 / np.sqrt(a),
    "bfe": lambda a, start, width: (a >> start) & ((1 << width) - 1),
}
SYNCHRONIZATION = ("bar", "barrier", "fence", "mbarrier")


def flushed(values):
    return np.where(np.abs(values) < np.finfo(np.float32).smallest_normal, 0 * values, values)


class Machine:
    def __init__(self, parameters, buffers, blocks, cluster, shared_bytes):
        """`parameters` gives the index in `buffers`, which are arrays of bytes, of each kernel parameter."""
        self.parameters, self.buffers, self.shared_bytes = parameters, buffers, shared_bytes
        self.thread = np.arange(blocks * THREADS, dtype=np.uint64)
        self.block = self.thread // THREADS
        self.shared = np.full(blocks * shared_bytes, 0xFF, np.uint8)
        self.registers = {"%tid.x": self.thread % THREADS, "%ctaid.x": self.block}
        self.registers |= {"%cluster_ctaid.x": self.block % cluster}

    def read(self, operand, kind):
        if operand.startswith("%"):
            bits = self.registers[operand][self.active]
        else:
            number = 0 if "shmem" in operand else int(re.sub("^0f", "0x", operand), 0)
            bits = np.full(len(self.active), number % 2**64, np.uint64)
        dtype = np.dtype(TYPES[kind])
        return (bits & 1 if kind == "pred" else bits).astype(f"u{dtype.itemsize}").view(dtype)

    def write(self, register, values, kind):
        values = values.astype(TYPES[kind])
        if register not in self.registers:
            self.registers[register] = np.zeros_like(self.thread)
        self.registers[register][self.active] = values.view(f"u{values.itemsize}")

    def locate(self, operand, size, alignment):
        """The memory that the threads address, and the index of each thread's bytes in it."""
        base, _, offset = operand.strip("[]").partition("+")
        address = self.read(base, "u64").astype(np.int64) + int(offset or 0)
        assert not (address % alignment).any(), f"misaligned access at {operand}"
        (buffer,) = set(address >> BUFFER_BITS)
        memory, limit = self.shared, self.shared_bytes
        if buffer:
            memory = self.buffers[buffer - 1]
            address, limit = address - (buffer << BUFFER_BITS), memory.size
        assert address.max() + size <= limit, f"access out of bounds at {operand}"
        if not buffer:
            address += self.block[self.active].astype(np.int64) * self.shared_bytes
        return memory, address[:, None] + np.arange(size)

    def transfer(self, name, kind, registers, operand):
        size = len(registers) * np.dtype(TYPES[kind]).itemsize
        memory, index = self.locate(operand, size, size)
        if name == "st":
            memory[index] = np.stack([self.read(register, kind) for register in registers], 1).view(np.uint8)
        else:
            for register, values in zip(registers, memory[index].view(TYPES[kind]).T, strict=True):
                self.write(register, values, kind)

    def halves(self, operand, kind):
        return self.read(operand, "b32").view(TYPES[kind]).reshape(-1, 2)

    def write_packed(self, register, parts, kind):
        self.write(register, np.ascontiguousarray(parts).view(TYPES[kind])[:, 0], kind)

    def move(self, kind, target, source):
        half = {"b32": "b16", "b64": "b32"}.get(kind)
        if isinstance(target, list):
            parts = self.read(source, kind).view(TYPES[half]).reshape(-1, 2).T
            for register, values in zip(target, parts, strict=True):
                self.write(register, values, half)
        elif isinstance(source, list):
            self.write_packed(target, np.stack([self.read(register, half) for register in source], 1), kind)
        else:
            self.write(target, self.read(source, kind), kind)

    def compute(self, name, flags, kind, target, sources):
        if kind.endswith("x2"):
            self.write_packed(target, ARITHMETIC[name](*(self.halves(s, kind[:-2]) for s in sources)), "b32")
            return
        floating = "f" in kind
        wide = np.float64 if floating else np.int64 if kind[0] == "s" else np.uint64
        flush = flushed if "ftz" in flags else np.asarray
        inputs = [self.read(source, kind).astype(wide) for source in sources]
        if "wide" in flags:
            kind = f"{kind[0]}{2 * int(kind[1:])}"
            inputs[2:] = [self.read(source, kind).astype(wide) for source in sources[2:]]
        exact = flush(ARITHMETIC[name](*map(flush, inputs)))
        if "hi" in flags:
            exact = exact >> int(kind[1:])
        if "rm" in flags:
            nearest = exact.astype(np.float32)
            exact = np.where(nearest > exact, np.nextafter(nearest, -np.inf), nearest)
        self.write(target, exact, kind)

    def execute(self, name, flags, operands):
        kind = flags[-1]
        target, *sources = operands
        if name == "ld" and flags[0].startswith("param"):
            buffer = self.parameters[int(re.search(r"(\d+)\]", sources[0])[1])]
            self.write(target, self.read(str((buffer + 1) << BUFFER_BITS), kind), kind)
        elif name in ("ld", "st"):
            registers, address = operands if name == "ld" else operands[::-1]
            self.transfer(name, kind, registers if isinstance(registers, list) else [registers], address)
        elif name == "cp":
            (size,) = set(self.read(sources[1], "s32"))
            assert size % 16 == 0
            (shared, to), (memory, origin) = self.locate(target, size, 16), self.locate(sources[0], size, 16)
            shared[to] = memory[origin]
        elif name in ("mov", "cvta"):
            self.move(kind, target, *sources)
        elif name == "cvt" and flags[-2].endswith("x2"):
            pairs = np.stack([self.read(source, kind) for source in sources[::-1]], 1)
            self.write_packed(target, pairs.astype(TYPES[flags[-2][:-2]]), "b32")
        elif name == "cvt":
            values = self.read(sources[0], kind)
            self.write(target, np.nan_to_num(np.clip(values, 0, 1)) if "sat" in flags else values, flags[-2])
        elif name == "setp":
            left, right = (self.read(source, kind) for source in sources)
            result = getattr(operator, flags[0][:2])(left, right)
            self.write(target, np.where((left != left) | (right != right), flags[0][2:] == "u", result), "pred")
        elif name == "selp":
            choices = (self.read(source, kind) for source in sources[:2])
            self.write(target, np.where(self.read(sources[2], "pred"), *choices), kind)
        elif name == "elect":
            self.write(target.split("|")[1], self.active % 32 == 0, "pred")
        elif name == "shfl":
            lane = self.read(sources[1], "s32")
            partner = {"bfly": self.active ^ lane, "idx": self.active // 32 * 32 + lane}[flags[1]]
            self.write(target, self.registers[sources[0]][partner], kind)
        else:
            self.compute(name, flags, kind, target, sources)

    def run(self, ptx):
        program, labels = parse(ptx)
        position = np.zeros(len(self.thread), int)
        # The threads that are furthest behind go first, so that they meet again after a branch.
        while (at := position.min()) < len(program):
            guard, name, flags, operands = program[at]
            self.active = np.flatnonzero(position == at)
            position[self.active] += 1
            if guard:
                self.active = self.active[self.read(guard.lstrip("!"), "pred") != guard.startswith("!")]
            if name in ("bra", "ret"):
                position[self.active] = labels[operands[0]] if name == "bra" else len(program)
            elif name not in SYNCHRONIZATION and len(self.active):
                with np.errstate(all="ignore"):
                    self.execute(name, flags, operands)


@functools.cache
def parse(ptx):
    body = re.search(r"^\{$(.*?)^\}$", ptx, re.DOTALL | re.MULTILINE)[1]
    # Scopes of their own hold the loops that wait on a barrier, and the arrivals on another block's.
    body = re.sub(r"//.*|\{\s*\.reg[^}]*mbarrier[^}]*\}", "", body)
    program, labels = [], {}
    for line in map(str.strip, body.splitlines()):
        if line.endswith(":"):
            labels[line[:-1]] = len(program)
        elif line and not line.startswith("."):
            guard, opcode, rest = re.fullmatch(r"(?:@(\S+)\s+)?([\w.:]+)\s*(.*);", line).groups()
            name, *flags = opcode.split(".")
            operands = re.findall(r"\{.*?\}|[^,\s]+", rest)
            operands = [re.findall(r"[^{},\s]+", o) if o.startswith("{") else o for o in operands]
            program.append((guard, name, flags, operands))
    return program, labels
