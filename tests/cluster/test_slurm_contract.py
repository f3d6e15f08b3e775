"""What callers may expect of the Slurm interface, through the commands and through pyslurm."""

import importlib.util
import logging
import os
import shutil
from dataclasses import replace

import pytest

from slurm_colo.model import ColoError
from slurm_colo.slurm import native
from slurm_colo.slurm.cluster import Cluster
from slurm_colo.slurm.request import Binding, read_request

HELD = "--colo --colo-mem=4G --hold"


@pytest.fixture
def inside(cluster, monkeypatch):
    """This process, with the sandbox's environment."""
    for pair in cluster.out("env", "-0").split("\0")[:-1]:
        monkeypatch.setenv(*pair.split("=", 1))


# Each pyslurm builds against one Slurm release, so it is tested only where somebody has one.
READERS = ["commands", *["pyslurm"] * bool(importlib.util.find_spec("pyslurm"))]


@pytest.fixture(params=READERS)
def slurm(request, inside, caplog):
    if request.param == "commands":
        yield Cluster()
        return
    try:
        slurm = native.NativeCluster()
    except ColoError as error:
        pytest.skip(f"this pyslurm does not fit the sandbox's Slurm: {error}")
    yield slurm
    assert not caplog.get_records("call"), "the commands answered in pyslurm's place"


def listed(slurm, job_id):
    return next((job for job in slurm.jobs() if job.job_id == job_id), None)


def test_a_waiting_job(cluster, slurm):
    script = cluster.script("true")
    options = "-c 3 --mem=2G -t 1-02:03:00 -J 'é|x y' -e err-%j.txt"
    submitted = cluster.submit(f"{HELD} {options} {script}")
    job = listed(slurm, submitted.id)
    assert (job.raw_id, job.array_id, job.uid) == (int(submitted.id), job.raw_id, os.getuid())
    assert (job.state, job.priority, job.name, job.batch) == ("PENDING", 0, "é|x y", True)
    assert job.reason.startswith("JobHeld")
    assert (job.cpus, job.mem_mib, job.time_limit_min) == (3, 2048, 26 * 60 + 3)
    assert (job.command, job.work_dir) == (str(script), str(cluster.work))
    assert read_request(job.comment).options.mem_mib == 4096
    assert (job.dependency, job.constraint, job.binding) == ("", "", None)


def test_the_queue_agrees_with_a_job_read_alone(cluster, slurm):
    running = cluster.submit("--colo --colo-mem=4G -c 2 --mem-per-cpu=300M", "sleep 300")
    running.wait_running()
    for options in (
        "--nice=7",
        "-n 2 -c 2 --mem-per-cpu=100M",
        f"-d afterok:{running.id}",
        f"-d afterany:{running.id}?afterok:{running.id}",
    ):
        cluster.submit(f"{HELD} {options}", "true")
    jobs = slurm.jobs()
    assert len(jobs) == 5
    for job in jobs:
        alone = Cluster().job(job.raw_id)
        assert sorted(job.dependency.split("?")) == sorted(alone.dependency.split("?"))
        assert job.pinned_gpus == alone.pinned_gpus
        worded = {name: getattr(alone, name) for name in ("dependency", "gres")}
        assert replace(job, **worded) == alone


def test_all_of_a_nodes_memory(cluster, slurm):
    assert listed(slurm, cluster.submit(f"{HELD} --mem=0", "true").id).mem_mib == 256 * 1024


def test_a_singleton_depends(cluster, slurm):
    cluster.submit(f"{HELD} -J one", "true")
    assert listed(slurm, cluster.submit(f"{HELD} -J one -d singleton", "true").id).dependency


@pytest.mark.parametrize("tasks", [range(1, 14, 3), [n * n for n in range(31)]])
def test_each_task_of_an_array_is_listed(cluster, slurm, tasks):
    array = cluster.submit(f"{HELD} --array={','.join(map(str, tasks))}%2", "true")
    jobs = slurm.jobs()
    assert sorted(job.job_id for job in jobs) == sorted(f"{array.id}_{task}" for task in tasks)
    assert {job.array_id for job in jobs} == {int(array.id)}


