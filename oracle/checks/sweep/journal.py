"""The finished shards of a long sweep, kept in a file so that it can go on after a kill."""

import contextlib
import hashlib
import json
import os
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from oracle import store
from oracle.adapters.user import Implementation
from oracle.checks.sweep.distribution import POINT, RUN, Distribution
from oracle.checks.sweep.plan import SweepPlan
from oracle.checks.sweep.shard import Miss, ShardResult
from oracle.checks.sweep.sources import UNKNOWN
from oracle.errors import OracleError
from oracle.files import write_atomically
from oracle.ops import OPS
from oracle.report.report import environment

_MAGIC = b"loss-oracle sweep 1"
#: Saves are this many times as far apart as one save takes, but never more than `_MOST_SECONDS`.
_SPACING, _MOST_SECONDS = 100, 2
#: Variables that choose what is imported, or which kernels a framework runs.
_VARIABLES = ("PYTHONPATH", "ATEN_", "CUDA_VISIBLE", "DNNL_", "FLAGS_", "JAX_", "MKL_", "ONEDNN_", "TORCH", "XLA_FLAGS")


class Journal:
    """The file has a line with the settings' digest, one with a checksum, and then JSON."""

    def __init__(self, sweep_plans: Sequence[SweepPlan], path: str | Path | None) -> None:
        """The journal of the `sweep_plans` at `path`. With no path it is in the cache, and may fail to be written."""
        self._settings, self._required = _digest(_settings(sweep_plans).encode()), path is not None
        root = store.directory()
        self._path = Path(path) if path is not None else root and root / "sweeps" / self._settings.decode()
        #: A digest of each imported file, by its path.
        self.sources: dict[str, str] = {}
        #: For each plan, a digest of the implementation's results on a few inputs.
        self.behaviours: dict[str, str] = {}
        #: Each finished shard as JSON, by the numbers of its plan and of itself.
        self._shards: dict[str, str] = {}
        self._due = 0.0

    def load(self) -> None:
        """Read the saved progress, if there is any. A damaged file is forgotten, and a foreign one is refused."""
        if self._path is None or not self._path.exists():
            return
        try:
            content = self._path.read_bytes()
        except OSError as error:
            return self._refuse(f"cannot read {self._path}: {error.strerror}; choose another path")
        heading, _, rest = content.partition(b"\n")
        checksum, _, body = rest.partition(b"\n")
        if content and not heading.startswith(_MAGIC):
            return self._refuse(f"{self._path} is not a sweep's resume file, and is left alone; choose another path")
        if checksum != _digest(heading + body):
            return self.forget("is damaged") if content else None
        if heading != self._heading:
            return self._refuse(
                f"{self._path} is of a sweep with other settings or versions; remove it or choose another path"
            )
        stored = json.loads(body)
        self.sources, self.behaviours, self._shards = stored["sources"], stored["behaviours"], stored["shards"]

    def _refuse(self, message: str) -> None:
        if self._required:
            raise OracleError(message)

    @property
    def _heading(self) -> bytes:
        return b"%s %s" % (_MAGIC, self._settings)

    def forget(self, reason: str) -> None:
        """Drop the saved progress, and tell the user the `reason`."""
        print(f"starting over: the saved progress {reason}", file=sys.stderr)
        self.sources, self.behaviours, self._shards = {}, {}, {}

    def finished(self, sweep_plan: int) -> dict[int, ShardResult]:
        """The results of the finished shards of the plan with the number `sweep_plan`, by shard."""
        keys = {key: tuple(map(int, key.split())) for key in self._shards}
        return {shard: _decoded(json.loads(self._shards[key])) for key, (at, shard) in keys.items() if at == sweep_plan}

    def watch(self, sources: Mapping[str, str]) -> None:
        """Note the digests of a worker's `sources`. Workers load them at different times, and must all agree."""
        for path, digest in sources.items():
            if (known := self.sources.setdefault(path, digest)) != digest:
                if UNKNOWN not in (known, digest):
                    raise OracleError(f"{path} changed during the sweep, or differs between workers; run it again")
                self.sources[path] = UNKNOWN

    def add(self, sweep_plan: int, shard: int, shard_result: ShardResult, behaviour: str) -> None:
        """Note the result of one `shard` of a plan, with the implementation's `behaviour`, and save if that is due."""
        self.behaviours.setdefault(str(sweep_plan), behaviour)
        self._shards[f"{sweep_plan} {shard}"] = json.dumps(_encoded(shard_result))
        if time.monotonic() >= self._due:
            self.save()

    def save(self) -> None:
        """Write the progress to the file."""
        if not self._shards:
            return
        started = time.monotonic()
        body = json.dumps({"sources": self.sources, "behaviours": self.behaviours, "shards": self._shards}).encode()
        try:
            if self._path:
                write_atomically(self._path, b"\n".join([self._heading, _digest(self._heading + body), body]))
        except OracleError as error:
            self._refuse(str(error))
        self._due = started + min(_SPACING * (time.monotonic() - started), _MOST_SECONDS)

    def remove(self) -> None:
        """Delete the file, once the sweep has ended."""
        with contextlib.suppress(OSError):
            if self._path:
                self._path.unlink()


def _digest(content: bytes) -> bytes:
    return hashlib.sha256(content).hexdigest()[:32].encode()


def _settings(sweep_plans: Sequence[SweepPlan]) -> str:
    described = []
    for sweep_plan in sweep_plans:
        job = sweep_plan.job
        named = job.backend.function if isinstance(job.backend, Implementation) else job.backend
        if not isinstance(named, str) or not (isinstance(job.op, str) or job.op in OPS.values()):
            raise OracleError("resuming must be able to tell that nothing was edited; name your code as FILE.py:NAME")
        op = job.op if isinstance(job.op, str) else job.op_name
        described.append(
            ({**vars(job), "op": op}, sweep_plan.swept, sweep_plan.asked, [each[0] for each in sweep_plan.shards()])
        )
    variables = sorted(item for item in os.environ.items() if item[0].startswith(_VARIABLES))
    return repr((described, environment(), os.getcwd(), variables))


def _encoded(shard_result: ShardResult) -> Any:
    distributions = {
        key: [array.tolist() for array in vars(distribution).values()]
        for key, distribution in shard_result.distributions.items()
    }
    return distributions, [
        ([(x.start, x.stop) for x in miss.block], miss.crashed, miss.finite) for miss in shard_result.misses
    ]


def _decoded(stored: Any) -> ShardResult:
    distributions = {
        key: Distribution(
            np.array(histogram), np.array([*map(tuple, worst)], POINT), np.array([*map(tuple, runs)], RUN)
        )
        for key, (histogram, worst, runs) in stored[0].items()
    }
    return ShardResult(
        distributions, tuple(Miss(tuple(range(*x) for x in block), *flags) for block, *flags in stored[1])
    )
