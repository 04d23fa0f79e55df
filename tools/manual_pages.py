"""Reads the manual's pages: their headings, their code and their links."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
DOCS = ROOT / "docs"
FENCE = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
_FENCE_OR_HEADING = re.compile(rf"{FENCE.pattern}|^#+ ([^\n]*)", FENCE.flags)
# Code comes first, so that what only looks like a link within it is passed over.
FENCE_OR_LINK = re.compile(rf"{FENCE.pattern}|\]\((?!https:)([^)#]*)(#[^)]*)?\)", FENCE.flags)


@dataclass(frozen=True)
class Section:
    """A heading, and the text up to the next one."""

    page: Path
    title: str
    text: str

    def code(self, *languages: str) -> str:
        return "".join(code for kind, code in FENCE.findall(self.text) if kind in languages)

    @property
    def anchor(self) -> str:
        return re.sub(r"[^\w -]", "", self.title.lower()).replace(" ", "-")


def all_pages() -> list[Path]:
    """Lists the pages, with the guides first because those have the best examples."""
    pages = [*sorted(DOCS.glob("guides/*.md")), *sorted(DOCS.rglob("*.md"))]
    return [*dict.fromkeys(pages), ROOT / "README.md", ROOT / "CHANGELOG.md"]


def sections_of(page: Path, text: str) -> list[Section]:
    headings = [found for found in _FENCE_OR_HEADING.finditer(text) if found[3]]
    ends = [found.start() for found in headings[1:]] + [len(text)]
    return [
        Section(page, found[3], text[found.end() : end])
        for found, end in zip(headings, ends, strict=True)
    ]


def links_in(page: Path, text: str) -> Iterator[tuple[Path, str]]:
    """Yields the file and the anchor of each link that stays within the repository."""
    for match in FENCE_OR_LINK.finditer(text):
        if (path := match[3]) is not None:
            yield (page.parent / path).resolve() if path else page, (match[4] or "#")[1:]
