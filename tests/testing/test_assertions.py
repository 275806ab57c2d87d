import numpy as np
import pytest
import torch.nn.functional as F

import oracle
from oracle.testing import assert_matches


def test_a_sound_function_passes_and_gives_its_report():
    report = assert_matches(F.binary_cross_entropy_with_logits, "bce_with_logits", dtype="float32", values_only=True)
    assert report.result().points > 1000


def test_a_failure_holds_the_witness_and_a_snippet_that_runs(run_snippet):
    def kinked(x, y):
        return x.clamp(min=0) - x * y + (-x.abs()).exp().log1p()

    with pytest.raises(
        AssertionError, match=r"false kink(.|\n)*gradient of input at input=\[0\] target=\[0\].* is 1, exact 0\.5"
    ) as caught:
        assert_matches(kinked, "bce_with_logits", dtype="float32")
    snippet = str(caught.value).split("\n\n", 1)[1].split("\nbce_with_logits on kinked")[0]
    assert run_snippet(snippet) == {"observed": [1], "exact": [0.5]}


def test_checking_nothing_is_no_pass():
    with pytest.raises(oracle.OracleError, match="nothing of bce was checked"):
        assert_matches(F.binary_cross_entropy, "bce", dtype="float32", limits={"dtypes": "bfloat16"})


@pytest.mark.parametrize("arguments", [("bce", F.binary_cross_entropy), (None, "bce")])
def test_a_missing_or_misplaced_function_is_refused(arguments):
    with pytest.raises(oracle.OracleError, match="the function comes first"):
        assert_matches(*arguments)


def test_a_failure_on_a_large_batch_does_not_flood_the_log():
    def spoilt_if_wide(x, y):
        return F.cross_entropy(x, y) + (x.shape[-1] == 3001) * (x.std() > 0.5)

    batch = {"input": np.random.default_rng(0).normal(size=(2, 3001)).astype("float32"), "target": np.array([0, 1])}
    with pytest.raises(AssertionError) as caught:
        assert_matches(spoilt_if_wide, "cross_entropy", inputs=batch, values_only=True)
    assert len(str(caught.value)) < 10_000


def test_a_function_alone_is_held_to_its_own_meaning():
    def total(x):
        return x.exp().sum().log()

    with pytest.raises(AssertionError, match=r"return x.exp\(\).sum\(\).log\(\)"):
        assert_matches(total, dtype="float32", values_only=True)
