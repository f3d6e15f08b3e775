"""Where Slurm calls us. A site's own prolog, epilog and Lua files are never written to."""

import re
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path

from slurm_colo.admin.setup import templates
from slurm_colo.admin.setup.conffile import Conf
from slurm_colo.admin.setup.tree import Tree
from slurm_colo.model import ColoError
from slurm_colo.slurm.release import Release

_GLOB = re.compile(r"[*?\[]")
_SEVERAL_PROLOGS = (24, 5)  # the first release whose slurm.conf may repeat Prolog and Epilog


@dataclass(frozen=True)
class LuaHook:
    key: str  # in slurm.conf
    entry: str  # the one file that Slurm loads
    wrapper: str
    modules: tuple[str, ...]

    def line(self, etc_dir: Path) -> str:
        """Harmless once the wrapper is gone, so it may stay after --uninstall."""
        return f'pcall(dofile, "{etc_dir / self.wrapper}")'

    def is_in(self, entry_text: str) -> bool:
        return any(self.wrapper in line.partition("--")[0] for line in entry_text.splitlines())

    def instruction(self, etc_dir: Path, entry_text: str) -> str:
        # A line after a file's `return` is a syntax error, and that would stop slurmctld.
        returns = re.search(r"^return\b(?!(?s:.*)^end\b)", entry_text, re.M)
        place = "just before its final `return`" if returns else "at its end, outside any function"
        return f"Add this line to {etc_dir / self.entry}, {place}: {self.line(etc_dir)}"


JOB_SUBMIT = LuaHook(
    "JobSubmitPlugins",
    "job_submit.lua",
    "colo_submit.lua",
    ("colo.lua", "colo_fit.lua", "colo_ordinary.lua", "colo_state.lua"),
)
CLI_FILTER = LuaHook("CliFilterPlugins", "cli_filter.lua", "colo_filter.lua", ("colo_cli.lua",))


@dataclass
class Hooks:
    tree: Tree
    slurm: Conf
    release: Release
    files: dict[Path, str] = field(default_factory=dict)  # to be removed once no longer wanted
    entries: dict[Path, str | None] = field(default_factory=dict)  # Slurm needs these to exist
    steps: list[str] = field(default_factory=list)  # for the admin

    @property
    def _etc_dir(self) -> Path:
        return self.slurm.path.parent

    @property
    def configless(self) -> bool:
        return self.slurm.lists("SlurmctldParameters", "enable_configless")

    @property
    def scripts_handed_out(self) -> bool:
        """slurmctld sends each node the scripts that slurm.conf names without a folder."""
        return self.configless and self.release >= _SEVERAL_PROLOGS

    def add_script(self, key: str, python: str, run_dir: str) -> None:
        """`key` is Prolog or Epilog."""
        name, theirs = f"colo-{key.lower()}", self.slurm[key]
        text = templates.script(name, python=python, run_dir=run_dir)
        if self.scripts_handed_out:
            self.slurm.append(f"{key}={name}")
            if not self.tree.cached:
                self.entries[self._etc_dir / name] = text
            return
        if self.configless and theirs and not theirs.startswith("/"):
            raise ColoError(
                f"slurmctld would stop handing out {theirs} once {key} names our script, and nodes "
                f"would drain; put it on every node and give {key} its full path, or upgrade to "
                "Slurm 24.05"
            )
        if _GLOB.search(theirs):
            self.files[_drop_in(self._etc_dir / theirs, name)] = text
            return
        named = self._etc_dir / name
        self.entries[named] = text
        if theirs:
            scripts = {"site_script": self._etc_dir / theirs, "our_script": named}
            named = self._etc_dir / f"{name}-chain"
            self.entries[named] = templates.script("colo-chain", **scripts)
        self.slurm[key] = str(named)

    def remove_scripts(self, *, in_use: bool) -> None:
        """A slurmd that still names a script would drain its node without it."""
        names = ("colo-prolog", "colo-epilog", "colo-prolog-chain", "colo-epilog-chain")
        paths = [self._etc_dir / name for name in names]
        if not in_use:
            self.entries |= dict.fromkeys(paths)
        elif any(self.tree.read(path) for path in paths if path not in self.tree.cached):
            self.steps.append(
                f"{self._etc_dir}/colo-prolog and colo-epilog stay while Slurm may run them. "
                "Once slurmctld and every slurmd have restarted, run this again to remove them."
            )

    def add_lua(self, hook: LuaHook, pool: str) -> None:
        if not self.tree.cached:
            self._add_entry(hook)
        self.slurm.add_to(hook.key, "lua")
        etc_dir = self._etc_dir
        for name in (hook.wrapper, *hook.modules):
            self.files[etc_dir / name] = templates.render(f"etc/{name}", etc_dir=etc_dir, pool=pool)

    def _add_entry(self, hook: LuaHook) -> None:
        entry = self._etc_dir / hook.entry
        theirs = self.tree.text(entry)
        if theirs in (None, self._plain_entry(hook)):
            self.entries[entry] = self._plain_entry(hook)
        elif theirs is not None and not hook.is_in(theirs):
            if not self.slurm.lists(hook.key, "lua"):
                raise ColoError(
                    f"{entry} is not in use, and setup would switch it on; move it away, or add "
                    f"lua to {hook.key} yourself"
                )
            self.steps.append(hook.instruction(self._etc_dir, theirs))

    def add_mixed(self) -> None:
        self.files[self._etc_dir / "colo_mixed.lua"] = templates.render("etc/colo_mixed.lua")

    def remove_lua(self, hook: LuaHook) -> None:
        entry = self._etc_dir / hook.entry
        text, in_use = self.tree.text(entry) or "", self.slurm.lists(hook.key, "lua")
        if text == self._plain_entry(hook) and not in_use:
            self.entries[entry] = None
        elif hook.is_in(text) and not in_use:
            self.steps.append(f"To keep your rules in {entry}, add lua to {hook.key}.")

    def _plain_entry(self, hook: LuaHook) -> str:
        return templates.render(f"etc/{hook.entry}", etc_dir=self._etc_dir)


def _drop_in(pattern: Path, name: str) -> Path:
    """A path that the site's pattern matches."""
    fixed = re.sub(r"\[(\w)[^]]*\]", r"\1", pattern.name).replace("?", "0")
    path = pattern.with_name(fixed.replace("*", name, 1).replace("*", ""))
    if name in path.name and fnmatchcase(path.name, pattern.name) and not _GLOB.search(str(path)):
        return path
    raise ColoError(
        f"setup cannot name a file that {pattern} would run; in slurm.conf, write a pattern with "
        "* in its last part only, such as /etc/slurm/prolog.d/*"
    )
