"""Functions that launch kernels of their own. Those in Triton are in .ci/test_triton.py."""

import ctypes
from dataclasses import replace

import numpy as np
import pytest
import torch

import oracle
from oracle.adapters.numpy_values import Numpy
from oracle.adapters.user import Implementation
from oracle.ops import find
from oracle.spec.arguments import case_from
from oracle.spec.case import Variant
from oracle.spec.dtypes import DType
from oracle.spec.quantity import VALUE

RELU = find("relu")


def memory(tensor, count):
    return np.ctypeslib.as_array((ctypes.c_float * count).from_address(tensor.data_ptr()))


def raw_relu(x, reads=0, writes=0):
    # Three floats and one more fit in the smallest block that torch allocates, so no test corrupts the heap.
    x, y = x.contiguous(), torch.empty(x.shape)
    memory(y, x.numel() + writes)[:] = np.resize(np.maximum(memory(x, x.numel()), 0), x.numel() + writes)
    return y + 0 * float(memory(x, x.numel() + reads)[-1])


def printed_and_observed(run_snippet, variant, **misdeed):
    case = replace(case_from(RELU, {"input": [1, -2, 3]}, DType.FLOAT32), variant=variant)
    function = Implementation(lambda x: raw_relu(x, **(misdeed if x.numel() == 3 else {})), framework="torch")
    adapter = function.adapter(RELU, RELU.overloads[0], None)
    result = adapter.observe(case, [VALUE]).results[VALUE]
    try:
        printed = run_snippet("\n".join([*adapter.snippet(case, VALUE), "print('observed:', observed.tolist())"]))
    except IndexError as error:
        return str(error), result.message
    return printed["observed"], result.values.tolist()


def test_guard_values_show_a_read_or_a_write_past_the_end(run_snippet):
    assert printed_and_observed(run_snippet, Variant.GUARDED) == ([1, 0, 3], [1, 0, 3])
    assert np.isnan(printed_and_observed(run_snippet, Variant.GUARDED, reads=1)).all()
    assert all("wrote outside" in each for each in printed_and_observed(run_snippet, Variant.GUARDED, writes=1))


def test_an_element_that_is_never_written_is_nan(run_snippet):
    assert np.isnan(printed_and_observed(run_snippet, Variant.PLAIN, writes=-1)).tolist() == [[False, False, True]] * 2


class OnTheGpu(np.ndarray):
    pass


class WithGpu(Numpy):
    def __init__(self, device=None):
        self.device = self.runs_on = device or "cpu"

    @classmethod
    def has_gpu(cls):
        return True

    def from_numpy(self, array):
        return array.view(OnTheGpu) if self.device == "cuda" else array


def test_a_function_goes_to_the_gpu_only_if_it_needs_one_and_no_device_is_named(monkeypatch):
    def gpu_only(x):
        assert isinstance(x, OnTheGpu)
        return x

    monkeypatch.setattr("oracle.adapters.user.find_framework", lambda name: WithGpu)
    settings = ((gpu_only, None), (abs, None), (gpu_only, "cpu"))
    adapters = [Implementation(f, framework="numpy").adapter(RELU, RELU.overloads[0], device) for f, device in settings]
    assert [each.runs_on for each in adapters] == ["cuda", "cpu", "cpu"]


@pytest.mark.skipif(torch.cuda.is_available(), reason="it would run")
def test_a_function_that_needs_a_missing_gpu_is_not_called_wrong():
    with pytest.raises(oracle.OracleError, match="needs a GPU"):
        oracle.compare("relu", lambda x: x.relu() + torch.zeros((), device="cuda"), dtype="float32")
