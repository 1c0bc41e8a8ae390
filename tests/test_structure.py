"""The shape of the source, which keeps it readable."""

import ast
import graphlib
import re
from collections import Counter
from pathlib import Path

ROOT = Path(__file__).parents[1]
COMMAND_FOLDERS = {"mtlsgw.cli", "pki.cli"}
TREES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts): ast.parse(path.read_text())
    for package in ("mtlsgw", "pki")
    for path in (ROOT / package).rglob("*.py")
}
CLASSES = [
    (module, node)
    for module, tree in TREES.items()
    for node in tree.body
    if isinstance(node, ast.ClassDef)
]


def imports_of(tree):
    """Also those in functions, and those for type checking alone."""
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom):
            yield from (node.module, *(f"{node.module}.{alias.name}" for alias in node.names))
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


def test_no_modules_import_each_other_in_a_circle():
    graph = {module: set(imports_of(tree)) & TREES.keys() for module, tree in TREES.items()}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(TREES)


def test_a_package_has_few_enough_modules_to_take_in():
    sizes = Counter(module.rpartition(".")[0] for module in TREES if "__" not in module)
    assert {p: size for p, size in sizes.items() if size > 15}.keys() <= COMMAND_FOLDERS


def test_a_class_name_stands_for_one_thing():
    names = Counter(node.name for module, node in CLASSES if module.startswith("mtlsgw."))
    assert [name for name, count in names.items() if count > 1] == []


def test_every_public_class_says_what_it_is():
    public = [(module, node) for module, node in CLASSES if not node.name.startswith("_")]
    assert [f"{module}.{node.name}" for module, node in public if not ast.get_docstring(node)] == []


def test_the_reading_list_stays_short():
    page = ROOT / "docs" / "internals" / "reading-list.md"
    listed = re.findall(r"(?m)^\| \d+ \| \[[^]]+\]\(([^)]+)\)", page.read_text())
    lines = {Path(file).name: len((page.parent / file).read_text().splitlines()) for file in listed}
    assert 0 < len(listed) == len(lines) <= 15 and sum(lines.values()) <= 3500
    assert lines["pipeline.py"] < 300
