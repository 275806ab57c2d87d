"""The configuration and the baseline, as people write and damage them."""

import json
from pathlib import Path

import pytest

from oracle.checks.gate.baseline import SHIPPED
from oracle.checks.gate.config import CORE_OPS, load_config
from oracle.checks.gate.plan import jobs_of
from oracle.checks.gate.standard import Standard

RELEASE = Path(__file__).with_name("release")
CHECK = '[[tool.oracle.check]]\nop = "bce"\n'


def keys(config):
    return [tuple(task.key) for task in jobs_of(config, {})]


def test_defaults_lists_and_settings_make_the_runs(repository):
    repository.config.write_text(
        '[tool.oracle]\ndtypes = ["bf16"]\n'
        '[[tool.oracle.check]]\nops = ["binary_cross_entropy"]\nbackends = ["Torch"]\nset = { reduction = "sum" }\n'
        f'{CHECK}impl = "losses.py:fused_bce"\nlike = "torch"\ndtype = "float64"\n'
    )
    assert keys(load_config()) == [
        ("bce", "torch reduction=sum", "bfloat16"),
        ("bce", "losses.py:fused_bce like=torch", "float64"),
    ]


def test_paths_start_at_the_configuration_wherever_the_gate_is_run(repository, monkeypatch):
    (repository.root / "deep").mkdir()
    monkeypatch.chdir("deep")
    config = load_config()
    assert config.baseline == repository.baseline
    assert jobs_of(config, {})[0].job.backend.function == f"{repository.root / 'losses.py'}:fused_bce"


def test_a_file_saved_on_windows_reads_the_same(repository):
    clean = load_config()
    repository.config.write_bytes(repository.config.read_text().replace("\n", "\r\n\r\n").encode("utf-8-sig"))
    assert load_config() == clean


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (f"{CHECK}stirct = true", "check 1 in pyproject.toml: no key 'stirct'; did you mean 'strict'?"),
        ('[[tool.oracle.checks]]\nop = "bce"', "did you mean 'check'?"),
        ('[[tool.orcale.check]]\nop = "bce"', "has [tool.orcale] and no [tool.oracle]"),
        ('[[tools.oracle.check]]\nop = "bce"', "has [tools.oracle] and no [tool.oracle]"),
        ('[tool.oracle.check]\nop = "bce"', "double brackets"),
        ("[tool.oracle]", "has no check"),
        (f'{CHECK}strict = "false"', "strict must be true or false"),
        (f"{CHECK}dtype = []", "dtype cannot be []"),
        (f'{CHECK}set = {{ reductoin = "sum" }}', "did you mean 'reduction'?"),
        (f'{CHECK}impl = "lost.py:f"', "no file 'lost.py'"),
        (CHECK * 2, "is checked twice"),
        ("[[tool.oracle.check]]\nop = bce", "not valid TOML"),
    ],
)
def test_a_bad_configuration_is_refused_in_one_line(repository, cli, text, message):
    repository.config.write_text(text)
    ran = cli("gate", "--update")
    assert (ran.code, len(ran.err.splitlines())) == (2, 1)
    assert message in ran.err
    assert not repository.baseline.exists()


@pytest.mark.parametrize("flags", [[], ["--update"]])
@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: text[: len(text) // 2], "is damaged"),
        (lambda text: "", "is damaged"),
        (lambda text: "[]", "is damaged"),
        (lambda text: f"<<<<<<< HEAD\n{text}", "is damaged"),
        (lambda text: text.replace('"schema": 1', '"schema": 3'), "of a newer version"),
        (lambda text: text.replace('"reason"', '"raeson"'), "did you mean 'reason'?"),
        (lambda text: text.replace('"reason":', '"reason": "why", "reason":'), "occurs twice"),
        (lambda text: text.replace('"wrong"', '"fine"'), "cannot be 'fine'"),
        (lambda text: text.replace('"excess": "inf"', '"excess": "nan"'), "finding 1: excess is not valid"),
    ],
)
def test_a_bad_baseline_is_refused_and_left_as_it_was(repository, cli, damage, message, flags):
    repository.baseline.write_text(text := damage((RELEASE / "baseline.json").read_text()))
    ran = cli("gate", *flags)
    assert (ran.code, len(ran.err.splitlines())) == (2, 1)
    assert message in ran.err
    assert repository.baseline.read_text() == text


def test_diff_tells_a_baseline_from_a_damaged_report(cli):
    ran = cli("diff", SHIPPED, SHIPPED)
    assert ran.code == 2 and "is a baseline, not a report" in ran.err


def test_without_a_configuration_the_shipped_record_covers_every_run(repository):
    repository.config.write_text("[tool.ruff]\n")
    standard = Standard.of(config := load_config())
    assert set(keys(config)) == set(standard.baseline.records)
    assert {key[:2] for key in keys(config)} == {(op, backend) for op in CORE_OPS for backend in ("torch", "jax")}
    assert f"covers torch {json.loads(SHIPPED.read_text())['versions']['torch']}, jax" in standard.notes[0]
