"""Check the release before a fix and the release after it, for faults that libraries have fixed.

    python benchmarks/fixed.py FOLDER [WORD ...]

It installs each release into a folder of its own under FOLDER, and checks the pairs whose names hold one of the words,
or else all. The Triton kernels need the Triton that `released.py --install FOLDER` puts there.
"""

import argparse
import ast
import contextlib
import importlib.util
import io
import json
import multiprocessing
import pkgutil
import re
import resource
import signal
import subprocess
import sys
from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch

import oracle
from oracle.errors import OracleError
from oracle.files import write_atomically
from oracle.render.facts import facts_of
from oracle.render.markdown import code, escaped, table
from oracle.report.causes import Cause
from oracle.report.results import Finding

#: The CPU seconds that one check, or one snippet, may take.
SECONDS = 60
#: Their `__init__.py` loads all of an old release, of which the functions here need little.
HOLLOW = ("kornia", "kornia.losses", "kornia.utils")


@dataclass(frozen=True)
class Fault:
    """A failing finding in words."""

    verdict: str
    cause: str
    witness: str
    #: Whether its snippet, in a new process, printed what the finding says was observed.
    confirmed: bool


@dataclass(frozen=True)
class Outcome:
    """What one check gave. `problem` says why the exit code is 2."""

    exit_code: int
    faults: tuple[Fault, ...] = ()
    problem: str = ""

    def save(self, path: Path) -> None:
        """Write it to `path`."""
        write_atomically(path, json.dumps(asdict(self), indent=1))

    @classmethod
    def read(cls, path: Path) -> "Outcome | None":
        """The outcome saved at `path`, or None if that check has not run."""
        if not path.exists():
            return None
        saved = json.loads(path.read_text())
        return cls(**saved | {"faults": tuple(Fault(**each) for each in saved["faults"])})

    def in_markdown(self) -> str:
        """Its first failing cause with the witness, or else its problem, for a cell of a table."""
        if not self.faults:
            return escaped(self.problem)
        first, *others = self.faults
        text = f"`{first.verdict}`: {escaped(first.cause)}<br>{code(first.witness)}"
        return f"{text}<br>And {len(others)} more." if others else text

    def __str__(self) -> str:
        lines = [f"exit {self.exit_code} {self.problem}".strip()]
        for each in self.faults:
            lines += [f"  {each.verdict}: {each.cause}", f"    {each.witness}"]
            lines.append("    confirmed by its snippet" if each.confirmed else "    NOT confirmed by its snippet")
        return "\n".join(lines)


def hollow(names: Iterable[str], package: str) -> None:
    """Import those of the packages `names` that belong to `package`, without running their `__init__.py`."""
    for name in names:
        if name.partition(".")[0] == package and name not in sys.modules and (spec := importlib.util.find_spec(name)):
            sys.modules[name] = importlib.util.module_from_spec(spec)


def outcome_of(arguments: Callable[[], dict[str, Any]], seconds: int = SECONDS) -> Outcome:
    """Call `oracle.compare` with what `arguments` returns, and run the snippet of each failing finding.

    Each runs in a process of its own, for at most these CPU `seconds`.
    """
    try:
        exit_code, problem, failing = _isolated(_compare, arguments, seconds=seconds)
    except ChildProcessError as error:
        return Outcome(2, problem=str(error))
    faults = []
    for finding, cause, witness in failing:
        try:
            confirmed = _shows(finding, _isolated(_printed, arguments, finding.repro, seconds=seconds))
        except ChildProcessError as error:
            print(f"the snippet stopped: {error}", file=sys.stderr)
            confirmed = False
        faults.append(Fault(str(finding.verdict), cause, witness, confirmed))
    return Outcome(exit_code, tuple(faults), problem)


def _compare(arguments: Callable[[], dict[str, Any]]) -> tuple[int, str, list[tuple[Finding, str, str]]]:
    try:
        report = oracle.compare(**arguments(), order=1)
    except OracleError as error:
        return 2, str(error), []
    failing = [(each.finding, each.cause, each.witness) for each in facts_of(report) if each.fails]
    return report.exit_code, report.problem or "", failing


def _printed(arguments: Callable[[], dict[str, Any]], snippet: str) -> dict[str, str]:
    # This makes the release importable, as it was for the check.
    arguments()
    with contextlib.redirect_stdout(io.StringIO()) as output:
        exec(compile(snippet, "snippet", "exec"), {"__name__": "snippet"})
    return dict(re.findall(r"^(observed|exact): +(.*)", output.getvalue(), re.MULTILINE))


