from dataclasses import replace

import pytest
import torch.nn.functional as F

import oracle
from oracle.report.report import Report
from tests.render import made_up
from tests.render.subjects import HOSTILE

WRONG_MARKS = ".panels .mark.wrong title"


@pytest.fixture(scope="module")
def several(kinked):
    """With torch's results again, under three more names."""
    sound = [result for result in kinked.results if result.backend == "torch"]
    others = (replace(result, op=op) for op in ("relu", "hardshrink", "hardtanh") for result in sound)
    return Report((*kinked.results, *others))


def test_the_page_leads_with_the_verdict_and_the_witness(show, kinked):
    page = show(kinked.to_html())
    assert page.visible(".headline")[0].startswith("FAILED torch and abs_form (bce_with_logits): 2 faults")
    assert "false kink" in page.visible(".finding")[0]
    assert "input=[0] target=[0]" in page.visible(".finding")[0]


def test_every_coloured_cell_has_a_symbol_and_a_word(show, kinked):
    cells = show(kinked.to_html()).visible("#overview td[class]")
    assert [" ".join(each.split()) for each in cells] == [
        "△ imprecise",
        "▽ lossy does not fail",
        "✗ wrong fails",
        "✗ wrong fails",
    ]


def test_the_plots_mark_the_wrong_gradient_at_zero_and_no_other_input(show, kinked):
    marks = show(kinked.to_html()).texts(WRONG_MARKS)
    assert "abs_form at 0: 1, exact 0.5" in marks
    assert all(mark.startswith("abs_form at 0:") for mark in marks)


def test_the_heat_map_tells_the_targets_at_which_a_fault_shows(show):
    def soft_targets_are_rounded(input, target):
        return F.binary_cross_entropy_with_logits(input, target.round(), reduction="none")

    page = show(
        oracle.compare("bce_with_logits", soft_targets_are_rounded, dtype="float32", values_only=True).to_html()
    )
    assert {cell.rpartition(", ")[2] for cell in page.texts(".heat rect")} == {"target 0", "target 0 to 1", "target 1"}
    assert {mark.rpartition(", ")[2] for mark in page.texts(".heat .mark.wrong")} == {"target 0 to 1"}


def test_the_backend_filter_hides_findings_columns_and_curves(show, kinked):
    page = show(kinked.to_html())
    page.click("[name=backend][value=impl]")
    assert page.visible("#overview th") == ["op", "torch\nfloat32", "torch\nbfloat16"]
    assert page.visible(".finding")
    assert all("on torch" in each for each in page.visible(".finding"))
    assert page.texts(WRONG_MARKS) == []
    page.click("[name=backend][value=impl]")
    assert len(page.visible(".finding")) == len(kinked.causes)
    assert page.texts(WRONG_MARKS)


def test_the_dtype_filter_changes_columns_panels_and_witnesses_until_it_is_cleared(show_in_each, kinked):
    page = show_in_each(kinked.to_html())
    page.click("[name=dtype][value=float32]")
    assert page.visible("#overview th") == ["op", "torch\nbfloat16", "abs_form\nbfloat16"]
    assert all(caption.endswith("bfloat16") for caption in page.texts(".caption")) and page.texts(".caption")
    assert {witness.split()[0] for witness in page.visible(".finding p > code")} == {"bfloat16"}
    page.click("[type=reset]")
    assert page.visible(".finding p > code")[0].startswith("float32 gradient of input at input=[0]")
    assert len(page.visible(".finding")) == len(kinked.causes)


def test_the_verdict_filter_keeps_only_rows_and_findings_that_have_it(show_in_each, several):
    page = show_in_each(several.to_html())
    for verdict in ("accurate", "convention", "imprecise", "lossy", "uncovered"):
        page.click(f"[name=verdict][value={verdict}]")
    assert page.visible("#overview td:first-child a") == ["bce_with_logits"]
    assert [each.split()[1] for each in page.visible(".finding")] == ["wrong"]
    assert page.visible("#shown") == [f"Showing 1 of 4 ops and 1 of {len(several.causes)} findings"]
    page.click(".op summary")
    rows = page.visible(".op .verdicts td:first-child")
    assert "gradient of input" in rows and "value" not in rows


def test_a_verdict_leads_to_its_own_dtypes_witness_even_past_a_filter(show_in_each, kinked):
    page = show_in_each(kinked.to_html())
    page.click("[name=standing][value=fails]")
    assert not any("false kink" in each and "✗" in each for each in page.visible(".finding"))
    page.click("#overview td:last-child a")
    assert page.visible(":target p > code")[0].startswith("bfloat16 gradient of input at input=[0]")
    bar, target = (page.all(each, "each.getBoundingClientRect().toJSON()")[0] for each in ("#filters", ":target"))
    assert bar["bottom"] <= target["top"] < 300


