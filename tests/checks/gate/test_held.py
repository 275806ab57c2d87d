"""The gate is held to the results and the coverage that were accepted. The kernels are NumPy's, for speed."""

import json
import random

import numpy as np
import pytest

import oracle

KERNEL = """
import numpy as np


def f({parameters}):
    {body}
"""
#: Each changes the result `y` of a sound relu at `x`.
FAULTS = ["y * 0", "y * 0.75", "y * 1.5", "-0.9 * y", "y * np.nan", "np.minimum(y, {low})", "y + {low}"]
RANGES = [(0.25, 1), (2, 12), (5, 6), (3, 3000), (1e3, 6e4), (1e4, 1.2e4), (9.5, 10.5), (0.5, 6e4)]


@pytest.fixture
def project(repository):
    """Writes one NumPy function and its check."""

    def write(body, op="relu", parameters="x", **keys):
        (repository.root / "k.py").write_text(KERNEL.format(parameters=parameters, body=body))
        keys = {"op": f'"{op}"', "impl": '"k.py:f"', "dtype": '"float32"', "framework": '"numpy"', **keys}
        repository.config.write_text("[[tool.oracle.check]]\n" + "".join(f"{k} = {v}\n" for k, v in keys.items()))

    return write


def kinds(outcome):
    return {change.kind for change in outcome.failures}


def faulty(*faults):
    steps = [f"y = np.where((x >= {low}) & (x <= {high}), {how.format(low=low)}, y)" for how, (low, high) in faults]
    return "; ".join(["y = np.maximum(x, 0)", *steps, "return y.astype(x.dtype)"])


def outputs(body, x):
    exec(KERNEL.format(parameters="x", body=body), scope := {})
    return scope["f"](x)


@pytest.mark.parametrize("seed", range(4))
def test_a_second_fault_fails_wherever_it_makes_the_results_materially_worse(project, seed):
    rng, x = random.Random(seed), np.geomspace(0.25, 6e4, 20_000)
    accepted = rng.choice(FAULTS), rng.choice(RANGES)
    keys = {"dtype": rng.choice(['"float32"', '"float16"']), "values_only": "true"}
    project(faulty(accepted), **keys)
    oracle.gate(update=True)
    before, tried = outputs(faulty(accepted), x), 0
    while tried < 3:
        # Most pairs overlap, since those are the faults that an accepted one can hide.
        second = rng.choice(FAULTS), rng.choice([accepted[1], rng.choice(RANGES)])
        after = outputs(faulty(accepted, second), x)
        with np.errstate(invalid="ignore"):
            beyond = np.maximum(after - np.maximum(before, x), np.minimum(before, x) - after)
            worse = (np.isnan(after) != np.isnan(before)) | (beyond > np.abs(before - x) / 4 + x / 5)
        if worse.sum() > 100:
            project(faulty(accepted, second), **keys)
            assert not oracle.gate().passed, (accepted, second, keys)
            tried += 1


CLAMP = "return np.clip(x, 0, 1e4).astype(x.dtype)"
MEAN = {"op": "mse_loss", "parameters": "x, y"}


@pytest.mark.parametrize(
    ("accepted", "worse", "better", "keys"),
    [
        (CLAMP, "return np.where(x > 1e4, -0.9 * x, np.maximum(x, 0))", CLAMP.replace("1e4", "3e4"), {}),
        (
            "return (np.sum((x - y) ** 2) / (x.size + 1)).astype(x.dtype)",
            "return np.sum((x - y) ** 2) * 0",
            "return (np.sum((x - y) ** 2) / (x.size + 0.5)).astype(x.dtype)",
            MEAN,
        ),
    ],
    ids=["clamp", "mean"],
)
def test_an_accepted_fault_may_shrink_but_not_grow_under_any_seed(project, accepted, worse, better, keys):
    project(accepted, **keys)
    oracle.gate(update=True)
    for body, seed, passes in ((accepted, 1, True), (worse, 0, False), (worse, 1, False), (better, 0, True)):
        project(body, seed=seed, **keys)
        outcome = oracle.gate()
        assert outcome.passed is passes, outcome


def test_errors_that_other_last_bits_draw_anew_do_not_fail(project, repository):
    """Where exp(x) - 1 cancels, another CPU's exp gives each point another error."""
    shifted = "np.where((x.view('u4') % 7 == {}) & (e < 1), np.nextafter(e, e * {}), e)"
    for number, exp in enumerate(["e", shifted.format(1, 2), shifted.format(2, 0)]):
        body = f"e = np.exp(np.minimum(x, 0) / 4096); return np.where(x > 0, x, (({exp}) ** 4096 - 1))"
        project(body, op="elu")
        outcome = oracle.gate(update=not number)
        assert outcome.passed, [change.text for change in outcome.failures]
    assert json.loads(repository.baseline.read_text())["runs"][0]["errors"]


