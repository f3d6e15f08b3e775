"""A report's headline figures, as a table for the results page."""

from slurm_colo.gpu.report import Report
from slurm_colo.model import printable

_P99 = "{{{0}_p99_ms:.0f}} ms, {{{0}_ratio:.2f}} × alone; training at {{{0}_training_speed:.0%}}"
_TAKEN = "{allocated_mib:.0f} of {limit_mib:.0f} MiB"
# Each row: the check, what is measured, how its figures are written, and the aim.
_ROWS = (
    ("cost", "The preload's cost to PyTorch training", "{cost_pct:.1f}% ± {noise_pct:.1f}", "1%"),
    ("cost", "The same beside an idle SLO", "{beside_slo_cost_pct:.1f}%", "5%"),
    ("cost", "Added to a launch", "{launch_us:.2f} µs", "0.3 µs"),
    ("latency", "A PyTorch server's p99 alone", "{alone_p99_ms:.0f} ms", ""),
    ("latency", "Beside training: time slicing", _P99.format("time_slicing"), ""),
    ("latency", "Plain MPS", _P99.format("mps"), ""),
    ("latency", "SIGSTOP", _P99.format("sigstop"), ""),
    ("latency", "The gate", _P99.format("gate"), "1.05 ×"),
    ("latency", "The gate, with one MPS server for both", _P99.format("gate_mps"), "1.05 ×"),
    ("slo", "A plain kernel's p99 and its SLO", "{auto_p99_ms:.0f} ms, {target_ms:.0f} ms", ""),
    ("pause", "200 ms of queued work runs on after SIGSTOP", "{run_on_200_ms:.0f} ms", ""),
    ("threads", "Slowdown at 25% of threads", "{slowdown:.1f} ×", ""),
    ("memory", "A context's memory", "{context_mib:.0f} MiB", ""),
    ("memory", "Allocated under MPS's limit", _TAKEN, ""),
    ("cgroup-limit", "Allocated under a cgroup's limit", _TAKEN, ""),
    ("termination", "Ending a busy MPS client", "{terminate_ms:.0f} ms", ""),
)


def _cell(text: str) -> str:
    return "".join(f"\\{each}" if each in "\\|<[*`" else each for each in printable(text))


def table(report: Report) -> str:
    results = {result.name: result for result in report.checks}
    kind = "Emulated" if "emulated" in report.gpu_model else "Real GPU"
    versions = ", ".join(f"{name} {version}" for name, version in report.versions.items())
    lines = [_cell(f"{kind}: {report.gpu_model}, {report.started[:10]}; {versions}."), ""]
    lines += ["| What | Measured | Aim |", "|---|---|---|"]
    for name, what, form, aim in _ROWS:
        if result := results.get(name):
            try:
                measured = form.format(**result.figures)
            except (KeyError, TypeError):
                measured = "not measured"
            lines.append(f"| {what} | {measured} | {aim} |")
    for result in report.checks:
        if result.verdict != "pass" or result.name in ("frameworks", "pytorch"):
            said = _cell(f"{result.verdict}: {result.reason}")
            lines.append(f"| The check {_cell(result.name)} | {said} | pass |")
    return "\n".join(lines)
