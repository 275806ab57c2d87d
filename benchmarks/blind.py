"""How many faults of a blind round fail while their mended twins pass, and how many sound kernels fail.

python benchmarks/blind.py round_1 [NAME...]
"""

import runpy
import sys
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import oracle

ROUNDS = Path(__file__).parents[1] / "tests" / "zoo" / "blind"


def kernels(round_name: str) -> Iterator[Mapping[str, Any]]:
    """The entries of each file of the round."""
    for path in sorted((ROUNDS / round_name).glob("*.py")):
        yield from runpy.run_path(str(path))["KERNELS"]


def judged(kernel: Mapping[str, Any], twin: str) -> int:
    """Compare the `kernel`'s "faulty" or "sound" `twin`, print what fails, and return the exit code."""
    started = time.process_time()
    settings = {"dtype": kernel["dtype"], "limits": kernel.get("limits") or None, "order": kernel.get("order", 2)}
    try:
        report = oracle.compare(kernel["op"], kernel[twin], **settings)
    # Whatever stops the oracle counts against it, and must not end the round.
    except Exception as error:
        print(f"{kernel['name']} ({twin}, {kernel['dtype']}): exit 2, {error!r}", flush=True)
        return 2
    print(
        f"{kernel['name']} ({twin}, {kernel['dtype']}): exit {report.exit_code}, {time.process_time() - started:.0f} s"
    )
    for cause in (each for each in report.causes if each.finding.fails):
        print(f"    {cause.finding.verdict} {cause.result.quantity}: {cause.finding.cause}", flush=True)
    return report.exit_code


def main(round_name: str, *names: str) -> None:
    """Judge the round's kernels, or only those of these `names`."""
    chosen = [each for each in kernels(round_name) if not names or each["name"] in names]
    codes = [(each, judged(each, "faulty") if "faulty" in each else None, judged(each, "sound")) for each in chosen]
    pairs = [(faulty, twin) for _, faulty, twin in codes if faulty is not None]
    others = [code for _, faulty, code in codes if faulty is None]
    print(f"faults that fail: {sum(faulty == 1 for faulty, _ in pairs)} of {len(pairs)}")
    print(f"faults told from their twins: {pairs.count((1, 0))} of {len(pairs)}")
    print(f"other sound kernels that do not pass: {sum(map(bool, others))} of {len(others)}")


if __name__ == "__main__":
    main(*sys.argv[1:])