def test_refusing_more_calls_is_lost_coverage(project):
    refusing = "\n    ".join(["if {}:", "    raise NotImplementedError", "return np.maximum(x, 0)"])
    project(refusing.format("x.ndim == 4"))
    oracle.gate(update=True)
    assert oracle.gate().passed
    project(refusing.format("x.ndim == 4 or x.size > 4096"))
    assert "lost coverage" in kinds(oracle.gate())


def test_a_named_check_may_be_widened_but_not_weakened(project):
    check = {"op": "hardshrink", "parameters": "x, lambd=0.5", "name": '"mine"', "dtype": '"float64"', "strict": "true"}
    body = "return np.where(np.abs(x) <= lambd, 0, x)"
    project(body, **check, limits="{ range = [-99, 99] }")
    oracle.gate(update=True)
    project(body, **check, limits="{ range = [-1e9, 1e9] }")
    assert oracle.gate().passed
    weaker = {"set": "{ lambd = 0.5 }", "strict": "false", "budget": 500}
    project(body, **check | weaker, limits="{ range = [-99, 99] }")
    texts = [change.text for change in oracle.gate().failures if change.kind == "lost coverage"]
    assert all(any(word in text for text in texts) for word in ("lambd=0.5", "strict", "budget"))
    project(body, **check, limits="{ range = [-9, 9] }")
    assert kinds(oracle.gate()) == {"lost coverage"}


@pytest.mark.parametrize("body", ["raise ValueError('always')", "return np.zeros((*x.shape, 7), x.dtype)"])
def test_a_run_that_checked_no_number_is_never_accepted(project, repository, body):
    project(body)
    with pytest.raises(oracle.OracleError, match=r"gave no number to check|nothing of relu was checked"):
        oracle.gate(update=True)
    assert not repository.baseline.exists() and not oracle.gate().passed


def test_a_reason_follows_a_renamed_check_and_is_never_dropped_in_silence(project, repository):
    project(CLAMP)
    oracle.gate(update=True)
    repository.baseline.write_text(repository.baseline.read_text().replace('"reason": ""', '"reason": "by design"'))
    project(CLAMP, name='"renamed"')
    assert not oracle.gate(update=True).notes and "by design" in repository.baseline.read_text()
    project("return np.maximum(x, 0)", name='"renamed"')
    assert 'Dropped the reason "by design"' in str(oracle.gate(update=True))
    assert "by design" not in repository.baseline.read_text()


def test_a_lossy_finding_may_not_get_materially_worse(project):
    def passes(scale, seed=0, update=False):
        body = f"return (np.maximum(x, 0).astype('float32') * {scale}).clip(None, 65504).astype(x.dtype)"
        project(body, dtype='"float16"', seed=seed, limits="{ range = [-1e4, 1e4] }")
        outcome = oracle.gate(update=update)
        assert outcome.report.verdict == "lossy" or scale == 1
        return outcome.passed

    assert passes(1, update=True) and not passes(1.003)
    assert passes(1.003, update=True) and passes(1.003) and passes(1.003, seed=1) and passes(1.002)
    assert not passes(1.005) and not passes(1.008, seed=1)


@pytest.mark.parametrize(("strict", "kind"), [("false", "tolerated change"), ("true", "new finding")])
def test_a_new_fault_at_extreme_inputs_fails_only_with_strict_and_the_summary_agrees(project, strict, kind):
    project("return np.maximum(x, 0)", strict=strict)
    oracle.gate(update=True)
    project("return np.where(np.isfinite(x) & (x > 1e30), 0, np.maximum(x, 0))", strict=strict)
    outcome = oracle.gate()
    assert [change.kind for change in outcome.changes] == [kind] and outcome.passed == (strict == "false")
    assert "Nothing is new" not in str(outcome)


def test_a_function_that_is_held_to_itself_may_not_lose_part_of_its_domain(repository):
    (repository.root / "k.py").write_text("import torch\n\ndef square(x):\n    return x * x\n")
    check = '[[tool.oracle.check]]\nop = "k.py:square"\ndtype = "float32"\nvalues_only = true\n'
    repository.config.write_text(check)
    oracle.gate(update=True)
    assert oracle.gate().passed
    repository.config.write_text(check + "domains = { x = [0, 1] }\n")
    assert kinds(oracle.gate()) == {"lost coverage"}
