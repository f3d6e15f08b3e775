"""Swapping, on the emulator's stand-in driver, whose kernels use real bytes when they end.

COLO_SWAPS makes the stress longer, and COLO_FUZZ_SEED changes it.
"""

import os
import random
import subprocess
import threading
import time

import pytest
from preload.rig import HERE, Rig
from preload.test_sanitizers import compile_program, needs_cc
from sandbox.emulator import rig as emulator
from sandbox.emulator.rig import UUIDS, wait_for

from slurm_colo.admin.setup.preload import build_preload
from slurm_colo.sandbox.emulator.device import MEMORY_MIB
from slurm_colo.sandbox.tools import build_libcuda, build_library
from slurm_colo.watcher.sessions.page import tell

CONTEXT_MIB = 512


@pytest.fixture(scope="module")
def stand_in(tmp_path_factory, libraries):
    folder = tmp_path_factory.mktemp("stand-in")
    build_libcuda(folder)
    (folder / "colo-preload.so").symlink_to(libraries / "colo-preload.so")
    return folder


class Node(Rig):
    """Job 1 may be swapped, and hears from its watcher while `lives` is set."""

    def __init__(self, libraries):
        super().__init__(libraries, tuple(UUIDS))
        self.gpus = self.enter_context(emulator.Rig())
        self.env = self.gpus.env | self.env | {"CUDA_VISIBLE_DEVICES": "0,1"}
        self.lives, self.held, done = True, False, threading.Event()

        def beat():
            while not done.wait(0.02):
                if self.lives and self.mover:
                    self.mover.keep(held=self.held)

        threading.Thread(target=beat, daemon=True).start()
        self.callback(done.set)

    @property
    def mover(self):
        return self.registry.mover(1)

    def job(self):
        return self.program(COLO_SWAP_MIB="81920")

    def hold(self, held):
        self.held = held
        self.mover.keep(held=held)

    def move(self, mib=MEMORY_MIB, *, out, gpu=0):
        self.mover.move(UUIDS[gpu], mib, out=out)
        while self.mover.moving:
            if moved := self.mover.outcome():
                return moved.mib
            time.sleep(0.0005)
        return 0

    def amounts(self):
        return self.mover.amounts()[UUIDS[0]]

    def used_mib(self):
        return self.gpus.read("memory")[1]


@pytest.fixture
def node(stand_in):
    with Node(stand_in) as running:
        yield running


def stirred(job, mib):
    """An allocation in which the first word of each MiB is 7."""
    address = job(f"allocate({mib} / 1024)")
    assert job(f"stir({address}, {mib}, 7)") == 0
    return address


def test_only_what_is_asked_moves_and_the_job_waits_until_it_is_back(node):
    job = node.job()
    address, _ = stirred(job, 1000), stirred(job, 1)
    assert node.amounts() == (1000, 0, 0)
    node.hold(True)
    assert node.move(300, out=True) == 512
    assert node.used_mib() == CONTEXT_MIB + 1 + 488
    job.begin(f"checksum({address}, 1000)")
    wait_for(lambda: node.mover.waits)
    assert node.move(out=False) == 512 and job.waits(0)
    node.hold(False)
    assert job.result() == 7000
    assert job(f"call('cuMemFree_v2', {address})") == 0
    assert (node.amounts(), node.used_mib()) == ((0, 0, 0), CONTEXT_MIB + 1)


def test_with_the_watchers_leave_an_allocation_takes_what_it_lacks_from_the_host(node):
    job, other = node.job(), node.program()
    stirred(job, 2)
    other(f"allocate({MEMORY_MIB - 2 * CONTEXT_MIB - 2 - 1600} / 1024)")
    node.mover.allow_spill(UUIDS[0], 512)
    address = stirred(job, 2048)
    assert node.amounts() == (2 + 1280, 768, 0)
    assert job(f"checksum({address}, 2048)") == 7 * 2048


