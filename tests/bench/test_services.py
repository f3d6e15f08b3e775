"""Eight services of 18 GiB, replayed."""

import pytest

from colo_bench.services import replayed


@pytest.mark.parametrize(
    ("known", "swap_gib", "gpus"),
    [
        ("size and load", 80, 1),
        ("size and load", 64, 2),  # they would fill both the GPU and the host, and none could move
        ("nothing", 80, 4),  # each claims a whole GPU, and the host can back one more
    ],
)
def test_they_share_as_far_as_the_host_allows_and_none_is_harmed(known, swap_gib, gpus):
    outcome = replayed(0, known, swap_gib)
    assert outcome.peak_gpus == gpus
    assert not (outcome.failed | outcome.restarted | outcome.slowed).any()
