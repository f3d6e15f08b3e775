import pytest

from slurm_colo.history.export import is_export, read_export, save_export
from slurm_colo.model import ColoError, ProfileKey, Run

# What the first release wrote. Every later one must read it: never edit this.
VERSION_1 = (
    '{"format":"slurm-colo-history","version":1}\n'
    '{"run_id":"a","key":{"uid":1000,"script":"/home/a/train.sh","arguments":"--lr 1",'
    '"gpu_model":"A100"},"started_s":1700000000.0,"duration_s":45.0,"interval_s":15.0,'
    '"util_pct":[12.5,null,100.0],"peak_mem_mib":4096,"source":"watcher","job_id":"12_3",'
    '"submitted_s":1699999990.0,"gpus":2,"out_of_memory_mib":null}\n'
    '{"runs":1}\n'
)
KEY = ProfileKey(1000, "/home/a/train.sh", "--lr 1", "A100")
RUN = Run("a", KEY, 1700000000, 45, 15, [12.5, None, 100], 4096, "watcher", "12_3", 1699999990, 2)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "history.jsonl"


def test_a_version_1_export_is_read(path):
    path.write_text(VERSION_1)
    assert list(read_export(path)) == [RUN]
    path.write_text(VERSION_1 * 2, encoding="utf-8-sig", newline="\r\n")
    assert list(read_export(path)) == [RUN, RUN]


@pytest.mark.parametrize("name", ["history.jsonl", "history.jsonl.gz"])
def test_an_export_is_private_and_comes_back_whole(tmp_path, name):
    assert save_export([RUN], path := tmp_path / name) == 1
    assert is_export(path)
    assert list(read_export(path)) == [RUN]
    assert path.stat().st_mode & 0o777 == 0o600


def test_a_failed_export_leaves_the_older_one(path):
    def runs():
        yield RUN
        raise ColoError("the dispatcher went away")

    path.write_text("older")
    with pytest.raises(ColoError):
        save_export(runs(), path)
    assert [file.read_text() for file in path.parent.iterdir()] == ["older"]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"version":1', '"version":2', "version 2.*upgrade"),
        ('{"runs":1}\n', "", "none is missing"),
        (VERSION_1, "", "export"),
        ("12.5", "125", "line 2"),
        ('"interval_s":15.0', '"interval_s":1e12', "line 2.*impossible duration"),
        ("4096", "1" + "0" * 19, "impossible size"),
        ("--lr 1", "x" * 9000, "bytes of names"),
    ],
    ids=range(7),
)
def test_a_bad_export_is_refused(path, old, new, message):
    path.write_text(VERSION_1.replace(old, new))
    with pytest.raises(ColoError, match=message):
        list(read_export(path))
