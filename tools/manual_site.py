"""MkDocs' hooks: they fill in the reference, and bring in what lies outside docs/.

Pages link to the repository's files by their paths, so that they also read well without the site.
"""

import os
import re
import sys
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).parent))

from manual_pages import DOCS, FENCE_OR_LINK, ROOT, all_pages, links_in
from manual_reference import with_entries
from mkdocs.structure.files import File

_OUTER_PAGES = {"index.md": ROOT / "README.md", "changes.md": ROOT / "CHANGELOG.md"}
# A reader who searches is more likely to want a guide than the internals.
_SEARCH_BOOSTS = {"guides": 2, "architecture.md": 0.3, "changes.md": 0.3}
_LANGUAGES = {".py": "python", ".toml": "toml", ".cpp": "cpp", ".h": "cpp", ".json": "json"}


def _place_of(path: Path) -> str:
    """Returns where a file of the repository is, among the site's sources."""
    if path.is_relative_to(DOCS):
        return str(path.relative_to(DOCS))
    places = {page: place for place, page in _OUTER_PAGES.items()}
    return places.get(path, f"source/{path.relative_to(ROOT)}.md")


def _listing(path: Path) -> str:
    """Shows a file, or the text files of a folder, as a page that the search leaves out."""
    text = f"---\nsearch:\n  exclude: true\n---\n# {path.relative_to(ROOT)}\n"
    for file in sorted(path.iterdir()) if path.is_dir() else [path]:
        if file.suffix in _LANGUAGES or file.suffix in ("", ".txt"):
            text += f"\n## {file.name}\n" * path.is_dir()
            text += f"\n```{_LANGUAGES.get(file.suffix, 'text')}\n{file.read_text()}\n```\n"
    return text


def on_files(files: Any, config: Any) -> None:
    linked = {path for page in all_pages() for path, _ in links_in(page, page.read_text())}
    contents = {place: page.read_text() for place, page in _OUTER_PAGES.items()}
    for path in sorted(linked):
        if path.exists() and (place := _place_of(path)).startswith("source/"):
            contents[place] = _listing(path)
    for place, content in contents.items():
        files.append(File.generated(config, place, content=content))


def on_page_markdown(markdown: str, page: Any, **_: Any) -> str:
    place = page.file.src_uri
    source = _OUTER_PAGES.get(place, DOCS / place)
    if boost := _SEARCH_BOOSTS.get(Path(place).parts[0]):
        page.meta["search"] = {"boost": boost}

    def relinked(found: re.Match[str]) -> str:
        if not found[3]:
            return found[0]
        target = _place_of((source.parent / found[3]).resolve())
        return f"]({os.path.relpath(target, os.path.dirname(place) or '.')}{found[4] or ''})"

    return FENCE_OR_LINK.sub(relinked, with_entries(source, markdown))
