import math
import re
from dataclasses import replace

import numpy as np
import pytest

import oracle
from oracle.checks.budget import FULL_SIZES
from oracle.render.console import as_text
from oracle.render.facts import facts_of, merged_flags
from oracle.render.report import render
from oracle.report.causes import Cause
from tests.render.made_up import found, report

OVERWRITES = found("mutation", observed="changed input", settled_by=("--limit overwrites",))
EMPTY = found("exception", observed="ValueError: empty", settled_by=("--limit nonempty",))
STRIDED = found("layout", "grad:input", needs=("strided tensors",), settled_by=("--limit contiguous",))
LOSSY = found(
    "cancellation",
    "grad:input",
    "bfloat16",
    verdict="lossy",
    error=0.17,
    allowed=0.0078,
)


def screen(shown):
    """The lines of the default view, which must fit one screen."""
    lines = str(shown).splitlines()
    assert len(lines) <= 24 and max(map(len, lines)) <= 80
    return lines


def test_the_answer_comes_first_in_the_users_words(kinked):
    lines = screen(kinked)
    assert lines[0].startswith("FAILED torch and abs_form (bce_with_logits): 2 faults")
    assert next(line for line in lines if line[:1].isdigit()).split()[:2] == ["0,", "0"]
    assert "  float32 gradient of input at input=[0] target=[0] is 1, exact 0.5 (100% off)" in lines
    assert not re.search(r"impl\b|jvp|hess|grad:", str(kinked))
    assert {each["backend"] for each in kinked.to_dict()["results"]} == {"torch", "impl"}


def test_the_grid_and_the_snippets_are_under_verbose(kinked):
    in_full = as_text(render(kinked, verbose=True))
    assert re.search(r"gradient of input +WRONG +WRONG", in_full) and "WRONG  " not in str(kinked)
    assert all(group.finding.repro.strip() in in_full for group in kinked.causes)


def test_a_fault_has_its_size_witness_source_and_remedy():
    lines = screen(report(found("overflow", source="k.py:3: y = x.exp()")))
    assert "  float32 value at input=[2] is 3, exact 1 (200% off)" in lines
    assert "  k.py:3: y = x.exp()" in lines
    assert any(line.startswith("  try: subtract the maximum") for line in lines)


def test_what_may_be_meant_ranks_last_and_one_line_declares_it():
    soft = found("wrong-number", needs=("soft labels",), settled_by=("--limit hard_labels",))
    shown = report(OVERWRITES, EMPTY, soft, LOSSY, STRIDED)
    signs = [each.sign for each in shown.findings]
    assert signs == ["layout", "cancellation", "wrong-number", "mutation", "exception"]
    assert screen(shown)[-1] == "If it is meant so: --limit hard_labels --limit overwrites --limit nonempty"


def test_flags_of_one_name_become_one():
    flags = ["--limit frozen=a", "--limit max_size=64", "--order 1", "--limit frozen=b", "--limit max_size=8"]
    assert merged_flags([*flags, "--values-only"]) == ("--limit frozen=[a,b]", "--limit max_size=8", "--values-only")


def test_order_one_is_named_only_if_it_would_settle_a_finding():
    second = found("wrong-number", "hess:input", settled_by=("--order 1",))
    lines = screen(report(second))
    assert lines[0] == "FAILED fused (silu): only second derivatives fail." and lines[-1].endswith(" --order 1")
    assert "--order 1" not in str(report(second, found("wrong-number", "grad:input")))


def test_an_extreme_finding_takes_one_line_with_its_onset():
    lines = screen(report(found("overflow", observed=[math.nan], extreme=True, onset=2e19, fails=False)))
    assert lines[0].startswith("PASSED")
    assert [line for line in lines if "float32 value" in line] == ["extreme: NaN from |x| = 2e19, in the float32 value"]


def test_the_most_ordinary_witness_stands_for_a_cause():
    far = found("overflow", dtype="float32", args={"input": [6e4]})
    near = found("overflow", dtype="float16", args={"input": [12.0]})
    assert [group.result.dtype for group in report(far, near).causes] == ["float16"]


@pytest.mark.parametrize("ops", [1, 12])
def test_no_flood_of_findings_or_long_tensor_leaves_the_screen(ops):
    wide = np.random.default_rng(0).normal(size=(4, 3000)).round(1).tolist()
    numbers = {"args": {"input": wide}, "exact": wide[0][:32], "observed": wide[1][:32], "source": "k/" * 200}
    results = [found(cause, op=f"an_op_with_a_long_name_{n}", **numbers) for cause in Cause for n in range(ops)]
    text = "\n".join(screen(report(*results)))
    assert "input=4×3000[0.1,…]" in text and re.search(r"-v adds [\d,]+ more findings \([\d,]+ failing\)", text)


@pytest.mark.parametrize(
    ("fields", "standing", "why"),
    [
        ({}, "fails", "wrong on ordinary inputs"),
        ({"verdict": "imprecise"}, "fails", "--strict"),
        ({"shared": True, "fails": False}, "shared", "torch has it too"),
        ({"extreme": True, "fails": False}, "extreme", "--strict"),
        ({"verdict": "lossy", "fails": False}, "does not fail", "library's own code"),
    ],
)
def test_each_finding_says_whether_it_fails_and_why(fields, standing, why):
    shown = report(found("wrong-number", **fields), like="torch")
    (facts,) = facts_of(shown)
    assert facts.standing == standing and why in facts.why
    for view in (as_text(render(shown, verbose=True)), facts.as_text()):
        assert f"{standing}: {facts.why}" in view


def test_what_was_not_checked_is_on_the_screen():
    lines = screen(oracle.compare("relu", backend="torch", dtype="bfloat16", values_only=True))
    assert lines[1].startswith("Checked only values on ")
    assert any(line.startswith("Not checked") and "gradient of input" in line for line in lines)


def test_what_was_scaled_down_stays_on_a_full_screen():
    gaps = {f"option_{number}": f"reason {number}" for number in range(30)}
    gaps[FULL_SIZES] = "too slow for --budget: 12 cases cut to 64 rows or fewer"
    lines = screen(report(*(replace(found(cause), uncovered=gaps) for cause in Cause)))
    assert "Scaled down, as too slow for --budget: 12 cases cut to 64 rows or fewer." in lines


def test_a_lossy_finding_leads_with_its_size_on_the_workload():
    size = "17% off on a converged batch, where bfloat16 allows 0.78%"
    finding = replace(LOSSY.findings[0], cause=f"{size}; likely cause: {Cause.CANCELLATION.text}")
    shown = report(replace(LOSSY, findings=(finding,)))
    assert any(line.startswith(f"LOSSY: {size}") for line in screen(shown))
    assert (facts_of(shown)[0].size, facts_of(shown)[0].title) == (size, "lost tail")


def test_a_report_of_nothing_says_why():
    assert screen(report())[0].startswith("NOT CHECKED nothing was checked; name an op")


def test_the_list_has_each_op_once_under_its_family(cli):
    families = {block.split("\n")[0]: block.split() for block in cli("list").out.split("\n\n")[1:]}
    assert {"bce", "bce_with_logits"} <= set(families["binary cross entropy"])
    assert all(op["name"] in families[op["family"]] for op in oracle.list_ops())
