"""The cap over a job's processes, and an owner's wait for room."""

import time

import pytest
from preload.rig import UUIDS
from watcher.sessions.rig import until

CAP = {"COLO_MEM_CAP_MIB": "10240"}
ARRAY = "struct.pack('3Q3I', 2**14, 2**14, 6, 0x20, 1, 0)"


def test_the_cap_is_for_the_job_on_each_gpu(rig):
    first, second, stranger = rig.program(**CAP), rig.program(**CAP), rig.program(2, **CAP)
    address = first("allocate(6)")
    assert second("allocate(6)") is None
    assert stranger("allocate(6)") and second("allocate(4)")
    assert second("cuda.double_choose(1) and allocate(10)")
    first(f"call('cuMemFree_v2', {address})")
    assert second("cuda.double_choose(0) or allocate(6)")
    second.kill()
    until(lambda: first("allocate(10)"))


def test_the_gpu_keeps_its_size_and_only_what_the_job_may_take_is_free(rig):
    capped, other = rig.program(**CAP), rig.program(**CAP)
    assert other("allocate(4)") and capped("sizes()") == (5.5, 80, 80)
    assert capped("cuda.double_fill(1) and sizes()") == (0, 80, 80)
    assert rig.program(2)("allocate(4) and sizes()") == (80, 80, 80)


@pytest.mark.parametrize(
    ("making", "free_gib"),
    [
        ("from_pool(6, pool_at(1, 1))", [9.5, 3.5]),
        ("from_pool(6, make('cuDeviceGetDefaultMemPool', 1))", [9.5, 3.5]),
        ("make('cuMemAllocAsync', 6 * GIB, 101)", [9.5, 3.5]),  # a stream of the second GPU
        ("create(6, location=6, number=0x301)", [9.5, 3.5]),  # a part of the second GPU
        ("from_pool(60, pool_at(3, 0))", [9.5, 9.5]),  # the host
        (
            "from_pool(60, make('cuMemGetMemPool', struct.pack('2i', 1, 0), 2))",
            [9.5, 9.5],
        ),  # managed
    ],
)
def test_memory_counts_where_it_lies(rig, making, free_gib):
    program = rig.program(**CAP)
    assert program(making)
    assert program("[(cuda.double_choose(n), sizes()[0])[1] for n in (0, 1)]") == free_gib


@pytest.mark.parametrize("cap", ["", "0", "ten", "-5", "9" * 30])
def test_a_cap_that_cannot_be_read_is_none(rig, cap):
    assert rig.program(COLO_MEM_CAP_MIB=cap)("allocate(70)")


@pytest.mark.parametrize(
    ("making", "freeing"),
    [
        ("make('cuMemAllocPitch_v2', None, 2**20, 6144, 4)", "cuMemFree_v2"),
        ("make('cuMemAllocAsync', 6 * GIB, 0)", "cuMemFreeAsync"),
        ("make('cuMemAllocFromPoolAsync_ptsz', 6 * GIB, 0, 0)", "cuMemFree_v2"),
        (
            "make('cuArrayCreate_v2', struct.pack('2Q2I', 2**15, 3 * 2**14, 16, 2))",
            "cuArrayDestroy",
        ),
        (f"make('cuArray3DCreate_v2', {ARRAY})", "cuArrayDestroy"),
        (f"make('cuMipmappedArrayCreate', {ARRAY}, 1)", "cuMipmappedArrayDestroy"),
        ("create(6)", "cuMemRelease"),
    ],
)
def test_each_kind_of_allocation_counts_until_it_is_freed(rig, making, freeing):
    program = rig.program(**CAP)
    value = program(making)
    assert program(f"sizes()[0], {making}") == (3.5, None)
    assert program(f"call('{freeing}', {value}, 0), sizes()[0]") == (0, 9.5)


def test_a_released_handle_counts_until_it_is_unmapped(rig):
    program = rig.program(**CAP)
    for place in 100, 103:
        program(f"call('cuMemMap', {place} * GIB, 3 * GIB, 0, handle := create(3), 0)")
        program("call('cuMemRelease', handle)")
    assert program("create(50, location=3) and sizes()[0]") == 3.5  # that one is the host's
    assert program("call('cuMemUnmap', 100 * GIB, 6 * GIB) or sizes()[0]") == 9.5


def test_memory_ends_with_its_context(rig):
    program = rig.program(**CAP)
    program("[allocate(1) for _ in range(5)]")
    assert program("call('cuDevicePrimaryCtxRelease_v2', 0) or sizes()[0]") == 4.5  # it lives on
    assert program("call('cuCtxDestroy_v2', 0x101) or sizes()[0]") == 4.5
    assert program("call('cuCtxDestroy_v2', 0x100) or sizes()[0]") == 9.5
    assert program("allocate(5) and call('cuDevicePrimaryCtxReset_v2', 0) or sizes()[0]") == 9.5


def test_an_allocation_waits_only_while_room_is_coming(rig):
    program, asked = rig.program(**CAP), []
    rig.registry.make_room = lambda shortage: asked.append(shortage) or len(asked) < 4
    assert program("cuda.double_choose(1), cuda.double_fill(1), allocate(6)") == (1, 1, None)
    assert {shortage[:3] for shortage in asked} == {(1, UUIDS[1], 6144)} and len(asked) == 4
    assert program("cuda.double_fill(0) or sizes()[0]") == 9.5
    assert program("allocate(11)") is None and len(asked) == 4  # its own cap evicts nobody


def test_the_watcher_learns_of_refusals_and_whether_the_process_recovered(rig):
    first, second = rig.program(**CAP), rig.program(**CAP)
    assert first("allocate(1)") and rig.registry.refusals(1) is None
    began_s = time.monotonic()
    assert first("allocate(11)") is None and second("allocate(1)")
    times, at_s, *rest = rig.registry.refusals(1)
    assert (times, *rest) == (1, 11264, True, 0) and began_s < at_s < time.monotonic()
    assert first("allocate(2)") and rig.registry.refusals(1).recovered
    assert second("cuda.double_fill(1) and allocate(3)") is None and first("allocate(4)")
    second.kill()
    until(lambda: first("allocate(3)"))
    assert rig.registry.refusals(1)._replace(at_s=0) == (2, 0, 3072, False, 0)


def test_a_new_context_waits_for_room_too(rig):
    program, asked = rig.program(), []
    rig.registry.make_room = lambda shortage: asked.append(shortage) or len(asked) < 3
    assert program("cuda.double_fill(1) and make('cuDevicePrimaryCtxRetain', 1)") is None
    assert [shortage.gpu_uuid for shortage in asked] == [UUIDS[1]] * 3
    assert rig.registry.refusals(1).times == 1
