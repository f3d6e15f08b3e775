"""`colo manual`: man pages and shell completion, made from the commands themselves."""

import os
import re
import textwrap
from collections.abc import Iterator
from importlib.metadata import version
from pathlib import Path

import click
from click.shell_completion import BashComplete, FishComplete, ZshComplete

from slurm_colo.cli import status
from slurm_colo.cli.main import main
from slurm_colo.model import ColoError

_COMPLETIONS = {
    "share/bash-completion/completions/{}": BashComplete,
    "share/zsh/site-functions/_{}": ZshComplete,
    "share/fish/vendor_completions.d/{}.fish": FishComplete,
}

# The wrapper parses nothing, so that it can never disagree with sbatch. This only describes it.
_WRAPPER = click.Command(
    "colo-sbatch",
    options_metavar="[SBATCH OPTIONS] [SCRIPT [ARGUMENTS]...]",
    add_help_option=False,
    help="""Run sbatch, and say where a --colo job was placed.

    Every argument goes to the next sbatch on PATH. Standard output and the exit status are
    sbatch's. For a job with --colo, one more line on standard error gives its GPU and neighbours,
    or why it waits. The job runs the same without this wrapper, which may be installed as sbatch.

    The --colo options belong to sbatch, srun and salloc themselves: sbatch --help lists them.""",
)


@click.command("manual")
@click.argument("prefix", type=click.Path(file_okay=False, path_type=Path))
@click.option("--remove", is_flag=True, help="Remove them instead.")
def command(prefix: Path, remove: bool) -> None:
    """Install man pages, and completion for bash, zsh and fish.

    PREFIX is /usr/local for everyone, or ~/.local for yourself. DESTDIR is put before it. Run
    this again after an upgrade.
    """
    root = Path(os.environ.get("DESTDIR", "") + str(prefix.absolute()))
    texts = files()
    umask = os.umask(0o022)  # root's may keep users from reading them
    try:
        for name, text in texts.items():
            (root / name).unlink(missing_ok=True)
            if not remove:
                (root / name).parent.mkdir(parents=True, exist_ok=True)
                (root / name).write_text(text, encoding="utf-8")
    except OSError as error:
        raise ColoError(f"{error}; run this as root, or give a prefix such as ~/.local") from error
    finally:
        os.umask(umask)
    click.echo(f"{'Removed' if remove else 'Installed'} {len(texts)} files under {root}/share.")


def files() -> dict[str, str]:
    """Each file's text, by its path below the prefix."""
    found = {
        f"share/man/man1/{_page_name(context)}.1": _page(context)
        for program in (main, status.command, _WRAPPER)
        for context in _walk(program, str(program.name), None)
    }
    for program in (main, status.command):
        name = str(program.name)
        variable = f"_{name}_COMPLETE".replace("-", "_").upper()
        for path, shell in _COMPLETIONS.items():
            # The script asks the program at each Tab, so it holds no list that could go stale.
            found[path.format(name)] = shell(program, {}, name, variable).source() + "\n"
    return found


def _walk(
    command: click.Command, name: str, parent: click.Context | None
) -> Iterator[click.Context]:
    context = click.Context(command, parent, name, **command.context_settings)
    yield context
    for child_name, child in _children(context):
        yield from _walk(child, child_name, context)


def _children(context: click.Context) -> list[tuple[str, click.Command]]:
    group = context.command
    if not isinstance(group, click.Group):
        return []
    named = ((name, group.get_command(context, name)) for name in group.list_commands(context))
    return [(name, child) for name, child in named if child and not child.hidden]


def _page_name(context: click.Context) -> str:
    return _call(context).replace(" ", "-")


def _page(context: click.Context) -> str:
    command, name = context.command, _page_name(context)
    options = [param for param in command.get_params(context) if isinstance(param, click.Option)]
    records = (option.get_help_record(context) for option in options)
    children = _children(context)
    related = [f"{name}-{child}" for child, _ in children]
    related += [_page_name(context.parent)] if context.parent else []
    related += [other for other in ("colo", "colo-status", "colo-sbatch") if other != name]
    usage = " ".join(command.collect_usage_pieces(context))
    sections = {
        "NAME": _roff(f"{name} - {_gist(command)}"),
        "SYNOPSIS": f".B {_roff(_call(context))}\n{_roff(usage)}",
        "DESCRIPTION": _paragraphs(f"{command.help or ''}\n\n{command.epilog or ''}"),
        "OPTIONS": _list([record for record in records if record]),
        "COMMANDS": _list([(child_name, _gist(child)) for child_name, child in children]),
        "SEE ALSO": ",\n".join(f".BR {_roff(page)} (1)" for page in dict.fromkeys(related)),
    }
    title = f'.TH "{name.upper()}" 1 "" "slurm-colo {version("slurm-colo")}" "slurm-colo manual"'
    body = "".join(f".SH {heading}\n{text}\n" for heading, text in sections.items() if text)
    return f"{title}\n.nh\n.ad l\n{body}"


def _call(context: click.Context) -> str:
    above = f"{_call(context.parent)} " if context.parent else ""
    return f"{above}{context.info_name}"


def _gist(command: click.Command) -> str:
    return command.get_short_help_str(limit=200).rstrip(".")


def _paragraphs(text: str) -> str:
    """As click reads a docstring: \\b keeps a paragraph's lines, and \\f ends the help."""
    parts = []
    for paragraph in re.split(r"\n\s*\n", text.partition("\f")[0].strip()):
        if "\b" in paragraph:
            kept = textwrap.dedent(paragraph.partition("\n")[2])
            parts.append(f".nf\n{_roff(kept)}\n.fi")
        else:
            parts.append(_roff(" ".join(paragraph.split())))
    return "\n.PP\n".join(parts)


def _list(entries: list[tuple[str, str]]) -> str:
    return "\n".join(
        f".TP\n\\fB{_roff(term)}\\fR\n{_roff(' '.join(meaning.split()))}".rstrip()
        for term, meaning in entries
    )


def _roff(text: str) -> str:
    """Text that stays text, with hyphens and quotes that can be pasted into a shell."""
    marks = {"\\": r"\e", "-": r"\-", "'": r"\(aq", "`": r"\(ga", "~": r"\(ti", '"': r"\(dq"}
    text = "".join(marks.get(c) or (c if c.isascii() else rf"\[u{ord(c):04X}]") for c in text)
    return re.sub(r"^\.", r"\\&.", text, flags=re.MULTILINE)
