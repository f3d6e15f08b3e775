"""Twins: the same job with and without --colo must see the same, but for the user guide's table."""

import os
import re
import shlex
from concurrent.futures import ThreadPoolExecutor

import pytest

COLO = "--colo --colo-mem=2G --colo-util=1"
COMPARED = re.compile(r"GPU|TRES|GRES|MEM_|CPUS|TASKS|COLO_[A-Z]|CUDA|EXPORT")
# Each line is what one process saw: its label, its rank, then its variables. srun splits long ones.
SEE = f"""#!/bin/sh
echo "saw $1 ${{SLURM_PROCID:-0}}" $(env | grep -E '^(SLURM_|SRUN|CUDA_VISIBLE|COLO_FILTER)' |
    grep -E '^[^=]*({COMPARED.pattern})' | sort)
"""
GPU_LISTS = ("CUDA_VISIBLE_DEVICES", "SLURM_JOB_GPUS", "SLURM_STEP_GPUS")

JOBS = [
    "--gres=gpu",
    "--gres=gpu:a100:2 -n 2",
    "--gpus=2 --cpus-per-gpu=2",
    "--gpus=2 --cpus-per-gpu=3 -n 2",
    "-G a100:2 --mem-per-gpu=3G -n 2",
    "--gpus-per-node=2 --ntasks-per-node=2 -N 1 -c 2",
    "--gpus-per-task=2 -n 2",
    "--gpus-per-task=1 --gpus=2",
    "--gpus-per-socket=1 --sockets-per-node=1",
    "--gpus=2 --ntasks-per-gpu=2",
    "--gres=gpu:2 -n 2 --gpu-bind=single:1",
    "--gpus-per-task=1 -n 2 --export=NONE",
]
STEPS = [
    "-n1 --gres=gpu:1",
    "-n1 --gres=gpu:a100:2",
    "-n1 --gpus=3",
    "-n2 --gpus-per-node=2",
    "-n2 --gpus-per-task=2",
    "-n2 --gpus-per-task=1 --export=NONE",
    "-n4 --gpu-bind=single:2",
    "-n3 --gpu-bind=map_gpu:3,1*2",
    "-n2 --gpu-bind=mask_gpu:0x3,0xC",
    "-n1 --gres=none",
    "-n1 --gpus=5",
]
if os.environ.get("COLO_TEST_SLURM", "22.05") != "22.05":  # which shows no GPU under "none"
    JOBS += ["--gpus-per-task=1 -n 2 --gpu-bind=none", "--tres-per-task=cpu=2,gres/gpu=1 -n 2"]
    STEPS += ["-n2 --gpu-bind=none", "-n2 --tres-per-task=gres/gpu=2", "-n2 -c2 --gpus-per-task=1"]


@pytest.fixture
def see(cluster):
    path = cluster.work / "see"
    path.write_text(SEE)
    path.chmod(0o755)
    return path


def sights(text):
    """By label and rank, the variables. A list of GPUs is given by place among its label's."""
    found, places = {}, {}
    for label, rank, words in sorted(re.findall(r"(?m)^saw (\S+) (\d+) (.*)", text)):
        pairs = (word.partition("=")[::2] for word in words.split())
        seen = {name: value for name, value in pairs if COMPARED.search(name)}
        for name in seen.keys() & GPU_LISTS:
            known = places.setdefault((label, name), {})
            seen[name] = [known.setdefault(gpu, len(known)) for gpu in seen[name].split(",")]
        found[label, rank] = seen
    return found


def outcome(job):
    state, log = job.wait_ended(), job.log()
    size = re.search(r"\s(?:Alloc)?TRES=\S*(mem=\w+)", job.show())
    results = re.findall(r"(?m)^result .*", log)
    return state, job.field("NumCPUs"), size[1], results, sights(log)


def differences(plain, shared):
    """As text, so that a failure names each variable."""
    if plain[:-1] != shared[:-1] or plain[-1].keys() != shared[-1].keys():
        lone = plain[-1].keys() ^ shared[-1].keys()
        return [f"{plain[:-1]} became {shared[:-1]}; only one of them ran {lone}"]
    return [
        f"{key}: {name}={seen.get(name)} became {shared[-1][key].get(name)}"
        for key, seen in plain[-1].items()
        for name in sorted(seen.keys() | shared[-1][key].keys())
        if seen.get(name) != shared[-1][key].get(name)
    ]


def compare(cluster, forms, script):
    twins = {
        form: [cluster.submit(f"{colo} {form} {script}") for colo in ("", COLO)] for form in forms
    }
    faults = []
    for form, (plain, shared) in twins.items():
        assert shared.shares, (form, shared.stderr)
        expected = outcome(plain)
        assert expected[-1], (form, plain.log())
        faults += [f"{form}: {fault}" for fault in differences(expected, outcome(shared))]
    assert not faults, "\n".join(faults)


