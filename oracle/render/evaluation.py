"""The results of one call, exact beside observed."""

import numpy as np
from rich.console import Group

from oracle.checks.evaluation import Evaluation
from oracle.render.console import grid, plain
from oracle.spec.dtypes import Array
from oracle.spec.literals import brief

_MOST_ROWS = 12


def render(evaluation: Evaluation) -> Group:
    """The `evaluation` as a table, with a row for each element of each quantity."""
    backends = {name: results for name, results in evaluation.backends.items() if results}
    table = grid("", "exact", *backends)
    for quantity, exact in evaluation.reference.items():
        for index in list(np.ndindex(exact.shape))[:_MOST_ROWS]:
            cells = [_cell(results.get(quantity), exact, index, evaluation) for results in backends.values()]
            table.add_row(plain(f"{quantity}{list(index) if index else ''}"), repr(float(exact[index])), *cells)
        if exact.size > _MOST_ROWS:
            table.add_row(plain(f"… {exact.size - _MOST_ROWS} more in --json", "dim"))
    notes = [
        plain(f"Not checked on {name}: {'; '.join(dict.fromkeys(reasons.values()))}.", "dim")
        for name, reasons in evaluation.uncovered.items()
    ]
    return Group(plain(f"{evaluation.op} in {evaluation.dtype}", "bold"), table, *notes)


def _cell(observed: Array | None, exact: Array, index: tuple[int, ...], evaluation: Evaluation) -> str:
    if observed is None or observed.shape != exact.shape:
        return "-" if observed is None else f"shape {observed.shape}"
    return brief(float(observed[index]), evaluation.dtype)
