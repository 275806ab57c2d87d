import json
import os
import signal
import subprocess
import sys
import time

import pytest

import oracle
from oracle.checks.sweep import plan, sources
from oracle.run import dispatch

KERNEL = """
import numpy as np
from {helper} import FAULT

def hardshrink(input):
    wide = input.astype(np.float32)
    return (np.where(np.abs(wide) <= 0.5, 0, wide) + 400 * (input == FAULT)).astype(input.dtype)
"""


class Killed(BaseException):
    pass


class Sweeps:
    """Sweeps of five small shards in this process, which can be cut short."""

    def __init__(self, folder, monkeypatch):
        self.helper, self.kernel, self.file = folder / f"{folder.name}.py", folder / "kernel.py", folder / "progress"
        self.helper.write_text("FAULT = 1.25")
        self.kernel.write_text(KERNEL.format(helper=folder.name))
        self.swept, self._left = 0, -1
        monkeypatch.setattr(plan, "SHARD", 1)
        monkeypatch.setattr(dispatch, "Pool", self._pool)
        # Reading every file of the frameworks that other tests have imported would take most of the time.
        digest = sources.Sources._digest
        monkeypatch.setattr(sources.Sources, "_digest", lambda x, path: digest(x, path) if str(folder) in path else "-")

    def _pool(self, function, tasks, *_):
        for index, task in enumerate(tasks):
            if task.blocks and self.swept == self._left:
                raise Killed
            self.swept += bool(task.blocks)
            yield index, function(task)

    def run(self, killed_after=-1, **settings):
        self.swept, self._left = 0, killed_after
        settings = {"dtype": "float8_e5m2", "framework": "numpy", "resume": self.file, **settings}
        return oracle.sweep("hardshrink", f"{self.kernel}:hardshrink", **settings)


@pytest.fixture
def killed(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    sweeps = Sweeps(tmp_path, monkeypatch)
    with pytest.raises(Killed):
        sweeps.run(killed_after=3)
    return sweeps


def test_a_resumed_sweep_does_only_the_rest_and_gives_the_same_result(killed):
    resumed = killed.run().to_json()
    assert (killed.swept, killed.file.exists()) == (2, False)
    assert (killed.run().to_json(), killed.swept) == (resumed, 5)


def test_an_edit_to_the_implementation_starts_over(killed, capsys):
    killed.kernel.write_text(killed.kernel.read_text().replace("input == FAULT", "input == 3"))
    assert [each.low for each in killed.run().profile().ranges["wrong"]] == [3]
    assert "kernel.py changed" in capsys.readouterr().err


def test_an_edit_to_a_file_that_it_imports_starts_over(killed):
    killed.helper.write_text("FAULT = 1.50")
    killed.run()
    assert killed.swept == 5


def test_other_results_from_the_same_files_start_over(killed, capsys):
    for name in [name for name in sys.modules if name.startswith("_oracle_user_")]:
        vars(sys.modules[name]).update({"FAULT": 3} if "FAULT" in vars(sys.modules[name]) else {})
    assert [each.low for each in killed.run().profile().ranges["wrong"]] == [3]
    assert "gave other results" in capsys.readouterr().err


@pytest.mark.parametrize("damage", [lambda text: text[:-40], lambda text: text.replace(b"[[1, 0,", b"[[2, 0,")])
def test_a_damaged_file_starts_over(killed, damage):
    content = killed.file.read_bytes()
    assert damage(content) != content
    killed.file.write_bytes(damage(content))
    assert (killed.run().exit_code, killed.swept) == (1, 5)


@pytest.mark.parametrize("other", [{"set": {"lambd": 1}}, {"range": (-float("inf"), 9)}, {"dtype": "float8_e4m3fn"}])
def test_the_file_of_other_settings_is_refused_and_kept(killed, other):
    content = killed.file.read_bytes()
    with pytest.raises(oracle.OracleError, match="other settings"):
        killed.run(**other)
    assert killed.file.read_bytes() == content


def test_someone_else_s_file_is_left_alone(killed):
    killed.file.write_text("notes")
    with pytest.raises(oracle.OracleError, match="left alone"):
        killed.run()
    assert killed.file.read_text() == "notes"


def test_an_unwritable_cache_stops_nothing(killed, monkeypatch):
    monkeypatch.setenv("LOSS_ORACLE_CACHE", str(killed.kernel))
    assert killed.run(resume=True).result().points == 256


def test_the_command_goes_on_after_a_kill(tmp_path):
    (tmp_path / "fault.py").write_text("FAULT = 1.2345678")
    # It stalls in the second shard for as long as the file is there.
    stall = "    while input.max() > 5 and input.size > 4096 and os.path.exists('stall'): time.sleep(1)\n    return"
    (tmp_path / "kernel.py").write_text("import os, time" + KERNEL.format(helper="fault").replace("    return", stall))
    (tmp_path / "stall").touch()
    words = "-m oracle sweep hardshrink --impl kernel.py:hardshrink --dtype float32 --range 1,6 --workers 1 --json -"
    command = [sys.executable, *words.split(), "--framework", "numpy"]
    where = {"cwd": tmp_path, "env": {**os.environ, "LOSS_ORACLE_CACHE": str(tmp_path / "cache")}}
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, **where) as first:
        while first.poll() is None and not any((tmp_path / "cache").glob("sweeps/[!.]*")):
            time.sleep(0.05)
        first.send_signal(signal.SIGKILL)
    (tmp_path / "stall").unlink()
    second = subprocess.run(command, capture_output=True, text=True, **where)
    assert (second.returncode, second.stderr) == (1, "resuming: 1 of 2 shards are done\n")
    value = json.loads(second.stdout)["results"][0]
    assert (value["points"], value["counts"]["wrong"]) == (2**24 + 2**22 + 1, 1)
    assert value["findings"][0]["args"]["input"] == [pytest.approx(1.2345678, abs=6e-8)]
