import contextlib
import os
import signal
import socket
import time
from dataclasses import dataclass
from pathlib import Path

import pytest

import oracle
from oracle.checks.sweep import plan
from oracle.errors import OracleError
from oracle.run import cluster
from oracle.run.cluster import run_on_cluster

distributed = pytest.importorskip("distributed")


@contextlib.contextmanager
def local_cluster(workers, threads=1):
    settings = {"host": "127.0.0.1", "dashboard_address": None, "scheduler_port": 0, "memory_limit": None}
    # Without a dashboard the scheduler still serves HTTP, and by default on a fixed port.
    scheduler = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
    with distributed.LocalCluster(
        n_workers=workers, threads_per_worker=threads, scheduler_kwargs=scheduler, **settings
    ) as made:
        yield made


@pytest.fixture(scope="module")
def address():
    with local_cluster(2) as made:
        yield made.scheduler_address


@dataclass(frozen=True)
class Errand:
    number: int
    #: The job that finds this file removes it, and kills the Dask worker that it runs under.
    fuse: str = ""
    impl: str = ""


def square(errand):
    if errand.fuse and os.path.exists(errand.fuse):
        os.remove(errand.fuse)
        os.kill(os.getppid(), signal.SIGKILL)
        time.sleep(30)
    if errand.number < 0:
        raise OracleError("a negative number; give another")
    return errand.number**2


def test_every_job_comes_back_under_its_index(address):
    results = list(run_on_cluster(square, [Errand(n) for n in range(21)], address))
    assert sorted(results) == [(n, n * n) for n in range(21)]


def test_no_jobs_give_no_results(address):
    assert list(run_on_cluster(square, [], address)) == []


def test_a_job_s_refusal_reaches_the_caller(address):
    with pytest.raises(OracleError, match="a negative number"):
        list(run_on_cluster(square, [Errand(-1)], address))


def test_a_worker_of_another_version_is_refused(address, monkeypatch):
    ours = cluster._versions() | {"jax": "0.0.1"}
    monkeypatch.setattr(cluster, "_versions", lambda: ours)
    with pytest.raises(OracleError, match=r"the worker at .* has jax .*, and this machine has 0\.0\.1"):
        list(run_on_cluster(square, [Errand(1)], address))


def test_a_worker_that_joins_late_is_checked_too(address, monkeypatch):
    ours = cluster._versions() | {"numpy": "0.0.1"}
    monkeypatch.setattr(cluster, "_versions", lambda: ours)
    monkeypatch.setattr(cluster, "_check_workers", lambda *_: None)
    with pytest.raises(OracleError, match="has numpy"):
        list(run_on_cluster(square, [Errand(1)], address))


@pytest.mark.parametrize(("change", "message"), [(Path.unlink, "has no"), (lambda p: p.write_text("#"), "another")])
def test_a_file_that_a_worker_does_not_see_alike_is_refused(address, tmp_path, monkeypatch, change, message):
    (path := tmp_path / "mine.py").write_text("def f(x): return x")
    # Between this machine's reading of it and the workers'.
    monkeypatch.setattr(cluster, "_await_workers", lambda *_: change(path))
    with pytest.raises(OracleError, match=f"{message} .*mine.py; share or copy"):
        list(run_on_cluster(square, [Errand(1, impl=f"{path}:f")], address))


def test_a_sweep_gives_the_same_result_as_in_one_process(address, tmp_path, monkeypatch):
    source = (
        "import numpy as np\ndef f(input):\n    return np.where(abs(input) == 2, input * 64, input).astype(input.dtype)"
    )
    (tmp_path / "mine.py").write_text(source)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(plan, "SHARD", 1)
    settings = {
        "op": "hardshrink",
        "set": {"lambd": 0},
        "impl": "mine.py:f",
        "dtype": "float8_e5m2",
        "framework": "numpy",
    }
    spread = oracle.sweep(**settings, scheduler=address)
    assert spread.result().counts["wrong"] == 2
    assert spread.to_json() == oracle.sweep(**settings).to_json()


def test_the_run_survives_the_loss_of_a_worker(address, tmp_path):
    (fuse := tmp_path / "fuse").touch()
    jobs = [Errand(n, str(fuse) * (n == 5)) for n in range(12)]
    assert sorted(run_on_cluster(square, jobs, address)) == [(n, n * n) for n in range(12)]
    assert not fuse.exists()


def test_a_cluster_without_workers_is_given_up(monkeypatch):
    monkeypatch.setattr(cluster, "_VACANT_SECONDS", 0.1)
    with local_cluster(0) as made, pytest.raises(OracleError, match="no worker"):
        list(run_on_cluster(square, [Errand(1)], made.scheduler_address))


def test_an_address_without_a_scheduler_is_refused(monkeypatch):
    monkeypatch.setattr(cluster, "_CONNECT_SECONDS", 0.3)
    with socket.socket() as ours:
        ours.bind(("127.0.0.1", 0))
        with pytest.raises(OracleError, match="no Dask scheduler at"):
            list(run_on_cluster(square, [Errand(1)], f"tcp://127.0.0.1:{ours.getsockname()[1]}"))
