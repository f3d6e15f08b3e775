import gzip
import json
from datetime import UTC, datetime

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from slurm_colo.history.importers import read_log
from slurm_colo.history.importers.log import Hints
from slurm_colo.history.importers.runs import choose, to_runs
from slurm_colo.history.importers.source import MAX_MIB, Source
from slurm_colo.model import ColoError, ProfileKey

SMI_HEADER = "timestamp, index, utilization.gpu [%], utilization.memory [%], memory.used [MiB]\n"
SMI_ROWS = """\
2025/03/14 10:00:00.100, 0, 0 %, 0 %, 500 MiB
2025/03/14 10:00:00.102, 1, 90 %, 40 %, 12000 MiB
2025/03/14 10:00:05.100, 0, [N/A], [N/A], 700 MiB
2025/03/14 10:00:05.103, 1, 70 %, 30 %, 12500 MiB
2025/03/14 10:00:10.100, 0, 30 %, 5 %, 600 MiB
2025/03/14 10:00:10.102, 1, 80 %, 35 %, 12100 MiB
"""
SMI = SMI_HEADER + SMI_ROWS
SMI_FOUND = {"0": (3, 15, 700), "1": (3, 80, 12500)}

DMON = """\
#Date       Time        gpu     sm    mem     fb
#YYYYMMDD   HH:MM:SS    Idx      %      %     MB
 20250314   10:00:00      0     20     90   1000
 20250314   10:00:00      1      -      -    300
#Date       Time        gpu     sm    mem     fb
#YYYYMMDD   HH:MM:SS    Idx      %      %     MB
 20250314   10:00:02      0     40     90   2000
 20250314   10:00:02      1      -      -    300
"""
DCGMI = """\
#Entity   GPUTL   GRACT   FBUSD
ID                        MB
GPU 1     N/A     0.250   900
GPU-I 0   N/A     0.500   100
GPU 1     N/A     0.750   950
"""
WANDB = [
    {"system.gpu.0.gpu": 20, "system.gpu.0.memory": 99, "system.gpu.0.memoryAllocated": 25},
    {"system.disk": 40, "system.memory": 80},
    {"system.gpu.0.gpu": 40.0, "system.gpu.0.memory": 99, "system.gpu.0.memoryAllocated": 50},
]


def source(text):
    return Source(text if isinstance(text, bytes) else text.encode(), modified_s=1.7e9)


def found(text, **hints):
    traces = read_log(source(text), Hints(**hints)).traces
    return {
        t.gpu: (len(t.util_pct), t.mean_util_pct and round(t.mean_util_pct, 6), t.peak_mem_mib)
        for t in traces
    }


def notes(text, **hints):
    return "\n".join(read_log(source(text), Hints(**hints)).notes)


def runs(text, gpus=(), **hints):
    log = choose(read_log(source(text), Hints(**hints)), gpus)
    return to_runs(log, source(text), ProfileKey(1, "name"), Hints(**hints))


def without(text, *columns):
    rows = (enumerate(line.split(", ")) for line in text.splitlines())
    return "".join(", ".join(c for at, c in row if at not in columns) + "\n" for row in rows)


def jsonl(records):
    return "".join(json.dumps({**r, "_runtime": 30 * n}) + "\n" for n, r in enumerate(records))


def series(name, values, start=0, **labels):
    points = [[1.7e9 + 15 * n, str(value)] for n, value in enumerate(values, start)]
    return {"metric": {**({"__name__": name} if name else {}), **labels}, "values": points}


def prometheus(*result, indent=None):
    answer = {"status": "success", "data": {"resultType": "matrix", "result": result}}
    return json.dumps(answer, indent=indent)


