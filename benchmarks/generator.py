"""How many cases the generator makes in a second, set-up included: python benchmarks/generator.py [COUNT] [OP...]"""

import sys
import time

import oracle

OPS = ("binary_cross_entropy_backward", "hardshrink", "bce_with_logits", "cross_entropy")


def row(op: str, framework: str, count: int) -> str:
    # Leaves the framework's import out of the timing.
    next(oracle.generate(op, framework=framework))
    started = time.perf_counter()
    samples = list(oracle.generate(op, count, framework=framework))
    rate = len(samples) / (time.perf_counter() - started)
    empty = sum(sample.empty for sample in samples) / len(samples)
    repeats = len(samples) - len({sample.signature for sample in samples})
    return f"| `{op}` | {framework} | {rate:,.0f} | {empty:.1%} | {repeats} |"


def main(arguments: list[str]) -> None:
    count = int(arguments[0]) if arguments else 20_000
    print("| op | arrays | cases/s | empty | repeats |\n|---|---|--:|--:|--:|")
    for op in arguments[1:] or OPS:
        for framework in ("numpy", "torch"):
            print(row(op, framework, count))


if __name__ == "__main__":
    main(sys.argv[1:])
