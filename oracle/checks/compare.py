"""`oracle.compare`, `oracle.eval`, `oracle.list_ops` and `oracle.show`."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import psutil

from oracle.adapters.loading import import_path_restored
from oracle.adapters.registry import backend_names, find_backend
from oracle.checks.comparison import run_job
from oracle.checks.evaluation import Evaluation, evaluate
from oracle.checks.inputs.jobs import compare_batch
from oracle.definitions.definition import Definition
from oracle.definitions.function.op import FunctionOp
from oracle.errors import OracleError
from oracle.ops import FAMILIES, OPS
from oracle.report.report import Report
from oracle.run.dispatch import run_jobs
from oracle.run.job import report_of
from oracle.run.request import (
    Function,
    Impl,
    Names,
    Request,
    checked_device,
    listed,
    names_a_file,
    resolve_backend,
    resolve_op,
)
from oracle.run.workers import Isolation
from oracle.spec.arguments import case_from
from oracle.spec.dtypes import DType
from oracle.spec.op import Op


@import_path_restored()
def compare(
    op: Op | Function | Sequence[Op | str] | None = None,
    impl: Impl = None,
    *,
    inputs: str | Path | Mapping[str, Any] | None = None,
    keys: Mapping[str, str] | None = None,
    isolation: Isolation | None = None,
    scheduler: str | None = None,
    **settings: Any,
) -> Report:
    """Check your function, or a library's, against exact mathematics: its values and its derivatives.

    Args:
        op: What should be computed: a name from `list_ops`, "FILE.py:NAME", an `Op`, or a list of those.
            Or a plain torch or JAX function or an `nn.Module`, whose exact meaning is then the definition. With no
            `impl`, it is itself what is checked.
        impl: Your function, "FILE.py:FUNC" or "MODULE:FUNC". A list checks several.
        inputs: Your own batch, in place of the generated cases: a file of tensors, or a mapping of them.
        keys: The batch's names for the op's arguments, as in {"input": "logits"}.
        isolation: Run in worker processes, which survive a crash or a hang. `impl` must then be importable.
            The default is to run in this process, where any function will do.
        scheduler: The address of a Dask cluster to run on.

    Keyword Args:
        backend: Libraries to check, by name. The default is torch and jax, or none beside `impl`.
        dtype: One or more of float16, bfloat16, float32 and float64. The default is all four.
        example: The arguments of a function that is the definition: a dict by name, a tuple, a file of tensors, or
            "FILE.py:FUNC" that returns them.
        domains: In place of what is guessed from the example, as in {"p": oracle.PROBABILITY, "x": (0, 9)}.
        all: Check every op that the backends offer.
        impl_dir: A folder of ATen kernels in BackendBench's layout, in place of `impl`.
        device: "cpu" or "cuda".
        strict: Fail on every finding, `imprecise` ones too.
        like: A backend or a function whose conventions must be matched, and whose own faults are excused.
        seed: Chooses the random cases. The edge cases stay.
        set: Options to hold at one value, or tensors to fill with one, as in {"reduction": "sum"}.
        framework: The framework that `impl` is written in, where that cannot be inferred.
        rename: Your function's names for the op's arguments, as in {"weight": "class_weights"}.
        limits: What `impl` does not handle, as in {"ndim": 2, "contiguous": True}.
        values_only: Check no derivatives.
        order: 1 checks values and first derivatives only. The default, 2, checks second derivatives too.
        huge: Add one call of over 2^31 elements, to find offsets that wrap.
        budget: About how many seconds the calls of one implementation of one op may take, in all dtypes together.
            A slow one gets smaller cases. For each dtype of `impl`, the default is 120, or 25 in
            Triton's interpreter.

    Returns:
        A report, which prints as the command shows it. `passed` is its outcome and `findings` are the faults.

    Raises:
        OracleError: The check could not be made. The message gives the cause and the remedy.
    """
    request = Request.of(op, impl, settings)
    if inputs is not None:
        if request.huge:
            raise OracleError("--huge adds a generated case, and --inputs takes the place of those; drop one")
        if request.budget:
            raise OracleError("--budget scales generated cases down, and --inputs takes the place of those; drop one")
        if request.all:
            raise OracleError("a batch is the input of one op; name it in place of --all")
        return compare_batch(replace(request, generated=False), inputs, keys or {}, isolation, scheduler)
    if request.huge and isolation:
        # The huge call is fitted to the memory that is free, so one worker at a time may take all of it.
        isolation = replace(isolation, workers=1, memory=isolation.memory or psutil.virtual_memory().total / 1e9)
    if keys:
        raise OracleError("--key names the tensors of a file; give the file with --inputs")
    return report_of(run_jobs(run_job, request.jobs(), isolation, scheduler), **request.recorded())


@import_path_restored()
def eval(
    op: Op | Function,
    /,
    *,
    dtype: Any = "float64",
    backend: Names = (),
    impl: Impl = None,
    framework: str | None = None,
    device: str | None = None,
    example: Any = None,
    **arguments: Any,
) -> Evaluation:
    """Compute the exact value, gradients and second derivatives of one call.

    Args:
        op: A name from `list_ops`, "FILE.py:NAME", an `Op`, or a plain torch or JAX function.
        dtype: The inputs are rounded to it first.
        backend, impl, framework, device: As for `compare`. Their results are shown beside the exact ones.
        example: For a function, the arguments that `arguments` leave out, as for `compare`.
        **arguments: The op's own arguments, as numbers, lists or tensors.

    Returns:
        The results by quantity, as in `result["grad:input"]`.
    """
    if callable(op) or names_a_file(op):
        found, arguments = Definition(op, example).of_call(arguments)  # type: ignore[arg-type]
    else:
        found = resolve_op(op)
    case = case_from(found, arguments, DType.parse(dtype))
    is_asked = listed(backend) or impl or isinstance(found, FunctionOp)
    backends = Request(found, impl, backend, framework=framework).backends() if is_asked else []
    return evaluate(found, case, [resolve_backend(each) for each in backends], checked_device(device))


def list_ops() -> list[dict[str, Any]]:
    """List the built-in ops: for each, a dict of its "name", "family" and "aliases", and the "backends" with it."""
    backends = [find_backend(name) for name in backend_names()]
    return [
        {
            "name": name,
            "family": FAMILIES[name],
            "aliases": [*op.aliases],
            "backends": [each.name for each in backends if each.offers(op)],
        }
        for name, op in OPS.items()
    ]


@import_path_restored()
def show(op: Op | Function, *, example: Any = None, domains: Mapping[str, Any] | None = None) -> Op:
    """Find an op. The result displays its formula, arguments and landmarks.

    Args:
        op: A name from `list_ops`, "FILE.py:NAME", or a plain torch or JAX function.
        example, domains: For a function, as for `compare`.

    Returns:
        The op, which every other function takes in place of a name.
    """
    return resolve_op(Request([op], example=example, domains=domains).ops[0])
