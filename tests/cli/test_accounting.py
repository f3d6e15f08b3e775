"""`colo plan` and `colo history import`, given what sacct prints."""

import json
import os
from dataclasses import replace

import pytest
from click.testing import CliRunner
from history.test_commands import ADMIN, ANN, BOB, site  # noqa: F401
from scheduler.queueing import job as queued

from slurm_colo.cli.main import main
from slurm_colo.plan.gpu_sizes import smallest_mib
from slurm_colo.slurm import sacct, sacct_rows
from slurm_colo.slurm.identity import identify

HEADER = sacct_rows.FIELDS.replace(",", "|")
START_S = 1_744_103_400


def job(
    number,
    uid=ANN,
    line="sbatch -p gpu --gres gpu:1 t.sh --lr 1",
    gpus=1,
    steps=((20, 9),),
    gres="gres/gpu",
):
    """`steps`: each one's load and GiB. The first is the batch step; others last half the job."""
    start_s = START_S + 600 * number
    rows = [f"{number}|{number}|{uid}|{start_s}|3600||cpu=1,{gres}={gpus}|||t|/home/a|{line}"]
    for at, (util, gib) in enumerate(steps):
        name, size = f"{number}.{at - 1 if at else 'batch'}", f"{1800 if at else 3600}|{at + 1}"
        usage = f"cpu=00:50:00,gres/gpumem={gib}G,gres/gpuutil={util}"
        rows.append(f"{name}|{name}||{START_S}|{size}||{usage}|{usage}|||")
    return rows


def listing(*jobs):
    return "\n".join([HEADER, *(row for each in jobs for row in each), ""])


def only_run(text):
    (found,), _ = sacct.read(text.splitlines(), 0)
    return found.run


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
    found = json.loads(plan("jobs.txt", "--json", "--gpu-mem=80G"))
    assert found["policies"]["joint"]["gpu_hours"] < 6
    assert "only the peak load" in found["caveat"]
    (tmp_path / "sacct").write_text('#!/bin/sh\necho "$@" > asked; cat jobs.txt\n')
    (tmp_path / "sacct").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    assert (
        json.loads(plan("--sacct=2025-04-01", "--json", "--gpu-mem=80G"))["policies"]
        == found["policies"]
    )
    assert "--starttime=2025-04-01T00:00:00" in (tmp_path / "asked").read_text()


@pytest.mark.parametrize(
    ("text", "advice"),
    [
        (listing(job(1, steps=[(0, 0)])), "AutoDetect=nvml"),
        (listing(job(1, gpus=0)), "no job that ran on GPUs"),
        ("JobID  TRESUsageInAve\n---- ----\n1.batch cpu=00:50:+\n", "--parsable2"),
        ("JobID|Elapsed|TRESUsageInAve\n1.batch|10:00|gres/gpumem=1G\n", "add Start"),
        ('{\n  "meta": {\n    "plugin": {\n', "--parsable2"),
        ("JobID,Start,Elapsed,TRESUsageInAve\n1,3/4/2026 8:00,9:00,gres/gpumem=1G\n", "3/4/2026"),
    ],
)
def test_what_cannot_be_planned_is_told_the_way(tmp_path, text, advice):
    (tmp_path / "jobs.txt").write_text(text)
    assert advice in plan(str(tmp_path / "jobs.txt"), status=1)


def by_hand(*lines):
    """Each line is an id, its GPUs, its tasks, their mean GiB and their largest."""
    rows = ["JobID|Start|Elapsed|AllocTRES|NTasks|TRESUsageInAve|TRESUsageInMax"]
    for name, gpus, tasks, *sizes in map(str.split, lines):
        usages = [f"gres/gpumem={gib}G,gres/gpuutil=10" for gib in sizes] or ["", ""]
        rows.append(f"{name}|{START_S}|1:00:00|gres/gpu={gpus}|{tasks}|{'|'.join(usages)}")
    return "\n".join(rows)


