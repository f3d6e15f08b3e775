"""FireWorks follows its jobs with `squeue -p`, and takes one that is not listed there for lost."""

LAUNCH = """
import getpass, sys
from pathlib import Path
from fireworks import Firework, LaunchPad, ScriptTask, Workflow
from fireworks.user_objects.queue_adapters.common_adapter import CommonAdapter

adapter = CommonAdapter(
    "SLURM", queue="gpu", gres="gpu:1", rocket_launch="rlaunch -l $PAD singleshot",
    pre_rocket="#SBATCH --colo",
)
if sys.argv[1] == "count":
    print(adapter.get_njobs_in_queue(getpass.getuser()))
elif sys.argv[1] == "states":
    pad = LaunchPad.from_file("pad.yaml")
    print(*(pad.get_fw_by_id(each).state for each in pad.get_fw_ids()))
else:
    adapter.to_file("queue.yaml")
    pad = LaunchPad()
    pad.to_file("pad.yaml")
    pad.reset("", require_password=False)
    step = f"cd {Path.cwd()}; until [ -e go ]; do sleep 0.2; done; echo {{}} $COLO_GPU_UUIDS >>out"
    first = Firework(ScriptTask.from_str(step.format("first")))
    second = Firework(ScriptTask.from_str(step.format("second")), parents=[first])
    pad.add_wf(Workflow([first, second]))
"""


def test_a_workflow_runs_with_only_colo_added(cluster, monkeypatch):
    work = cluster.work
    (work / "store.json").write_text("{}")  # in place of a MongoDB server
    monkeypatch.setenv("MONGOMOCK_SERVERSTORE_FILE", str(work / "store.json"))
    (work / "FW_config.yaml").write_text(f"MONGOMOCK_SERVERSTORE_FILE: {work}/store.json\n")
    monkeypatch.setenv("FW_CONFIG_FILE", str(work / "FW_config.yaml"))
    monkeypatch.setenv("PAD", str(work / "pad.yaml"))
    (work / ".bash_profile").write_text(f'PATH="{cluster.out("printenv", "PATH").strip()}"\n')
    monkeypatch.setenv("HOME", str(work))  # its script is a login shell

    def fireworks(step):
        return cluster.out("python", "-c", LAUNCH, step).splitlines()[-1:]

    fireworks("add")
    for _ in range(2):
        (work / "go").unlink(missing_ok=True)
        cluster.out("qlaunch", "-l", "pad.yaml", "-q", "queue.yaml", "singleshot")
        job = cluster.job(cluster.out("squeue", "-h", "-o", "%i").strip()).wait_running()
        assert (job.shares, fireworks("count")) == (True, ["1"])
        (work / "go").touch()
        assert job.wait_ended() == "COMPLETED"
        cluster.wait(lambda: fireworks("count") == ["0"], "the job to leave the queue")
    assert fireworks("states") == ["COMPLETED COMPLETED"]
    lines = (work / "out").read_text().splitlines()
    assert [line.partition("GPU-")[:2] for line in lines] == [
        ("first ", "GPU-"),
        ("second ", "GPU-"),
    ]