def test_a_long_array_with_a_step(cluster, slurm):
    """squeue 22.05 leaves out its last task until few are waiting."""
    array = cluster.submit(f"{HELD} --array=1-19:3", "true")
    tasks = {job.job_id for job in slurm.jobs()} | {f"{array.id}_19"}
    assert tasks == {f"{array.id}_{task}" for task in range(1, 20, 3)}


def test_ended_jobs_and_other_partitions_are_left_out(cluster, slurm):
    cluster.submit("--hold", "true")
    ended = cluster.submit(HELD, "true")
    ended.cancel()
    assert slurm.jobs() == []
    assert slurm.job(int(ended.id)).state == "CANCELLED"
    assert slurm.job(60_000_000) is None


def test_text_that_is_not_utf8_hides_no_job(cluster, slurm):
    job = cluster.submit(f"{HELD} -J caf\udce9", "echo \udce9")
    assert listed(slurm, job.id).name == "caf\ufffd"
    assert "echo \ufffd" in slurm.profile_key(listed(slurm, job.id), "", None).script


def test_the_history_key_comes_from_the_script(cluster, slurm):
    job = listed(slurm, cluster.submit(HELD, "python train.py --lr 3").id)
    key = slurm.profile_key(job, "", None)
    assert (key.script, key.arguments) == (f"python train.py (in {cluster.work})", "--lr 3")
    assert slurm.profile_key(job, "", "named").script == "named"


def test_a_bound_task_starts_on_its_gpu(cluster, slurm):
    with cluster.without("dispatcher"):
        array = cluster.submit("--colo --colo-mem=4G --array=0-2", "sleep 300")
        task = listed(slurm, f"{array.id}_0")
        assert task.parked(task.submit_s)
        binding = Binding("n2", (3,), 5, task.submit_s, "a test")
        slurm.bind(task, read_request(task.comment), binding)
        assert cluster.job(task.job_id).gpu() == ("n2", "3")
        running = listed(slurm, task.job_id)
        assert running.holds_nodes and running.binding == binding
        assert running.pinned_gpus == {3}
        assert sum(job.pending for job in slurm.jobs()) == 2
        nodes = {node.name: node for node in slurm.nodes()}
        assert nodes["n1"].free_cpus - nodes["n2"].free_cpus == running.cpus
        assert nodes["n2"].usable and nodes["n2"].pool_gpus == {0, 1, 2, 3}


@pytest.fixture
def fake_pyslurm(inside, tmp_path, monkeypatch, caplog):
    """Installs a pyslurm whose Jobs.load does what the test says."""
    release = ".".join(map(str, native.read_release(native.run("squeue", "--version"))))
    caplog.set_level(logging.INFO)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))

    def install(load="return {}", version=f"{release}.1", first=""):
        (tmp_path / "pyslurm.py").write_text(
            f"import ctypes, os\n{first}\n__version__ = {version!r}\n"
            f"class Jobs:\n    def load(): {load}\n"
        )
        importlib.invalidate_caches()

    return install


def test_a_matching_pyslurm_is_chosen(fake_pyslurm, caplog, monkeypatch):
    fake_pyslurm()
    slurm = native.connect()
    assert "using pyslurm" in caplog.text
    with monkeypatch.context() as patch:
        patch.setenv("PATH", "/nowhere")
        assert not shutil.which("squeue") and slurm.jobs() == []


@pytest.mark.parametrize(
    ("flaw", "words"),
    [
        ({"version": "19.5.0"}, "version 19.5.0, which is not for"),
        ({"first": "raise ImportError('libslurm.so.1')"}, "libslurm.so.1"),
        ({"first": "os._exit(1)"}, "its process ended"),
    ],
)
def test_an_unfit_pyslurm_is_passed_over(fake_pyslurm, caplog, flaw, words):
    fake_pyslurm(**flaw)
    assert type(native.connect()) is Cluster
    assert words in caplog.text


@pytest.mark.parametrize("load", ["os._exit(1)", "ctypes.PyDLL(None).sleep(600)", "return None"])
def test_the_commands_answer_when_pyslurm_dies_hangs_or_errs(cluster, fake_pyslurm, caplog, load):
    fake_pyslurm(load)
    job = cluster.submit(HELD, "true")
    slurm = native.NativeCluster(timeout_s=0.5)
    assert listed(slurm, job.id) and listed(slurm, job.id)
    assert caplog.text.count("pyslurm failed") == 1
