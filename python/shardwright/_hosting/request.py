"""What a script or a command line has asked of a hosted trainer."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

from shardwright._plan.options import Options
from shardwright._plan.plan import Plan


@dataclass(frozen=True)
class Request:
    parallel: str | Plan
    global_batch: int | None
    options: Mapping[str, Any]
    """The keywords of parallelize."""

    def __post_init__(self) -> None:
        if not isinstance(self.parallel, str | Plan):
            raise TypeError(
                f"parallel is a string such as 'dp=2,tp=2', or a Plan, not {self.parallel!r}"
            )
        rows = self.global_batch
        if rows is not None and (type(rows) is not int or rows < 1):
            raise ValueError(f"global_batch is a positive number of rows, not {rows!r}")
        known = {field.name for field in fields(Options) if not field.kw_only}
        if unknown := set(self.options) - known:
            raise TypeError(f"parallelize has no option '{min(unknown)}'")
        if Options(**self.options).loss_fn is not None:
            raise ValueError("a trainer takes no loss_fn. Override its compute_loss instead.")

    def _given(self) -> dict[str, Any]:
        values = {"parallel": self.parallel, "global_batch": self.global_batch, **self.options}
        defaults = {"parallel": "auto", **vars(Options())}
        return {name: value for name, value in values.items() if value != defaults.get(name)}

    def under(self, command: "Request") -> "Request":
        """Returns the script's request, with what `shardwright run` has been given besides."""
        own, given = self._given(), command._given()
        for name in own.keys() & given.keys():
            if own[name] != given[name]:
                raise ValueError(
                    f"the script asks for {name}={own[name]!r}, but the command line for "
                    f"{given[name]!r}. Remove one of them."
                )
        joined = own | given
        return Request(joined.pop("parallel", "auto"), joined.pop("global_batch", None), joined)
