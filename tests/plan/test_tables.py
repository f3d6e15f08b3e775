"""A workload folder and a trace of arrivals, as people save them."""

import pytest

from slurm_colo.model import ColoError
from slurm_colo.plan.folder import read_folder
from slurm_colo.plan.serving.arrivals import read_arrivals

RUNS = "run,time_s,gpu_util_pct,gpu_mem_mib\nr,0,50,900\nr,60,50,900\n"
JOBS = "job_id,name,submit_s,gpu_mem_mib,run\n1,my net,0.5,1000,r\n2,my net,7.5,1000,r\n"


def jobs(folder, text):
    (folder / "runs.csv").write_text(RUNS)
    (folder / "jobs.csv").write_text(text)
    return [job.request for job in read_folder(folder, 81920).jobs]


@pytest.mark.parametrize(
    "text",
    [
        "Jobs of March, all users\n\n" + JOBS,
        "sep=;\n" + JOBS.replace(",", ";").replace(".", ","),
        JOBS.replace(",", "\t"),
        JOBS.replace("my net", "my\N{NO-BREAK SPACE}net", 1),
        JOBS.replace("run\n", "run,note\n").replace(",r\n", ",r,a|b|c|d|e|f|g;h\0\n"),
    ],
)
def test_jobs_read_the_same(tmp_path, text):
    assert jobs(tmp_path, text) == jobs(tmp_path, JOBS)


def test_grouped_digits_are_named_as_the_fault(tmp_path):
    with pytest.raises(ColoError, match=r"line 2: gpu_mem_mib is '1,000'.*thousands"):
        jobs(tmp_path, JOBS.replace("1000", '"1,000"'))


def test_a_comma_in_a_lone_column_is_a_decimal_mark(tmp_path):
    (trace := tmp_path / "trace.csv").write_text("time_s\n1,5\n2,25\n4,0\n")
    assert read_arrivals(trace) == [0, 0.75, 2.5]


def test_a_run_is_found_however_each_file_stores_its_accents(tmp_path):
    composed, apart = "r\N{LATIN SMALL LETTER E WITH ACUTE}", "re\N{COMBINING ACUTE ACCENT}"
    (tmp_path / "runs.csv").write_text(RUNS.replace("\nr,", f"\n{composed},"))
    (tmp_path / "jobs.csv").write_text(JOBS.replace(",r\n", f",{apart}\n"))
    assert len(read_folder(tmp_path, 81920).jobs) == 2
