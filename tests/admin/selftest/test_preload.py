"""The preload's checks, with the selftest's own worker on the emulator's stand-in libcuda."""

import msgspec
import pytest

from slurm_colo.admin.doctor.preload import passing_report
from slurm_colo.admin.selftest.run import PRELOAD_CHECKS, Report, Result
from slurm_colo.admin.setup.preload import build_preload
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
    results = check(machine, folder, "gate job-memory room load busy")
    # The rest of these two verdicts is a matter of timing, which a loaded machine would upset.
    assert results["gate"]["figures"].keys() == {"alone_ms", "gated_ms", "opened_s"}, results
    assert results["load"]["figures"].keys() == {"alone_ratio", "shared_ratio"}, results
    assert [results[name]["verdict"] for name in ("job-memory", "room", "busy")] == ["pass"] * 3


def test_a_library_that_does_not_get_in_fails(machine, folder):
    result = check(machine, folder, "job-memory", "idle.so")["job-memory"]
    assert result["verdict"] == "fail" and "did not pass through" in result["reason"]


@pytest.mark.parametrize(
    ("driver", "verdicts", "counts"),
    [
        ("595.45", {}, True),
        ("595.45", {"pytorch": "not run"}, True),
        ("595.45", {"pytorch": "fail"}, False),
        ("595.45", {"gate": "not run"}, False),
        ("580.10", {}, False),
        (None, {}, False),
    ],
)
def test_doctor_wants_a_passing_report_for_this_driver(tmp_path, driver, verdicts, counts):
    results = [Result(each.name, verdicts.get(each.name, "pass"), "") for each in PRELOAD_CHECKS]
    report = Report("", "", "", "", {"driver": "595.45"}, results)
    (tmp_path / "colo-selftest-1.json").write_text("{")
    (tmp_path / "colo-selftest-2.json").write_bytes(msgspec.json.encode(report))
    assert bool(passing_report(tmp_path, driver)) == counts
