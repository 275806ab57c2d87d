"""`scripts/setup`, with stand-ins for Python that note what they are asked to do."""

import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PYTHON = """#!/bin/sh
[ "$1" = -c ] && exit {too_old}
echo "$@" >>calls
[ "$2" != venv ] || {{ rm -rf .venv; mkdir -p .venv/bin; cp "$0" .venv/bin/python; }}
"""


def write_program(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    path.chmod(0o755)


@pytest.fixture
def setup(tmp_path):
    """Runs the script in a checkout whose .venv an old Python made."""
    shutil.copytree(ROOT / "scripts", tmp_path / "scripts")
    write_program(tmp_path / ".venv/bin/python", PYTHON.format(too_old=1))
    for name in ("pyproject.toml", ".venv/installed-torch", "calls"):
        (tmp_path / name).touch()

    def run(*, too_old=False, gpu=False):
        write_program(tmp_path / "bin/python", PYTHON.format(too_old=int(too_old)))
        write_program(tmp_path / "bin/nvidia-smi", f"#!/bin/sh\nexit {int(not gpu)}\n")
        write_program(tmp_path / "bin/uname", "#!/bin/sh\necho Linux\n")
        environment = {"PATH": f"{tmp_path / 'bin'}:/usr/bin:/bin", "PYTHON": "python"}
        ran = subprocess.run([tmp_path / "scripts/setup"], env=environment, capture_output=True, text=True)
        return ran, (tmp_path / "calls").read_text()

    return run


def test_too_old_a_python_is_refused_before_anything_is_changed(setup):
    ran, calls = setup(too_old=True)
    assert (ran.returncode, calls) == (2, "") and "needs Python 3.11" in ran.stderr


@pytest.mark.parametrize("gpu", [False, True])
def test_an_old_venv_is_made_anew_once_and_only_a_gpu_gets_the_cuda_build(setup, gpu):
    ran, calls = setup(gpu=gpu)
    assert ran.returncode == 0 and "-m venv --clear" in calls and ".[torch]" in calls
    assert ("+cpu" not in calls) == gpu
    assert setup(gpu=gpu)[1] == calls
