"""`colo setup` under configuration management: --managed, --node-only, --check and --json."""

import json

import msgspec
import pytest
from click.testing import CliRunner

from slurm_colo.admin.setup import admin, plugin, templates
from slurm_colo.cli.setup import command
from slurm_colo.gpu.inventory import Gpu, Inventory
from slurm_colo.model import ColoError

CONFS = "slurm.conf", "gres.conf"


@pytest.fixture
def setup(site, monkeypatch, tmp_path_factory):
    """Runs it, and returns its exit status and JSON. `setup.pool` are the options that share."""
    monkeypatch.setattr(admin, "this_host", lambda _: site.host())
    monkeypatch.setattr(plugin, "staleness", lambda *_: None)
    monkeypatch.setenv("DESTDIR", str(site.root))
    scan = tmp_path_factory.mktemp("scan") / "gpus.json"
    gpus = tuple(Gpu("A100", 81920, minor) for minor in range(2))
    scan.write_bytes(msgspec.json.encode(Inventory("gpu01", gpus)))

    def run(*options):
        done = CliRunner().invoke(command, ["--json", *options], catch_exceptions=False)
        return done.exit_code, json.loads(done.stdout or "null")

    run.pool = "--pool=gpu01", f"--gpus={scan}"
    return run


def own(site, report, edit=str):
    """As a template might: the site's lines keep their places, and the new ones come last."""
    for change in report["lines"]:
        name = change["path"]
        lines = site.read(name).splitlines() if site.path(name).exists() else []
        added = {line.removeprefix("#colo-was: "): line for line in change["add"]}
        for gone in change["remove"]:
            lines[lines.index(gone)] = added.pop(gone.removeprefix("#colo-was: "), "")
        site.write(name, "".join(f"{edit(line)}\n" for line in [*lines, *added.values()] if line))


def test_a_managed_sites_files_are_never_written_and_ours_go_last(site, setup):
    plain = {name: site.read(name) for name in CONFS}
    _, report = setup("--managed", *setup.pool, "--apply")
    assert {name: site.read(name) for name in CONFS} == plain
    assert not site.path("plugstack.conf").exists()
    assert site.path("colo.lua").exists()
    status, again = setup("--check")
    assert (status, again["files"], again["lines"]) == (3, [], report["lines"])

    own(site, report)
    status, report = setup("--check")
    assert (status, report["up_to_date"], report["steps"]) == (0, True, [])

    before = site.snapshot()
    _, report = setup("--uninstall", "--apply")
    assert site.snapshot() == before
    own(site, report)
    setup("--uninstall", "--apply")
    assert not list(site.root.rglob("colo*"))
    assert {name: site.read(name) for name in CONFS} == plain


def test_lines_that_lost_their_comments_are_refused(site, setup):
    _, report = setup("--managed", "--apply")
    own(site, report, lambda line: line.removesuffix(" # colo setup"))
    with pytest.raises(ColoError, match="has lost its comment"):
        setup("--check")


def test_check_finds_a_template_that_undid_our_edits(site, setup):
    plain = site.read("slurm.conf")
    setup(*setup.pool, "--apply")
    assert setup("--check")[0] == 0
    site.write("slurm.conf", plain)
    status, report = setup("--check")
    assert (status, report["up_to_date"]) == (3, False)
    assert report["files"] == [{"path": f"{site.etc}/slurm.conf", "action": "write"}]
    assert site.read("slurm.conf") == plain


def test_a_node_gets_only_what_a_node_needs(site, setup):
    with pytest.raises(ColoError, match=r"copy .*colo-setup\.json"):
        setup("--node-only")
    plain = site.read("slurm.conf")
    setup(*setup.pool, "--apply")
    for path in site.snapshot():
        if path.name not in (*CONFS, "colo.toml", "colo-setup.json"):
            path.unlink()
    site.write("slurm.conf", plain)
    before = site.snapshot()
    setup("--node-only", "--apply")
    after = site.snapshot()
    assert before.items() <= after.items()
    names = {path.name for path in after.keys() - before.keys()}
    assert {"colo.so", "colo-prolog", "colo-watcher.service", "colo_cli.lua"} <= names
    assert not names & {"colo-dispatcher.service", "colo.lua", "plugstack.conf"}
    assert setup("--node-only", "--check")[0] == 0
    assert setup("--node-only", "--observe-only")[0] == 2


def test_a_packages_plugin_needs_no_compiler_unless_slurm_has_changed(
    built_plugin, tmp_path, monkeypatch
):
    monkeypatch.setattr(templates, "BUILT", tmp_path)
    (tmp_path / "colo.so").write_bytes(built_plugin)
    release = tuple(map(int, plugin._STAMP.search(built_plugin).groups()[:2]))
    assert plugin.build_plugin(tmp_path, release, "absent") == built_plugin
    with pytest.raises(ColoError, match=r"package's plugin was built for .* not 99\.05"):
        plugin.build_plugin(tmp_path, (99, 5), "absent")


def test_a_node_set_that_the_pool_is_not_in_stays_open(site):
    site.write("slurm.conf", site.read("slurm.conf").replace("Nodes=ALL", "Nodes=others"))
    site.add("NodeSet=others Feature=ordinary\n")
    assert not [note for note in site.install("gpu01").notes if "dynamic" in note]
    assert "\nPartitionName=main Nodes=others Default=YES\n" in site.read("slurm.conf")
