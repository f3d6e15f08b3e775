"""Finding the tokens in a streamed answer. A role, a ping or a comment is not one."""

from __future__ import annotations

import json
import re

_MAX_LINE_BYTES = 1 << 20
_EVENT_FIELD = re.compile(rb"(data|event|id|retry):|:\s")
# The keys under which OpenAI's, Anthropic's, Gemini's, Ollama's, llama.cpp's, TGI's and Triton's
# streams carry what the model wrote.
_TEXT_KEYS = frozenset(
    """
    answer arguments chunk content delta generated_text output partial_json reasoning
    reasoning_content refusal response text text_output thinking token transcript
    """.split()  # noqa: SIM905
)
_ID_KEYS = "token_ids", "output_ids"  # all that vLLM and SGLang stream without a tokenizer
_SILENT_EVENTS = b"ping", b"heartbeat", b"keepalive", b"keep-alive", b"start", b"done", b"end"


class Tokens:
    """Reads one answer's body, however its bytes are cut."""

    def __init__(self, content_type: bytes, encoding: bytes = b"") -> None:
        self.failed = False  # the stream told of an error, though its status was 200
        self._opaque = encoding not in (b"", b"identity")
        self._events = b"event-stream" in content_type
        # None: the first bytes decide, since many servers send events under no type.
        self._by_line = True if self._events or b"json" in content_type else None
        self._line = b""
        self._event = b""
        self._data: list[bytes] = []

    def feed(self, data: bytes) -> int:
        """How many tokens these bytes complete."""
        if self._opaque or not data:
            return 0
        if self._by_line is None:
            self._events = bool(_EVENT_FIELD.match(data))
            self._by_line = self._events or (data.startswith(b'{"') and data.endswith(b"}\n"))
        if not self._by_line:
            return 1
        *lines, self._line = (self._line + data).split(b"\n")
        self._line = self._line[:_MAX_LINE_BYTES]
        read = self._event_line if self._events else self._json_line
        return sum(read(line.rstrip(b"\r")) for line in lines)

    def _json_line(self, line: bytes) -> bool:
        return line.startswith(b"{") and self._is_token(line, if_not_json=False)

    def _event_line(self, line: bytes) -> bool:
        name, _, value = line.partition(b":")
        value = value.removeprefix(b" ")
        if name == b"event":
            self._event = value
        elif name == b"data" and len(self._data) < 64:
            self._data.append(value)
        if line:
            return False
        event, data, self._event, self._data = self._event, b"\n".join(self._data), b"", []
        self.failed |= event == b"error"
        if event == b"error" or event in _SILENT_EVENTS or data in (b"", b"[DONE]"):
            return False
        return self._is_token(data, if_not_json=True)

    def _is_token(self, data: bytes, if_not_json: bool) -> bool:
        try:
            value = json.loads(data)
            if not isinstance(value, dict):
                return value not in (None, "", [])
            self.failed |= bool(value.get("error"))
            # OpenAI's Responses API repeats the whole text in events that are not deltas.
            kind = str(value.get("type"))
            repeats = kind.startswith("response.") and not kind.endswith(".delta")
            return not (repeats or value.get("error")) and _has_text(value)
        except (ValueError, RecursionError):
            return if_not_json


def _has_text(value: object, key: str = "") -> bool:
    if isinstance(value, dict):
        return any(_has_text(each, name) for name, each in value.items())
    if isinstance(value, list):
        return any(key in _ID_KEYS or _has_text(each, key) for each in value)
    return key in _TEXT_KEYS and isinstance(value, str) and value != ""
