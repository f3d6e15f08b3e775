"""What setup writes, and that it takes all of it back."""

import shutil
import subprocess
import sys
import tomllib
from dataclasses import replace
from pathlib import Path

import pytest

from slurm_colo.admin.setup import plugin
from slurm_colo.admin.setup.plan import Host, install
from slurm_colo.admin.setup.tree import Tree
from slurm_colo.model import ColoError
from slurm_colo.sandbox.tools import find_slurm

UNITS = "/etc/systemd/system"
SITE_LUA = "function slurm_job_submit()\n  return slurm.SUCCESS\nend\n"
SAVED_AS = {
    "plain": lambda text: text,
    "crlf": lambda text: text.replace(b"\n", b"\r\n"),
    "no final newline": lambda text: text.rstrip(),
    "latin-1": lambda text: b"# caf\xe9\n" + text,
    "lower case": lambda text: text.lower(),
    "continued": lambda text: text.replace(b" Gres=", b" \\ # two each\n  Gres="),
    "spaced": lambda text: text.replace(b"=", b" = "),
}


@pytest.mark.parametrize("saved_as", SAVED_AS)
def test_twice_changes_nothing_and_uninstall_restores_every_byte(site, saved_as):
    for name in ("slurm.conf", "gres.conf"):
        site.write(name, SAVED_AS[saved_as](site.path(name).read_bytes()))
    site.path("slurm.conf").chmod(0o640)
    before = site.snapshot()
    for nodes in ([], ["gpu01"], ["gpu02", "gpu03"], [], ["gpu01"]):
        assert site.install(*nodes).changes
        assert not site.install(*nodes).changes
    assert b"PartitionName=colo Nodes=gpu01 " in site.path("slurm.conf").read_bytes()
    site.uninstall()
    assert site.snapshot() == before
    assert not site.uninstall().changes


def test_observing_leaves_scheduling_alone(site):
    gres = site.read("gres.conf")
    site.install()
    assert site.ours("slurm.conf") == [
        "Prolog=/nowhere/slurm/colo-prolog",
        "Epilog=/nowhere/slurm/colo-epilog",
    ]
    assert site.read("gres.conf") == gres
    assert not list(site.root.rglob("*.lua"))
    assert site.ours("plugstack.conf")[0].endswith(" observe_only")
    assert tomllib.loads(site.read("colo.toml")) == {
        "slurm": {"partition": ""},
        "dispatcher": {"host": "10.0.0.1", "user": "slurm"},
    }


def test_an_earlier_releases_settings_stay_as_they_are_and_go_with_the_rest(site):
    before = site.snapshot()
    site.install("gpu01")
    earlier = site.read("colo.toml") + '\n[watcher]\ndevice_names = "numbers"\n'
    site.write("colo.toml", earlier)
    assert not site.install("gpu01").changes
    site.uninstall()
    assert site.snapshot() == before


def test_destdir_stages_everything_on_a_host_that_has_it_all(site, tmp_path_factory):
    etc, stage = tmp_path_factory.mktemp("etc"), tmp_path_factory.mktemp("stage")
    (etc / "slurm.conf").write_text(site.read("slurm.conf") + "Include other.conf\n")
    (etc / "other.conf").write_text("MaxJobCount=5\n")
    (etc / "colo.toml").write_text(f"[setup]\nlib_dir = '{etc}'\nunit_dir = '{etc}'\n")
    for tree in (Tree(), Tree(stage)):
        host = Host(etc / "slurm.conf", etc / "colo.toml", Path("/usr/bin"), (22, 5), tree)
        tree.apply(install(host, "colo", []).changes)
    staged = {path.name for path in stage.rglob("*") if path.is_file()}
    assert staged == {path.name for path in etc.iterdir()} - {"other.conf"}
    assert not install(replace(host), "colo", []).changes


def test_a_plugin_may_be_named_with_its_kind(site):
    site.add("JobSubmitPlugins=job_submit/lua\n")
    site.write("job_submit.lua", SITE_LUA)
    assert "Add this line" in site.install("gpu01").steps[0]
    assert not [line for line in site.ours("slurm.conf") if line.startswith("JobSubmit")]


def test_later_edits_by_the_admin_survive(site):
    site.install("gpu01")
    site.add("MaxJobCount=5\n")
    site.write(
        "colo.toml", '[dispatcher] # mine\nhost = "ib0"\n[slurm]\npartition = "colo" # why\n'
    )
    site.write("job_submit.lua", "-- my rules\n" + site.read("job_submit.lua"))
    site.install("gpu01", partition="share")
    assert 'partition = "share" # why' in site.read("colo.toml")
    assert "keep your rules" in site.uninstall().steps[0]
    assert site.read("slurm.conf").endswith("Default=YES\nMaxJobCount=5\n")
    assert 'host = "ib0"' in site.read("colo.toml")
    assert site.read("job_submit.lua").startswith("-- my rules")


@pytest.mark.parametrize("status", [0, 3])
def test_a_sites_prolog_runs_and_its_status_stands(site, tmp_path, status):
    theirs = tmp_path / "their$prolog"
    theirs.write_text(f"#!/bin/sh\necho ran\nexit {status}\n")
    theirs.chmod(0o755)
    site.add(f"Prolog={theirs} Epilog=/their/epilog\n")
    site.install()
    assert site.ours("slurm.conf") == [
        "Prolog=/nowhere/slurm/colo-prolog-chain Epilog=/nowhere/slurm/colo-epilog-chain"
    ]
    done = subprocess.run([site.path("colo-prolog-chain")], capture_output=True, text=True)
    assert (done.stdout, done.returncode) == ("ran\n", status)