def test_every_way_for_a_job_to_ask(cluster, see):
    compare(cluster, JOBS, cluster.script(f"{see} batch; srun {see} step; echo result $?"))


def test_every_way_for_a_step_to_ask(cluster, see):
    steps = [
        f"srun {form} {see} {shlex.quote(form.replace(' ', ''))} && echo result {index}"
        for index, form in enumerate(STEPS)
    ]
    bare = "env $(env | grep -oE '^SLURM_\\w+' | grep -vxE 'SLURM_(JOB_ID|CONF)' | sed 's/^/-u /')"
    steps.append(f"{bare} srun -n1 --gpus=1 {see} bare; echo result $?")
    compare(cluster, ["--gres=gpu:a100:4 -n 4"], cluster.script("\n".join(steps)))


def test_interactive_jobs(cluster, see):
    commands = [
        f"srun @ --gres=gpu:a100:1 -c 2 {see} task",
        f"srun @ --gpus=1 -n 2 {see} task",
        f"srun @ --gpus-per-task=1 -n 1 {see} task",
        f"srun @ --gpus=1 --mem-per-gpu=2G {see} task",
        f"salloc @ --gpus=1 --cpus-per-gpu=2 --mem-per-gpu=2G srun {see} task",
        f"salloc @ --gpus-per-node=1 srun --gres=gpu:1 {see} task",
        f"srun @ --gres=gpu:2 {see} task",
        f"srun @ --gpus-per-task=1 -n 2 {see} task",
        f"salloc @ --gres=gpu:2 srun {see} task",
    ]
    compare_interactive(cluster, commands)


def compare_interactive(cluster, commands):
    def twins(command):
        return [(sights(cluster.out(*command.replace("@", c).split())),) for c in ("", COLO)]

    with ThreadPoolExecutor(3) as threads:
        results = dict(zip(commands, threads.map(twins, commands), strict=True))
    faults = [f"{each}: {fault}" for each in commands for fault in differences(*results[each])]
    assert all(plain[0] for plain, _ in results.values())
    assert not faults, "\n".join(faults)


def test_steps_run_side_by_side_on_other_gpus_or_wait_for_theirs(cluster):
    meet = "touch $SLURM_STEP_ID.here; until [ $(ls *.here | wc -l) = 2 ]; do sleep 0.1; done"
    pair = f"srun --exact -n1 --gpus=2 sh -c 'echo sees $COLO_GPU_UUIDS; {meet}'"
    alone = "srun --exact -n1 --gres=gpu:1 sh -c 'echo begin; sleep 1; echo end'"
    four = cluster.submit(f"{COLO} --gres=gpu:4 -n 2 --mem-per-gpu=1G", f"{pair} & {pair}; wait")
    one = cluster.submit(f"{COLO} --gres=gpu:1 -n 2", f"{alone} & {alone}; wait")
    assert (four.wait_ended(), one.wait_ended()) == ("COMPLETED", "COMPLETED")
    assert len(set(re.findall(r"GPU-[\w-]+", four.log()))) == 4
    assert re.findall(r"(?m)^(begin|end)$", one.log()) == ["begin", "end"] * 2


def test_a_job_that_was_handed_to_slurm_on_whole_gpus(cluster, see):
    script = cluster.script(f"{see} batch; srun {see} all; srun -n1 --gpus=1 {see} one")
    with cluster.without("dispatcher"):
        twins = [
            [cluster.submit(f"{colo} {form} {script}") for colo in ("", COLO)]
            for form in ("--gpus-per-node=1", "--gpus-per-task=1 -n 2")
        ]
        cluster.out("colo", "restore")
        assert not [fault for pair in twins for fault in differences(*map(outcome, pair))]


def test_the_sites_defaults_per_gpu(cluster, see, reconfigure):
    def with_defaults(conf):
        return re.sub(r"(?m)^DefMemPerCPU=.*", "DefMemPerGPU=9000\nDefCpuPerGPU=3", conf)

    conf = cluster.folder / "etc/slurm.conf"
    originals = {file: file.read_bytes() for file in conf.parent.glob("colo*")}
    try:
        conf.write_text(with_defaults(conf.read_text()))
        cluster.out("colo", "setup", "--apply")
        reconfigure(edit=with_defaults)
        forms = ["--gres=gpu:1", "--gpus=2 -n 2", "--gpus=1 --mem=1G -c 2"]
        step = f"srun env -u SLURM_MEM_PER_NODE {see} step"  # a difference that the guide lists
        compare(cluster, forms, cluster.script(f"{see} batch; {step}; echo result $?"))
    finally:
        for file, content in originals.items():
            file.write_bytes(content)
