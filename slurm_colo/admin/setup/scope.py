"""Narrowing a plan to what setup may write on this host."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import msgspec
from msgspec.structs import replace

from slurm_colo.admin.setup.conffile import Conf
from slurm_colo.admin.setup.hooks import JOB_SUBMIT
from slurm_colo.admin.setup.plan import Host, Plan
from slurm_colo.admin.setup.record import Record, record_path
from slurm_colo.admin.setup.tree import Change
from slurm_colo.model import ColoError

DISPATCHER_UNIT = "colo-dispatcher.service"
_CONTROLLERS_FILES = (
    *(DISPATCHER_UNIT, "colo-restore.service", "colo-restore.timer"),
    *(JOB_SUBMIT.entry, JOB_SUBMIT.wrapper, *JOB_SUBMIT.modules, "colo_mixed.lua"),
)
_ONLY_OURS_SAY = "colo-prolog", "colo-epilog", "/colo.so ", "shard:g0:", "Name=shard Type=g0 "


@dataclass(frozen=True)
class Work:
    ours: list[Change]  # for setup to make
    theirs: list[Change] = field(default_factory=list)  # for the site's configuration management


def divide(host: Host, plan: Plan, *, managed: bool, node_only: bool) -> Work:
    slurm = host.read_slurm()
    confs = slurm, *host.read_beside(slurm)
    paths = {path for conf in confs for path in conf.paths}
    if node_only:
        paths |= {host.colo_toml, record_path(host.slurm_conf)}
        rest = [change for change in plan.changes if change.path not in paths]
        return Work([change for change in rest if change.path.name not in _CONTROLLERS_FILES])
    changes = _remembering(host, plan.changes, managed)
    if not managed:
        return Work(changes)
    _require_marks(confs)
    ours = [change for change in changes if change.path not in paths]
    theirs = [change for change in changes if change.path in paths and any(change.lines())]
    # Slurm would not start, or would drain nodes, without a file that its lines still name.
    return Work([] if theirs and any(change.new is None for change in ours) else ours, theirs)


def _remembering(host: Host, changes: Sequence[Change], managed: bool) -> list[Change]:
    """With `managed` in the record, so that no later run edits Slurm's files by surprise."""
    path = record_path(host.slurm_conf)
    content = next((each.new for each in changes if each.path == path), host.tree.read(path))
    if content is None:
        return list(changes)
    record = replace(msgspec.json.decode(content, type=Record), managed=managed)
    change = host.tree.change(path, record.encode())
    return [each for each in changes if each.path != path] + ([change] if change else [])


def _require_marks(confs: Sequence[Conf]) -> None:
    for conf in confs:
        for line in conf.lines:
            if any(words in line.text for words in _ONLY_OURS_SAY):
                raise ColoError(
                    f"in {conf.path}, `{line.text.strip()}` has lost its comment; keep setup's "
                    "`# colo setup` and `#colo-was:` in your templates, since they tell it what "
                    "the site had before"
                )