@pytest.mark.parametrize(
    ("pattern", "name"),
    [("*", "colo-prolog"), ("*.sh", "colo-prolog.sh"), ("[0-9]?-*", "00-colo-prolog")],
)
def test_a_folder_of_prologs_gets_a_drop_in(site, pattern, name):
    site.add(f"Prolog=/nowhere/slurm/prolog.d/{pattern}\n")
    site.install()
    assert site.path(f"prolog.d/{name}").stat().st_mode & 0o111
    assert not [line for line in site.ours("slurm.conf") if line.startswith("Prolog=")]


@pytest.mark.parametrize(
    ("ending", "place"), [("", "at its end"), ("return slurm.SUCCESS\n", "before its final")]
)
def test_a_sites_lua_is_left_to_its_admin(site, ending, place):
    site.add("JobSubmitPlugins=require_timelimit,lua\n")
    site.write("job_submit.lua", SITE_LUA + ending)
    (step,) = site.install("gpu01").steps
    assert place in step
    assert site.read("job_submit.lua") == SITE_LUA + ending
    site.write("job_submit.lua", SITE_LUA + step.rpartition(": ")[2])
    assert not site.install("gpu01").steps


@pytest.mark.parametrize("name", ["gpus", "colo", ""])
def test_only_an_ordinary_partition_can_share_by_default(site, name):
    site.write("colo.toml", f"[slurm]\nshare_by_default = ['{name}']\n")
    with pytest.raises(ColoError, match="is not an ordinary partition"):
        site.install("gpu01")


def test_access_and_the_pools_sizes_reach_lua(site):
    site.write("colo.toml", "[access]\nslo_users = ['ada', '@ser\"ving']\n")
    site.add("DefCpuPerGPU=4\nPartitionName=big Nodes=gpu02 DefMemPerGPU=9\n")
    site.install("gpu01")
    lua = site.read("colo_submit.lua")
    assert 'slo_users = { "ada", "@ser\\034ving" },' in lua
    assert 'gpu_mib = { ["a100"] = 81920 },\n    gpus_per_node = 2,' in lua
    assert '["gpu01"] = { ["cpus"] = 32, ["gpus"] = 2, ["features"] = "a100" },' in lua
    assert '[""] = { ["cpus"] = 4 }, ["big"] = { ["mem_mib"] = 9 }' in lua


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("job_submit.lua", SITE_LUA, "not in use, and setup would switch it on"),
        ("slurm.conf", "Include nodes.conf\n", "nodes.conf but it is missing"),
        ("slurm.conf", "Include slurm.conf\n", "twice"),
        ("slurm.conf", "SelectType=select/linear\n", "cons_tres"),
        ("slurm.conf", "Prolog=/p/*/run\n", "cannot name a file"),
        ("slurm.conf", "PartitionName=colo Nodes=cpu1\n", "--partition"),
        ("gres.conf", "Name=gpu File=/dev/nvidia2\n", "other GPUs than its scan"),
        ("colo.toml", "[watcher]\nrun_dir = '/a b'\n", "plain"),
        ("colo-setup.json", "{", "damaged"),
    ],
)
def test_what_setup_cannot_do_is_refused_before_any_write(site, name, text, message):
    site.write(name, (site.read(name) if site.path(name).exists() else "") + text)
    before = site.snapshot()
    with pytest.raises(ColoError, match=message):
        site.install("gpu01")
    assert site.snapshot() == before


def test_a_failed_write_changes_nothing(site):
    site.path(".slurm.conf.new").mkdir()
    before = site.snapshot()
    with pytest.raises(ColoError, match=r"cannot write .*slurm\.conf"):
        site.install("gpu01")
    assert site.snapshot() == before


def test_a_linked_file_stays_a_link_but_none_leads_out_of_destdir(site, tmp_path_factory):
    site.path("slurm.conf").rename(site.path("shared.conf"))
    site.path("slurm.conf").symlink_to("shared.conf")
    site.install()
    assert site.path("slurm.conf").is_symlink()
    assert site.ours("shared.conf")
    site.path("gres.conf").unlink()
    site.path("gres.conf").symlink_to(tmp_path_factory.mktemp("outside") / "gres.conf")
    with pytest.raises(ColoError, match="links out"):
        site.install("gpu01")


def test_a_plugin_knows_what_it_was_built_for(built_plugin):
    slurm = find_slurm()
    assert plugin.staleness(built_plugin, slurm.version) is None
    assert "not 99.11" in plugin.staleness(built_plugin, (99, 11))
    with pytest.raises(ColoError, match="headers"):
        plugin.build_plugin(slurm.headers, (99, 11), None)


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="systemd is not installed")
def test_systemd_accepts_the_units(site, tmp_path, monkeypatch):
    python = tmp_path / "100% odd" / "python"
    python.parent.mkdir()
    python.symlink_to(sys.executable)
    monkeypatch.setattr(sys, "executable", str(python))
    site.install("gpu01")
    units = sorted(site.path(UNITS).iterdir())
    done = subprocess.run(["systemd-analyze", "verify", *units], capture_output=True, text=True)
    assert len(units) == 4
    assert "colo-" not in done.stdout + done.stderr


def test_the_preload_is_one_step_and_stays_until_it_is_turned_off(site, monkeypatch):
    monkeypatch.setattr("slurm_colo.admin.setup.plan.build_preload", lambda _: b"library")
    before = site.snapshot()
    site.install("gpu01")
    pool = site.host().record.pool
    for given, on in (True, True), (None, True), (False, False), (True, True):
        site.host().tree.apply(install(site.host(), "colo", pool, preload=given).changes)
        settings = site.host().settings()
        assert (settings.watcher.preload, site.path(settings.setup.preload_path).exists()) == (
            on,
            on,
        )
    site.uninstall()
    assert site.snapshot() == before
