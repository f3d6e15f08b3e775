import gzip
import json

import pytest
from click.testing import CliRunner
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from placement.placing import GIB, run

from slurm_colo.cli.main import main
from slurm_colo.config.placement import POLICY_NAMES
from slurm_colo.history.export import save_export
from slurm_colo.model import ColoError
from slurm_colo.plan.folder import read_folder

RUNS = "run,time_s,gpu_util_pct,gpu_mem_mib\n" + "".join(
    f"{name},{step * 15},{util},4096\n"
    for name, util in [("light", 30.5), ("heavy", 95)]
    for step in range(240)
)
HISTORY = "name,run\nsmall,light\nbig,heavy\n"
JOBS = """job_id,user,name,submit_s,gpus,gpu_mem_mib,run
1,ann,small,0,1,4096,light
2,ann,small,0,1,4096,light
3,bob,big,30,1,4096,heavy
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    (tmp_path / "colo.toml").write_text("")
    monkeypatch.setenv("COLO_CONFIG", str(tmp_path / "colo.toml"))
    folder = tmp_path / "<b>week"
    folder.mkdir()
    for name, text in {"runs": RUNS, "history": HISTORY, "jobs": JOBS}.items():
        (folder / f"{name}.csv").write_text(text)
    return folder


def plan(*arguments):
    return CliRunner().invoke(main, ["plan", *map(str, arguments)], catch_exceptions=False)


def figures(*arguments):
    result = plan(*arguments, "--json")
    assert result.exit_code == 0, result.stderr
    return json.loads(result.stdout)


def test_json(folder):
    result = figures(folder, "--gpu-mem", "80G", "--gpu-price", 1000)
    assert tuple(result["policies"]) == ("exclusive", "shards", *POLICY_NAMES[1:])
    assert result["bound_gpu_hours"] == pytest.approx(1.56)
    joint, exclusive = result["policies"]["joint"], result["policies"]["exclusive"]
    assert (joint["gpu_hours"], joint["peak_gpus"], joint["late_pct"]) == (2, 2, 0)
    assert (exclusive["gpu_hours"], exclusive["capital_cost"]) == (3, 3000)


def test_the_table_shows_waiting_on_a_fixed_cluster(folder):
    lines = plan(folder, "--gpus", 2, "--policy", "exclusive").stdout.splitlines()
    assert "Mean wait" in lines[2]
    assert lines[3].split()[:7] == ["exclusive", "2", "3", "1.92", "33.3%", "20", "min"]
    assert lines[4].split() == ["lower", "bound", "1.56", "1.00"]


def test_the_sites_settings_apply(folder):
    (folder.parent / "colo.toml").write_text("[placement]\nq_pct = 50\n")
    assert figures(folder, "--policy", "mean")["policies"]["mean"]["peak_gpus"] == 3


def test_only_restartable_jobs_borrow_and_only_where_the_site_lends(folder):
    (folder / "history.csv").unlink()
    (folder / "jobs.csv").write_text(
        JOBS.replace("bob,big,30", "bob,big,900").replace("heavy", "light")
    )

    def shared_pct(lend, *options):
        (folder.parent / "colo.toml").write_text(
            f"[slurm]\nlend = {lend}\n[history]\nmin_run_s = 60"
        )
        (folder / "runs.csv").write_text(RUNS.replace("30.5", "10"))
        found = figures(folder, "--policy=joint", "--memory=learned", *options)
        return found["policies"]["joint"]["shared_pct"]

    assert shared_pct("true", "--requeue-pct=100") > 0
    assert shared_pct("true") == shared_pct("false", "--requeue-pct=100") == 0


def test_a_run_that_holds_more_than_its_job_says_counts_at_that(folder):
    (folder / "runs.csv").write_text(RUNS.replace("4096", "50000"))
    found = figures(folder, "--policy=shards")
    assert found["policies"]["shards"]["peak_gpus"] == 3
    assert "3 job(s) have less gpu_mem_mib" in found["caveat"]


def test_placements_keep_ids_as_text(folder):
    (folder / "jobs.csv").write_text(JOBS.replace("\n3,", "\n=1+2,"))
    out = folder / "out.csv"
    plan(folder, "--policy", "joint", "--placements", out)
    assert out.read_text() == "job_id,gpu,start_s\n1,0,0\n2,0,0\n'=1+2,1,30\n"


@pytest.mark.parametrize(
    ("options", "finding"),
    [
        (["--gpu-price", 1000], "<b>2 GPUs</b> at their peak, against 3 without sharing"),
        (["--gpus", 2], "2 give without sharing, 20 min"),
        (["--policy", "exclusive"], "<b>3 GPUs</b> at their peak."),
    ],
)
def test_the_report_is_one_self_contained_page(folder, options, finding):
    plan(folder, "--report", folder / "plan.html", *options)
    page = (folder / "plan.html").read_text()
    assert finding in page
    assert "&lt;b&gt;week" in page
    assert page.count("<svg") == 2
    assert not any(text in page for text in ("<script", "src=", "href=", "nan"))


def test_an_export_and_the_sites_history_give_the_same_plan(folder, monkeypatch):
    starts = [0, 5000, 5000]
    runs = [run([30] * 40, started_s=at, job_id=str(number)) for number, at in enumerate(starts)]
    save_export(runs, folder / "history.jsonl")
    monkeypatch.setattr("slurm_colo.cli.plan.fetch_runs", lambda settings, all_users: runs)
    result = figures(folder / "history.jsonl")
    assert result == figures()
    assert [result["policies"][name]["peak_gpus"] for name in ("exclusive", "joint")] == [2, 1]


def test_a_run_that_shared_throughout_takes_its_programs_load(folder):
    runs = [run([30] * 40), *(run([None] * 40, started_s=5000 + n, job_id=str(n)) for n in (1, 2))]
    save_export(runs, folder / "history.jsonl")
    joint = figures(folder / "history.jsonl")["policies"]["joint"]
    assert (joint["peak_gpus"], joint["late_pct"]) == (1, 0)


@pytest.mark.parametrize(
    "save",
    [
        lambda text: gzip.compress(text.encode()),
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: text.replace("\n", "\r").encode(),
        lambda text: text.replace(",", "\t").encode("utf-16"),
        lambda text: ("sep=;\n" + text.replace(",", ";").replace(".", ",")).encode(),
        lambda text: ("Week 12\n\n" + text.upper().replace(",", " , ") + ",,\n\n").encode(),
        lambda text: text.replace("small", "petité").encode("cp1252"),
    ],
)
def test_files_as_people_save_them(folder, save):
    expected = figures(folder, "--policy", "joint")
    for path in folder.iterdir():
        path.write_bytes(save(path.read_text()))
    assert figures(folder, "--policy", "joint") == expected


def test_unknown_samples_and_gaps_are_not_idle(folder):
    (folder / "runs.csv").write_text(
        "run,time_s,gpu_util_pct,gpu_mem_mib\nheavy,0,,\n"
        "light,15,[N/A],1\nlight,0,40,1\nlight,30,60,1\nlight,75,20,1\n"
    )
    light, _, heavy = (job.trace.load for job in read_folder(folder, 80 * GIB).jobs)
    assert light == pytest.approx([0.4, 0.4, 0.6, 0.6, 0.6, 0.2])
    assert heavy.tolist() == [1]


@pytest.mark.parametrize(
    ("name", "old", "new", "message"),
    [
        ("jobs", "submit_s", "submit", "line 1: no column named submit_s"),
        ("jobs", "user", "name", "line 1: two columns"),
        ("jobs", "big,30", "big,-30", "line 4: submit_s is '-30'"),
        ("jobs", "big,30", "big,nan", "line 4: submit_s is 'nan'"),
        ("jobs", "30,1,", "30,1.5,", "line 4: gpus is '1.5'"),
        ("jobs", "4096,heavy", "99999,heavy", "line 4: the job needs 99999 MiB"),
        ("jobs", "heavy", "gone", "line 4: run 'gone' is not in runs.csv"),
        ("jobs", "\n2,", "\n1,", "line 3: job_id '1'"),
        ("jobs", ",4096,heavy", "", "line 4: 5 values under a header of 7"),
        ("jobs", JOBS.partition("\n")[2], "", "line 1: there are no jobs"),
        ("jobs", "big", "", "line 4: name is empty"),
        ("jobs", JOBS, JOBS.replace(",", ";").replace("4096", "4.096"), "line 2: gpu_mem_mib"),
        ("history", "light", "gone", "line 2: run 'gone'"),
        ("runs", "light,15,30.5", "light,15,130", "line 3: gpu_util_pct is '130'"),
        ("runs", "light,15,30.5", "light,15,30,5", "line 3: 5 values"),
        ("runs", "light,15,", "light,0,", "line 3: run 'light' has two samples"),
        ("runs", "light,15,", "light,1700000000,", "check its time_s"),
        ("runs", RUNS, "", "line 1: no column named run"),
    ],
)
def test_a_bad_file_gets_its_name_line_and_cause(folder, name, old, new, message):
    path = folder / f"{name}.csv"
    path.write_text(path.read_text().replace(old, new, 1))
    result = plan(folder)
    assert result.exit_code == 1
    assert str(path) in result.stderr
    assert message in result.stderr


def test_bad_options_are_refused_before_any_replay(folder):
    for arguments, message in [
        ([folder, "--placements", folder / "out.csv"], "--policy joint"),
        ([folder, "--report", folder / "no" / "plan.html"], "cannot write"),
        ([folder, "--report", folder / "jobs.csv"], "would overwrite"),
        ([folder, "--gpu-price", "nan"], "--gpu-price"),
        ([folder / "jobs.csv"], "folder that holds jobs.csv"),
        ([folder.parent], "has no runs.csv"),
    ]:
        result = plan(*arguments)
        assert (result.exit_code, result.stdout) == (1, "")
        assert message in result.stderr


@settings(
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
@given(st.integers(0, len(JOBS)), st.binary(max_size=6), st.booleans())
def test_a_damaged_file_is_read_or_refused_by_name(folder, at, noise, packed):
    data = gzip.compress(JOBS.encode(), mtime=0) if packed else JOBS.encode()
    (folder / "jobs.csv").write_bytes(data[:at] + noise + data[at + 1 :])
    try:
        assert read_folder(folder, 80 * GIB).jobs
    except ColoError as error:
        assert "jobs.csv" in str(error)
