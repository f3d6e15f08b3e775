"""Debian packages unpacked into a cache folder, with no root and no system service.

`python -m slurm_colo.sandbox.debian NAME PACKAGE...` prints the folder, for the Makefile. It runs
before any dependency is installed, so this module uses the standard library only.
"""

import fcntl
import os
import platform
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path


class UnpackError(Exception):
    pass


def available() -> bool:
    return bool(shutil.which("apt-get") and shutil.which("dpkg-deb"))


def library_dirs(root: Path) -> list[Path]:
    return sorted([*root.glob("usr/lib/*-linux-*"), *root.glob("lib/*-linux-*")])


def _run(*command: str | Path, cwd: Path) -> str:
    env = os.environ | {"LC_ALL": "C"}
    done = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True)
    if done.returncode:
        raise UnpackError(f"{command[0]} failed: {' '.join(done.stderr.split()[-60:])}")
    return done.stdout


def _fetch(packages: Sequence[str], work: Path) -> None:
    for folder in ("lists/partial", "cache/archives/partial", "root"):
        (work / folder).mkdir(parents=True)
    # A private configuration, because the system's hooks would try to write to system folders.
    (work / "apt.conf").write_text(
        f'Dir::State::lists "{work}/lists"; Dir::Cache "{work}/cache"; Debug::NoLocking "1";\n'
        "#clear APT::Update::Pre-Invoke;\n#clear APT::Update::Post-Invoke;\n"
        "#clear APT::Update::Post-Invoke-Success;\n"
    )
    apt = "apt-get", "-c", work / "apt.conf"
    _run(*apt, "update", cwd=work)
    plan = _run(
        *apt, "-s", "--reinstall", "--no-install-recommends", "install", *packages, cwd=work
    )
    _run(*apt, "download", *{*packages, *re.findall(r"^Inst (\S+)", plan, re.M)}, cwd=work)
    for archive in work.glob("*.deb"):
        _run("dpkg-deb", "--extract", archive, "root", cwd=work)


def unpack(name: str, packages: Sequence[str]) -> Path:
    """The folder that holds these packages, and those of their dependencies that are missing."""
    system = platform.freedesktop_os_release()
    release = system.get("VERSION_CODENAME") or system.get("VERSION_ID", "")
    # Root's sandbox can run other users' jobs, and they could not read root's home.
    default = Path.home() / ".cache" if os.geteuid() else "/var/cache"
    cache = Path(os.environ.get("XDG_CACHE_HOME") or default, "slurm-colo")
    root = cache / f"{name}-{system['ID']}-{release}-{platform.machine()}"
    cache.mkdir(parents=True, exist_ok=True)
    with (cache / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not root.exists():
            print(f"colo: unpacking {', '.join(packages)} into {root}", file=sys.stderr)
            with tempfile.TemporaryDirectory(dir=cache) as work:
                _fetch(packages, Path(work))
                Path(work, "root").rename(root)
    return root


if __name__ == "__main__":
    if not available():
        sys.exit(f"colo: install the equivalent of Debian's {', '.join(sys.argv[2:])}")
    try:
        print(unpack(sys.argv[1], sys.argv[2:]))
    except UnpackError as error:
        sys.exit(f"colo: {error}; check the network and apt's sources")
