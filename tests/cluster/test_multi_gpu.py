"""Jobs of several GPUs on one node."""

import re

SMALL = "--colo --colo-mem=8G --colo-util=30 -w n1"
SHOW = "sh -c 'echo {} $SLURM_PROCID $COLO_GPU_UUIDS{}'"


def seen(job, label):
    return [uuids.split(",") for _, uuids in sorted(re.findall(rf"{label} (\d+) (\S+)", job.log()))]


def shards(job):
    return dict(re.findall(r"shard:g(\d):(\d+)", job.wait_running().field("JOB_GRES")))


def test_each_gpu_must_fit_and_linked_ones_come_first(cluster):
    busy = cluster.submit(f"{SMALL} --colo-util=100", "sleep 300")
    assert busy.gpu() == ("n1", "0")
    pair = cluster.submit(f"{SMALL} --gres=gpu:2 --cpus-per-gpu=2 --mem-per-gpu=3G", "sleep 300")
    assert shards(pair) == {"2": "10", "3": "10"}  # 1 is free too, but its partner is busy
    assert (pair.field("NumCPUs"), pair.field("MinMemoryNode")) == ("4", "6G")
    second = cluster.submit(f"{SMALL} --gpus=2", "colo emulate train --util 30 --seconds 300")
    assert shards(second) == shards(pair)
    assert f"shares n1 GPUs 2, 3 with job {pair.id}" in second.stderr
    second.wait_log("GPU 2 .* attached to MPS .* limit 8 GiB")
    four = cluster.submit(f"{SMALL} --gres=gpu:4", "sleep 300")
    assert "waits" in four.stderr
    busy.cancel()
    assert len(shards(four)) == 4


def test_tasks_keep_their_gpu_binding(cluster):
    job = cluster.submit(
        f"{SMALL} -n 2 --gpus-per-task=2",
        f"{SHOW.format('batch', '')}; srun {SHOW.format('task', '')}",
    )
    assert job.wait_ended() == "COMPLETED", job.log()
    (everything,) = seen(job, "batch")
    assert len(set(everything)) == 4
    assert seen(job, "task") == [everything[:2], everything[2:]]


def test_steps_divide_the_gpus_as_they_ask(cluster):
    # Each of the two waits for the other, so they cannot have had the same GPU in turn.
    meet = "; touch $SLURM_STEP_ID.here; until [ $(ls *.here | wc -l) = 2 ]; do sleep 0.1; done"
    one = f"srun --exact -n1 $1 {SHOW.format('one', meet)}"
    script = cluster.script(
        f"one() {{ {one}; }}\none --gres=gpu:1 &\none --gpus-per-task=1\nwait\n"
        f"srun --gres=gpu:2 {SHOW.format('all', '')}\n"
        f"srun -n2 --gpus-per-task=1 {SHOW.format('each', '')}"
    )
    job = cluster.submit(f"{SMALL} -n 2 --gres=gpu:2 {script}")
    assert job.wait_ended() == "COMPLETED", job.log()
    both, again = seen(job, "all")
    assert len(both) == 2
    assert both == again
    assert seen(job, "each") == [both[:1], both[1:]]
    assert sorted(seen(job, "one")) == sorted([both[:1], both[1:]])
