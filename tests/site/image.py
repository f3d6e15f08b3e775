"""The guests' disk: Debian with Slurm, which is cached, and this checkout's deb to install."""

import hashlib
import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

from slurm_colo.sandbox import debian, releases

_HERE = Path(__file__).parent
_SUITE, _PYTHON = "trixie", "3.13"
_ARCHITECTURE, _QEMU = {
    "x86_64": ("amd64", "qemu-system-x86"),
    "aarch64": ("arm64", "qemu-system-arm"),
}[platform.machine()]
_PACKAGES = (
    f"linux-image-cloud-{_ARCHITECTURE},systemd,systemd-sysv,dbus,iproute2,procps,curl,rsync,"
    "openssh-server,pdsh,munge,slurmctld,slurmd,slurm-client,libslurm-dev,gcc,libc6-dev,"
    "python3-venv"
)
# The files belong to several users, so anyone but root builds them in a user namespace.
_AS_ROOT = ["unshare", "--map-auto", "--map-root-user"] if os.geteuid() else []
_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"


def _run(*command):
    subprocess.run(command, check=True, stdin=subprocess.DEVNULL)


def _as_root(*command):
    _run(*_AS_ROOT, "env", f"PATH={_PATH}", *command)


def host_tools():
    """The folder that holds QEMU and mmdebstrap."""
    return debian.unpack("site-tools", [_QEMU, "mmdebstrap", "debian-archive-keyring"])


def base():
    tools = host_tools()

    def fill(work, _):
        keyring = tools / "usr/share/keyrings/debian-archive-keyring.gpg"
        _as_root(
            f"PATH={_PATH}:{tools}/usr/bin",
            "mmdebstrap",
            "--mode=root",
            "--variant=apt",
            "--skip=chroot/mount",
            f"--include={_PACKAGES}",
            "--dpkgopt=force-unsafe-io",
            "--dpkgopt=path-exclude=/usr/share/doc/*",
            "--dpkgopt=path-exclude=/usr/share/locale/*",
            "--dpkgopt=path-exclude=/etc/kernel/postinst.d/initramfs-tools",  # it boots without
            _SUITE,
            work / "root",
            f"deb [signed-by={keyring}] {releases.mirror()} {_SUITE} main",
        )

    digest = hashlib.sha256(f"{_SUITE} {_PACKAGES}".encode()).hexdigest()[:8]
    return debian.cached(f"site-{digest}", f"Debian {_SUITE} for the guests", fill)


def kernel():
    return next(base().glob("boot/vmlinuz-*"))


def build(folder):
    """Makes folder/disk.raw. The deb is built in a chroot, as a guest would take many minutes."""
    root, files, disk = folder / "root", folder / "files", folder / "disk.raw"
    _as_root("rm", "-rf", root, files, disk)
    shutil.copytree(_HERE / "guest", files)
    hatchling = sys.executable, "-m", "hatchling", "build", "--target=wheel"
    subprocess.run([*hatchling, f"--directory={files}"], check=True, cwd=_HERE.parents[1])
    (wheel,) = files.glob("*.whl")
    pip = sys.executable, "-m", "pip", "download", "-qq", "--only-binary=:all:"
    _run(*pip, f"--python-version={_PYTHON}", f"--dest={files}", wheel)
    shutil.copy(_HERE.parents[1] / "scripts/package", files)
    _as_root("cp", "-a", base(), root)
    _as_root("cp", "-r", files, root / "srv/site")
    _as_root("env", "-i", f"PATH={_PATH}", "chroot", root, "sh", "/srv/site/prepare.sh")
    _as_root("mkfs.ext4", "-q", "-d", root, disk, "3G")
    _as_root("rm", "-rf", root, files)
    return disk
