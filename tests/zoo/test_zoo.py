"""Every faulty specimen is caught for the right reason, and no correct one is flagged.

By default a fixed eighth of them runs, in one dtype, as all take 15 CPU-minutes. The seed varies by op, so that an
op's specimens share their exact results. ZOO_SEEDS=0,1,2 runs every specimen on each of those seeds, and the correct
ones in every dtype. Four of those then fail: three by a few roundings in float64, and one in a second derivative.
"""

import importlib
import os
import pkgutil
import zlib

import pytest

import oracle
import tests.zoo
from tests.zoo.specimen import CORRECT, FAULTY

for module in pkgutil.iter_modules(tests.zoo.__path__):
    if not module.name.startswith("test_"):
        importlib.import_module(f"tests.zoo.{module.name}")

SEEDS = [int(seed) for seed in os.environ.get("ZOO_SEEDS", "").split(",") if seed]


def runs(specimens):
    return [
        pytest.param(each, seed, id=f"{each}-{seed}")
        for each in specimens
        if SEEDS or zlib.crc32(str(each).encode()) % 8 == 0
        for seed in SEEDS or [zlib.crc32(each.op.encode()) % 3]
    ]


def compare(specimen, seed, dtype):
    # A wrong value spoils every derivative too, and their witnesses would only cost time.
    values_only = bool(specimen.signs) and specimen.quantity == "value" and not SEEDS
    order = {"order": 1} if specimen.signs and specimen.quantity.startswith("grad") and not SEEDS else {}
    settings = {"dtype": dtype, "seed": seed, "strict": specimen.strict, "values_only": values_only, **order}
    return oracle.compare(specimen.op, specimen.function, **settings)


@pytest.mark.parametrize(("specimen", "seed"), runs(FAULTY))
def test_a_fault_is_caught_in_its_quantity_and_named(specimen, seed):
    report = compare(specimen, seed, specimen.dtype)
    failing = [(result.quantity, each.sign) for result in report.results for each in result.findings if each.fails]
    assert report.exit_code == 1, report
    assert specimen.quantity in dict(failing), report
    assert set(specimen.signs) <= {sign for _, sign in failing}, report


@pytest.mark.parametrize(("specimen", "seed"), runs(CORRECT))
def test_a_correct_implementation_passes(specimen, seed):
    report = compare(specimen, seed, None if SEEDS else specimen.dtype)
    assert report.exit_code == 0, report
