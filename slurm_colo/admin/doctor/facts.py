"""What the checks look at, each thing asked for once."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from typing import TypeVar, cast

from slurm_colo.admin.setup import admin, pool
from slurm_colo.admin.setup.conffile import Conf
from slurm_colo.admin.setup.plan import Host
from slurm_colo.config import Settings, load_settings
from slurm_colo.gpu.inventory import Inventory, scan
from slurm_colo.model import ColoError
from slurm_colo.rpc.client import Dispatcher
from slurm_colo.rpc.messages import Status
from slurm_colo.slurm.commands import read_config, run
from slurm_colo.slurm.conf import Pairs, lists
from slurm_colo.slurm.hostlist import expand

Fact = TypeVar("Fact")


class UnknownError(Exception):
    """A check needs a fact that is not to be had, and another check has said why."""


def _fact(subject: str) -> Callable[[Callable[["Facts"], Fact]], Callable[["Facts"], Fact]]:
    """The first check that asks gets the ColoError. Later ones are skipped."""

    def decorate(ask: Callable[["Facts"], Fact]) -> Callable[["Facts"], Fact]:
        @wraps(ask)
        def cached(facts: "Facts") -> Fact:
            if subject not in facts.known:
                facts.known[subject] = None
                facts.known[subject] = ask(facts)
            if facts.known[subject] is None:
                raise UnknownError(f"needs {subject}")
            return cast(Fact, facts.known[subject])

        return cached

    return decorate


class Facts:
    def __init__(self, node: str | None) -> None:
        self._node = node
        self.known: dict[str, object] = {}

    @_fact("colo.toml")
    def settings(self) -> Settings:
        return load_settings()

    @_fact("Slurm's commands")
    def host(self) -> Host:
        return admin.this_host()

    @_fact("slurm.conf")
    def slurm_conf(self) -> Conf:
        return self.host().read_slurm()

    @_fact("slurmctld")
    def config(self) -> dict[str, str]:
        self.host()
        with _slurm_asked():
            return read_config()

    @_fact("Slurm's nodes")
    def nodes(self) -> dict[str, Pairs]:
        return self._show("nodes", "NodeName")

    @_fact("Slurm's partitions")
    def partitions(self) -> dict[str, Pairs]:
        return self._show("partitions", "PartitionName")

    @_fact("the dispatcher")
    def status(self) -> Status:
        return Dispatcher(self.settings(), timeout_s=10).call("status", None, Status)

    @_fact("NVML")
    def gpus(self) -> Inventory:
        return scan(self.gpu_node())

    def gpu_node(self) -> str:
        name = self._node or admin.short_hostname()
        if not self._node and not pool.has_gpus(self.nodes().get(name, Pairs())):
            raise UnknownError("run `colo doctor` on a GPU node too")
        return name

    def partition(self) -> str:
        if not self.settings().slurm.partition:
            raise UnknownError("this site only observes")
        return self.settings().slurm.partition

    def pool(self) -> Pairs:
        if self.partition() not in self.partitions():
            raise UnknownError("needs the pool's partition")
        return self.partitions()[self.partition()]

    def scans(self) -> tuple[Inventory, ...]:
        """The pool's nodes, as setup was told of them."""
        self.partition()
        record = self.host().record
        if not (record and record.pool):
            raise UnknownError("needs the record that `colo setup` leaves")
        return record.pool

    def members(self, partition: Pairs) -> list[str]:
        return expand(partition["Nodes"].replace("(null)", ""))

    def lists(self, key: str, item: str) -> bool:
        return lists(self.config().get(key, ""), item)

    def _show(self, what: str, key: str) -> dict[str, Pairs]:
        self.config()
        with _slurm_asked():
            lines = map(Pairs, run("scontrol", "-ao", "show", what).splitlines())
        return {line[key]: line for line in lines}


@contextmanager
def _slurm_asked() -> Iterator[None]:
    try:
        yield
    except ColoError as error:
        raise ColoError(
            f"{error}; start slurmctld and munged, and check `scontrol ping`"
        ) from error
