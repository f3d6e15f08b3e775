"""What installing or removing the toolkit would change. Nothing here writes."""

import os
import re
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from msgspec.structs import replace

from slurm_colo.admin.setup import hazards, lua_pool, mixed_nodes, plugin, settings_file, templates
from slurm_colo.admin.setup.conffile import Conf
from slurm_colo.admin.setup.hooks import CLI_FILTER, JOB_SUBMIT, Hooks
from slurm_colo.admin.setup.pool import Pool
from slurm_colo.admin.setup.preload import build_preload, is_current
from slurm_colo.admin.setup.record import Record, read_record, record_path
from slurm_colo.admin.setup.tree import Change, Tree, encode
from slurm_colo.config import Settings, parse_settings
from slurm_colo.gpu.inventory import Inventory
from slurm_colo.model import ColoError
from slurm_colo.slurm.release import (
    COUNTS_SHARDS,
    OLDEST_SLURM,
    Release,
    release_name,
    require_mixed,
)

_SLURM_CONF = Path("/etc/slurm/slurm.conf")
_CACHED_CONF = Path("/run/slurm/conf/slurm.conf")
_OBSERVING_UNITS = ("colo-dispatcher.service", "colo-watcher.service")
_SHARING_UNITS = ("colo-restore.service", "colo-restore.timer")
_LOGIND_FILE = "logind.conf.d/slurm-colo.conf"
_LOGIND = b"""\
# Written by `colo setup`. Otherwise a logout deletes the files of that user's MPS servers.
[Login]
RemoveIPC=no
"""
_SYSTEM_PATH = ("/usr/local/sbin", "/usr/local/bin", "/usr/sbin", "/usr/bin", "/sbin", "/bin")


def slurm_conf_path() -> Path:
    """The file that Slurm's commands read."""
    if chosen := os.environ.get("SLURM_CONF"):
        return Path(chosen).absolute()
    return _CACHED_CONF if _CACHED_CONF.exists() and not _SLURM_CONF.exists() else _SLURM_CONF


def is_cache(folder: Path) -> bool:
    """Where slurmd or sackd keeps what slurmctld has handed out. Jobs get the first name."""
    return folder.resolve().name == "conf-cache" or folder == _CACHED_CONF.parent


def plugin_path(settings: Settings) -> Path:
    return Path(settings.setup.lib_dir, "colo.so")


def has_cons_tres(select_type: str, release: Release) -> bool:
    return select_type == "select/cons_tres" or (not select_type and release >= (23, 11))


@dataclass(frozen=True)
class Host:
    """Where things are on the machine that setup runs on."""

    slurm_conf: Path
    colo_toml: Path
    commands: Path  # Slurm's
    release: Release
    tree: Tree = field(default_factory=Tree)
    compiler: str | None = None

    @cached_property
    def record(self) -> Record | None:
        return read_record(self.tree, self.slurm_conf)

    def settings(self) -> Settings:
        return parse_settings(self.tree.text(self.colo_toml) or "", self.colo_toml)

    def read_slurm(self) -> Conf:
        if self.tree.read(self.slurm_conf) is None:
            raise ColoError(
                f"{self.slurm_conf} is missing; set SLURM_CONF to the cluster's file, or on a "
                "configless host start slurmd or sackd"
            )
        return Conf(self.tree, self.slurm_conf)

    def read_beside(self, slurm: Conf) -> tuple[Conf, Conf]:
        """gres.conf and plugstack.conf."""
        etc_dir = self.slurm_conf.parent
        plugstack = etc_dir / (slurm["PlugStackConfig"] or "plugstack.conf")
        return Conf(self.tree, etc_dir / "gres.conf"), Conf(self.tree, plugstack, includes=False)


@dataclass(frozen=True)
class Plan:
    changes: list[Change]  # in a safe order: slurm.conf names no file that is not there
    notes: list[str]
    steps: list[str]  # what setup leaves to the admin