def test_the_focus_never_hides_under_the_filter_bar(show, kinked):
    page = show(kinked.to_html())
    page.run(
        "document.querySelector('footer').scrollIntoView(), [...document.querySelectorAll('summary')].pop().focus()"
    )
    tops = []
    while page.tab.keyboard.press("Shift+Tab") or not page.run("!!document.activeElement.closest('#filters')"):
        tops.append(
            page.run("document.activeElement.getBoundingClientRect().top - filters.getBoundingClientRect().bottom")
        )
    assert len(tops) > 10 and min(tops) >= 0


def test_the_workloads_plot_marks_the_batches_that_are_lossy(show, kinked):
    page = show(kinked.to_html())
    assert len(page.texts(".batch")) == sum(len(result.workloads) for result in kinked.results)
    lossy = page.texts(".batch:has(.lossy)")
    assert any(each.startswith("torch, value, converged") and "0.78% allowed" in each for each in lossy)
    assert not any(each.startswith("torch, value, fresh") for each in lossy)
    assert {"input", "target", "error in ULPs"} <= set(page.texts(".axis")) and page.texts(".scale")


def test_an_op_is_found_by_name_and_drawn_when_its_link_is_followed(show, several):
    page = show(several.to_html())
    page.tab.fill("[name=op]", "SHRINK")
    assert page.visible("#overview td:first-child a") == ["hardshrink"]
    assert page.texts(".caption") == []
    page.click("#overview tr:not([hidden]) a")
    assert "gradient of input, float32" in page.texts(".caption")


def test_the_copied_snippet_reproduces_the_fault(show_in_each, kinked, run_snippet):
    page = show_in_each(kinked.to_html())
    page.click(".finding summary")
    page.click(".finding button")
    assert run_snippet(page.run("navigator.clipboard.readText()")) == {"observed": [1.0], "exact": [0.5]}
    assert page.visible(".finding button") == ["Copied"]


def test_users_names_and_messages_stay_text(show, kinked):
    def renamed(result):
        findings = tuple(replace(each, cause=HOSTILE, repro=HOSTILE) for each in result.findings)
        names = {"op": HOSTILE, "backend": HOSTILE + result.backend, "uncovered": {HOSTILE: HOSTILE}}
        return replace(result, **names, findings=findings)

    raised = made_up.report(made_up.found("exception", observed=f"ValueError: {HOSTILE}"))
    report = Report((*map(renamed, kinked.results), *raised.results), environment={HOSTILE: HOSTILE})
    # Without the page's policy, which would hide a lapse in the escaping.
    page = show(report.to_html().replace("Content-Security-Policy", "none"))
    assert page.run("[window.ran, document.images.length, document.scripts.length]") == [None, 0, 2]
    assert page.visible("#overview td:first-child a") == [HOSTILE, "silu"]
    assert f"{HOSTILE}impl at 0: 1, exact 0.5" in page.texts(WRONG_MARKS)
    assert any("ValueError: </script><img" in each for each in page.visible(".finding"))
    page.click("[name=backend]")
    assert not any(f"{HOSTILE}torch" in each for each in page.visible(".finding"))


def test_the_page_fits_a_phone(show, kinked):
    page = show(kinked.to_html(), width=380)
    assert page.run("document.documentElement.scrollWidth") <= 380


def test_a_sweeps_page_has_its_histogram_and_plots(show, swept):
    page = show(swept.to_html())
    assert "up to 0.5 ULPs" in page.visible("td")
    assert [mark.partition(":")[0] for mark in page.texts(WRONG_MARKS)] == ["abs_form at 0"]


def test_a_sweeps_finding_has_the_range_of_all_its_points():
    def off_between_1_and_1000(input):
        return F.relu(input) * (1 + ((input > 1) & (input < 1000)))

    swept = oracle.sweep("relu", off_between_1_and_1000, dtype="float16", values_only=True, resume=False)
    top = swept.to_html().partition('<form id="filters"')[0]
    assert "points at [1.001, 999.5]" in swept.to_html() and "Worst point of off_between_1_and_1000" in top
    assert "Checked only values" in top


def test_a_page_of_nothing_does_not_say_passed(show):
    assert show(Report(()).to_html()).visible(".headline b") == ["NOT CHECKED"]
