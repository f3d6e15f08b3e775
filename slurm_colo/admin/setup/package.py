"""What a deb or rpm holds besides the Python code. `scripts/package` runs this in its stage.

`python -m slurm_colo.admin.setup.package STAGE PYTHON HEADERS` prints the release of Slurm.
"""

import sys
from pathlib import Path

from slurm_colo.admin.setup import plugin, preload, templates
from slurm_colo.model import ColoError
from slurm_colo.slurm.release import release_name


def fill(stage: Path, python: str, include_dir: str) -> str:
    headers = plugin.find_headers(Path("/usr/bin"), include_dir)
    release = plugin.headers_release(headers)
    templates.BUILT.mkdir()
    (templates.BUILT / "colo.so").write_bytes(plugin.build_plugin(headers, release, None))
    (templates.BUILT / "colo-preload.so").write_bytes(preload.build_preload(None))
    units = stage / "usr/lib/systemd/system"
    units.mkdir(parents=True)
    for path in (templates.SHARE / "etc").glob("colo-*"):
        (units / path.name).write_text(templates.packaged_unit(path.name, python))
    return release_name(release)


if __name__ == "__main__":
    try:
        print(fill(Path(sys.argv[1]), *sys.argv[2:]))
    except ColoError as error:
        sys.exit(f"colo: {str(error).replace('setup.include_dir in colo.toml', 'INCLUDE_DIR')}")
