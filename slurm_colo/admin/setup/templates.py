"""The files that the package ships for installing, and their @names@ filled in."""

import re
from collections.abc import Mapping
from pathlib import Path

import slurm_colo

PACKAGE = Path(slurm_colo.__file__).parent
SHARE = PACKAGE / "share" if (PACKAGE / "share").is_dir() else PACKAGE.parent  # or a checkout
BUILT = SHARE / "built"  # the libraries that a deb or rpm has compiled already


def built(name: str) -> bytes | None:
    return (BUILT / name).read_bytes() if (BUILT / name).exists() else None


def render(template: str, **values: object) -> str:
    text = (SHARE / template).read_text(encoding="utf-8")
    return re.sub(r"(?:-- )?@(\w+)@", lambda match: str(values[match[1]]), text)


def script(template: str, **values: object) -> str:
    """A shell script, whose names all stand in double quotes."""
    quoted = {name: re.sub(r'([$`"\\])', r"\\\1", str(value)) for name, value in values.items()}
    return render(f"prolog_epilog/{template}", **quoted)


def unit(name: str, python: str, slurm_user: str, environment: Mapping[str, object]) -> str:
    text = render(f"etc/{name}", python=_unit_word(python), slurm_user=slurm_user)
    lines = [f"Environment={_unit_word(f'{key}={value}')}\n" for key, value in environment.items()]
    header = "# Written by `colo setup`, which overwrites edits. Use `systemctl edit`.\n"
    return header + text.replace("[Service]\n", "".join(["[Service]\n", *lines]))


def packaged_unit(name: str, python: str) -> str:
    header = "# `colo setup` writes this unit anew for the site, in /etc/systemd/system.\n"
    return header + render(f"etc/{name}", python=python, slurm_user="slurm")


def _unit_word(text: str) -> str:
    escaped = re.sub(r'(["\\])', r"\\\1", text).replace("%", "%%")
    return escaped if re.fullmatch(r"[\w/=:.-]+", text) else f'"{escaped}"'
