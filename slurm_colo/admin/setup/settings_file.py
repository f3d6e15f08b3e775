"""The few keys that setup puts in colo.toml. The rest of the file is the admin's."""

import json
import re
import tomllib
from contextlib import suppress
from pathlib import Path

from slurm_colo.admin.setup.conffile import Conf
from slurm_colo.config import parse_settings
from slurm_colo.model import ColoError

_HEADER = "# slurm-colo's settings. After a change, run `colo setup` and restart the services.\n"
# Only for a new file, so that an upgrade changes nothing for a site's jobs.
_NEW = f'{_HEADER}\n[watcher]\ndevice_names = "numbers"\n'


def _controller(slurm: Conf) -> str:
    """The primary's address, at which the nodes reach it already."""
    hosts = [line.pairs["SlurmctldHost"] for line in slurm.lines if "SlurmctldHost" in line.pairs]
    primary = hosts[0] if hosts else slurm["ControlAddr"] or slurm["ControlMachine"]
    if not primary:
        raise ColoError(
            f"{slurm.path} names no SlurmctldHost; set SLURM_CONF to the cluster's file"
        )
    return primary.partition(",")[0].rstrip(")").rpartition("(")[2]


def updated(text: str | None, path: Path, slurm: Conf, partition: str, mixed: bool) -> str:
    """Sets the partition and `mixed`, and a few more keys unless the file has them already."""
    # An upgrade adds no key: hosts that still run the release before would refuse the file.
    before = parse_settings(text or "", path).slurm
    starts_sharing = bool(partition) and not (before.partition and _has_partition(text))
    text = _with(_NEW if text is None else text or _HEADER, path, "slurm", "partition", partition)
    if mixed != _table(text)["slurm"].get("mixed", False):
        text = _with(text, path, "slurm", "mixed", mixed)
    munge = re.search(r"(?:^|,)(?:socket=|(?=/))([^,]+)", slurm["AuthInfo"])
    for section, key, value in [
        ("slurm", "lend", starts_sharing),
        ("slurm", "munge_socket", munge and munge[1]),
        ("dispatcher", "user", slurm["SlurmUser"] or "root"),
        ("dispatcher", "host", _controller(slurm)),
    ]:
        if value and key not in _table(text).get(section, {}):
            text = _with(text, path, section, key, value)
    return text


def _has_partition(text: str | None) -> bool:
    return "partition" in _table(text or "").get("slurm", {})


def is_as_written(text: str, path: Path, slurm: Conf) -> bool:
    """Whether the file holds nothing of the admin's."""
    ours = parse_settings(text, path).slurm
    # The last is of a site that shared before setup turned lending on.
    starts = _NEW, _HEADER, _with(_HEADER, path, "slurm", "partition", ours.partition)
    return any(text == updated(start, path, slurm, ours.partition, ours.mixed) for start in starts)


def _table(text: str) -> dict[str, dict[str, object]]:
    return tomllib.loads(text.removeprefix("\ufeff"))


def _with(text: str, path: Path, section: str, key: str, value: str | bool) -> str:
    wanted = _table(text)
    if wanted.setdefault(section, {}).get(key) == value:
        return text
    wanted[section][key] = value
    line, end = f"{key} = {json.dumps(value)}", "\r\n" if "\r\n" in text else "\n"
    header = rf"^\ufeff?[ \t]*\[[ \t]*{section}[ \t]*\][^\r\n]*"
    for edited in (
        re.sub(rf"""\b{key}[ \t]*=[ \t]*("[^"]*"|'[^']*'|true|false)""", lambda _: line, text),
        re.sub(header, lambda match: match[0] + end + line, text, flags=re.M),
        end.join([text, f"[{section}]", line, ""]),
    ):
        with suppress(tomllib.TOMLDecodeError):
            if _table(edited) == wanted:
                return edited
    raise ColoError(f"setup cannot edit {path}; write {line} under [{section}] yourself")
