"""The [placement] settings."""

from msgspec import Struct


class PlacementSettings(Struct, frozen=True, forbid_unknown_fields=True):
    policy: str = "joint"
