"""group_ckpt_save_file: the names and ranks of a job's process groups, as JSON."""

import json
from collections.abc import Iterable, Sequence
from pathlib import Path

from shardwright._plan.plan import Plan, ranks_by_degree

FORMAT = "shardwright-groups"
VERSION = 1


def save_groups(path: str, plan: Plan, groups: Iterable[tuple[Sequence[int], str]]) -> None:
    """Writes the groups, each of which is given as its ranks and its backend.

    A group is named by the degrees along which its ranks differ, and by its first rank.
    """
    # Where each rank stands on each degree.
    places = {
        name: (rows.flatten().argsort() % rows.shape[1]).tolist()
        for name, rows in ranks_by_degree(plan).items()
    }
    lines = []
    for ranks, backend in sorted({(tuple(ranks), backend) for ranks, backend in groups}):
        axes = [name for name, own in places.items() if len({own[rank] for rank in ranks}) > 1]
        name = f"{'+'.join(axes) or 'alone'}:{len(ranks)}@{ranks[0]}/{backend}"
        lines.append("    " + json.dumps({"name": name, "ranks": ranks}))
    entries = ",\n".join(lines)
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(
        f'{{\n  "format": "{FORMAT}",\n  "version": {VERSION},\n  "parallel": "{plan.parallel}",\n'
        f'  "groups": [\n{entries}\n  ]\n}}\n',
        encoding="utf-8",
    )
