"""What a check has to say."""

from typing import Literal

from msgspec import Struct

Level = Literal["ok", "skipped", "warning", "broken"]


class Finding(Struct, frozen=True):
    level: Level
    message: str
    fix: str | None = None
    check: str = ""


def ok(message: str) -> Finding:
    return Finding("ok", message)


def skipped(message: str) -> Finding:
    return Finding("skipped", message)


def warning(message: str, fix: str) -> Finding:
    return Finding("warning", message, fix)


def broken(message: str, fix: str) -> Finding:
    return Finding("broken", message, fix)


def failure(error: Exception) -> Finding:
    """A ColoError gives the fault, then the next step."""
    fault, _, fix = str(error).rpartition("; ")
    return broken(fault, fix) if fault else broken(fix, "mend that, and run `colo doctor` again")
