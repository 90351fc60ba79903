"""Each example runs, and learns. So do the code blocks of the two pages on frameworks."""

import re

import pytest
from framework_scripts import needs, run_scripts

from support import ROOT


def figures(name, what, *arguments, cwd):
    [printed] = run_scripts(ROOT / "examples" / name, *arguments, cwd=cwd)
    return [float(figure) for figure in re.findall(rf"{what} (\d+\.\d+)", printed)]


@needs("torch")
def test_language_model(tmp_path):
    (tmp_path / "book.txt").write_text("The ring turns, and the trainer never waits.\n" * 200)
    first, last = figures("language_model.py", "loss", "book.txt", "--steps", 40, cwd=tmp_path)
    assert last < first / 4


@needs("torch")
def test_puzzles(tmp_path):
    first, _, last = figures("puzzles.py", "loss", "--epochs", 3, cwd=tmp_path)
    assert last < first / 2


@needs("lightning")
def test_lightning_classifier(tmp_path):
    assert figures("lightning_classifier.py", "accuracy", cwd=tmp_path)[-1] > 0.9


def test_sweep(tmp_path):
    slow, fast = figures("sweep.py", "loss", 0.001, 0.1, cwd=tmp_path)
    assert fast < slow / 10


@needs("accelerate", "datasets", "jax", "lightning", "transformers")
@pytest.mark.parametrize("page", ["frameworks.md", "from-torch.md"])
def test_the_code_in_the_docs(tmp_path, page):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)
    (tmp_path / "page.py").write_text("\n".join([*blocks, "print('reached the end')"]))
    assert blocks
    assert "reached the end" in run_scripts("page.py", cwd=tmp_path)[0]
