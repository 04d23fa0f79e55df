"""A few of the draws that `make draws` runs."""

import pytest

from draws import draw, rank_count_of, run_draw
from ranks import on_ranks

SEEDS = range(16)


def test_the_draws_cover_every_kind_of_parallelism():
    used = {key for seed in SEEDS for key, degree in draw(seed).degrees.items() if degree > 1}
    assert used == {"dp", "fsdp", "tp", "pp", "cp", "ep"}


@pytest.mark.sweep(6)
@pytest.mark.parametrize("seed", SEEDS)
@on_ranks(rank_count_of)
def test_a_draw_matches_one_process(seed):
    run_draw(seed)
