"""One line of the doctor's report."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Finding:
    """A fault stops jobs here. A warning stops only some, and a note tells what could be added."""

    level: Literal["ok", "note", "warning", "fault"]
    text: str
    remedy: str = ""

    def __str__(self) -> str:
        line = f"  {self.level:<8} {self.text}"
        return f"{line}\n{'':<11}{self.remedy}" if self.remedy else line
