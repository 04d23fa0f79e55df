"""Runs the manual's examples, follows its links, and holds its reference complete."""

import doctest
import os
import re
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import shardwright as sw
from doc_examples import FILES, given_to, write_files
from doc_shell import ROOT, run_shell
from ranks import on_ranks
from shardwright._cli.arguments import command_parser
from shardwright._plan.clusters import find_cluster

sys.path.append(str(ROOT / "tools"))

import manual_reference as reference
from manual_pages import DOCS, FENCE, all_pages, links_in, sections_of

BLOCKS = {page.stem: FENCE.findall(page.read_text()) for page in all_pages()}
# A block that begins with a file's name is that file, for the shell examples.
NAMED = re.compile(r"# (\w+\.(?:py|toml))\n")


def examples(*languages):
    """By a name such as "planner-2", which counts the page's examples in these languages."""
    found = {}
    for page, blocks in BLOCKS.items():
        texts = [text for kind, text in blocks if kind in languages and not NAMED.match(text)]
        found |= {f"{page}-{index + 1}": text for index, text in enumerate(texts)}
    return found


def examples_in_docstrings():
    found = {
        f"docstring-{name}": reference.docstring_of(name).example
        for name in reference.DIRECTIVE.findall((DOCS / "reference/python.md").read_text())
    }
    return {name: text for name, text in found.items() if not text.startswith("docs/")}


PYTHON = examples("python", "pycon") | examples_in_docstrings()
# test_cpp_api.py runs the example of the page on C++.
PAGES_WITH_SHELL = [page for page in BLOCKS if "sh" in dict(BLOCKS[page]) and page != "cpp"]


@pytest.fixture(scope="module")
def whole_pages():
    """The pages with their generated entries. An entry that lacks a part raises here."""
    return {page: reference.with_entries(page, page.read_text()) for page in all_pages()}


def test_every_example_is_of_a_kind_that_runs():
    assert len(BLOCKS) == len(all_pages()), "two pages have the same name"
    languages = {language for blocks in BLOCKS.values() for language, _ in blocks}
    assert languages == {"python", "pycon", "sh", "toml", "json", "text"}
    assert list(examples("toml")) == ["clusters-1"]


def test_links_lead_somewhere(whole_pages):
    anchors = {
        page: {section.anchor for section in sections_of(page, text)}
        for page, text in whole_pages.items()
    }
    broken = [
        f"{page.name} links to {target.name}#{anchor}"
        for page, text in whole_pages.items()
        for target, anchor in links_in(page, text)
        if not target.exists() or (anchor and anchor not in anchors[target])
    ]
    assert not broken


def test_the_readme_lists_every_page():
    readme = ROOT / "README.md"
    assert set(all_pages()) - {path for path, _ in links_in(readme, readme.read_text())} == {readme}


def test_every_public_name_has_an_entry_with_an_example(whole_pages):
    _, *parts = re.split(r"\n### `(\w+)`\n", whole_pages[DOCS / "reference/python.md"])
    assert sorted(parts[::2]) == sorted(sw.__all__)
    assert all("**Example:**" in entry for entry in parts[1::2])


def test_every_option_has_an_entry_with_an_example():
    page = DOCS / "reference/commands.md"
    asked_for = reference.DIRECTIVE.findall(page.read_text())
    for command, parser in reference.all_commands(command_parser()).items():
        entry = reference.with_entries(page, f"::: {command}") if command in asked_for else ""
        for flag in set(parser._option_string_actions) - {"-h", "--help"}:
            assert re.search(rf"^\|[^|]*`{flag}`.*\| \[.+\) \|$", entry, re.MULTILINE), command


@pytest.mark.parametrize(
    ("docstring", "message"),
    [
        ("", "no docstring"),
        ("Does.\n\nExample:\n    sw.plan_of(model)", "arguments differ"),
        ("Does.\n\nArgs:\n    model: It.", "no example"),
        ("Does.\n\nArgs:\n    model: It.\n\nExample: docs/concepts.md", "no example"),
        ("Does.\n\nArgs:\n    model: It.\n\nExample: docs/concepts.md#gone", "does not have"),
    ],
)
def test_an_incomplete_docstring_is_refused(monkeypatch, docstring, message):
    monkeypatch.setattr(sw.plan_of, "__doc__", docstring)
    with pytest.raises(reference.UndocumentedError, match=message):
        reference.with_entries(DOCS / "reference/python.md", "::: plan_of")


@pytest.mark.parametrize(
    "words",
    ["activation checkpointing", "gradient accumulation", "ZeRO", "Trainer", "LoRA", "Slurm"],
)
def test_a_heading_has_the_words_that_readers_search_for(whole_pages, words):
    titles = [own.title for page, text in whole_pages.items() for own in sections_of(page, text)]
    assert any(words.lower() in title.lower() for title in titles)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    return write_files(tmp_path_factory.mktemp("files"))


@pytest.fixture
def folder(files, tmp_path):
    for name in FILES:
        (tmp_path / name).symlink_to(files / name)
    for name in ("README.md", "examples", "recipes"):
        (tmp_path / name).symlink_to(ROOT / name)
    for blocks in BLOCKS.values():
        for _, text in blocks:
            if named := NAMED.match(text):
                (tmp_path / named[1]).write_text(text)
    return tmp_path


@pytest.mark.parametrize("name", PYTHON)
def test_python(name, folder):
    run_python(name=name, text=PYTHON[name], folder=folder)


@on_ranks(lambda name, text, **_: 1 if "dry_run_of" in text else 2 if name == "README-1" else 4)
def run_python(name, text, folder):
    names, before = {"sw": sw, "torch": torch}, os.getcwd()
    os.chdir(folder)
    try:
        names |= given_to(name)
        if text.startswith(">>>"):
            example = doctest.DocTestParser().get_doctest(text, names, name, name, 0)
            assert doctest.DocTestRunner().run(example).failed == 0
        else:
            exec(compile(text, name, "exec", dont_inherit=True), names)
        if isinstance(loss := names.get("loss"), torch.Tensor):
            assert loss.isfinite()
        dist.barrier()
    finally:
        sw.reset_auto_parallel_context()
        os.chdir(before)


def losses_in(text):
    lists = re.findall(r"^Losses: \[(.*)\]$", text, re.MULTILINE)
    return [float(number) for own in lists for number in own.split(",")]


@pytest.mark.parametrize("page", PAGES_WITH_SHELL)
def test_shell(page, folder, monkeypatch, capsys):
    """Runs a page's examples one after the other, as its reader would."""
    monkeypatch.chdir(folder)
    shown = "".join(text for language, text in BLOCKS[page] if language == "text")
    for text in (text for language, text in BLOCKS[page] if language == "sh"):
        # The README's examples take the real model.
        run_shell(text if page == "README" else re.sub(r"HuggingFaceTB/\S+", "my-model", text))
        for out in re.findall(r"shardwright train .*--out (\S+)", text.replace("\\\n", "")):
            assert Path(out, "model").is_dir()
    assert losses_in(capsys.readouterr().out) == pytest.approx(losses_in(shown), abs=2e-3)


def test_files(tmp_path):
    (tmp_path / "cluster.toml").write_text(examples("toml")["clusters-1"])
    assert find_cluster(tmp_path / "cluster.toml").name == "Our racks"
    (plan,) = examples("json").values()
    assert sw.Plan.from_json(plan).parallel == "tp=2"
