"""Real Triton kernels, in the interpreter. `.ci/triton` installs what they need."""

import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import triton
import triton.language as tl
from triton.language.extra.libdevice import tanh

from oracle.adapters.user import Implementation
from oracle.ops import find
from oracle.spec.arguments import case_from
from oracle.spec.dtypes import DType
from oracle.spec.observation import Why
from oracle.spec.quantity import VALUE

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="with a GPU, the kernels run there")
RELU = find("relu")
NUMBERS = np.linspace(-3, 3, 37)


@triton.jit
def rounds(x, y, n, scale, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y + at, tl.load(x + at, at < n) * scale * scale, at < n)


@triton.jit
def squares(x, y, n, scale, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    value = tl.load(x + at, at < n)
    tl.store(y + at, tl.where(value > 0, value * value, -value), at < n)


@triton.jit
def uses_libdevice(x, y, n, scale, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y + at, tl.extra.cuda.libdevice.expm1(tanh(tl.load(x + at, at < n).to(tl.float32))), at < n)


@triton.jit
def reads_past(x, y, n, scale, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y + at, tl.load(x + at), at < n)


@triton.jit
def writes_past(x, y, n, scale, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y + at, tl.load(x + at, at < n))


@triton.jit
def skips_the_last(x, y, n, scale, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y + at, tl.load(x + at, at < n), at < n - 1)


@triton.jit
def uses_assembly(x, y, n, scale, BLOCK: tl.constexpr):
    value = tl.load(x + tl.arange(0, 2))
    tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [value], dtype=tl.float32, is_pure=True, pack=1)


