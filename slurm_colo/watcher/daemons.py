"""The node's MPS daemons: one for each GPU and user, for as long as a job needs it."""

import asyncio
import logging
from collections import defaultdict
from pathlib import Path

from slurm_colo.gpu.mps import MpsDaemon
from slurm_colo.gpu.nvml import Device
from slurm_colo.model import ColoError

log = logging.getLogger(__name__)

_Key = tuple[Device, int]


class Daemons:
    def __init__(self, program: str, folder: Path) -> None:
        self._program, self._folder = program, folder
        self._daemons: dict[_Key, MpsDaemon] = {}
        self._users: dict[_Key, set[int]] = defaultdict(set)
        self._locks: dict[_Key, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._problems: dict[_Key, str] = {}

    def get(self, gpu: Device, uid: int) -> MpsDaemon:
        if (gpu, uid) not in self._daemons:
            directory = self._folder / f"{gpu.index}-{uid}"
            self._daemons[gpu, uid] = MpsDaemon(self._program, directory, gpu.uuid, uid)
        return self._daemons[gpu, uid]

    def problem(self, gpu: Device) -> str | None:
        return next((text for key, text in self._problems.items() if key[0] == gpu), None)

    def adopt(self, gpu: Device, uid: int, raw_id: int) -> None:
        self._users[gpu, uid].add(raw_id)

    async def acquire(self, gpu: Device, uid: int, raw_id: int) -> None:
        self.adopt(gpu, uid, raw_id)
        async with self._locks[gpu, uid]:
            try:
                await asyncio.to_thread(self.get(gpu, uid).start)
            except (ColoError, OSError) as error:
                self._note((gpu, uid), f"MPS cannot start: {error}")
                raise ColoError(str(error)) from error
            self._problems.pop((gpu, uid), None)

    async def release(self, gpu: Device, uid: int, raw_id: int) -> None:
        key = gpu, uid
        self._users[key].discard(raw_id)
        async with self._locks[key]:
            if self._users[key]:
                await self._check(key)  # a client that was killed can fault its server
            else:
                await asyncio.to_thread(self.get(*key).stop)
                self._problems.pop(key, None)

    async def check(self) -> None:
        for key in [key for key, users in self._users.items() if users]:
            async with self._locks[key]:
                if self._users[key] and key not in self._problems:
                    await self._check(key)

    async def _check(self, key: _Key) -> None:
        if problem := await asyncio.to_thread(self.get(*key).problem):
            self._note(key, problem)

    def _note(self, key: _Key, problem: str) -> None:
        if self._problems.get(key) != problem:
            log.warning("GPU %d, uid %d: %s", key[0].index, key[1], problem)
        self._problems[key] = problem
