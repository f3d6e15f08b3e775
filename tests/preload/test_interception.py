"""Getting in: NVIDIA's own libcuda and clients, which with no GPU get as far as cuInit's error."""

import re
import shutil
import subprocess
import sys

import pytest
from preload.rig import HERE
from preload.test_sanitizers import compile_program, needs_cc

from slurm_colo.admin.setup.preload import SOURCES, build_preload
from slurm_colo.sandbox import debian

pytestmark = needs_cc
PACKAGES = "cuda-compat-impl", "cuda-cudart-static", "cuda-cudart"
CUDART = "int cudaGetDeviceCount(int *); int main(void) { return cudaGetDeviceCount(&(int){0}); }"
LINKED = "int cuInit(unsigned); int main(void) { return cuInit(0); }"
# Every name, in every version and for both default streams, as the runtime would ask for it.
EVERY_LOOKUP = """
import ctypes, sys
ours, driver = ctypes.CDLL(None), ctypes.CDLL("libcuda.so.1")
address = lambda library, name: ctypes.cast(library[name], ctypes.c_void_p).value
hooks = {address(ours, name): name for name in sys.argv[1:]}
assert all(address(driver, name) == hook for hook, name in hooks.items())
for name in {name.split("_")[0] for name in sys.argv[1:]}:
    for version in range(10000, 13030, 10):
        for flags in 1, 2:
            found = ctypes.c_void_p()
            driver.cuGetProcAddress_v2(name.encode(), ctypes.byref(found), version, flags, None)
            if found.value or version == 13020:
                print(hooks.get(found.value, f"missed:{name}"))
"""


@pytest.fixture(scope="module")
def nvidia():
    if not shutil.which("micromamba"):
        pytest.skip("micromamba is needed to fetch NVIDIA's libcuda")

    def fill(work, _):
        command = "micromamba", "create", "-qy", "-c", "conda-forge", "-p", work / "root"
        subprocess.run([*command, *PACKAGES, "cuda-version=13.2"], check=True)

    return debian.cached("libcuda", ", ".join(PACKAGES), fill)


@pytest.fixture(scope="module")
def traced(tmp_path_factory, nvidia):
    """An environment with the real driver, and a preload that says which hooks are entered."""
    library = tmp_path_factory.mktemp("traced") / "colo-preload.so"
    flags = "-finstrument-functions", "-finstrument-functions-exclude-function-list=dlsym"
    library.write_bytes(build_preload("cc", *flags, str(HERE / "trace.c")))
    return {"LD_PRELOAD": str(library), "LD_LIBRARY_PATH": f"{nvidia}/cuda-compat:{nvidia}/lib"}


def run(*command, env):
    return subprocess.run(command, env=env, capture_output=True, text=True)


def program(folder, source, *flags):
    (folder / "program.c").write_text(source)
    return compile_program(folder / "program", folder / "program.c", *flags)


def assert_caught(command, traced):
    """It passes through our cuInit, and ends as it would have without us."""
    with_us, without = run(*command, env=traced), run(*command, env=traced | {"LD_PRELOAD": ""})
    assert "entered cuInit\n" in with_us.stderr
    assert (with_us.returncode, with_us.stdout) == (without.returncode, without.stdout)


@pytest.mark.parametrize(
    ("source", "library"),
    [(CUDART, "libcudart_static.a"), (CUDART, "libcudart.so.13"), (LINKED, "libcuda.so.1")],
    ids=["static", "shared", "linked"],
)
def test_a_c_program_is_caught(tmp_path, nvidia, traced, source, library):
    flags = next(nvidia.rglob(library)), "-ldl", "-lpthread", "-lrt"
    assert_caught([program(tmp_path, source, *flags)], traced)


def test_cuda_bindings_is_caught(traced):
    script = "from cuda.bindings import driver; print(driver.cuInit(0))"
    assert_caught([sys.executable, "-c", script], traced)


def exports(library):
    lines = run("nm", "-D", "--defined-only", library, env=None).stdout.splitlines()
    return {name for line in lines if (name := line.split()[-1]).startswith("cu")}


def plain(name):
    return re.sub("_pt(sz|ds)$", "", name)


def test_each_function_of_the_driver_is_hooked_or_known_to_be_harmless(nvidia, libraries):
    lines = (HERE / "harmless.txt").read_text().splitlines()
    harmless = re.compile(f"cu({'|'.join(each for each in lines if each[:1] not in '#')})")
    theirs = exports(nvidia / "cuda-compat/libcuda.so.1")
    ours = exports(libraries / "colo-preload.so")
    assert sorted(name for name in theirs - ours if not harmless.fullmatch(plain(name))) == []
    assert not {plain(name) for name in theirs - ours} & ours  # no twin is forgotten
    assert {plain(name) for name in ours - theirs} == {"cuStreamBeginRecaptureToGraph"}  # CUDA 13.3
    for name in "cuMemcpy4DAsync", "cuMemsetD64_v2", "cuLaunchKernel_v2", "cuMemAllocHuge":
        assert not harmless.fullmatch(name)


