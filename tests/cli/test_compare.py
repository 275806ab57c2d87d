"""The main job, as a user runs it."""

import json
import math
import subprocess
import sys

import pytest

ABS_FORMS = """
import jax.numpy as jnp
import torch


def in_torch(x, y):
    print("noise")
    return x.clamp(min=0) - x * y + torch.log1p(torch.exp(-x.abs()))


def in_jax(x, y):
    return jnp.maximum(x, 0) - x * y + jnp.log1p(jnp.exp(-jnp.abs(x)))
"""


def command(*arguments, cwd=None):
    return subprocess.run([sys.executable, *map(str, arguments)], cwd=cwd, capture_output=True, text=True)


@pytest.fixture(scope="module")
def default_run(tmp_path_factory):
    path = tmp_path_factory.mktemp("compare") / "out.json"
    return command("-m", "oracle", "compare", "bce_with_logits", "--json", path), json.loads(path.read_text())


def test_torch_and_jax_pass_on_one_screen_with_many_points(default_run):
    ran, document = default_run
    assert ran.returncode == 0
    lines = ran.stdout.splitlines()
    assert len(lines) <= 24 and max(map(len, lines)) <= 80
    assert next(line for line in lines if line[:1] in "-0123456789" and line).startswith("0, 0")
    results = document["results"]
    assert document["schema"] == 1 and "wrong" not in {each["verdict"] for each in results}
    for backend in ("torch", "jax"):
        values = [each for each in results if (each["backend"], each["quantity"]) == (backend, "value")]
        assert [each["dtype"] for each in values] == ["float16", "bfloat16", "float32", "float64"]
        assert sum(each["points"] for each in values) >= 100_000
    key = {"backend": "torch", "dtype": "float32", "quantity": "value", "at": "input=-20 target=0"}
    (tail,) = [each for each in document["landmarks"] if key.items() <= each.items()]
    assert (tail["observed"], tail["verdict"]) == (0, "imprecise")
    assert tail["exact"] == pytest.approx(math.log1p(math.exp(-20)), rel=1e-15)


@pytest.mark.parametrize("function", ["in_torch", "in_jax"])
def test_abs_formulation_is_wrong_at_logit_zero(function, tmp_path):
    (tmp_path / "losses.py").write_text(ABS_FORMS)
    flags = ["--impl", f"losses.py:{function}", "--dtype", "float32", "--order", "1", "--json", "-"]
    ran = command("-m", "oracle", "compare", "bce_with_logits", *flags, cwd=tmp_path)
    assert ran.returncode == 1
    (result,) = [each for each in json.loads(ran.stdout)["results"] if each["quantity"] == "grad:input"]
    finding = result["findings"][0]
    assert finding["args"]["input"] == [0] and "false kink" in finding["cause"]
    shown = command("-c", f"import sys; sys.modules['oracle'] = None\n{finding['repro']}", cwd=tmp_path).stdout
    assert shown.splitlines()[-2:] == [f"observed: {finding['observed']}", f"exact:    {finding['exact']}"]
    assert abs(finding["observed"][0] - finding["exact"][0]) == 0.5


