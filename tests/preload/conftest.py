import pytest
from preload.rig import HERE, Rig

from slurm_colo.admin.setup.preload import SOURCES, build_preload
from slurm_colo.sandbox.tools import build_library, unpacked_compiler


@pytest.fixture(scope="session")
def libraries(tmp_path_factory):
    folder = tmp_path_factory.mktemp("preload")
    (folder / "colo-preload.so").write_bytes(build_preload(unpacked_compiler(), "-Werror"))
    flags = f"-I{SOURCES}", "-Wno-unused-parameter", "-Wl,-soname,libcuda.so.1,-Bsymbolic"
    build_library(folder / "libcuda.so.1", [HERE / "double.c"], *flags)
    return folder


@pytest.fixture
def rig(libraries):
    with Rig(libraries) as running:
        yield running
