"""How long `shardwright plan` searches: python benchmarks/planner_speed.py CONFIGS

It plans each model in the folder on 8 to 16,384 H100s, and the largest at several depths. With
--architectures it plans those of `make models` instead, each at its default size, on 64 H100s.
"""

import argparse
import contextlib
import io
import json
import resource
import statistics
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import transformers
from transformers.models.auto import modeling_auto

from shardwright._cli.arguments import parse_arguments
from shardwright._cli.plan import run_plan_command
from shardwright._hf.causal_lm import find_config, position_limit
from shardwright._plan.forecast import as_table, in_bytes

RANK_COUNTS = (8, 72, 1024, 16384)


def planned(path: Path, rank_count: int, longest: int = 8192) -> Any:
    length = min(position_limit(find_config(str(path))) or longest, longest)
    sizes = ["--seq-len", str(length), "--global-batch", str(min(4 * rank_count, 2048))]
    words = ["plan", "--model", str(path), "--cluster", f"h100:{rank_count}", *sizes, "--json"]
    with contextlib.redirect_stdout(io.StringIO()) as output:
        run_plan_command(parse_arguments(words))
    return json.loads(output.getvalue())


def time_architectures(names: Sequence[str]) -> None:
    """Prints the processor's time for all of the command, but for starting Python."""
    seconds, refused = {}, 0
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "config.json")
        for name in names or sorted(modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES):
            started = time.process_time()
            try:
                transformers.CONFIG_MAPPING[name]().to_json_file(path)
                # Some models keep a few of their positions for padding.
                limit = position_limit(find_config(str(path)))
                verdict = planned(path, 64, min(4096, (limit or 8192) // 2))["parallel"]
                seconds[name] = time.process_time() - started
            except Exception as error:
                verdict, refused = f"no answer: {' '.join(str(error).split())[:150]}", refused + 1
            print(f"{name}: {time.process_time() - started:.1f} s, {verdict}", flush=True)
    slowest = max(seconds, key=seconds.__getitem__)
    print(
        f"{len(seconds)} answers, and {refused} refusals. The median took "
        f"{statistics.median(seconds.values()):.1f} s, and {slowest} {seconds[slowest]:.1f} s."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    given = parser.add_mutually_exclusive_group(required=True)
    given.add_argument("configs", type=Path, metavar="CONFIGS", nargs="?")
    given.add_argument("--architectures", metavar="NAME", nargs="*")
    if (options := parser.parse_args()).architectures is not None:
        time_architectures(options.architectures)
        return
    configs = {
        path: json.loads(path.read_text()) for path in sorted(options.configs.glob("*.json"))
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
