"""How long `shardwright plan` searches: python benchmarks/planner_speed.py CONFIGS

It plans each model in the folder on 8 to 16,384 H100s, and the largest at several depths.
"""

import argparse
import contextlib
import io
import json
import resource
import tempfile
from pathlib import Path
from typing import Any

from shardwright._cli.arguments import parse_arguments
from shardwright._cli.plan import run_plan_command
from shardwright._plan.forecast import as_table, in_bytes

RANK_COUNTS = (8, 72, 1024, 16384)


def planned(path: Path, rank_count: int) -> Any:
    config = json.loads(path.read_text())
    length = min(config.get("max_position_embeddings") or config["n_positions"], 8192)
    sizes = ["--seq-len", str(length), "--global-batch", str(min(4 * rank_count, 2048))]
    words = ["plan", "--model", str(path), "--cluster", f"h100:{rank_count}", *sizes, "--json"]
    with contextlib.redirect_stdout(io.StringIO()) as output:
        run_plan_command(parse_arguments(words))
    return json.loads(output.getvalue())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("configs", type=Path, metavar="CONFIGS")
    configs = {
        path: json.loads(path.read_text())
        for path in sorted(parser.parse_args().configs.glob("*.json"))
    }
    rows = [["Model", "Ranks", "Search", "Step", "Plan"]]

    def add_row(name: str, path: Path, count: int) -> None:
        found = planned(path, count)
        verdict = f"{found['parallel']} {found['details']}" if found["fits"] else found["advice"]
        rows.append(
            [
                name,
                f"{count:,}",
                f"{found['search_seconds']:.2f} s",
                f"{found['step_seconds']:.2f} s",
                verdict,
            ]
        )

    for path in configs:
        for count in RANK_COUNTS:
            add_row(path.stem, path, count)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    largest = max(configs.values(), key=lambda own: own.get("hidden_size", 0))
    with tempfile.TemporaryDirectory() as folder:
        for depth in (63, 126, 252, 504):
            Path(folder, "deep.json").write_text(
                json.dumps({**largest, "num_hidden_layers": depth})
            )
            add_row(f"{depth} blocks", Path(folder, "deep.json"), RANK_COUNTS[-1])
    print("\n".join(as_table(rows, right=(1, 2, 3))))
    print(f"Before the deeper models, the process took at most {in_bytes(peak)}.")


if __name__ == "__main__":
    main()
