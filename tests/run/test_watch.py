"""`compare --watch`, as a user runs it."""

import json
import signal
import subprocess
import sys
from pathlib import Path

import psutil

KERNEL = """
import os
import numpy as np
import helper


def relu(input):
    with open("workers", "a") as file:
        print(os.getpid(), file=file)
    return np.maximum(input, helper.FLOOR)
"""


def test_each_save_is_checked_in_the_same_worker_until_an_interrupt(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("k.py").write_text(KERNEL)
    flags = ["--impl", "k.py:relu", "--dtype", "float32", "--json", "out.json", "--watch"]
    command = ["timeout", "--foreground", "100", sys.executable, "-m", "oracle", "compare", "relu", *flags]

    def after(helper=None):
        """What the next check prints as errors, and whether its report has passed."""
        if helper is not None:
            Path("saving").write_text(helper)
            Path("saving").rename("helper.py")
        errors = ""
        while "Watching for changes" not in (line := watching.stderr.readline()):
            assert line, f"it has stopped watching: {errors}"
            errors += line
        return errors.strip(), Path("out.json").exists() and json.loads(Path("out.json").read_text())["passed"]

    # A shell ignores SIGINT on behalf of a job in the background, and children would inherit that.
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as watching:
        signal.signal(signal.SIGINT, previous)
        try:
            assert "No module named 'helper'" in after()[0]
            assert after("FLOOR = 0") == ("", True)
            errors, passed = after("FLOOR = ")
            assert "SyntaxError" in errors and not passed
            assert after("FLOOR = 1") == ("", False)
            assert after("FLOOR = 0") == ("", True)
        finally:
            watching.send_signal(signal.SIGINT)
    (worker,) = set(Path("workers").read_text().split())
    assert watching.returncode == 130 and not psutil.pid_exists(int(worker))
