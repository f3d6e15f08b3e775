"""Which parts of the streams that LLM servers send are tokens."""

import pytest

from slurm_colo.client._paths import is_inference
from slurm_colo.client._tokens import Tokens

EVENTS, LINES = b"text/event-stream; charset=utf-8", b"application/x-ndjson"
# Each stream's type, then its parts, with a + before those that are tokens.
STREAMS = {
    "OpenAI chat": (
        EVENTS,
        ": keep-alive",
        'data: {"id": "a", "model": "m", "choices": [{"delta": {"role": "x", "content": ""}}]}',
        '+data: {"choices": [{"delta": {"reasoning_content": "Hm"}}]}',
        '+data: {"choices": [{"delta": {"content": " "}}], "error": null}',
        '+data: {"choices": [{"delta": {"tool_calls": [{"function": {"arguments": "{"}}]}}]}',
        'data: {"choices": [{"delta": {}, "finish_reason": "stop"}], "usage": {"tokens": 3}}',
        "data: [DONE]",
    ),
    "OpenAI responses": (
        EVENTS,
        'event: response.created\ndata: {"type": "response.created", "response": {"id": "r"}}',
        '+data: {"type": "response.output_text.delta", "delta": "Hi"}',
        'data: {"type": "response.output_text.done", "text": "Hi"}',
    ),
    "Anthropic": (
        EVENTS,
        'event: message_start\ndata: {"type": "message_start", "message": {"content": []}}',
        'event: content_block_start\ndata: {"content_block": {"type": "text", "text": ""}}',
        'event: ping\ndata: {"type": "ping"}',
        '+event: content_block_delta\ndata: {"delta": {"type": "text_delta", "text": "Hi"}}',
        'event: message_delta\ndata: {"delta": {"stop_reason": "end_turn"}}',
    ),
    "Ollama": (
        LINES,
        '{"model": "m", "message": {"role": "assistant", "content": ""}, "done": false}',
        '+{"message": {"role": "assistant", "content": "Hi"}, "done": false}',
        '+{"response": "Hi", "done": false}',
        '{"response": "", "done": true, "done_reason": "stop"}',
    ),
    "llama.cpp and TGI": (
        EVENTS,
        '+data: {"content": "Hi", "stop": false}',
        '+data:{"token": {"id": 1, "text": "Hi"}}',
        'data: {"content": "", "stop": true, "prompt": "Say hi"}',
    ),
    "vLLM and SGLang without text": (
        EVENTS,
        'data: {"prompt_token_ids": [1, 2], "choices": [{"token_ids": []}]}',
        '+data: {"choices": [{"token_ids": [0]}]}',
        '+data: {"output_ids": [7, 9], "meta_info": {"id": "a"}}',
    ),
    "plain events": (
        EVENTS,
        "event: ping\ndata: 2026-01-01",
        "retry: 3000",
        'data: {"status": "queued"}',
        "+data: two\ndata: lines",
        "+data: 42",
    ),
}


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize("name", STREAMS)
def test_tokens_however_the_stream_is_cut(name, newline):
    kind, *parts = STREAMS[name]
    expected = [part.startswith("+") for part in parts]
    end = "\n\n" if kind == EVENTS else "\n"
    parts = [(part.removeprefix("+") + end).replace("\n", newline).encode() for part in parts]
    tokens = Tokens(kind)
    assert [sum(tokens.feed(bytes([byte])) for byte in part) for part in parts] == expected
    assert Tokens(kind).feed(b"".join(parts)) == sum(expected)
    assert not tokens.failed


def test_each_piece_of_an_unknown_stream_is_a_token_unless_it_is_compressed():
    assert [Tokens(b"text/plain", code).feed(b"Hi") for code in (b"", b"gzip")] == [1, 0]


@pytest.mark.parametrize("path", ["/load", "/v1/loads", "/is_sleeping", "/get_server_info"])
def test_a_routers_polls_are_not_inference(path):
    assert not is_inference("GET", path)
    assert is_inference("GET", f"/predict{path}")