SAME_AS_SMI = {
    "as written": SMI,
    "no header": SMI_ROWS,
    "no units": SMI.replace(" %", "").replace(" MiB", ""),
    "no header or units": without(SMI_ROWS, 3).replace(" %", "").replace(" MiB", ""),
    "no timestamps": without(SMI, 0),
    "no index": without(SMI, 1),
    "no header or index": without(SMI_ROWS, 1),
    "header for each round": "".join(
        without(SMI_HEADER + "".join(SMI_ROWS.splitlines(True)[n : n + 2]), 0, 1) for n in (0, 2, 4)
    ),
    "header only later": SMI_ROWS + SMI_HEADER,
    "cut in a row": SMI + "2025/03/14 10:00:15.100, 0, 9",
    "cut in the last cell": SMI + "2025/03/14 10:00:15.100, 0, 99 %, 9 %, 60",
    "cut in the unit": SMI + "2025/03/14 10:00:15.100, 0, 99 %, 9 %, 600 M",
    "appended after a kill": SMI.replace(
        "\n2025/03/14 10:00:10.100", "\n2025/0" + SMI_HEADER + "2025/03/14 10:00:10.100"
    ),
    "a time missing": SMI.replace("2025/03/14 10:00:10.100", ""),
    "a constant is no index": without(SMI_ROWS, 1).replace("\n", ", 4\n"),
    "zeros after a crash": SMI + "\0" * 50,
    "no last line end": SMI.rstrip(),
    "crlf": SMI.replace("\n", "\r\n"),
    "cr": SMI.replace("\n", "\r"),
    "bom": SMI.encode("utf-8-sig"),
    "utf-16": SMI.encode("utf-16"),
    "cp1252": ("Messung für März\n" + SMI).encode("cp1252"),
    "semicolons": SMI.replace(", ", ";"),
    "tabs": SMI.replace(", ", "\t"),
    "spaces": SMI.replace(", ", "  "),
    "quoted": "".join('"' + line.replace(", ", '","') + '"\n' for line in SMI.splitlines()),
    "trailing separator": SMI.replace("\n", ",\n"),
    "upper case": SMI.upper(),
    "titles and totals": "GPU utilization\nInterval,5\n\n" + SMI + ",,,,\nTotal,,270,110,38400\n",
    "driver's message": SMI + "Unable to determine the device handle for GPU 0000:3B:00.0\n",
    "decimal commas": SMI.replace(", ", ";").replace("12500", "12500,0"),
    "mixed units": SMI.replace("12000 MiB", "11.5 GiB"),
}


@pytest.mark.parametrize("form", SAME_AS_SMI)
def test_nvidia_smi_logs_as_people_save_them(form):
    assert found(SAME_AS_SMI[form]) == SMI_FOUND


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Time,GPU Util (%),GPU Memory (GB)\n0,20,1.5\n5,40,2\n", (2, 30, 2048)),
        ("t;gpuUtil;memUsedMiB\n0;20,5;1024\n5;39,5;2048\n", (2, 30, 2048)),
        ("GPU Load (%)\n20\n40\n", (2, 30, None)),
        ("Fri Mar 14 10:00:00 2025\tNVIDIA A100 80GB\t30 %\n", (1, 30, None)),
        ('time,util,memory used\ns,%,MiB\n0,20,"1,024"\n5,40,"2,048"\n', (2, 30, 2048)),
        ("gpu_load,gpu_mem_bytes\n0.2,1073741824\n0.4,2.147483648e9\n", (2, 30, 2048)),
        ("gpu_util,gpu_mem\n20,1073741824\n40,2147483648\n", (2, 30, 2048)),
        ("gpu_util_pct,mem_used_pct,mem_total_gib\n20,10,8\n40,25,8\n", (2, 30, 2048)),
        ("utilization.gpu,memory.free,memory.total\n20,7168,8192\n40,6144,8192\n", (2, 30, 2048)),
        ("index,cpu_util,gpu_util\n0,99,20\n1,99,40\n", (2, 30, None)),
        ("gpu0_util,gpu0_mem_mb\n20,1024\n40,2048\n", (2, 30, 2048)),
        ("gpu_util_pct,gpu_memory_pct\n0.2,50\n0.4,50\n", (2, 0.3, None)),
        ("utilization.gpu [%], utilization.memory [%]\n20 %, 9 %\n40 %, 9 %\n", (2, 30, None)),
        ("gpu_util,mem_mib\n,1024\nNaN,-\n-1,n/a\n30,2147483634\n", (4, 30, 1024)),
        ("utilization.gpu [%], memory.used [MiB]\n[N/A], 9 MiB\n", (1, None, 9)),
        ("utilization.gpu [%]\n[Not Supported]\n", (1, None, None)),
        ("util_pct,Mem Used (MB)\n%,MB\n20,1024\n40,2048\n", (2, 30, 2048)),
        ("20 %\n40 %\n", (2, 30, None)),
        ("20 %, 81920 MiB, 2048 MiB\n40 %, 81920 MiB, 2048 MiB\n", (2, 30, 2048)),
        ("0 %, 7990 MiB, 10 MiB\n60 %, 1000 MiB, 7000 MiB\n", (2, 30, 7000)),
    ],
)
def test_names_and_units(text, expected):
    assert found(text) == {"0": expected}


