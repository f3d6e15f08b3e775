"""What a way of holding a process back must do."""

from enum import Enum, auto
from typing import Protocol


class Hold(Enum):
    """What became of a hold."""

    KEPT = auto()
    BROKEN = auto()  # somebody wants the process to run, as scancel does before SIGTERM
    LOST = auto()  # it ended, or somebody else holds it too, as scontrol suspend does


class Method(Protocol):
    """Keeps one process from giving the GPU more work.

    It is made from a pid, stays with that process, and raises OSError if it cannot hold it. Its
    docstring states how soon it acts, and what undoes it if the watcher dies.
    """

    @property
    def held(self) -> bool: ...

    @property
    def alive(self) -> bool: ...

    def engage(self) -> Hold: ...

    def check(self) -> Hold:
        """Of a held process. It is let go of unless the hold is KEPT."""

    def release(self) -> Hold:
        """Of a held process. Never undoes what somebody else did to it."""

    def close(self) -> None:
        """Release it, and forget it."""
