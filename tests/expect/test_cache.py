"""The cache saves time, and whatever state it is in, changes no result."""

import pickle
import sqlite3
import sys
from pathlib import Path

import numpy as np
import pytest

import oracle
from oracle import store
from oracle.expect import cache


@pytest.fixture(autouse=True)
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("LOSS_ORACLE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(cache, "_WORTH_SECONDS", -1)
    yield tmp_path / "cache"
    store._store.cache_clear()


def computed(size=3, key="key"):
    """Whether a new process would have to compute the result, which must be right either way."""
    calls, exact = [], np.arange(size) / 3
    assert np.array_equal(cache.remember(key, [exact], lambda: calls.append(1) or exact), exact)
    if (opened := store._store(store.directory())) is not None:
        opened.close()
    store._store.cache_clear()
    return bool(calls)


def test_a_result_is_computed_once_for_each_key_and_input():
    assert [computed(), computed(), computed(4), computed(key="other")] == [True, False, True, True]


@pytest.mark.parametrize("pattern", ["*.db", "*.val"])
@pytest.mark.parametrize(
    "damage", [lambda data: data[: len(data) // 2], lambda data: data[::-1], lambda data: b"", lambda data: data + b"x"]
)
def test_a_damaged_cache_costs_time_and_mends_itself(root, pattern, damage):
    computed(10_000)
    (path,) = root.rglob(pattern)
    path.write_bytes(damage(path.read_bytes()))
    assert not [computed(10_000) for _ in range(3)][-1]


def test_a_cache_that_cannot_be_written_costs_time(root):
    root.write_text("a file")
    assert computed() and computed()


def test_an_entry_is_never_unpickled(root, monkeypatch):
    computed()
    with sqlite3.connect(root / "exact" / "cache.db") as database:
        database.execute("UPDATE Cache SET mode = 4, value = ?", [pickle.dumps(b"")])
    monkeypatch.setattr(pickle, "load", lambda *_: pytest.fail("unpickled"))
    assert computed()


def test_the_entries_of_the_first_release_are_removed_and_nothing_else(root):
    (root / "results").mkdir(parents=True)
    for name in ("0a" * 32, "mine.txt"):
        (root / "results" / name).write_text("old")
    computed()
    assert [path.name for path in (root / "results").iterdir()] == ["mine.txt"]


def test_the_key_follows_imports_to_any_depth(tmp_path):
    files = {
        "first/a.py": "from oracle.second.b import f",
        "second/b.py": "def f():\n    from oracle import third, fourth",
        "second/deep/unnamed.py": "",
        "third.py": "import oracle.first.a",
        "fourth.py": "",
        "unrelated.py": "import oracle.third",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True, parents=True)
        (tmp_path / name).write_text(text)
    assert set(cache.sources_of("oracle.first.a", tmp_path)) == {tmp_path / name for name in list(files)[:-1]}


def test_the_key_covers_every_file_that_runs_while_a_result_is_computed(monkeypatch):
    package, missed, ran = Path(oracle.__file__).parent, set(), set()

    def traced(key, inputs, compute, **_):
        sys.setprofile(lambda frame, *_: ran.add(frame.f_code.co_filename))
        try:
            return compute().ravel()
        finally:
            sys.setprofile(None)
            own = {Path(name) for name in ran if Path(name).is_relative_to(package)}
            missed.update(own - set(cache.sources_of(compute.__module__, package)))

    assert oracle.eval("relu", input=1)["value"] == 1
    for module in [each for name, each in sys.modules.items() if name.startswith("oracle.")]:
        if vars(module).get("remember") is cache.remember and module is not cache:
            monkeypatch.setattr(module, "remember", traced)
    oracle.compare("relu", lambda x: np.maximum(x, 0), dtype="float64", framework="numpy")
    assert len(ran) > 5 and not missed