def test_the_driver_hands_out_no_way_round_a_hook(nvidia, libraries, traced):
    library = libraries / "colo-preload.so"
    names = exports(library) & exports(nvidia / "cuda-compat/libcuda.so.1")
    done = run(
        sys.executable, "-c", EVERY_LOOKUP, *names, env=traced | {"LD_PRELOAD": str(library)}
    )
    assert done.stderr == ""
    # Those that the driver hands out only to programs built before CUDA 10.1 and 11.
    old = {"cuStreamBeginCapture", "cuStreamBeginCapture_ptsz"}
    old |= {"cuDevicePrimaryCtxRelease", "cuDevicePrimaryCtxReset"}
    assert names - old <= set(done.stdout.split()) <= names


@pytest.mark.parametrize("found_by", ["LD_LIBRARY_PATH", "its own path"])
def test_a_framework_that_loads_the_driver_late_finds_its_gpu(tmp_path, rig, libraries, found_by):
    """As TensorFlow does, through functions of its own that have the driver's names."""
    driver = "libcuda.so.1" if found_by == "LD_LIBRARY_PATH" else libraries / "libcuda.so.1"
    (tmp_path / "framework.c").write_text(
        "#include <dlfcn.h>\n"
        "int cuInit(unsigned flags) {"
        f'  int (*own)(unsigned) = dlsym(dlopen("{driver}", RTLD_NOW), "cuInit");'
        "  return own(flags); }"
        "int start(void) { return 1000 + cuInit(0); }"
    )
    built = compile_program(tmp_path / "f.so", "-shared", "-fPIC", tmp_path / "framework.c", "-ldl")
    env = rig.env | {"COLO_PRELOAD_SOCKET": ""}
    if found_by != "LD_LIBRARY_PATH":
        del env["LD_LIBRARY_PATH"]
    done = run(
        sys.executable, "-c", f"import ctypes; print(ctypes.CDLL('{built}').start())", env=env
    )
    assert done.stdout == "1000\n", done.stderr


def test_each_file_calls_only_those_listed_before_it(tmp_path):
    order = re.findall(r"^ \*   (\w+\.c) ", (SOURCES / "preload.h").read_text(), re.M)
    assert sorted(order) == sorted(path.name for path in SOURCES.glob("*.c"))
    wanted = set()
    for name in order:
        built = compile_program(tmp_path / "part.o", "-c", "-fPIC", SOURCES / name)
        symbols = [
            line.split()[-2:] for line in run("nm", "-g", built, env=None).stdout.splitlines()
        ]
        assert not wanted & {symbol for kind, symbol in symbols if kind != "U"}, name
        wanted |= {symbol for kind, symbol in symbols if kind == "U"}


@pytest.mark.parametrize("level", ["-O0", "-O2"])
def test_another_library_finds_what_comes_next_after_itself(tmp_path, level):
    (tmp_path / "ours.so").write_bytes(build_preload("cc", level))
    (tmp_path / "theirs.c").write_text(
        "#define _GNU_SOURCE\n#include <dlfcn.h>\n"
        'int getpid(void) { return dlsym(RTLD_NEXT, "getpid") == getpid; }'
    )
    compile_program(tmp_path / "theirs.so", "-shared", "-fPIC", tmp_path / "theirs.c", "-ldl")
    asks = program(tmp_path, "int getpid(void); int main(void) { return getpid(); }")
    assert run(asks, env={"LD_PRELOAD": f"{tmp_path}/ours.so {tmp_path}/theirs.so"}).returncode == 0


def test_a_program_without_cuda_finds_none(libraries):
    script = "import ctypes; print(hasattr(ctypes.CDLL(None), 'cuInit'))"
    done = run(sys.executable, "-c", script, env={"LD_PRELOAD": f"{libraries}/colo-preload.so"})
    assert (done.stdout, done.stderr) == ("False\n", "")


@pytest.mark.parametrize("sanitizer", ["address", "undefined"])
def test_a_sanitized_program_starts(tmp_path, libraries, sanitizer):
    built = program(tmp_path, "int main(void) { return 7; }", f"-fsanitize={sanitizer}")
    done = run(built, env={"LD_PRELOAD": f"{libraries}/colo-preload.so"})
    assert (done.returncode, done.stderr) == (7, "")


def test_it_asks_for_nothing_newer_than_glibc_2_17(libraries):
    symbols = run("objdump", "-T", libraries / "colo-preload.so", env=None).stdout
    assert max(map(int, re.findall(r"\*UND\*.*GLIBC_2\.(\d+)", symbols))) <= 17


def test_a_musl_program_runs_and_keeps_its_own_dlsym(tmp_path, libraries):
    """As in an Alpine container to which the library is mounted."""
    if not debian.available():
        pytest.skip("musl is unpacked from Debian")
    loader = next(debian.unpack("musl", ["musl"]).glob("**/*-musl*/libc.so"), None)
    if not loader:
        pytest.skip("musl is installed, so it was not unpacked")
    source = (
        "void *dlsym(void *, const char *); void _exit(int);"
        'void _start(void) { _exit(dlsym(0, "puts") ? 7 : 1); }'
    )
    built = program(tmp_path, source, "-nostdlib", loader, f"-Wl,--dynamic-linker={loader}")
    done = run(built, env={"LD_PRELOAD": f"{libraries}/colo-preload.so"})
    assert (done.returncode, done.stderr) == (7, "")
