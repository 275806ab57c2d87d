import pytest


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


def test_a_flag_chooses_its_plot_which_names_the_file(cli, folder):
    ran = cli("plot", "relu", "--at", 1, "--backend", "torch", "--workers", 1)
    assert (ran.code, ran.out) == (0, "Wrote relu-landmark.png\n")
    assert (folder / "relu-landmark.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("", "no op to plot"),
        ("rellu", "did you mean 'relu'"),
        ("relu -o a.jpg", "end it with .png"),
        ("relu --range 1", "is not a range"),
        ("relu --kind heatmap --at 0", "--at is for the landmark plot"),
        ("relu elu --kind errors", "one op in one dtype"),
    ],
)
def test_bad_usage_exits_2_and_writes_nothing(cli, folder, words, cause):
    ran = cli("plot", *words.split())
    assert ran.code == 2
    assert cause in ran.err
    assert not list(folder.iterdir())
