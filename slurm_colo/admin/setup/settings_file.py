"""The few keys that setup puts in colo.toml. The rest of the file is the admin's."""

import re
from pathlib import Path

import tomlkit

from slurm_colo.admin.setup.conffile import Conf
from slurm_colo.config import parse_settings
from slurm_colo.model import ColoError

_HEADER = "# slurm-colo's settings. After a change, run `colo setup` and restart the services.\n"


def _controller(slurm: Conf) -> str:
    """The primary's address, at which the nodes reach it already."""
    hosts = [line.pairs["SlurmctldHost"] for line in slurm.lines if "SlurmctldHost" in line.pairs]
    primary = hosts[0] if hosts else slurm["ControlAddr"] or slurm["ControlMachine"]
    if not primary:
        raise ColoError(
            f"{slurm.path} names no SlurmctldHost; set SLURM_CONF to the cluster's file"
        )
    return primary.partition(",")[0].rstrip(")").rpartition("(")[2]


def updated(
    text: str | None,
    path: Path,
    slurm: Conf,
    partition: str,
    mixed: bool,
    *,
    uuids: bool = False,
    preload: bool | None = None,
    swap_mib: int | None = None,
) -> str:
    """Sets the keys that were chosen, and a few more unless the file has them."""
    before = parse_settings(text or "", path)
    body = (text or _HEADER).removeprefix("\ufeff")
    document = tomlkit.parse(body)
    if document.get("slurm", {}).get("partition") != partition:
        document.setdefault("slurm", {})["partition"] = partition
    if mixed != before.slurm.mixed:
        document.setdefault("slurm", {})["mixed"] = mixed
    if preload not in (None, before.watcher.preload):
        document.setdefault("watcher", {})["preload"] = preload
    if swap_mib not in (None, int(1024 * before.watcher.swap_gib)):
        document.setdefault("watcher", {})["swap_gib"] = (swap_mib or 0) / 1024
    munge = re.search(r"(?:^|,)(?:socket=|(?=/))([^,]+)", slurm["AuthInfo"])
    for section, key, value in [
        ("slurm", "munge_socket", munge and munge[1]),
        ("dispatcher", "user", slurm["SlurmUser"] or "root"),
        ("dispatcher", "host", _controller(slurm)),
        ("watcher", "device_names", uuids and "uuids"),
    ]:
        if value and key not in document.get(section, {}):
            document.setdefault(section, {})[key] = value
    edited = tomlkit.dumps(document)
    edited = re.sub(r"\r?\n", "\r\n", edited) if "\r\n" in body else edited
    return (text or "").removesuffix(body) + edited


def is_as_written(text: str, path: Path, slurm: Conf) -> bool:
    """Whether the file holds nothing of the admin's."""
    ours = parse_settings(text, path)
    uuids = ours.slurm.mixed and ours.watcher.device_names == "uuids"
    written = updated(
        None,
        path,
        slurm,
        ours.slurm.partition,
        ours.slurm.mixed,
        uuids=uuids,
        preload=ours.watcher.preload,
        swap_mib=int(1024 * ours.watcher.swap_gib),
    )
    return parse_settings(written, path) == ours and "#" not in text.replace(_HEADER, "", 1)
