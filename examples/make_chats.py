"""Writes chats.json and held-out.json in ShareGPT's format, from Python's own docstrings."""

import importlib
import inspect
import json
import random
from collections.abc import Iterator
from pathlib import Path

MODULES = "base64 calendar difflib heapq inspect json random shutil statistics textwrap typing"
HELD_OUT = 16


def chats() -> Iterator[dict[str, object]]:
    for module in map(importlib.import_module, MODULES.split()):
        for name, function in inspect.getmembers(module, inspect.isfunction):
            text = inspect.getdoc(function)
            if text and not name.startswith("_") and function.__module__ == module.__name__:
                question = f"What does {module.__name__}.{name} do in Python?"
                turns = [{"from": "human", "value": question}, {"from": "gpt", "value": text}]
                yield {"conversations": turns}


records = list(chats())
random.Random(0).shuffle(records)
Path("held-out.json").write_text(json.dumps(records[:HELD_OUT], indent=1))
Path("chats.json").write_text(json.dumps(records[HELD_OUT:], indent=1))
