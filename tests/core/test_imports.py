import ast

from support import ROOT


def importers(folder, package):
    """The files under `folder` that import `package`, anywhere in them."""
    found = set()
    for path in (ROOT / folder).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
            names += [node.module or ""] if isinstance(node, ast.ImportFrom) else []
            if package in (name.partition(".")[0] for name in names):
                found.add(path.name)
    return found


def test_imports_run_one_way():
    assert importers("client", "ringfeed_server") == {"_embedded.py"}
    assert not importers("server", "ringfeed")
    assert not importers("shared", "ringfeed") | importers("shared", "ringfeed_server")