def test_without_the_variable_nothing_can_move(node):
    stirred(node.program(), 64)
    assert node.amounts() == (0, 0, 0)


@pytest.mark.parametrize("out", [True, False])
def test_each_call_of_a_move_may_fail(node, out):
    job, expected = node.job(), 7
    address = stirred(job, 4)
    for failing in range(1, 99):
        node.move(out=not out)
        job(f"cuda.emulator_fail({failing}, 0)")
        node.move(out=out)
        calls, expected = job("cuda.emulator_fail(0, 0)"), (31 * expected + 1) % 2**32
        assert job(f"stir({address}, 4, 1), checksum({address}, 4)") == (0, 4 * expected % 2**32)
        here_mib, away_mib, _ = node.amounts()
        assert (node.used_mib(), job("cuda.emulator_host_mib()")) == (
            CONTEXT_MIB + here_mib,
            away_mib,
        )
        if failing > calls:
            break
    assert 10 < failing < 20


def test_each_call_of_an_allocation_may_fail(node):
    job = node.job()
    for failing in range(1, 9):
        job(f"cuda.emulator_fail({failing}, 0)")
        address = stirred(job, 300)
        assert job(f"checksum({address}, 300), call('cuMemFree_v2', {address})") == (2100, 0)
        assert (node.amounts(), node.used_mib()) == ((0, 0, 0), CONTEXT_MIB)


def test_a_rank_may_be_killed_at_each_call_of_a_move(node):
    other = node.job()
    address = stirred(other, 2)
    for fatal in range(1, 12):
        rank = node.job()
        stirred(rank, 4)
        rank(f"cuda.emulator_fail(0, {fatal})")
        node.move(out=True)
        assert rank.wait() == -9
        wait_for(lambda: node.amounts() == (2, 0, 0))
    assert (node.move(out=True), other(f"checksum({address}, 2)")) == (2, 14)


def test_on_a_full_host_the_rest_stays_on_the_gpu(node):
    job = node.job()
    address = stirred(job, 1024)
    job("cuda.emulator_limit_host(300)")
    assert (node.move(out=True), node.move(out=True)) == (256, 0)
    assert job(f"checksum({address}, 1024)") == 7168


@pytest.mark.parametrize("fate", ["hangs", "dies"])
def test_without_a_watcher_it_runs_from_the_host_and_returns_by_itself(node, fate):
    job, neighbour = node.job(), node.program(2)
    address = stirred(job, 512)
    node.hold(True)
    node.move(out=True)
    taken = neighbour("allocate(79)")
    node.lives = False
    if fate == "dies":
        node.call(node.registry.close)
    assert job(f"checksum({address}, 512)") == 7 * 512
    assert job(f"checksum({stirred(job, 512)}, 512), cuda.emulator_host_mib()") == (7 * 512, 1024)
    assert job("allocate(79)") is None  # that would not fit on a GPU of its own either
    neighbour(f"call('cuMemFree_v2', {taken})")
    wait_for(lambda: job(f"checksum({address}, 512), cuda.emulator_host_mib()") == (7 * 512, 0))
    if fate == "dies":
        node.start_watcher()