@triton.jit
def totals(x, y, n, scale, BLOCK: tl.constexpr, HOW: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    part = tl.sum(tl.load(x + at, at < n, 0))
    if HOW == "atomic":
        tl.atomic_add(y + 0 * at, tl.load(x + at, at < n, 0), at < n)
    elif HOW == "own row":
        tl.store(y + tl.program_id(0), tl.load(y + tl.program_id(0)) + part)
    else:
        if HOW == "locked":
            tl.atomic_add(y + 1, 0.0)
        tl.store(y, tl.load(y) + part)


@triton.jit
def compares_a_scalar(x, y, n, scale, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    value = tl.load(x + at, at < n)
    tl.store(y + at, tl.where((value > 0) & (scale > 1.0), value, 0.0), at < n)


def total(how, dtype=DType.FLOAT32):
    def function(x):
        y = torch.zeros_like(x)
        totals[(3,)](torch.ones_like(x), y, x.numel(), 1.0, 16, how)
        return y

    adapter = Implementation(function).adapter(RELU, RELU.overloads[0], None)
    return adapter.observe(case_from(RELU, {"input": NUMBERS}, dtype), [VALUE]).results[VALUE]


def observed(kernel, dtype=DType.FLOAT32, tuned=False):
    def function(x):
        assert x.is_cuda
        y = torch.empty_like(x)
        with torch.cuda.device(x.device):
            kernel[(triton.cdiv(x.numel(), 16),)](x, y, x.numel(), 1.1, **({} if tuned else {"BLOCK": 16}))
        return y

    adapter = Implementation(function).adapter(RELU, RELU.overloads[0], None)
    case = case_from(RELU, {"input": NUMBERS}, dtype)
    assert adapter.runs_on == "Triton interpreter"
    return adapter.observe(case, [VALUE]).results[VALUE]


def test_bfloat16_is_rounded_once_and_a_float_argument_is_float32():
    x, scale = DType.BFLOAT16.round(NUMBERS).astype(np.float32), np.float32(1.1)
    assert np.array_equal(observed(rounds, DType.BFLOAT16).values, DType.BFLOAT16.round(x * scale * scale))


def test_arithmetic_in_bfloat16_is_on_numbers_and_not_on_their_bits():
    x = DType.BFLOAT16.round(NUMBERS)
    assert np.array_equal(observed(squares, DType.BFLOAT16).values, DType.BFLOAT16.round(np.where(x > 0, x * x, -x)))


def test_libdevice_is_there_and_is_left_as_it_was():
    np.testing.assert_allclose(observed(uses_libdevice).values, np.expm1(np.tanh(NUMBERS)), rtol=1e-6)
    assert tanh.__module__.endswith("libdevice") and not torch.ones(1).is_cuda


def test_an_autotuned_kernel_runs_in_its_first_configuration():
    tuned = triton.autotune([triton.Config({"BLOCK": 16}), triton.Config({"BLOCK": 8})], key=["n"])(rounds)
    np.testing.assert_allclose(observed(tuned, tuned=True).values, NUMBERS * 1.21, rtol=1e-6)


@pytest.mark.parametrize(("kernel", "verb"), [(reads_past, "reads"), (writes_past, "writes")])
def test_an_access_out_of_bounds_is_an_error_and_not_a_crash(kernel, verb):
    result = observed(kernel)
    assert result.why is Why.RAISED and f"{verb} out of bounds" in result.message


def test_an_update_that_a_gpu_would_lose_is_an_error_with_its_line():
    line = Path(__file__).read_text().splitlines().index("        tl.store(y, tl.load(y) + part)") + 1
    assert total("plain").message.startswith(f"in test_triton.py:{line}, a Triton kernel has a race")


@pytest.mark.parametrize("how", ["atomic", "own row", "locked"])
def test_a_guarded_update_is_no_race(how):
    assert total(how).values.sum() == len(NUMBERS)


def test_atomic_adds_to_one_bfloat16_address_all_count():
    assert total("atomic", DType.BFLOAT16).values[0] == len(NUMBERS)


def test_a_comparison_of_scalars_combines_with_a_mask():
    np.testing.assert_allclose(observed(compares_a_scalar).values, np.maximum(NUMBERS, 0), rtol=1e-6)


def test_an_unwritten_element_is_nan():
    assert np.isnan(observed(skips_the_last).values).tolist() == [False] * 36 + [True]


def test_what_the_interpreter_lacks_is_not_held_against_the_kernel():
    assert observed(uses_assembly).why is Why.REFUSED


def compared(*arguments, folder=None):
    command = [sys.executable, "-m", "oracle", "compare", *arguments, "--json", "-"]
    ran = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert ran.stdout, ran.stderr
    results = json.loads(ran.stdout)["results"]
    assert results[0]["runs_on"] == "Triton interpreter"
    return [finding for result in results for finding in result["findings"] if finding["fails"]]


def test_the_manuals_kernel_fails_for_its_layout_and_passes_once_mended(tmp_path):
    page = (Path(__file__).parents[1] / "docs" / "your-kernel.md").read_text()
    source = re.search(r"```python\n(# fused\.py\n.*?)```", page, re.S)[1]
    arguments = re.search(r"compare (cross_entropy --impl fused\.py.*)", page)[1].split()
    (tmp_path / "fused.py").write_text(source)
    findings = compared(*arguments, folder=tmp_path)
    assert {each["sign"] for each in findings} == {"layout"}

    (tmp_path / "snippet.py").write_text(findings[0]["repro"])
    printed = subprocess.run([sys.executable, "snippet.py"], cwd=tmp_path, capture_output=True, text=True).stdout
    assert printed.splitlines()[0] == f"observed: {findings[0]['observed']}"

    line = "rows, classes = logits.shape"
    (tmp_path / "fused.py").write_text(source.replace(line, f"logits = logits.contiguous()\n        {line}"))
    assert not compared(*arguments, folder=tmp_path)


def test_ligers_cross_entropy_has_its_two_faults_and_no_other():
    intended = ("ndim=2", "overwrites", "nonempty", "single_backward")
    findings = compared(
        *("cross_entropy", "--impl", "liger_kernel.transformers.functional:liger_cross_entropy"),
        *("--dtype", "bfloat16", "--budget", "4", *(f"--limit={each}" for each in intended)),
    )
    layout = next(each for each in findings if each["sign"] == "layout")
    assert layout["observed"] == layout["args"]["input"]
    assert all(each["sign"] == "layout" or "masked" in each["cause"] for each in findings)
