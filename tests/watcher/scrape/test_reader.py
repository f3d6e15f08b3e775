import asyncio
import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from prometheus_client import CollectorRegistry, Histogram, generate_latest

from slurm_colo.model import ColoError, Endpoint, Slo
from slurm_colo.watcher.scrape.page import MAX_SAMPLES
from slurm_colo.watcher.scrape.reader import Reader

quick = settings(deadline=None, derandomize=True, max_examples=30)


def histogram(name, values, edges=(0.1, 0.5), labels='model="a",'):
    lines = [f"# TYPE {name} histogram"]
    for edge in (*edges, "+Inf"):
        count = sum(value <= float(edge) for value in values)
        lines.append(f'{name}_bucket{{{labels}le="{edge}"}} {count}')
    lines += [f"{name}_sum{{{labels}}} {sum(values)}", f"{name}_count{{{labels}}} {len(values)}"]
    return "\n".join(lines) + "\n"


def read(*pages, slo="p99:100ms", metric=None, labels=()):
    """The last page's window, and the reader."""
    reader = Reader(Slo.parse(slo), Endpoint(1, metric=metric, labels=labels))
    for page in pages:
        window = asyncio.run(reader.read(page.encode() if isinstance(page, str) else page))
    return window, reader


def served(name, values, more="", **options):
    return read(histogram(name, []) + more, histogram(name, values) + more, **options)


DECOYS = histogram("http_request_duration_seconds", [9]) + histogram("queue_latency_seconds", [9])


@pytest.mark.parametrize(
    "slo, name, queue, sum_ms",
    [
        ("", "vllm:e2e_request_latency_seconds", "vllm:num_requests_waiting", 250),
        ("ttft-", "vllm:time_to_first_token_seconds", "vllm:num_requests_waiting", 250),
        ("itl-", "vllm:inter_token_latency_seconds", "vllm:num_requests_waiting", 250),
        ("itl-", "vllm:time_per_output_token_seconds", "vllm:num_requests_waiting", 250),
        ("", "sglang:e2e_request_latency_seconds", "sglang:num_queue_reqs", 250),
        ("ttft-", "sglang:time_to_first_token_seconds", "sglang:num_queue_reqs", 250),
        ("itl-", "sglang:inter_token_latency_seconds", "sglang:num_queue_reqs", 250),
        ("", "tgi_request_duration", "tgi_queue_size", 250),
        ("itl-", "tgi_request_mean_time_per_token_duration", "tgi_queue_size", 250),
        ("", "ray_serve_http_request_latency_ms", "ray_serve_deployment_queued_queries", 0.25),
        ("", "request_predict_seconds", None, 250),
        ("", "trtllm_e2e_request_latency_seconds", "trtllm_num_requests_waiting", 250),
        ("ttft-", "trtllm_time_to_first_token_seconds", "trtllm_num_requests_waiting", 250),
        ("", "e2e_request_latency_seconds", "num_requests_waiting", 250),
        ("", "te_request_duration", "te_queue_size", 250),
        ("", "bentoml_service_request_duration_seconds", None, 250),
    ],
)
def test_known_servers(slo, name, queue, sum_ms):
    window, _ = served(name, [0.25], f"{DECOYS}{queue or 'other'} 3\n", slo=f"{slo}p99:1s")
    assert (window.count, window.sum_ms, window.queue_depth) == (1, sum_ms, queue and 3)


@pytest.mark.parametrize(
    "total, count",
    [
        ("nv_inference_request_duration_us", "nv_inference_request_success"),
        ("ts_inference_latency_microseconds", "ts_inference_requests_total"),
    ],
)
def test_servers_that_give_only_means(total, count):
    pages = [f'{total}{{m="a",}} {n * 40000}.0\n{count}{{m="a",}} {n}\n' for n in (5, 7)]
    window, reader = read(*pages)
    assert (window.count, window.sum_ms, window.buckets) == (2, 80, None)
    assert "only means" in reader.warning
    assert read(*pages, slo="mean:1s")[1].warning is None


def test_an_unknown_server_with_one_latency_histogram():
    more = histogram("gc_duration_seconds", [1]) + histogram("batch_size", [1])
    window, _ = served("request_latency_seconds", [0.05, 0.3, 7], more + "requests_waiting 2\n")
    assert window.buckets == ((100, 1), (500, 1), (math.inf, 1))
    assert window.queue_depth == 2


