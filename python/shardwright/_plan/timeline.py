"""Shows when each rank of a pipeline does what, as numbers and as pictures."""

import json
import os
from pathlib import Path

from shardwright import _C
from shardwright._job.paths import local_path

_KINDS = {
    _C.Work.FORWARD: ("forward", "#9ecae1"),
    _C.Work.BACKWARD: ("backward", "#74c476"),
    _C.Work.INPUT_GRADIENT: ("input gradient", "#c7e9c0"),
    _C.Work.WEIGHT_GRADIENT: ("weight gradient", "#fdae6b"),
}
_LEFT, _WIDTH, _ROW, _LETTER = 56, 840, 26, 7


class Timeline:
    """Shows when each rank of a pipeline computes what, in one simulated or measured step.

    Get one from `timelines_of` or `PipelineSchedule.simulate`.

    Example:
        timeline: sw.Timeline = sw.PipelineSchedule.named("1f1b", 4, 8).simulate()
        assert timeline.makespan == 33
    """

    def __init__(self, handle: _C.Timeline) -> None:
        self._handle = handle

    @property
    def actions(self) -> list[list[tuple[str, float, float]]]:
        """For each rank, its actions with their start and their end."""
        return [
            [(str(timed.action), timed.start, timed.end) for timed in own]
            for own in self._handle.actions
        ]

    @property
    def makespan(self) -> float:
        """The time from the first action of any rank to the end of the last."""
        return self._handle.makespan()

    @property
    def longest_span(self) -> float:
        """The longest that a rank takes from its first action to the end of its last: the time of
        a step if ranks do not wait for each other between steps."""
        return self._handle.longest_span()

    @property
    def bubble_rate(self) -> float:
        """The share of the makespan in which even the busiest rank waits."""
        return self._handle.bubble_rate(self.makespan)

    @property
    def peak_activations(self) -> list[float]:
        """The most memory that each rank keeps. A measured timeline has none."""
        return self._handle.peak_activations

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the timeline to a file.

        Args:
            path: A name that ends in .svg gives a picture, and one in .json a trace for Perfetto.
        """
        writers = {".svg": self._to_svg, ".json": self._to_trace}
        if (suffix := Path(path).suffix.lower()) not in writers:
            raise ValueError(f"a timeline is saved as .svg or .json, not as {os.fspath(path)}")
        local_path(path).write_text(writers[suffix](), encoding="utf-8")

    def _to_trace(self) -> str:
        events: list[dict[str, object]] = []
        for rank, own in enumerate(self._handle.actions):
            track = {"pid": 1, "tid": rank + 1}
            events.append(
                {"ph": "M", "name": "thread_name", "args": {"name": f"rank {rank}"}, **track}
            )
            for timed in own:
                # Whole microseconds, or rounding could make neighbours overlap.
                start, end = round(timed.start * 1e6), round(timed.end * 1e6)
                what = {"name": str(timed.action), "cat": _KINDS[timed.action.work][0]}
                events.append({"ph": "X", **what, "ts": start, "dur": end - start, **track})
        return json.dumps({"traceEvents": events, "displayTimeUnit": "ms"})

    def _to_svg(self) -> str:
        ranks = self._handle.actions
        scale = _WIDTH / (self.makespan or 1)
        shapes = []
        for rank, own in enumerate(ranks):
            top = 6 + rank * _ROW
            shapes.append(f'<text x="6" y="{top + 16}">rank {rank}</text>')
            for timed in own:
                left, width = _LEFT + timed.start * scale, (timed.end - timed.start) * scale
                shapes.append(_box(left, top, width, timed.action))
        bottom, left = 22 + len(ranks) * _ROW, _LEFT
        used = {timed.action.work for own in ranks for timed in own}
        for name, colour in (_KINDS[work] for work in _KINDS if work in used):
            shapes.append(
                f'<rect x="{left}" y="{bottom - 10}" width="12" height="12" fill="{colour}"/>'
                f'<text x="{left + 16}" y="{bottom}">{name}</text>'
            )
            left += 30 + _LETTER * len(name)
        shapes.append(
            f'<text x="{_LEFT + _WIDTH}" y="{bottom}" text-anchor="end">makespan '
            f"{self.makespan:.4g}, bubble rate {self.bubble_rate:.1%}</text>"
        )
        start = (
            f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_LEFT + _WIDTH + 6} '
            f'{bottom + 8}" font-family="sans-serif" font-size="12">'
        )
        background = '<rect width="100%" height="100%" fill="white"/>'
        return "\n".join([start, background, *shapes, "</svg>", ""])


def _box(left: float, top: float, width: float, action: _C.Action) -> str:
    box = (
        f'<rect x="{left:.1f}" y="{top}" width="{width:.1f}" height="{_ROW - 3}" '
        f'fill="{_KINDS[action.work][1]}" stroke="white"><title>{action}</title></rect>'
    )
    fitting = [
        text for text in (str(action), str(action.micro_batch)) if _LETTER * len(text) < width
    ]
    if not fitting:
        return box
    middle = f'x="{left + width / 2:.1f}" y="{top + 16}" text-anchor="middle" font-size="10"'
    return f"{box}<text {middle}>{fitting[0]}</text>"
