"""Two racks of two pool nodes, with a GPU each: switches on Slurm 22.05, and else blocks."""

import os

import pytest

from slurm_colo.sandbox.lifecycle import temporary_sandbox
from slurm_colo.sandbox.site import Site

LARGE = "--colo --colo-mem=60G --colo-util=10 --colo-mps=no --gres=gpu:1"
RACKS = "{0}Name=a Nodes=n[1-2]\n{0}Name=b Nodes=n[3-4]\n"
YAML = """\
- {topology: plain, cluster_default: true, flat: true}
- topology: racks
  block: {block_sizes: [2], blocks: [{block: a, nodes: "n[1-2]"}, {block: b, nodes: "n[3-4]"}]}
"""


class Racks(Site):
    def amend(self, ports):
        etc = self.root / "etc"
        conf = (etc / "slurm.conf").read_text()
        if self.slurm.version >= (25, 5):
            (etc / "topology.yaml").write_text(YAML)
            conf = conf.replace("PartitionName=gpu", "PartitionName=gpu Topology=racks")
        elif self.slurm.version >= (23, 11):
            (etc / "topology.conf").write_text(RACKS.format("Block") + "BlockSizes=2\n")
            conf += "TopologyPlugin=topology/block\n"
        else:
            (etc / "topology.conf").write_text(RACKS.format("Switch"))
            conf += "TopologyPlugin=topology/tree\n"
        (etc / "slurm.conf").write_text(conf)


@pytest.fixture(scope="module")
def sandbox():
    with temporary_sandbox(4, 1, slurm=os.environ.get("COLO_TEST_SLURM"), site=Racks) as sandbox:
        yield sandbox


def test_a_job_waits_for_two_nodes_of_one_rack_and_shares_them(cluster):
    cluster.submit(f"{LARGE} -w n1", "exec sleep 300").wait_running()
    last = cluster.submit(f"{LARGE} -w n4", "exec sleep 300").wait_running()
    small = cluster.submit(f"{LARGE.replace('60G', '5G')} -w n4", "exec sleep 300").wait_running()
    job = cluster.submit(f"{LARGE} -N2", "exec sleep 300")
    job.wait_reason("no 2 nodes below one switch or in one block")
    last.cancel()
    assert job.wait_running().field("NodeList") == "n[3-4]"
    assert small.field("JobState") == "RUNNING"
    notice = cluster.run("sbatch", *LARGE.split(), "-N2", "--switches=1", "--wrap=:").stderr
    assert "jobs with --switches, --contiguous or --segment do not share" in notice
