"""Check functions and kernels of released libraries against exact mathematics, and write the field report.

    python benchmarks/released.py --install FOLDER     # once
    python benchmarks/released.py FOLDER [--output docs/field.md] [--seconds N] [--resume] [WORD ...]

It checks the functions whose names hold one of the words, or else all, and the pairs of `fixed.py` likewise.
Each outcome is kept in FOLDER, and the page shows all that are there.
"""

import argparse
import importlib.metadata
import pkgutil
import subprocess
import sys
from collections import Counter
from functools import partial
from pathlib import Path
from typing import Any

import fixed
from fixed import Outcome
from released_functions import FUNCTIONS, Subject
from released_kernels import KERNELS, LIMITS, Kernel

from oracle.files import write_atomically
from oracle.render.markdown import code, fenced, table
from oracle.report.report import environment

#: Installed without their dependencies, so that torch and JAX stay as they are.
RELEASES = (
    *("trl==1.21.0", "transformers==5.27.1", "torchtune==0.6.1", "timm==1.0.32", "kornia==0.10.0"),
    *("monai==1.6.2", "torchvision==0.29.1", "liger-kernel==0.8.7", "accelerate==1.16.0", "triton==3.9.0"),
)
#: What they import besides.
DEPENDENCIES = (
    "huggingface-hub==2.9.0",
    "tokenizers==0.23.3",
    "datasets==5.2.0",
    "kornia-rs==0.2.0",
    "omegaconf",
    "regex",
)
#: Their `__init__.py` loads compiled code or further libraries that the functions here do not use.
HOLLOW = (
    "torchvision",
    "torchvision.ops",
    "torchtune",
    "torchtune.modules",
    "torchtune.modules.loss",
    "timm",
    "timm.loss",
    "timm.layers",
)
DTYPE = "float32"
#: Kernels are checked in these dtypes, and their calls may take so many seconds in the interpreter.
KERNEL_DTYPES, KERNEL_BUDGET = "float32,bfloat16", 8
SUBJECTS = [*FUNCTIONS, *KERNELS]
VERDICTS = ("passed", "failed", "not checked")


def install(folder: Path) -> None:
    """Install the pinned releases into the `folder`."""
    for packages in (("--no-deps", *RELEASES), DEPENDENCIES):
        subprocess.run([sys.executable, "-m", "pip", "install", "--target", folder, *packages], check=True)


def imported(subject: Subject | Kernel) -> Any:
    """The `subject`'s function or class."""
    package = subject.reference.partition(".")[0]
    if sys.modules.get("torchvision") is None:
        # transformers would import all of torchvision if it could find it.
        sys.modules["torchvision"] = None
        if package == "torchvision":
            del sys.modules[package]
    fixed.hollow(HOLLOW, package)
    return pkgutil.resolve_name(subject.reference)


def arguments(subject: Subject | Kernel, function: Any) -> dict[str, Any]:
    """The keywords of `oracle.compare` that check the `subject`'s `function`."""
    if isinstance(subject, Kernel):
        own = {"op": subject.op, "impl": subject.wrapper or function, "example": subject.example and subject.example()}
        limits = LIMITS | subject.keywords.get("limits", {})
        return {**own, **subject.keywords, "dtype": KERNEL_DTYPES, "limits": limits, "budget": KERNEL_BUDGET}
    instance = function if subject.settings is None else function(**subject.settings)
    return {"op": instance, "example": subject.example(), "dtype": DTYPE}


def saved(subject: Subject | Kernel, folder: Path) -> Path:
    """Where the `subject`'s outcome is kept under the `folder`."""
    return folder / "outcomes" / f"{subject.reference.replace(':', '.')}.json"


def check(subject: Subject | Kernel, folder: Path, seconds: int) -> None:
    """Check the `subject` within these CPU `seconds`, print its outcome, and save it under the `folder`."""
    outcome = fixed.outcome_of(partial(arguments, subject, imported(subject)), seconds)
    outcome.save(saved(subject, folder))
    print(f"{subject.reference}: {outcome}", flush=True)


def verdict(outcome: Outcome | None) -> str:
    """The `outcome` in a word or two."""
    return VERDICTS[outcome.exit_code] if outcome else "not run"


