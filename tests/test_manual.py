"""The manual's snippets run, page by page. One that cannot has a "Not run" comment, and is only parsed."""

import ast
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import TESTS

from tensorshare.cli.parser import parser

ROOT = TESTS.parent
SNIPPET = re.compile(r"(<!-- Not run: [^\n]+ -->\n)?```(python|sh)\n(.*?)```", re.DOTALL)
PAGES = [
    page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if SNIPPET.search(page.read_text())
]
PRELUDE = "import subprocess\nimport tensorshare as ts\nlab = ts.Lab()\n"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_a_pages_snippets_run(page, tmp_path):
    parts = []
    for skipped, language, code in SNIPPET.findall(page.read_text()):
        if not skipped:
            parts.append(
                code if language == "python" else f"subprocess.run(['bash', '-ec', {code!r}], check=True)"
            )
        elif language == "python":
            ast.parse(code)
        else:
            for line in re.findall(r"(?m)^tensorshare (.*)", code):
                parser().parse_args(shlex.split(line, comments=True))
    if not parts:
        return
    shutil.copytree(TESTS / "scripts/manual", folder := tmp_path / "project")
    if page.stem == "tuning":
        (folder / "train_with_hydra.py").replace(folder / "train.py")
    (folder / "page.py").write_text("\n".join([PRELUDE, *parts]))
    environment = os.environ | {
        "XDG_DATA_HOME": str(tmp_path),
        "TMPDIR": str(tmp_path),
        "CUDA_VISIBLE_DEVICES": "",
    }
    environment["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    try:
        ended = subprocess.run([sys.executable, "page.py"], cwd=folder, env=environment, timeout=200)
    finally:
        subprocess.run(["tensorshare", "cancel", "--all"], env=environment, check=True)
    assert ended.returncode == 0
