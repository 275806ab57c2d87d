import re
from pathlib import Path

import numpy as np
import pytest
import torch

import oracle

SNIPPETS = Path(__file__).parents[2] / "docs" / "atlas-snippets.md"
FOUND = re.findall(r"^## `(.+)`\n\n.*\n\n```py\n((?:.*\n)*?)```", SNIPPETS.read_text(), re.M)
#: Half a unit in the last place of each dtype.
ROUNDINGS = {"bfloat16": 2.0**-8, "float16": 2.0**-11, "float32": 2.0**-24, "float64": 2.0**-53}


def test_the_page_ranks_findings_and_sets_conventions_side_by_side(cli, tmp_path):
    run = tmp_path / "run.json"
    run.write_text(oracle.compare(["hardtanh", "hardswish", "mish"], dtype="float32").to_json())
    assert cli("atlas", run, "-o", tmp_path / "my atlas.md").code == 0
    page = (tmp_path / "my atlas.md").read_text()
    assert "| `hardtanh` | `grad:input` | `input=1` | **0** | **1** |" in page
    wrong = page.partition("## torch: wrong")[2].partition("\n## ")[0]
    assert wrong.index("`mish`") < wrong.index("`hardswish`") < wrong.index("*extreme*")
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
