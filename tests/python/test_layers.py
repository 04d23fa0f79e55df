"""The table of docs/architecture.md is the order in which folders may use each other."""

import ast
import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
# They gather the public names, and so stand above everything.
ENTRANCES = {"__init__.py", "__main__.py", "_api.py"}


def rows_by_folder():
    rows, parent = {}, ROOT
    lines = (ROOT / "docs/architecture.md").read_text().splitlines()
    for row, line in enumerate(lines):
        if not (cell := re.match(r"\| (&emsp;)?(`[^|]+/`) \|", line)):
            continue
        for name in re.findall("`(.+?)`", cell[2]):
            folder = parent / name if cell[1] else ROOT / name
            rows[folder] = row
        parent = parent if cell[1] else folder
    return rows


def included_by(path):
    names = re.findall(r'#include "(shardwright/\w+/.+)"', path.read_text())
    return [ROOT / "csrc" / name for name in names]


def imported_by(path):
    tree = ast.parse(path.read_text())
    tree.body = [one for one in tree.body if not ast.unparse(one).startswith("if TYPE_CHECKING")]
    return [
        ROOT.joinpath("python", *node.module.split("."), alias.name)
        for node in ast.walk(tree)
        if isinstance(node, ast.ImportFrom) and node.module.startswith("shardwright")
        for alias in node.names
    ]


def test_a_folder_uses_only_those_listed_before_it():
    rows = rows_by_folder()

    def row_of(path):
        return next(rows[folder] for folder in path.parents if folder in rows)

    uses = {path: included_by(path) for path in (ROOT / "csrc/shardwright").glob("*/**/*.*")}
    uses |= {
        path: imported_by(path)
        for path in (ROOT / "python").rglob("*.py")
        if path.name not in ENTRANCES
    }
    assert sum(map(len, uses.values())) > 1000
    wrong = [
        f"{path.relative_to(ROOT)} uses {used.relative_to(ROOT)}"
        for path, all_used in uses.items()
        for used in all_used
        if row_of(used) > row_of(path)
    ]
    assert not wrong