@pytest.mark.parametrize(
    ("text", "message", "hints", "expected"),
    [
        ("20, 45\n40, 50\n", "column 1, 2.*--columns", {"columns": ("util", "-")}, (2, 30, None)),
        ("1 %, 20 %\n2 %, 40 %\n", "--columns", {"columns": ("-", "util")}, (2, 30, None)),
        ("9 %, 7000 MiB, 999 MiB\n", "free", {"columns": ("util", "mem", "-")}, (1, 9, 7000)),
        ("a,b\n1,20\n2,40\n", "among a, b.*--columns", {"columns": ("-", "util")}, (2, 30, None)),
        ("util,util\n5,20\n5,40\n", "both", {"columns": ("-", "util")}, (2, 30, None)),
        ("gpu,mem_mib\n30,9\n", "index or util", {"columns": ("util", "mem_mib")}, (1, 30, 9)),
        ("cpu,util,mem_mb\n1,30,9\n", "host's", {"columns": ("-", "util", "-")}, (1, 30, None)),
        ("gpu_util\n0\n1\n", "--util-unit", {"util_unit": "fraction"}, (2, 50, None)),
        (
            "utilization.gpu [%]\n0.2\n0.4\n",
            "--util-unit",
            {"util_unit": "fraction"},
            (2, 30, None),
        ),
        ("util,gpu_mem\n30,12.5\n", "--mem-unit", {"mem_unit": "gib"}, (1, 30, 12800)),
        ("util;mem_mib\n30;1.024\n", "line 2.*--decimal", {"decimal": ","}, (1, 30, 1024)),
        ("util;mem_mib\n30,0;1.024,0\n", "line 2.*--decimal", {"decimal": ","}, (1, 30, 1024)),
        ("util\tmem_mib\n29,5\t9\n", "line 2.*--decimal", {"decimal": ","}, (1, 29.5, 9)),
        ("29,5 %\t9 MiB\n", "'29,5 %'.*--decimal", {"decimal": ","}, (1, 29.5, 9)),
        ("time,util\n59:58.5,20\n00:03.5,40\n", "--interval", {"interval_s": 5}, (2, 30, None)),
        ("util\n20\n250\n40\n", "line 3.*'250'.*--skip", {"skip_bad_lines": True}, (2, 30, None)),
        ("t,util\n0,20\n1\n2,40\n", "line 3.*1 cells", {"skip_bad_lines": True}, (2, 30, None)),
        ("time,util\nearly,20\nlate,40\n", "line 2.*--interval", {"interval_s": 1}, (2, 30, None)),
        ("time,util\n10:00,20\n10:00,40\n", "--gpu-count", {"gpu_count": 1}, (2, 30, None)),
    ],
)
def test_an_unclear_file_names_the_option_that_settles_it(text, message, hints, expected):
    with pytest.raises(ColoError, match=message):
        found(text)
    assert found(text, **hints) == {"0": expected}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no table of samples"),
        (SMI_HEADER, "no table of samples"),
        (SMI + without(SMI, 3), "line 8: the columns change"),
        ('util,note\n5,"open\n6,a\n7,b\n', "line 2.*never closed"),
        ("time,util\n13/01/2025 10:00,5\n01/14/2025 10:00,5\n", "have the day first"),
        ("time,util\n2025-01-13 10:00,5\n10:01,5\n", "only some of its times have a date"),
        (b"PK\x03\x04", "save the table as CSV"),
        ("# gpu  pid  type  sm  mem\n0  77  C  50  5\n", "pmon"),
        ("#Entity  POWER  TMPTR\nGPU 0  70.1  50\n", "neither utilization nor memory"),
        ('{"loss": 0.5}\n', "no GPU metrics"),
        ('{"util": 5}\n{"util": \n{"util": 7}\n', "line [34]: broken JSON"),
        ('{"status": "error", "errorType": "x", "error": "too many points"}', "too many points"),
        (prometheus(), "no series"),
        (prometheus(series("", [5])), "--columns"),
    ],
)
def test_refusals_name_the_cause(text, message):
    with pytest.raises(ColoError, match=message):
        found(text)


