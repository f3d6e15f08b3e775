"""slurmdbd and MariaDB for a sandbox, from Debian's packages."""

import secrets
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from slurm_colo.sandbox import debian
from slurm_colo.sandbox.site import Site
from slurm_colo.sandbox.supervisor import Daemon

_PACKAGES = ("slurmdbd", "slurm-wlm-mysql-plugin", "mariadb-server-core")
_SLURM_CONF = """\
AccountingStorageType=accounting_storage/slurmdbd
AccountingStorageHost=127.0.0.1
AccountingStoragePort={port}
AccountingStoragePass={root}/run/munge.sock
"""
_SLURMDBD_CONF = """\
DbdHost=localhost
DbdAddr=127.0.0.1
DbdPort={port}
CommunicationParameters=NoInAddrAny
SlurmUser={user}
AuthInfo=socket={root}/run/munge.sock
PidFile={root}/state/slurmdbd.pid
PluginDir={plugins}
StorageType=accounting_storage/mysql
StorageHost=127.0.0.1
StoragePort={storage_port}
StorageUser=slurm
StoragePass={password}
"""
_ONCE_READY = 'until sacctmgr list cluster >/dev/null 2>&1; do sleep 0.2; done; exec "$@"'


@dataclass(frozen=True)
class AccountedSite(Site):
    """A site that has accounting from before `colo setup` runs."""

    _database: list[Daemon] = field(default_factory=list, init=False)

    def amend(self, ports: Iterator[int]) -> None:
        self.add_accounting(ports, "")

    def add_accounting(self, ports: Iterator[int], settings: str) -> None:
        """`settings`: more lines of slurm.conf."""
        root, slurm, packages = self.root, self.slurm, debian.unpack("accounting", _PACKAGES)
        port, storage_port, password = next(ports), next(ports), secrets.token_hex(16)
        conf = root / "etc/slurm.conf"
        conf.write_text(_SLURM_CONF.format(root=root, port=port) + settings + conf.read_text())
        # A chosen release brings its own slurmdbd.
        program, plugins = slurm.daemons["slurmctld"].with_name("slurmdbd"), slurm.plugins
        libraries = slurm.library_path
        if not (plugins and program.exists()):
            program = packages / "usr/sbin/slurmdbd"
            folders = [*packages.glob("usr/lib/*/slurm-wlm"), *debian.library_dirs(packages)]
            plugins, libraries = folders[0], ":".join(map(str, folders))
        conf, user = root / "etc/slurmdbd.conf", psutil.Process().username()
        conf.touch(0o600)
        values = {"root": root, "port": port, "storage_port": storage_port, "user": user}
        conf.write_text(_SLURMDBD_CONF.format(**values, plugins=plugins, password=password))
        self._database[:] = [
            _mariadb(packages, root, user, storage_port, password),
            Daemon("slurmdbd", [str(program), "-D"], {"LD_LIBRARY_PATH": libraries}),
        ]

    def daemons(self) -> list[Daemon]:
        munged, slurmctld, *others = super().daemons()
        if self._database:
            self._database[1].env = slurmctld.env | self._database[1].env
            slurmctld.argv = ["/bin/sh", "-c", _ONCE_READY, "sh", *slurmctld.argv]
        return [munged, *self._database, slurmctld, *others]


def _mariadb(packages: Path, root: Path, user: str, port: int, password: str) -> Daemon:
    libraries = {"LD_LIBRARY_PATH": ":".join(map(str, debian.library_dirs(packages)))}
    data = root / "state/mariadb"
    data.mkdir(0o700)
    argv = [f"{packages}/usr/sbin/mariadbd", "--no-defaults", f"--user={user}"]
    argv += [f"--basedir={packages}/usr", f"--datadir={data}", f"--tmpdir={data}"]
    argv += ["--innodb-log-file-size=8M", "--innodb-flush-method=nosync", "--debug-no-sync"]
    tables = (packages / "usr/share/mysql/mysql_system_tables.sql").read_text()
    with (root / "log/mariadb.log").open("a") as log:
        subprocess.run(
            [*argv, "--bootstrap"],
            input=f"CREATE DATABASE mysql;\nUSE mysql;\n{tables}",
            stderr=log,
            env=libraries,
            text=True,
            check=True,
        )
    grant = data / "grant.sql"
    grant.write_text(f"GRANT ALL ON slurm_acct_db.* TO slurm@'%' IDENTIFIED BY '{password}';\n")
    socket = f"{root}/run/mariadb.sock"
    argv += ["--bind-address=127.0.0.1", f"--port={port}", f"--socket={socket}"]
    return Daemon("mariadb", [*argv, f"--init-file={grant}"], libraries, socket)
