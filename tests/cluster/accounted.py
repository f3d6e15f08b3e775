"""A sandbox whose Slurm has had slurmdbd and MariaDB from before `colo setup` ran."""

import getpass
import secrets
import subprocess
import uuid
from contextlib import contextmanager

import pytest

from slurm_colo.lab.sandbox import debian, site
from slurm_colo.lab.sandbox.lifecycle import temporary_sandbox
from slurm_colo.lab.sandbox.supervisor import Daemon

USER = getpass.getuser()

_SLURM_CONF = """\
AccountingStorageType=accounting_storage/slurmdbd
AccountingStorageHost=127.0.0.1
AccountingStoragePort={port}
AccountingStoragePass={root}/run/munge.sock
AccountingStorageEnforce=limits,qos
AccountingStorageTRES=gres/gpu{typed}
PriorityWeightTRES=GRES/gpu=4000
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


def _mariadb(packages, root, port, password):
    libraries = {"LD_LIBRARY_PATH": ":".join(map(str, debian.library_dirs(packages)))}
    data = root / "state/mariadb"
    data.mkdir(0o700)
    argv = [f"{packages}/usr/sbin/mariadbd", "--no-defaults", f"--user={USER}"]
    argv += [f"--basedir={packages}/usr", f"--datadir={data}", f"--tmpdir={data}"]
    argv += ["--innodb-log-file-size=8M", "--innodb-flush-method=nosync", "--debug-no-sync"]
    tables = (packages / "usr/share/mysql/mysql_system_tables.sql").read_text()
    subprocess.run(
        [*argv, "--bootstrap"],
        input=f"CREATE DATABASE mysql;\nUSE mysql;\n{tables}",
        env=libraries,
        text=True,
        check=True,
    )
    grant = data / "grant.sql"
    grant.write_text(f"GRANT ALL ON slurm_acct_db.* TO slurm@'%' IDENTIFIED BY '{password}';\n")
    socket = f"{root}/run/mariadb.sock"
    argv += ["--bind-address=127.0.0.1", f"--port={port}", f"--socket={socket}"]
    return Daemon("mariadb", [*argv, f"--init-file={grant}"], libraries, socket)


@contextmanager
def accounted_sandbox(slurm, mixed=False):
    """One node of 8 GPUs, n1, and unless it is mixed the ordinary n2. A GPU is billed at 100."""
    if not debian.available():
        pytest.skip("needs Debian's packages of slurmdbd and MariaDB")
    packages = debian.unpack(
        "accounting", ["slurmdbd", "slurm-wlm-mysql-plugin", "mariadb-server-core"]
    )
    configure_slurm, daemons, database = site.configure_slurm, site.Site.daemons, []

    def configure(root, slurm, nodes, gpus, ports, *rest):
        configure_slurm(root, slurm, nodes, gpus, ports, *rest)
        values = {"root": root, "port": next(ports), "storage_port": next(ports), "user": USER}
        conf = root / "etc/slurm.conf"
        billed = 'PartitionName=gpu QOS=normal TRESBillingWeights="CPU=0,GRES/gpu=100"'
        text = conf.read_text().replace("PartitionName=gpu", billed)
        typed = "" if mixed else ",gres/gpu:a100"  # which setup refuses for mixed nodes
        conf.write_text(_SLURM_CONF.format(**values, typed=typed) + text)
        # A chosen release brings its own slurmdbd.
        program, plugins = slurm.daemons["slurmctld"].with_name("slurmdbd"), slurm.plugins
        libraries = slurm.library_path
        if not (plugins and program.exists()):
            program = packages / "usr/sbin/slurmdbd"
            folders = [*packages.glob("usr/lib/*/slurm-wlm"), *debian.library_dirs(packages)]
            plugins, libraries = folders[0], ":".join(map(str, folders))
        password, conf = secrets.token_hex(16), root / "etc/slurmdbd.conf"
        conf.touch(0o600)
        conf.write_text(_SLURMDBD_CONF.format(**values, plugins=plugins, password=password))
        database.append(_mariadb(packages, root, values["storage_port"], password))
        database.append(Daemon("slurmdbd", [str(program), "-D"], {"LD_LIBRARY_PATH": libraries}))

    def with_database(self):
        munged, slurmctld, *others = daemons(self)
        database[1].env = slurmctld.env | database[1].env
        once_ready = 'until sacctmgr list cluster >/dev/null 2>&1; do sleep 0.2; done; exec "$@"'
        slurmctld.argv = ["/bin/sh", "-c", once_ready, "sh", *slurmctld.argv]
        return [munged, *database, slurmctld, *others]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(site, "configure_slurm", configure)
        patch.setattr(site.Site, "daemons", with_database)
        with temporary_sandbox(1, 8, slurm=slurm, mixed=mixed) as sandbox:
            patch.undo()
            yield sandbox


def make_lab(cluster, qos="", user="", parent=""):
    """Makes an account under a new parent, and a QOS, with these limits. Returns job options."""
    name = f"lab{uuid.uuid4().hex[:6]}"
    for command in (
        f"add qos {name} {qos}",
        f"add account over{name} {parent}",
        f"add account {name} parent=over{name}",
        f"add user {USER} account={name} qos={name} defaultqos={name} {user}",
    ):
        cluster.out("sacctmgr", "-i", *command.split())
    options = f"--account={name} --qos={name}"
    cluster.wait(
        lambda: not cluster.run("sbatch", "--test-only", "--wrap=:", *options.split()).returncode,
        "slurmctld to hear of the account",
    )
    return options
