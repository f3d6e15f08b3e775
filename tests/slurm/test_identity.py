"""Which earlier and running jobs size a job, with the real store behind the real lookups."""

import asyncio
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace
from scheduler.queueing import job, settings

from slurm_colo.daemon.problems import Problems
from slurm_colo.dispatcher.demands import Demands
from slurm_colo.dispatcher.history import History
from slurm_colo.model import Options, Run
from slurm_colo.scheduler.snapshot import NodeState, Snapshot
from slurm_colo.slurm.identity import Identity, identify
from slurm_colo.slurm.request import Request

SURE, UNSURE, UNKNOWN = "sure", "unsure", "unknown"
MANY = " ".join(f"--option{number} value" for number in range(12))


def submitted(text, path="", arguments="", name="x", folder="/w"):
    return identify(job(1, command=path, work_dir=folder, name=name), text, arguments, None)


def wrap(text):
    return submitted(f"#!/bin/sh\n# This script was created by sbatch --wrap.\n\n{text}\n")


def script(arguments, text='python train.py "$@"'):
    return submitted(text, "/w/train.sh", arguments)


def submitit(token, name="fit", folder="/w/logs"):
    text = (
        "export SUBMITIT_EXECUTOR=slurm\n"
        f"srun --output {folder}/%j.out /env/python -u -m submitit.core._submit {folder}"
    )
    return submitted(text, f"{folder}/.submission_file_{token * 32}.sh", name=name)


def snakemake(target, token):
    return wrap(
        f"/env/python3 -m snakemake --snakefile '/w/Snakefile' --target-jobs '{target}' "
        f"--allowed-rules {target.partition(':')[0]} --attempt 1 "
        f"--wait-for-files '/w/.snakemake/tmp.{token}' --mode 'remote'"
    )


def in_folder(folder, path="./train.sh"):
    return submitted("python a.py", path, folder=f"/home/a/{folder}")


def nextflow(name, token):
    folder = f"/w/nextflow/{token * 2}/{token * 30}"
    return submitted("nxf_main", ".command.run", name=f"nf-{name}", folder=folder)


@pytest.fixture
def sized(tmp_path):
    """The demand of a job with this identity. Other runs are pairs of a key and a peak."""
    history = History(settings(history={"path": str(tmp_path / "h.db")}).history, Problems())

    def runs(pairs):
        return {
            str(100 + n): Run(str(n), replace(key, gpu_model="A"), n, 600, 15, [20] * 40, peak_mib)
            for n, (key, peak_mib) in enumerate(pairs)
        }

    def demand(identity, finished=(), running=()):
        assert asyncio.run(history.add(list(runs(finished).values())))
        demands = Demands(SimpleNamespace(identity=lambda *_: identity), history, 300)
        demands.refresh(Snapshot(0, 0, [], [], {"n1": NodeState([], runs(running))}))
        return demands.of(job(1), Request(Options()), "A")

    yield demand
    history.close()


def verdict(demand):
    return UNKNOWN if demand.memory_mib is None else SURE if demand.sure else UNSURE


