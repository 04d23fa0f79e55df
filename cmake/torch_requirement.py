"""Tells the build backend which torch a package needs: for a wheel, the one that built it."""

from collections.abc import Mapping
from importlib.metadata import version
from typing import Any


class Provider:
    _is_for_source = False

    def build_state(self, state: str) -> None:
        self._is_for_source = state == "sdist"

    def dynamic_metadata(self, settings: Mapping[str, Any], project: Any) -> dict[str, list[str]]:
        torch = settings["supported"]
        if not self._is_for_source:
            torch = "torch=={}.{}.*".format(*version("torch").split("."))
        return {"dependencies": [torch, *settings["others"]]}

    def dynamic_wheel(self, settings: Mapping[str, Any]) -> dict[str, bool]:
        return {"dependencies": True}
