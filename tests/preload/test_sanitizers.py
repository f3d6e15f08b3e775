"""The C under the sanitizers while its page is fuzzed, and the watcher under a job that lies.

COLO_FUZZ_PAGES makes the first longer: each page lasts a second or two.
"""

import ctypes
import math
import mmap
import os
import random
import shutil
import socket
import subprocess
import tempfile
from contextlib import closing

import pytest
from preload.rig import HERE
from watcher.sessions.rig import until

from slurm_colo.admin.setup.preload import SOURCES, build_preload
from slurm_colo.watcher.observe.pace import Pace
from slurm_colo.watcher.sessions.page import PROTOCOL, Page, Slot, Swap, SwapSlot

needs_cc = pytest.mark.skipif(not shutil.which("cc"), reason="no compiler that can link programs")


def compile_program(output, *arguments):
    subprocess.run(["cc", f"-I{SOURCES}", "-o", output, *map(str, arguments)], check=True)
    return output


@needs_cc
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("sanitizers", ["address,undefined", "thread"])
def test_threads_and_a_corrupt_page_neither_crash_nor_hang_it(tmp_path, libraries, sanitizers):
    flags = "-g", "-O1", f"-fsanitize={sanitizers}", "-fno-sanitize-recover=all"
    library = tmp_path / "colo-preload.so"
    library.write_bytes(build_preload("cc", *flags))
    driver = libraries / "libcuda.so.1"
    stress = compile_program(tmp_path / "stress", *flags, HERE / "stress.c", library, driver)
    with tempfile.TemporaryDirectory() as folder:
        env = {
            "LD_LIBRARY_PATH": str(libraries),
            "COLO_PRELOAD_SOCKET": f"{folder}/sock",
            "COLO_MEM_CAP_MIB": "500000",
        }
        command = [stress, os.environ.get("COLO_FUZZ_SEED", "1"), os.getenv("COLO_FUZZ_PAGES", "4")]
        done = subprocess.run(command, env=env, capture_output=True, text=True)
    if "ThreadSanitizer: unexpected memory mapping" in done.stderr:
        pytest.skip("this ThreadSanitizer cannot run on this kernel")
    assert (done.returncode, done.stderr) == (0, "")


@needs_cc
def test_the_watcher_and_the_library_agree_on_the_page(tmp_path):
    places = {"sizeof(struct page)": ctypes.sizeof(Page)}
    for name, kind in ("page", Page), ("slot", Slot), ("swap", Swap), ("swap_slot", SwapSlot):
        for field, _ in kind._fields_:
            places[f"__builtin_offsetof(struct {name}, {field})"] = getattr(kind, field).offset
    claims = "".join(f'_Static_assert({what} == {at}, "");' for what, at in places.items())
    (tmp_path / "page.c").write_text(f'#include "page.h"\n{claims}')
    assert compile_program(tmp_path / "page.o", "-c", tmp_path / "page.c").exists()


def test_nothing_that_a_job_writes_or_says_upsets_the_watcher(rig):
    chance, faults, pace = random.Random(1), [], Pace()
    rig.loop.set_exception_handler(lambda _, fault: faults.append(fault))
    rig.registry.make_room = lambda _: True
    rig.add_job(1)
    rig.jobs[os.getpid()] = 1
    words = (b"hello busy idle room 0 1 2 -1 16 -99 nan \xff " + b"9" * 99).split()
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as line:
        line.connect(str(rig.path))
        line.send(b"hello " + PROTOCOL)
        _, (file,), *_ = socket.recv_fds(line, 99, 1)
        with pytest.raises(PermissionError):
            os.ftruncate(file, 0)
        with closing(mmap.mmap(file, 0)) as page:
            os.close(file)
            for _ in range(1000):
                mask = chance.choice([b"\xff" * 8, b"\xff\xff\xff\x0f\0\0\0\0"]) * 128
                page[:1024] = bytes(
                    a & b for a, b in zip(chance.randbytes(1024), mask, strict=True)
                )
                line.send(b" ".join([chance.choice(words[:4]), *chance.choices(words, k=3)]))
                work = rig.call(rig.registry.take_work, 1)
                util_pct, lost_s = pace.measure(work, 1, 0, crowded=False)
                assert all(0 <= each < math.inf for each in work)
                assert 0 <= util_pct <= 100.001 and 0 <= lost_s <= 1
        line.send(b"busy")
        until(lambda: rig.signals == [(1, True)])
    assert not faults
