from dataclasses import replace

import pytest
import torch.nn.functional as F

import oracle
from oracle.report.report import Report
from tests.render.subjects import HOSTILE, raises_above_three

WRONG_MARKS = ".panels .mark.wrong title"


def texts(page, selector):
    return page.tab.locator(selector).all_text_contents()


@pytest.fixture(scope="module")
def several(kinked):
    """With torch's results again, under three more names."""
    sound = [result for result in kinked.results if result.backend == "torch"]
    others = (replace(result, op=op) for op in ("relu", "hardshrink", "hardtanh") for result in sound)
    return Report((*kinked.results, *others))


def test_the_page_leads_with_the_verdict_and_the_witness(show, kinked):
    page = show(kinked.to_html())
    assert page.visible(".headline")[0].startswith("FAILED 1 failing cause")
    assert "false kink" in page.visible(".finding")[0]
    assert "input=[0] target=[0]" in page.visible(".finding")[0]


def test_every_coloured_cell_has_a_symbol_and_a_word(show, kinked):
    cells = show(kinked.to_html()).visible("#overview td[class]")
    assert cells == ["△ imprecise", "△ imprecise", "✗ wrong", "✗ wrong"]


def test_the_plots_mark_the_wrong_gradient_at_zero_and_no_other_input(show, kinked):
    marks = texts(show(kinked.to_html()), WRONG_MARKS)
    assert "impl at 0: 1, exact 0.5" in marks
    assert all(mark.startswith("impl at 0:") for mark in marks)


def test_the_heat_map_tells_the_targets_at_which_a_fault_shows(show):
    def soft_targets_are_rounded(input, target):
        return F.binary_cross_entropy_with_logits(input, target.round(), reduction="none")

    page = show(
        oracle.compare("bce_with_logits", soft_targets_are_rounded, dtype="float32", values_only=True).to_html()
    )
    assert {cell.rpartition(", ")[2] for cell in texts(page, ".heat rect")} == {"target 0", "target 0 to 1", "target 1"}
    assert {mark.rpartition(", ")[2] for mark in texts(page, ".heat .mark.wrong")} == {"target 0 to 1"}


def test_the_backend_filter_hides_findings_columns_and_curves(show, kinked):
    page = show(kinked.to_html())
    page.click("[name=backend][value=impl]")
    assert page.visible("#overview th") == ["op", "torchfloat32", "torchbfloat16"]
    assert page.visible(".finding")
    assert all("on torch" in each for each in page.visible(".finding"))
    assert texts(page, WRONG_MARKS) == []
    page.click("[name=backend][value=impl]")
    assert len(page.visible(".finding")) == len(kinked.causes)
    assert texts(page, WRONG_MARKS)


def test_the_dtype_filter_hides_columns_and_panels(show, kinked):
    page = show(kinked.to_html())
    page.click("[name=dtype][value=float32]")
    assert page.visible("#overview th") == ["op", "torchbfloat16", "implbfloat16"]
    assert texts(page, ".caption") == [f"{each}, bfloat16" for each in ("value", "grad:input", "hess:input")]


def test_the_verdict_filter_keeps_only_ops_and_findings_that_have_it(show, several):
    page = show(several.to_html())
    for verdict in ("accurate", "convention", "imprecise", "uncovered"):
        page.click(f"[name=verdict][value={verdict}]")
    assert page.visible("#overview a") == ["bce_with_logits"]
    assert [each.split()[1] for each in page.visible(".finding")] == ["wrong"]
    assert page.visible("#shown") == [f"Showing 1 of 4 ops and 1 of {len(several.causes)} findings"]


def test_an_op_is_found_by_name_and_drawn_when_its_link_is_followed(show, several):
    page = show(several.to_html())
    page.tab.fill("[name=op]", "SHRINK")
    assert page.visible("#overview a") == ["hardshrink"]
    assert texts(page, ".caption") == []
    page.click("#overview tr:not([hidden]) a")
    assert "grad:input, float32" in texts(page, ".caption")


def test_the_copied_snippet_reproduces_the_fault(show, kinked, run_snippet):
    page = show(kinked.to_html())
    page.click(".finding summary")
    page.click(".finding button")
    page.tab.get_by_text("Copied", exact=True).wait_for()
    assert page.visible(".finding button") == ["Copied"]
    assert run_snippet(page.run("navigator.clipboard.readText()")) == {"observed": [1.0], "exact": [0.5]}


def test_users_names_and_messages_stay_text(show, kinked):
    def renamed(result):
        findings = tuple(replace(each, cause=HOSTILE, repro=HOSTILE) for each in result.findings)
        names = {"op": HOSTILE, "backend": HOSTILE + result.backend, "uncovered": {HOSTILE: HOSTILE}}
        return replace(result, **names, findings=findings)

    raised = oracle.compare("silu", raises_above_three, dtype="float32")
    report = Report((*map(renamed, kinked.results), *raised.results), environment={HOSTILE: HOSTILE})
    # Without the page's policy, which would hide a lapse in the escaping.
    page = show(report.to_html().replace("Content-Security-Policy", "none"))
    assert page.run("[window.ran, document.images.length, document.scripts.length]") == [None, 0, 2]
    assert page.visible("#overview a") == [HOSTILE, "silu"]
    assert f"{HOSTILE}impl at 0: 1, exact 0.5" in texts(page, WRONG_MARKS)
    assert any("ValueError: </script><img" in each for each in page.visible(".finding"))
    page.click("[name=backend]")
    assert not any(f"{HOSTILE}torch" in each for each in page.visible(".finding"))


def test_the_page_fits_a_phone(show, kinked):
    page = show(kinked.to_html(), width=380)
    assert page.run("document.documentElement.scrollWidth") <= 380


def test_a_sweeps_page_has_its_histogram_and_plots(show, swept):
    page = show(swept.to_html())
    assert "up to 0.5 ULPs" in page.visible("td")
    assert [mark.partition(":")[0] for mark in texts(page, WRONG_MARKS)] == ["impl at 0"]


def test_a_page_of_nothing_does_not_say_passed(show):
    assert show(Report(()).to_html()).visible(".headline b") == ["NOT CHECKED"]
