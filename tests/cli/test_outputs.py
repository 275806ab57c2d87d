"""A command destroys none of the user's files, and leaves no stale pass."""

import json
import os
import stat
import threading
from pathlib import Path
from xml.etree import ElementTree

import pytest

import oracle
from oracle.checks.gate.baseline import SHIPPED
from oracle.files import write_atomically

KERNELS = """
import numpy as np


def good(x):
    return np.maximum(x, 0)


def bad(x):
    return np.maximum(x, 1)
"""
CONFIG = '[[tool.oracle.check]]\nop = "relu"\nimpl = "k.py:good"\ndtype = "float64"\n'


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    files = {"k.py": KERNELS, "helper.py": "x = 1", "pyproject.toml": CONFIG, "checks": CONFIG, "batch.npz": "data"}
    for name, text in {**files, "other-baseline.json": SHIPPED.read_text(), "a.json": '{"passed": true}'}.items():
        Path(name).write_text(text)
    Path("link.json").symlink_to("k.py")
    return tmp_path


@pytest.mark.parametrize(
    "command",
    [
        "gate --json k.py",
        "gate --junit helper.py",
        "gate --markdown link.json",
        "gate --config checks --json ./checks",
        "gate --update --json oracle-baseline.json",
        "gate --json new.json --junit new.json",
        "compare relu --json pyproject.toml",
        "compare relu --html other-baseline.json",
        "compare relu --json batch.npz",
        "calibrate relu --impl k.py:good --json k.py",
        "eval relu input=1 --json k.py",
        "list --json k.py",
        "sweep relu --dtype float16 --resume k.py",
        "diff a.json a.json --json a.json",
        "atlas a.json -o k.py",
    ],
)
def test_no_output_replaces_the_users_own_file(cli, folder, command):
    before = {path: path.read_bytes() for path in folder.iterdir()}
    ran = cli(*command.split())
    assert ran.code == 2 and "cannot write" in ran.err
    assert {path: path.read_bytes() for path in folder.iterdir()} == before


@pytest.mark.parametrize("mistake", ["--config nowhere.toml", "--misspelt", "--workers many", "--html k.py"])
def test_a_run_that_could_not_be_made_leaves_no_pass(cli, mistake):
    outcome = oracle.gate()
    assert outcome.passed
    for name, text in {"r.json": outcome.to_json(), "r.xml": outcome.to_junit(), "r.md": outcome.to_markdown()}.items():
        Path(name).write_text(text)
    reports = ["--json", "r.json", "--junit=r.xml", "--markdown", "r.md"]
    assert cli("gate", *reports, "--help").code == 0 and json.loads(Path("r.json").read_text())["passed"]
    assert cli("gate", *mistake.split(), *reports).code == 2
    assert json.loads(Path("r.json").read_text())["passed"] is False
    assert len(list(ElementTree.parse("r.xml").iter("error"))) == 1
    assert "not checked" in Path("r.md").read_text()


def test_a_failed_run_leaves_a_file_that_is_no_report_as_it_was(cli):
    Path("notes.txt").write_text("mine")
    assert cli("compare", "rellu", "--json", "notes.txt").code == 2
    assert Path("notes.txt").read_text() == "mine"


def test_a_replaced_file_keeps_its_mode_and_its_links(cli):
    Path("a.json").chmod(0o600)
    Path("b.json").symlink_to("a.json")
    assert cli("list", "--json", "b.json").code == 0
    assert Path("b.json").is_symlink() and stat.S_IMODE(Path("a.json").stat().st_mode) == 0o600
    assert json.loads(Path("a.json").read_text())["ops"]


def test_a_pipe_is_written_through(cli):
    os.mkfifo("pipe")
    received = []
    reader = threading.Thread(target=lambda: received.append(Path("pipe").read_text()), daemon=True)
    reader.start()
    assert cli("list", "--json", "pipe").code == 0
    reader.join(60)
    assert Path("pipe").is_fifo() and json.loads(received[0])["ops"]


def test_the_step_summary_and_an_open_descriptor_are_appended_to(monkeypatch):
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", "summary")
    Path("summary").write_text("first\n")
    write_atomically(Path("summary").absolute(), "second\n")
    with open("summary", "a") as stream:
        monkeypatch.delenv("GITHUB_STEP_SUMMARY")
        write_atomically(f"/dev/fd/{stream.fileno()}", "third\n")
    assert Path("summary").read_text() == "first\nsecond\nthird\n"


def test_every_function_of_a_repeated_impl_is_checked(cli):
    ran = cli(
        *[
            "compare",
            "relu",
            "--impl",
            "k.py:bad",
            "--impl",
            "k.py:good",
            "--dtype",
            "float64",
            "--workers",
            "1",
            "--json",
            "-",
        ]
    )
    verdicts = {each["backend"]: each["verdict"] for each in ran.json["results"] if each["quantity"] == "value"}
    assert ran.code == 1 and verdicts["impl:bad"] == "wrong" != verdicts["impl:good"]


def test_one_of_several_functions_that_is_never_called_is_no_pass():
    unreachable = oracle.limits(dtypes="float16")(lambda x: x)
    assert oracle.compare("relu", ["k.py:good", unreachable], dtype="float64", framework="numpy").exit_code == 2


@pytest.mark.parametrize("check", [oracle.compare, oracle.calibrate, oracle.sweep, oracle.plot.errors])
def test_a_misspelt_setting_is_refused(check):
    with pytest.raises(oracle.OracleError, match="did you mean 'backend'"):
        check("relu", dtype="float16", bakend="torch")


def test_an_empty_list_of_functions_does_not_check_the_backends_instead():
    with pytest.raises(oracle.OracleError, match="holds no function"):
        oracle.compare("relu", [])
