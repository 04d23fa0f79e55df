"""The table of docs/architecture.md is the order in which folders may use each other."""

import ast
import graphlib
import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
PACKAGE = ROOT / "python/shardwright"
# They gather the public names, and so stand above everything.
ENTRANCES = {"__init__.py", "__main__.py", "_api.py"}
SOURCES = [path for path in sorted(PACKAGE.rglob("*.py")) if path.name not in ENTRANCES]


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


def imports_in(path):
    """Yields the full name of all that a file imports, also in functions and for annotations."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def file_of(name):
    """Returns the package's file that defines a full name. The entrances are left out."""
    parts = name.split(".")
    paths = (
        ROOT.joinpath("python", *parts[:end]).with_suffix(".py") for end in range(len(parts), 0, -1)
    )
    return next((path for path in paths if path in SOURCES), None)


def imported_by(path):
    return [file for file in map(file_of, imports_in(path)) if file is not None]


def uses_by_file():
    uses = {path: included_by(path) for path in (ROOT / "csrc/shardwright").glob("*/**/*.*")}
    return uses | {path: imported_by(path) for path in SOURCES}


def outside_of(*folders):
    return [path for path in SOURCES if path.relative_to(PACKAGE).parts[0] not in folders]


def test_a_folder_uses_only_those_listed_before_it():
    rows = rows_by_folder()

    def row_of(path):
        return next(rows[folder] for folder in path.parents if folder in rows)

    uses = uses_by_file()
    assert sum(map(len, uses.values())) > 1000
    wrong = [
        f"{path.relative_to(ROOT)} uses {used.relative_to(ROOT)}"
        for path, all_used in uses.items()
        for used in all_used
        if row_of(used) > row_of(path)
    ]
    assert not wrong


def test_no_files_use_each_other_in_a_circle():
    # The error lists the files of one circle.
    graphlib.TopologicalSorter(uses_by_file()).prepare()


def test_only_two_folders_import_hugging_face():
    wrong = [
        f"{path.relative_to(ROOT)} imports {name}"
        for path in outside_of("_hf", "_hosting")
        for name in imports_in(path)
        if name.partition(".")[0] in ("transformers", "peft", "trl", "accelerate")
    ]
    assert not wrong


def test_only_one_folder_names_what_is_private_in_torch():
    def attributes_in(path):
        nodes = ast.walk(ast.parse(path.read_text()))
        return (ast.unparse(node) for node in nodes if isinstance(node, ast.Attribute))

    wrong = {
        f"{path.relative_to(ROOT)} uses {private[0]}"
        for path in outside_of("_compat")
        for name in (*imports_in(path), *attributes_in(path))
        if (private := re.match(r"torch(\.\w+)*?\._[a-zA-Z]\w*", name))
    }
    assert not sorted(wrong)
