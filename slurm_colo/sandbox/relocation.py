"""Making an unpacked Slurm find its own libraries.

LD_LIBRARY_PATH would not do: slurmd 24.11 runs itself with an empty environment to start a prolog.
"""

from pathlib import Path

from slurm_colo.sandbox import debian

PROGRAM_DIRS = ("usr/bin", "usr/sbin")


def relocate(patchelf: Path, root: Path, final: Path) -> None:
    """Patch the programs under `root`, which will be moved to `final`."""
    plugins = next(root.glob("usr/lib/*/slurm-wlm"))
    folders = [plugins, *debian.library_dirs(root)]
    rpath = ":".join(str(final / folder.relative_to(root)) for folder in folders)
    # A program's RPATH also serves the libraries that it loads, unless they have a path themselves.
    libraries = filter(_is_elf, [*plugins.glob("*.so"), *plugins.parent.glob("libslurm*")])
    debian.run(patchelf, "--remove-rpath", *libraries)
    programs = [path for name in PROGRAM_DIRS for path in (root / name).iterdir() if _is_elf(path)]
    debian.run(patchelf, "--force-rpath", "--set-rpath", rpath, *programs)
    loader = Path(debian.run(patchelf, "--print-interpreter", programs[0]).strip()).name
    if own := next((folder for folder in folders if (folder / loader).exists()), None):
        debian.run(patchelf, "--set-interpreter", final / own.relative_to(root) / loader, *programs)


def _is_elf(path: Path) -> bool:
    if path.is_symlink() or not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(4) == b"\x7fELF"
