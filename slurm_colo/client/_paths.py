"""Which HTTP requests are inference. The others are quick or endless, and would skew latency."""

from __future__ import annotations

import re
from collections.abc import Collection
from fnmatch import fnmatchcase

_CHORE = re.compile(
    r"""
      /(metrics|health(z|check|_check|_generate)?|ready|readyz|readiness|live|livez|liveness|ping)/?$
    | /(heartbeat|socket\.io|_stcore)(/|$)
    | ^/(v1/models|api/(tags|ps|version)|props|slots|version|info|config|docs|redoc|-/routes)/?$
    | ^/(load|v1/loads|get_load|is_sleeping|is_paused|(get_)?(server|model)_info|v1/models/[^:]+)/?$
    | ^/(assets|static)/ | ^/(openapi|manifest)\.json$ | \.(css|js|ico|woff2?)$
    """,
    re.VERBOSE,
)
_GRADIO = "/gradio_api/"
_GRADIO_WORK = re.compile(r"GET (queue/data|call/.+/.+)$|POST (queue/join$|(call|run|api)/)")


def is_inference(method: str, path: str, ignore: Collection[str] = ()) -> bool:
    """`ignore` holds paths, in which `*` stands for any text."""
    if method in ("HEAD", "OPTIONS") or any(path == p or fnmatchcase(path, p) for p in ignore):
        return False
    if _GRADIO in path:
        return bool(_GRADIO_WORK.match(f"{method} {path.partition(_GRADIO)[2]}"))
    return not (method == "GET" and _CHORE.search(path))
