"""The [control] settings."""

from msgspec import Struct


class ControlSettings(Struct, frozen=True, forbid_unknown_fields=True):
    controller: str = "auto"
