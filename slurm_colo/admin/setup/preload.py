"""Building the preload."""

from slurm_colo.admin.setup.plugin import build_stamped, sources_digest
from slurm_colo.admin.setup.templates import SHARE, built

SOURCES = SHARE / "preload"
# Before glibc 2.34, dlopen and threads had libraries of their own, and a container's may still.
_LINKING = f"-Wl,--version-script={SOURCES}/exports.map,--no-as-needed"
_OLD_LIBRARIES = "-l:libdl.so.2", "-l:libpthread.so.0"


def _stamp() -> str:
    return f"slurm-colo preload, sources {sources_digest(SOURCES)}"


def is_current(library: bytes | None) -> bool:
    return _stamp().encode() in (library or b"")


def build_preload(compiler: str | None, *flags: str) -> bytes:
    """The package's own build, if there is one."""
    if not flags and (packaged := built("colo-preload.so")):
        return packaged
    flags = _LINKING, *_OLD_LIBRARIES, *flags
    return build_stamped(compiler, "colo-preload.so", SOURCES, _stamp(), *flags)