PAIRS = [
    (wrap("python a.py lr=0.1"), wrap("python a.py lr=0.1"), SURE),
    (wrap("python a.py lr=0.1"), wrap("python a.py lr=0.2 +opt.name=sgd"), UNSURE),
    (wrap("LR=1 python a.py 1e-3 -s 1 >a.log"), wrap("LR=2 python a.py 0.5 -s 2 >b.log"), UNSURE),
    (wrap("python a.py fold_1"), wrap("python a.py fold_2"), UNSURE),
    (wrap("python step_1.py"), wrap("python step_2.py"), UNKNOWN),
    (wrap("python -m x.step_1"), wrap("python -m x.step_2"), UNKNOWN),
    (wrap("python a.py model=gpt2"), wrap("python a.py model=llama"), UNKNOWN),
    (wrap("python a.py model.dropout=0"), wrap("python a.py model.dropout=0.1"), UNSURE),
    (wrap("python a.py --model tiny"), wrap("python a.py --model llama-70b"), UNKNOWN),
    (script("--model tiny"), script("--model llama-70b"), UNKNOWN),
    (script("--arch resnet18"), script("--arch=resnet152"), UNKNOWN),
    (script("llama-7b"), script("llama-70b"), UNKNOWN),
    (script("--model a --lr 1"), script("--lr 2 --model=a"), UNSURE),
    (script("--save-model a --model_dir a"), script("--save-model b --model_dir b"), UNSURE),
    (script(f"{MANY} --model a"), script(f"{MANY} --model b"), UNKNOWN),
    (script(f"{MANY} --model a --lr 1"), script(f"{MANY} --model a --lr 2"), UNSURE),
    (script("", "python a.py --model tiny"), script("", "python a.py --model llama"), UNKNOWN),
    (script("1", "python a.py --model a $1"), script("2", "python a.py --model a $1"), UNSURE),
    (
        submitted("python a.py --lr 1", "/tmp/tmp.Ab3dEf6hIj"),
        submitted("python a.py --lr 2", "/tmp/tmp.Zy3dEf6hKl"),
        UNSURE,
    ),
    (in_folder("digits"), in_folder("speech"), UNKNOWN),
    (in_folder("digits"), in_folder("speech", "../digits/train.sh"), SURE),
    (in_folder("llama2"), in_folder("llama3"), UNKNOWN),
    (script(""), submitted('python train.py "$@"', "train.sh"), SURE),
    (submitted("a", "/home/1001/a.sh"), submitted("a", "/home/1002/a.sh"), UNKNOWN),
    (in_folder("p", "Refine/job001/run"), in_folder("p", "Refine/job012/run"), UNSURE),
    (in_folder("p", "Refine/job001/run"), in_folder("p", "Refine/job001/run"), SURE),
    (in_folder("p", "Refine/job001/run"), in_folder("p", "Class2D/job002/run"), UNKNOWN),
    (in_folder("CS-p/J7"), in_folder("CS-p/J12"), UNSURE),
    (in_folder("myjobs/default/1"), in_folder("myjobs/default/2"), UNSURE),
    (in_folder("out/2026-01-02/10-00-00"), in_folder("out/2026-01-03/09-30-00"), UNSURE),
    (
        in_folder("jupyter/output/0b9e2a4c-77aa-4c1d-9f3e-5d6a7b8c9d0e", ""),
        in_folder("jupyter/output/f1e2d3c4-0000-4a4a-8b8b-123456789abc", ""),
        UNSURE,
    ),
    (nextflow("ALIGN_(a)", "a"), nextflow("ALIGN_(b)", "b"), UNSURE),
    (nextflow("ALIGN_(a)", "a"), nextflow("FOLD_(a)", "b"), UNKNOWN),
    (submitit("a"), submitit("b"), UNSURE),
    (submitit("a", "lr0.1"), submitit("b", "lr1e-05"), UNSURE),
    (submitit("a", "llama-7b"), submitit("b", "llama-70b"), UNKNOWN),
    (submitit("a", "fit"), submitit("b", "evaluate"), UNKNOWN),
    (submitit("a", "app", "/w/multirun/09-00"), submitit("b", "app", "/w/multirun/09-30"), UNSURE),
    (snakemake("fit:s=a", "x"), snakemake("fit:s=a", "y"), SURE),
    (snakemake("fit:s=a", "x"), snakemake("fit:s=b", "y"), UNSURE),
    (snakemake("fit:s=a", "x"), snakemake("plot:s=a", "x"), UNKNOWN),
    (snakemake("fit:model=a,s=1", "x"), snakemake("fit:model=b,s=1", "x"), UNKNOWN),
]


@pytest.mark.parametrize(("earlier", "later", "expected"), PAIRS)
def test_what_an_earlier_run_says_of_a_later_one(sized, earlier, later, expected):
    others = [(earlier.key, 4000)]
    assert verdict(sized(later, running=others)) == (UNKNOWN if expected == UNKNOWN else UNSURE)
    assert verdict(sized(later, finished=others)) == expected


def test_each_model_of_a_sweep_is_sized_from_its_own_runs(sized):
    finished = [(script("--model a 1").key, 30_000), (script("--model b 1").key, 2000)]
    assert sized(script("--model a 2"), finished).memory_mib == 39_000


def test_a_running_sibling_that_has_outgrown_earlier_sweeps_sizes_the_loop(sized):
    old, sibling = (script("1").key, 2000), (script("2").key, 10_000)
    assert sized(script("3"), [old], [sibling]).memory_mib == 13_000


def test_so_does_one_that_has_outgrown_runs_with_the_same_arguments(sized):
    key = script("1").key
    assert sized(script("1"), [(key, 2000)], [(key, 2100)]).sure
    assert sized(script("1"), [], [(key, 10_000)]).memory_mib == 13_000


@given(st.lists(st.sampled_from(["--model", "a=b", "70b", "~", "#", ";", "x" * 50]) | st.text()))
def test_a_key_alone_tells_its_model(words):
    text = " ".join(words)
    for identity in wrap(text), script(text), script("", text), snakemake(text, "x"):
        assert Identity.of(identity.key) == identity
