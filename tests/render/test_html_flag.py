import pytest

CHECK = '[[tool.oracle.check]]\nop = "relu"\nbackend = "torch"\ndtype = "float32"\n'
COMMANDS = [
    "compare relu --backend torch --dtype float32",
    "sweep relu --backend torch --dtype float16 --no-resume",
    "gate --config gate.toml",
]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "gate.toml").write_text(CHECK)
    return tmp_path


@pytest.mark.parametrize("command", COMMANDS)
def test_the_page_is_written_beside_clean_json(cli, folder, command):
    ran = cli(*command.split(), "--workers", 1, "--html", "out/page.html", "--json", "-")
    page = (folder / "out/page.html").read_text("utf-8")
    assert (ran.code, ran.json["passed"]) == (0, True)
    assert "<title>PASSED: relu" in page
    assert '"errors":[' in page
    assert f"python -m oracle {command} --workers 1 --html out/page.html" in page


@pytest.mark.parametrize("command", COMMANDS)
@pytest.mark.parametrize(
    ("flags", "cause"),
    [("--html -", "give --html a path"), ("--html .", "it is a folder"), ("--html a --json a", "already uses it")],
)
def test_a_bad_path_is_refused_before_the_run(cli, command, flags, cause):
    ran = cli(*command.split(), *flags.split())
    assert (ran.code, ran.out) == (2, "")
    assert cause in ran.err