def test_what_was_assumed_or_left_out_is_said():
    assert "--columns timestamp,index,utilization.gpu,-,memory.used" in notes(SMI_ROWS)
    assert "read as 2 GPUs" in notes(without(SMI, 1))
    assert "line 8, the last" in notes(SAME_AS_SMI["cut in a row"])
    assert "fraction" in notes("gpu_util\n0.5\n")
    assert "--gpu-mem" in notes(jsonl(WANDB))
    assert "if it is torch_mem" in notes("util,torch_mem\n5,900\n")
    assert notes(SMI) == ""


def rounds(lost=(), stalled=()):
    """Forty rounds of four GPUs without an index."""
    lines, time_s = ["timestamp,util,mem_mib"], 1.7e9
    for row in range(160):
        time_s += (1 if row % 4 == 0 else 0.002) + 2 * (row in stalled)
        if row not in lost:
            lines.append(f"{time_s:.3f},{row % 4 * 10},{row % 4 * 1000}")
    return "\n".join(lines) + "\n"


@pytest.mark.parametrize(
    ("text", "samples"),
    [(rounds(), 40), (rounds(stalled=(1, 41, 46, 157)), 40), (rounds(lost=(42,)), 39)],
    ids=["steady", "stalls", "lost row"],
)
def test_gpus_without_an_index_are_never_mixed(text, samples):
    assert found(text) == {str(gpu): (samples, gpu * 10, gpu * 1000) for gpu in range(4)}


def test_turns_without_index_or_time_need_the_count():
    text = "util,mem_mib\n" + "90,12000\n0,3\n" * 5
    with pytest.raises(ColoError, match=r"every 2 rows.*--gpu-count"):
        found(text)
    assert found(text, gpu_count=2) == {"0": (5, 90, 12000), "1": (5, 0, 3)}


def test_hosts_keep_their_gpus_apart():
    assert found("host,gpu,util\nn1,0,10\nn2,0,30\nN1,0.0,20\n").keys() == {"n1/0", "n2/0"}


def test_dmon():
    assert found(DMON) == {"0": (2, 30, 2000), "1": (2, None, 300)}
    assert runs(DMON, ["0"])[0].interval_s == 2
    assert found("# gpu  sm  mem\n# Idx  %  %\n  0  50  9\n") == {"0": (1, 50, None)}


def test_dcgmi_dmon_uses_engine_activity_where_utilization_is_unknown():
    assert found(DCGMI) == {"1": (2, 50, 950), "GPU-I0": (1, 50, 100)}


