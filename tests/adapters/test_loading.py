"""Checks do not touch each other, nor the program that makes them."""

import importlib
import os
import sys

import jax
import pytest
import torch

import oracle
from oracle.adapters.user import Implementation
from oracle.ops import find
from oracle.spec.arguments import case_from
from oracle.spec.dtypes import DType
from oracle.spec.quantity import VALUE

RELU = find("relu")
CASE = case_from(RELU, {"input": [1.0]}, DType.FLOAT32)
AT_THE_TOP = "from helpers import FACTOR\n\ndef f(x):\n    return x.relu() * FACTOR\n"
IN_THE_CALL = "def f(x):\n    from helpers import FACTOR\n    return x.relu() * FACTOR\n"
ON_ITS_OWN_PATH = f"import os, sys\nsys.path.insert(0, os.path.dirname(__file__) + '/lib')\n{AT_THE_TOP}"


def write(folder, **files):
    for name, text in files.items():
        folder.mkdir(parents=True, exist_ok=True)
        (folder / f"{name}.py").write_text(text)
    return f"{folder}/kernel.py:f"


def adapter_of(function, **settings):
    return Implementation(function, **settings).adapter(RELU, RELU.overloads[0], None)


def value_of(adapter):
    return adapter.observe(CASE, [VALUE]).results[VALUE].values.item()


@pytest.mark.parametrize(("kernel", "where"), [(AT_THE_TOP, ""), (IN_THE_CALL, ""), (ON_ITS_OWN_PATH, "lib")])
def test_each_file_gets_its_own_helper_and_the_program_keeps_its_own(tmp_path, monkeypatch, kernel, where):
    write(tmp_path / "program", helpers="FACTOR = 7")
    monkeypatch.syspath_prepend(tmp_path / "program")
    monkeypatch.setitem(sys.modules, "helpers", None)
    del sys.modules["helpers"]
    own, path, adapters = importlib.import_module("helpers"), list(sys.path), []
    for factor in (1, 2):
        write(tmp_path / f"v{factor}" / where, helpers=f"FACTOR = {factor}")
        adapters.append(adapter_of(write(tmp_path / f"v{factor}", kernel=kernel)))
    assert [value_of(each) for each in adapters * 2] == [1, 2, 1, 2]
    assert sys.modules["helpers"] is own and sys.path == path


@pytest.mark.parametrize("as_module", [False, True])
def test_an_edited_helper_is_read_again_even_at_the_same_size_and_second(tmp_path, as_module):
    reference = write(tmp_path, kernel=AT_THE_TOP)
    for factor in (1, 2):
        write(tmp_path, helpers=f"FACTOR = {factor}")
        assert value_of(adapter_of("kernel:f" if as_module else reference, root=tmp_path)) == factor


def test_two_files_may_give_their_operators_one_name(tmp_path):
    source = (
        "import torch\n@torch.library.custom_op('oracle_tests::same', mutates_args=())\n"
        "def f(x: torch.Tensor) -> torch.Tensor:\n    return x.relu() * {}\n"
    )
    first, second = (write(tmp_path / f"v{factor}", kernel=source.format(factor)) for factor in (1, 2))
    assert [value_of(adapter_of(each)) for each in (first, second, first)] == [1, 2, 1]


def test_a_helper_that_cannot_be_imported_twice_is_shared(tmp_path):
    helpers = "import torch\nLIBRARY = torch.library.Library('oracle_tests_once', 'DEF')\nFACTOR = 3"
    write(tmp_path, helpers=helpers, kernel=AT_THE_TOP, other=AT_THE_TOP)
    assert [value_of(adapter_of(f"{tmp_path}/{name}.py:f")) for name in ("kernel", "other")] == [3, 3]


WIDTH = "x.relu() * torch.ones(()).element_size()"


@pytest.mark.parametrize(
    "source",
    [
        f"import torch\ntorch.set_default_dtype(torch.float64)\ndef f(x):\n    return {WIDTH}\n",
        f"import torch\ndef f(x):\n    torch.set_default_dtype(torch.float64)\n    return {WIDTH}\n",
    ],
)
def test_a_setting_holds_for_the_file_that_made_it_and_for_no_other(tmp_path, source):
    wide = adapter_of(write(tmp_path / "wide", kernel=source))
    usual = adapter_of(write(tmp_path / "usual", kernel=f"import torch\ndef f(x):\n    return {WIDTH}\n"))
    assert [value_of(each) for each in (wide, usual, wide)] == [8, 4, 8]
    assert torch.get_default_dtype() is torch.float32


def test_a_live_function_does_not_get_the_settings_of_other_code(tmp_path, monkeypatch):
    reference = write(tmp_path, kernel=f"import torch\ndef f(x):\n    return {WIDTH}\n")
    write(tmp_path, oracle_tests_live=f"import torch\ndef f(x):\n    return {WIDTH}\n")
    monkeypatch.syspath_prepend(tmp_path)
    torch.set_default_dtype(torch.float64)
    try:
        live = importlib.import_module("oracle_tests_live").f
        assert value_of(adapter_of(live)) == value_of(adapter_of(reference)) == 4
        assert torch.get_default_dtype() is torch.float64
    finally:
        torch.set_default_dtype(torch.float32)


def test_a_file_does_not_leave_the_program_in_64_bit_mode(tmp_path):
    source = "import jax\njax.config.update('jax_enable_x64', True)\nf = lambda x: x * jax.numpy.ones(()).itemsize\n"
    assert value_of(adapter_of(write(tmp_path, kernel=source))) == 8
    assert not jax.config.jax_enable_x64


def test_a_kernel_may_flush_subnormal_numbers():
    def flushing(x):
        torch.set_flush_denormal(True)
        return x.relu()

    assert oracle.compare("relu", flushing, dtype="float64", values_only=True).passed
    assert sys.float_info.min / 2 > 0


def test_a_snippet_names_its_file_from_the_current_folder(tmp_path, monkeypatch, run_snippet):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    snippet = "\n".join(adapter_of(write(tmp_path / "src", kernel="f = abs")).snippet(CASE, VALUE))
    assert os.fspath(tmp_path) not in snippet
    assert run_snippet(f"{snippet}\nprint('observed:', observed.item())") == {"observed": 1}
