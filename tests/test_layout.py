"""Rules of the source's layout that the import contracts cannot state."""

import ast
from collections import Counter
from pathlib import Path

from scadapter.configs.dependence import STAGES
from scadapter.configs.registry import registered

ROOT = Path(__file__).parents[1]
FOLDERS = ("configs", "data", "models", "pipelines", "slurm", "scadapter")
TREES = {
    path.relative_to(ROOT): ast.parse(path.read_text())
    for folder in FOLDERS
    for path in (ROOT / folder).rglob("*.py")
}


def test_one_name_means_one_class():
    classes = (node for tree in TREES.values() for node in tree.body)
    names = Counter(node.name for node in classes if isinstance(node, ast.ClassDef))
    assert [name for name, count in names.items() if count > 1] == []


def test_no_code_compares_with_the_name_of_a_method():
    names = registered("method").names
    assert names == {"scadapter", "ip-adapter", "stydiff"}
    found = [
        f"{path}:{node.lineno}"
        for path, tree in TREES.items()
        for test in ast.walk(tree)
        if isinstance(test, ast.Compare | ast.MatchValue)
        for node in ast.walk(test)
        if isinstance(node, ast.Constant) and node.value in names
    ]
    assert found == []


def test_each_entry_of_stages_is_a_stage():
    entries = {path.stem for path in (ROOT / "pipelines/stages").glob("[!_]*")}
    assert entries == set(STAGES)
