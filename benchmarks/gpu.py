"""Checks and times the GPU kernels in one run of under 8 minutes, with no network, and prints a table.

Exit 0: the kernels passed every check and met every target. Exit 1: they failed one. Exit 2: none failed,
but something could not be checked or timed. Findings in torch or JAX are shown, and do not fail the run.
"""

import argparse
import concurrent.futures
import json
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import gpu_table
from gpu_work import Timing, works

ROOT = Path(__file__).resolve().parent.parent
OPS = ("cross_entropy", "bce_with_logits", "bce", "hardshrink")
TEST_FILES = ("test_on_gpu.py", "test_cross_entropy.py", "test_pointwise.py", "test_transforms.py")
# Seconds for each stage. With the probe's, they add up to less than 8 minutes.
DEADLINES = {"checks": 190, "jax": 130, "torch": 120}
PROBE_DEADLINE = 25

PROBE = """
import jax
from oracle.kernels_pallas import execution_path
print(f"{execution_path('kernel')}: {jax.devices()[0].device_kind}, jax {jax.__version__}")
"""


class Runner:
    def __init__(self, logs: Path, rehearsal: bool) -> None:
        self.logs, self.rehearsal = logs, rehearsal
        self._environment = {
            **os.environ,
            "PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")])),
            # Several processes share the GPU, and each would otherwise claim three quarters of it.
            "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
            **({"JAX_PLATFORMS": "cpu"} if rehearsal else {}),
        }

    def run(self, name: str, arguments: list[str], deadline: int) -> int | None:
        """Runs Python, with its output in NAME.out and NAME.err. Its exit status, or None if it ran late."""
        with (self.logs / f"{name}.out").open("w") as out, (self.logs / f"{name}.err").open("w") as err:
            process = subprocess.Popen(
                [sys.executable, *arguments],
                cwd=ROOT,
                env=self._environment,
                stdout=out,
                stderr=err,
                process_group=0,
            )
            try:
                # The interpreter is slow, and a rehearsal may have few cores.
                return process.wait(deadline * (10 if self.rehearsal else 1))
            except subprocess.TimeoutExpired:
                return None
            finally:
                if process.poll() is None:
                    # The whole group, or its compile workers would disturb the next stage's timings.
                    os.killpg(process.pid, signal.SIGKILL)
                    process.wait()

    def lines(self, name: str) -> list[str]:
        return (self.logs / f"{name}.out").read_text().splitlines()


def run_tests(runner: Runner, file: str) -> tuple[str, str, str]:
    folder = "tests/kernels_pallas"
    status = runner.run(file, ["-m", "pytest", "-q", "--confcutdir", folder, f"{folder}/{file}"], DEADLINES["checks"])
    summary = "ran past its deadline" if status is None else "".join(runner.lines(file)[-1:])
    return file, {0: "yes", None: "unknown"}.get(status, "NO"), summary


def run_compare(runner: Runner, op: str) -> tuple[str, str, str]:
    name, path = f"compare {op}", runner.logs / f"{op}.json"
    path.unlink(missing_ok=True)
    device = ["--device", "cpu", "--dtype", "bfloat16"] if runner.rehearsal else ["--device", "cuda"]
    command = ["-m", "oracle", "compare", op, "--backend", "torch,jax,pallas", *device, "--json", str(path)]
    status = runner.run(op, command, DEADLINES["checks"])
    if status not in (0, 1) or not path.exists():
        return (
            name,
            "unknown",
            "ran past its deadline" if status is None else f"could not check; see {op}.err",
        )
    results = json.loads(path.read_text())["results"]
    faults = {(r["backend"], r["verdict"]) for r in results if r["verdict"] in ("imprecise", "wrong")}
    covered = any(r["backend"] == "pallas" and r["verdict"] != "uncovered" for r in results)
    met = "NO" if any(backend == "pallas" for backend, _ in faults) else "yes" if covered else "unknown"
    return name, met, ", ".join(f"{backend} {verdict}" for backend, verdict in sorted(faults))


def run_checks(runner: Runner) -> list[tuple[str, str, str]]:
    """They spend their time compiling on the CPU, so they run side by side."""
    files = [file for file in TEST_FILES if not (runner.rehearsal and file == "test_on_gpu.py")]
    with concurrent.futures.ThreadPoolExecutor(1 if runner.rehearsal else len(TEST_FILES) + len(OPS)) as pool:
        jobs = [pool.submit(run_tests, runner, file) for file in files]
        jobs += [pool.submit(run_compare, runner, op) for op in OPS]
    return [job.result() for job in jobs]


def run_timings(runner: Runner, framework: str) -> list[Timing]:
    flags = ["--rehearse"] if runner.rehearsal else []
    runner.run(framework, [f"benchmarks/gpu_{framework}.py", *flags], DEADLINES[framework])
    return [Timing(**json.loads(line)) for line in runner.lines(framework) if line.startswith('{"work"')]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rehearse", action="store_true", help="try the logic on the CPU, at tiny sizes")
    parser.add_argument("--stages", nargs="+", choices=DEADLINES, default=list(DEADLINES), help="run only these")
    parser.add_argument("--logs", type=Path, help="the folder for logs and JSON; by default a temporary one")
    options = parser.parse_args()
    logs = (options.logs or Path(tempfile.mkdtemp(prefix="gpu-benchmark-"))).resolve()
    logs.mkdir(parents=True, exist_ok=True)
    runner = Runner(logs, options.rehearse)

    runner.run("probe", ["-c", PROBE], PROBE_DEADLINE)
    device = "".join(runner.lines("probe")[-1:])
    if not (options.rehearse or device.startswith("gpu:")):
        found = device or f"see {logs / 'probe.err'}"
        print(f"JAX sees no Hopper or Blackwell GPU ({found}); use --rehearse on a CPU", file=sys.stderr)
        return 2
    print(f"{device}. Logs: {logs}", flush=True)
    if options.rehearse:
        print("A rehearsal on the CPU: these times say nothing about a GPU, and no target counts.")

    verdicts = []
    if "checks" in options.stages:
        checks = run_checks(runner)
        print(f"\n{gpu_table.markdown(('check', 'kernels pass', 'note'), checks)}", flush=True)
        verdicts += [met for _, met, _ in checks]
    if frameworks := [stage for stage in ("jax", "torch") if stage in options.stages]:
        timings = [timing for framework in frameworks for timing in run_timings(runner, framework)]
        rows = list(gpu_table.rows(timings, works(options.rehearse)))
        print(f"\n{gpu_table.markdown(gpu_table.HEADINGS, rows)}")
        if bandwidth := gpu_table.copy_bandwidth(timings, works(options.rehearse)):
            print(f"\nCopy bandwidth: {bandwidth / 1e9:.1f} GB/s")
        verdicts += [] if options.rehearse else [row.met for row in rows]
    return 1 if "NO" in verdicts else 2 if "unknown" in verdicts else 0


if __name__ == "__main__":
    sys.exit(main())
