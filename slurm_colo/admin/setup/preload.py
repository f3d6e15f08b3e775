"""Building the preload."""

import hashlib
import tempfile
from pathlib import Path

from slurm_colo.admin.setup.plugin import compile_library
from slurm_colo.admin.setup.templates import SHARE, built

SOURCES = SHARE / "preload"
# Before glibc 2.34, dlopen and threads had libraries of their own, and a container's may still.
_LINKING = f"-Wl,--version-script={SOURCES}/exports.map,-z,relro,--no-as-needed"
_OLD_LIBRARIES = "-l:libdl.so.2", "-l:libpthread.so.0"


def _stamp() -> str:
    sources = b"".join(path.read_bytes() for path in sorted(SOURCES.glob("*.[ch]")))
    return f"slurm-colo preload, sources {hashlib.sha256(sources).hexdigest()[:16]}"


def is_current(library: bytes | None) -> bool:
    return _stamp().encode() in (library or b"")


def build_preload(compiler: str | None, *flags: str) -> bytes:
    """The package's own build, if there is one."""
    if not flags and (packaged := built("colo-preload.so")):
        return packaged
    with tempfile.TemporaryDirectory() as folder:
        stamp, output = Path(folder, "stamp.c"), Path(folder, "colo-preload.so")
        stamp.write_text(f'__attribute__((used)) static const char stamp[] = "{_stamp()}";\n')
        sources = [*sorted(SOURCES.glob("*.c")), stamp]
        flags = "-fstack-protector-strong", _LINKING, *_OLD_LIBRARIES, *flags
        compile_library(compiler, output, sources, *flags)
        return output.read_bytes()