@pytest.mark.parametrize("arguments", [["--help"], ["compare", "--help"], ["list"], ["show", "cross_entropy"]])
def test_looking_around_imports_no_framework(arguments):
    check = "assert not {'torch', 'jax', 'paddle', 'matplotlib'} & set(sys.modules)"
    ran = command("-c", f"import sys; from oracle.cli.main import main; assert main({arguments}) == 0; {check}")
    assert ran.returncode == 0, ran.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("compare bce_logits", "did you mean 'bce_with_logits'"),
        ("compare", "no op to compare"),
        ("compare bce --dtype float33", "did you mean 'float32'"),
        ("compare bce --backend pytorch", "did you mean 'torch'"),
        ("compare bce --set reducton=sum", "did you mean 'reduction'"),
        ("compare bce --set reduction=max", "reduction must be"),
        ("compare gelu --set approximate=erf", "approximate must be"),
        ("compare bce --stric", "--strict"),
        ("compare bce --seed -1", "use 0 or more"),
        ("compare softmax --set dim=5", "no axis 5; use -2 to 1"),
        ("compare nll_loss --set target=-1", "no valid index"),
        ("compare nll_loss --set target=0.5", "no valid index"),
        ("compare ctc_loss --set blank=50", "no valid index"),
        ("compare ctc_loss --set input_lengths=900", "no valid index or length"),
        ("compare nll_loss --set ignore_index=99999999999999999999", "64 bits"),
        ("compare bce --watch", "no file of yours to watch"),
        ("compare bce --huge --inputs a.pt", "drop one"),
        ("compare bce --like=", "--like is empty"),
        ("gate --config=", "--config is empty"),
        ("compare bce --order 3", "use 1 or 2"),
        ("compare bce --like torch --like jax", "--like is given twice"),
        ("compare bce --like torch,jax", "takes one backend"),
        ("compare bce --inputs a.pt --inputs=b.pt", "--inputs is given twice"),
        ("compare bce --impl json:loads --rename input=a --rename input=b", "input is given twice"),
        ("gate --config a.toml --config b.toml", "--config is given twice"),
        ("compare bce --impl nowhere.py:loss", "nowhere.py"),
        ("compare bce --impl json:loss", "loss"),
        ("compare bce --backend jax", "nothing of bce was checked"),
        ("compare bce --json /", "it is a folder"),
        ("eval bce input=[0.5 target=1", "cannot read input"),
        ("eval bce input", "is not NAME=VALUE"),
        ("eval bce input=0.5", "missing target"),
        ("eval bce input=2 target=1", "input must be in"),
        ("eval bce input=[[0.5],[]] target=1", "is not a tensor"),
        ("eval cross_entropy input=[[0,1]] target=[2]", "with C = 2, or ignore_index, and holds 2"),
        ("eval cross_entropy input=[[[0,1,2],[0,1,2]]] target=[[0,1]]", "the classes are on axis 1"),
        ("eval softmax input=[1,2] dim=3", "has no dim 3; use -1 to 0"),
        ("atlas nowhere.json", "cannot read nowhere.json"),
    ],
)
def test_bad_usage_gets_one_line_and_exit_2(cli, arguments, message):
    ran = cli(*arguments.split())
    assert ran.code == 2 and ran.err.count("\n") == 1 and message in ran.err, ran


def test_a_missing_gpu_gets_one_line_and_exit_2(cli, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    ran = cli("compare", "relu", "--backend", "torch", "--device", "cuda", "--dtype", "float32")
    assert ran.code == 2 and ran.err.count("\n") == 1 and "--device cpu" in ran.err


def test_eval_gives_exact_results_as_strict_json(cli):
    ran = cli("eval", "bce_with_logits", "input=[0,-inf,NaN]", "target=(0, 1, 0,)", "reduction=None", "--json", "-")
    reference = ran.json["reference"]
    assert reference["value"] == [math.log(2), "inf", "nan"]
    assert (reference["grad:input"][:2], reference["hess:input"][0]) == ([0.5, -1], 0.25)
    assert {name: each["grad:input"][0] for name, each in ran.json["backends"].items()} == {"torch": 0.5, "jax": 0.5}


def test_eval_rounds_its_inputs_to_the_dtype(cli):
    ran = cli("eval", "relu", "input=0.1", "--dtype", "bfloat16", "--backend", "torch", "--json", "-")
    assert ran.json["reference"]["value"] == 0.10009765625


def test_list_gives_names_aliases_and_backends(cli):
    ops = {each["name"]: each for each in cli("list", "--json", "-").json["ops"]}
    assert "binary_cross_entropy_with_logits" in ops["bce_with_logits"]["aliases"]
    assert "jax" in ops["bce_with_logits"]["backends"] and "jax" not in ops["bce"]["backends"]
