"""The memory that a job's processes share with the watcher. preload/page.h says what it holds.

The job can write all of it, so we keep our own account of whatever we put there.
"""

import ctypes
import fcntl
import mmap
import os
import platform
import uuid
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from ctypes import c_long, c_ubyte, c_uint32, c_uint64

PROTOCOL = b"2"
SLOTS, GPUS = 128, 16

# conda's Python has neither os.memfd_create nor these constants.
_CLOSE_ON_EXEC, _ALLOW_SEALING = 1, 2
_ADD_SEALS, _SEAL_SEALS, _SEAL_SHRINK, _SEAL_GROW = 1033, 1, 2, 4
_FUTEX = 202 if platform.machine() == "x86_64" else 98  # the library also builds on aarch64
_FUTEX_WAKE, _ALL_THREADS = 1, 2**31 - 1
_libc = ctypes.CDLL(None, use_errno=True)


def tell(part: ctypes.Structure, field: str, value: int) -> None:
    """Set a futex, and wake the threads that wait for it to change."""
    setattr(part, field, value)
    address = ctypes.addressof(part) + getattr(type(part), field).offset
    _libc.syscall(*map(c_long, (_FUTEX, address, _FUTEX_WAKE, _ALL_THREADS)))


class Slot(ctypes.Structure):
    _fields_ = (
        ("gate", c_uint32),
        ("room", c_uint32),
        ("launches", c_uint64),
        ("work_ns", c_uint64 * GPUS),
        ("taken_ns", c_uint64 * GPUS),
        ("bytes", c_uint64 * GPUS),
    )

    def tell(self, field: str, value: int) -> None:
        tell(self, field, value)

    def clear(self) -> None:
        ctypes.memset(ctypes.addressof(self), 0, ctypes.sizeof(self))
        self.tell("gate", 0)


class RefusalCounts(ctypes.Structure):
    _fields_ = (
        ("count", c_uint64),
        ("at_ns", c_uint64),
        ("bytes", c_uint64),
        ("by_cap", c_uint64),
        ("later_bytes", c_uint64),
    )


class SwapSlot(ctypes.Structure):
    _fields_ = (
        ("move", c_uint32),
        ("move_column", c_uint32),
        ("move_out", c_uint32),
        ("moved", c_uint32),
        ("move_bytes", c_uint64),
        ("stalls_ns", c_uint64),
        ("calls", c_uint32),
        ("waits", c_uint32),
        ("fixed", c_uint32),
        ("barred", c_uint32),
        ("movable", c_uint64 * GPUS),
        ("away", c_uint64 * GPUS),
        ("wanted", c_uint64 * GPUS),
    )


class Swap(ctypes.Structure):
    _fields_ = (
        ("beat", c_uint32),
        ("hold", c_uint32),
        ("room_bytes", c_uint64 * GPUS),
        ("slots", SwapSlot * SLOTS),
        ("residue_bytes", c_uint64 * GPUS),
        ("spill_bytes", c_uint64 * GPUS),
        ("fixed", c_uint32),
    )


class Page(ctypes.Structure):
    _fields_ = (
        ("bound_us", c_uint32),
        ("serves", c_uint32),
        ("alone", c_uint32),
        ("lends", c_uint32),
        ("refusals", RefusalCounts),
        ("uuids", c_ubyte * 16 * GPUS),
        ("slots", Slot * SLOTS),
        ("swap", Swap),
    )


def make_page(gpu_uuids: Sequence[str]) -> tuple[Page, int]:
    """With the descriptor to hand out. Its size is sealed, so no job can make our reads fault."""
    if (file := _libc.memfd_create(b"colo-preload", _CLOSE_ON_EXEC | _ALLOW_SEALING)) < 0:
        raise OSError(ctypes.get_errno(), "cannot make the preload's page")
    with ExitStack() as stack:
        stack.callback(os.close, file)
        os.ftruncate(file, ctypes.sizeof(Page))
        fcntl.fcntl(file, _ADD_SEALS, _SEAL_SEALS | _SEAL_SHRINK | _SEAL_GROW)
        page = Page.from_buffer(mmap.mmap(file, ctypes.sizeof(Page)))
        stack.pop_all()
    for column, name in zip(page.uuids, gpu_uuids, strict=False):
        with suppress(ValueError):
            column[:] = uuid.UUID(name.removeprefix("GPU-")).bytes
    return page, file
