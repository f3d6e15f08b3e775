"""A watcher uses the preload only while it has a passing report for its driver and library."""

import asyncio
import sys
from types import SimpleNamespace

import pytest

from slurm_colo.watcher.preload.proof import Proof

PROVER = """
import msgspec, pathlib, sys, time
from slurm_colo.gpu.report import *
gpu, library, path = sys.argv[1], *map(pathlib.Path, sys.argv[2:])
with path.with_name("tries").open("a") as tries:
    print(gpu, file=tries)
driver, verdict = path.with_name("node").read_text().split()
if verdict == "hang":
    time.sleep(600)
if verdict == "crash":
    sys.exit("no idle GPU")
versions = {"driver": driver, "preload": library_version(library)}
results = [Result(name, verdict, "so it went") for name in PROOF]
path.write_bytes(msgspec.json.encode(Report(*"1234", versions, results)))
"""


@pytest.fixture
def node(tmp_path):
    state, library, tries = tmp_path / "node", tmp_path / "colo-preload.so", tmp_path / "tries"
    state.write_text("595 pass"), library.write_text("one"), tries.touch()

    def new_proof():
        prover = sys.executable, "-c", PROVER
        return Proof(library, tmp_path / "report", lambda: state.read_text().split()[0], prover)

    return SimpleNamespace(state=state, library=library, tries=tries, new_proof=new_proof)


def attempt(proof, *idle):
    asyncio.run(proof.attempt(lambda: idle))
    return proof.objection()


def test_it_is_proved_once_and_again_after_the_driver_or_the_library_changes(node):
    proof = node.new_proof()
    assert "once a GPU is idle" in attempt(proof)
    assert attempt(proof, "a", "b") is attempt(node.new_proof(), "a") is None
    for file, text in (node.state, "615 pass"), (node.library, "another"):
        file.write_text(text)
        assert proof.objection() and attempt(proof, "a") is None
    assert node.tries.read_text().split() == ["b", "a", "a"]
    node.library.unlink()
    assert "is missing" in attempt(proof, "a")


@pytest.mark.parametrize(("verdict", "words"), [("fail", "so it went"), ("crash", "no idle GPU")])
def test_a_failure_is_told_and_not_tried_again_at_once(node, verdict, words):
    node.state.write_text(f"595 {verdict}")
    proof = node.new_proof()
    assert words in attempt(proof, "a") and words in attempt(proof, "a")
    assert node.tries.read_text() == "a\n"


def test_the_checks_leave_a_gpu_that_a_job_gets(node):
    async def run():
        idle = ["a", "b"]
        task = asyncio.create_task(proof.attempt(lambda: idle))
        while not node.tries.read_text():
            await asyncio.sleep(0.02)
        idle.remove("b")
        proof.give_way(idle)
        await task

    node.state.write_text("595 hang")
    proof = node.new_proof()
    asyncio.run(run())
    node.state.write_text("595 pass")
    assert proof.objection() and attempt(proof, "a") is None
