"""Records as HTML for a notebook, and reports as DataFrames."""

from typing import Any

from oracle.checks.evaluation import Evaluation
from oracle.errors import OracleError
from oracle.expect.verdict import GRADES
from oracle.render import calibration, evaluation, op
from oracle.render.facts import standing_of
from oracle.render.outcome import OUTCOMES
from oracle.render.summary import Ending, summary_of
from oracle.render.templates import templates
from oracle.render.views import blocks_of
from oracle.report.calibration import Calibration
from oracle.report.report import Report
from oracle.report.results import Finding
from oracle.report.wording import counted
from oracle.spec.op import Op

_COLUMNS = ("op", "backend", "dtype", "quantity", "verdict", "points", "max_ulp")


def html_of(record: Ending | Finding | Evaluation | Calibration | Op) -> str:
    """The `record` as HTML without scripts, which still reads well where styles are stripped, as on GitHub."""
    if isinstance(record, Finding):
        context: dict[str, Any] = {"finding": record, "standing": standing_of(record)}
    elif isinstance(record, Op):
        context = {"blocks": list(blocks_of(op.render(record)))}
    elif isinstance(record, Evaluation):
        context = {"blocks": list(blocks_of(evaluation.render(record)))}
    elif isinstance(record, Calibration):
        heading = f"{OUTCOMES[record.exit_code]}: {record.problem or counted(len(record.failures), 'failing call')}"
        # The terminal's closing line tells of flags.
        context = {"blocks": [heading, *list(blocks_of(calibration.render(record)))[:-1]]}
    else:
        context = {"summary": summary_of(record)}
    return templates().get_template("notebook.jinja").render(context)


def dataframe(ending: Ending) -> Any:
    """The `ending` with a row per result, with its points of each grade and its causes."""
    try:
        import pandas
    except ImportError:
        raise OracleError("a DataFrame needs pandas; install it with `pip install pandas`") from None
    rows = [
        (
            *(str(value) if isinstance(value := getattr(result, name), str) else value for name in _COLUMNS),
            *(result.counts.get(grade, 0) for grade in GRADES),
            any(finding.fails for finding in result.findings),
            "; ".join(dict.fromkeys(finding.cause for finding in result.findings)),
            result.reason,
        )
        for result in (ending if isinstance(ending, Report) else ending.report).results
    ]
    frame = pandas.DataFrame(rows, columns=[*_COLUMNS, *map(str, GRADES), "fails", "causes", "reason"])
    # Where nothing was checked, an error of 0 would read as perfect.
    return frame.assign(max_ulp=frame["max_ulp"].where(frame["points"] > 0))
