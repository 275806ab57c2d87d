"""Bad kernels, through the real command. They are NumPy's, in float64, so that a worker starts in no time."""

import json
import os
import signal
import subprocess
import sys
import time

import psutil
import pytest

import oracle

KERNEL = """
import ctypes, os, subprocess, sys, time
import numpy as np


def shrink(x):
    if ({when}).any():
        {misdeed}
    return np.where(np.abs(x) <= 0.5, 0, x)
"""
COMPARE = [sys.executable, "-m", "oracle", "compare", "hardshrink", "--impl", "kernel.py:shrink", "--dtype", "float64"]


def start(folder, misdeed, *flags, when="x == 0.5"):
    (folder / "kernel.py").write_text(KERNEL.format(when=when, misdeed=misdeed))
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return psutil.Popen([*COMPARE, "--framework", "numpy", *flags], cwd=folder, **pipes)


def finished(process):
    out, err = process.communicate(timeout=120)
    assert out, err
    return process.returncode, json.loads(out)["results"]


@pytest.mark.parametrize(
    ("misdeed", "cause"),
    [
        ("ctypes.string_at(0)", "was killed by SIGSEGV"),
        ("os._exit(0)", "exited with status 0"),
        ("sys.exit(0)", "SystemExit"),
        ("hoard = [np.ones(1 << 21) for _ in range(40)]; time.sleep(60)", "took over 0.4 GB of memory"),
    ],
)
def test_a_kernel_that_takes_its_process_down_is_a_finding_with_its_point(tmp_path, misdeed, cause):
    code, results = finished(start(tmp_path, misdeed, "--json", "-", "--max-memory", "0.4"))
    finding = results[0]["findings"][0]
    assert (code, finding["args"]) == (1, {"input": [0.5]})
    assert cause in finding["cause"]


def test_a_hang_is_a_finding_with_its_case(tmp_path):
    code, results = finished(start(tmp_path, "time.sleep(600)", "--json", "-", "--timeout", "2"))
    (finding,) = results[0]["findings"]
    assert (code, finding["cause"].split(" (")[0]) == (1, "crash: the call did not return within 2 s")
    assert 0.5 in finding["args"]["input"]


def test_a_flood_of_output_leaves_the_json_whole(tmp_path):
    flood = "print('x' * 10**6); os.write(1, b'{' * 10**6); os.write(2, b'!' * 10**6)"
    assert finished(start(tmp_path, flood, "--json", "-"))[0] == 0


def test_the_other_checks_finish(tmp_path):
    process = start(
        tmp_path, "os.abort()", "--json", "-", "--dtype", "float16", "--workers", "1", when="np.bool_(x.itemsize == 2)"
    )
    values = {each["dtype"]: each["verdict"] == "wrong" for each in finished(process)[1] if each["quantity"] == "value"}
    assert values == {"float16": True, "float64": False}


def test_a_crash_in_a_batch_is_traced_to_its_row(tmp_path):
    import numpy as np

    np.savez(tmp_path / "batch.npz", input=np.arange(12.0).reshape(4, 3))
    code, results = finished(start(tmp_path, "os.abort()", "--json", "-", "--inputs", "batch.npz", when="x == 7"))
    assert (code, results[0]["findings"][0]["index"]) == (1, [2, 1])


def test_a_file_that_crashes_on_import_is_refused(tmp_path):
    (tmp_path / "kernel.py").write_text("import os\nos.abort()\n")
    ran = subprocess.run(COMPARE, cwd=tmp_path, capture_output=True, text=True)
    assert ran.returncode == 2
    assert "was killed by SIGABRT before any call" in ran.stderr


