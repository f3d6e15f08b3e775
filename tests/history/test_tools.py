"""The formats of single tools: each log shows two GPUs at three moments, a minute apart."""

import json

import pytest

from slurm_colo.history.importers import read_log
from slurm_colo.history.importers.log import Hints
from slurm_colo.history.importers.source import Source
from slurm_colo.model import ColoError

MOMENTS = [(minute, [(0, 20 * minute, 1000 * minute), (1, 0, 3)]) for minute in (1, 2, 3)]


def date(minute):
    return f"Tue Apr  8 09:0{minute}:00 2025"


def table(minute, gpus):
    rows = "".join(
        f"|   {n}  NVIDIA H100 80GB HBM3     On  |   00000000:1{n}:00.0 Off |            0 |\n"
        f"| N/A   41C    P0    88W / 700W |  {mib}MiB / 81559MiB |    {util}%      Default |\n"
        "+-------------------------------+----------------------+----------------------+\n"
        for n, util, mib in gpus
    )
    process = "|    0   N/A  N/A      4242      C   python          990MiB |\n"
    return f"{date(minute)}\n+---+\n| NVIDIA-SMI 550.90   Driver Version: 550.90 |\n{rows}{process}"


def xml(minute, gpus):
    body = "".join(
        f"<gpu id='{n}'>\n<bar1_memory_usage><used>9 MiB</used></bar1_memory_usage>\n"
        f"<fb_memory_usage><used>{mib} MiB</used></fb_memory_usage>\n"
        f"<utilization><gpu_util>{util} %</gpu_util></utilization>\n</gpu>\n"
        for n, util, mib in gpus
    )
    return (
        '<?xml version="1.0" ?>\n<!DOCTYPE nvidia_smi_log SYSTEM "nvsmi_device_v12.dtd">\n'
        f"<nvidia_smi_log>\n<timestamp>{date(minute)}</timestamp>\n{body}</nvidia_smi_log>\n"
    )


def blocks(stamp):
    def block(minute, gpus):
        rows = "".join(f"{util} %, {mib} MiB\n" for _, util, mib in gpus)
        return f"{stamp.format(minute)}\nutilization.gpu [%], memory.used [MiB]\n{rows}\n"

    return block


def gpustat(minute, gpus):
    rows = "".join(
        f"\x1b[36m[{n}]\x1b[m NVIDIA A30 | 41°C, {util:3} % | {mib:5} / 24576 MB | kim(990M)\n"
        for n, util, mib in gpus
    )
    return f"box  {date(minute)}  550.90\n{rows}"


def gpustat_json(minute, gpus):
    each = [{"index": n, "utilization.gpu": util, "memory.used": mib} for n, util, mib in gpus]
    query = {"hostname": "box", "query_time": f"2025-04-08T09:0{minute}:00", "gpus": each}
    return json.dumps(query, indent=4) + "\n"


def nvitop(minute, gpus):
    metrics = "gpu_utilization (%)/mean", "memory_used (MiB)/max", "memory_used (MiB)/mean"
    names = [f"run/cuda:{n} (gpu:{n})/{metric}" for n in (0, 1) for metric in metrics]
    header = ",".join(["run/host/memory_used (GiB)/max", *names, "run/timestamp"]) + "\n"
    cells = ",".join(f"{util},{mib},1" for _, util, mib in gpus)
    return header * (minute == 1) + f"64,{cells},{1744103400 + 60 * minute}\n"


FORMATS = {
    "table": table,
    "xml": xml,
    "date": blocks("Tue Apr  8 09:0{}:00 UTC 2025"),
    "iso date": blocks("=== 2025-04-08 09:0{}:00 ==="),
    "windows": blocks(
        "D:>time /T\n09:0{} AM\nD:>nvidia-smi --query-gpu=utilization.gpu,memory.used"
    ),
    "gpustat": gpustat,
    "gpustat -a": lambda *moment: (
        gpustat(*moment).replace("C, ", "C,  30 %, ").replace(" % |", " % (E: 0 %), 9 / 99 W |")
    ),
    "gpustat -F": lambda *moment: gpustat(*moment).replace("C, ", "C,  ?? %, "),
    "gpustat json": gpustat_json,
    "nvitop": nvitop,
}


def read(text, encoding="utf-8"):
    return read_log(Source(text.encode(encoding), 0), Hints()).traces


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize(("encoding", "end"), [("utf-8", "\n"), ("utf-16", "\r\n")])
def test_each_gpu_with_its_times(name, encoding, end):
    traces = read("".join(FORMATS[name](*each) for each in MOMENTS).replace("\n", end), encoding)
    assert [(t.mean_util_pct, t.peak_mem_mib) for t in traces] == [(40, 3000), (0, 3)]
    assert (traces[0].time_s - traces[0].time_s[0]).tolist() == [0, 60, 120]


@pytest.mark.parametrize("write", [table, xml])
def test_a_log_may_be_cut_off_anywhere_in_its_last_part(write):
    whole, last = "".join(write(*each) for each in MOMENTS[:2]), write(*MOMENTS[2])
    for length in range(0, len(last), 7):
        assert read(whole + last[:length])[0].util_pct.tolist() in ([20, 40], [20, 40, 60])


def test_unknown_readings_are_told_from_a_format_that_is_not_understood():
    assert read("utilization.gpu [%]\n[N/A]\n[N/A]\n")[0].mean_util_pct is None
    with pytest.raises(ColoError, match="format is not one"):
        read("| GPU Util | Memory Used |\n|---|---|\n|---|---|\n")
