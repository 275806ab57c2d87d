import html
import math
import re
from pathlib import Path

import numpy as np
import pytest
import torch

from oracle.expect.verdict import Verdict
from oracle.ops import OPS
from oracle.render.atlas import atlas
from oracle.render.atlas_notes import NOTES
from oracle.report.report import Report
from oracle.report.results import LandmarkResult
from oracle.spec.dtypes import DType
from tests.render.made_up import found, report

SNIPPETS = Path(__file__).parents[2] / "docs" / "atlas-snippets.md"
FOUND = re.findall(r"^## `(.+)`\n\n(?:.*\n\n)??```py\n((?:.*\n)*?)```", SNIPPETS.read_text(), re.M)
#: Half a unit in the last place of each dtype.
ROUNDINGS = {"bfloat16": 2.0**-8, "float16": 2.0**-11, "float32": 2.0**-24, "float64": 2.0**-53}


def sections(page):
    return {block.partition("\n")[0]: block for block in page.split("\n## ")}


def test_a_root_cause_counts_once_and_those_that_hurt_training_lead():
    def overflow(op, quantity, dtype, x, **fields):
        numbers = {"args": {"input": [x]}, "observed": [math.nan], "ranges": ((x, 2 * x),)}
        return found("overflow", quantity, dtype, op, "torch", **numbers, **fields)

    run = report(
        overflow("gelu", "grad:input", "float32", 1e20, extreme=True, onset=2e19),
        overflow("gelu", "grad:input", "float16", 300.0),
        overflow("gelu_backward", "value", "float16", 300.0),
        overflow("mish", "hess:input", "float32", 100.0),
        overflow("hardswish", "value", "float32", 1e38, extreme=True, onset=6e37),
        found("cancellation", "value", "bfloat16", "bce_with_logits", "torch", "lossy"),
    )
    page = sections(html.unescape(atlas(run, "atlas.md", "snippets.md")))
    assert "| `torch` | 5 | 1 | 1 | 1 | 1 | 0 |" in page["# Atlas"]
    _, wrong, lossy, elsewhere, extreme = page.values()
    assert "`gelu`, `gelu_backward`" in wrong and "float16 gradient of input at input=[300]" in wrong
    assert "`bce_with_logits`" in lossy and "`mish`" in elsewhere
    assert "| `hardswish` | NaN from |x| = 6e37 |" in extreme and "gelu" not in extreme


@pytest.mark.parametrize(("norm", "section"), [(1e-9, "Intended"), (5e4, "Wrong where training goes")])
def test_a_floor_is_intended_only_where_it_acts(norm, section):
    args = {"input": [[norm, 0.0], [1.0, 1.0]]}
    run = report(found("clamp-or-epsilon", op="ntxent", backend="jax", args=args))
    assert list(sections(atlas(run, "atlas.md", "snippets.md"))) == ["# Atlas", section]


def test_every_note_names_real_ops_and_tensors():
    for note in NOTES:
        assert all(set(note.small) <= set(OPS[op].overloads[0].tensors) for op in note.ops)


def test_the_command_links_snippets_and_sets_conventions_side_by_side(cli, tmp_path):
    kinks = [
        LandmarkResult("hardtanh", name, DType.FLOAT32, "grad:input", "input=1", 0, slope, Verdict.CONVENTION, True, 0)
        for name, slope in [("torch", 0), ("jax", 1)]
    ]
    run = Report((found("overflow", backend="torch"), found("masked", backend="jax")), tuple(kinks))
    (tmp_path / "run.json").write_text(run.to_json())
    assert cli("atlas", tmp_path / "run.json", "-o", tmp_path / "my atlas.md").code == 0
    page = (tmp_path / "my atlas.md").read_text()
    assert "| `hardtanh` | `grad:input` | `input=1` | **0** | **1** |" in page
    links = re.findall(r"\(my%20atlas-snippets.md#(.+?)\)", page)
    assert links and sorted(links) == sorted(re.findall("## `(.+)`", (tmp_path / "my atlas-snippets.md").read_text()))


def test_every_wrong_finding_of_the_atlas_has_its_snippet():
    links = re.findall(r"\(atlas-snippets.md#(.+?)\)", SNIPPETS.with_name("atlas.md").read_text())
    assert links and sorted(links) == sorted(name for name, _ in FOUND)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("name", "source"), FOUND, ids=[name for name, _ in FOUND])
def test_each_snippet_shows_its_fault(name, source, run_snippet, request):
    if "use_deterministic_algorithms" in source:
        request.addfinalizer(lambda: torch.use_deterministic_algorithms(False))
    printed = run_snippet(source)
    observed, exact = printed["observed"], printed["exact"]
    if isinstance(observed, str):
        assert "Error(" in observed
    elif isinstance(exact, str):
        assert f"{observed[0]} {str(observed[1]).removeprefix('torch.')}" != exact
    else:
        rounding = ROUNDINGS[re.search(r"b?float\d\d", source.partition(" = torch.tensor(")[2] or source)[0]]
        assert not np.allclose(observed, exact, rtol=16 * rounding, atol=0)
