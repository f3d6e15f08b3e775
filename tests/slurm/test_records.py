import pytest
from hypothesis import given
from hypothesis import strategies as st

from slurm_colo.model import ColoError
from slurm_colo.slurm import records
from slurm_colo.slurm.identity import identify
from slurm_colo.slurm.reservations import Reservation, read_reservations


def job(**cells):
    row = dict.fromkeys(records.JOB_FIELDS, "")
    row |= {"JobID": "14", "JobArrayID": "14", "UserID": "7", "BatchFlag": "1", "WorkDir": "/w"}
    return records.read_job(row | cells)


def key(script, command="", arguments="", **cells):
    return identify(job(Command=command, **cells), script, arguments, None).key


@given(st.lists(st.text(st.characters(min_codepoint=1)).map("<{}>".format), min_size=2, max_size=2))
def test_no_text_can_break_a_listing(cells):
    lines = records.lines("{}|secret|{}|secret#\n".format(*cells) * 2, "secret")
    assert [records.row(line, "ab") for line in lines] == [dict(zip("ab", cells, strict=True))] * 2


def test_a_listing_cut_short_is_not_half_believed():
    with pytest.raises(ColoError):
        records.lines("1|s|2|s#\n3|s|", "s")


@pytest.mark.parametrize(
    ("text", "minutes"), [("5:00", 5), ("2:03:00", 123), ("1-00:00:00", 1440), ("UNLIMITED", None)]
)
def test_time_limits(text, minutes):
    assert job(TimeLimit=text).time_limit_min == minutes


@pytest.mark.parametrize("gres", ["gres:shard:g2:30,gres:nic:1", "gres/shard:g2=30"])
def test_each_release_spells_gres_its_own_way(gres):
    assert job(**{"tres-per-node": gres}).pinned_gpus == {2}


@pytest.mark.parametrize(
    ("state", "usable"),
    [("idle", True), ("mixed-", True), ("completing", True), ("idle*", False), ("draining", False)],
)
def test_nodes(state, usable):
    cells = "n1", state, "2/30/0/32", "1000", "300", "a100,ib", "gpu:g1:1(S:0),shard:g1:100(S:0)"
    ends = ("gpu:g1:1(IDX:1)", "a", "up"), ("", "b", "down"), ("", "c", "drain")
    rows = (dict(zip(records.NODE_FIELDS, cells + end, strict=True)) for end in ends)
    (node,) = records.read_nodes(rows)
    assert (node.partitions, node.held_whole, node.free_gpus) == ({"a", "c"}, {1}, 0)
    assert (node.usable, node.free_cpus, node.free_mem_mib, node.pool_gpus) == (
        usable,
        30,
        700,
        {1},
    )


def test_a_script_is_the_same_under_any_slurm_name_or_comments():
    old = key("#!/bin/sh\npython a.py\n", "/w/my job.sh --lr 1", "--lr 1", Name="x")
    new = key("#!/bin/sh\n#SBATCH --colo\n\npython  a.py", "/w/my job.sh", "--lr 1", Name="y")
    assert old == new
    assert old.script == "/w/my job.sh"


def test_other_arguments_or_an_edit_fall_back_to_the_same_script():
    keys = [key("a", "/w/j.sh", "1"), key("a", "/w/j.sh", "2"), key("b", "/w/j.sh", "1")]
    assert (len(set(keys)), len({k.script for k in keys})) == (3, 1)


def test_wrapped_commands_fall_back_only_to_the_same_program():
    small, large = key("python a.py --batch 8"), key("python a.py --batch=512 --amp")
    assert (small.script, small != large) == (large.script, True)
    others = [
        key("python b.py --batch 8"),
        key("python a.py --batch 8", WorkDir="/other"),
        key("torchrun --standalone a.py"),
        key("torchrun --standalone b.py"),
    ]
    assert len({k.script for k in (small, *others)}) == 5


def test_reservations():
    listing = (
        "ReservationName=my class StartTime=10 EndTime=70 Duration=00:01:00 Nodes=n[1-2] "
        "NodeCnt=2 CoreCnt=64 Features=(null) PartitionName=(null) Flags=MAINT,SPEC_NODES\n"
        "ReservationName=lic StartTime=5 EndTime=9 Duration=x Nodes=(null) NodeCnt=0 Flags=\n"
        "ReservationName=part StartTime=1 EndTime=2 Duration=x Nodes=n3 NodeCnt=1 Flags=FLEX "
        "  NodeName=n3 CoreIDs=0-3 TRES=cpu=4\n"
    )
    assert read_reservations(listing) == [
        Reservation("my class", 10, 70, frozenset(["n1", "n2"])),
        Reservation("lic", 5, 9, frozenset(), flexible=True),
        Reservation("part", 1, 2, frozenset(["n3"]), flexible=True, porous=True),
    ]
    assert read_reservations("No reservations in the system\n") == []
