import pytest

from slurm_colo.watcher.observe.attribution import Occupants


@pytest.mark.parametrize(
    ("seen", "only"),
    [
        pytest.param({0: set(), 3: {1}}, True, id="at once on a GPU that was empty"),
        pytest.param({0: {2}, 3: set(), 3.5: {1}}, False, id="not just after another job"),
        pytest.param({0: {2}, 3: {1}}, False, id="not in the place of another"),
        pytest.param({0: {1, 2}, 3: {1}, 4: {1}}, True, id="a second after its neighbour left"),
        pytest.param({0: {1}, 3: {1, 2}}, False, id="not beside another"),
        pytest.param({0: {1}}, False, id="not at a watcher's first look"),
    ],
)
def test_a_reading_is_a_jobs_own(seen, only):
    occupants = Occupants()
    for now_s, present in seen.items():
        occupants.see(present, now_s)
    assert occupants.is_only(1, max(seen)) is only