def test_wandb_gives_memory_as_a_share_or_in_bytes():
    assert found(jsonl(WANDB) + '{"system.gpu.0.g') == {"0": (2, 30, None)}
    assert found(json.dumps(WANDB, indent=1), gpu_mem_mib=8192) == {"0": (2, 30, 4096)}
    with_bytes = [{**WANDB[0], "system.gpu.0.memoryAllocatedBytes": 2**30}]
    assert found(jsonl(with_bytes)) == {"0": (1, 20, 1024)}


def test_wandb_csv():
    text = ",system.gpu.0.gpu,system.gpu.1.gpu,_runtime\n0,0.5,20,2\n1,,,3\n2,0.5,40,4\n"
    assert found(text) == {"0": (2, 0.5, None), "1": (2, 30, None)}
    chart = (
        '"Relative Time (Process)","a - system/gpu.0.gpu","a - system/gpu.0.gpu__MAX"\n30,20,99\n'
    )
    assert found(chart) == {"a/0": (1, 20, None)}


def test_wandb_says_which_gpu_was_the_programs():
    record = {"system.gpu.0.gpu": 99, "system.gpu.1.gpu": 20, "system.gpu.process.1.gpu": 20}
    assert [run.util_pct for run in runs(jsonl([record] * 2))] == [[20, 20]]


@pytest.mark.parametrize("indent", [None, 2])
def test_prometheus_joins_queries_and_the_series_of_one_gpu(indent):
    text = prometheus(
        series("DCGM_FI_DEV_GPU_UTIL", [20, "NaN"], gpu="0", pod="a"),
        series("DCGM_FI_DEV_GPU_UTIL", [40], start=2, gpu="0", pod="b"),
        series("DCGM_FI_DEV_GPU_UTIL", [1], gpu="1"),
        series("DCGM_FI_DEV_MEM_COPY_UTIL", [99], gpu="1"),
        indent=indent,
    ) + prometheus(series("DCGM_FI_DEV_FB_USED", [100, 300, 200], gpu="0"), indent=indent)
    assert found(text) == {"0": (3, 30, 300), "1": (1, 1, None)}
    unnamed = prometheus(series("", [0.25]))
    assert found(unnamed, columns=("DCGM_FI_PROF_GR_ENGINE_ACTIVE",)) == {"0": (1, 25, None)}


@pytest.mark.parametrize(
    ("name", "first", "second"),
    [
        ("timestamp", "2025/03/14 23:59:58.000", "2025/03/15 00:00:03.000"),
        ("timestamp", "2025-03-14T10:00:00Z", "2025-03-14T11:00:05+01:00"),
        ("timestamp", "03/04/2025 11:59:58 PM", "04/04/2025 12:00:03 AM"),
        ("timestamp", "03/04/2025 23:59:58", "03/05/2025 00:00:03"),
        ("date", "Fri Mar 14 10:00:00 UTC 2025", "Fri Mar 14 10:00:05 UTC 2025"),
        ("date,time", "14.03.2025,10:00:00", "14.03.2025,10:00:05"),
        ("time", "23:59:58", "00:00:03"),
        ("time", "11:59:58 AM", "12:00:03 PM"),
        ("time", "1741946400000", "1741946405000"),
        ("time", "45730.5", "45730.5000578704"),
        ("elapsed_ms", "5000", "0"),
        ("elapsed_ms [ms]", "0", "5000"),
        ("time", "20250314105958", "20250314110003"),
        ("time", "20250314_235958", "20250315_000003"),
        ("time", "20250314T105958", "20250314T110003"),
        ("time", "Wed 12/03/2025 23:59:58", "Thu 13/03/2025 00:00:03"),
        ("time", "23:59:58 04/03/2025", "00:00:03 05/03/2025"),
        ("time", "2025-03-14 10:00:00 UTC", "Fri Mar 14 2025 12:00:05 GMT+0200"),
    ],
)
def test_times(name, first, second):
    (run,) = runs(f"{name},util\n{first},20\n{second},20\n")
    assert run.interval_s == pytest.approx(5, abs=0.001)


