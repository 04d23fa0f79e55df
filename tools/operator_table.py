"""Writes the rule table into docs/operators.md. With --check, fails if the page is out of date."""

import re
import sys
from pathlib import Path

from shardwright import _C

PAGE = Path(__file__).resolve().parent.parent / "docs" / "operators.md"
MARK = "<!-- The rest is written by tools/operator_table.py. -->\n"


def base_name(name: str) -> str:
    """Strips an operator's overload, and the underscore of an in-place form."""
    return re.sub(r"(?<!_)_$", "", name.split(".")[0])


def table() -> str:
    families: dict[str, dict[str, dict[str, None]]] = {}
    for family, names, summary in _C.list_rules():
        row = families.setdefault(family, {}).setdefault(summary, {})
        # An overload is named only where the others have another rule.
        row.update(
            dict.fromkeys(
                name if name in ("max.dim", "min.dim", "div.Tensor_mode") else base_name(name)
                for name in names
            )
        )
    text = ""
    for family, rows in families.items():
        text += f"\n### {family}\n\n| Operators | Dimensions that may be split |\n|---|---|\n"
        for summary, operators in rows.items():
            text += f"| {', '.join(f'`{name}`' for name in operators)} | {summary} |\n"
    return text


if __name__ == "__main__":
    current = PAGE.read_text()
    wanted = current[: current.index(MARK)] + MARK + table()
    if "--check" not in sys.argv:
        PAGE.write_text(wanted)
    elif wanted != current:
        sys.exit(f"{PAGE.name} is out of date; run python tools/operator_table.py")
