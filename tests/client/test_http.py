"""Which requests the proxy sees in a conversation, however its bytes are cut."""

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from slurm_colo.client._http import Observer

POST = b"POST /infer HTTP/1.1\r\nContent-Length: 18\r\n\r\nGET / HTTP/1.1\r\n\r\n"
OK = b"HTTP/1.1 200 OK\r\ncontent-length: 2\r\n\r\nhi"
CHUNKS = b"Transfer-Encoding: gzip, Chunked\r\n\r\n3;x=y\r\n0\r\n\r\n0\r\nTrailer: 1\r\n\r\n"
EXCHANGES = [
    (POST, OK, "end"),
    (b"\r\nGET /a?b=/metrics HTTP/1.0\n\n", b"HTTP/1.0 200\nContent-Length: 0\n\n", "end"),
    (b"PUT / HTTP/1.1\r\n" + CHUNKS, b"HTTP/1.1 200 OK\r\n" + CHUNKS, "end"),
    (POST, b"HTTP/1.1 100 Continue\r\n\r\n" + OK, "end"),
    (POST, b"HTTP/1.1 204 No Content\r\n\r\n", "end"),
    (POST, b"HTTP/1.1 304 Not Modified\r\nContent-Length: 9\r\n\r\n", "end"),
    (POST, b"HTTP/1.1 503 Busy\r\nContent-Length: 1\r\n\r\nx", "fail"),
    (b"HEAD / HTTP/1.1\r\n\r\n", b"HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\n", None),
    (b"GET /metrics?x HTTP/1.1\r\n\r\n", OK, None),
    (b"GET /ignored HTTP/1.1\r\n\r\n", OK, None),
]
quick = settings(
    deadline=None, derandomize=True, suppress_health_check=[HealthCheck.function_scoped_fixture]
)


@pytest.fixture
def observer(events):
    return Observer(["/ignored"], lambda: events.append("lost"))


@quick
@given(st.lists(st.sampled_from(EXCHANGES), max_size=6), st.integers(1, 200))
def test_pipelined_exchanges_cut_anywhere(events, exchanges, size):
    events.clear()
    observer = Observer(["/ignored"], pytest.fail)
    for side, feed in enumerate([observer.from_client, observer.from_server]):
        data = b"".join(exchange[side] for exchange in exchanges)
        for at in range(0, len(data), size):
            feed(data[at : at + size])
    endings = [ending for *_, ending in exchanges if ending]
    assert [e for e in events if e not in ("token", "itl")] == ["start"] * len(endings) + endings
    assert not observer.busy


@quick
@given(st.lists(st.tuples(st.booleans(), st.sampled_from([POST, OK, CHUNKS]) | st.binary())))
def test_every_start_gets_an_end_whatever_passes(events, pieces):
    events.clear()
    observer = Observer([], lambda: None)
    for from_client, data in pieces:
        (observer.from_client if from_client else observer.from_server)(data)
    observer.close()
    assert events.count("start") == events.count("end") + events.count("fail")


DAMAGE = [b"", b"\r", b"\n", b" ", b":", b";", b"-", b"\xff", b"\0", b"9" * 5000, b"%", b"["]


@settings(quick, max_examples=300)
@given(
    st.sampled_from(EXCHANGES),
    st.lists(st.tuples(st.integers(0, 1), st.integers(0, 90), st.sampled_from(DAMAGE))),
)
def test_a_damaged_exchange_leaves_no_request_open(events, exchange, damage):
    events.clear()
    sides, observer = list(exchange[:2]), Observer([], lambda: None)
    for side, at, piece in damage:
        sides[side] = sides[side][:at] + piece + sides[side][at + 1 :]
    observer.from_client(sides[0])
    observer.from_server(sides[1])
    observer.server_finished()
    observer.close()
    assert events.count("start") == sum(map(events.count, ("end", "fail", "drop")))


def test_a_stream_that_ends_with_the_connection(observer, events):
    observer.from_client(POST)
    for data in (b"HTTP/1.0 200 OK\r\n\r\n", b"data: a\n\n", b"data: b\n\n"):
        observer.from_server(data)
    observer.server_finished()
    assert events == ["start", "token", "itl", "end"]


def test_a_truncated_answer_fails(observer, events):
    observer.from_client(POST)
    observer.from_server(OK[:-1])
    observer.server_finished()
    assert events == ["start", "fail"]


def test_an_upgraded_connection_holds_no_request_open(observer, events):
    observer.from_client(b"GET /ws HTTP/1.1\r\nUpgrade: websocket\r\n\r\n")
    observer.from_server(b"HTTP/1.1 101 Switching Protocols\r\n\r\n\x81\x00")
    observer.from_client(POST)
    assert events == ["start", "fail"]


def test_http2_is_noticed(observer, events):
    observer.from_client(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n")
    assert events == ["lost"]


def test_a_request_starts_when_its_upload_is_complete(observer, events):
    observer.from_client(POST[:-1])
    assert events == []
    observer.from_client(POST[-1:])
    assert events == ["start"]


def test_an_abandoned_upload_is_not_reported(observer, events):
    observer.from_client(POST[:-1])
    observer.close()
    assert events == []


@pytest.mark.parametrize(
    "request_line, expected",
    [
        (b"GET /events", ["start", "endless"]),
        (b"POST /generate", ["start"]),
        (b"GET /gradio_api/queue/data?session_hash=x", []),
        (b"POST /gradio_api/upload", []),
        (b"GET /gradio_api/heartbeat/k3x9", []),
        (b"GET /assets/index.js", []),
        (b"POST /admin/a/b", []),
    ],
)
def test_a_pages_own_traffic(events, request_line, expected):
    observer = Observer(["/admin/*"], pytest.fail)
    observer.from_client(request_line + b" HTTP/1.1\r\n\r\n")
    observer.from_server(b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\n\r\n")
    assert events == expected


def test_an_error_within_a_stream_is_a_failure(observer, events):
    observer.from_client(POST)
    observer.from_server(b'HTTP/1.0 200 OK\r\n\r\ndata: {"error": {"message": "full"}}\n\n')
    observer.server_finished()
    assert events == ["start", "fail"]


@pytest.mark.parametrize(
    "join, results, stream, expected",
    [
        (
            b"queue/join",
            b"queue/data?session_hash=s",
            b'data: {"msg":"estimation","event_id":"e1"}\n\n'
            b'data: {"msg":"process_generating","event_id":"e1","output":{}}\n\n'
            b'data: {"msg":"process_completed","event_id":"e1","output":{},"success":true}\n\n',
            ["token", "end"],
        ),
        (
            b"queue/join",
            b"queue/data",
            b'data: {"msg":"process_completed","event_id":"e1","output":{},"success":false}\n\n',
            ["fail"],
        ),
        (b"call/think", b"call/think/e1", b"event: complete\ndata: [1]\n\n", ["end"]),
    ],
)
def test_a_gradio_request_lasts_from_joining_to_its_result(events, join, results, stream, expected):
    asking, hearing = Observer([], pytest.fail), Observer([], pytest.fail)
    asking.from_client(b"POST /gradio_api/%s HTTP/1.1\r\n\r\n" % join)
    asking.from_server(b'HTTP/1.1 200 OK\r\nContent-Length: 17\r\n\r\n{"event_id":"e1"}')
    asking.close()
    hearing.from_client(b"GET /gradio_api/%s HTTP/1.1\r\n\r\n" % results)
    hearing.from_server(b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\n\r\n")
    assert events == ["start"]
    for byte in stream:
        hearing.from_server(bytes([byte]))
    assert events == ["start", *expected]
