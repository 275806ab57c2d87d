"""Gives the records their views. Importing this module is what lets them print and display themselves."""

from collections.abc import Callable
from typing import Any

from rich.console import RenderableType

from oracle.checks.evaluation import Evaluation
from oracle.checks.gate.report import GateReport
from oracle.display import VIEWS, View
from oracle.render import calibration, evaluation, gate, gate_junit, gate_markdown, html, notebook, report, sweep
from oracle.render.console import as_text
from oracle.report.calibration import Calibration
from oracle.report.report import Report
from oracle.report.sweep import Sweep

_TERMINAL: dict[type, Callable[[Any], RenderableType]] = {
    Calibration: calibration.render,
    Evaluation: evaluation.render,
    GateReport: gate.render,
    Report: report.render,
    Sweep: sweep.render,
}

VIEWS.update(
    {
        View.TEXT: lambda record: as_text(_TERMINAL[type(record)](record)),
        View.NOTEBOOK: notebook.html_of,
        View.PAGE: html.page,
        View.DATAFRAME: notebook.dataframe,
        View.JUNIT: gate_junit.junit,
        View.MARKDOWN: gate_markdown.markdown,
    }
)
