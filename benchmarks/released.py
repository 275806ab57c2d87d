"""Hold functions of released libraries to their own exact meaning, with nothing but an example of each.

    python benchmarks/released.py --install FOLDER     # once
    python benchmarks/released.py FOLDER [--dtype D] [WORD ...]

It checks the functions whose names hold one of the words, or else all, and prints each failing finding.
"""

import argparse
import importlib.util
import pkgutil
import subprocess
import sys
import time
from pathlib import Path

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
)


def install(folder: Path) -> None:
    for packages in (("--no-deps", *RELEASES), DEPENDENCIES):
        subprocess.run([sys.executable, "-m", "pip", "install", "--target", folder, *packages], check=True)


def imported(subject):
    """The `subject`'s function. The packages in `HOLLOW` are imported without running their `__init__.py`."""
    package = subject.reference.partition(".")[0]
    if sys.modules.get("torchvision") is None:
        # transformers would import all of torchvision if it could find it.
        sys.modules["torchvision"] = None
        if package == "torchvision":
            del sys.modules[package]
    for name in (name for name in HOLLOW if name.partition(".")[0] == package and name not in sys.modules):
        sys.modules[name] = importlib.util.module_from_spec(importlib.util.find_spec(name))
    function = pkgutil.resolve_name(subject.reference)
    return function if subject.settings is None else function(**subject.settings)


def check(subject, dtype: str) -> int:
    """Print the `subject`'s outcome in the `dtype`, and return its exit status."""
    import torch

    import oracle
    from oracle.render.facts import facts_of

    function = imported(subject)
    torch.manual_seed(0)
    example, started = subject.example(), time.process_time()
    try:
        report = oracle.compare(function, example=example, dtype=dtype)
    except oracle.OracleError as error:
        print(f"{subject.reference}: not checked: {error}", flush=True)
        return 2
    outcome = ("passed", "failed", f"not checked: {report.problem}")[report.exit_code]
    print(f"{subject.reference}: {outcome} ({time.process_time() - started:.1f} s of CPU)", flush=True)
    for facts in (each for each in facts_of(report) if each.fails):
        lines = (f"{facts.finding.verdict}: {facts.cause}", facts.witness, facts.finding.source, facts.remedy)
        print("  " + "\n    ".join(filter(None, lines)), flush=True)
    return report.exit_code


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("words", nargs="*")
    parser.add_argument("--install", action="store_true")
    parser.add_argument("--dtype", default="float32")
    given = parser.parse_intermixed_args()
    if given.install:
        return install(given.folder)
    sys.path.append(str(given.folder))
    from released_functions import SUBJECTS

    chosen = [each for each in SUBJECTS if not given.words or any(word in each.reference for word in given.words)]
    statuses = [check(subject, given.dtype) for subject in chosen]
    print(f"{statuses.count(0)} passed, {statuses.count(1)} failed, {statuses.count(2)} not checked")


if __name__ == "__main__":
    main()
