"""The settings in colo.toml."""

import os
import tomllib
from pathlib import Path
from typing import Annotated

import msgspec
from msgspec import Meta, Struct, field

from slurm_colo.config.control import ControlSettings as ControlSettings
from slurm_colo.config.history import HistorySettings as HistorySettings
from slurm_colo.config.placement import PlacementSettings as PlacementSettings
from slurm_colo.model import ColoError, Positive

DEFAULT_PATH = Path("/etc/slurm/colo.toml")


class _Section(Struct, frozen=True, forbid_unknown_fields=True):
    pass


class SlurmSettings(_Section, frozen=True):
    partition: str = "colo"
    munge_socket: str | None = None


class DispatcherSettings(_Section, frozen=True):
    host: str = "127.0.0.1"
    port: Annotated[int, Meta(ge=1, le=65535)] = 6830
    tick_s: Positive = 3.0


class WatcherSettings(_Section, frozen=True):
    run_dir: str = "/run/slurm-colo"
    spool_dir: str = "/var/spool/slurm-colo"
    sample_s: Positive = 1.0
    report_s: Positive = 5.0
    mps_control: str = "nvidia-cuda-mps-control"


class Settings(_Section, frozen=True):
    slurm: SlurmSettings = field(default_factory=SlurmSettings)
    dispatcher: DispatcherSettings = field(default_factory=DispatcherSettings)
    watcher: WatcherSettings = field(default_factory=WatcherSettings)
    history: HistorySettings = field(default_factory=HistorySettings)
    placement: PlacementSettings = field(default_factory=PlacementSettings)
    control: ControlSettings = field(default_factory=ControlSettings)


def load_settings() -> Settings:
    """Read the file that COLO_CONFIG names, or else the site's."""
    path = Path(os.environ.get("COLO_CONFIG") or DEFAULT_PATH)
    try:
        return msgspec.convert(tomllib.loads(path.read_text(encoding="utf-8-sig")), Settings)
    except OSError as error:
        raise ColoError(
            f"cannot read {path} ({error.strerror}); set COLO_CONFIG to the site's colo.toml, "
            "or try a private cluster with `colo sandbox up DIR`"
        ) from error
    except (ValueError, msgspec.ValidationError) as error:
        raise ColoError(f"{path}: {error}; docs/settings.md lists the settings") from error
