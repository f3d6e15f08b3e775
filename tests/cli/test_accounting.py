"""`colo plan` and `colo history import`, given what sacct prints."""

import json
import os
from dataclasses import replace

import pytest
from click.testing import CliRunner
from history.test_commands import ADMIN, ANN, BOB, site  # noqa: F401
from scheduler.queueing import job as queued

from slurm_colo.cli.main import main
from slurm_colo.slurm import sacct
from slurm_colo.slurm.identity import identify

HEADER = sacct.FIELDS.replace(",", "|")
START_S = 1_744_103_400


def job(number, uid=ANN, line="sbatch -p gpu --gres gpu:1 t.sh --lr 1", gpus=1, steps=((20, 9),)):
    """`steps`: each one's load and GiB. The first is the batch step; others last half the job."""
    start_s = START_S + 600 * number
    rows = [f"{number}|{number}|{uid}|{start_s}|3600||cpu=1,gres/gpu={gpus}|||/home/a|{line}"]
    for at, (util, gib) in enumerate(steps):
        name, size = f"{number}.{at - 1 if at else 'batch'}", f"{1800 if at else 3600}|{at + 1}"
        usage = f"cpu=00:50:00,gres/gpumem={gib}G,gres/gpuutil={util}"
        rows.append(f"{name}|{name}||{START_S}|{size}||{usage}|{usage}||")
    return rows


def listing(*jobs):
    return "\n".join([HEADER, *(row for each in jobs for row in each), ""])


def only_run(text):
    (run,) = sacct.read_runs(text.splitlines(), 0).values()
    return run


def plan(*arguments, status=0):
    result = CliRunner().invoke(main, ["plan", "--policy=joint", *arguments])
    assert result.exit_code == status, result.output
    return result.output


def test_load_and_memory_are_for_each_gpu_over_the_whole_job():
    run = only_run(listing(job(1, gpus=4, steps=[(0, 0), (160, 20)]), job(2, gpus=0)))
    assert (run.util_pct, run.peak_mem_mib, run.gpus) == ([40], 10240, 4)


@pytest.mark.parametrize(
    ("line", "command", "script", "arguments"),
    [
        ("sbatch -p gpu --exclusive -N1 t.sh --lr 1", "/home/a/t.sh", "python a.py", "--lr 1"),
        ("/usr/bin/sbatch --time=5 /x/t.sh a|b", "/x/t.sh", "python a.py", "a|b"),
        ("sbatch -G 1 --wrap python a.py --lr=1", "", "#!/bin/sh\npython a.py --lr=2", ""),
    ],
)
def test_a_later_job_of_the_same_script_finds_the_run(line, command, script, arguments):
    key = only_run(listing(job(1, line=line))).key
    later = replace(queued(2, uid=ANN), command=command, work_dir="/home/a")
    identity = identify(later, script, arguments, None)
    assert (identity.key.uid, identity.key.script) == (key.uid, key.script)
    assert identity.is_akin(key)


def test_a_plan_from_a_file_or_from_sacct_itself(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "jobs.txt").write_text(listing(*map(job, range(1, 9))))
    found = json.loads(plan("jobs.txt", "--json"))
    assert found["policies"]["joint"]["gpu_hours"] < 6
    assert "only one figure of load" in found["caveat"]
    (tmp_path / "sacct").write_text('#!/bin/sh\necho "$@" > asked; cat jobs.txt\n')
    (tmp_path / "sacct").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    assert json.loads(plan("--sacct=2025-04-01", "--json"))["policies"] == found["policies"]
    assert "--starttime=2025-04-01T00:00:00" in (tmp_path / "asked").read_text()


@pytest.mark.parametrize(
    ("text", "advice"),
    [
        (listing(job(1, steps=[(0, 0)])), "AutoDetect=nvml"),
        (listing(job(1, gpus=0)), "no job that ran on GPUs"),
        ("JobID  TRESUsageInAve\n---- ----\n1.batch cpu=00:50:+\n", "--parsable2"),
        ("JobID|Elapsed|TRESUsageInAve\n1.batch|10:00|gres/gpumem=1G\n", "add Start"),
    ],
)
def test_what_cannot_be_planned_is_told_the_way(tmp_path, text, advice):
    (tmp_path / "jobs.txt").write_text(text)
    assert advice in plan(str(tmp_path / "jobs.txt"), status=1)


def test_an_admin_seeds_every_users_history_with_jobstats_series(site, tmp_path):  # noqa: F811
    (tmp_path / "jobs.txt").write_text(listing(job(1), job(2, BOB), job(3, BOB, "srun --pty sh")))
    values = {"jobId": [2, 2, 0], "duty_cycle": [10, 90, 5], "memory_used_bytes": [2**30] * 3}
    result = [
        {
            "metric": {"__name__": f"nvidia_gpu_{name}", "instance": "n1", "ordinal": "0"},
            "values": [[START_S + 30 * at, str(value)] for at, value in enumerate(each)],
        }
        for name, each in values.items()
    ]
    (tmp_path / "series.json").write_text(json.dumps({"data": {"result": result}}))
    assert "only an admin" in site.run(ANN, "import jobs.txt", status=1)
    assert "Stored 1 run" in site.run(ANN, f"import jobs.txt --user {ANN}")
    assert "Stored 2 run(s), 1 there" in site.run(ADMIN, "import jobs.txt --series series.json")
    (run,) = json.loads(site.run(BOB, "show t.sh --json"))["runs"]
    assert (run["util_pct"], run["interval_s"], run["peak_mem_mib"]) == ([10, 90], 30, 1024)
