"""Checks of our own settings, files and services."""

import ipaddress
import os
import socket
import sys
from collections.abc import Iterator
from pathlib import Path

import psutil

from slurm_colo.admin.doctor.cluster import SETUP
from slurm_colo.admin.doctor.facts import Facts
from slurm_colo.admin.doctor.finding import Finding, broken, ok, skipped, warning
from slurm_colo.admin.setup import pool, scope
from slurm_colo.admin.setup.plan import install
from slurm_colo.admin.setup.templates import PACKAGE
from slurm_colo.config import settings_path
from slurm_colo.model import ColoError
from slurm_colo.rpc import munge
from slurm_colo.slurm.hostlist import compress

_NETWORK = ("nfs", "cifs", "smb", "lustre", "gpfs", "beegfs", "ceph", "gluster", "sshfs", "weka")
_VOLATILE = ("tmpfs", "ramfs")


def settings(facts: Facts) -> Iterator[Finding]:
    mode = "sharing" if facts.settings().slurm.partition else "observing only"
    yield ok(f"{settings_path()} is valid; {mode}")


def files(facts: Facts) -> Iterator[Finding]:
    facts.settings()
    host = facts.host()
    if not host.record:
        copy = "copy colo.toml and colo-setup.json from the controller, then " * bool(
            host.tree.cached
        )
        yield broken(f"`colo setup` has left no record beside {host.slurm_conf}", copy + SETUP)
        return
    try:
        plan = install(host, host.record.partition, host.record.pool)
        unit = Path(facts.settings().setup.unit_dir, scope.DISPATCHER_UNIT)
        node_only = host.tree.read(unit) is None
        work = scope.divide(host, plan, managed=host.record.managed, node_only=node_only)
    except ColoError as error:
        yield warning(f"`colo setup` would fail: {error}", "mend that before the next upgrade")
        return
    if changes := work.ours + work.theirs:
        names = ", ".join(change.path.name for change in changes)
        yield warning(f"out of date: {names}", f"see `colo setup`, then {SETUP}")
    else:
        yield ok("as `colo setup` would write them")


def _uid(user: str) -> int:
    """Of `slurm(64030)`, as scontrol shows a user."""
    return int(user.rpartition("(")[2].rstrip(")") or 0)


def ownership(facts: Facts) -> Iterator[Finding]:
    slurm_uid = _uid(facts.config()["slurmuser"])
    trusted = {0, slurm_uid, _uid(facts.config()["slurmduser"])}
    fix = "install slurm-colo as root, with the system's Python, in a folder under /opt"
    code = (PACKAGE, Path(sys.executable), Path(sys.executable).resolve())
    for path in dict.fromkeys(part for each in code for part in (each, *each.parents)):
        status = path.stat()
        open_to_all = status.st_mode & 0o002 and not status.st_mode & 0o1000
        if status.st_uid not in trusted or open_to_all:
            yield warning(f"Slurm runs our code as its own user, and others can change {path}", fix)
            return
        if not status.st_mode & 0o011 and slurm_uid not in (0, status.st_uid):
            yield broken(f"SlurmUser cannot enter {path}, so the dispatcher cannot start", fix)
            return
    yield ok("no ordinary user owns the installed code")


def munge_works(facts: Facts) -> Iterator[Finding]:
    address = facts.settings().slurm.munge_socket
    munge.decode(munge.encode(b"colo doctor", address), address)
    yield ok("it signs and checks credentials")


def _addresses(host: str) -> set[str]:
    try:
        return {str(found[4][0]) for found in socket.getaddrinfo(host, None)}
    except (OSError, UnicodeError):
        return set()


def _loopback(host: str) -> bool:
    found = _addresses(host)
    return bool(found) and all(ipaddress.ip_address(each).is_loopback for each in found)


def _here(host: str) -> bool:
    local = {address.address for each in psutil.net_if_addrs().values() for address in each}
    return _loopback(host) or bool(_addresses(host) & local)


def dispatcher(facts: Facts) -> Iterator[Finding]:
    ours = facts.settings().dispatcher
    problems = [text for text in facts.status().problems if "no watcher" not in text]
    for text in problems:
        level = broken if "no job is being placed" in text else warning
        yield level(text, "see `journalctl -u colo-dispatcher`, or colo-watcher on that node")
    if not problems:
        yield ok(f"it answers at {ours.host}:{ours.port}")


def dispatcher_settings(facts: Facts) -> Iterator[Finding]:
    ours, slurm_user = facts.settings().dispatcher, facts.config()["slurmuser"].partition("(")[0]
    gpu_nodes = [node for node in facts.nodes().values() if pool.has_gpus(node)]
    if _loopback(ours.host) and not all(_here(node["NodeAddr"]) for node in gpu_nodes):
        message = (
            f"dispatcher.host, {ours.host}, is a loopback address here, out of the nodes' reach"
        )
        yield broken(message, "set it to the controller's IP address on the cluster's network")
    elif ours.user not in ("root", slurm_user):
        message = f"dispatcher.user is {ours.user}, who may not update others' jobs"
        yield broken(message, f'set dispatcher.user = "{slurm_user}"')
    else:
        yield ok(f"it runs as {ours.user}, where the nodes can reach it")


def watchers(facts: Facts) -> Iterator[Finding]:
    gpus, record = facts.status().gpus, facts.host().record
    shared = {found.node for found in record.pool} if record else set()
    reporting = {gpu.node for gpu in gpus}
    silent = [
        name
        for name, node in facts.nodes().items()
        if pool.has_gpus(node) and name not in reporting and "POWERED_DOWN" not in node["State"]
    ]
    fix = "there, run `systemctl enable --now colo-watcher`, and see `journalctl -u colo-watcher`"
    faults = [
        warning(f"{gpu.node} GPU {gpu.index}: {gpu.problem}", f"run `colo doctor` on {gpu.node}")
        for gpu in gpus
        if gpu.problem
    ]
    if silent:
        level = broken if shared.intersection(silent) or not reporting else warning
        faults.append(level(f"no watcher reports from {compress(silent)}", fix))
    yield from faults or [ok(f"reporting from {compress(sorted(reporting)) or 'no node'}")]


def database(facts: Facts) -> Iterator[Finding]:
    ours = facts.settings()
    if not _here(ours.dispatcher.host):
        yield skipped(f"run `colo doctor` on {ours.dispatcher.host} too")
        return
    path, fix = Path(os.path.realpath(ours.history.path)), "set history.path to a local disk"
    mounts = [m for m in psutil.disk_partitions(all=True) if path.is_relative_to(m.mountpoint)]
    kind = max(reversed(mounts), key=lambda mount: len(mount.mountpoint)).fstype if mounts else ""
    if any(word in kind for word in _NETWORK):
        yield broken(f"{path} is on {kind}, where SQLite can be corrupted", fix)
    elif kind in _VOLATILE:
        yield warning(f"{path} is on {kind}, so a reboot erases the history", fix)
    else:
        yield ok(f"{path} is on a local file system ({kind})")
