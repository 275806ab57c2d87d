"""Read named tensors from a file, each in its own dtype. No code in a file is ever run."""

import importlib.util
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


def as_native(value: Any) -> Array:
    """Any framework's tensor as a NumPy array of the same dtype, without a copy where that can be."""
    if not hasattr(value, "detach") or not hasattr(value, "is_floating_point"):
        return np.asarray(value)
    import torch

    tensor, name = value.detach().cpu(), str(value.dtype).removeprefix("torch.")
    if not hasattr(ml_dtypes, name):
        return np.asarray(tensor.numpy())
    bits = tensor.view(getattr(torch, f"int{8 * tensor.element_size()}")).numpy()
    return np.asarray(bits.view(getattr(ml_dtypes, name)))


def _npz(path: Path) -> dict[str, Any]:
    with zipfile.ZipFile(path) as archive:
        _check_size(path, sum(each.file_size for each in archive.infolist()))
    with np.load(path, allow_pickle=False) as arrays:
        return dict(arrays)


def _safetensors(path: Path) -> dict[str, Any]:
    from safetensors.numpy import load_file

    return load_file(path)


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
    if not path.is_file():
        raise OracleError(f"no file {str(path)!r}; give the batch's path from {Path.cwd()}")
    if (found := _FORMATS.get(path.suffix.lower())) is None:
        raise OracleError(f"cannot read {path.name}; save the batch as .npz, .safetensors or .pt")
    _check_size(path, path.stat().st_size)
    try:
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
    return {str(key): value for key, value in content.items()}


def reading_source(path: Path) -> str:
    return _FORMATS[path.suffix.lower()].source.format(str(path))


def _check_size(path: Path, size: int) -> None:
    if size > (most := psutil.virtual_memory().total // 3):
        raise OracleError(f"{path.name} holds {size / 1e9:.3g} GB; save a part of it, of up to {most / 1e9:.3g} GB")
