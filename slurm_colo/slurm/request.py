"""What we keep in a job's AdminComment: the user's request, and the GPU that it was given.

Each is one word, a versioned tag and a URL query, so other tools' text may stand beside them:

    colo/1?role=train&mem=12G colo-bound/1?node=n1&gpus=2&shards=15&...

etc/colo.lua writes the first word, and the dispatcher the second. `colo restore` puts
colo-restored/1 in place of the second. While the job waits, a last part in plain words tells why:

    colo/1?role=train colo-waits: 1 GPU; no GPU has 12 GiB free
"""

import re
from functools import lru_cache
from typing import Annotated, NamedTuple
from urllib.parse import parse_qsl, urlencode

import msgspec
from msgspec import Meta, Struct

from slurm_colo.model import ColoError, Endpoint, Options, Role, Slo, parse_size_mib, printable

MAX_ARGUMENT_BYTES = 1000  # as in colo_state.lua
ALONE_AFTER = 2  # setbacks

_REQUEST, _BINDING = "colo/1?", "colo-bound/1?"
_RESTORED = "colo-restored/1"
_REASON = "colo-waits:"
_MAX_REASON = 200
_CACHED = 32768  # every tick reads every job's comment again
_ENDPOINT = re.compile(
    r"(\d{1,5}|auto)(/[\w.~/-]*)?(?:#([A-Za-z_:][\w:]*))?(?:#?\{([^{}]+)\})?", re.ASCII
)
_LABEL = re.compile(r'([A-Za-z_]\w*)(!?)="?([^",]*)', re.ASCII)
SERVICE_NAME = re.compile(r"[A-Za-z0-9][\w.-]{0,62}", re.ASCII)


class EarlyWarning(NamedTuple):
    """A job's --signal, on which it is taken to save its work."""

    signal: str
    lead_s: int
    shell_only: bool


class Request(Struct, frozen=True):
    """A --colo job's options, and the parts of its request that parking and binding overwrite."""

    options: Options
    gpus: Annotated[int, Meta(ge=1)] = 1  # on each node
    model: str | None = None
    gres: str = ""  # its gres other than GPUs
    args: str = ""  # the script's. Others can read the comment, so the dispatcher fills them in
    nodes: str | None = None
    exclude: str | None = None
    begin: int = 0  # Unix time
    throttle: int = 0  # an array's %limit; 0 for none
    signal: str = ""  # as given to --signal
    node_count: Annotated[int, Meta(ge=1)] = 1
    consent: bool = False  # to being requeued: by --requeue, submitit or the site's preemption
    submitit: bool = False  # which takes any exception in the job for its result
    by_default: bool = False  # its user did not write --colo
    needs_shards: bool = False  # its srun has asked for them, so it cannot run on a whole GPU
    args_file: str = ""  # where the dispatcher finds `args`

    @property
    def all_gpus(self) -> int:
        return self.gpus * self.node_count

    @property
    def swappable(self) -> bool:
        """Ranks on other nodes would wait for it in vain, and an SLO would be missed."""
        options = self.options
        willing = options.swap and (options.swap_after_s is not None or not options.slo)
        return willing and options.preload and self.node_count == 1

    @property
    def warning(self) -> EarlyWarning | None:
        match = re.fullmatch(r"(?:([RB]+):)?(\w+)(?:@(\d{1,5}))?", self.signal, re.ASCII)
        if not match or match[2] == "0":  # sbatch tells the filter 0@0 for a job without one
            return None
        return EarlyWarning(match[2], int(match[3] or 60), "B" in (match[1] or ""))


class Binding(Struct, frozen=True):
    node: str  # several have commas between them
    gpus: tuple[int, ...]  # the same on each node
    shards: int  # of each GPU
    bound_s: int
    why: str
    nice: int = 0  # on mixed nodes the bind wipes it
    guest: bool = False  # on mixed nodes: it joined out of turn
    mem_mib: int = 0  # reserved on each GPU at first; 0: as much as its shards stand for
    limit_mib: int = 0  # only a borrower has one
    util_pct: int = 100  # the load that it was placed for
    setbacks: int = 0  # how often the job was requeued because it shared
    since_s: int = 0  # when it first became ready, which is its place in the queue
    recalls: int = 0  # how often it was requeued because its lease had run out
    ran_s: int = 0  # in its earlier runs, if it has a lease
    billed_pct: int = 0  # of each GPU; 0 where the site keeps no accounts
    rebill: bool = False  # Slurm would keep the bill of an earlier run

    @property
    def restarts(self) -> int:
        return self.setbacks + self.recalls

    @property
    def nodes(self) -> list[str]:
        return self.node.split(",")

    @property
    def places(self) -> list[tuple[str, int]]:
        return [(node, number) for node in self.nodes for number in self.gpus]


