"""A folder of ATen kernels in BackendBench's layout: <op>__<overload>/<name>_implementation*.py."""

import contextlib
import re
from collections.abc import Sequence
from pathlib import Path

from oracle.adapters.torch.aten_kernel import AtenKernel
from oracle.errors import OracleError
from oracle.ops import find
from oracle.spec.limits import Limits
from oracle.spec.op import Op

_MARK = "_implementation"
_LAYOUT = "<op>__<overload>/<name>_implementation*.py"
#: The overloads that write into an argument.
_WRITING = ("out", "output", "grad_input")


def kernels_in(
    root: Path, wanted: Sequence[Op], limits: Limits | None
) -> tuple[dict[Op, list[AtenKernel]], dict[str, str]]:
    """Each op's kernels under the `root`, and the folders that are left out, with the reason.

    Only the `wanted` ops are looked for, or all if there are none. `limits` hold for every kernel.
    """
    if not root.is_dir():
        raise OracleError(f"no folder {str(root)!r}; name the one that holds {_LAYOUT}")
    kernels: dict[Op, list[AtenKernel]] = {}
    skipped = {}
    for folder in sorted(each for each in root.iterdir() if each.is_dir() and not each.name.startswith((".", "__"))):
        # From the right, for an in-place op's own underscore: relu___default.
        base, _, aten_overload = folder.name.rpartition("__") if "__" in folder.name else (folder.name, "", "default")
        files, op = sorted(folder.glob(f"*{_MARK}*.[pP][yY]")), _op_of(base, aten_overload)
        if wanted and op not in wanted:
            continue
        if aten_overload.rpartition("_")[2] == "out" or aten_overload in _WRITING:
            skipped[folder.name] = "writes into an argument"
        elif op is None or not files:
            skipped[folder.name] = "no Python implementation" if op else "no such op here"
        for path in files if op and folder.name not in skipped else ():
            assert op is not None
            own, version = kernels.setdefault(op, []), path.stem.partition(_MARK)[2]
            name = (
                f"impl{version}"
                if all(each.name != f"impl{version}" for each in own)
                else f"impl_{folder.name}_{path.stem}"
            )
            reference = f"{path.resolve()}:{folder.name}_kernel_impl"
            own.append(AtenKernel(reference, name, "torch", limits=limits, operator=base, aten_overload=aten_overload))
    if missing := [op.name for op in wanted if op not in kernels]:
        raise OracleError(f"{root} has no kernel for {missing[0]}; add it as {_LAYOUT}")
    if not kernels:
        raise OracleError(f"{root} has no kernel for an op that `list` shows; its layout must be {_LAYOUT}")
    return kernels, skipped


def _op_of(base: str, aten_overload: str) -> Op | None:
    # ATen marks an in-place operator with a last underscore, and has several names for some ops.
    plain = re.sub(r"^(_|special_)|(2d|_nd)?(_forward)?_?$", "", base)
    for name in (f"{base}.{aten_overload}", base, plain):
        with contextlib.suppress(OracleError):
            return find(name)
    return None
