"""The training steps' times over the limit, as a bar chart in SVG."""

from collections.abc import Mapping

# The name of a rival for each kind of parallelism, its label and its colour.
_SERIES = [
    ("{}", "Shardwright, shared memory", "#1f6fb2"),
    ("{} on Gloo", "Shardwright, Gloo", "#8fbde2"),
    ("PyTorch's {}", "PyTorch, Gloo", "#b5b5b5"),
]
_KINDS = ("tp", "fsdp", "dp")
_BAR, _GAP, _PANEL, _LEFT, _TOP = 16, 12, 380, 50, 56


def _text(x: float, y: float, words: str) -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}">{words}</text>'


def _box(x: float, y: float, width: float, colour: str) -> str:
    return (
        f'<rect x="{x:.0f}" y="{y:.0f}" width="{width:.0f}" height="{_BAR - 2}" fill="{colour}"/>'
    )


def _panel(ratios: Mapping[str, float], size: str, left: int, bottom: int) -> list[str]:
    values = [[ratios[f"{size} {name.format(kind)}"] for name, _, _ in _SERIES] for kind in _KINDS]
    scale = (_PANEL - 2 * _LEFT) / max(map(max, values))
    shapes = [_text(left, _TOP - 12, f"{size.capitalize()} model: step time over the limit")]
    for row, (kind, own) in enumerate(zip(_KINDS, values, strict=True)):
        top = _TOP + row * (len(_SERIES) * _BAR + _GAP)
        shapes.append(_text(left - 36, top + 1.75 * _BAR, kind))
        for index, (value, (_, _, colour)) in enumerate(zip(own, _SERIES, strict=True)):
            y = top + index * _BAR
            shapes += [_box(left, y, value * scale, colour)]
            shapes += [_text(left + value * scale + 5, y + _BAR - 4, f"{value:.2f}")]
    limit = f"M{left + scale:.0f} {_TOP - 4}V{bottom}"
    return [*shapes, f'<path d="{limit}" stroke="black" stroke-dasharray="3"/>']


def steps_as_svg(ratios: Mapping[str, float]) -> str:
    bottom = _TOP + len(_KINDS) * (len(_SERIES) * _BAR + _GAP) - _GAP
    shapes = ['<rect width="100%" height="100%" fill="white"/>']
    for index, (_, label, colour) in enumerate(_SERIES):
        x = _LEFT + index * 220
        shapes += [_box(x, 6, _BAR, colour), _text(x + _BAR + 6, _BAR + 2, label)]
    for index, size in enumerate(("small", "medium")):
        shapes += _panel(ratios, size, _LEFT + index * _PANEL, bottom)
    frame = f'width="{2 * _PANEL}" height="{bottom + 8}" font-family="sans-serif" font-size="12"'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {frame}>', *shapes, "</svg>\n"])