@pytest.mark.parametrize("fate", ["hangs", "dies"])
@pytest.mark.parametrize("out", [True, False])
def test_the_watcher_may_go_at_each_call_of_a_move(node, fate, out):
    """Each process is stopped at another call of its second chunk, with a launch waiting."""
    witness = node.job()
    first = stirred(witness, 2)
    witness("cuda.emulator_fail(0, 0)")
    node.move(out=True)
    calls = witness("cuda.emulator_fail(0, 0)")
    jobs = {(job := node.job()): stirred(job, 258) for _ in range(calls)}
    while not out and node.move(out=True):
        pass
    node.hold(True)
    for call, (job, slot) in enumerate(zip(jobs, node.mover._slots()[1:], strict=True), calls + 1):
        job(f"cuda.emulator_fail(0, 0), cuda.emulator_stop_at({call})")
        slot.move_out, slot.move_bytes = out, 2**40
        tell(slot, "move", slot.move + 1)
        wait_for(lambda job=job, call=call: job(f"cuda.emulator_stop_at({call})") == call)
        job(f"in_thread(lambda: done.append(stir({jobs[job]}, 258, 1)))")
    node.lives = False
    if fate == "dies":
        node.call(node.registry.close)
    assert calls > 10 and witness(f"checksum({first}, 2)") == 14  # so it has given the watcher up
    for job in jobs:
        assert job("done[:], cuda.emulator_stop_at(0)")[0] == []
    for job, address in jobs.items():
        wait_for(lambda job=job: job("done") == [0])
        line = f"checksum({address}, 258), cuda.emulator_host_mib()"
        assert job(line)[0] == 258 * 218
        wait_for(lambda job=job, line=line: job(line) == (258 * 218, 0))
    if fate == "dies":
        node.start_watcher()
    wait_for(lambda: node.mover and sum(node.amounts()) == 258 * calls + 2)


@pytest.mark.parametrize("away_mib", [0, 256, 512])
def test_memory_ends_with_its_context_wherever_it_lies(node, away_mib):
    job = node.job()
    stirred(job, 512)
    job("use_gpu(1)")
    elsewhere = stirred(job, 8)
    node.hold(True)
    assert not away_mib or node.move(away_mib - 1, out=True) == away_mib
    assert job("cuda.cuDevicePrimaryCtxReset_v2(0), cuda.emulator_host_mib()") == (0, 0)
    assert (node.amounts(), node.used_mib()) == ((0, 0, 0), 0)
    node.hold(False)
    assert job(f"checksum({elsewhere}, 8)") == 56
    job("use_gpu(0)")
    address = stirred(job, 8)
    assert (node.move(out=True), job(f"checksum({address}, 8)")) == (8, 56)


def test_a_context_that_ends_during_a_move_waits_for_its_chunk(node):
    job = node.job()
    stirred(job, 1024)
    job("cuda.emulator_fail(0, 0), cuda.emulator_stop_at(10)")
    node.mover.move(UUIDS[0], 1024, out=True)
    wait_for(lambda: job("cuda.emulator_stop_at(10)") == 10)
    job("in_thread(lambda: done.append(cuda.cuDevicePrimaryCtxReset_v2(0)))")
    assert job("done[:], cuda.emulator_stop_at(0)")[0] == []
    wait_for(lambda: job("done") == [0])
    wait_for(node.mover.outcome)
    assert (node.amounts(), node.used_mib(), job("cuda.emulator_host_mib()")) == ((0, 0, 0), 0, 0)


def test_a_programs_own_handles_and_pools_stay_and_count_as_residue(node):
    job = node.job()
    stirred(job, 1024)
    pooled = job("make('cuMemAllocAsync', 3 * GIB, 0)")
    assert job(f"create(2) > 0, call('cuMemFreeAsync', {pooled}, 0)") == (True, 0)
    assert node.used_mib() - node.amounts().movable_mib == CONTEXT_MIB + 5 * 1024
    assert (node.move(out=True), node.used_mib()) == (1024, CONTEXT_MIB + 5 * 1024)


def test_a_new_watcher_learns_what_is_swapped_out(node):
    job = node.job()
    address = stirred(job, 8)
    node.move(out=True)
    node.call(node.registry.close)
    node.start_watcher()
    wait_for(lambda: node.mover and node.amounts() == (0, 8, 0))
    assert (node.move(out=False), job(f"checksum({address}, 8)")) == (8, 56)