@pytest.mark.parametrize(
    ("stamp", "date"),
    [("25-03-14 10:00:00", "25 March 2014"), ("10:00:00 04/03/2025", "03 April 2025")],
)
def test_a_date_that_has_another_reading_is_spelt_out(stamp, date):
    assert f"read the date {stamp} as {date}" in notes(f"time,util\n{stamp},20\n")


def test_a_run_starts_when_its_log_does():
    (run,) = runs("time,util\n2025-03-14T10:00:05Z,40\n2025-03-14T10:00:00Z,20\n")
    assert run.started_s == datetime(2025, 3, 14, 10, tzinfo=UTC).timestamp()
    assert (run.util_pct, run.duration_s, run.source) == ([20, 40], 10, "import")
    assert runs(SMI)[0].started_s == pytest.approx(datetime(2025, 3, 14, 10).timestamp(), abs=1)


def test_missing_samples_are_unknown_and_long_silences_are_closed_up():
    times = [*range(10), *range(12, 20), 10**6]
    (run,) = runs("time_s,util\n" + "".join(f"{time},50\n" for time in times))
    assert run.util_pct == [50] * 10 + [None] * 2 + [50] * 8 + [None] * 20 + [50]


def test_storing_needs_an_interval_and_a_reading():
    with pytest.raises(ColoError, match="--interval"):
        runs("util\n20\n40\n")
    assert runs("util\n20\n40\n", interval_s=3)[0].duration_s == 6
    with pytest.raises(ColoError, match="every reading in it is unknown"):
        runs("utilization.gpu [%]\n[N/A]\n", interval_s=1)


def test_idle_gpus_are_not_stored_unless_asked_for():
    text = "gpu,util,mem_mib\n0,0,3\n1,60,9000\n2,0,20000\n"
    assert [(r.peak_mem_mib, r.gpus) for r in runs(text, interval_s=1)] == [(9000, 2), (20000, 2)]
    assert [r.peak_mem_mib for r in runs(text, ["0"], interval_s=1)] == [3]
    with pytest.raises(ColoError, match="one of 0, 1, 2"):
        runs(text, ["7"])


def test_gzip_is_read_and_large_files_are_refused(tmp_path):
    path = tmp_path / "log"
    path.write_bytes(gzip.compress(SMI.encode()))
    assert Source.load(path).digest == source(SMI).digest
    path.write_bytes(gzip.compress(bytes(1 << 20)) * (MAX_MIB + 1))
    with pytest.raises(ColoError, match="larger than"):
        Source.load(path)
    with path.open("wb") as file:
        file.truncate((MAX_MIB << 20) + 1)
    with pytest.raises(ColoError, match="larger than"):
        Source.load(path)


SAMPLES = [
    *(text for text in SAME_AS_SMI.values() if isinstance(text, str)),
    *(DMON, DCGMI, jsonl(WANDB), prometheus(series("DCGM_FI_DEV_GPU_UTIL", [1, 2], gpu="0"))),
]


@pytest.mark.filterwarnings("error")
@settings(derandomize=True, deadline=None, max_examples=300)
@given(
    st.sampled_from(SAMPLES),
    st.lists(
        st.tuples(
            st.integers(0, 400), st.integers(0, 60), st.text('019.,;:-e%"[]{}# \nN', max_size=6)
        )
    ),
)
def test_a_damaged_log_gives_sound_runs_or_a_clear_error(text, edits):
    for at, length, new in edits[:3]:
        text = text[:at] + new + text[at + length :]
    try:
        stored = runs(text)
    except ColoError as error:
        assert "; " in str(error)
    else:
        assert all(run.interval_s > 0 and run.started_s >= 0 for run in stored)
        assert all(0 <= (value or 0) <= 100 for run in stored for value in run.util_pct)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("before", [0, 65534, 70000])
def test_a_name_is_read_wherever_its_first_accent_lies(encoding, before):
    text = ("a,1\n" * 20000)[:before] + "né€,1\n"
    assert "".join(source(text.encode(encoding)).lines()) == text
