"""shardwright calibrate"""

from argparse import Namespace

from shardwright._cli.printing import say, warn
from shardwright._job.errors import RunError, expect_writable
from shardwright._job.launcher import is_first_rank, is_in_job
from shardwright._job.local_ranks import launch
from shardwright._plan.forecast import as_table, in_seconds
from shardwright._train.calibration import calibrate
from shardwright._train.rank_options import check_ranks


def run_calibrate_command(arguments: Namespace, words: list[str]) -> int:
    rank_count, device_type = check_ranks(arguments.nproc, arguments.device)
    if is_first_rank():
        expect_writable(arguments.out)
    if not is_in_job() and rank_count > 1:
        return launch(words, rank_count, 0, warn)
    cluster, timings, _ = calibrate(device_type, arguments.rounds, say)
    if cluster is None:
        return 0
    try:
        arguments.out.write_text(cluster.to_toml(), encoding="utf-8")
    except OSError as error:
        raise RunError(f"cannot write {arguments.out}: {error.strerror}.") from error
    rows = [
        [probe, parallel, in_seconds(measured), in_seconds(predicted)]
        for probe, parallel, measured, predicted in timings
    ]
    say("\n".join(as_table([["Probe", "Plan", "Measured", "Predicted"], *rows], right=(2, 3))))
    say(f"Wrote {arguments.out}. Pass it as --cluster, or set SHARDWRIGHT_CLUSTER to it.")
    return 0