def test_memory_that_two_ranks_share_stays_and_the_rest_moves(node):
    first, second = node.job(), node.job()
    shared, own = stirred(first, 300), stirred(first, 8)
    assert first(f"checksum({shared}, 300)") == 2100
    handle = first(f"export({shared})")
    second("use_gpu(1)")
    opened = second(f"open_shared({handle})")
    assert second(f"open_shared({handle}), checksum({opened}, 300)") == (opened, 2100)
    assert node.move(out=True) == 8
    assert second(f"stir({opened}, 300, 1), cuda.cuCtxSynchronize()") == (0, 0)
    assert first(f"checksum({shared}, 300), checksum({own}, 8)") == (300 * 218, 56)
    assert [second(f"call('cuIpcCloseMemHandle', {opened})") for _ in range(3)] == [0, 0, 1]
    assert second(f"open_shared({handle[:24] + bytes(8) + handle[32:]})") is None


def test_a_peer_keeps_its_access_and_no_other_gpu_has_any(node):
    job, stranger = node.job(), node.job()
    early = stirred(job, 8)
    first = job("use_gpu(0)")
    assert job(f"use_gpu(1) and call('cuCtxEnablePeerAccess', {first}, 0)") == 0
    job("use_gpu(0)")
    late = stirred(job, 8)
    assert node.move(out=True) == 16
    assert job(f"use_gpu(1) and checksum({early}, 8), checksum({late}, 8)") == (56, 56)
    address = stirred(stranger, 8)
    assert stranger(f"use_gpu(1) and stir({address}, 8, 1), cuda.cuCtxSynchronize()") == (0, 700)


def test_an_allocation_is_reported_as_it_was_asked_for(node):
    job = node.job()
    address = stirred(job, 301)
    assert job(f"range_of({address + 290 * 2**20})") == (address, 301 * 2**20)
    assert job(f"call('cuMemFree_v2', {address + 4})") == 1


def test_a_program_that_can_reach_memory_unseen_is_never_swapped(node, tmp_path):
    job = node.job()
    stirred(job, 8)
    load_video_library(job, tmp_path)
    assert node.move(out=True) == 0 and node.mover.fixed and node.amounts() == (0, 0, 0)


def load_video_library(job, folder):
    library = folder / "libnvcuvid.so.1"
    (folder / "empty.c").write_text("int nothing;\n")
    build_library(library, [folder / "empty.c"])
    job(f"ctypes.CDLL('{library}') and None")


@pytest.mark.parametrize("how", ["own handles", "video", "IPC", "a bare process"])
def test_a_borrower_waits_before_it_takes_what_it_could_not_give_back(node, tmp_path, how):
    job, other = node.job(), node.job()
    node.mover.limit_residue(UUIDS[0], 3072, fixed=False)
    address, line = stirred(job, 4096), "allocate(2)"
    assert other("create(2)")
    if how == "own handles":
        line = "create(2)"
    elif how == "video":
        load_video_library(job, tmp_path)
    elif how == "IPC":
        line = f"export({address})"
    else:
        node.mover.limit_residue(UUIDS[0], 3072, fixed=True)
    before_mib = node.used_mib()
    job.begin(line)
    wait_for(lambda: node.mover.barred)
    assert job.waits() and node.used_mib() == before_mib and not node.amounts().wanted_mib
    node.mover.limit_residue(UUIDS[0], None, fixed=False)
    assert job.result() and not node.mover.barred


def test_what_cannot_go_to_the_host_waits_for_a_watcher_that_is_away(node):
    barred, crowded, neighbour = node.job(), node.job(), node.program(2)
    address = stirred(crowded, 2)
    node.move(out=True)
    node.mover.limit_residue(UUIDS[0], 3072, fixed=False)
    taken = neighbour("allocate(78)")
    barred.begin("create(4)")
    wait_for(lambda: node.mover.barred)
    node.call(node.registry.close)
    assert crowded(f"checksum({address}, 2)") == 14  # so it has given the watcher up
    crowded.begin("create(2)")
    assert crowded.waits()
    neighbour(f"call('cuMemFree_v2', {taken})")
    assert crowded.result() and barred.waits()
    node.start_watcher()
    assert barred.result()


