"""The files of earlier releases always open whole, and what they accepted stays accepted."""

import json
import shutil
from pathlib import Path

import pytest

import oracle
from oracle.checks.gate.baseline import read_baseline
from oracle.checks.gate.saved import read_report

RELEASE = Path(__file__).with_name("release")
#: Of schemas 1 and 2. All other files there are of release 0.1.0.
BASELINES = ("baseline.json", "baseline-0.2.0.json")
#: A sweep's distribution of errors is no part of its report, and no command reads it back.
DISTRIBUTION = ("swept", "patterns", "histogram", "binades", "ranges", "worst")


def holds(new, old):
    """Whether `new` has all that `old` has. Keys may be added, and empty values left out."""
    if isinstance(old, dict):
        return all(
            holds(new[key], value) if key in new else value in ([], {}) or key in DISTRIBUTION
            for key, value in old.items()
        )
    if isinstance(old, list):
        return len(new) == len(old) and all(map(holds, new, old))
    return new == old


@pytest.mark.parametrize("name", ["compare", "batch", "sweep", "gate"])
def test_a_report_opens_whole(cli, tmp_path, name):
    path = RELEASE / f"{name}.json"
    stored, opened = json.loads(path.read_text()), json.loads(read_report(path).to_json())
    for key in ("environment", "results", "landmarks"):
        assert holds(opened[key], stored[key]), key
    assert cli("diff", path, path).code == cli("atlas", path, "-o", tmp_path / "atlas.md").code == 0


@pytest.mark.parametrize("name", BASELINES)
def test_a_baseline_opens_whole(name):
    path = RELEASE / name
    assert holds(json.loads(read_baseline(path).to_json())["runs"], json.loads(path.read_text())["runs"])


@pytest.fixture
def project(tmp_path):
    return Path(shutil.copytree(RELEASE, tmp_path / "project"))


@pytest.mark.parametrize("name", BASELINES)
def test_what_was_accepted_stays_accepted_with_its_reason(project, name):
    (project / name).replace(project / "baseline.json")
    before = read_baseline(project / "baseline.json").records
    outcome = oracle.gate(project / "checks.toml", update=True)
    assert [(str(change.key), change.text) for change in outcome.changes if change.fails] == []
    after = read_baseline(project / "baseline.json")
    assert after.to_json() == (project / "baseline.json").read_text()
    for key, record in before.items():
        kept = " ".join(entry.reason for entry in after.records[key].findings)
        for entry in record.findings:
            assert entry.reason in (kept if entry.verdict == "wrong" else kept + " ".join(outcome.notes)), key


@pytest.mark.parametrize(
    "body", ["np.where(input > 1e4, -0.9 * input, np.maximum(input, 0))", "np.clip(input, 0, 1e4) * (input != 2)"]
)
def test_an_old_baseline_still_fails_a_worse_fault_and_a_new_one(project, body):
    (project / "losses.py").write_text(f"import numpy as np\n\ndef clamped(input):\n    return {body}\n")
    check = 'op = "relu"\nimpl = "losses.py:clamped"\ndtype = "float32"\n'
    (project / "relu.toml").write_text(f"[[tool.oracle.check]]\n{check}")
    outcome = oracle.gate(project / "relu.toml", baseline=project / "baseline.json")
    assert [change.key.op for change in outcome.failures if change.finding] == ["relu"]
