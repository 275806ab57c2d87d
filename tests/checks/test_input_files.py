"""Files of tensors: what else they hold does not matter, and their size is that of their elements."""

import pytest
import torch
from safetensors.torch import save_file

import oracle
from oracle.adapters.tensor_files import read_tensors, reading_source


def test_a_safetensors_file_may_hold_float8(tmp_path):
    values = torch.tensor([[-1.5, 0.25, 448.0]])
    kinds = {"input": torch.bfloat16, "a": torch.float8_e4m3fn, "b": torch.float8_e5m2, "c": torch.int16}
    path = tmp_path / "batch.safetensors"
    save_file({key: values.to(dtype) for key, dtype in kinds.items()}, path)
    exec(reading_source(path), scope := {})
    for batch in (read_tensors(path), scope["batch"]):
        assert {key: (x.dtype.name, x.astype(float).tolist()) for key, x in batch.items()} == {
            key: (str(dtype).removeprefix("torch."), values.to(dtype).tolist()) for key, dtype in kinds.items()
        }
    assert oracle.compare("relu", backend="torch", inputs=path, keys={"input": "input"}).passed


@pytest.mark.parametrize("tensor", [torch.zeros(1).expand(10**12), torch.zeros(10**12, 0)], ids=["stride 0", "empty"])
def test_a_tensor_that_is_huge_only_in_shape_is_refused_at_once(tmp_path, tensor):
    torch.save({"input": tensor}, tmp_path / "small.pt")
    for inputs in (tmp_path / "small.pt", {"input": tensor}):
        with pytest.raises(oracle.OracleError, match="GB; save a part of it"):
            oracle.compare("relu", backend="torch", inputs=inputs)
