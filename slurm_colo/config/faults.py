"""What is wrong with a settings file, key by key, and what was probably meant."""

from collections.abc import Iterator, Mapping
from difflib import SequenceMatcher
from typing import Any, Literal, get_args, get_origin

import msgspec
from msgspec.structs import fields


def keys(settings: type[msgspec.Struct]) -> dict[str, Any]:
    """The type of each `section.key`."""
    return {
        f"{section.name}.{key.name}": key.type
        for section in fields(settings)
        for key in fields(section.type)
    }


def describe(table: Mapping[str, Any], settings: type[msgspec.Struct]) -> Iterator[str]:
    valid = keys(settings)
    sections = [section.name for section in fields(settings)]
    for name, content in table.items():
        if not isinstance(content, dict):
            yield f"{name} is outside any [section], and the nearest key is {_nearest(name, valid)}"
        elif name not in sections:
            nearest = max(sections, key=lambda section: _likeness(name, section))
            yield f"[{name}] is not a section, and the nearest is [{nearest}]"
        else:
            for key, value in content.items():
                yield from _check(f"{name}.{key}", value, valid)


def _check(key: str, value: object, valid: Mapping[str, Any]) -> Iterator[str]:
    if key not in valid:
        yield f"{key} is not a setting, and the nearest is {_nearest(key, valid)}"
        return
    try:
        msgspec.convert(value, valid[key])
    except msgspec.ValidationError as error:
        wanted = str(error).replace("`", "").replace(" | null", "").replace("Expected", "expected")
        if get_origin(valid[key]) is Literal:
            wanted = "choose from " + ", ".join(map(str, get_args(valid[key])))
        yield f"{key} cannot be {value!r}: {wanted}"


def _nearest(key: str, valid: Mapping[str, Any]) -> str:
    """The name counts most, so that a right key in a wrong section is found."""
    section, _, name = key.rpartition(".")

    def score(candidate: str) -> float:
        its_section, _, its_name = candidate.partition(".")
        return _likeness(name, its_name) + 0.15 * (section == its_section)

    return max(valid, key=score)


def _likeness(one: str, other: str) -> float:
    return SequenceMatcher(None, one.lower(), other).ratio()
