"""A chosen release of Slurm, from the Debian suite that carries it, made to run on this host.

The suite's libraries come along, its libc too if the host's is older. They are found through each
program's own RPATH and loader, never LD_LIBRARY_PATH, so jobs keep the host's.
"""

import os
import platform
import re
import shutil
from dataclasses import replace
from functools import partial
from pathlib import Path

from slurm_colo.model import ColoError
from slurm_colo.sandbox import debian
from slurm_colo.sandbox.relocation import PROGRAM_DIRS, relocate
from slurm_colo.sandbox.tools import Slurm, slurm_under
from slurm_colo.slurm.release import read_release

SUITES = {"22.05": "bookworm", "24.11": "trixie", "26.05": "forky"}

_HOST_PACKAGES = ("debian-archive-keyring", "libmunge2", "patchelf")
_PACKAGES = ("slurmctld", "slurmd", "slurmdbd", "slurm-client", "libslurm-dev", "munge")


def unpack(release: str) -> Slurm:
    if release not in SUITES:
        raise ColoError(f"the sandbox has no Slurm {release}; choose {', '.join(SUITES)}")
    if not debian.available():
        raise ColoError(f"--slurm needs apt; put Slurm {release} on PATH, and drop --slurm")
    try:
        host = debian.unpack("release-tools", _HOST_PACKAGES)
        root = debian.cached(f"slurm-{release}", f"Slurm {release}", partial(_fill, release, host))
    except (debian.UnpackError, OSError) as error:
        raise ColoError(
            f"cannot unpack Slurm {release}: {error}; check the network and apt's sources"
        ) from error
    return replace(slurm_under(root), libraries=debian.library_dirs(host))  # libmunge, for us


def mirror() -> str:
    if chosen := os.environ.get("COLO_DEBIAN_MIRROR"):
        return chosen
    system = platform.freedesktop_os_release()
    indexes = debian.run("apt-get", "update", "--print-uris")
    suite = f"(?:{system.get('VERSION_CODENAME')}|stable|testing|unstable|sid)"
    # Debian's own archive, unlike a vendor's, has an -updates suite beside the main one.
    for suffix in ("-updates", "") if system["ID"] == "debian" else ():
        if match := re.search(rf"^'(\S+)/dists/{suite}{suffix}/InRelease'", indexes, re.M):
            return match[1]
    raise ColoError("apt is set to no Debian mirror; set COLO_DEBIAN_MIRROR to the URL of one")


def _fill(release: str, host: Path, work: Path, final: Path) -> None:
    keyring = host / "usr/share/keyrings/debian-archive-keyring.gpg"
    source = f"deb [signed-by={keyring}] {mirror()} {SUITES[release]} main"
    archives = {path.name.split("_")[0]: path for path in debian.download(_PACKAGES, work, source)}
    if not (found := archives["slurmd"].name.split("_")[1]).startswith(release):
        raise ColoError(f"Debian {SUITES[release]} now has Slurm {found}; choose another --slurm")
    # The plugin is built on the host, so it needs a libc at least as new as the host's.
    if read_release(archives["libc6"].name.split("_")[1]) <= read_release(platform.libc_ver()[1]):
        del archives["libc6"]
    root = work / "root"
    ours = [path for name, path in archives.items() if re.search("slurm|munge", name)]
    debian.extract((path for path in archives.values() if path not in ours), root)
    for unused in (*PROGRAM_DIRS, "usr/share"):  # usr/bin goes on PATH, so it is Slurm's alone
        shutil.rmtree(root / unused, ignore_errors=True)
    debian.extract(ours, root)
    relocate(host / "usr/bin/patchelf", root, final)
