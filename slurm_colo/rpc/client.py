"""The client that carries messages to the dispatcher.

A call is an HTTP POST of JSON to /v1/ROUTE. Its munge credential holds a digest of the route and
the body, so it names the caller and cannot be moved to another request. The reply is signed in the
same way, so that nobody who takes the port of a dispatcher that is down can speak for it.
"""

import hashlib
import http.client
import os
import pwd
from contextlib import suppress
from typing import TypeVar

import msgspec

from slurm_colo.config import Settings
from slurm_colo.model import ColoError, printable
from slurm_colo.rpc import munge

CREDENTIAL_HEADER = "X-Munge"
MAX_REQUEST_BYTES = 16 * 2**20

Reply = TypeVar("Reply")


class DispatcherDownError(ColoError):
    """Nothing took the call."""


class DispatcherBusyError(ColoError):
    """It took the call, but has not answered in time."""


def digest(context: str, body: bytes) -> bytes:
    """`context` is a request's route, or for a reply the request's credential."""
    return hashlib.sha256(context.encode() + b"\0" + body).digest()


class Dispatcher:
    """A blocking client. Whatever goes wrong is raised as a ColoError."""

    def __init__(self, settings: Settings, timeout_s: float = 30) -> None:
        self._host, self._port = settings.dispatcher.host, settings.dispatcher.port
        self._munge_socket = settings.slurm.munge_socket
        self._user = settings.dispatcher.user
        self._timeout_s = timeout_s

    def call(self, route: str, request: object, reply_type: type[Reply]) -> Reply:
        body = msgspec.json.encode(request)
        if len(body) > MAX_REQUEST_BYTES:
            raise ColoError("the request is too large for the dispatcher; send it in parts")
        credential = munge.encode(digest(route, body), self._munge_socket)
        connection = http.client.HTTPConnection(self._host, self._port, timeout=self._timeout_s)
        connected = False
        try:
            connection.connect()
            connected = True
            connection.request("POST", f"/v1/{route}", body, {CREDENTIAL_HEADER: credential})
            response = connection.getresponse()
            reply = response.read()
            if response.status != 200:
                raise ColoError(printable(reply[:2000].decode(errors="replace")))
            self._check_signature(response.getheader(CREDENTIAL_HEADER), digest(credential, reply))
            return msgspec.json.decode(reply, type=reply_type)
        except (OSError, http.client.HTTPException, msgspec.DecodeError) as error:
            if connected and isinstance(error, TimeoutError):
                raise DispatcherBusyError(
                    f"the dispatcher at {self._host}:{self._port} is busy, and does not answer "
                    f"within {self._timeout_s:g} s; try again in a moment"
                ) from error
            raise DispatcherDownError(
                f"the dispatcher at {self._host}:{self._port} does not answer ({error}); "
                "ask your admin to start colo-dispatcher"
            ) from error
        finally:
            connection.close()

    def _check_signature(self, credential: str | None, expected: bytes) -> None:
        signed, uid = munge.decode(credential, self._munge_socket) if credential else (b"", 0)
        with suppress(KeyError):  # a uid without an account
            if signed == expected and (
                uid in (0, os.geteuid()) or pwd.getpwuid(uid).pw_name == self._user
            ):
                return
        raise ColoError(
            f"what answers at {self._host}:{self._port} is not a dispatcher run by root or "
            f"{self._user}; tell your admin"
        )