def _shows(finding: Finding, printed: Mapping[str, str]) -> bool:
    if finding.sign in (Cause.EXCEPTION, Cause.NO_GRADIENT):
        return bool(re.match(r"[A-Z]\w+\(", printed["observed"]))
    is_same = isinstance(finding.observed, str) or printed["observed"] == str(finding.observed)
    return is_same and printed["observed"] != printed["exact"]


def _isolated(function: Callable[..., Any], *arguments: Any, seconds: int) -> Any:
    """The result of the call in a new process, so that two releases of one library never meet."""
    # Each fork would import these again. This process only ever imports, so it has no threads at work to lose.
    for name in ("torch._dynamo", "jax.numpy"):
        importlib.import_module(name)
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=_send, args=(sender, seconds, function, arguments))
    process.start()
    sender.close()
    try:
        return receiver.recv()
    except EOFError:
        process.join()
        is_late = process.exitcode == -signal.SIGKILL
        reason = f"stopped at its limit of {seconds} CPU-seconds" if is_late else "its process failed"
        raise ChildProcessError(reason) from None
    finally:
        process.kill()
        process.join()


def _send(sender: Any, seconds: int, function: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
    resource.setrlimit(resource.RLIMIT_CPU, (seconds, seconds))
    torch.manual_seed(0)
    sender.send(function(*arguments))


def excerpt(path: str, *names: str) -> SimpleNamespace:
    """The functions or methods `names` of trl's file at `path`, whose own imports need another transformers."""
    source = Path(importlib.util.find_spec("trl").origin).parent / path
    nodes = [x for x in ast.walk(ast.parse(source.read_text())) if isinstance(x, ast.FunctionDef) and x.name in names]
    scope = {"torch": torch, "F": torch.nn.functional}
    exec(compile(ast.Module(nodes, []), source, "exec"), scope)
    return SimpleNamespace(**scope)


#: The release's own functions, in the process that checks them.
loaded = SimpleNamespace()


def trl_jsd(input, target, beta=0.5, temperature=1.0):
    """trl's JSD, with one loss for each row."""
    return loaded.trl.generalized_jsd_loss(input, target, None, beta, temperature, "none").sum(-1)


def trl_orpo(policy_chosen_logps, policy_rejected_logps, beta=0.1):
    """trl's odds-ratio term, which its trainer subtracts."""
    trainer = SimpleNamespace(beta=beta, accelerator=SimpleNamespace(device="cpu"))
    return -loaded.trl.odds_ratio_loss(trainer, policy_chosen_logps, policy_rejected_logps)[0]


def images() -> tuple[Any, ...]:
    """Two batches of images."""
    return torch.randn(2, 3, 6), torch.randn(2, 3, 6)


def heatmaps() -> tuple[Any, ...]:
    """Two batches of heatmaps, each of which sums to 1."""
    return tuple(torch.randn(2, 2, 3, 20).softmax(-1).reshape(2, 2, 3, 4, 5))


def binary_labels() -> tuple[Any, ...]:
    """Logits, and a label of 0 or 1 for each."""
    return 2 * torch.randn(2, 3, 6), (torch.rand(2, 3, 6) < 0.4).float()


@dataclass(frozen=True)
class Fix:
    """A fault of the release `before` that the release `after` has mended, and how both are checked."""

    name: str
    package: str
    before: str
    after: str
    #: What the later release changed.
    change: str
    #: "MODULE:NAME", or one of the functions above together with its `trl_file`.
    function: str | Callable[..., Any]
    dtype: str
    #: The catalogue's op. Without one, the function is its own definition.
    op: str | None = None
    #: Further keywords of `oracle.compare`.
    settings: Mapping[str, Any] = field(default_factory=dict)
    trl_file: str = ""

    def place(self, folder: Path, version: str) -> Path:
        """Where that `version` is installed under the `folder`."""
        return folder / "releases" / f"{self.package}-{version}"

    def saved(self, folder: Path, version: str) -> Path:
        """Where the outcome of that `version` is kept under the `folder`."""
        return folder / "outcomes" / f"{self.name}-{version}.json"


def _arguments(fix: Fix, folder: Path, version: str) -> dict[str, Any]:
    sys.path += [str(fix.place(folder, version)), str(folder)]
    if isinstance(function := fix.function, str):
        hollow(HOLLOW, function.partition(".")[0])
        function = pkgutil.resolve_name(function)
    else:
        loaded.trl = excerpt(fix.trl_file, "generalized_jsd_loss", "odds_ratio_loss", "log1mexp")
    subject = {"op": fix.op, "impl": function} if fix.op else {"op": function}
    return {**subject, "dtype": fix.dtype, **fix.settings}


def _kornia_distance(name: str, change: str, dtype: str) -> Fix:
    function = f"kornia.losses.{name}:{name}_loss"
    return Fix(f"{name}_loss", "kornia", "0.8.3", "0.9.0", change, function, dtype, settings={"example": images})


_TRITON_LIMITS = {"ndim": 2, "nonempty": True, "single_backward": True}
FIXES = (
    Fix(
        *("binary_focal_loss", "kornia", "0.6.9", "0.6.10", "`logsigmoid` in place of the log of a sigmoid"),
        *("kornia.losses.focal:binary_focal_loss_with_logits", "float32"),
        settings={"example": binary_labels},
    ),
    Fix(
        *("binary_focal_loss-gamma-2", "kornia", "0.6.9", "0.6.10", "The same fix, with gamma held at its default"),
        *("kornia.losses.focal:binary_focal_loss_with_logits", "float32"),
        settings={"example": binary_labels, "set": {"gamma": 2.0}},
    ),
    _kornia_distance("charbonnier", "No cancellation near 0, and 16 bits are widened", "bfloat16"),
    _kornia_distance("welsch", "No cancellation near 0, and 16 bits are widened", "bfloat16"),
    _kornia_distance("cauchy", "The square is taken in float32", "float16"),
    _kornia_distance("geman_mcclure", "The square is taken in float32", "float16"),
    Fix(
        *("kl_div_loss_2d", "kornia", "0.8.3", "0.9.0", "A cell that is empty in the target adds 0"),
        *("kornia.losses.divergence:kl_div_loss_2d", "float32"),
        settings={"example": heatmaps},
    ),
    Fix(
        *("generalized_jsd_loss", "trl", "0.15.2", "0.16.0", "The mixture's two weights are swapped back"),
        *(trl_jsd, "float32", "jsd_loss"),
        trl_file="trainer/gkd_trainer.py",
    ),
    Fix(
        *("odds_ratio_loss", "trl", "0.26.2", "0.27.0", "`log1mexp` in float32, in place of `log1p(-exp(x))`"),
        *(trl_orpo, "bfloat16", "orpo_loss"),
        trl_file="experimental/orpo/orpo_trainer.py",
    ),
    Fix(
        *("tvd", "liger-kernel", "0.8.3", "0.8.4", "The slope at a tie is 0, as in torch"),
        *("liger_kernel.ops.tvd:LigerTVDLossFunction", "float32", "total_variation"),
        settings={"like": "torch", "limits": _TRITON_LIMITS | {"frozen": "target"}, "budget": 3},
    ),
    Fix(
        *("softmax", "liger-kernel", "0.8.5", "0.8.6", "Rows of over 65,536, and the gradient of a confident row"),
        *("liger_kernel.ops.softmax:LigerSoftmaxFunction", "bfloat16", "softmax"),
        settings={"limits": _TRITON_LIMITS, "budget": 3},
    ),
)


def check(fix: Fix, folder: Path) -> None:
    """Install both releases of the `fix` under the `folder`, check each, and print and save its outcome."""
    for version in (fix.before, fix.after):
        if not (place := fix.place(folder, version)).exists():
            install = ["install", "--quiet", "--no-deps", "--no-compile", "--target", place]
            subprocess.run([sys.executable, "-m", "pip", *install, f"{fix.package}=={version}"], check=True)
        outcome = outcome_of(partial(_arguments, fix, folder, version))
        outcome.save(fix.saved(folder, version))
        print(f"{fix.name} of {fix.package} {version}: {outcome}", flush=True)


def fixes_table(folder: Path) -> str:
    """The outcomes that are saved under the `folder`, as a table in Markdown."""
    rows = []
    for fix in FIXES:
        before, after = (Outcome.read(fix.saved(folder, version)) for version in (fix.before, fix.after))
        stated = [f"{name}={value}" for name, value in fix.settings.items() if name != "example"]
        checked = ", ".join([fix.dtype, f"against {code(fix.op)}" if fix.op else "against itself", *map(code, stated)])
        row = [f"{code(fix.name)}<br>{checked}", f"{fix.package} {fix.before}, {fix.after}", fix.change]
        if before and after:
            codes = before.exit_code, after.exit_code
            verdict = f"{'yes' if codes == (1, 0) else '**no**'}: {codes[0]}, {codes[1]}"
            rows.append([*row, verdict, before.in_markdown(), after.in_markdown()])
        else:
            rows.append([*row, "not run", "", ""])
    return table(["function", "releases", "the fix", "told apart: exit codes", "before", "after"], rows)


def main() -> None:
    """Run the command."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("words", nargs="*")
    given = parser.parse_args()
    for fix in FIXES:
        if not given.words or any(word in fix.name for word in given.words):
            check(fix, given.folder.resolve())


if __name__ == "__main__":
    # Snippets import this file by its name, and must find the module that holds the release.
    import fixed

    fixed.main()