def test_nothing_moves_or_is_unmapped_during_a_capture(node):
    job = node.job()
    kept, freed = stirred(job, 8), stirred(job, 4)
    stream = job("make('cuStreamCreate', 0)")
    begin = f"call('cuStreamBeginCapture_v2', {stream}, 0)"
    assert job(f"{begin}, call('cuMemFree_v2', {freed})") == (0, 0)
    node.hold(True)
    node.mover.move(UUIDS[0], 8, out=True)
    assert job(f"stir({kept}, 8, 1, {stream})") == 0 and job.waits()
    assert (node.mover.outcome(), node.used_mib()) == (None, CONTEXT_MIB + 12)
    graph = job(f"end_capture({stream})")
    assert wait_for(node.mover.outcome).mib == 8
    node.hold(False)
    assert job(f"call('cuGraphLaunch', {graph}, 0)") == 0
    assert job(f"checksum({kept}, 8), allocate(2 / 1024) > 0") == (8 * 218, True)
    assert node.used_mib() == CONTEXT_MIB + 2


def test_a_held_rank_goes_on_while_another_ranks_work_is_slow_to_end(node):
    """That work may be an all-reduce, which waits for this rank."""
    slow, other = node.job(), node.job()
    address, _ = stirred(other, 2), stirred(slow, 8)
    slow("spin(30)")
    node.hold(True)
    assert (
        other(f"stir({address}, 2, 1), stir({address}, 2, 1), checksum({address}, 2)")[2] == 13518
    )
    slow.kill()
    wait_for(lambda: node.amounts().movable_mib == 2)
    other.begin(f"stir({address}, 2, 1)")
    assert other.waits()


@needs_cc
@pytest.mark.timeout(3600)
@pytest.mark.parametrize("sanitizers", ["address,undefined", "thread"])
def test_no_word_differs_however_swaps_and_work_interleave(node, stand_in, tmp_path, sanitizers):
    flags = "-g", "-O1", f"-fsanitize={sanitizers}", "-fno-sanitize-recover=all"
    library, seed = tmp_path / "colo-preload.so", int(os.getenv("COLO_FUZZ_SEED", "1"))
    library.write_bytes(build_preload("cc", *flags))
    program = compile_program(
        tmp_path / "swaps", *flags, HERE / "swaps.c", library, stand_in / "libcuda.so.1"
    )
    env = node.env | {"LD_PRELOAD": "", "COLO_SWAP_MIB": "81920", "ASAN_OPTIONS": "detect_leaks=0"}
    node.add_job(1)
    ranks, chance, swaps = [], random.Random(seed), 0
    for rank in range(2):
        command = "sh", "-c", 'read go && exec "$@"', "sh", program, str(2 * seed + rank)
        pipes = {"stdin": subprocess.PIPE, "stderr": subprocess.PIPE, "bufsize": 0}
        ranks.append(node.enter_context(subprocess.Popen(command, env=env, **pipes)))
        node.callback(ranks[-1].kill)
        node.jobs[ranks[-1].pid] = 1
        ranks[-1].stdin.write(b"\n")
    while swaps < int(os.getenv("COLO_SWAPS", "150")) and all(r.poll() is None for r in ranks):
        if node.mover and node.mover.calls:
            node.hold(chance.random() < 0.5)
            out = chance.random() < 0.5
            swaps += bool(node.move(chance.choice([1, 99]), out=out, gpu=chance.randrange(2))) * out
        time.sleep(chance.random() / 500)
    node.hold(False)
    said = [rank.communicate()[1].decode() for rank in ranks]
    if "ThreadSanitizer: unexpected memory mapping" in said[0]:
        pytest.skip("this ThreadSanitizer cannot run on this kernel")
    assert (said, [rank.returncode for rank in ranks]) == (["", ""], [0, 0])
