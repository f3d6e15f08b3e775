"""Which of a page's metrics tell latency and queue depth."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from slurm_colo.model import ColoError, Signal, printable

_MS_PER_UNIT = {
    "seconds": 1000.0,
    "milliseconds": 1.0,
    "ms": 1.0,
    "microseconds": 0.001,
    "us": 0.001,
}
_WORDS: dict[Signal, str] = {
    "latency": "latency|duration",
    "ttft": "first_token|ttft",
    "itl": "inter_token|per_output_token|(^|_)itl(_|$)",
}
_MEANINGS: dict[Signal, str] = {
    "latency": "request latency",
    "ttft": "time to first token",
    "itl": "time between tokens",
}
_NOT_A_WHOLE_REQUEST = re.compile("queue|token|(^|_)gc_|load|cache")


@dataclass(frozen=True)
class Source:
    """The sample names to read from a page."""

    total: str  # the sum of all latencies
    count: str
    buckets: str | None
    ms_per_unit: float
    waiting: str | None = None
    untimed: int = 0  # of what one request adds to the count, so many add nothing to the sum
    running: str | None = None

    @property
    def names(self) -> frozenset[str]:
        names = (self.total, self.count, self.buckets, self.waiting, self.running)
        return frozenset(name for name in names if name)


@dataclass(frozen=True)
class _Server:
    metrics: Mapping[Signal, tuple[str, ...]]  # best first
    waiting: str | None = None
    counts: Mapping[str, str] = field(default_factory=dict)  # of latencies that are plain counters
    untimed: int = 0
    running: str | None = None


def _llm(prefix: str, waiting: str, running: str = "num_requests_running") -> _Server:
    metrics: dict[Signal, tuple[str, ...]] = {
        "latency": (f"{prefix}e2e_request_latency_seconds",),
        "ttft": (f"{prefix}time_to_first_token_seconds",),
        "itl": (f"{prefix}inter_token_latency_seconds", f"{prefix}time_per_output_token_seconds"),
    }
    return _Server(metrics, prefix + waiting, running=prefix + running)


_SERVERS = {
    "vLLM": _llm("vllm:", "num_requests_waiting"),
    "SGLang": _llm("sglang:", "num_queue_reqs", "num_running_reqs"),
    "TGI": _Server(
        {
            "latency": ("tgi_request_duration",),
            "itl": ("tgi_request_mean_time_per_token_duration",),
        },
        "tgi_queue_size",
        running="tgi_batch_current_size",
    ),
    "Triton": _Server(
        {
            "latency": ("nv_inference_request_duration_us",),
            "ttft": ("nv_inference_first_response_histogram_ms",),
        },
        "nv_inference_pending_request_count",
        counts={"nv_inference_request_duration_us": "nv_inference_request_success"},
    ),
    "TorchServe": _Server(
        {"latency": ("ts_inference_latency_microseconds",)},
        counts={"ts_inference_latency_microseconds": "ts_inference_requests_total"},
    ),
    "Ray Serve": _Server(
        {
            "latency": (
                "ray_serve_http_request_latency_ms",
                "ray_serve_deployment_processing_latency_ms",
            )
        },
        "ray_serve_deployment_queued_queries",
    ),
    "KServe": _Server({"latency": ("request_predict_seconds",)}),
    "TensorRT-LLM": _llm("trtllm_", "num_requests_waiting"),
    "NIM": _llm("", "num_requests_waiting"),
    "TEI": _Server({"latency": ("te_request_duration",)}, "te_queue_size"),
    # It counts no requests, so only the time for a token follows from its counters.
    "llama.cpp": _Server(
        {"itl": ("llamacpp:tokens_predicted_seconds_total",)},
        "llamacpp:requests_deferred",
        counts={"llamacpp:tokens_predicted_seconds_total": "llamacpp:tokens_predicted_total"},
        untimed=1,  # the first token
    ),
    "BentoML": _Server({"latency": ("bentoml_service_request_duration_seconds",)}),
}
_OTHER = _Server({}, "requests_waiting", running="requests_running")


def find_source(names: frozenset[str], signal: Signal, metric: str | None) -> Source:
    """Choose among a page's sample names. `metric` is the user's own choice."""
    title, server = _recognize(names)
    if metric:
        candidates = [metric, re.sub("_(bucket|sum|count)$", "", metric)]
    else:
        candidates = list(server.metrics.get(signal, ())) if title else _guess(names, signal)
    for name in candidates:
        if source := _source(name, names, server):
            return source
    if metric:
        raise ColoError(
            f"the metrics have no histogram or summary named {printable(metric)} yet; "
            "if it stays so, correct the name in --colo-metrics"
        )
    raise ColoError(
        f"{title or 'the server'} shows no {_MEANINGS[signal]} yet; if it stays so, name a metric "
        "with --colo-metrics=PORT#NAME or put `colo proxy` in front"
    )


def _recognize(names: frozenset[str]) -> tuple[str | None, _Server]:
    for title, server in _SERVERS.items():
        latencies = [name for choices in server.metrics.values() for name in choices]
        shown = [server.waiting in names, any(_source(name, names, server) for name in latencies)]
        if all(shown) if title == "NIM" else any(shown):  # others use NIM's names too
            return title, server
    return None, _OTHER


def _guess(names: frozenset[str], signal: Signal) -> list[str]:
    """The one metric whose name says that it is `signal`: a histogram, or else a summary."""
    for suffix in ("_bucket", "_sum"):
        found = sorted(
            name.removesuffix(suffix)
            for name in names
            if name.endswith(suffix)
            and re.search(_WORDS[signal], name)
            and not (signal == "latency" and _NOT_A_WHOLE_REQUEST.search(name))
        )
        found = [name for name in found if "request" in name] or found
        # FastAPI's instrumentation has a finer twin, whose lack of labels hides health checks.
        found = [name for name in found if "_highr_" not in name] or found
        if len(found) > 1:
            raise ColoError(
                f"several metrics may be the {_MEANINGS[signal]} ({', '.join(found[:3])}); "
                "choose one with --colo-metrics=PORT#NAME"
            )
        if found:
            return found
    return []


def _source(name: str, names: frozenset[str], server: _Server) -> Source | None:
    counter = server.counts.get(name)
    total, count = (name, counter) if counter else (f"{name}_sum", f"{name}_count")
    if count not in names or total not in names:
        return None
    buckets = f"{name}_bucket" if f"{name}_bucket" in names else None
    units = [_MS_PER_UNIT[word] for word in name.split("_") if word in _MS_PER_UNIT]
    ms_per_unit = units[-1] if units else 1000.0  # Prometheus's convention is seconds
    return Source(
        total, count, buckets, ms_per_unit, server.waiting, server.untimed, server.running
    )
