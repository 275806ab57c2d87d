import pytest

KERNEL = """
import os
import numpy as np

print("imported")

def right(input):
    return np.where(np.abs(input) <= 0.5, 0, input)

def wrong(input):
    return right(input) + (input == 1.0625).astype(input.dtype)

def crashing(input):
    if (input == 1.0625).any():
        os.abort()
    return right(input)
"""


@pytest.fixture
def sweep(cli, tmp_path):
    (path := tmp_path / "kernel.py").write_text(KERNEL)
    words = ["sweep", "hardshrink", "--dtype", "float16", "--range", "1,1.125", "--workers", 1, "--framework", "numpy"]
    return lambda name, *more: cli(*words, "--impl", f"{path}:{name}", *more)


def test_the_json_has_compare_s_shape_and_the_profile(sweep):
    ran = sweep("wrong", "--json", "-")
    value = ran.json["results"][0]
    assert (ran.code, ran.json["schema"]) == (1, 1)
    assert {"op", "backend", "dtype", "quantity", "verdict", "points", "max_ulp"} <= set(value)
    assert {"verdict", "cause", "args", "exact", "observed", "repro"} <= set(value["findings"][0])
    assert value["histogram"][0] == {"ulps": 0.5, "points": 128}
    assert value["ranges"]["wrong"] == [{"low": 1.0625, "high": 1.0625, "points": 1, "solid": True}]
    assert [(each["low"], each["max_ulp"], each["at"]) for each in value["binades"]] == [(1, 1024, {"input": 1.0625})]


def test_the_screen_shows_the_histogram_and_what_was_not_checked(sweep):
    ran = sweep("right")
    assert ran.code == 0
    for text in ("129 float16 inputs", "up to 0.5 ULPs", "Not checked on right: gradient of input", "PASSED"):
        assert text in ran.out


def test_a_crash_is_a_finding_with_its_input(sweep):
    ran = sweep("crashing", "--json", "-")
    (finding,) = ran.json["results"][0]["findings"]
    assert (ran.code, finding["sign"], finding["args"]["input"]) == (1, "crash", [1.0625])


@pytest.mark.parametrize("more", [["--resume", "a", "--no-resume"], ["--pairs"], ["--set", "lamb=1", "--range", "x"]])
def test_bad_usage_is_one_line_and_exit_2(sweep, more):
    ran = sweep("right", *more)
    assert (ran.code, ran.out, ran.err.count("\n")) == (2, "", 1)
