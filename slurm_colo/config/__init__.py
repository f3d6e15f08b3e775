"""The settings in colo.toml."""

import os
import tomllib
from pathlib import Path
from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct, field

from slurm_colo.config.control import ControlSettings as ControlSettings
from slurm_colo.config.export import ExportSettings as ExportSettings
from slurm_colo.config.fairness import FairnessSettings as FairnessSettings
from slurm_colo.config.history import HistorySettings as HistorySettings
from slurm_colo.config.placement import PlacementSettings as PlacementSettings
from slurm_colo.model import ColoError, Positive

DEFAULT_PATH = Path("/etc/slurm/colo.toml")

_Folder = Annotated[str, Meta(pattern="^/")]
_Port = Annotated[int, Meta(ge=1, le=65535)]


class _Section(Struct, frozen=True, forbid_unknown_fields=True):
    pass


class SlurmSettings(_Section, frozen=True):
    partition: str = "colo"  # "": observe only
    munge_socket: str | None = None
    mixed: bool = False
    lend: bool = True
    share_by_default: tuple[str, ...] = ()  # partitions


class DispatcherSettings(_Section, frozen=True):
    host: Annotated[str, Meta(min_length=1)] = "127.0.0.1"  # an empty one would mean every address
    port: _Port = 6830
    user: str = "slurm"  # clients trust replies that it, or root, has signed
    tick_s: Positive = 3.0
    restore_after_s: Positive = 600.0


class WatcherSettings(_Section, frozen=True):
    run_dir: str = "/run/slurm-colo"
    spool_dir: str = "/var/spool/slurm-colo"
    sample_s: Positive = 1.0
    report_s: Positive = 5.0
    mps_control: str = "nvidia-cuda-mps-control"
    device_names: Literal["numbers", "uuids"] = "numbers"
    preload: bool = False
    swap_gib: Annotated[float, Meta(ge=0, le=1e6)] = 0.0  # of host memory, for each GPU
    swap_after_s: Positive = 600.0
    ports: tuple[_Port, _Port] = (23000, 23999)  # the first and the last for COLO_PORT

    @property
    def swap_mib(self) -> int:
        """Swapping needs the preload."""
        return int(1024 * self.swap_gib) * self.preload


class AccessSettings(_Section, frozen=True):
    share_with: Literal["anyone", "account", "user"] = "anyone"
    slo_users: tuple[str, ...] | None = None  # names and @groups; None: everyone


class SetupSettings(_Section, frozen=True):
    lib_dir: _Folder = "/usr/local/lib/slurm-colo"
    unit_dir: _Folder = "/etc/systemd/system"
    include_dir: _Folder | None = None  # holds slurm/spank.h; None: beside Slurm's commands

    @property
    def preload_path(self) -> Path:
        return Path(self.lib_dir, "colo-preload.so")


class Settings(_Section, frozen=True):
    slurm: SlurmSettings = field(default_factory=SlurmSettings)
    dispatcher: DispatcherSettings = field(default_factory=DispatcherSettings)
    watcher: WatcherSettings = field(default_factory=WatcherSettings)
    history: HistorySettings = field(default_factory=HistorySettings)
    placement: PlacementSettings = field(default_factory=PlacementSettings)
    control: ControlSettings = field(default_factory=ControlSettings)
    fairness: FairnessSettings = field(default_factory=FairnessSettings)
    access: AccessSettings = field(default_factory=AccessSettings)
    export: ExportSettings = field(default_factory=ExportSettings)
    setup: SetupSettings = field(default_factory=SetupSettings)


def settings_path() -> Path:
    """The file that COLO_CONFIG names, or else the site's."""
    return Path(os.environ.get("COLO_CONFIG") or DEFAULT_PATH)


def parse_settings(text: str, path: Path) -> Settings:
    try:
        table = tomllib.loads(text.removeprefix("\ufeff"))
    except tomllib.TOMLDecodeError as error:
        raise ColoError(
            f'{path} is not TOML: {error}; write key = value, with text in "quotes"'
        ) from error
    try:
        return msgspec.convert(table, Settings)
    except msgspec.ValidationError as error:
        from slurm_colo.config.faults import describe  # slow to import, and seldom needed

        raise ColoError(f"{path}: {'; '.join(describe(table, Settings)) or error}") from error


def load_settings() -> Settings:
    path = settings_path()
    try:
        return parse_settings(path.read_text(encoding="utf-8"), path)
    except OSError as error:
        raise ColoError(
            f"cannot read {path} ({error.strerror}); set COLO_CONFIG to the site's colo.toml, "
            "or try a private cluster with `colo sandbox up DIR`"
        ) from error
    except UnicodeDecodeError as error:
        raise ColoError(f"{path} is not UTF-8 text; save it again as UTF-8") from error