def _fields(comment: str, tag: str) -> dict[str, str] | None:
    for word in comment.split():
        if word.startswith(tag):
            return dict(parse_qsl(word.removeprefix(tag)))
    return None


def _endpoint(text: str) -> Endpoint:
    match = _ENDPOINT.fullmatch(text)
    if not match or not (match[1] == "auto" or 0 < int(match[1]) < 65536):
        raise ValueError(f"{text!r} is not PORT[/path]")
    labels = tuple((name, not no, value) for name, no, value in _LABEL.findall(match[4] or ""))
    port = 0 if match[1] == "auto" else int(match[1])
    return Endpoint(port, match[2] or "/metrics", match[3], labels)


def _name(text: str) -> str:
    if not SERVICE_NAME.fullmatch(text):
        raise ValueError(f"{text!r} is not a service's name")
    return text


def _number(text: str, lowest: float, highest: float) -> float:
    number = float(text.removesuffix("%"))
    if not lowest <= number <= highest:
        raise ValueError(f"{text!r} is out of range")
    return number


def _seconds(text: str) -> int:
    if not re.fullmatch("0*[1-9][0-9]{0,5}[smh]", text):
        raise ValueError(f"{text!r} is not a time")
    return int(text[:-1]) * {"s": 1, "m": 60, "h": 3600}[text[-1]]


def _yes(text: str) -> bool:
    if text not in ("yes", "no"):
        raise ValueError(f"{text!r} is neither yes nor no")
    return text == "yes"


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
        mps=given.get("mps") == "shared" or _yes(given.get("mps", "yes")),
        shares_server=given.get("mps") == "shared",
        preload=_yes(given.get("preload", "yes")),
        swap=given.get("swap") != "no",
        swap_after_s=_seconds(given["swap"]) if given.get("swap", "no") != "no" else None,
        lease_s=_seconds(given["lease"]) if "lease" in given else None,
        name=_name(given["name"]) if "name" in given else None,
    )


@lru_cache(_CACHED)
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


@lru_cache(_CACHED)
def read_binding(comment: str) -> Binding | None:
    fields = _fields(comment, _BINDING) or {}
    try:
        gpus = fields.get("gpus", "").split("-")
        return msgspec.convert({**fields, "gpus": gpus}, Binding, strict=False)
    except ValueError:
        return None


def is_restored(comment: str) -> bool:
    return _RESTORED in comment.split()


def with_reason(comment: str, text: str) -> str:
    """End the comment with why the job waits, in place of the last reason. No text removes it."""
    # The text may quote a user's names. With a space after each "colo", none can be a word of ours.
    words = printable(text)[:_MAX_REASON].split()
    safe = re.sub(r"(?<!\S)colo(?=/\d|-\w+[/:])", "colo ", " ".join(words))
    kept = f"{comment} ".partition(f" {_REASON} ")[0].removesuffix(" ")
    return f"{kept} {_REASON} {safe}" if safe else kept


def _unbound(comment: str) -> str:
    return re.sub(rf" ({re.escape(_BINDING)}\S*|{_RESTORED})", "", with_reason(comment, ""))


def with_binding(comment: str, binding: Binding) -> str:
    fields = msgspec.structs.asdict(binding) | {"gpus": "-".join(map(str, binding.gpus))}
    return f"{_unbound(comment)} {_BINDING}{urlencode(fields)}"


def as_restored(comment: str) -> str:
    return f"{_unbound(comment)} {_RESTORED}"


def has_reason(comment: str) -> bool:
    return f" {_REASON} " in comment


def has_request(text: str) -> bool:
    return _REQUEST in text


def with_consent(comment: str) -> str:
    return comment.replace(_REQUEST, f"{_REQUEST}consent=1&", 1)


def without_ours(comment: str) -> str:
    return re.sub(r"(?<!\S)colo(-\w+)?/\d\S* ?", "", with_reason(comment, "")).strip()
