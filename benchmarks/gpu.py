"""Checks and times the GPU kernels in one run of under 8 minutes, with no network, and prints tables.

Exit 0: the kernels passed every check and met every target. Exit 1: they failed one. Exit 2: none failed,
but something could not be checked or timed. Findings in torch, JAX or Liger are shown, and do not fail the run.
"""

import argparse
import concurrent.futures
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import gpu_table
from gpu_work import LINEAR, Timing, works

ROOT = Path(__file__).resolve().parent.parent
OPS = ("cross_entropy", "bce_with_logits", "bce", "hardshrink", LINEAR)
LIGER_OPS = ("cross_entropy", LINEAR, "kl_div", "softmax")
TEST_FILES = ("test_on_gpu.py", "test_cross_entropy.py", "test_linear.py", "test_pointwise.py", "test_transforms.py")
# Seconds for each stage. With the probe's, they add up to less than 8 minutes.
DEADLINES = {"checks": 165, "sweep": 30, "jax": 130, "torch": 125}
#: The seconds that a sweep of all of float32 should take, as a whole process.
SWEEP_TARGET = 10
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


class Check(NamedTuple):
    name: str
    #: "yes", "NO" or "unknown"; or empty for a peer that was checked, since its findings fail nothing.
    met: str
    note: str


def run_tests(runner: Runner, file: str) -> Check:
    folder = "tests/kernels_pallas"
    status = runner.run(file, ["-m", "pytest", "-q", "--confcutdir", folder, f"{folder}/{file}"], DEADLINES["checks"])
    summary = "ran past its deadline" if status is None else "".join(runner.lines(file)[-1:])
    return Check(file, {0: "yes", None: "unknown"}.get(status, "NO"), summary)


def run_compare(runner: Runner, op: str, liger: bool) -> Check:
    """The oracle on torch, JAX and our kernel, or on Liger's."""
    name, log = (f"compare {op}, Liger", f"liger-{op}") if liger else (f"compare {op}", op)
    path = runner.logs / f"{log}.json"
    path.unlink(missing_ok=True)
    flags = ["--device", "cpu" if runner.rehearsal else "cuda", "--json", str(path)]
    flags += ["--impl", f"benchmarks/gpu_liger.py:{op}"] if liger else ["--backend", "torch,jax,pallas"]
    if liger or op == LINEAR:
        # Liger has no second derivatives, and those of our linear cross-entropy come from no kernel.
        flags += ["--order", "1"]
    if liger or op == LINEAR or runner.rehearsal:
        # Each further dtype compiles every shape again, which would not end before the deadline.
        flags += ["--dtype", "bfloat16"]
    status = runner.run(log, ["-m", "oracle", "compare", op, *flags], DEADLINES["checks"])
    if status not in (0, 1) or not path.exists():
        return Check(name, "unknown", "ran past its deadline" if status is None else f"could not check; see {log}.err")
    verdicts = {(result["backend"], result["verdict"]) for result in json.loads(path.read_text())["results"]}
    return judged(name, op, verdicts, liger)


def judged(name: str, op: str, verdicts: set[tuple[str, str]], liger: bool) -> Check:
    """The row for one comparison, from its pairs of backend and verdict."""
    if liger:
        found = sorted({verdict for _, verdict in verdicts} - {"uncovered"})
        return Check(name, "" if found else "unknown", ", ".join(found))
    faults = ("imprecise", "lossy", "wrong")
    note = ", ".join(f"{backend} {verdict}" for backend, verdict in sorted(verdicts) if verdict in faults)
    ours = {verdict for backend, verdict in verdicts if backend == "pallas"} - {"uncovered"}
    # The linear cross-entropy rounds its logits and their gradient, so it does not promise the others' accuracy.
    failed = ours.intersection(("lossy", "wrong") if op == LINEAR else faults)
    return Check(name, "NO" if failed else "yes" if ours else "unknown", note)


def run_checks(runner: Runner) -> list[Check]:
    """They spend their time compiling on the CPU, so they run side by side."""
    files = [file for file in TEST_FILES if not (runner.rehearsal and file == "test_on_gpu.py")]
    # Liger's kernels need a GPU.
    comparisons = [(op, False) for op in OPS] + [(op, True) for op in LIGER_OPS if not runner.rehearsal]
    with concurrent.futures.ThreadPoolExecutor(1 if runner.rehearsal else len(files) + len(comparisons)) as pool:
        jobs = [pool.submit(run_tests, runner, file) for file in files]
        jobs += [pool.submit(run_compare, runner, op, liger) for op, liger in comparisons]
    return [job.result() for job in jobs]


def run_sweep(runner: Runner) -> Check:
    """Every float32 input of torch's gelu."""
    flags = ["--range", "1,1.125"] if runner.rehearsal else ["--device", "cuda"]
    command = ["-m", "oracle", "sweep", "gelu", "--backend", "torch", "--dtype", "float32", "--no-resume", *flags]
    started = time.perf_counter()
    status = runner.run("sweep", command, DEADLINES["sweep"])
    seconds, name = time.perf_counter() - started, f"sweep gelu in float32, within {SWEEP_TARGET} s"
    if status not in (0, 1, None):
        return Check(name, "unknown", "could not check; see sweep.err")
    is_met = status is not None and (runner.rehearsal or seconds <= SWEEP_TARGET)
    return Check(name, "yes" if is_met else "NO", f"{seconds:.1f} s" if status is not None else "ran past its deadline")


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
    if "sweep" in options.stages:
        sweep = run_sweep(runner)
        print(f"\n{gpu_table.markdown(('check', 'met', 'note'), [sweep])}", flush=True)
        verdicts.append(sweep.met)
    if frameworks := [stage for stage in ("jax", "torch") if stage in options.stages]:
        timings = [timing for framework in frameworks for timing in run_timings(runner, framework)]
        every = works(options.rehearse)
        rows = list(gpu_table.target_rows(timings, every))
        print(f"\n{gpu_table.markdown(gpu_table.TIME_HEADINGS, list(gpu_table.time_rows(timings, every)))}")
        print(f"\n{gpu_table.markdown(gpu_table.TARGET_HEADINGS, rows)}")
        if bandwidth := gpu_table.copy_bandwidth(timings, every):
            print(f"\nCopy bandwidth: {bandwidth / 1e9:.1f} GB/s")
        verdicts += [] if options.rehearse else [row.met for row in rows]
    return 1 if "NO" in verdicts else 2 if "unknown" in verdicts else 0


if __name__ == "__main__":
    sys.exit(main())
