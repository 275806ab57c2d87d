"""What every command does with its command line before it runs."""

from collections.abc import Iterator, Mapping
from typing import Any

from typer.core import TyperCommand

from oracle.cli.outputs import PLACEHOLDERS, claim_reports
from oracle.errors import OracleError

#: The parameters that name a file which a command reads. Any parameter may also name one as FILE.py:NAME.
_INPUTS = ("inputs", "example", "config", "baseline", "before", "after", "resume")


class Command(TyperCommand):
    """A command that claims its reports, and drops no flag in silence."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        # This first reading goes on past a misspelt flag, since that too must leave no earlier pass behind.
        parser = self.make_parser(ctx)
        parser.ignore_unknown_options = True
        given, _, order = parser.parse_args(list(args))
        if not given.get("help"):
            reports = {name: given[name] for name in PLACEHOLDERS if isinstance(given.get(name), str) and given[name]}
            claim_reports(reports, _inputs(given))
        for parameter in order:
            if order.count(parameter) > 1 and not (parameter.multiple or getattr(parameter, "is_flag", False)):
                raise OracleError(f"{parameter.opts[0]} is given twice, and takes one value; give it once")
            # An unset shell variable must not turn into the default. For a report, it only means that none is wanted.
            if parameter.name not in PLACEHOLDERS and "" in _listed(given.get(parameter.name or "")):
                raise OracleError(f"{parameter.opts[0]} is empty; give it a value, or leave it out")
        return super().parse_args(ctx, args)


def _inputs(given: Mapping[str, Any]) -> Iterator[str]:
    for name, value in given.items():
        for text in _listed(value):
            if isinstance(text, str) and name not in PLACEHOLDERS:
                if name in _INPUTS:
                    yield text
                if ":" in text:
                    yield text.rpartition(":")[0]


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]
