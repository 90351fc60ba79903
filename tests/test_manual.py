"""The manual's Python runs as it stands, and its links lead somewhere."""

import re

import numpy as np
import pytest

from support import ROOT, environment, run_python

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def code_in(page):
    return "\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE))


@pytest.mark.parametrize("page", [page for page in PAGES if code_in(page)], ids=lambda page: page.name)
def test_the_code_runs(page, tmp_path, serve):
    code, env = code_in(page), environment()
    if 'connect("maze"' in code:
        maze = tmp_path / "data" / "maze" / "train"
        maze.mkdir(parents=True)
        for field in ("inputs", "labels"):
            np.save(maze / f"all__{field}.npy", np.ones((200, 900), np.uint8))
        env["RINGFEED_ADDRESS"] = str(serve("maze=data/maze/train", cwd=tmp_path).address)
    assert run_python(f"{code}\nprint('reached the end')", cwd=tmp_path, env=env).endswith(
        "reached the end\n"
    )


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links_lead_somewhere(page):
    for path, heading in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if heading:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert heading in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]
