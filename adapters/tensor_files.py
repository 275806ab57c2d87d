"""Read named tensors from a file, each in its own dtype. No code in a file is ever run."""

import importlib.util
import math
import pickle
import zipfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import psutil

from oracle.errors import OracleError, summary
from oracle.spec.dtypes import Array

_PICKLED = "holds pickled objects, which are never loaded; save a flat dict of tensors, numbers and words"
#: The dtypes of safetensors that its NumPy reader lacks.
_FLOAT8 = {"F8_E4M3": "float8_e4m3fn", "F8_E5M2": "float8_e5m2", "F8_E8M0": "float8_e8m0fnu"}
_SAFETENSORS_DTYPES = {
    **_FLOAT8,
    **{f"{code}{bits}": f"{name}{bits}" for code, name in (("I", "int"), ("U", "uint")) for bits in (8, 16, 32, 64)},
    **{"BOOL": "bool", "BF16": "bfloat16", "F16": "float16", "F32": "float32", "F64": "float64"},
}


def as_native(value: Any) -> Array:
    """Any framework's tensor `value` as a NumPy array of the same dtype, without a copy where that can be."""
    _check_elements("a tensor", value)
    if not hasattr(value, "detach") or not hasattr(value, "is_floating_point"):
        return np.asarray(value)
    import torch

    tensor, name = value.detach().cpu(), str(value.dtype).removeprefix("torch.")
    if not hasattr(ml_dtypes, name):
        return np.asarray(tensor.numpy())
    bits = tensor.view(getattr(torch, f"int{8 * tensor.element_size()}")).numpy()
    return np.asarray(bits.view(getattr(ml_dtypes, name)))


def _npz(path: Path) -> dict[str, Any]:
    with np.load(path, allow_pickle=False) as arrays:
        return dict(arrays)


def _safetensors(path: Path) -> dict[str, Any]:
    from safetensors import deserialize
    from safetensors.numpy import load_file

    if not _has_unusual_dtypes(path):
        return load_file(path)
    # This way takes twice the memory. A tensor of a dtype that NumPy lacks stays bytes, and is refused if it is used.
    return {
        key: np.frombuffer(each["data"], _SAFETENSORS_DTYPES[each["dtype"]]).reshape(each["shape"])
        if each["dtype"] in _SAFETENSORS_DTYPES
        else np.array(f"{each['dtype']} data")
        for key, each in deserialize(path.read_bytes())
    }


def _has_unusual_dtypes(path: Path) -> bool:
    from safetensors import safe_open

    with safe_open(path, "numpy") as stored:
        codes = {stored.get_slice(key).get_dtype() for key in stored.keys()}  # noqa: SIM118
    return not codes <= _SAFETENSORS_DTYPES.keys() - _FLOAT8.keys()


def _pt(path: Path) -> Any:
    if importlib.util.find_spec("torch") is None:
        raise OracleError(f"reading {path.name} needs torch; install it, or save the batch as .npz or .safetensors")
    import torch

    return torch.load(path, map_location="cpu", weights_only=True)


@dataclass(frozen=True)
class _Format:
    read: Callable[[Path], Any]
    #: Standalone source that does the same, into `batch`.
    source: str


_TORCH = _Format(_pt, 'import torch\n\nbatch = torch.load({!r}, map_location="cpu", weights_only=True)')
_FORMATS = {
    ".npz": _Format(_npz, "import numpy as np\n\nbatch = np.load({!r})"),
    ".safetensors": _Format(
        _safetensors, "import ml_dtypes\nfrom safetensors.numpy import load_file\n\nbatch = load_file({!r})"
    ),
    ".pt": _TORCH,
    ".pth": _TORCH,
}


def read_tensors(path: Path) -> Mapping[str, Any]:
    """The values in the file at `path`, by name. Tensors stay as their library reads them."""
    if not path.is_file():
        raise OracleError(f"no file {str(path)!r}; give the batch's path from {Path.cwd()}")
    if (found := _FORMATS.get(path.suffix.lower())) is None:
        raise OracleError(f"cannot read {path.name}; save the batch as .npz, .safetensors or .pt")
    try:
        _check_size(path.name, _unpacked_size(path))
        content = found.read(path)
    except OracleError:
        raise
    except Exception as error:
        if "allow_pickle" in str(error) or (isinstance(error, pickle.UnpicklingError) and "GLOBAL" in str(error)):
            raise OracleError(f"{path.name} {_PICKLED}") from None
        cause = "" if isinstance(error, pickle.UnpicklingError) else f" ({summary(error)})"
        raise OracleError(f"{path.name} is not a whole {path.suffix} file{cause}; save it again") from None
    if not isinstance(content, Mapping):
        raise OracleError(f"{path.name} holds a {type(content).__name__}; save a dict, with the op's names as its keys")
    for key, value in content.items():
        _check_elements(f"{key} in {path.name}", value)
    return {str(key): value for key, value in content.items()}


def reading_source(path: Path) -> str:
    """Standalone Python source that reads the file at `path` into `batch`."""
    if path.suffix.lower() == ".safetensors" and _has_unusual_dtypes(path):
        return (
            "import ml_dtypes\nimport numpy as np\nfrom safetensors import deserialize\n\n"
            f"dtypes = {_SAFETENSORS_DTYPES}\n"
            f'with open({str(path)!r}, "rb") as file:\n'
            '    stored = {key: x for key, x in deserialize(file.read()) if x["dtype"] in dtypes}\n'
            'batch = {k: np.frombuffer(x["data"], dtypes[x["dtype"]]).reshape(x["shape"]) for k, x in stored.items()}'
        )
    return _FORMATS[path.suffix.lower()].source.format(str(path))


def _unpacked_size(path: Path) -> int:
    """.npz and .pt files are zip archives, which may be compressed."""
    if path.suffix.lower() == ".safetensors" or not zipfile.is_zipfile(path):
        return path.stat().st_size
    with zipfile.ZipFile(path) as archive:
        return sum(each.file_size for each in archive.infolist())


def _check_elements(name: str, value: Any) -> None:
    """A view with a stride of 0 takes up no room however large it is, and nor does a tensor with one empty axis."""
    elements = math.prod(max(int(size), 1) for size in getattr(value, "shape", ()))
    _check_size(name, elements * getattr(getattr(value, "dtype", None), "itemsize", 4))


def _check_size(name: str, size: int) -> None:
    if size > (most := psutil.virtual_memory().total // 3):
        raise OracleError(f"{name} holds {size / 1e9:.3g} GB; save a part of it, of up to {most / 1e9:.3g} GB")