def row(subject: Subject | Kernel, outcome: Outcome | None) -> list[str]:
    """The cells of the `subject` and its `outcome`."""
    package = subject.reference.replace(":", ".").partition(".")[0]
    name = code(subject.reference.partition(":")[2])
    if isinstance(subject, Kernel):
        name += f"<br>against {code(subject.op) if isinstance(subject.op, str) else 'a plain function'}"
    cells = [f"{package} {importlib.metadata.version(package)}", name, verdict(outcome)]
    if not outcome or not outcome.faults:
        return [*cells, outcome.in_markdown() if outcome else "", ""]
    confirmed = sum(each.confirmed for each in outcome.faults)
    return [*cells, outcome.in_markdown(), f"{confirmed} of {len(outcome.faults)}"]


def page(folder: Path, seconds: int) -> str:
    """The field report, in Markdown, of the outcomes that are saved under the `folder`, each within `seconds`."""
    outcomes = [Outcome.read(saved(subject, folder)) for subject in SUBJECTS]
    counts = Counter(map(verdict, outcomes))
    faults = [fault for outcome in outcomes if outcome for fault in outcome.faults]
    versions = ", ".join(f"{name} {environment()[name]}" for name in ("torch", "jax", "python", "machine"))
    blocks = [
        "# Field report",
        f"What the oracle says of released libraries. Measured on a CPU with {code(versions)}. This page is generated:",
        fenced(
            "python benchmarks/released.py --install libraries\n"
            f"python benchmarks/released.py libraries --seconds {seconds} --output docs/field.md",
            "sh",
        ),
        "Every check has `--order 1`. A function is held to [its own exact meaning](functions.md) unless its row says "
        "what it is against. Triton kernels run in the interpreter, with smaller cases. "
        "A finding is *confirmed* if its snippet, in "
        "a new process with the same imports, prints the faulty result again.",
        "## Faults that were fixed",
        "The release before a fix and the release after it get the same check. They are told apart if the first exits "
        "1 and the second 0. The fixes were chosen by reading the releases' source, and each dtype to suit its fix. "
        "Every pair that was tried is here, and where the later release fails too, its first cause is shown. "
        "`python benchmarks/fixed.py libraries` checks the pairs alone.",
        fixed.fixes_table(folder),
        "## Pinned releases",
        f"Of {len(SUBJECTS)} functions and kernels: "
        + ", ".join(f"{counts[each]} {each}" for each in (*VERDICTS, "not run"))
        + f". Snippets confirm {sum(each.confirmed for each in faults)} of the {len(faults)} failing findings. "
        "A failure is a difference from exact arithmetic on some valid input, which a library's users may never "
        f"meet. Functions are checked in {DTYPE}. The {len(KERNELS)} Triton kernels are checked with "
        f"`--dtype {KERNEL_DTYPES} --budget {KERNEL_BUDGET}`, and with the limits in `benchmarks/released_kernels.py`.",
        table(
            ["release", "function", "verdict", "first cause and its witness", "confirmed"],
            sorted(map(row, SUBJECTS, outcomes)),
        ),
    ]
    return "\n\n".join(blocks) + "\n"


def main() -> None:
    """Run the command."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("words", nargs="*")
    parser.add_argument("--install", action="store_true", help="install the pinned releases, and check nothing")
    parser.add_argument("--output", type=Path, help="where to write the page")
    parser.add_argument("--seconds", type=int, default=fixed.SECONDS, help="the CPU time for one function")
    parser.add_argument("--resume", action="store_true", help="skip what has an outcome already")
    given = parser.parse_intermixed_args()
    folder = given.folder.resolve()
    if given.install:
        return install(folder)

    def is_due(name: str, outcome: Path) -> bool:
        return any(word in name for word in given.words or [""]) and not (given.resume and outcome.exists())

    # The pairs come first, while no pinned release is imported that would stand in for theirs.
    for fix in fixed.FIXES:
        if is_due(fix.name, fix.saved(folder, fix.after)):
            fixed.check(fix, folder)
    sys.path.append(str(folder))
    for subject in SUBJECTS:
        if is_due(subject.reference, saved(subject, folder)):
            check(subject, folder, given.seconds)
    if given.output:
        write_atomically(given.output, page(folder, given.seconds))


if __name__ == "__main__":
    main()
