"""Messages to and from the dispatcher, and the client that carries them.

A call is an HTTP POST of JSON to /v1/ROUTE. Its munge credential holds a digest of the route and
the body, so it names the caller and cannot be moved to another request.
"""

import hashlib
import http.client
from typing import Literal, TypeVar

import msgspec
from msgspec import Struct

from slurm_colo import munge
from slurm_colo.config import Settings
from slurm_colo.model import ColoError, Run, SloStatus

CREDENTIAL_HEADER = "X-Munge"
MAX_REQUEST_BYTES = 16 * 2**20

Reply = TypeVar("Reply")


class JobStatus(Struct, kw_only=True):
    job_id: str  # as squeue writes it: 12, or 12_3 for an array task
    uid: int
    user: str = ""
    name: str = ""
    role: Literal["train", "infer", "whole"] = "whole"  # whole: a job without --colo
    threads_pct: int = 100
    mps: bool = False
    reserved_mib: int | None = None
    memory_mib: int | None = None
    util_pct: float | None = None
    paused_pct: float = 0.0
    slo: SloStatus | None = None
    placement: str | None = None


class GpuStatus(Struct, kw_only=True):
    node: str
    index: int
    uuid: str
    model: str
    total_mib: int
    memory_mib: int | None = None
    util_pct: float | None = None  # the share of time in which any kernel ran
    recent_util_pct: list[float | None] = []  # oldest first, a report apart
    pool: bool = False
    usable: bool = True
    sharing: Literal["mps", "time-sliced"] | None = None
    problem: str | None = None
    jobs: list[JobStatus] = []


class NodeReport(Struct):
    """What a watcher sees. Route: report."""

    node: str
    gpus: list[GpuStatus]
    running: list[Run] = []  # the samples so far, of the jobs that have new ones
    finished: list[Run] = []  # sent until a reply confirms them


class Waiting(Struct):
    job_id: str
    uid: int
    user: str
    name: str
    reason: str


class Status(Struct):
    """The cluster as colo-status shows it. Route: status."""

    gpus: list[GpuStatus]
    waiting: list[Waiting]
    problems: list[str]


class Decide(Struct):
    """Place this job now if it can be placed. Route: decide. The reply is a line of text."""

    job_id: int


def digest(route: str, body: bytes) -> bytes:
    return hashlib.sha256(route.encode() + b"\0" + body).digest()


class Dispatcher:
    """A blocking client. Whatever goes wrong is raised as a ColoError."""

    def __init__(self, settings: Settings, timeout_s: float = 30) -> None:
        self._host, self._port = settings.dispatcher.host, settings.dispatcher.port
        self._munge_socket = settings.slurm.munge_socket
        self._timeout_s = timeout_s

    def call(self, route: str, request: object, reply_type: type[Reply]) -> Reply:
        body = msgspec.json.encode(request)
        if len(body) > MAX_REQUEST_BYTES:
            raise ColoError("the request is too large for the dispatcher; send it in parts")
        headers = {CREDENTIAL_HEADER: munge.encode(digest(route, body), self._munge_socket)}
        connection = http.client.HTTPConnection(self._host, self._port, timeout=self._timeout_s)
        try:
            connection.request("POST", f"/v1/{route}", body, headers)
            response = connection.getresponse()
            reply = response.read()
            if response.status != 200:
                raise ColoError(reply.decode(errors="replace"))
            return msgspec.json.decode(reply, type=reply_type)
        except (OSError, http.client.HTTPException, msgspec.DecodeError) as error:
            raise ColoError(
                f"the dispatcher at {self._host}:{self._port} does not answer ({error}); "
                "ask your admin to start colo-dispatcher"
            ) from error
        finally:
            connection.close()
