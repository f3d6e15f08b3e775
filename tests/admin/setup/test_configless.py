"""A site whose nodes get Slurm's files from slurmctld. `make test-site` boots one."""

import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from slurm_colo.admin.doctor import CHECKS
from slurm_colo.admin.doctor.facts import Facts
from slurm_colo.admin.setup import admin, plugin
from slurm_colo.admin.setup.plan import install, uninstall
from slurm_colo.gpu.inventory import Gpu, Inventory
from slurm_colo.model import ColoError

POOL = [Inventory("gpu01", (Gpu("A100", 81920, 0), Gpu("A100", 81920, 1)))]


@pytest.fixture
def site(site, monkeypatch):
    monkeypatch.setattr(plugin, "staleness", lambda *_: None)
    site.add("SlurmctldParameters=enable_configless\nProlog=prolog.sh\n")
    return site


def set_up(site, release):
    host = replace(site.host(), release=release)
    host.tree.apply(install(host, "colo", POOL).changes)


@pytest.fixture
def node(site, tmp_path_factory, monkeypatch):
    """Makes the host of a node that has Slurm's files in its cache, and nothing of ours."""
    set_up(site, (24, 11))
    root, cache = tmp_path_factory.mktemp("node"), tmp_path_factory.mktemp("spool") / "conf-cache"
    cache.mkdir()
    for pattern in ("*.conf", "cli_filter.lua", "colo-*log"):
        for path in site.path("").glob(pattern):
            shutil.copy(path, cache)
    monkeypatch.setenv("SLURM_CONF", str(cache / "slurm.conf"))
    monkeypatch.setenv("COLO_CONFIG", str(site.etc / "colo.toml"))
    monkeypatch.setattr(shutil, "which", lambda _: "/opt/slurm/bin/scontrol")
    monkeypatch.setattr(admin, "run", lambda *_: "slurm 24.11.5")
    monkeypatch.setattr(admin, "read_config", lambda: {"slurm_conf": f"{site.etc}/slurm.conf"})
    return lambda: admin.this_host(root)


def test_the_sites_prolog_is_still_handed_out_and_so_is_ours(site):
    set_up(site, (24, 5))
    assert "\nProlog=prolog.sh\n" in site.read("slurm.conf")
    assert {"Prolog=colo-prolog", "Epilog=colo-epilog"} <= set(site.ours("slurm.conf"))
    assert site.path("colo-prolog").stat().st_mode & 0o111


def test_a_slurm_with_one_prolog_is_refused_rather_than_drained(site):
    with pytest.raises(ColoError, match=r"stop handing out prolog\.sh"):
        set_up(site, (23, 11))


def test_a_node_gets_only_our_files_and_doctor_finds_slurms(site, node):
    with pytest.raises(ColoError, match=r"copy .*colo\.toml and .*colo-setup\.json"):
        admin.require_controllers_choice(node(), chooses=False)
    tree = node().tree
    etc = tree.destdir / site.etc.relative_to("/")
    etc.mkdir(parents=True)
    for name in ("colo.toml", "colo-setup.json"):
        shutil.copy(site.path(name), etc)
    changes = install(node(), "colo", POOL).changes
    assert {change.path for change in changes} == set(map(Path, node().record.files))
    tree.apply(changes)
    assert "SLURM_CONF" not in next(tree.destdir.rglob("colo-watcher.service")).read_text()

    facts = Facts("gpu01")
    config = {"prolog[0]": "prolog.sh", "prolog[1]": "colo-prolog", "epilog[0]": "colo-epilog"}
    facts.known = {
        "colo.toml": node().settings(),
        "Slurm's commands": node(),
        "slurmctld": config | {"clifilterplugins": "cli_filter/lua"},
    }
    for check in ("files", "prolog-epilog", "cli-filter"):
        assert {finding.level for finding in CHECKS[check](facts)} == {"ok"}

    tree.apply(uninstall(node(), scripts_in_use=False).changes)
    assert not [path for path in tree.destdir.rglob("*") if path.is_file()]
    assert all(path.exists() for path in tree.cached.values())