class _Draft:
    """Starts from the site without us, so adding nothing is how to uninstall."""

    def __init__(self, host: Host, slurm: Conf, settings: Settings) -> None:
        self.host, self.slurm, self.settings = host, slurm, settings
        self.gres, self.plugstack = host.read_beside(slurm)
        self.hooks = Hooks(host.tree, slurm, host.release)
        self._files: dict[Path, bytes] = {}
        self.notes: list[str] = []
        self.proposed_swap_gib = 0

    def add_observing(self, *, only: bool) -> None:
        run_dir, library = self.settings.watcher.run_dir, plugin_path(self.settings)
        for path in (self.host.slurm_conf, library, run_dir):
            if not re.fullmatch(r"/[\w/.+@-]*", str(path)):
                raise ColoError(f"Slurm cannot be given the path {path}; choose a plain, full one")
        for key in ("Prolog", "Epilog"):
            self.hooks.add_script(key, sys.executable, run_dir)
        # "optional": if it cannot load, as after a Slurm upgrade, only --colo stops working.
        self.plugstack.append(f"optional {library} run_dir={run_dir}" + " observe_only" * only)
        self._files[library] = self._plugin(library)
        self._add_units(_OBSERVING_UNITS)

    def add_sharing(
        self, partition: str, inventories: Sequence[Inventory], *, anew: bool, keep_open: bool
    ) -> None:
        tree, settings, mixed = self.host.tree, self.settings, self.settings.slurm.mixed
        if not has_cons_tres(self.slurm["SelectType"], self.host.release):
            raise ColoError("shards need SelectType=select/cons_tres; set that in slurm.conf first")
        pool = Pool(self.slurm, self.gres, inventories, settings.watcher.swap_mib)
        self.proposed_swap_gib = pool.proposed_swap_gib
        if mixed:
            require_mixed(self.host.release)
            self.notes += mixed_nodes.check(self.slurm, pool.models)
            self.hooks.add_mixed()
        private, warnings = hazards.private_shm(tree, self.slurm, pool.devices)
        pool.alone.update(private)
        pool.write(partition, mixed, self.host.release, anew=anew, keep_open=keep_open)
        self.notes += [*pool.notes, *map(str, warnings)]
        self.slurm.add_to("PrologFlags", "Alloc")
        table = lua_pool.fields(self.slurm, pool, partition, settings, self.host.release)
        for hook in (JOB_SUBMIT, CLI_FILTER):
            self.hooks.add_lua(hook, table)
        self._add_units(_SHARING_UNITS)
        if self.settings.watcher.preload:
            library = self.settings.setup.preload_path
            self._files[library] = self._preload(library)
        self._files[Path(settings.setup.unit_dir).parent / _LOGIND_FILE] = _LOGIND
        self.notes += map(str, hazards.long_pipes(settings.watcher.run_dir, inventories))
        self.notes += map(str, hazards.stray_numbers(tree, self.slurm, settings))

    def drop_sharing(self) -> None:
        for hook in (JOB_SUBMIT, CLI_FILTER):
            self.hooks.remove_lua(hook)

    def _plugin(self, library: Path) -> bytes:
        host, built = self.host, self.host.tree.read(library)
        if built and not plugin.staleness(built, host.release):
            return built
        headers = plugin.find_headers(host.commands, self.settings.setup.include_dir)
        return plugin.build_plugin(headers, host.release, host.compiler)

    def _preload(self, library: Path) -> bytes:
        built = self.host.tree.read(library)
        return built if built and is_current(built) else build_preload(self.host.compiler)

    def _add_units(self, names: Sequence[str]) -> None:
        host, user = self.host, self.settings.dispatcher.user
        environment = {
            "COLO_CONFIG": host.colo_toml,
            "PATH": ":".join(dict.fromkeys([str(host.commands), *_SYSTEM_PATH])),
        }
        if host.slurm_conf != _SLURM_CONF and not host.tree.cached:
            environment["SLURM_CONF"] = host.slurm_conf
        for name in names:
            text = templates.unit(name, sys.executable, user, environment)
            self._files[Path(self.settings.setup.unit_dir, name)] = encode(text)

    def plan(self, record: Record | None, toml: str | None) -> Plan:
        host = self.host
        ours = self._files | _encoded(self.hooks.files)
        entries = _encoded(self.hooks.entries)
        if record:
            record = replace(record, files=tuple(sorted(map(str, ours))))
        before = map(Path, host.record.files if host.record else ())
        slurms = self.plugstack.texts() | self.gres.texts() | self.slurm.texts()
        wanted = {
            **ours,
            **entries,
            **_encoded({host.colo_toml: toml}),
            **_encoded({} if host.tree.cached else slurms),
            **{path: None for path in before if path not in ours},
            record_path(host.slurm_conf): record.encode() if record else None,
        }
        changes = [change for item in wanted.items() if (change := host.tree.change(*item))]
        changes.sort(key=lambda change: change.new is None)
        return Plan(changes, self.notes, self.hooks.steps)