def test_a_choice_is_left_to_the_user():
    more = histogram("b_latency_seconds", [])
    with pytest.raises(ColoError, match=r"a_latency_ms, b_latency_seconds.*PORT#NAME"):
        served("a_latency_ms", [30], more)
    for metric in ("a_latency_ms", "a_latency_ms_bucket"):
        assert served("a_latency_ms", [30], more, metric=metric)[0].sum_ms == 30
    with pytest.raises(ColoError, match="no histogram or summary named typo"):
        served("a_latency_ms", [30], metric="typo")


def test_a_signal_that_the_server_lacks():
    with pytest.raises(ColoError, match="TGI shows no time to first token"):
        served("tgi_request_duration", [1], slo="ttft-p95:1s")


@pytest.mark.parametrize(
    "slo, warning",
    [("p99:200ms", "from 100 to 500 ms"), ("p99:2s", "above 500 ms"), ("p99:500ms", None)],
)
def test_coarse_buckets(slo, warning):
    _, reader = served("latency_seconds", [], slo=slo)
    assert warning in reader.warning if warning else reader.warning is None


def test_old_requests_are_not_counted_but_a_new_metrics_first_are():
    page = histogram("latency_seconds", [1, 2])
    assert read(page)[0].count == 0
    reader = Reader(Slo(100), Endpoint(1))
    with pytest.raises(ColoError):
        asyncio.run(reader.read(b"up 1\n"))
    assert asyncio.run(reader.read(page.encode())).count == 2


def test_one_replica_restarts_while_another_skips_a_page():
    def page(**replicas):
        return "".join(histogram("latency", v, labels=f'r="{r}",') for r, v in replicas.items())

    window, _ = read(page(a=[1] * 9, b=[1] * 9), page(a=[1] * 9), page(a=[2], b=[1] * 10))
    assert (window.count, window.sum_ms) == (2, 3000)


@pytest.mark.parametrize(
    "change",
    [
        lambda page: page.replace("\n", "\r\n"),
        lambda page: page.replace("\n", " 1700000000000\n"),
        lambda page: page.replace("\n", ' # {trace="x"} 9\n'),
        lambda page: page.replace("} ", "}\t"),
        lambda page: "\ufeff" + page.partition("\n")[2].rstrip(),
        lambda page: "# filler\n" * 30_000 + page,
    ],
)
def test_other_spellings_of_a_page(change):
    pages = [histogram("latency_seconds", values) for values in ([], [0.05, 0.3])]
    assert read(*map(change, pages))[0] == read(*pages)[0]


def test_too_many_series():
    page = "".join(f'latency_count{{u="{n}"}} 1\nlatency_sum 1\n' for n in range(MAX_SAMPLES))
    with pytest.raises(ColoError, match="fewer labels"):
        read(page)


@quick
@given(st.lists(st.lists(st.tuples(st.text(max_size=4), st.floats(0, 20)), max_size=5), max_size=4))
def test_windows_add_up_to_what_prometheus_client_observed(batches):
    registry = CollectorRegistry()
    metric = Histogram("latency_seconds", "", ["model"], registry=registry)
    metric.labels("")
    reader = Reader(Slo(100), Endpoint(1))
    for batch in [[], *batches]:
        for label, seconds in batch:
            metric.labels(label).observe(seconds)
        window = asyncio.run(reader.read(generate_latest(registry)))
        assert window.count == len(batch) == sum(count for _, count in window.buckets or ())
        assert window.sum_ms == pytest.approx(sum(s for _, s in batch) * 1000, abs=1e-6)


PIECES = [b"\nlatency_count", b"\nlatency_sum", b"\nlatency_bucket", b"{", b"}", b'le="', b'"']
PIECES += [b" ", b"1", b"-1", b"NaN", b"+Inf", b",", b"\\", b"\xff", b"=", b"a"]


@quick
@given(st.lists(st.lists(st.sampled_from(PIECES)).map(b"".join), min_size=2, max_size=3))
def test_garbage_gives_sane_numbers(pages):
    window, _ = read(*(page + b"\nlatency_count 1\nlatency_sum 1\n" for page in pages))
    assert 0 <= window.count < math.inf
    assert 0 <= window.sum_ms < math.inf


def routes(**by_labels):
    name = "http_request_duration_seconds"
    return "".join(histogram(name, values, labels=f"{key},") for key, values in by_labels.items())