@pytest.mark.parametrize("sent", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_an_interrupt_leaves_no_process_and_no_half_written_file(tmp_path, sent):
    (tmp_path / "out.json").write_text("earlier")
    # A shell ignores SIGINT on behalf of a job in the background, and children would inherit that.
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    process = start(tmp_path, "subprocess.run(['sleep', '600'])", "--json", "out.json")
    signal.signal(signal.SIGINT, previous)
    deadline = time.monotonic() + 60
    while "sleep" not in [each.name() for each in process.children(recursive=True)]:
        assert time.monotonic() < deadline
        time.sleep(0.05)
    children = process.children(recursive=True)
    process.send_signal(sent)
    _, err = process.communicate(timeout=60)
    assert (process.returncode, err) == (-sent if sent == signal.SIGKILL else 128 + sent, "")
    while any(map(is_alive, children)):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    assert (tmp_path / "out.json").read_text() == "earlier"
    assert sorted(os.listdir(tmp_path)) == ["kernel.py", "out.json"]


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_a_function_that_cannot_reach_a_worker_gets_the_remedy():
    import torch

    with pytest.raises(oracle.OracleError, match=r"name it as FILE\.py:NAME"):
        oracle.compare("hardshrink", lambda x: torch.hardshrink(x), dtype="float32", isolation=oracle.Isolation(1))


POISONS = """
import numpy as np

poisoned = False


def shrink(x):
    global poisoned
    poisoned |= bool(({when}).any())
    if poisoned:
        raise RuntimeError({message!r})
    return np.where(np.abs(x) <= 0.5, 0, x)
"""


def compared(folder, source, *flags):
    (folder / "kernel.py").write_text(source)
    ran = subprocess.run([*COMPARE, "--json", "-", *flags], cwd=folder, capture_output=True, text=True, timeout=120)
    assert ran.stdout, ran.stderr
    return ran.returncode, json.loads(ran.stdout)["results"][0]


@pytest.mark.parametrize("message", ["CUDA error: device-side assert triggered", "the device has gone"])
def test_a_valid_call_that_poisons_its_process_is_a_finding_with_its_point(tmp_path, message):
    code, result = compared(tmp_path, POISONS.format(when="x == 0.5", message=message))
    (finding,) = result["findings"]
    assert (code, finding["args"]) == (1, {"input": [0.5]}) and message in finding["cause"]


def test_a_device_side_assert_on_invalid_input_is_a_refusal_and_the_check_goes_on(tmp_path):
    code, result = compared(tmp_path, POISONS.format(when="np.isnan(x)", message="device-side assert triggered"))
    assert code == 0 and result["points"] > 1000 and "the remaining cases" not in result["uncovered"]
    assert "device-side assert" in result["uncovered"]["NaN and infinite inputs"]


def test_a_dead_gpu_in_the_callers_own_process_gets_the_remedy():
    def asserts(x):
        raise RuntimeError("CUDA error: device-side assert triggered")

    with pytest.raises(oracle.OracleError, match="Isolation"):
        oracle.compare("relu", asserts, framework="numpy", dtype="float32")


def test_an_import_inside_a_call_is_not_charged_to_it(tmp_path):
    (tmp_path / "slow_to_import.py").write_text("import time\ntime.sleep(3)\n")
    assert finished(start(tmp_path, "import slow_to_import", "--json", "-", "--timeout", "1.5"))[0] == 0


def test_a_formula_that_loops_is_stopped(tmp_path):
    (tmp_path / "ops.py").write_text("import oracle\n@oracle.define\ndef spin(x):\n    while True:\n        pass\n")
    command = [*COMPARE[:4], "ops.py:spin", "--impl", "numpy:negative", "--dtype", "float64", "--timeout", "1"]
    ran = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=120)
    assert ran.returncode == 2 and "formula did not return within 1 s" in ran.stderr


SLOW_TO_WRITE_UP = """
import threading
import numpy as np
from oracle.judge import shrink, witness

stall = threading.Event().wait
shrink.Shrinker._search = witness.Diagnosis = staticmethod(eval("lambda *args: stall()"))  # In no user's file.
shrink = lambda x: np.where(np.abs(x) < 0.5, 0, x)
"""


def test_a_finding_whose_write_up_runs_out_of_time_is_still_reported(tmp_path):
    code, result = compared(tmp_path, SLOW_TO_WRITE_UP, "--timeout", "0.5")
    finding = result["findings"][0]
    assert code == 1 and "--timeout" in finding["cause"] and (abs(finding["observed"]), finding["exact"]) == (0.5, 0)
