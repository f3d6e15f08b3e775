"""What we keep in a job's AdminComment: the user's request, and the GPU that it was given.

Each is one word, a versioned tag and a URL query, so other tools' text may stand beside them:

    colo/1?role=train&mem=12G colo-bound/1?node=n1&gpu=2&shards=15&...

etc/colo.lua writes the first word, and the dispatcher the second.
"""

import re
from urllib.parse import parse_qsl, urlencode

import msgspec
from msgspec import Struct

from slurm_colo.model import ColoError, Endpoint, Options, Role, Slo, parse_size_mib

MAX_ARGUMENT_BYTES = 1000  # as in colo.lua

_REQUEST, _BINDING = "colo/1?", "colo-bound/1?"
_ENDPOINT = re.compile(r"(\d{1,5})(/[\w.~/-]*)?(?:#([A-Za-z_:][\w:]*))?", re.ASCII)


class Request(Struct, frozen=True):
    """A --colo job's options, and the parts of its request that parking and binding overwrite."""

    options: Options
    model: str | None = None
    gres: str = ""  # its gres other than GPUs
    args: str = ""
    nodes: str | None = None
    exclude: str | None = None
    begin: int = 0  # Unix time
    throttle: int = 0  # an array's %limit; 0 for none
    partition: str | None = None  # the one it asked for, if not the pool


class Binding(Struct, frozen=True):
    node: str
    gpu: int
    shards: int
    bound_s: int
    why: str


def _fields(comment: str, tag: str) -> dict[str, str] | None:
    for word in comment.split():
        if word.startswith(tag):
            return dict(parse_qsl(word.removeprefix(tag)))
    return None


def _endpoint(text: str) -> Endpoint:
    match = _ENDPOINT.fullmatch(text)
    if not match or not 0 < int(match[1]) < 65536:
        raise ValueError(f"{text!r} is not PORT[/path]")
    return Endpoint(int(match[1]), match[2] or "/metrics", match[3])


def _number(text: str, lowest: float, highest: float) -> float:
    number = float(text.removesuffix("%"))
    if not lowest <= number <= highest:
        raise ValueError(f"{text!r} is out of range")
    return number


def _options(given: dict[str, str]) -> Options:
    return Options(
        role=Role(given.get("role", "")),
        mem_mib=parse_size_mib(given["mem"]) if "mem" in given else None,
        util_pct=_number(given["util"], 0, 100) if "util" in given else None,
        threads_pct=int(_number(given["threads"], 1, 100)) if "threads" in given else None,
        slowdown=_number(given["slowdown"], 1, 1e9) if "slowdown" in given else None,
        slo=Slo.parse(given["slo"]) if "slo" in given else None,
        metrics=_endpoint(given["metrics"]) if "metrics" in given else None,
        profile=given.get("profile"),
    )


def read_request(comment: str) -> Request | None:
    """The SPANK plugin ran on the user's side, so its checks are repeated here."""
    fields = _fields(comment, _REQUEST)
    if fields is None:
        return None
    try:
        options = msgspec.to_builtins(_options(fields))
        return msgspec.convert({**fields, "options": options}, Request, strict=False)
    except (ValueError, ColoError) as error:
        raise ColoError(
            f"its --colo options cannot be read ({error}); cancel it and submit it again"
        ) from error


def read_binding(comment: str) -> Binding | None:
    try:
        return msgspec.convert(_fields(comment, _BINDING), Binding | None, strict=False)
    except ValueError:
        return None


def with_binding(comment: str, binding: Binding) -> str:
    rest = re.sub(rf" {re.escape(_BINDING)}\S*", "", comment)
    return f"{rest} {_BINDING}{urlencode(msgspec.structs.asdict(binding))}"
