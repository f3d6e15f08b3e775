"""Two QEMU guests under software emulation, whose only network is a socket between them."""

import json
import os
import platform
import secrets
import socket
import subprocess
from contextlib import suppress

import image

from slurm_colo.sandbox import debian, supervisor

_MACHINE, _CPU, _CONSOLE = {
    "x86_64": ("q35", "Nehalem", "ttyS0"),  # the least that NumPy runs on
    "aarch64": ("virt", "cortex-a57", "ttyAMA0"),
}[platform.machine()]
_COMMAND_S = 900
NAMES = "head", "gpu01"


class Guest:
    def __init__(self, site, name):
        self._site, self.name = site, name

    def start(self, disk, link):
        folder, tools = self._site.folder, image.host_tools()
        boot = f"root=/dev/nvme0n1 rootwait rw console={_CONSOLE} systemd.hostname={self.name}"
        options = [
            ("-accel", "tcg"),
            # The guest's clock counts its instructions, so deadlines hold on a loaded host.
            ("-icount", "shift=0,sleep=on"),
            ("-machine", _MACHINE),
            ("-cpu", _CPU),
            ("-m", "1024"),
            ("-display", "none"),
            ("-L", tools / "usr/share/qemu"),
            ("-L", tools / "usr/share/seabios"),
            ("-kernel", image.kernel()),
            ("-append", f"{boot} quiet mitigations=off cryptomgr.notests audit=0"),
            ("-drive", f"file={disk},format=raw,if=none,id=disk,snapshot=on"),
            ("-device", "nvme,drive=disk,serial=site"),
            ("-netdev", f"socket,id=link,fd={link.fileno()}"),
            (
                "-device",
                f"virtio-net-pci,netdev=link,romfile=,mac=52:54:00:00:00:0{NAMES.index(self.name)}",
            ),
            ("-chardev", f"socket,id=agent,path={folder}/{self.name}.sock,server=on,wait=off"),
            ("-device", "virtio-serial-pci"),
            ("-device", "virtserialport,chardev=agent"),
            ("-serial", f"file:{folder}/{self.name}.console"),
        ]
        libraries = debian.library_dirs(tools)
        env = os.environ | {
            "PATH": f"{tools}/usr/bin:{os.environ['PATH']}",
            "LD_LIBRARY_PATH": ":".join(map(str, libraries)),
            "QEMU_MODULE_DIR": f"{libraries[-1]}/qemu",
            "TMPDIR": str(folder),
        }
        command = [f"qemu-system-{platform.machine()}", "-nodefaults"]
        with (folder / f"{self.name}.log").open("w") as log:
            qemu = subprocess.Popen(
                command + [word for option in options for word in option],
                env=env,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=[link.fileno()],
                start_new_session=True,
            )
        supervisor.note_pid(folder, self.name, qemu.pid)

    @property
    def process(self):
        return supervisor.running(self._site.folder, self.name)

    def ask(self, script="", stdin="", timeout_s=_COMMAND_S):
        """The agent's reply, with the script's `status` and `output`."""
        request = {"id": secrets.token_hex(4), "script": script, "stdin": stdin}
        with socket.socket(socket.AF_UNIX) as agent:
            agent.settimeout(timeout_s)
            agent.connect(f"{self._site.folder}/{self.name}.sock")
            agent.sendall(json.dumps(request | {"clock": self._site.clock}).encode() + b"\n")
            for line in agent.makefile("rb"):
                if request["id"].encode() in line:  # others answer requests that were given up
                    reply = json.loads(line)
                    self._site.clock = max(self._site.clock, reply["clock"])
                    return reply
        raise ConnectionError(f"{self.name} has ended; see {self._site.folder}/{self.name}.log")

    def run(self, script, stdin=""):
        for guest in self._site.guests:  # sets their clocks
            guest.ask()
        reply = self.ask(script, stdin)
        assert reply["status"] == 0, f"on {self.name}, this failed:\n{script}\n{reply['output']}"
        return reply["output"].strip()

    def boot_id(self):
        """None while the guest does not answer."""
        assert self.process, f"{self.name} has ended; see {self._site.folder}/{self.name}.log"
        with suppress(OSError):
            return self.ask("cat /proc/sys/kernel/random/boot_id", timeout_s=10)["output"]
        return None


class Site:
    def __init__(self, folder):
        self.folder, self.clock = folder, 0.0
        self.guests = self.head, self.node = [Guest(self, name) for name in NAMES]

    @property
    def is_up(self):
        return all(guest.process for guest in self.guests)

    def start(self, disk):
        (self.folder / "run").mkdir(exist_ok=True)
        for guest, link in zip(self.guests, socket.socketpair(), strict=True):
            with link:
                guest.start(disk, link)

    def stop(self):
        supervisor.end([process for guest in self.guests if (process := guest.process)])
        (self.folder / "disk.raw").unlink(missing_ok=True)
