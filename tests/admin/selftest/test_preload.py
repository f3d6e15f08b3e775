"""The preload's checks, with the selftest's own worker on the emulator's stand-in libcuda."""

import msgspec
import pytest

from slurm_colo.admin.doctor.preload import proof
from slurm_colo.admin.setup.preload import build_preload
from slurm_colo.gpu.report import PROOF, Report, Result, library_version, proof_path
from slurm_colo.sandbox.tools import build_libcuda, build_library, unpacked_compiler


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    made = tmp_path_factory.mktemp("cuda")
    build_libcuda(made)
    (made / "ours.so").write_bytes(build_preload(unpacked_compiler()))
    (made / "idle.c").write_text("int nothing;\n")
    build_library(made / "idle.so", [made / "idle.c"])
    return made


def check(machine, folder, names, library="ours.so"):
    machine.env["LD_LIBRARY_PATH"] += f":{folder}"
    machine.env["PRELOAD"] = str(folder / library)
    return machine.check(names)


def test_each_part_is_checked(machine, folder):
    results = check(machine, folder, "gate hold job-memory room load busy")
    # The rest of these two verdicts is a matter of timing, which a loaded machine would upset.
    assert results["gate"]["figures"].keys() == {"alone_ms", "gated_ms", "opened_s"}, results
    assert results["load"]["figures"].keys() == {"alone_ratio", "shared_ratio"}, results
    assert [results[name]["verdict"] for name in ("job-memory", "hold", "room", "busy")] == [
        "pass"
    ] * 4


def test_swapping_is_checked(machine, folder):
    machine.env["ALLOWED"] = "0,1"
    results = check(machine, folder, "swap swap-ipc swap-full swap-limit swap-peer")
    assert [result["verdict"] for result in results.values()] == ["pass"] * 5, results


def test_no_second_gpu_is_used_unless_it_was_allowed(machine, folder):
    assert check(machine, folder, "swap-peer")["swap-peer"]["verdict"] == "not run"


@pytest.mark.parametrize(("readings", "verdict"), [("9 523 9", "fail"), ("9 523 600", "pass")])
def test_swapped_memory_must_not_be_charged_to_the_job(machine, folder, readings, verdict):
    machine.env["CHARGED_MIB"] = readings
    assert check(machine, folder, "swap")["swap"]["verdict"] == verdict


def test_a_library_that_does_not_get_in_fails(machine, folder):
    result = check(machine, folder, "job-memory", "idle.so")["job-memory"]
    assert result["verdict"] == "fail" and "did not pass through" in result["reason"]


@pytest.mark.parametrize(
    ("driver", "library", "verdicts", "words"),
    [
        ("595.45", "ours", {}, "shows that it works"),
        ("595.45", "ours", {"hold": "not run"}, "hold did not pass"),
        ("595.45", "newer", {}, "until it has been tried"),
        ("580.10", "ours", {}, "until it has been tried"),
        (None, "ours", {}, "until it has been tried"),
    ],
)
def test_doctor_wants_a_proof_for_this_driver_and_library(
    tmp_path, driver, library, verdicts, words
):
    for name in "ours", "newer":
        (tmp_path / name).write_text(name)
    results = [Result(name, verdicts.get(name, "pass"), "") for name in PROOF]
    versions = {"driver": "595.45", "preload": library_version(tmp_path / "ours")}
    proof_path(tmp_path, "a").write_text("{")
    proof_path(tmp_path, "b").write_bytes(msgspec.json.encode(Report(*"1234", versions, results)))
    assert words in str(proof(tmp_path, driver, tmp_path / library))
