"""Runs the examples of the README and the docs, each page in an empty folder.

A page's python blocks run last, in order, in one interpreter; one that starts with `# NAME.py` or `# NAME.toml` is
written to that file instead. Each `$` line of a console block must exit 0, or as its `# exits N` says.
"""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
BLOCK = re.compile(r"^```(python|console|toml)\n(.*?)^```", re.M | re.S)
PAGES = [page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if BLOCK.search(page.read_text())]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_run(page, tmp_path):
    environment = {**os.environ, "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}

    def run(command, code=0):
        done = subprocess.run(command, shell=True, cwd=tmp_path, env=environment, capture_output=True, text=True)
        assert done.returncode == code, f"{command}\n{done.stdout}\n{done.stderr}"

    program = []
    for language, text in BLOCK.findall(page.read_text()):
        if named := re.match(r"# ([\w/]+\.(?:py|toml))\n", text):
            (tmp_path / named[1]).write_text(text)
        elif language == "python":
            program.append(text)
        elif language == "console":
            for command, code in re.findall(r"^\$ (.*?)(?:# exits (\d))?$", text, re.M):
                run(command, int(code or 0))
    if program:
        (tmp_path / "page_examples.py").write_text("\n".join(program))
        run("python page_examples.py")
