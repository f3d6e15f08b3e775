"""What setup installed, kept beside slurm.conf, so that a later run needs no options."""

from collections.abc import Iterable
from pathlib import Path

import msgspec
from msgspec import Struct

from slurm_colo.admin.setup.tree import Tree
from slurm_colo.gpu.inventory import Inventory
from slurm_colo.model import ColoError


class Record(Struct, frozen=True):
    partition: str = "colo"
    pool: tuple[Inventory, ...] = ()  # empty: observe only
    files: tuple[str, ...] = ()  # those that are wholly ours
    managed: bool = False  # the site writes Slurm's .conf files itself

    def encode(self) -> bytes:
        return msgspec.json.format(msgspec.json.encode(self)) + b"\n"


def record_path(slurm_conf: Path) -> Path:
    return slurm_conf.with_name("colo-setup.json")


def read_record(tree: Tree, slurm_conf: Path) -> Record | None:
    path = record_path(slurm_conf)
    try:
        content = tree.read(path)
        return None if content is None else msgspec.json.decode(content, type=Record)
    except ValueError as error:
        raise ColoError(f"{path} is damaged ({error}); remove it and run `colo setup`") from error


def read_scans(lines: Iterable[str], name: str) -> list[Inventory]:
    """Lines from `colo setup --scan`, also with the host names that pdsh and srun put in front."""
    scans = []
    for number, line in enumerate(lines, 1):
        try:
            if line.strip():
                scans.append(msgspec.json.decode(line[max(0, line.find("{")) :], type=Inventory))
        except ValueError as error:
            raise ColoError(
                f"{name}, line {number}, is not what `colo setup --scan` prints ({error}); "
                "scan that node again"
            ) from error
    return scans
