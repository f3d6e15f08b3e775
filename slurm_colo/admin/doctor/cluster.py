"""Checks of Slurm, as slurmctld runs now. Any host of the cluster can make them."""

import glob
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

from slurm_colo.admin.doctor.facts import Facts, UnknownError
from slurm_colo.admin.doctor.finding import Finding, broken, ok, warning
from slurm_colo.admin.setup import plugin
from slurm_colo.admin.setup.hooks import CLI_FILTER, JOB_SUBMIT, LuaHook
from slurm_colo.admin.setup.plan import plugin_path
from slurm_colo.model import ColoError
from slurm_colo.slurm.commands import run
from slurm_colo.slurm.conf import Pairs
from slurm_colo.slurm.hostlist import compress
from slurm_colo.slurm.release import OLDEST_SLURM, read_release, release_name

SETUP = "run `colo setup --apply`"
RESTART = f"{SETUP}, then restart slurmctld and every slurmd"
_ACCESS = "AllowGroups", "AllowAccounts", "AllowQos", "DenyAccounts", "DenyQos"


def version(facts: Facts) -> Iterator[Finding]:
    name = facts.config()["slurm_version"]
    if read_release(name) < OLDEST_SLURM:
        yield broken(f"Slurm {name} has no shards", "upgrade to Slurm 22.05 or later")
    elif re.match(r"23\.02\.[01]\b", name):
        message = f"Slurm {name} cancels running shared jobs when slurmctld restarts"
        yield warning(message, "upgrade to Slurm 23.02.2 or later")
    else:
        yield ok(f"Slurm {name} answers")


def scripts(facts: Facts) -> Iterator[Finding]:
    config, host = facts.config(), facts.host()
    etc_dir = host.tree.cached.get(host.slurm_conf, host.slurm_conf).parent
    for kind in ("prolog", "epilog"):
        patterns = [
            value for key, value in config.items() if re.fullmatch(rf"{kind}(\[\d+])?", key)
        ]
        found = [path for each in patterns if each for path in glob.glob(str(etc_dir / each))]  # noqa: PTH207
        ours = [Path(path) for path in found if f"colo-{kind}" in Path(path).name]
        if not ours:
            yield broken(f"Slurm does not run our {kind}, or it is not on this host", RESTART)
        elif not ours[0].stat().st_mode & 0o100:
            yield broken(f"{ours[0]} cannot be run, which drains nodes", f"chmod 755 {ours[0]}")
        else:
            yield ok(f"Slurm runs {ours[0]}")


def slurm_settings(facts: Facts) -> Iterator[Finding]:
    facts.partition()
    faults = [
        broken(f"{key} lacks {item}", RESTART)
        for key, item in (("GresTypes", "gpu"), ("GresTypes", "shard"), ("PrologFlags", "alloc"))
        if not facts.lists(key.lower(), item)
    ]
    if not facts.lists("selecttype", "select/cons_tres"):
        faults.append(broken("shards need cons_tres", "set SelectType=select/cons_tres"))
    if facts.lists("prologflags", "nohold"):
        message = "with PrologFlags=NoHold, a job may start before its MPS does"
        faults.append(warning(message, "take NoHold out of PrologFlags"))
    if facts.lists("grestypes", "mps") and facts.host().release < (23, 2):
        message = "on Slurm 22.05, mps in GresTypes takes CUDA_VISIBLE_DEVICES from shard jobs"
        faults.append(warning(message, "take mps out of GresTypes"))
    yield from faults or [ok("GresTypes, SelectType and PrologFlags allow shards")]


def pool(facts: Facts) -> Iterator[Finding]:
    name = facts.partition()
    if name not in facts.partitions():
        yield broken(f"Slurm has no partition {name}", RESTART)
        return
    members, faults = facts.members(facts.pool()), []
    nodes = {node: facts.nodes()[node] for node in members}
    if plain := compress(node for node in nodes if "shard:g0:" not in nodes[node]["Gres"]):
        faults.append(broken(f"{plain} in partition {name} has no shards", RESTART))
    if out := compress(node for node in nodes if re.search("DRAIN|DOWN|INV", nodes[node]["State"])):
        faults.append(warning(f"{out} takes no jobs", "see why with `sinfo -R`, and resume it"))
    if facts.pool()["RootOnly"] != "YES":
        for other, partition in facts.partitions().items():
            closed = any(partition[key] not in ("ALL", "", facts.pool()[key]) for key in _ACCESS)
            if closed and (both := compress(n for n in facts.members(partition) if n in nodes)):
                message = f"partition {name} lets users onto {both} past the rules of {other}"
                fix = f"once no script names {name}, run `colo setup --close-partition --apply`"
                faults.append(warning(message, fix))
    yield from faults or [ok(f"the GPUs of {compress(members)} are shared")]


