"""A save's metadata on thousands of simulated ranks."""

import pytest

from checkpoint_scale import LAYOUTS, save_cost


@pytest.mark.sweep(1)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_metadata_grows_no_faster_than_the_ranks(layout):
    small, large = (save_cost(rank_count, *LAYOUTS[layout]) for rank_count in (1024, 16384))
    small_bytes, large_bytes = (cost.message_bytes + cost.written_bytes for cost in (small, large))
    assert large_bytes < 16 * small_bytes
    assert large_bytes + large.held_bytes < 100e6
