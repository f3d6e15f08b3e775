"""Munge credentials, which tell the dispatcher who is calling."""

import ctypes
from functools import cache

from slurm_colo.model import ColoError

_OPTION_SOCKET = 8  # MUNGE_OPT_SOCKET in munge.h


@cache
def _library() -> ctypes.CDLL:
    try:
        library = ctypes.CDLL("libmunge.so.2")
    except OSError as error:
        raise ColoError(
            "libmunge is missing; run this on a host of the Slurm cluster, or source the "
            "sandbox's env.sh"
        ) from error
    library.munge_ctx_create.restype = ctypes.c_void_p
    library.munge_ctx_strerror.restype = ctypes.c_char_p
    return library


def _call(socket: str | None, function: str, first: object, *rest: object) -> None:
    library = _library()
    context = ctypes.c_void_p(library.munge_ctx_create())
    try:
        if socket:
            library.munge_ctx_set(context, _OPTION_SOCKET, socket.encode())
        if library[function](first, context, *rest):
            cause = (library.munge_ctx_strerror(context) or b"failed").decode(errors="replace")
            raise ColoError(f"munge: {cause}; check that munged runs with the cluster's key")
    finally:
        library.munge_ctx_destroy(context)


def encode(payload: bytes, socket: str | None) -> str:
    """Make a single-use credential that binds the payload to this process's uid."""
    credential = ctypes.c_void_p()
    _call(socket, "munge_encode", ctypes.byref(credential), payload, len(payload))
    try:
        return ctypes.string_at(credential).decode()
    finally:
        _library().free(credential)


def decode(credential: str, socket: str | None) -> tuple[bytes, int]:
    """Check a credential, and return its payload and uid."""
    payload, size, uid = ctypes.c_void_p(), ctypes.c_int(), ctypes.c_uint32()
    outputs = [ctypes.byref(output) for output in (payload, size, uid)]
    try:
        _call(socket, "munge_decode", credential.encode(errors="replace"), *outputs, None)
        return ctypes.string_at(payload, size.value), uid.value
    finally:
        _library().free(payload)
