"""The files that the package ships for installing, and their @names@ filled in."""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path

import slurm_colo

PACKAGE = Path(slurm_colo.__file__).parent
SHARE = PACKAGE / "share" if (PACKAGE / "share").is_dir() else PACKAGE.parent  # or a checkout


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


def _unit_word(text: str) -> str:
    escaped = re.sub(r'(["\\])', r"\\\1", text).replace("%", "%%")
    return escaped if re.fullmatch(r"[\w/=:.-]+", text) else f'"{escaped}"'


def lua_pool(
    partition: str,
    gpu_mib: Mapping[str, int],
    gpus_per_node: int,
    slo_users: Iterable[str] | None,
    mixed: bool,
) -> str:
    """The fields of the table that colo.lua takes."""
    sizes = ", ".join(f"[{_lua(model)}] = {mib}" for model, mib in sorted(gpu_mib.items()))
    fields = [
        f"partition = {_lua(partition)},",
        f"gpu_mib = {{ {sizes} }},",
        f"gpus_per_node = {gpus_per_node},",
    ]
    if mixed:
        fields.append("mixed = true,")
    if slo_users is not None:
        fields.append(f"slo_users = {{ {', '.join(map(_lua, slo_users))} }},")
    return "\n    ".join(fields)


def _lua(text: str) -> str:
    return '"' + re.sub(r'["\\\x00-\x1f]', lambda match: f"\\{ord(match[0]):03}", text) + '"'