def _encoded(texts: Mapping[Path, str | None]) -> dict[Path, bytes | None]:
    return {path: None if text is None else encode(text) for path, text in texts.items()}


def install(
    host: Host,
    partition: str,
    pool: Sequence[Inventory],
    mixed: bool | None = None,
    *,
    preload: bool | None = None,
    swap_mib: int | None = None,
    anew: bool = True,
    keep_open: bool = True,
) -> Plan:
    """With no pool, the toolkit only observes. `anew`: the admin has just named the pool.

    Unless `mixed` is given, a site keeps what it has, and a new one has mixed nodes if it can.
    """
    if host.release < OLDEST_SLURM:
        raise ColoError(f"Slurm {release_name(host.release)} is too old; 22.05 is needed")
    slurm, path = host.read_slurm(), host.colo_toml
    if (
        pool
        and mixed is None
        and host.release >= COUNTS_SHARDS
        and not (host.record or Record()).pool
    ):
        try:
            return install(host, partition, pool, True, preload=preload, swap_mib=swap_mib)
        except ColoError as error:
            plan = install(host, partition, pool, False, preload=preload, swap_mib=swap_mib)
            plan.notes.append(f"The nodes are set aside for --colo jobs, since {error}.")
            return plan
    mixed = bool(pool) and (host.settings().slurm.mixed if mixed is None else mixed)
    # To a job that loses MPS, its GPU's number means another GPU, perhaps an ordinary job's.
    uuids = mixed and not hazards.devices_constrained(host.tree, slurm)
    toml = settings_file.updated(
        host.tree.text(path),
        path,
        slurm,
        partition if pool else "",
        mixed,
        uuids=uuids,
        preload=True if swap_mib else preload,
        swap_mib=swap_mib,
    )
    draft = _Draft(host, slurm, parse_settings(toml, path))
    draft.add_observing(only=not pool)
    if pool:
        draft.add_sharing(partition, pool, anew=anew, keep_open=keep_open)
    else:
        draft.drop_sharing()
    if preload or swap_mib:
        draft.notes.append(
            "Each node tries the preload on an idle GPU before its jobs get it. Until it has "
            "passed, colo-status says so."
        )
    if preload and draft.proposed_swap_gib and not draft.settings.watcher.swap_mib:
        draft.notes.append(
            f"To let idle jobs lend their whole GPUs, add --swap {draft.proposed_swap_gib}G. That "
            "sets as much of the host's memory aside for each GPU."
        )
    if draft.settings.watcher.swap_mib and "memory" not in slurm["SelectTypeParameters"].lower():
        draft.notes.append(
            "SelectTypeParameters does not name memory, so Slurm may not keep jobs out of what is "
            "set aside for swapping. Use CR_Core_Memory or its like."
        )
    draft.notes += hazards.site_notes(slurm)
    if draft.hooks.configless and not draft.hooks.scripts_handed_out:
        draft.notes.append(
            "Configless Slurm hands out slurm.conf, but not our prolog. Give every node our files "
            "before slurmctld restarts: a missing prolog drains a node."
        )
    return draft.plan(Record(partition, tuple(pool)), toml)


def uninstall(host: Host, *, scripts_in_use: bool) -> Plan:
    """colo.toml stays if the admin has edited it, and so does the history."""
    draft = _Draft(host, host.read_slurm(), host.settings())
    draft.drop_sharing()
    draft.hooks.remove_scripts(in_use=scripts_in_use)
    toml = host.tree.text(host.colo_toml)
    untouched = settings_file.is_as_written(toml or "", host.colo_toml, draft.slurm)
    draft.notes.append(f"The history stays in {draft.settings.history.path}.")
    return draft.plan(None, None if untouched else toml)