def spank_plugin(facts: Facts) -> Iterator[Finding]:
    host, path = facts.host(), plugin_path(facts.settings())
    if fault := plugin.staleness(host.tree.read(path), host.release):
        yield broken(f"{path} {fault}", f"{SETUP} on this host")
    elif "--colo-mem" not in run(str(host.commands / "sbatch"), "--help"):
        yield broken(f"sbatch does not load {path}", f"{SETUP}; `sbatch -vv --help` tells why")
    else:
        yield ok(f"built for Slurm {release_name(host.release)}, and sbatch loads it")


def _unhooked(facts: Facts, hook: LuaHook) -> str | None:
    """The fix, if the site's file on this host lacks our line."""
    host = facts.host()
    text = host.tree.text(host.slurm_conf.with_name(hook.entry))
    if text is None or hook.is_in(text):
        return None
    return hook.instruction(host.slurm_conf.parent, text)


def job_submit(facts: Facts) -> Iterator[Finding]:
    """Asks slurmctld about a job that our hook would refuse. Nothing is submitted."""
    facts.partition()
    probe = ["--test-only", "--colo", "--exclusive", "--wrap=true"]
    try:
        run(str(facts.host().commands / "sbatch"), "--time=1", *probe)
        refusal = None
    except ColoError as error:
        refusal = str(error)
    if refusal and "unrecognized option" in refusal:
        raise UnknownError("needs the plugin")
    fix = _unhooked(facts, JOB_SUBMIT)
    if refusal and "colo: " in refusal:
        yield ok("slurmctld runs our job_submit hook")
    elif refusal and not fix and facts.lists("jobsubmitplugins", "lua"):
        message = f"the site's own rules refused a trial job, so the hook is unproven: {refusal}"
        yield warning(message, "run `colo doctor` as a user whose plain jobs are accepted")
    else:
        message = "slurmctld does not run our job_submit hook, so --colo jobs do not share"
        yield broken(message, fix or RESTART)


def cli_filter(facts: Facts) -> Iterator[Finding]:
    facts.partition()
    host, fix = facts.host(), _unhooked(facts, CLI_FILTER)
    files = (CLI_FILTER.entry, CLI_FILTER.wrapper, *CLI_FILTER.modules)
    present = all(host.tree.read(host.slurm_conf.with_name(name)) for name in files)
    if fix or not present or not facts.lists("clifilterplugins", "lua"):
        yield warning("`srun --gres=gpu:1` will fail inside a --colo job", fix or RESTART)
    else:
        yield ok("srun's GPU requests work inside --colo jobs")


def default_memory(facts: Facts) -> Iterator[Finding]:
    shared = set(facts.members(facts.pool()))
    theirs = [e for e in facts.partitions().values() if e["RootOnly"] != "YES"]
    found = [_default_memory(e, facts.config()) for e in theirs if shared & {*facts.members(e)}]
    yield from dict.fromkeys(found)


def _default_memory(partition: Pairs, config: Mapping[str, str]) -> Finding:
    counted = (
        "memory" in (partition["SelectTypeParameters"] + config["selecttypeparameters"]).lower()
    )
    keys = ("DefMemPerCPU", "DefMemPerNode")
    defaults = [(k, v) for k in keys for v in (partition[k], config.get(k.lower(), ""))]
    if not counted:
        message = "Slurm does not count host memory, so jobs on one node can exhaust it"
        return warning(message, "set SelectTypeParameters=CR_Core_Memory and DefMemPerCPU")
    if given := [f"{key}={value}" for key, value in defaults if value.strip("0").isdecimal()]:
        return ok(f"a job without --mem gets {given[0]}")
    if "DefMemPerGPU" in partition["JobDefaults"] or config.get("defmempergpu"):
        return ok("a job without --mem gets DefMemPerGPU")
    message = "a job without --mem takes all of its node's memory, so none can join it"
    return warning(message, f"set DefMemPerCPU in slurm.conf, or on {partition['PartitionName']}")
