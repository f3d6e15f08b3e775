"""Debian packages unpacked into a cache folder, with no root and no system service.

`python -m slurm_colo.sandbox.debian NAME PACKAGE...` prints the folder, for the Makefile.
It runs before any dependency is installed, so this module uses the standard library only.
"""

import fcntl
import os
import platform
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path


class UnpackError(Exception):
    pass


def available() -> bool:
    return bool(shutil.which("apt-get") and shutil.which("dpkg-deb"))


def library_dirs(root: Path) -> list[Path]:
    return sorted([*root.glob("usr/lib/*-linux-*"), *root.glob("lib/*-linux-*")])


def run(*command: str | Path, cwd: Path | None = None) -> str:
    env = os.environ | {"LC_ALL": "C"}
    done = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True)
    if done.returncode:
        raise UnpackError(f"{command[0]} failed: {' '.join(done.stderr.split()[-60:])}")
    return done.stdout


def download(packages: Sequence[str], work: Path, source: str | None = None) -> list[Path]:
    """The packages and the dependencies that this system lacks.

    Given `source`, a line of sources.list, they come from there, with all their dependencies.
    """
    for folder in ("lists/partial", "cache/archives/partial", "empty"):
        (work / folder).mkdir(parents=True)
    # A private configuration, because the system's hooks would try to write to system folders.
    settings = (
        f'Dir::State::lists "{work}/lists"; Dir::Cache "{work}/cache"; Debug::NoLocking "1";\n'
        "#clear APT::Update::Pre-Invoke;\n#clear APT::Update::Post-Invoke;\n"
        "#clear APT::Update::Post-Invoke-Success;\n"
    )
    if source:
        (work / "sources.list").write_text(f"{source}\n")
        (work / "status").touch()
        settings += (
            f'Dir::Etc::SourceList "{work}/sources.list"; Dir::Etc::SourceParts "{work}/empty";\n'
            f'Dir::State::status "{work}/status"; APT::Default-Release "";\n'
            'APT::Update::Error-Mode "any";\n'
        )
    (work / "apt.conf").write_text(settings)
    apt = "apt-get", "-c", work / "apt.conf"
    run(*apt, "update", cwd=work)
    plan = run(*apt, "-s", "--reinstall", "--no-install-recommends", "install", *packages, cwd=work)
    run(*apt, "download", *{*packages, *re.findall(r"^Inst (\S+)", plan, re.M)}, cwd=work)
    return sorted(work.glob("*.deb"))


def extract(archives: Iterable[Path], into: Path) -> None:
    for archive in archives:
        run("dpkg-deb", "--extract", archive, into)


def cached(name: str, what: str, fill: Callable[[Path, Path], None]) -> Path:
    """A folder of the cache. The first time, `fill(work, folder)` makes work/root to become it."""
    system = platform.freedesktop_os_release()
    release = system.get("VERSION_CODENAME") or system.get("VERSION_ID", "")
    # Root's sandbox can run other users' jobs, and they could not read root's home.
    default = Path.home() / ".cache" if os.geteuid() else "/var/cache"
    cache = Path(os.environ.get("XDG_CACHE_HOME") or default, "slurm-colo").absolute()
    root = cache / f"{name}-{system['ID']}-{release}-{platform.machine()}"
    if root.exists():
        return root
    cache.mkdir(parents=True, exist_ok=True)
    with (cache / f"{root.name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not root.exists():
            print(f"colo: unpacking {what} into {root}", file=sys.stderr)
            with tempfile.TemporaryDirectory(dir=cache) as work:
                fill(Path(work), root)
                Path(work, "root").rename(root)
    return root


def unpack(
    name: str, packages: Sequence[str], finish: Callable[[Path, Path], None] | None = None
) -> Path:
    """The folder that holds these packages, and those of their dependencies that are missing.

    `finish(draft, folder)` may alter them before they are moved into it.
    """

    def fill(work: Path, folder: Path) -> None:
        extract(download(packages, work), work / "root")
        if finish:
            finish(work / "root", folder)

    return cached(name, ", ".join(packages), fill)


if __name__ == "__main__":
    if not available():
        sys.exit(f"colo: install the equivalent of Debian's {', '.join(sys.argv[2:])}")
    try:
        print(unpack(sys.argv[1], sys.argv[2:]))
    except UnpackError as error:
        sys.exit(f"colo: {error}; check the network and apt's sources")
