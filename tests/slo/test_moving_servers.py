import pytest

from slurm_colo.guard.giving_way import Serving, server_to_move

FIRST, SECOND, THIRD = (Serving(number, began_s=number, evictable=True) for number in (1, 2, 3))
HURT = FIRST._replace(missed_s=120, meets_alone=True)
SUSPICIOUS = FIRST._replace(missed_s=120, ever_on_time=True)


@pytest.mark.parametrize(
    "servers, moved",
    [
        ([HURT, SECOND, THIRD], 3),
        ([HURT, SECOND, THIRD._replace(evictable=False)], 2),
        ([HURT, SECOND._replace(evictable=False)], None),
        ([HURT._replace(missed_s=119), SECOND], None),
        ([HURT], None),
        ([HURT._replace(meets_alone=False, ever_on_time=True), SECOND], None),
        ([SUSPICIOUS, SECOND], 2),
        ([SUSPICIOUS, SECOND._replace(setbacks=1)], None),
        ([SUSPICIOUS._replace(ever_on_time=False), SECOND], None),
        ([FIRST, SECOND._replace(missed_s=120, ever_on_time=True)], 2),
    ],
)
def test_the_latest_server_moves_if_sharing_is_to_blame(servers, moved):
    assert server_to_move(servers, patience_s=120) == moved
