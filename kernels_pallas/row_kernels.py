"""Solves a cross-entropy problem with the kernel that suits its shape, or in plain JAX."""

from typing import Any

import jax
from jax import lax

from . import long_rows, short_rows
from .execution import ExecutionPath, Settings
from .rows import WholeRows
from .softmax import CrossEntropy, Problem, Solution


def solve(algorithm: CrossEntropy, problem: Problem, settings: Settings, overwrite: bool = False) -> Solution:
    """Runs `algorithm` on every row. With `overwrite`, a kernel writes the gradient over the logits."""
    # With no rows, or a single class, a kernel has nothing to sweep.
    if settings.path is ExecutionPath.XLA or problem.logits.size == len(problem.logits):
        rows = WholeRows(problem.logits, problem.smoothing, problem.targets.pivot)
        per_row = algorithm.solve(rows, problem.targets, problem.cotangent)
        return Solution(per_row, rows.gradient)

    @jax.custom_batching.custom_vmap
    def kernel(problem: Problem) -> Solution:
        if shape := long_rows.geometry(problem.logits, settings):
            return long_rows.run(algorithm, problem, shape, overwrite, settings)
        return short_rows.run(algorithm, problem, overwrite, settings)

    @kernel.def_vmap
    def batched(size: int, mapped: Any, problem: Problem) -> tuple[Solution, Any]:
        """A batch is more rows, unless each example has class weights of its own."""
        stacked = jax.tree.map(lambda a, has_axis: a if has_axis else lax.broadcast(a, (size,)), problem, mapped[0])
        if mapped[0].smoothing:
            result = lax.map(lambda one: solve(algorithm, one, settings), stacked)
        else:
            rows = stacked.logits.shape[1]
            merged = jax.tree.map(lambda a: lax.collapse(a, 0, 2), stacked)._replace(smoothing=problem.smoothing)
            result = jax.tree.map(lambda a: a.reshape(size, rows, *a.shape[1:]), solve(algorithm, merged, settings))
        return result, jax.tree.map(lambda _: True, result)

    solution: Solution = kernel(problem)
    return solution
