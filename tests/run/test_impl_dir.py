import pytest

import oracle

BCE = "binary_cross_entropy_with_logits__default"
SOUND = """
def {}_kernel_impl(*args, **kwargs):
    with torch.no_grad():
        return torch.ops.aten.binary_cross_entropy_with_logits(*args, **kwargs)
"""
SHRINK = "def hardshrink__default_kernel_impl(x, lambd=0.5):\n    return torch.where(x.abs() {} lambd, 0, x)\n"


def write(root, folder, source, version="_v1"):
    (root / folder).mkdir(exist_ok=True)
    (root / folder / f"{folder}_implementation{version}.py").write_text(f"import torch\n{source}")


def verdicts(report):
    return {(each.op, each.backend): each.verdict for each in report.results if each.quantity == "value"}


def test_a_kernel_gets_atens_arguments_and_needs_no_gradient(tmp_path):
    write(tmp_path, BCE, SOUND.format(BCE))
    report = oracle.compare(impl_dir=tmp_path, dtype="float32")
    assert report.passed
    assert not {"weight", "pos_weight", "reduction"} & set(report.result().uncovered)


def test_every_version_is_checked_and_a_broken_file_stops_no_other(tmp_path, run_snippet):
    write(tmp_path, "hardshrink__default", SHRINK.format("<="))
    write(tmp_path, "hardshrink__default", SHRINK.format("<"), "_v2")
    write(tmp_path, "hardshrink__default", "def (:", "_v3")
    for folder in ("add__Tensor", "hardshrink__out"):
        write(tmp_path, folder, "")
    report = oracle.compare(impl_dir=tmp_path, dtype="float32")
    assert [verdict == "wrong" for verdict in verdicts(report).values()] == [False, True, True]
    boundary = report.result(backend="impl_v2").findings[0]
    assert run_snippet(boundary.repro) == {"observed": boundary.observed, "exact": boundary.exact}
    assert "SyntaxError" in report.result(backend="impl_v3").findings[0].cause
    assert list(report.environment["skipped"]) == ["add__Tensor", "hardshrink__out"]


def test_a_kernel_may_lack_trailing_arguments(tmp_path):
    write(tmp_path, "hardshrink__default", "def hardshrink_kernel_impl(x):\n    return x.hardshrink()\n", "")
    report = oracle.compare(impl_dir=tmp_path, dtype="float32")
    assert report.passed
    assert report.result(backend="impl").uncovered["lambd"] == "takes no lambd"


def test_a_backward_kernel_is_held_to_the_forward_op(tmp_path):
    source = "def hardshrink_backward__default_kernel_impl(g, x, lambd):\n    return g * (x.abs() > 0.5)\n"
    write(tmp_path, "hardshrink_backward__default", source)
    assert oracle.compare(impl_dir=tmp_path, dtype="float32").findings[0].needs == ("lambd",)


def test_a_folder_with_nothing_to_check_is_refused(tmp_path):
    write(tmp_path, "add__Tensor", "")
    for folder, message in ((tmp_path, "has no kernel"), (tmp_path / "none", "no folder")):
        with pytest.raises(oracle.OracleError, match=message):
            oracle.compare(impl_dir=folder)


@pytest.mark.parametrize(
    ("folder", "body", "passes"),
    [
        ("leaky_relu___default", "(x, slope=0.01):\n    return torch.nn.functional.leaky_relu_(x, slope)", True),
        ("relu___default", "(x):\n    return x.relu()", False),
        ("nll_loss2d_forward__default", "(x, y, w, r, i):\n    return torch.zeros(()), None", False),
    ],
)
def test_in_place_operators_and_other_names_of_an_op_are_checked(tmp_path, folder, body, passes):
    write(tmp_path, folder, f"def {folder}_kernel_impl{body}\n")
    assert oracle.compare(impl_dir=tmp_path, dtype="float32").exit_code == (0 if passes else 1)
