"""Constraints and host lists, which job_submit's Lua must read just as the dispatcher does."""

import shutil
import subprocess

import pytest

from slurm_colo.admin.setup.templates import SHARE
from slurm_colo.slurm.constraint import hosts, meets

CONSTRAINTS = {  # and whether a node with a100 and ib meets each
    "": True,
    "a100&ib": True,
    "a100,amd": False,
    "h100|a100": True,
    "a100|h100&amd": False,
    "(h100|v100)&ib": False,
    "[h100|(a100&ib)*1]": True,
    "a100*2&ib": True,
    "a10": False,
}
HOSTS = [
    ("n1,n2", "n2", True),
    ("n1", "n10", False),
    ("n[8-11]", "n10", True),
    ("n[08-11]", "n09", True),
    ("n[08-11]", "n9", False),
    ("n[1-9]", "n01", False),
    ("n[1,3-4],m", "n2", False),
    ("n[1,3-4],m", "m", True),
    ("r[1-2]n[09-10]", "r2n10", True),
    ("n[1-2]0", "n20", True),
    ("n[1-2]-ib", "n1", False),
]


def lua(expression):
    if not shutil.which("lua5.1"):
        pytest.skip("lua5.1 is not installed")
    script = f"slurm = {{}}; fit = dofile('{SHARE}/etc/colo_fit.lua'); print({expression})"
    return subprocess.check_output(["lua5.1", "-e", script], text=True) == "true\n"


@pytest.mark.parametrize(("constraint", "met"), CONSTRAINTS.items())
def test_constraints(constraint, met):
    assert meets(constraint, {"a100", "ib"}) is met


@pytest.mark.parametrize(("constraint", "met"), CONSTRAINTS.items())
def test_constraints_in_lua(constraint, met):
    nodes = "{n1 = {features = 'a100,ib'}}"
    assert lua(f"not fit.why_no_node({nodes}, {{features = '{constraint}'}})") is met


@pytest.mark.parametrize(("hostlist", "name", "listed"), HOSTS)
def test_host_lists(hostlist, name, listed):
    assert (name in hosts(hostlist)) is listed


@pytest.mark.parametrize(("hostlist", "name", "listed"), HOSTS)
def test_host_lists_in_lua(hostlist, name, listed):
    assert lua(f"fit.has_host('{hostlist}', '{name}')") is listed