@pytest.mark.parametrize(
    ("lines", "gib"),
    [
        (["1 1 0", "1.0 1 8 9 12"], 72),
        (["1 4 0", "1.0 4 4 20 50"], 50),
        (["1 4 0", "1.batch 4 1 0 0", *(f"1.{step} 1 1 30 30" for step in range(4))], 30),
        (["1 1 0", "1.0 1 1 10 10", "1.1 1 1 15 15"], 25),
        (["1.0 1 1 10 10", "1 1 0"], 10),
        (["1 1 0", "1 1 1 10 10"], 10),
        (["1 1 0", "1.batch 1 1 0 0"], None),
    ],
)
def test_memory_is_the_most_on_any_one_gpu(lines, gib):
    assert only_run(by_hand(*lines)).peak_mem_mib == (gib and 1024 * gib)


def test_a_bar_in_a_name_shifts_no_column():
    text = "JobID|JobName|Elapsed|AllocTRES|TRESUsageInAve\n1|a|b|c|10:00|gres/gpu=2|\n"
    assert (only_run(text).gpus, only_run(text).duration_s) == (2, 600)


def test_one_date_settles_the_order_of_day_and_month_in_all():
    lines = [f"{n};{n}/3/2026 8:00;10:00;gres/gpu=1;" for n in (4, 16)]
    (first, last), _ = sacct.read(["JobID;Start;Elapsed;AllocTRES;TRESUsageInAve", *lines], 0)
    assert last.run.started_s - first.run.started_s == pytest.approx(12 * 86400, abs=3600)


@pytest.fixture
def planned(tmp_path):
    def figures(jobs, *options):
        (tmp_path / "jobs.txt").write_text(listing(*jobs))
        return json.loads(plan(str(tmp_path / "jobs.txt"), "--json", *options))

    return figures


def test_each_model_is_planned_with_its_own_size(planned, tmp_path):
    models = "gres/gpu:v100", "gres/gpu:a100_80gb"
    jobs = [job(n, steps=[(20, 27)], gres=models[n % 2]) for n in range(40)]
    found = planned(jobs, "--gpu-mem=80G")
    small, large = (found["models"][name] for name in ("v100", "a100_80gb"))
    assert (small["gpu_mem_mib"], small["assumed"], large["assumed"]) == (32768, True, False)
    assert small["policies"]["joint"]["gpu_hours"] == 20 > large["policies"]["joint"]["gpu_hours"]
    assert found["policies"]["joint"]["gpu_hours"] == 20 + large["policies"]["joint"]["gpu_hours"]
    assert "v100=SIZE" in found["caveat"]
    assert "--gpu-model" in plan(str(tmp_path / "jobs.txt"), "--gpus=4", status=1)
    assert planned(jobs, "--gpus=4", "--gpu-model=v100")["same_wait"]["gpus"] == 3


@pytest.mark.parametrize(
    ("model", "gib"),
    [
        ("NVIDIA A100-SXM4-40GB", 40),
        ("NVIDIA H100 80GB HBM3", 80),
        ("nvidia_a100_80gb_pcie_1g.10gb", 10),
        ("NVIDIA RTX 6000 Ada Generation", 48),
        ("rtx2080ti", 11),
        ("NVIDIA L40S", 48),
        ("a100", 40),
        ("", 24),
    ],
)
def test_a_gpus_size_is_the_smallest_that_its_name_and_its_jobs_allow(model, gib):
    assert smallest_mib(model, [20_000] * 1000 + [70_000, 900_000]) == 1024 * gib


def test_peak_loads_give_a_range(planned):
    found = planned([job(n, steps=[(97, 6)]) for n in range(200)], "--gpu-mem=80G")
    lowest, highest = found["saved_range_pct"]
    assert lowest == found["policies"]["joint"]["gpu_hours_saved_pct"] == 0
    assert 30 < highest <= 50


def test_no_odd_job_stops_the_plan_or_goes_unmentioned(planned):
    again = [
        row.replace("|3600|", "|7200|").replace(str(START_S + 600), "1744200000") for row in job(1)
    ]
    jobs = [
        *(job(1), again, job(2, steps=[(20, 900)]), job(3, steps=[(0, 0)])),
        *(job(4, gres="gres/shard"), job(5, gpus=20_000), [job(6)[0].replace("|3600|", "|0|")]),
    ]
    found = planned(jobs, "--policy=exclusive")
    assert (found["jobs"], found["policies"]["exclusive"]["gpu_hours"]) == (4, 5)
    for words in "1 on shards", "1 of more than", "1 that did not run", "1 seem to", "only zeros":
        assert words in found["caveat"]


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