@pytest.mark.parametrize(
    "labels",
    [
        'handler="/metrics",method="GET"',
        'route="/-/healthz"',
        'endpoint="/readyz",http_response_code="200"',
        'handler="none",status="4xx"',
        'handler="/infer",method="OPTIONS"',
    ],
)
def test_scrapes_probes_and_quick_errors_are_not_requests(labels):
    finer = histogram("http_request_duration_highr_seconds", [], labels="")
    page = routes(**{'handler="/infer",method="POST"': [1], labels: [0.001] * 50})
    window, _ = read(routes(x=[]).replace("x,", "") + finer, page + finer)
    assert (window.count, window.sum_ms) == (1, 1000)


@pytest.mark.parametrize(
    "labels, count",
    [
        ([("path", True, "/v1/*")], 3),
        ([("path", False, "/v1/b")], 1),
        ([("path", True, "/ping")], 4),
    ],
)
def test_the_user_chooses_labels(labels, count):
    def page(n):
        return routes(
            **{'path="/v1/a"': [1] * n, 'path="/v1/b"': [1] * 2 * n, 'path="/ping"': [1] * 4 * n}
        )

    assert read(page(0), page(1), labels=labels)[0].count == count
    assert "no series" in read(page(0), labels=[("model", True, "x")])[1].warning


@pytest.mark.parametrize("counts_scrapes", [True, False])
def test_a_metric_without_labels_that_counts_our_scrapes(counts_scrapes):
    reader, seen, windows = Reader(Slo(500, 80), Endpoint(1)), [], []
    for scrape in range(20):
        seen += [0.001] * counts_scrapes + [1.0] * (scrape == 10)
        page = histogram("latency_seconds", seen, labels="").encode()
        windows.append(asyncio.run(reader.read(page, took_ms=3)))
    assert sum(each.count for each in windows) == 1
    assert windows[10].sum_ms == pytest.approx(1000)
    assert windows[10].flatters is counts_scrapes
    assert ("counts scrapes" in (reader.warning or "")) is counts_scrapes


def test_the_queue_of_a_page_that_is_not_refreshed_is_soon_unknown():
    reader, page = Reader(Slo(100), Endpoint(1)), histogram("latency", []) + "requests_waiting 3\n"
    depths = [asyncio.run(reader.read(page.encode(), at_s)).queue_depth for at_s in (0, 1, 5)]
    assert depths == [3, 3, None]


def test_sglangs_priorities_count_once():
    queue = "".join(
        f'sglang:num_queue_reqs{{priority="{p}"}} {n}\n' for p, n in [("", 3), (1, 1), (2, 2)]
    )
    assert served("sglang:e2e_request_latency_seconds", [1], queue)[0].queue_depth == 3


def test_llama_cpp_shows_only_the_mean_time_for_a_token():
    pages = [
        f"llamacpp:tokens_predicted_total {n}\nllamacpp:tokens_predicted_seconds_total {n / 50}\n"
        "llamacpp:requests_deferred 2\n"
        for n in (0, 100)
    ]
    window, _ = read(*pages, slo="itl-mean:50ms")
    assert (window.count, window.sum_ms, window.queue_depth) == (99, 2000, 2)
    with pytest.raises(ColoError, match=r"llama\.cpp shows no request latency"):
        read(*pages)


def test_workers_that_count_for_themselves_are_told_apart_and_prove_nothing():
    reader, workers = Reader(Slo.parse("p95:100ms"), Endpoint(1)), [[], [], []]

    def scrape(turn):
        page = histogram("latency_seconds", workers[turn % 3]).encode()
        return asyncio.run(reader.read(page, now_s=turn))

    windows = [scrape(0)]
    for number, worker in enumerate(workers):
        worker += [0.0625] * (50 + 50 * number)
    windows += map(scrape, range(1, 100))
    workers[0] += [1] * 30
    windows += map(scrape, range(100, 110))
    assert sum(window.count for window in windows) == 330
    assert sum(window.buckets[-1][1] for window in windows if window.buckets) == 30
    assert windows[-1].flatters and "workers" in reader.warning


def test_one_restart_is_not_taken_for_workers():
    pages = (histogram("latency_seconds", [0.05] * count) for count in (0, 9, 2, 3))
    window, reader = read(*pages)
    assert (window.count, window.flatters, reader.warning) == (1, False, None)


@pytest.mark.parametrize(("signal", "unfinished"), [("", 5), ("ttft-", 2)])
def test_requests_that_have_yet_to_give_the_signal(signal, unfinished):
    more = histogram("vllm:time_to_first_token_seconds", [])
    more += "vllm:num_requests_waiting 2\nvllm:num_requests_running 3\n"
    window, _ = served("vllm:e2e_request_latency_seconds", [], more, slo=f"{signal}p99:1s")
    assert window.unfinished == unfinished
