"""Draws who holds what under each kind of parallelism, into docs/pictures.

All text lies on the panels' own background, so a picture reads on a light and on a dark page.
"""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

PICTURES = Path(__file__).resolve().parent.parent / "docs" / "pictures"
DATA, WEIGHTS, RESULT, ABSENT = "#e07b1a", "#2f6fc4", "#2e9160", "#d5dae1"
SIDE, GAP, MARGIN, COLUMN, HEIGHT = 88, 12, 14, 146, 172


@dataclass(frozen=True)
class Tensor:
    """A square of bands, each of which has some cells. A rank holds those that `is_held` picks."""

    name: str
    note: str
    colour: str
    bands: int
    cells: tuple[int, int]
    is_held: Callable[[int, int, int], bool]


def batch(note: str, rows: range = range(4), tokens: range = range(8)) -> Tensor:
    return Tensor(
        "batch: 4 rows",
        note,
        DATA,
        4,
        (1, 8),
        lambda row, _, token: row in rows and token in tokens,
    )


def weights(
    note: str, layers: range = range(4), shard: int | None = None, half: int | None = None
) -> Tensor:
    def is_held(layer: int, row: int, column: int) -> bool:
        return layer in layers and shard in (None, row) and half in (None, column)

    return Tensor("weights: 4 layers", note, WEIGHTS, 4, (2, 2), is_held)


def experts(note: str, own: range) -> Tensor:
    return Tensor("experts: 4 in a layer", note, WEIGHTS, 4, (1, 4), lambda *at: at[2] in own)


def matrix(name: str, note: str, colour: str, row: int | None, column: int | None) -> Tensor:
    def is_held(_: int, cell_row: int, cell_column: int) -> bool:
        return row in (None, cell_row // 2) and column in (None, cell_column // 2)

    return Tensor(name, note, colour, 1, (4, 4), is_held)


def half_of(count: int, index: int) -> range:
    return range(index * count // 2, (index + 1) * count // 2)


def own_rows(index: int) -> Tensor:
    return batch(f"rows {2 * index} and {2 * index + 1}", half_of(4, index))


def _text(x: float, y: float, text: str, weight: str = "normal") -> str:
    return f'<text x="{x:g}" y="{y:g}" text-anchor="middle" font-weight="{weight}">{text}</text>'


def _draw_tensor(tensor: Tensor, middle: float, top: float) -> list[str]:
    rows, columns = tensor.cells
    band_height = (SIDE + 4) / tensor.bands
    width, height = SIDE / columns, (band_height - 4) / rows
    shapes = [_text(middle, top - 8, tensor.name), _text(middle, top + SIDE + 18, tensor.note)]
    for band in range(tensor.bands):
        for row in range(rows):
            for column in range(columns):
                x, y = middle - SIDE / 2 + column * width, top + band * band_height + row * height
                colour = tensor.colour if tensor.is_held(band, row, column) else ABSENT
                shapes.append(
                    f'<rect x="{x:g}" y="{y:g}" width="{width - 1:g}" height="{height - 1:g}" '
                    f'fill="{colour}"/>'
                )
    return shapes


def draw(panels: dict[str, list[Tensor]]) -> str:
    """Lays the ranks' panels out in rows of two."""
    column = COLUMN if max(map(len, panels.values())) == 2 else SIDE + 16
    width = column * max(map(len, panels.values())) + 2 * MARGIN
    shapes = []
    for index, (title, tensors) in enumerate(panels.items()):
        left, top = index % 2 * (width + GAP), index // 2 * (HEIGHT + GAP)
        shapes += [
            f'<rect x="{left}" y="{top}" width="{width}" height="{HEIGHT}" rx="8" fill="#eef1f5"/>',
            _text(left + width / 2, top + 22, title, "bold"),
        ]
        for place, tensor in enumerate(tensors):
            shapes += _draw_tensor(tensor, left + MARGIN + (place + 0.5) * column, top + 54)
    whole_width = min(len(panels), 2) * (width + GAP) - GAP
    whole_height = (len(panels) + 1) // 2 * (HEIGHT + GAP) - GAP
    opening = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{whole_width}" height="{whole_height}" '
        f'viewBox="0 0 {whole_width} {whole_height}" font-family="sans-serif" font-size="13" '
        'fill="#1f2328">'
    )
    return "\n".join([opening, *shapes, "</svg>\n"])


def two_ranks(holdings: Callable[[int], list[Tensor]]) -> dict[str, list[Tensor]]:
    return {f"rank {rank}": holdings(rank) for rank in range(2)}


def four_ranks(outer: str, holdings: Callable[[int, int], list[Tensor]]) -> dict[str, list[Tensor]]:
    return {
        f"rank {rank} ({outer} {rank // 2}, tp {rank % 2})": holdings(rank // 2, rank % 2)
        for rank in range(4)
    }


def pictures() -> dict[str, dict[str, list[Tensor]]]:
    all_rows, all_weights = batch("all rows"), weights("all weights")
    return {
        "one": {"one process": [all_rows, all_weights]},
        "dp": two_ranks(lambda rank: [own_rows(rank), all_weights]),
        "fsdp": two_ranks(lambda rank: [own_rows(rank), weights("a shard of each", shard=rank)]),
        "tp": two_ranks(lambda rank: [all_rows, weights("half of each matrix", half=rank)]),
        "pp": two_ranks(
            lambda rank: [
                batch("all rows, in turn"),
                weights(f"layers {2 * rank} and {2 * rank + 1}", half_of(4, rank)),
            ]
        ),
        "cp": two_ranks(
            lambda rank: [batch("half the tokens", tokens=half_of(8, rank)), all_weights]
        ),
        "ep": two_ranks(
            lambda rank: [
                own_rows(rank),
                experts(f"experts {2 * rank} and {2 * rank + 1}", half_of(4, rank)),
            ]
        ),
        "fsdp-tp": four_ranks(
            "fsdp",
            lambda fsdp, tp: [own_rows(fsdp), weights("a quarter of each", shard=fsdp, half=tp)],
        ),
        "mesh": four_ranks(
            "dp",
            lambda dp, tp: [
                matrix("x", "rows by dp", DATA, dp, None),
                matrix("w", "columns by tp", WEIGHTS, None, tp),
                matrix("x @ w", "both", RESULT, dp, tp),
            ],
        ),
    }


if __name__ == "__main__":
    for name, panels in pictures().items():
        (PICTURES / f"{name}.svg").write_text(draw(panels))
