"""A user's repository, from its first green run to its second fault."""

import json
import subprocess
import sys
from xml.etree import ElementTree

import pytest

import oracle

AT_ZERO = "torch.where(x == 0, -y, slope)"


def failing(outcome):
    return [(change.kind, change.quantity) for change in outcome.failures]


def test_the_gate_fails_on_each_new_fault_and_on_nothing_else(repository, run_snippet):
    assert oracle.gate().passed

    repository.write(AT_ZERO)
    flags = ["--junit", "out/gate.xml", "--markdown", "out/gate.md", "--json", "-"]
    ran = subprocess.run([sys.executable, "-m", "oracle", "gate", *flags], capture_output=True, text=True)
    assert ran.returncode == 1
    (change,) = json.loads(ran.stdout)["changes"]
    (failure,) = ElementTree.parse("out/gate.xml").iter("failure")
    assert "false kink" in failure.get("message")
    assert "gradient of input at input=[0] target=[0]" in failure.get("message")
    assert change["finding"]["repro"] in failure.text
    assert run_snippet(change["finding"]["repro"]) == {"observed": [0], "exact": [0.5]}
    assert change["witness"] in (repository.root / "out/gate.md").read_text()

    assert oracle.gate(update=True).passed
    accepted = repository.baseline.read_bytes()
    outcome = oracle.gate()
    assert (outcome.exit_code, outcome.changes) == (0, ())

    repository.write(f"torch.where(x > 1000, 0, {AT_ZERO})")
    assert [change.finding.ranges[0][0] > 1000 for change in oracle.gate().failures if change.finding] == [True]
    assert repository.baseline.read_bytes() == accepted


def test_a_reason_outlives_updates_until_its_finding_is_mended(repository, accepted):
    document = json.loads(repository.baseline.read_text())
    (kink,) = (each for each in document["runs"][0]["findings"] if each["sign"] == "false-kink")
    kink["reason"] = "logits are never 0 – see the ticket"
    repository.baseline.write_bytes(json.dumps(document, indent=4).replace("\n", "\r\n").encode("utf-8-sig"))

    repository.write(f"torch.where(x > 1000, 0, {AT_ZERO})")
    oracle.gate(update=True)
    findings = json.loads(repository.baseline.read_text())["runs"][0]["findings"]
    assert {each["sign"]: each["reason"] for each in findings if each["reason"]} == {"false-kink": kink["reason"]}

    repository.write()
    outcome = oracle.gate()
    assert outcome.passed
    assert any(change.kind == "no longer occurs" and kink["reason"] in change.text for change in outcome.changes)


@pytest.fixture(scope="module")
def baselines():
    return {}


@pytest.fixture
def accepted(repository, baselines):
    """The repository with its kink accepted. That baseline is made once."""
    repository.write(AT_ZERO)
    if not baselines:
        oracle.gate(update=True)
        baselines[AT_ZERO] = repository.baseline.read_bytes()
    repository.baseline.write_bytes(baselines[AT_ZERO])
    return repository


def test_last_bits_do_not_fail(accepted):
    exact = 'F.binary_cross_entropy_with_logits(x, y, reduction="none")'
    for towards in ("x * 0 + 1e38", "x * 0 - 1e38"):
        # In an intermediate too, where cancellation magnifies it.
        slope = f"torch.where(x == 0, -y, x.sigmoid().nextafter(({towards}).nan_to_num()).clamp(0, 1) - y)"
        accepted.write(slope, f"torch.where((v := {exact}).isfinite(), v.nextafter(({towards}).nan_to_num()), v)")
        assert failing(oracle.gate()) == []


@pytest.mark.parametrize(
    ("slope", "kind"),
    [
        ("torch.where(x == 0, 9 - y, slope)", "larger error"),
        ("torch.where((x == 0) | (x == 1), -y, slope)", "new finding"),
        ("torch.where(x == 0, torch.nan, slope)", "new finding"),
        (f"torch.where(x.isnan(), 0, {AT_ZERO})", "changed convention"),
    ],
)
def test_an_accepted_fault_hides_no_other(accepted, slope, kind):
    accepted.write(slope)
    assert set(failing(oracle.gate())) == {(kind, "grad:input")}


@pytest.mark.parametrize("line", ["values_only = true", "limits = { range = [1, 9] }", 'name = "other"'])
def test_lost_coverage_fails(accepted, line):
    accepted.config.write_text(f"{accepted.config.read_text()}{line}\n")
    assert "lost coverage" in {change.kind for change in oracle.gate().failures}


def test_a_check_that_covers_nothing_neither_passes_nor_writes_a_baseline(repository):
    repository.config.write_text(repository.config.read_text() + 'limits = { dtypes = "bfloat16" }\n')
    outcome = oracle.gate()
    assert outcome.exit_code == 2
    assert ElementTree.fromstring(outcome.to_junit()).get("errors") == "1"
    with pytest.raises(oracle.OracleError, match="nothing of bce_with_logits was checked"):
        oracle.gate(update=True)
    assert not repository.baseline.exists()


def test_a_kernels_own_words_stay_text(repository):
    (repository.root / "losses.py").write_text(
        'def fused_bce(x, y):\n    raise ValueError("\\x1b[2J ]]></failure><script> @team \\ufffe")\n'
    )
    outcome = oracle.gate()
    assert "</failure><script>" in next(ElementTree.fromstring(outcome.to_junit()).iter("failure")).text
    assert not any(raw in outcome.to_markdown() for raw in ("<script>", "@team", "\x1b"))
    assert "\x1b" not in str(outcome)
