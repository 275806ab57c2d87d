import importlib.util
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

import oracle
from oracle.adapters import frameworks, registry

DOCS = Path(__file__).parents[2] / "docs" / "backends.md"


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Lays a distribution out on the path as pip does."""

    def lay_out(modules, points, group="loss_oracle.backends"):
        for name, source in modules.items():
            (tmp_path / name).write_text(source)
        (info := tmp_path / "example-1.0.dist-info").mkdir()
        (info / "METADATA").write_text("Metadata-Version: 2.1\nName: example\nVersion: 1.0\n")
        lines = [f"{name} = {target}" for name, target in points.items()]
        (info / "entry_points.txt").write_text("\n".join([f"[{group}]", *lines]))
        monkeypatch.syspath_prepend(tmp_path)
        registry._plugins.cache_clear()
        frameworks.registered.cache_clear()

    yield lay_out
    registry._plugins.cache_clear()
    frameworks.registered.cache_clear()


def documented(name):
    return re.search(rf"```\w+\n(# {re.escape(name)}\n.*?)```", DOCS.read_text(), re.S)[1]


def test_the_documented_package_adds_a_backend(install, cli):
    points = tomllib.loads(documented("pyproject.toml"))["project"]["entry-points"]["loss_oracle.backends"]
    install({"acme_losses.py": documented("acme_losses.py")}, points)
    assert [op["name"] for op in cli("list", "--json", "-").json["ops"] if "acme" in op["backends"]] == ["logsigmoid"]
    ran = cli("compare", "logsigmoid", "--backend", "acme", "--dtype", "float32", "--json", "-")
    value = next(each for each in ran.json["results"] if each["quantity"] == "value")
    assert ran.code == 0 and value["backend"] == "acme" and value["points"] > 1000


@pytest.mark.parametrize(
    ("target", "message"), [("absent_module:BACKEND", "does not load"), ("math:pi", "is not a Backend")]
)
def test_a_broken_entry_point_is_named_and_harms_no_other_command(install, cli, target, message):
    install({}, {"broken": target})
    ran = cli("compare", "relu", "--backend", "broken")
    assert ran.code == 2 and message in ran.err
    assert cli("list").code == 0


def test_a_package_cannot_replace_a_built_in_backend(install):
    install({}, {"Torch": "math:pi"})
    assert registry.backend_names() == list(registry.BUILT_IN)


def test_the_entry_points_name_is_the_backends_in_any_letter_case(install):
    install({"renamed.py": "import oracle\nBACKEND = oracle.Functions('other', {})"}, {"Acme": "renamed:BACKEND"})
    assert registry.find_backend("ACME").name == registry.find_backend("acme").name == "acme"


@pytest.mark.parametrize("command", ["compare", "calibrate"])
@pytest.mark.parametrize(
    ("backend", "remedy"),
    [
        ("paddle", "pip install paddlepaddle"),
        ("paddle-prim", "pip install paddlepaddle"),
        ("torch-compile", "pip install torch"),
        ("torch-decomp", "pip install torch"),
    ],
)
def test_a_backend_that_is_not_installed_gives_the_install_command(cli, monkeypatch, command, backend, remedy):
    find_spec = importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None if name in backend else find_spec(name))
    ran = cli(command, "bce_with_logits", "--backend", backend)
    assert ran.code == 2 and remedy in ran.err and ran.err.count("\n") == 1


def test_listing_the_backends_imports_no_framework():
    code = "import oracle, sys; oracle.list_ops(); assert not {'torch', 'jax', 'paddle'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_the_documented_package_adds_a_framework(install, run_snippet):
    group = "loss_oracle.frameworks"
    points = tomllib.loads(documented("The package's pyproject.toml"))["project"]["entry-points"][group]
    install({"masked_framework.py": documented("masked_framework.py")}, points, group)
    report = oracle.compare("relu", lambda x: abs(x) + 0 * x.filled(), framework="masked", dtype="float32")
    printed = run_snippet(report.findings[0].repro)
    assert not report.passed and printed["observed"] == report.findings[0].observed != printed["exact"]
