"""Compiled JAX programs are kept between runs, and that changes no result and no setting."""

import sqlite3

import jax
import pytest
from jax._src import compiler

from oracle.adapters.user import Implementation
from oracle.ops import find
from oracle.spec.arguments import case_from
from oracle.spec.dtypes import DType
from oracle.spec.quantity import VALUE

RELU = find("relu")


@pytest.fixture
def compiles(tmp_path, monkeypatch):
    """Whether a new adapter of `factor * x` has to compile, once its result has been found right."""
    monkeypatch.setenv("LOSS_ORACLE_CACHE", str(tmp_path / "cache"))
    original, calls = compiler.backend_compile_and_load, []
    monkeypatch.setattr(compiler, "backend_compile_and_load", lambda *args: calls.append(1) or original(*args))

    def run(factor=2):
        calls.clear()
        adapter = Implementation(lambda x: factor * x, framework="jax").adapter(RELU, RELU.overloads[0], None)
        seen = adapter.observe(case_from(RELU, {"input": [3.0]}, DType.FLOAT32), [VALUE])
        assert seen.results[VALUE].values.tolist() == [3 * factor]
        return bool(calls)

    return run


def test_a_program_is_compiled_once_and_an_edited_one_again(compiles):
    settings = dict(jax.config.values)
    assert [compiles(), compiles(), compiles(5)] == [True, False, True]
    assert jax.config.values == settings


def test_a_damaged_program_is_compiled_again_and_replaced(compiles, tmp_path):
    compiles()
    with sqlite3.connect(tmp_path / "cache" / "exact" / "cache.db") as database:
        database.execute("UPDATE Cache SET value = zeroblob(100), mode = 1")
    assert [compiles(), compiles()] == [True, False]


def test_no_machine_code_is_taken_from_a_folder_that_anyone_can_write_to(compiles, tmp_path):
    compiles()
    (tmp_path / "cache").chmod(0o777)
    assert compiles()
