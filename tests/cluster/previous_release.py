"""A sandbox whose toolkit is the previous release, from git. Its Slurm and GPUs are today's."""

import json
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

from slurm_colo.sandbox.site import Site
from slurm_colo.sandbox.tools import unpacked_compiler

COMMIT = "5531689"  # 0.2.0

_COLO_TOML = """\
[dispatcher]
port = {port}

[export]
enabled = false

[watcher]
run_dir = "{root}/run"
spool_dir = "{root}/state/spool"
report_s = 1

[history]
path = "{root}/state/history.db"
interval_s = 1
min_run_s = 1

[setup]
lib_dir = "{root}/lib"
unit_dir = "{root}/etc/systemd"
include_dir = "{headers}"
"""
_SET_UP = """
import json, sys
from pathlib import Path
from slurm_colo.lab.emulator.gpu import NAME
from slurm_colo.gpu.inventory import Gpu, Inventory
from slurm_colo.admin.setup.plan import Host, install

etc, commands, release, compiler, gpus = json.loads(sys.argv[1])
etc = Path(etc)
files = etc / "slurm.conf", etc / "colo.toml"
host = Host(*files, Path(commands), tuple(release), compiler=compiler)
pool = [Inventory("n1", tuple(Gpu(NAME, 81920, minor) for minor in range(gpus)))]
host.tree.apply(install(host, "colo", pool).changes)
"""


class PreviousSite(Site):
    @property
    def _python(self):
        return str(self.root / "previous/bin/python")

    def write(self):
        super().write()
        wrapper = self.root / "bin/sbatch"
        wrapper.unlink()
        wrapper.write_text(f"#!{self._python}\nfrom slurm_colo.cli.sbatch import main\nmain()\n")
        wrapper.chmod(0o755)

    def daemons(self):
        daemons = super().daemons()
        for daemon in daemons:
            if daemon.name.startswith(("dispatcher", "watcher")):
                daemon.argv[0] = self._python
        return daemons

    def _install_toolkit(self, port):
        self._unpack()
        slurm, etc = self.slurm, self.root / "etc"
        settings = _COLO_TOML.format(root=self.root, port=port, headers=slurm.headers)
        (etc / "colo.toml").write_text(settings)
        facts = [str(etc), str(slurm.commands), slurm.version, unpacked_compiler(), self.gpus]
        subprocess.run([self._python, "-I", "-c", _SET_UP, json.dumps(facts)], check=True)

    def _unpack(self):
        """Into an environment of its own, which borrows our dependencies."""
        folder = self.root / "previous"
        venv.create(folder, symlinks=True)
        archive = subprocess.check_output(
            ["git", "archive", COMMIT], cwd=Path(__file__).parent.parent.parent
        )
        (folder / "source").mkdir()
        subprocess.run(["tar", "-x", "-C", folder / "source"], input=archive, check=True)
        packages = folder / "lib/python{}.{}/site-packages".format(*sys.version_info)
        (packages / "paths.pth").write_text(f"{folder}/source\n{sysconfig.get_path('purelib')}\n")
